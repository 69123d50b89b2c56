//! The rules of one direction, compiled. A plan is frozen before its program is loaded, so the
//! verifier reads it as constants and removes the code of every feature that it does not use.

use bytemuck::{Pod, Zeroable};

use crate::{
    machine::{at, opaque},
    pace::{BYTE_SHIFT, PACKET_SHIFT},
    packet::Packet,
};

pub const MAX_RULES: usize = 64;
/// Room for a trial's rules and for those that come back after it.
pub const SLOTS: usize = 2 * MAX_RULES;

/// Each of the first rules of a set has code of its own, in which its settings are constants.
pub const UNROLLED: u32 = 4;

/// Bits of [`Rule::features`] and [`Plan::features`].
pub mod feature {
    /// Its buckets are in the flow table.
    pub const KEYED: u32 = 1 << 0;
    /// It has one bucket for all.
    pub const TOTAL: u32 = 1 << 1;
    pub const TABLE: u32 = 1 << 2;
    pub const FAIR: u32 = 1 << 3;
    pub const PACKETS: u32 = 1 << 4;
    pub const CONNECTIONS: u32 = 1 << 5;
    pub const OVERHEAD: u32 = 1 << 6;
    pub const WINDOW: u32 = 1 << 7;
    pub const PEAK: u32 = 1 << 8;
    pub const WARM_UP: u32 = 1 << 9;
    /// It turns between two paces, by a gauge or by yielding.
    pub const TURNS: u32 = 1 << 10;
    pub const YIELDS: u32 = 1 << 11;
    pub const DELAY: u32 = 1 << 12;
    /// Sparse flows skip its queue.
    pub const SPARSE: u32 = 1 << 13;
    pub const REJECT: u32 = 1 << 14;
    pub const OBSERVE: u32 = 1 << 15;
    /// Its busy keys go through the per-CPU cache.
    pub const CACHED: u32 = 1 << 16;
    /// It matters when its buckets are made.
    pub const EAGER: u32 = 1 << 17;
    /// In a large table, its other keys go through vouchers.
    pub const VOUCHERS: u32 = 1 << 18;

    // The rest are of a whole plan.
    /// There are more rules than [`super::UNROLLED`].
    pub const MANY: u32 = 1 << 22;
    /// A packet may meet more than one rule.
    pub const SEVERAL: u32 = 1 << 23;
    pub const TRIAL: u32 = 1 << 24;
    /// Frames start with an IP header.
    pub const BARE: u32 = 1 << 25;
    /// Time is [`crate::state::Shared::manual_time`].
    pub const MANUAL_CLOCK: u32 = 1 << 26;
    pub const LOG: u32 = 1 << 27;
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Plan {
    /// All that any rule uses.
    pub features: u32,
    /// 0 for ingress, 1 for egress.
    pub way: u32,
    /// Covers the index of every rule. With one rule it is 0, which makes that rule constant too.
    pub index_mask: u32,
    /// Added to the tick, so that nothing cached under other rules is used.
    pub nonce: u32,
    /// The capacity of the flow table.
    pub flows: u32,
    /// Covers the index of every bit of the table's filter.
    pub filter_mask: u32,
    /// The number of the generation that made the flow table.
    pub table: u32,
    /// The length of a tick of the manual clock.
    pub manual_tick: u32,
    /// When the second set of rules takes over from the first.
    pub trial_end: u64,
    pub cpus: u32,
    pub generation: u32,
    pub subscribers: u32,
    /// Covers the index of every lookup word.
    pub lookup_mask: u32,
    pub seeds: [u64; 10],
    pub sets: [RuleSet; 2],
    pub rules: [Rule; SLOTS],
    /// By the index of the rule that yields.
    pub watches: [Watch; SLOTS],
}

impl Plan {
    #[inline(always)]
    pub fn uses(&self, feature: u32) -> bool {
        self.features & feature != 0
    }

    #[inline(always)]
    pub fn rule(&self, index: u64) -> RuleRef<'_> {
        let rule = at(&self.rules, index & u64::from(self.index_mask));
        RuleRef { rule, features: rule.features & self.features }
    }
}

/// Rules that are in force together. In a mask, bit `n` is the set's rule `n`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RuleSet {
    pub limits: u64,
    pub allows: u64,
    /// The rules that ask nothing of an IP header.
    pub unaddressed: u64,
    /// The rules that meet only the start of a connection.
    pub connections: u64,
    /// The rules whose packets must be looked up among the known connections.
    pub tracked: u64,
    /// The connection rules that only learn UDP flows until `learning_end`.
    pub learning: u64,
    pub learning_end: u64,
    /// The rules for which it matters when a bucket is made.
    pub eager: u64,
    /// The rules that another yields to.
    pub watched: u64,
    /// The index of its first rule, and how many it has.
    pub first: u32,
    pub count: u32,
    /// The rules that yield, in either direction, are among this many from `first`.
    pub watches: u32,
    /// Where the mask for each value of a field is among the lookup words; 0 if no rule asks.
    pub proto: u32,
    pub vlan: u32,
    pub ports: [u32; 2],
    pub padding: u32,
    pub addresses: [Ranges; 2],
    /// The index of a rule, by [`RuleSet::place`] of its bit.
    pub indexes: [u8; MAX_RULES],
}

