//! Any text is refused, or is a table that is written back as itself.
#![no_main]

use shaper::rules::{Columns, Table};

libfuzzer_sys::fuzz_target!(|text: &str| {
    for columns in [Columns::default(), Columns { rate: Some("down"), unit: Some("mbit") }] {
        if let Ok(table) = Table::from_csv(text, "table", columns) {
            assert_eq!(Table::from_csv(&table.to_csv(), "copy", Columns::default()), Ok(table));
        }
    }
});
