//! Any text is refused, or is a quantity that prints as itself.
#![no_main]

use std::{fmt::Debug, fmt::Display, str::FromStr};

use shaper::rules::{Amount, Invalid, Rate, Size, Time, units};

fn reads_back<T: FromStr<Err = Invalid> + Display + Debug + PartialEq + Copy>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(format!("{value}").parse(), Ok(value));
        assert_eq!(format!("{value:#}").parse(), Ok(value));
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    reads_back::<Rate>(text);
    reads_back::<Amount>(text);
    reads_back::<Size>(text);
    if let Ok(time) = units::time(text) {
        assert_eq!(units::time(&Time(time).to_string()), Ok(time));
    }
});
