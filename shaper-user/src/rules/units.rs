//! Reads rates, amounts and times exactly, and refuses a spelling that could mean two things.

use std::{str::FromStr, time::Duration};

use super::{Amount, Invalid, Kind, Rate, Size, Time, quoted};
use crate::refuse;

const SECOND: Duration = Duration::from_secs(1);
pub(super) const DAY: Duration = Duration::from_secs(86_400);
const LONGEST: Duration = Duration::from_secs(366 * 86_400);

/// The largest burst, queue or quota.
pub(super) const fn largest(kind: Kind) -> Amount {
    match kind {
        Kind::Bits => Amount::whole(kind, 8_000_000_000_000_000),
        Kind::Packets | Kind::Connections => Amount::whole(kind, 1_000_000_000_000),
    }
}

const fn fastest(kind: Kind) -> Rate {
    let amount = match kind {
        Kind::Bits => Amount::whole(kind, 10_000_000_000_000),
        Kind::Packets | Kind::Connections => Amount::whole(kind, 10_000_000_000),
    };
    Rate::Limited { amount, period: SECOND }
}

impl FromStr for Rate {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        naming(text, rate)
    }
}

impl FromStr for Amount {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        naming(text, amount)
    }
}

impl FromStr for Size {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        naming(text, size)
    }
}

/// Reads a time such as `250ms`, `1.5h` or `1h 30min`.
pub fn time(text: &str) -> Result<Duration, Invalid> {
    naming(text, duration)
}

/// Reads a time that is longer than nothing.
pub fn positive_time(text: &str) -> Result<Duration, Invalid> {
    match time(text)? {
        Duration::ZERO => refuse!("the time must be more than 0"),
        time => Ok(time),
    }
}

/// Reads a whole number of bytes, such as `512MiB`.
pub(super) fn bytes(text: &str) -> Result<u64, Invalid> {
    const BYTE: u128 = 8 * Amount::ONE;
    naming(text, |text| match amount(text)? {
        Amount { kind: Kind::Bits, millionths } if millionths.is_multiple_of(BYTE) => {
            Ok((millionths / BYTE) as u64)
        }
        _ => refuse!("is not a whole number of bytes"),
    })
}

/// Reads the reading of a gauge: a plain number, or an amount as its bytes.
pub fn number_or_bytes(text: &str) -> Result<f64, Invalid> {
    match (text.trim().parse::<f64>(), bytes(text)) {
        (Ok(number), _) if number.is_finite() => Ok(number),
        (_, Ok(bytes)) => Ok(bytes as f64),
        _ => refuse!("{} is neither a number nor an amount of bytes", quoted(text)),
    }
}

/// Runs a parser whose messages go on from the text: `"3mb" could be bits or bytes`.
fn naming<T>(text: &str, parse: impl Fn(&str) -> Result<T, Invalid>) -> Result<T, Invalid> {
    parse(text.trim()).map_err(|Invalid(fault)| Invalid(format!("{} {fault}", quoted(text))))
}

fn rate(text: &str) -> Result<Rate, Invalid> {
    if text.eq_ignore_ascii_case("unlimited") {
        return Ok(Rate::Unlimited);
    }
    let (count, per) = match text.split_once('/').or_else(|| text.split_once(" per ")) {
        Some((count, per)) => (count.trim(), Some(per.trim())),
        None => (text, None),
    };
    let (number, unit) = Number::split(count)?;
    if unit.is_empty() {
        if number.digits == 0 && per.is_none() {
            return Ok(Rate::ZERO);
        }
        refuse!("has no unit; write a rate such as 3mbit, 375kB/s, 100pps or 10conn/s");
    }
    // In `3MB/S` every letter is a capital, so that of the B says nothing.
    let shouted = per.is_some_and(|per| per.contains(char::is_uppercase))
        && !text.contains(char::is_lowercase);
    let unit = Unit::parse(unit, shouted)?;
    let period = match (per, unit.timing) {
        (None, Timing::PerSecond | Timing::Either) => SECOND,
        (None, Timing::None) => refuse!("is an amount; a rate needs a time, as in {count}/s"),
        (Some(_), Timing::PerSecond) => refuse!("gives its time twice"),
        (Some(per), _) if per.starts_with(char::is_alphabetic) => duration(&format!("1{per}"))?,
        (Some(per), _) => duration(per)?,
    };
    if period.is_zero() {
        refuse!("divides by no time");
    }
    let amount = number.of(unit)?;
    let rate = Rate::Limited { amount, period };
    let slowest = Rate::Limited { amount: Amount::whole(unit.kind, 1), period: DAY };
    if rate.is_zero() {
        return Ok(Rate::zero(unit.kind));
    } else if rate.exceeds(fastest(unit.kind)) {
        refuse!("is above the highest rate, {}", fastest(unit.kind));
    } else if slowest.exceeds(rate) {
        refuse!("is below the lowest rate, {slowest}");
    }
    Ok(rate)
}

