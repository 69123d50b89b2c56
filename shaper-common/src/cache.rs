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
    machine::{at_mut, same},
    pace::{BYTE_SHIFT, PACKET_SHIFT},
    packet::Packet,
    plan::{Cost, RuleRef, SLOTS, feature},
    state::{Flow, Local, Tally},
};

pub const PAIRS: usize = 2048;
const NEVER_DRY: u32 = u32::MAX;
const BYTE_BITS: u32 = 36;

#[repr(C, align(64))]
#[derive(Zeroable)]
pub struct Cache {
    keyed: [[Entry; 2]; PAIRS],
    /// A total is never crowded out.
    totals: [[Entry; 2]; 2 * SLOTS],
}

#[repr(C, align(8))]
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
pub fn name(rule: RuleRef<'_>, key: u64) -> u64 {
    key | u64::from(rule.has(feature::PACKETS))
}

#[inline(always)]
fn packed(packet: &Packet) -> u64 {
    u64::from(packet.segments) << BYTE_BITS | u64::from(packet.bytes)
}

impl Cache {
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.keyed.iter().chain(&self.totals).flatten()
    }

    /// The two entries that may hold the key.
    #[inline(always)]
    fn pair(&mut self, key: u64, may_be_total: bool) -> &mut [Entry; 2] {
        if may_be_total && key::place(key) == key::TOTAL {
            at_mut(&mut self.totals, key >> (key::INDEX_SHIFT + 1))
        } else {
            at_mut(&mut self.keyed, key >> key::INDEX_SHIFT)
        }
    }

    /// The one of them that holds it, or else either. There is no branch, as each is as likely.
    #[inline(always)]
    fn nearest(&mut self, rule: RuleRef<'_>, key: u64) -> (&mut Entry, u64) {
        let pair = self.pair(key, rule.has(feature::TOTAL | feature::FAIR));
        let side = same(pair[1].name, name(rule, key));
        (&mut pair[side as usize], side)
    }
}

impl Entry {
    #[inline(always)]
    pub fn unsettled(&self) -> Unsettled {
        let bytes = self.served & ((1 << BYTE_BITS) - 1);
        let served = Tally { packets: self.served >> BYTE_BITS, bytes };
        let Self { name, tokens, total, .. } = *self;
        Unsettled { name, served, passed: self.dry == NEVER_DRY, tokens, also: total }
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
    let (entry, _) = local.cache.nearest(rule, key);
    if entry.name != name(rule, key) || entry.stamp != local.stamp {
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
pub fn undo(local: &mut Local, rule: RuleRef<'_>, key: u64) {
    let (entry, _) = local.cache.nearest(rule, key);
    entry.tokens += rule.cost(&local.packet).whole;
    entry.served -= packed(&local.packet);
}

/// The entry that [`claim`] has given the key.
#[inline(always)]
pub fn claimed<'a>(local: &'a mut Local, rule: RuleRef<'_>, key: u64) -> &'a mut Entry {
    local.cache.nearest(rule, key).0
}

/// Empties an entry for the key: the one that it has, or for a busy key one that has gone unused.
#[inline(always)]
pub fn claim(
    env: &impl Env,
    local: &mut Local,
    rule: RuleRef<'_>,
    key: u64,
    busy: bool,
    most: u32,
) -> bool {
    let (entry, mut side) = local.cache.nearest(rule, key);
    if entry.name == name(rule, key) {
        // Tokens from before a cut in the rate must not refill the smaller bucket.
        entry.tokens = entry.tokens.min(most);
        if entry.served | u64::from(entry.tokens) == 0 {
            (entry.stamp, entry.dry) = (local.stamp, NEVER_DRY);
            return true;
        }
    } else {
        if !busy {
            return false;
        }
        let stamp = local.stamp;
        side = match local
            .cache
            .pair(key, true)
            .each_ref()
            .map(|entry| stamp.wrapping_sub(entry.stamp) > 1)
        {
            [true, _] => 0,
            [_, true] => 1,
            _ => return false,
        };
    }
    env.call(Step::Settle, local, name(rule, key), side);
    true
}

/// Hands one of a key's two entries over to it, and gives what was there back to its bucket.
#[inline(always)]
pub fn settle(env: &impl Env, local: &mut Local, name: u64, side: u64) -> Option<()> {
    let empty = Entry { name, stamp: local.stamp, dry: NEVER_DRY, ..Entry::zeroed() };
    let entry = core::mem::replace(at_mut(local.cache.pair(name, true), side), empty);
    entry.unsettled().settle(env).map(drop)
}

/// What an entry or a voucher holds that belongs to its bucket.
pub struct Unsettled {
    pub name: u64,
    pub served: Tally,
    /// Whether it passed those packets, or dropped them.
    pub passed: bool,
    pub tokens: u32,
    pub also: u16,
}

impl Unsettled {
    #[inline(always)]
    pub fn key(&self) -> u64 {
        self.name & !1
    }

    #[inline(always)]
    pub fn count(&self, flow: &Flow) {
        if self.passed { &flow.passed } else { &flow.dropped }.add(self.served);
    }

    /// Returns the bucket, if the key still has one.
    #[inline(always)]
    pub fn settle<'a>(&self, env: &'a impl Env) -> Option<&'a Flow> {
        let flow = key::bucket(env, Some(self.key()).filter(|&key| key != 0)?)?;
        self.count(flow);
        let shift = if self.name & 1 == 0 { BYTE_SHIFT } else { PACKET_SHIFT };
        decide::refund(env, flow, self.also, u64::from(self.tokens) << shift);
        Some(flow)
    }
}
