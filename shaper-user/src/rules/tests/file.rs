use std::fs;

use super::assert_refused;
use crate::rules::{Config, Files, Follow, GaugeSpec, Invalid, Source, as_toml, parse_limits};

fn parse(text: &str) -> Result<Config, Invalid> {
    Config::parse(text, "shaper.toml", Files::Forbidden)
}

#[test]
fn every_fault_is_reported_at_its_line() {
    let text = r#"[[interface]]
name = "eth0"
max_flows = 10

[[interface.rule]]
rte = "3mbit"

[[interface.rule]]
rate = "3mb"
src = [
    "10.0.0.1",
    "10.0.0.300",
]
hook = "tc"
per = src
"#;
    let report = parse(text).unwrap_err().0;
    let faults: Vec<_> = report.split("\nerror: ").collect();
    let expected = [
        ("did you mean `max-flows`?", "3:1"),
        ("did you mean `rate`?", "6:1"),
        ("two rules are named \"ingress\"", "8:1"),
        ("could be bits or bytes", "9:8"),
        ("not an IP address", "12:5"),
        ("`hook` belongs to the interface", "14:1"),
        ("must be quoted", "15:7"),
    ];
    assert_eq!(faults.len(), expected.len(), "{report}");
    for (fault, (cause, place)) in faults.iter().zip(expected) {
        assert!(
            fault.contains(cause) && fault.contains(&format!("shaper.toml:{place}")),
            "{fault}"
        );
    }
}

#[test]
fn a_misshapen_file_is_refused() {
    const RULE: &str = "[[interface.rule]]\nallow = true\n";
    for (text, cause) in [
        (String::new(), "has no rules"),
        ("[[interface]]\nname = 'eth0'".into(), "has no rules"),
        ("[[interfaces]]\nname = 'eth0'".into(), "did you mean `interface`?"),
        (format!("[[interface]]\n{RULE}"), "needs a `name`"),
        (format!("[[interface]]\nname = 'eth['\n{RULE}"), "invalid range pattern"),
        (format!("[[interface]]\nname = 'eth0 eth1'\n{RULE}"), "cannot name an interface"),
        (format!("[[interface]]\nname = 'a'\nmax-flows = 0\n{RULE}"), "from 1 to 16777216"),
        (format!("[[interface]]\nname = 'a'\n{RULE}").repeat(2), "has an [[interface]] already"),
        ("[[interface]]\nname = 'a'\n[[rule]]\nallow = true".into(), "[[interface.rule]]"),
        ("[[rule]]\nallow = true\nsrc = []".into(), "the list is empty"),
        ("[[rule]]\nrate = ['1mbit']".into(), "`rate` takes no array"),
    ] {
        assert_refused(parse(&text), cause);
    }
}

#[test]
fn an_interface_gets_every_section_that_covers_it_and_its_own_wins() {
    let config = parse(
        r#"interface = [
            { name = "vnet0", rule = [{ name = "cap", rate = "9mbit" }] },
            { name = "vnet*", max-flows = 9, rule = [{ name = "cap", rate = "1mbit" }, { rate = "5pps" }] },
        ]"#,
    )
    .unwrap();
    let rates = |interface| {
        let rules = config.limits(interface).unwrap().rules.into_iter();
        rules.map(|rule| rule.limit.unwrap().rate.to_string()).collect::<Vec<_>>()
    };
    assert_eq!(rates("vnet0"), ["5 pps", "9 Mbit/s"]);
    assert_eq!(rates("vnet1"), ["1 Mbit/s", "5 pps"]);
    assert_eq!(config.limits("vnet0").unwrap().max_flows, 9);
    assert!(!config.covers("eth0"));
}

#[test]
fn sections_that_clash_on_one_interface_are_refused() {
    let text = r#"interface = [
        { name = "eth0", rule = [{ name = "a", rate = "1mbit", over = "delay" }] },
        { name = "eth?", rule = [{ name = "b", rate = "1mbit", over = "delay" }] },
    ]"#;
    assert_refused(parse(text), "at most one `delay` rule");
}

#[test]
fn a_shown_name_is_not_a_pattern() {
    let limits = parse_limits("[[rule]]\nallow = true").unwrap();
    let config = parse(&as_toml("a[1]*", &limits, |_, table| table.to_csv())).unwrap();
    assert!(config.covers("a[1]*") && !config.covers("a1"));
}

#[test]
fn paths_are_relative_to_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, text: &[u8]| fs::write(folder.path().join(name), text).unwrap();
    write("bad.txt", b"# A list\r\n192.0.2.0/24 ; SBL1\r\n\r\n2001:db8::1\r\n");
    write("plans.csv", b"name,address,rate\nann,192.0.2.1,1mbit\n");
    let text = "\u{feff}[[rule]]\r\nname = 'a'\r\nsrc = '!@bad.txt'\nper = 'src'\nrate = 0\n\
        table = 'plans.csv'\n[[rule]]\nrate = '2pps'\nmin-rate = '1pps'\ngauge = 'file:load'\n\
        gauge-low = -0.5\ngauge-high = 8";
    write("shaper.toml", text.as_bytes());
    let load = || Config::load(&folder.path().join("shaper.toml"));

    let rules = load().unwrap().limits("eth0").unwrap().rules;
    assert_eq!(rules[0].matches.src.exclude.len(), 2);
    assert_eq!(rules[0].limit.as_ref().unwrap().table.as_ref().unwrap().subscribers[0].name, "ann");
    let Follow { source, .. } = rules[1].limit.clone().unwrap().follow.unwrap();
    let gauge = GaugeSpec::File(folder.path().join("load"));
    assert_eq!(source, Source::Gauge { gauge, low: -0.5, high: 8.0 });

    write("bad.txt", b"# Nothing today\n");
    assert_refused(load(), "holds no address");
    write("plans.csv", b"name,address,rate\nJos\xe9,192.0.2.1,1mbit\n");
    assert_refused(load(), "is not UTF-8 text (line 2)");
}
