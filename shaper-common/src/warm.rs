//! Warm-up: a cold bucket charges more for each packet.
//!
//! The price falls linearly from the cold factor to 1 as traffic heats the bucket. So the rate
//! and the burst scale together, and the credit clock stays that of the full rate.

use crate::{
    pace::{Bucket, Demand, Terms},
    plan::Rule,
};

/// The heat of a bucket that is fully warm.
pub const WARM: u64 = 1 << 52;
/// A warm-up takes at least this many units, and no packet counts for more than [`LARGEST`], so
/// that heat cannot overflow.
pub const FEWEST_UNITS: u128 = 1 << 17;
const LARGEST: i64 = (1 << 28) - 1;

/// The heat that is left. Credit that overflowed the bucket is time that it spent unused.
#[inline(always)]
pub fn cooled(
    rule: &Rule,
    terms: &Terms,
    heat: u64,
    bucket: Bucket<'_>,
    cost: i64,
    idle: i64,
) -> u64 {
    // Under full load too, up to a packet's worth overflows between arrivals.
    let unused = bucket.earned().saturating_sub(bucket.burst + cost).max(0) as u64;
    if idle >= rule.period as i64 || terms.gap.of(unused) >= rule.period / 2 {
        return 0;
    }
    heat.min(WARM).saturating_sub((terms.warming.of(unused) >> 16) * u64::from(rule.cooling))
}

/// The demand at the price of a bucket with this heat, and the heat that it leaves.
#[inline(always)]
pub fn surcharge(rule: &Rule, terms: &Terms, heat: u64, demand: Demand) -> (Demand, u64) {
    let gained = terms.warming.of(demand.cost.min(LARGEST) as u64);
    // Fractions of 2^31: how cold it is, and how much of that this packet takes away.
    let (cold, step) = ((WARM - heat) >> 21, gained >> 21);
    let mean = if step <= cold {
        cold - step / 2
    } else {
        (cold * cold / 2).checked_div(step).unwrap_or(0)
    };
    let extra = (u64::from(rule.coldness) * mean) >> 23;
    let priced = |units: i64| units + ((units.min(LARGEST) as u64 * extra) >> 24) as i64;
    let demand = Demand { need: priced(demand.need), cost: priced(demand.cost), ..demand };
    (demand, (heat + gained).min(WARM))
}
