//! Prints quantities exactly, in a spelling that reads back as the same value: `3 Mbit/s`, or
//! `3Mbit/s` with `{:#}`.

use std::{fmt, time::Duration};

use super::{Amount, GaugeSpec, Kind, Rate, Size};

/// Prints a time in the largest unit that keeps it whole.
#[derive(Clone, Copy, Debug)]
pub struct Time(pub Duration);

/// Units from the smallest up, each `step` times the one before.
#[derive(Clone, Copy)]
pub(super) struct Ladder {
    first: u128,
    step: u128,
    names: &'static [&'static str],
}

pub(super) const BITS: Ladder =
    Ladder { first: 1, step: 1000, names: &["bit", "kbit", "Mbit", "Gbit", "Tbit", "Pbit"] };
pub(super) const BYTES: Ladder =
    Ladder { first: 8, step: 1000, names: &["B", "kB", "MB", "GB", "TB", "PB"] };
const BINARY: Ladder = Ladder { first: 8 * 1024, step: 1024, names: &["KiB", "MiB", "GiB", "TiB"] };
const PPS: Ladder = Ladder { first: 1, step: 1000, names: &["pps", "kpps", "Mpps", "Gpps"] };

impl Ladder {
    /// The largest unit that the amount fills, and its size in millionths.
    pub(super) fn rung(self, millionths: u128) -> (&'static str, u128) {
        let size = |rung: usize| self.first * self.step.pow(rung as u32) * Amount::ONE;
        let rung = (0..self.names.len()).rfind(|&rung| size(rung) <= millionths).unwrap_or(0);
        (self.names[rung], size(rung))
    }

    fn spell(self, millionths: u128) -> (String, &'static str) {
        let (name, size) = self.rung(millionths);
        (decimal(millionths, size), name)
    }
}

/// A quotient in full. It ends, since every unit is a product of twos and fives.
fn decimal(value: u128, unit: u128) -> String {
    let mut text = (value / unit).to_string();
    let mut rest = value % unit;
    if rest != 0 {
        text.push('.');
    }
    while rest != 0 {
        text.push(char::from(b'0' + (rest * 10 / unit) as u8));
        rest = rest * 10 % unit;
    }
    text
}

/// Spells an amount; bits go on the first of `ladders` that needs few digits.
fn spell(amount: Amount, ladders: &[Ladder]) -> (String, &'static str) {
    let plain = |unit| (decimal(amount.millionths, Amount::ONE), unit);
    match amount.kind {
        Kind::Packets if amount.millionths == Amount::ONE => plain("packet"),
        Kind::Packets => plain("packets"),
        Kind::Connections => plain("conn"),
        Kind::Bits => ladders
            .iter()
            .filter(|ladder| amount.millionths >= ladder.first * Amount::ONE)
            .map(|ladder| ladder.spell(amount.millionths))
            .min_by_key(|(number, _)| number.len().max(5))
            .unwrap_or_else(|| plain("bit")),
    }
}

fn write(f: &mut fmt::Formatter<'_>, (number, unit): (String, &str)) -> fmt::Result {
    write!(f, "{number}{}{unit}", if f.alternate() { "" } else { " " })
}

/// A reading of a gauge: bytes of memory, or a plain number.
pub(super) fn mark(gauge: &GaugeSpec, mark: f64) -> String {
    if !gauge.is_memory() || mark < 1.0 {
        return mark.to_string();
    }
    let amount = Amount { kind: Kind::Bits, millionths: mark as u128 * 8 * Amount::ONE };
    let (number, unit) = spell(amount, &[BYTES, BINARY]);
    number + unit
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write(f, spell(*self, &[BITS, BYTES, BINARY]))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SECOND: Duration = Duration::from_secs(1);
        let Self::Limited { amount, period } = *self else { return f.write_str("unlimited") };
        if *self == Self::ZERO {
            return f.write_str("0");
        } else if amount.kind == Kind::Packets && period == SECOND {
            return write(f, PPS.spell(amount.millionths));
        }
        // Speeds are told in bits, and quotas in bytes.
        let ladders = if period > SECOND { [BYTES, BITS, BINARY] } else { [BITS, BYTES, BINARY] };
        write(f, spell(amount, &ladders))?;
        match Time(period).whole() {
            (1, unit) => write!(f, "/{unit}"),
            (count, unit) => write!(f, "/{count}{unit}"),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Amount(amount) => amount.fmt(f),
            Self::Time(time) => Time(*time).fmt(f),
        }
    }
}

impl Time {
    fn whole(self) -> (u128, &'static str) {
        const UNITS: [(u128, &str); 6] = [
            (86_400_000_000_000, "day"),
            (3_600_000_000_000, "h"),
            (60_000_000_000, "min"),
            (1_000_000_000, "s"),
            (1_000_000, "ms"),
            (1_000, "us"),
        ];
        let nanos = self.0.as_nanos();
        let unit = UNITS.into_iter().find(|(size, _)| nanos.is_multiple_of(*size));
        match unit.map_or((nanos, "ns"), |(size, name)| (nanos / size, name)) {
            (2.., "day") => (nanos / UNITS[0].0, "days"),
            whole => whole,
        }
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.whole() {
            (0, _) => f.write_str("0"),
            (count, unit) => write(f, (count.to_string(), unit)),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bits => "bits or bytes",
            Self::Packets => "packets",
            Self::Connections => "connections",
        })
    }
}
