//! Any text is refused in words that are safe on a terminal, or holds rules that `show` would
//! print as themselves.
#![no_main]

use shaper::rules::{self, Config, Files};

fn assert_plain(text: &str) {
    assert!(!text.contains(|c: char| c.is_ascii_control() && c != '\n'), "{text:?}");
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let read = |text| Config::parse(text, "file", Files::Forbidden)?.limits("eth0");
    match read(text) {
        Err(fault) => assert_plain(&fault.0),
        Ok(limits) if limits.rules.is_empty() => {}
        Ok(limits) => {
            limits.rules.iter().for_each(|rule| assert_plain(&rules::describe(rule)));
            let shown = rules::as_toml("eth0", &limits, |_, table| table.to_csv());
            assert_eq!(read(&shown), Ok(limits));
        }
    }
});
