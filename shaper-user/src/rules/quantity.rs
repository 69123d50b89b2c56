//! Amounts, rates and sizes, held exactly.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What a limit counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Kind {
    Bits,
    Packets,
    Connections,
}

/// A number of bits, packets or connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Amount {
    pub kind: Kind,
    /// In millionths, so that `0.5pps` is exact.
    pub millionths: u128,
}

impl Amount {
    pub const ONE: u128 = 1_000_000;

    pub const fn whole(kind: Kind, count: u64) -> Self {
        Self { kind, millionths: count as u128 * Self::ONE }
    }

    /// `count` full Ethernet frames, packets or connections.
    pub const fn frames(kind: Kind, count: u64) -> Self {
        match kind {
            Kind::Bits => Self::whole(kind, count * 1514 * 8),
            Kind::Packets | Kind::Connections => Self::whole(kind, count),
        }
    }
}

/// An amount in each period, as it was written: `600packets/min` is not `10pps`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Rate {
    Unlimited,
    /// A bare `0` is no bits a second.
    Limited {
        amount: Amount,
        period: Duration,
    },
}

impl Rate {
    /// A bare `0`.
    pub const ZERO: Self = Self::zero(Kind::Bits);

    pub const fn zero(kind: Kind) -> Self {
        Self::Limited { amount: Amount::whole(kind, 0), period: Duration::from_secs(1) }
    }

    pub const fn is_zero(self) -> bool {
        matches!(self, Self::Limited { amount, .. } if amount.millionths == 0)
    }

    /// The kind that the rate was written in: none for `unlimited` and a bare `0`.
    pub fn unit(self) -> Option<Kind> {
        (self != Self::Unlimited && self != Self::ZERO).then(|| self.kind())
    }

    /// Whether this is strictly faster than `other`, which is of the same kind.
    pub fn exceeds(self, other: Self) -> bool {
        match (self, other) {
            (_, Self::Unlimited) => false,
            (Self::Unlimited, _) => true,
            (Self::Limited { amount, period }, Self::Limited { amount: other, period: time }) => {
                amount.millionths.saturating_mul(time.as_nanos())
                    > other.millionths.saturating_mul(period.as_nanos())
            }
        }
    }

    /// An unlimited rule counts bytes.
    pub const fn kind(self) -> Kind {
        match self {
            Self::Unlimited => Kind::Bits,
            Self::Limited { amount, .. } => amount.kind,
        }
    }

    /// What the rate earns in `time`; nothing if it is unlimited.
    pub fn over(self, time: Duration) -> Amount {
        let millionths = match self {
            Self::Unlimited => 0,
            Self::Limited { amount, period } => {
                amount.millionths.saturating_mul(time.as_nanos()) / period.as_nanos()
            }
        };
        Amount { kind: self.kind(), millionths }
    }
}

/// The size of a burst or a queue. A bare `0` is no time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Size {
    Amount(Amount),
    Time(Duration),
}

impl Size {
    pub fn at(self, rate: Rate) -> Amount {
        match self {
            Self::Amount(amount) => amount,
            Self::Time(time) => rate.over(time),
        }
    }
}
