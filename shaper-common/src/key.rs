//! The 8-byte keys of buckets.
//!
//! Bit 0 is free for the cache. Bits 1 and 2 say where the bucket is. The rest are a seeded hash,
//! or an index and a tag.

use crate::{
    env::{Env, Step},
    machine::at,
    packet::{Tuple, family},
    plan::{KeyMask, Plan, RuleRef, feature},
    state::{Flow, Local},
};

pub const INDEX_SHIFT: u32 = 3;
const PLACE: u64 = 0b110;
pub const HASHED: u64 = 0b010;
pub const TOTAL: u64 = 0b100;
pub const SUBSCRIBER: u64 = 0b110;

pub const WHOLE_TUPLE: KeyMask =
    KeyMask { src4: !0, dst4: !0, transport: !0, by_dst: 0, src6: [!0; 4], dst6: [!0; 4] };

#[inline(always)]
pub const fn place(key: u64) -> u64 {
    key & PLACE
}

/// The key of a bucket outside the flow table. The tag tells it from earlier owners of the index.
#[inline(always)]
pub const fn fixed(place: u64, index: u32, tag: u32) -> u64 {
    place | (index as u64 | (tag as u64) << 32) << INDEX_SHIFT
}

#[inline(always)]
pub const fn index(key: u64) -> u32 {
    (key >> INDEX_SHIFT) as u32
}

/// The key that follows a rule's total: the share of the keys that have no bucket.
#[inline(always)]
pub const fn strangers(total: u64) -> u64 {
    total + (1 << INDEX_SHIFT)
}

/// The key of the bucket that the rule has for this packet.
#[inline(always)]
pub fn of(env: &impl Env, local: &mut Local, rule: RuleRef<'_>, index: u64) -> u64 {
    if rule.has(feature::TOTAL) {
        return rule.total;
    }
    if rule.has(feature::TABLE) {
        let key = env.call(Step::Subscriber, local, index, 0);
        if key != 0 {
            return key;
        }
    }
    hashed(env.plan(), &local.packet.tuple, rule)
}

/// The rule's key for this tuple in the flow table.
#[inline(always)]
pub fn hashed(plan: &Plan, tuple: &Tuple, rule: RuleRef<'_>) -> u64 {
    hash(plan, tuple, &rule.key, rule.salt) & !0b111 | HASHED
}

/// The bucket of a key, if it still has one.
#[inline(always)]
pub fn bucket(env: &impl Env, key: u64) -> Option<&Flow> {
    let fixed = match place(key) {
        HASHED => return env.flow(key),
        TOTAL => at(&env.shared().totals, index(key).into()),
        _ => env.subscriber(index(key))?,
    };
    (fixed.key.get() == key).then_some(&fixed.flow)
}

/// A hash of the 5-tuple and the direction.
#[inline(always)]
pub fn flow(plan: &Plan, tuple: &Tuple, extra: u32) -> u64 {
    hash(plan, tuple, &WHOLE_TUPLE, salt(plan, extra))
}

/// A hash of what the fragments of one datagram have in common.
#[inline(always)]
pub fn datagram(plan: &Plan, tuple: &Tuple, id: u32) -> u64 {
    hash(plan, tuple, &KeyMask { transport: 0, ..WHOLE_TUPLE }, salt(plan, id))
}

#[inline(always)]
fn salt(plan: &Plan, extra: u32) -> u64 {
    (u64::from(extra) << 1 | u64::from(plan.way)).wrapping_mul(plan.seeds[0] | 1)
}

/// Pair-multiply hashing (Thorup, "High Speed Hashing for Integers and Strings"): without the
/// seeds, two tuples collide with a chance of 2^-32 at worst, however they are chosen.
#[inline(always)]
fn hash(plan: &Plan, tuple: &Tuple, mask: &KeyMask, salt: u64) -> u64 {
    let pair = |seed: usize, a: u32, b: u32| {
        let [a, b] =
            [plan.seeds[seed].wrapping_add(a.into()), plan.seeds[seed + 1].wrapping_add(b.into())];
        a.wrapping_mul(b)
    };
    let kind = u32::from(tuple.proto) & mask.transport | u32::from(tuple.family) << 16;
    let mut sum = salt.wrapping_add(pair(0, tuple.ports & mask.transport, kind));
    if tuple.family == family::V6 {
        let word =
            |i: usize| pair(2 + 2 * i, tuple.src[i] & mask.src6[i], tuple.dst[i] & mask.dst6[i]);
        sum = sum.wrapping_add(word(0)).wrapping_add(word(1));
        sum = sum.wrapping_add(word(2)).wrapping_add(word(3));
    } else {
        sum = sum.wrapping_add(pair(2, tuple.src[0] & mask.src4, tuple.dst[0] & mask.dst4));
    }
    // The sum is strong only in its high bits.
    spread(sum ^ sum >> 32)
}

/// Makes the low bits depend on all the bits. No two numbers give the same.
#[inline(always)]
pub fn spread(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15).swap_bytes()
}
