//! From a limit's rates and sizes to the units of bucket arithmetic.

use std::{hash::BuildHasher, time::Duration};

use shaper_common::{
    SECOND, cache,
    pace::{BYTE_SHIFT, PACKET_SHIFT, Ratio, Terms},
    table::LEAST_HOLD,
    voucher, warm,
};

use super::Machine;
use crate::{
    net::Queue,
    rules::{Amount, Kind, Limit, Over, Per, Rate, Size},
};

/// The cheap clock may be wrong by one part in this many of the burst. Leases and vouchers share
/// another.
const SLACK_PARTS: u32 = 20;
const LONGEST_LEASE: i64 = 1 << 30;

fn shift(kind: Kind) -> u32 {
    if kind == Kind::Bits { BYTE_SHIFT } else { PACKET_SHIFT }
}

/// Millionths of a unit.
fn fine_units(amount: Amount) -> u128 {
    let units = amount.millionths.saturating_mul(1 << shift(amount.kind));
    if amount.kind == Kind::Bits { units / 8 } else { units }
}

/// Capped where sums of a few still fit.
fn units(amount: Amount) -> i64 {
    fine_units(amount).div_ceil(Amount::ONE).min(1 << 60) as i64
}

/// Bytes, packets or connections a second.
pub(super) fn per_second(rate: Rate) -> Option<f64> {
    let Rate::Limited { amount, period } = rate else { return None };
    let whole = if amount.kind == Kind::Bits { 8 * Amount::ONE } else { Amount::ONE };
    Some(amount.millionths as f64 / whole as f64 / period.as_secs_f64())
}

/// The terms of a bucket that runs at `rate`: the rule's own, a lower one, or a subscriber's.
pub(super) fn terms(limit: &Limit, rate: Rate, burst: Option<Size>, machine: Machine) -> Terms {
    let (amount, period) = match rate {
        Rate::Unlimited => {
            return Terms {
                flags: Terms::OPEN,
                lease: LONGEST_LEASE as u32,
                voucher: voucher::MOST,
                ..Terms::default()
            };
        }
        _ if rate.is_zero() => return Terms { flags: Terms::CLOSED, ..Terms::default() },
        Rate::Limited { amount, period } => (amount, period),
    };
    let (earned, time) = (fine_units(amount), period.as_nanos() * Amount::ONE);
    let burst = units(limit.burst_at(rate, burst));
    let queue = units(limit.queue_at(rate)).min(units(rate.over(Queue::LONGEST_WAIT)));
    let (delays, backlog) = match limit.over {
        Over::Delay { initial_queue, .. } => {
            (true, initial_queue.map_or(0, |size| units(size.at(rate))))
        }
        Over::Drop | Over::Reject => (false, 0),
    };
    let initial = limit.initial.map_or(burst, |size| units(size.at(rate)).min(burst));

    let lasts = |ticks: Duration| burst >= units(rate.over(ticks * SLACK_PARTS));
    let coarse = machine.tick.is_some_and(lasts) && !delays && limit.peak.is_none();
    // Each key of a fair rule leases from the total too.
    let holders =
        i64::from(machine.cpus) * if limit.fair.is_some() { 2 * cache::PAIRS as i64 } else { 1 };
    let ahead = burst / i64::from(2 * SLACK_PARTS);
    // A lease is stranded when its flow moves to another CPU, so it is no larger than is useful.
    let useful = units(rate.over(2 * machine.tick.unwrap_or_default())).max(burst / 1000);
    let lease = (useful.min(ahead) / holders) >> shift(amount.kind);

    let warming = limit.warm_up.map_or(Ratio::default(), |warm_up| {
        let span = units(rate.over(warm_up.period)) as f64 * 2.0 / (1.0 + warm_up.cold_factor);
        Ratio::new(warm::WARM.into(), (span as u128).max(warm::FEWEST_UNITS))
    });
    // When a trial ends, no clock can be lined up with one that has turned meanwhile. So limits
    // that turn and differ in any way have different serials, and a false debt is cleared.
    let moving = limit.follow.as_ref().map(|_| format!("{limit:?}"));
    let rate = if limit.window { Ratio::default() } else { Ratio::new(earned, time) };
    Terms {
        rate,
        burst,
        queue,
        lease: lease.min(LONGEST_LEASE) as u32,
        flags: if coarse { 0 } else { Terms::PRECISE }
            | if limit.window { Terms::WINDOW } else { 0 },
        serial: foldhash::quality::FixedState::default().hash_one((rate, queue, limit.peak, moving))
            as u16,
        initial: if backlog > 0 { -backlog.min(queue) } else { initial },
        voucher: ((ahead >> shift(amount.kind)) as u64).min(voucher::MOST),
        gap: Ratio::new(time, earned),
        warming,
    }
}

