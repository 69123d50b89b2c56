//! Names and numbers, as people read them on a terminal.

use std::{borrow::Cow, time::Duration};

pub(super) use crate::rules::is_command;
use crate::snapshot::{RateNow, Unit};

/// A user's text on one line, with control characters spelled out.
pub fn escaped(text: &str) -> Cow<'_, str> {
    if !text.contains(is_command) {
        return text.into();
    }
    let mut safe = String::new();
    for c in text.chars() {
        if is_command(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe.into()
}

/// `1,234,567`.
pub fn count(number: u64) -> String {
    let mut digits = number.to_string();
    for at in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(at, ',');
    }
    digits
}

/// `1.23 MB`.
pub fn bytes(bytes: u64) -> String {
    scaled(bytes as f64, "B")
}

/// `3 Mbit/s`, `1.2 kpps` or `10 conn/s`. A rate too slow to read by the second gets a longer time.
pub fn rate(RateNow { unit, per_second }: RateNow) -> String {
    let (amount, each_second, noun) = match unit {
        Unit::Bytes => (per_second * 8.0, "bit/s", "bit"),
        Unit::Packets => (per_second, "pps", "packets"),
        Unit::Connections => (per_second, "conn/s", "conn"),
    };
    if amount == 0.0 || amount >= 0.1 {
        return scaled(amount, each_second);
    }
    let periods = [(60.0, "min"), (3600.0, "h")];
    let (seconds, period) = periods
        .into_iter()
        .find(|(seconds, _)| amount * seconds > 0.999)
        .unwrap_or((86400.0, "day"));
    format!("{} {noun}/{period}", three_digits(amount * seconds))
}

/// `part` as a percentage of `whole`, which reads 0% or 100% only if it is exactly that.
pub fn share(part: f64, whole: f64) -> String {
    match 100.0 * part / whole {
        _ if whole == 0.0 => "-".into(),
        _ if part == 0.0 => "0%".into(),
        _ if part >= whole => "100%".into(),
        ..0.1 => "<0.1%".into(),
        percent => format!("{:.1}%", percent.min(99.9)),
    }
}

/// `0.3s`, `12s` or `3h 20m 5s`.
pub fn seconds(seconds: f64) -> String {
    if seconds < 10.0 {
        format!("{seconds:.1}s")
    } else {
        humantime::format_duration(Duration::from_secs(seconds.round() as u64)).to_string()
    }
}

fn scaled(mut value: f64, unit: &str) -> String {
    let mut prefix = "";
    for larger in ["k", "M", "G", "T", "P", "E"] {
        if value < 999.5 {
            break;
        }
        value /= 1000.0;
        prefix = larger;
    }
    format!("{} {prefix}{unit}", three_digits(value))
}

fn three_digits(value: f64) -> f64 {
    let scale = match value {
        ..10.0 => 100.0,
        ..100.0 => 10.0,
        _ => 1.0,
    };
    (value * scale).round() / scale
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn numbers_read_naturally() {
        assert_eq!([0, 999, 1000, 1234567].map(count), ["0", "999", "1,000", "1,234,567"]);
        assert_eq!(
            [0, 999, 999_600, 12_345_678, u64::MAX].map(bytes),
            ["0 B", "999 B", "1 MB", "12.3 MB", "18.4 EB"]
        );
        assert_eq!([0.31, 12.2, 3725.0].map(seconds), ["0.3s", "12s", "1h 2m 5s"]);
    }

    #[test]
    fn slow_rates_do_not_round_to_nothing() {
        let shown = |unit, per_second| rate(RateNow { unit, per_second });
        assert_eq!(shown(Unit::Bytes, 375_000.0), "3 Mbit/s");
        assert_eq!(shown(Unit::Bytes, 0.0), "0 bit/s");
        assert_eq!(shown(Unit::Packets, 14_880_000.0), "14.9 Mpps");
        assert_eq!(shown(Unit::Connections, 5.0 / 60.0), "5 conn/min");
        assert_eq!(shown(Unit::Packets, 1.0 / 86400.0), "1 packets/day");
    }

    #[test]
    fn a_share_never_hides_a_single_packet() {
        let shown = [0.0, 1.0, 250_000.0, 999_999.0, 1e6].map(|part| share(part, 1e6));
        assert_eq!(shown, ["0%", "<0.1%", "25.0%", "99.9%", "100%"]);
        assert_eq!(share(0.0, 0.0), "-");
    }

    #[test]
    fn only_commands_are_spelled_out() {
        assert_eq!(escaped("Zoë's \"büro\" 東京"), "Zoë's \"büro\" 東京");
        assert_eq!(escaped("a\n\x1b[2J\u{9b}\u{202e}"), r"a\n\u{1b}[2J\u{9b}\u{202e}");
    }

    proptest! {
        #[test]
        fn no_command_survives(text in prop::collection::vec(any::<char>(), 0..20)) {
            prop_assert!(!escaped(&String::from_iter(text)).contains(is_command));
        }
    }
}