impl RuleSet {
    /// A different number below 64 for each single bit: BPF cannot count trailing zeros.
    #[inline(always)]
    pub fn place(bit: u64) -> u64 {
        const DE_BRUIJN: u64 = 0x03f7_9d71_b4cb_0a89;
        opaque(bit).wrapping_mul(DE_BRUIJN) >> 58
    }

    /// The index of the rule of a single bit.
    #[inline(always)]
    pub fn index(&self, bit: u64) -> u64 {
        (*at(&self.indexes, Self::place(bit))).into()
    }

    /// The index of each rule in `mask`, which has at most `count`, in order.
    #[inline(always)]
    pub fn each(&self, mut mask: u64, count: u32) -> impl Iterator<Item = u64> {
        crate::machine::steps(count, MAX_RULES as u32).map_while(move |_| {
            let bit = mask & mask.wrapping_neg();
            mask ^= bit;
            (bit != 0).then(|| self.index(bit))
        })
    }
}

/// A value for every address, as a search tree for each family; see [`crate::matching`].
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Ranges {
    pub v4: Tree,
    pub v6: Tree,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Tree {
    /// Where it starts among the lookup words; 0 if there is none.
    pub start: u32,
    pub depth: u32,
}

/// A hash table of most of a tree's ranges: those that are prefixes of the commonest length.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Shortcuts {
    /// Where it starts among the lookup words; 0 if there is none.
    pub start: u32,
    /// Covers the index of every line.
    pub line_mask: u32,
    /// The bits of the prefix, among the first 64 of an address.
    pub prefix_mask: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Rule {
    pub features: u32,
    /// Where its counters and its state are.
    pub slot: u32,
    pub key: KeyMask,
    /// Keeps its keys apart from those of other rules.
    pub salt: u64,
    /// The key of its bucket for all.
    pub total: u64,
    pub overhead: u32,
    /// The index of its first pace. The one that it turns to follows, and then its peak.
    pub pace: u32,
    /// The index of the pace of subscriber 0.
    pub subscriber_paces: u32,
    /// Seconds of silence after which a bucket is as good as new.
    pub hold: u32,
    /// The length of its window or of its warm-up.
    pub period: u64,
    /// The cold factor less one, and heat lost for each that the same units would gain; 16.16.
    pub coldness: u32,
    pub cooling: u32,
    pub subscribers: Ranges,
    /// For IPv4 and IPv6.
    pub shortcuts: [Shortcuts; 2],
}

/// The bits of a packet that choose its bucket.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct KeyMask {
    pub src4: u32,
    pub dst4: u32,
    /// All ones if ports and protocol count.
    pub transport: u32,
    /// Not zero if subscribers are found by destination.
    pub by_dst: u32,
    pub src6: [u32; 4],
    pub dst6: [u32; 4],
}

/// A rule, whose features the verifier knows to be among the plan's.
#[derive(Clone, Copy)]
pub struct RuleRef<'a> {
    rule: &'a Rule,
    features: u32,
}

impl core::ops::Deref for RuleRef<'_> {
    type Target = Rule;

    #[inline(always)]
    fn deref(&self) -> &Rule {
        self.rule
    }
}

/// What a packet costs, in bytes or in packets.
#[derive(Clone, Copy)]
pub struct Cost {
    pub whole: u32,
    pub first: u32,
}

impl RuleRef<'_> {
    #[inline(always)]
    pub fn has(&self, feature: u32) -> bool {
        self.features & feature != 0
    }

    #[inline(always)]
    pub fn cost(&self, packet: &Packet) -> Cost {
        if self.has(feature::PACKETS) {
            let whole = if self.has(feature::CONNECTIONS) { 1 } else { packet.segments };
            Cost { whole, first: 1 }
        } else if self.has(feature::OVERHEAD) {
            let whole = packet.bytes + self.overhead * packet.segments;
            Cost { whole, first: packet.first + self.overhead }
        } else {
            Cost { whole: packet.bytes, first: packet.first }
        }
    }

    /// From a cost to units.
    #[inline(always)]
    pub fn shift(&self) -> u32 {
        if self.has(feature::PACKETS) { PACKET_SHIFT } else { BYTE_SHIFT }
    }
}

/// What one rule yields to.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Watch {
    /// The watched rule's bit, if it is in this direction.
    pub target: u64,
    /// The amount in a second above which the rule yields.
    pub above: u64,
    /// The amount that a CPU may keep to itself within a tick.
    pub batch: u64,
    /// [`feature::PACKETS`], [`feature::CONNECTIONS`], or neither for bytes.
    pub counts: u32,
    pub slot: u16,
    pub pace: u16,
}
