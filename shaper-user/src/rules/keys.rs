//! The one list of keys, from which flags, files, help and suggestions are all made.

/// What a key takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// On or off.
    Switch,
    /// One value, called this in the help.
    One(&'static str),
    /// Values that commas, repeated flags or an array separate.
    List(&'static str),
}

macro_rules! keys {
    ($($group:literal { $($key:ident $name:literal $shape:expr, $help:literal;)* })*) => {
        /// A key of a rule or of its interface. The order is that of the help and of `show`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Key {
            $($(#[doc = $help] $key,)*)*
        }

        impl Key {
            pub const ALL: &[Self] = &[$($(Self::$key,)*)*];

            pub const fn name(self) -> &'static str {
                match self { $($(Self::$key => $name,)*)* }
            }

            pub const fn shape(self) -> Shape {
                use Shape::{List, One, Switch};
                match self { $($(Self::$key => $shape,)*)* }
            }

            pub const fn help(self) -> &'static str {
                match self { $($(Self::$key => $help,)*)* }
            }

            /// The heading that the help puts the key under.
            pub const fn group(self) -> &'static str {
                match self { $($(Self::$key => $group,)*)* }
            }
        }
    };
}

keys! {
    "Rule" {
        Name "name" One("NAME"), "The rule's name (default: its direction)";
        Enabled "enabled" Switch, "Whether the rule is in force (default: true)";
    }
    "Which packets" {
        Direction "direction" One("WAY"), "ingress (default), egress or both";
        Src "src" List("ADDRESSES"), "Source addresses and prefixes; ! excludes; @FILE reads a list";
        Dst "dst" List("ADDRESSES"), "Destination addresses and prefixes, as for src";
        Proto "proto" List("PROTOCOLS"), "IP protocols by name or number, such as tcp,udp";
        Sport "sport" List("PORTS"), "Source ports and ranges, such as 80,8000-8100 or !22";
        Dport "dport" List("PORTS"), "Destination ports and ranges, as for sport";
        Vlan "vlan" List("IDS"), "Outer VLAN ids and ranges";
        Allow "allow" Switch, "Let matching packets bypass every limit";
    }
    "Who shares a bucket" {
        Per "per" One("KEY"), "flow (default), src, dst or total";
        Prefix4 "prefix4" One("BITS"), "IPv4 prefix length of a src or dst key (default: 32)";
        Prefix6 "prefix6" One("BITS"), "IPv6 prefix length of a src or dst key (default: 64)";
        Table "table" One("CSV"), "A rate for each subscriber: name,address,rate and maybe burst";
        RateColumn "rate-column" One("HEADER"), "The table's column of rates (default: rate)";
        RateUnit "rate-unit" One("UNIT"), "The unit of bare numbers in that column, such as mbit";
        Fair "fair" One("KEY"), "Share a total rate fairly among each flow, src or dst";
    }
    "How much" {
        Rate "rate" One("RATE"), "Such as 3mbit, 375kB/s, 100pps, 10conn/s, 0 or unlimited";
        Burst "burst" One("SIZE"), "An amount, or a time at the rate (default: 250ms)";
        Initial "initial" One("SIZE"), "Tokens in a new bucket (default: the burst)";
        Peak "peak" One("RATE"), "A higher rate that even a burst may not exceed";
        Window "window" Switch, "Make the rate a quota for each interval, such as 10GB/day";
        WarmUp "warm-up" One("TIME"), "Start slow, and reach the rate after this long under load";
        ColdFactor "cold-factor" One("N"), "How many times slower a cold bucket is (default: 3)";
        Gauge "gauge" One("GAUGE"), "memory:host, memory:cgroup:PATH, memory:pid:N or file:PATH";
        GaugeLow "gauge-low" One("MARK"), "The reading up to which the full rate holds";
        GaugeHigh "gauge-high" One("MARK"), "The reading from which min-rate holds";
        YieldTo "yield-to" One("RULE"), "Fall to min-rate while this rule is busy";
        YieldAbove "yield-above" One("RATE"), "The rate above which that rule counts as busy";
        MinRate "min-rate" One("RATE"), "The lowest rate under gauge or yield-to; may be 0";
    }
    "What happens to the excess" {
        Over "over" One("ACTION"), "drop (default), delay (queue it) or reject (tell the sender)";
        Queue "queue" One("SIZE"), "The queue's capacity, as a time or an amount (default: 100ms)";
        InitialQueue "initial-queue" One("SIZE"), "The queue's starting fill (default: 0)";
        Overhead "overhead" One("BYTES"), "Bytes added to each packet's cost";
        Observe "observe" Switch, "Count what would be refused, and refuse nothing";
    }
    "Interface" {
        MaxFlows "max-flows" One("N"), "Keys that the flow table holds (default: 262144)";
        Hook "hook" One("HOOK"), "Where ingress is limited: auto (default), xdp or tc";
    }
}

impl Key {
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|key| key.name() == name)
    }

    pub const fn is_of_interface(self) -> bool {
        matches!(self, Self::MaxFlows | Self::Hook)
    }

    /// Whether an `allow` rule has no use for the key.
    pub(super) fn is_of_limit(self) -> bool {
        self > Self::Allow && !self.is_of_interface()
    }
}

impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}
