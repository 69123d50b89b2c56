//! Amounts, rates and sizes, held exactly.

use std::time::Duration;

/// What a limit counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Bits,
    Packets,
    Connections,
}

/// A number of bits, packets or connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rate {
    Unlimited,
    /// A bare `0` is no bits a second.
    Limited {
        amount: Amount,
        period: Duration,
    },
}

impl Rate {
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
