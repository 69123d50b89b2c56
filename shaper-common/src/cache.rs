//! Each CPU's cache of its busiest keys, which spares their packets the flow table and every
//! cache line of another CPU.
//!
//! For one tick, an entry holds either tokens that were taken from the bucket ahead of time (a
//! lease), or the fact that the bucket is dry. It counts the packets that it serves. Unused tokens
//! and the count go back to the bucket when the entry is next filled.

use bytemuck::Zeroable;

use crate::{
    decide::{self, Outcome},
    env::{Env, Step},
    key,
    machine::opaque,
    pace::{BYTE_SHIFT, PACKET_SHIFT},
    packet::Packet,
    plan::{Cost, RuleRef, SLOTS, feature},
    state::{Local, Tally},
};

/// Pairs of entries for hashed keys and subscribers. Totals have pairs of their own after these.
pub const PAIRS: usize = 2048;
const ENTRIES: usize = 2 * (PAIRS + 2 * SLOTS);
const NEVER_DRY: u32 = u32::MAX;
const BYTE_BITS: u32 = 36;

#[repr(C, align(64))]
#[derive(Zeroable)]
pub struct Cache {
    pub entries: [Entry; ENTRIES],
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub struct Entry {
    /// The bucket's key, with bit 0 set if tokens are packets.
    name: u64,
    stamp: u32,
    tokens: u32,
    /// The lowest cost that the bucket refuses.
    dry: u32,
    outcome: u16,
    /// One more than the index of a total that also gave the tokens, or 0.
    total: u16,
    /// Packets in the high bits, bytes in the low.
    served: u64,
}

#[inline(always)]
fn name(rule: RuleRef<'_>, key: u64) -> u64 {
    key | u64::from(rule.has(feature::PACKETS))
}

#[inline(always)]
fn packed(packet: &Packet) -> u64 {
    u64::from(packet.segments) << BYTE_BITS | u64::from(packet.bytes)
}

/// The index of the first entry that may hold the key.
#[inline(always)]
fn pair(rule: RuleRef<'_>, key: u64) -> u64 {
    let index = opaque(key::index(key).into());
    if rule.has(feature::TOTAL | feature::FAIR) && key::place(key) == key::TOTAL {
        2 * PAIRS as u64 + (index & (4 * SLOTS as u64 - 2))
    } else {
        2 * (index % PAIRS as u64)
    }
}

impl Cache {
    #[inline(always)]
    pub fn entry(&mut self, index: u64) -> Option<&mut Entry> {
        self.entries.get_mut(opaque(index) as usize)
    }

    /// The index of the key's entry, if it has one.
    #[inline(always)]
    fn find(&self, rule: RuleRef<'_>, key: u64) -> Option<usize> {
        let (first, name) = (pair(rule, key) as usize, name(rule, key));
        // Chosen with no branch: either entry is as likely.
        let difference = self.entries.get(first)?.name ^ name;
        let second = opaque(difference | difference.wrapping_neg()) >> 63;
        let index = first + second as usize;
        (self.entries.get(index)?.name == name).then_some(index)
    }
}

impl Entry {
    pub fn key(&self) -> u64 {
        self.name & !1
    }

    /// What it has passed and dropped that its bucket has not yet counted.
    #[inline(always)]
    pub fn uncounted(&self) -> (Tally, bool) {
        let bytes = self.served & ((1 << BYTE_BITS) - 1);
        (Tally { packets: self.served >> BYTE_BITS, bytes }, self.dry == NEVER_DRY)
    }

    #[inline(always)]
    pub fn lease(&mut self, tokens: u32, total: u16) {
        (self.tokens, self.total) = (tokens, total);
    }

    #[inline(always)]
    pub fn refuse(&mut self, level: u32, outcome: Outcome) {
        (self.dry, self.outcome) = (level + 1, outcome.0 as u16);
    }
}

/// The verdict, if this CPU can give it alone.
#[inline(always)]
pub fn probe(local: &mut Local, rule: RuleRef<'_>, key: u64, cost: Cost) -> Option<Outcome> {
    let index = local.cache.find(rule, key)?;
    let entry = local.cache.entries.get_mut(index)?;
    if entry.stamp != local.stamp {
        return None;
    }
    let outcome = if cost.whole <= entry.tokens {
        entry.tokens -= cost.whole;
        Outcome::LEASED
    } else if cost.first >= entry.dry {
        Outcome(entry.outcome.into())
    } else {
        return None;
    };
    entry.served += packed(&local.packet);
    Some(outcome)
}

/// Takes back a pass that [`probe`] gave this packet.
#[inline(always)]
pub fn undo(local: &mut Local, rule: RuleRef<'_>, key: u64) -> Option<()> {
    let index = local.cache.find(rule, key)?;
    let entry = local.cache.entry(index as u64)?;
    entry.tokens += rule.cost(&local.packet).whole;
    entry.served -= packed(&local.packet);
    Some(())
}

/// An empty entry for the key: the one that it has, or for a busy key one that has gone unused.
#[inline(always)]
pub fn claim(
    env: &impl Env,
    local: &mut Local,
    rule: RuleRef<'_>,
    key: u64,
    busy: bool,
) -> Option<u64> {
    let index = match local.cache.find(rule, key) {
        Some(index) => index as u64,
        None if busy => {
            let (first, stamp) = (pair(rule, key), local.stamp);
            let mut unused = |index| {
                local.cache.entry(index).is_some_and(|entry| stamp.wrapping_sub(entry.stamp) > 1)
            };
            if unused(first) { first } else { unused(first + 1).then_some(first + 1)? }
        }
        None => return None,
    };
    env.call(Step::Settle, local, index, 0);
    let (name, stamp) = (name(rule, key), local.stamp);
    *local.cache.entry(index)? = Entry { name, stamp, dry: NEVER_DRY, ..Entry::zeroed() };
    Some(index)
}

/// Gives an entry's tokens and counts back to its bucket.
#[inline(always)]
pub fn settle(env: &impl Env, local: &mut Local, index: u64) -> Option<()> {
    let entry = local.cache.entry(index).filter(|entry| entry.name != 0)?;
    let flow = key::bucket(env, entry.key())?;
    let (tally, passed) = entry.uncounted();
    entry.served = 0;
    if passed { &flow.passed } else { &flow.dropped }.add(tally);
    let shift = if entry.name & 1 == 0 { BYTE_SHIFT } else { PACKET_SHIFT };
    decide::refund(env, flow, entry.total, u64::from(entry.tokens) << shift);
    Some(())
}