/// The terms of the second bucket that a peak adds.
pub(super) fn peak_terms(limit: &Limit, machine: Machine) -> Option<Terms> {
    let peak = limit.peak.filter(|&peak| peak != Rate::Unlimited)?;
    // A policer must allow for packets that arrive in small clumps; a queue spaces them itself.
    let clump = std::cmp::max_by_key(
        peak.over(Duration::from_millis(1)),
        Amount::frames(peak.kind(), 2),
        |amount| amount.millionths,
    );
    let burst = (!matches!(limit.over, Over::Delay { .. })).then_some(Size::Amount(clump));
    Some(terms(&Limit { over: limit.over, ..Limit::new(peak) }, peak, burst, machine))
}

/// The limit's own rate and the lowest that it can fall to.
pub(super) fn rates(limit: &Limit) -> [Rate; 2] {
    [limit.rate, limit.follow.as_ref().map_or(limit.rate, |follow| follow.min_rate)]
}

/// The rate that lies `share` of the way from `from` to `to`.
pub(super) fn between(from: Rate, to: Rate, share: f64) -> Rate {
    const PERIOD: Duration = Duration::from_secs(1);
    if share <= 0.0 || from == Rate::Unlimited {
        return if share >= 1.0 { to } else { from };
    }
    let Rate::Limited { amount, period } = from else { return from };
    if share >= 1.0 {
        return to;
    }
    let period = period.max(PERIOD);
    let [from, to] = [from, to].map(|rate| rate.over(period).millionths as f64);
    let millionths = (from + (to - from) * share).round() as u128;
    Rate::Limited { amount: Amount { millionths, ..amount }, period }
}

/// Seconds of silence after which a bucket is full and cold, or its window has ended.
pub(super) fn hold(limit: &Limit) -> u32 {
    let refill = |rate: Rate| {
        let depth = units(limit.burst_at(rate, None)) + units(limit.queue_at(rate));
        time_for(depth, rate).unwrap_or_default()
    };
    let warm_up = limit.warm_up.map(|warm_up| warm_up.period);
    let longest = rates(limit).map(refill).into_iter().chain(warm_up).max().unwrap_or_default();
    (longest.as_secs_f64().ceil() as u32).clamp(LEAST_HOLD, 1 << 30)
}

fn time_for(count: i64, rate: Rate) -> Option<Duration> {
    let per_second = per_second(rate)? * f64::from(1u32 << shift(rate.kind()));
    let nanoseconds = count as f64 * SECOND as f64 / per_second;
    nanoseconds.is_finite().then(|| Duration::from_nanos(nanoseconds.ceil() as u64))
}

/// The most that these limits can leave waiting, if any of them queues.
pub fn queue_for<'a>(limits: impl Iterator<Item = &'a Limit>) -> Option<Queue> {
    /// The buckets of a keyed rule that may have full queues at once, and what they may hold.
    const BUCKETS: u32 = 1024;
    const KEYED_PACKETS: u32 = 1_000_000;
    const MOST_PACKETS: u32 = 16_000_000;
    const SMALLEST_FRAME: i64 = 60;

    let queues = limits.filter(|limit| matches!(limit.over, Over::Delay { .. }) && !limit.observe);
    queues.fold(None, |all: Option<Queue>, limit| {
        let subscribers = limit.table.iter().flat_map(|table| &table.subscribers);
        let (mut packets, mut longest_wait) = (1, Duration::ZERO);
        for rate in rates(limit).into_iter().chain(subscribers.map(|row| row.rate)) {
            let queue = units(limit.queue_at(rate));
            let frame = if rate.kind() == Kind::Bits { SMALLEST_FRAME } else { 1 };
            packets = packets
                .max(((queue >> shift(rate.kind())) / frame).min(MOST_PACKETS.into()) as u32);
            // Only the rule's own rate is refused for too long a wait; a lower one gets less queue.
            let most = if rate == limit.rate { Duration::MAX } else { Queue::LONGEST_WAIT };
            longest_wait = longest_wait.max(time_for(queue, rate).unwrap_or_default().min(most));
        }
        if limit.per != Per::Total {
            packets = packets.max(packets.saturating_mul(BUCKETS).min(KEYED_PACKETS));
        }
        Some(Queue {
            packets: (all.map_or(0, |all| all.packets) + packets).min(MOST_PACKETS),
            longest_wait: all.map_or(longest_wait, |all| all.longest_wait.max(longest_wait)),
        })
    })
}
