//! Max-min shares of a total, with no queue.
//!
//! Each key has a bucket, and all of them fill at one rate: the share. The share follows the
//! level of the total's bucket, halving with each 24th of it that is used. While keys take more
//! than the total earns, the level falls and the share with it, and the other way round. It comes
//! to rest where they take just the total's rate, which is the max-min share.

use bytemuck::Zeroable;

use crate::{
    env::Env,
    key,
    machine::{Word, at},
    pace::{Bucket, FIRST_CREDIT, Terms},
    plan::{RuleRef, feature},
    state::Flow,
};

const HALVINGS: u64 = 24;
/// Under a full bucket the share is this many doublings above the rate, so a lone key loses none.
const HEADROOM: u32 = 4;
/// The share is worked out again each time that this part of the burst has been earned.
const STEP_SHIFT: u32 = 7;
/// The most halvings in the time that the burst lasts. TCP comes in clumps, which dent the level
/// for a moment, and the other keys must not starve meanwhile.
const FASTEST_FALL: u64 = 8;
const SMALLEST_BURST: i64 = 3;
const FRAME: i64 = 1514;

#[repr(C, align(64))]
#[derive(Zeroable)]
pub struct Share {
    updated: Word,
    /// The credit clock of the keys' buckets.
    credit: Word,
    burst: Word,
    /// How many halvings the share is below its highest, in 256ths.
    depth: Word,
}

/// The bucket of one key of a fair rule.
#[inline(always)]
pub fn share<'a>(
    env: &impl Env,
    rule: RuleRef<'_>,
    flow: &'a Flow,
    total: Bucket<'_>,
    terms: &Terms,
    now: u64,
) -> Bucket<'a> {
    let share = at(&env.shared().shares, (key::index(rule.total) / 2).into());
    let updated = share.updated.get();
    let (burst, elapsed) = (total.burst as u64, now.saturating_sub(updated));
    let earned = terms.rate.of(elapsed);
    let used = (total.burst - total.level().max(0)) as u64;
    if (earned > burst >> STEP_SHIFT || updated == 0) && share.updated.replace(updated, now) {
        let wanted = used / (burst / (HALVINGS << 8) + 1);
        let fall = earned / (burst / (FASTEST_FALL << 8) + 1);
        let deepest = share.depth.get().max(u64::from(HEADROOM) << 8).saturating_add(fall);
        let depth = wanted.min(deepest).min(HALVINGS << 8);
        share.depth.set(depth);
        // Between two halvings, a straight line.
        let scaled = |units: u64| {
            let upper = (units.min(burst).min(1 << 58) << HEADROOM) >> (depth >> 8);
            upper - (upper >> 9) * (depth & 0xff)
        };
        share.credit.add(scaled(earned));
        share.burst.set(scaled(burst).min(burst));
    }
    // Keys that burst together must leave the last of the total to those that do not.
    let own = if used > burst - burst / 8 { 0 } else { share.burst.get() as i64 };
    let frame = if rule.has(feature::PACKETS) { 1 } else { FRAME };
    let bucket = Bucket {
        spent: &flow.spent,
        credit: share.credit.get().wrapping_add(FIRST_CREDIT),
        burst: own.max((SMALLEST_BURST * frame) << rule.shift()),
    };
    bucket.open(bucket.burst);
    // This clock too can wrap while a key is idle.
    bucket.forgive(total.burst.max(1 << 40), bucket.burst);
    bucket
}