fn amount(text: &str) -> Result<Amount, Invalid> {
    let (number, unit) = Number::split(text)?;
    if unit.is_empty() {
        if number.digits == 0 {
            return Ok(Amount::whole(Kind::Bits, 0));
        }
        refuse!("has no unit; write an amount such as 24mbit, 64KiB, 20packets or 100conn");
    }
    let (unit, per) = unit.split_once('/').map_or((unit, false), |(unit, _)| (unit, true));
    let unit = Unit::parse(unit.trim(), false)?;
    if per || unit.timing == Timing::PerSecond {
        refuse!("is a rate; write an amount such as 24mbit, 64KiB, 20packets or 100conn");
    }
    number.of(unit)
}

fn size(text: &str) -> Result<Size, Invalid> {
    let (number, unit) = Number::split(text)?;
    if unit.eq_ignore_ascii_case("m") {
        refuse!("could be minutes, megabits or megabytes; write min, mbit or MB");
    } else if unit.is_empty() && number.digits != 0 {
        refuse!("has no unit; write an amount (24mbit, 64KiB, 20packets) or a time (250ms)");
    }
    let first_word = unit.split(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
    if unit.is_empty() || duration(&format!("0{first_word}")).is_ok() && !first_word.is_empty() {
        duration(text).map(Size::Time)
    } else {
        amount(text).map(Size::Amount)
    }
}

fn duration(text: &str) -> Result<Duration, Invalid> {
    match Number::split(text)? {
        (Number { digits: 0, .. }, "") => return Ok(Duration::ZERO),
        (_, "") => refuse!("has no unit; write a time such as 250ms, 8s, 10min, 1h or 1day"),
        (_, "M") => refuse!("could be minutes or months; write min or month"),
        (_, unit) if !unit.starts_with(char::is_alphabetic) => refuse!("is not a time"),
        _ => {}
    }
    match humantime::parse_duration(&text.to_lowercase()) {
        Ok(time) if time <= LONGEST => Ok(time),
        Ok(_) => refuse!("is longer than {}", Time(LONGEST)),
        Err(humantime::DurationError::NumberOverflow) => refuse!("is too long or too fine a time"),
        Err(_) => refuse!("has no known time; the units are ns, us, ms, s, min, h and day"),
    }
}

/// `digits` × 10^`exponent`.
#[derive(Clone, Copy)]
struct Number {
    digits: u128,
    exponent: i32,
}

impl Number {
    /// The number that starts `text`, and what follows it.
    fn split(text: &str) -> Result<(Self, &str), Invalid> {
        let end = text.find(|c: char| !matches!(c, '0'..='9' | '.' | ',' | '_'));
        let (number, mut rest) = text.split_at(end.unwrap_or(text.len()));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if text.starts_with('-') {
            refuse!("is negative");
        } else if !number.contains(|c: char| c.is_ascii_digit()) {
            refuse!("does not start with a number");
        } else if number.contains(',') {
            refuse!("has a comma, which could mark thousands or decimals; write 1500 or 1.5");
        } else if fraction.contains(['.', '_']) {
            refuse!("is not a number; write 1500 or 1.5");
        }
        let fraction = fraction.trim_end_matches('0');
        let digits = whole
            .chars()
            .chain(fraction.chars())
            .filter_map(|c| c.to_digit(10))
            .try_fold(0u128, |sum, digit| sum.checked_mul(10)?.checked_add(digit.into()));
        let (Some(digits), Ok(places)) = (digits, i8::try_from(fraction.len())) else {
            refuse!("has too many digits")
        };
        let mut exponent = -i32::from(places);
        // Spreadsheets save large numbers as 1.5E+09.
        if let Some(tail) = rest.strip_prefix(['e', 'E']) {
            let end = tail.find(|c: char| !matches!(c, '0'..='9' | '+' | '-'));
            let (power, unit) = tail.split_at(end.unwrap_or(tail.len()));
            if let Ok(power) = power.parse::<i8>() {
                exponent += i32::from(power);
                rest = unit;
            }
        }
        if rest.trim_start().starts_with(|c: char| c.is_ascii_digit()) {
            refuse!("has a space in its number");
        }
        Ok((Self { digits, exponent }, rest.trim()))
    }

    fn of(self, unit: Unit) -> Result<Amount, Invalid> {
        let kind = unit.kind;
        let scaled = self.digits.checked_mul(unit.factor * Amount::ONE);
        let power = 10u128.checked_pow(self.exponent.unsigned_abs());
        let millionths = match (scaled, power) {
            (Some(scaled), Some(power)) if self.exponent >= 0 => scaled.checked_mul(power),
            (Some(scaled), Some(power)) if scaled.is_multiple_of(power) => Some(scaled / power),
            _ if self.exponent < 0 => refuse!("has too many decimals"),
            _ => None,
        };
        match millionths {
            Some(millionths) if millionths <= largest(kind).millionths => {
                Ok(Amount { kind, millionths })
            }
            _ => refuse!("is more than the largest amount, {}", largest(kind)),
        }
    }
}

/// Whether a unit holds a time of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Timing {
    None,
    PerSecond,
    /// `3mbit` is an amount, and also a rate, as it is in `tc`.
    Either,
}

