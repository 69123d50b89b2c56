//! The validated rule model. An `Option` is a key that was left out, so its default can follow
//! the other keys when they change.
//!
//! The serde form of these types is kept in the kernel: see [`stored`] before changing one.

use std::{ops::RangeInclusive, path::PathBuf, sync::Arc, time::Duration};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Amount, Kind, Rate, Size, stored};

pub const MAX_RULES: usize = 64;
pub const DEFAULT_MAX_FLOWS: u32 = 262_144;
pub const DEFAULT_COLD_FACTOR: f64 = 3.0;

/// Everything that shaper enforces on one interface.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub max_flows: u32,
    pub hook: HookChoice,
    pub rules: Vec<Rule>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { max_flows: DEFAULT_MAX_FLOWS, hook: HookChoice::Auto, rules: Vec::new() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum HookChoice {
    #[default]
    Auto,
    Xdp,
    Tc,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub name: String,
    pub origin: Origin,
    pub enabled: bool,
    pub direction: Direction,
    pub matches: Matches,
    /// `None` is an `allow` rule.
    pub limit: Option<Limit>,
}

/// What made a rule, which decides whether `apply` may remove it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    Command,
    File,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Direction {
    #[default]
    Ingress,
    Egress,
    /// Also egress, with source and destination swapped and buckets of its own.
    Both,
}

/// Which packets a rule applies to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Matches {
    pub src: Set<IpNet>,
    pub dst: Set<IpNet>,
    pub proto: Set<u8>,
    pub sport: Set<RangeInclusive<u16>>,
    pub dport: Set<RangeInclusive<u16>>,
    pub vlan: Set<RangeInclusive<u16>>,
}

/// A value is in the set if `include` is empty or holds it, and `exclude` does not. So a packet
/// that has no such field at all (ICMP has no port) is in just the sets with an empty `include`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Set<T> {
    pub include: Vec<T>,
    pub exclude: Vec<T>,
}

impl<T> Default for Set<T> {
    fn default() -> Self {
        Self { include: Vec::new(), exclude: Vec::new() }
    }
}

impl<T> Set<T> {
    pub fn is_any(&self) -> bool {
        self.include.is_empty() && self.exclude.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    pub per: Per,
    pub prefix4: u8,
    pub prefix6: u8,
    #[serde(with = "stored::table")]
    pub table: Option<Arc<Table>>,
    /// Never `Per::Total`.
    pub fair: Option<Per>,
    pub rate: Rate,
    pub burst: Option<Size>,
    pub initial: Option<Size>,
    pub peak: Option<Rate>,
    pub window: bool,
    pub warm_up: Option<WarmUp>,
    pub follow: Option<Follow>,
    pub over: Over,
    pub overhead: u16,
    pub observe: bool,
}

impl Limit {
    /// A limit with every other key at its default.
    pub fn new(rate: Rate) -> Self {
        Self {
            per: Per::Flow,
            prefix4: 32,
            prefix6: 64,
            table: None,
            fair: None,
            rate,
            burst: None,
            initial: None,
            peak: None,
            window: false,
            warm_up: None,
            follow: None,
            over: Over::Drop,
            overhead: 0,
            observe: false,
        }
    }

    /// What the limit counts. A rate of `0` or `unlimited` leaves that to the table.
    pub fn kind(&self) -> Kind {
        let subscribers = self.table.iter().flat_map(|table| &table.subscribers);
        let mut rates = std::iter::once(self.rate).chain(subscribers.map(|row| row.rate));
        rates.find_map(Rate::unit).unwrap_or(Kind::Bits)
    }

    /// The burst of a bucket that runs at `rate`: the rule's own, or a subscriber's.
    pub fn burst_at(&self, rate: Rate, own: Option<Size>) -> Amount {
        let none = Amount::whole(rate.kind(), 0);
        let Rate::Limited { amount, period } = rate else { return none };
        match own.or(self.burst) {
            _ if amount.millionths == 0 => none,
            _ if self.window => amount,
            Some(size) => size.at(rate),
            None if matches!(self.over, Over::Delay { .. }) => none,
            None if period > Duration::from_secs(1) => amount,
            // 250 ms outlasts TCP's 200 ms timeout, which would stall a sender on a short path.
            None => std::cmp::max_by_key(
                rate.over(Duration::from_millis(250)),
                Amount::frames(amount.kind, 10),
                |amount| amount.millionths,
            ),
        }
    }

    /// The capacity of the queue of a bucket that runs at `rate`.
    pub fn queue_at(&self, rate: Rate) -> Amount {
        match self.over {
            Over::Delay { queue, .. } => {
                queue.unwrap_or(Size::Time(Duration::from_millis(100))).at(rate)
            }
            Over::Drop | Over::Reject => Amount::whole(rate.kind(), 0),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Per {
    #[default]
    Flow,
    Src,
    Dst,
    Total,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WarmUp {
    /// At most a day.
    pub period: Duration,
    /// Above 1, and at most 1,000.
    #[serde(with = "stored::float")]
    pub cold_factor: f64,
}

/// What moves a rule's rate between `rate` and `min_rate`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Follow {
    pub min_rate: Rate,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    Gauge {
        gauge: GaugeSpec,
        #[serde(with = "stored::float")]
        low: f64,
        #[serde(with = "stored::float")]
        high: f64,
    },
    Yield {
        to: String,
        above: Rate,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum GaugeSpec {
    HostMemory,
    CgroupMemory(PathBuf),
    ProcessMemory(u32),
    File(PathBuf),
    /// `custom:NAME`: supplied by a program that embeds the library.
    Custom(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Over {
    Drop,
    Reject,
    Delay { queue: Option<Size>, initial_queue: Option<Size> },
}

/// A rate for each subscriber. Names are unique, and so are prefixes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    pub subscribers: Vec<Subscriber>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Subscriber {
    pub name: String,
    pub addresses: Vec<IpNet>,
    pub rate: Rate,
    pub burst: Option<Size>,
}

impl GaugeSpec {
    /// Whether readings and marks are bytes of memory.
    pub fn is_memory(&self) -> bool {
        !matches!(self, Self::File(_) | Self::Custom(_))
    }
}