#[derive(Clone, Copy)]
struct Unit {
    kind: Kind,
    factor: u128,
    timing: Timing,
}

impl Unit {
    fn parse(text: &str, shouted: bool) -> Result<Self, Invalid> {
        const BASES: [(&[&str], Kind, u128, Timing); 7] = [
            (&["bit", "bits", "b"], Kind::Bits, 1, Timing::Either),
            (&["bps", "bitps"], Kind::Bits, 1, Timing::PerSecond),
            (&["byte", "bytes"], Kind::Bits, 8, Timing::None),
            (&["packet", "packets", "pkt", "pkts"], Kind::Packets, 1, Timing::None),
            (&["pps"], Kind::Packets, 1, Timing::PerSecond),
            (&["conn", "conns", "connection", "connections"], Kind::Connections, 1, Timing::None),
            (&["cps"], Kind::Connections, 1, Timing::PerSecond),
        ];
        let lower = text.to_ascii_lowercase();
        for (names, kind, factor, timing) in BASES {
            for &name in names {
                let Some(scale) = lower.strip_suffix(name).and_then(scale) else { continue };
                let (prefix, base) = text.split_at(text.len() - name.len());
                let ambiguous = match base {
                    "b" => !prefix.starts_with(char::is_uppercase),
                    "B" => shouted,
                    _ => name == "bps" && base.starts_with('B'),
                };
                if ambiguous {
                    refuse!("could be bits or bytes; write {prefix}bit or {prefix}byte");
                }
                let (factor, timing) =
                    if base == "B" { (8, Timing::None) } else { (factor, timing) };
                return Ok(Self { kind, factor: factor * scale, timing });
            }
        }
        if scale(&lower).is_some() {
            refuse!("could be bits, bytes or packets; write {text}bit, {text}byte or {text}pps");
        }
        refuse!("has an unknown unit; write bits (mbit), bytes (MB, MiB), packets, pps or conn")
    }
}

/// The value of a prefix in lower case.
fn scale(prefix: &str) -> Option<u128> {
    const PREFIXES: [[&str; 4]; 5] = [
        ["k", "kilo", "ki", "kibi"],
        ["m", "mega", "mi", "mebi"],
        ["g", "giga", "gi", "gibi"],
        ["t", "tera", "ti", "tebi"],
        ["p", "peta", "pi", "pebi"],
    ];
    if prefix.is_empty() {
        return Some(1);
    }
    PREFIXES.iter().zip(1..).find_map(|(names, power)| {
        let form = names.iter().position(|name| *name == prefix.trim_end())?;
        Some(if form < 2 { 1000u128 } else { 1024 }.pow(power))
    })
}
