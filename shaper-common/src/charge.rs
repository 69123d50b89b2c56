//! Charges a packet to its bucket, with all that a rule adds: warm-up, shares, a peak, a queue.

use bytemuck::Zeroable;

use crate::{
    MILLISECOND, SECOND,
    decide::{Outcome, pace_of, total},
    env::Env,
    fair,
    machine::at_mut,
    pace::{Bucket, Demand, Grant, Pace, Terms, UNBORN},
    plan::{RuleRef, feature},
    queue::Waiting,
    state::{Flow, Local},
    warm,
};

/// No credit clock can go half way round in less than this.
const LONG_IDLE: i64 = 600 * SECOND as i64;

/// How long a debt from before a change of rules may hold a bucket up.
const LONGEST_STALL: u64 = 50 * MILLISECOND;

/// What [`charge`] is told, and what it tells.
#[repr(C)]
#[derive(Zeroable)]
pub struct Visit {
    pub key: u64,
    pub now: u64,
    /// Time since the bucket's last packet.
    pub idle: i64,
    /// The most tokens to take ahead, and then how many units were.
    pub lease: i64,
    /// After a refusal: the bucket's level, and how long it stays too low for such a packet.
    pub level: i64,
    pub dry_for: u64,
}

/// Charges the packet to `flow` under the rule at `index`.
#[inline(always)]
pub fn charge(env: &impl Env, local: &mut Local, flow: &Flow, index: u64) -> Option<Outcome> {
    let rule = env.plan().rule(index);
    let Visit { key, now, idle, lease, .. } = local.visit;
    let (pace, cost, shift) = (pace_of(env, rule, key)?, rule.cost(&local.packet), rule.shift());
    let terms = &pace.terms;
    let demand = Demand {
        need: i64::from(cost.first) << shift,
        cost: i64::from(cost.whole) << shift,
        queue: if rule.has(feature::DELAY) { terms.queue } else { 0 },
        lease: lease << shift,
    };
    at_mut(&mut local.charges, index).units = 0;
    if terms.is(Terms::OPEN) {
        local.visit.lease = demand.lease;
        return Some(Outcome::PASS);
    }
    if terms.is(Terms::CLOSED) {
        (local.visit.level, local.visit.dry_for) = (0, u64::MAX);
        return Some(Outcome::over(rule));
    }
    let now = if terms.is(Terms::PRECISE) { env.clock() } else { now };
    match (Charger { rule, index, key, flow, pace, now, idle }).charge(env, local, demand) {
        Ok(lease) => {
            local.visit.lease = lease;
            Some(Outcome::PASS)
        }
        Err((outcome, level)) => {
            local.visit.level = level.max(0);
            if rule.has(feature::VOUCHERS) {
                local.visit.dry_for = terms.gap.of((demand.need.min(terms.burst) - level) as u64);
            }
            Some(outcome)
        }
    }
}

/// A packet at its bucket.
struct Charger<'a> {
    rule: RuleRef<'a>,
    index: u64,
    key: u64,
    flow: &'a Flow,
    pace: &'a Pace,
    now: u64,
    /// Time since the bucket's last packet.
    idle: i64,
}

impl<'a> Charger<'a> {
    /// Returns the lease, or the refusal and the level that caused it.
    #[inline(always)]
    fn charge(
        &self,
        env: &'a impl Env,
        local: &mut Local,
        mut demand: Demand,
    ) -> Result<i64, (Outcome, i64)> {
        let (rule, terms, flat) = (self.rule, &self.pace.terms, demand);
        let main = if rule.has(feature::FAIR) { total(env, rule.total) } else { self.flow };
        let bucket = ready(rule, main, self.pace, self.now);
        self.mend(main, bucket);

        let mut heat = 0;
        if rule.has(feature::WARM_UP) {
            at_mut(&mut local.charges, self.index).heat = main.phase.get();
            let cooled = warm::cooled(&rule, terms, main.phase.get(), bucket, flat.cost, self.idle);
            (demand, heat) = warm::surcharge(&rule, terms, cooled, flat);
        }
        if rule.has(feature::FAIR) {
            let share = fair::share(env, rule, self.flow, bucket, terms, self.now);
            demand.lease = share.take(flat).map_err(|level| (Outcome::FAIR, level))?.lease;
        }
        if (demand.cost >> 8) as u32 > main.largest.get() {
            main.largest.set((demand.cost >> 8) as u32);
        }

        let taken = bucket.take(demand);
        if rule.has(feature::FAIR) {
            let kept = taken.as_ref().map_or(0, |grant| flat.cost + grant.lease);
            self.flow.spent.subtract((flat.cost + demand.lease - kept) as u64);
        }
        let Grant { short, lease } = taken.map_err(|level| (Outcome::over(rule), level))?;

        let mut wait = if rule.has(feature::DELAY) { terms.gap.of(short as u64) } else { 0 };
        if rule.has(feature::PEAK) {
            let Some(later) = self.peak(env, flat, wait) else {
                main.spent.subtract(demand.cost as u64);
                return Err((
                    if rule.has(feature::DELAY) { Outcome::QUEUE } else { Outcome::PEAK },
                    0,
                ));
            };
            wait = later;
        }
        if rule.has(feature::WARM_UP) {
            main.phase.set(heat);
        }
        // A packet whose ports are hidden may meet two queues; it waits for the longer.
        let longest = local.waiting.rule == 0 || wait > local.waiting.wait;
        if rule.has(feature::DELAY) && !rule.has(feature::OBSERVE) && longest {
            local.waiting = Waiting {
                rule: self.index + 1,
                key: self.key,
                now: self.now,
                wait,
                cost: terms.gap.of(flat.cost as u64),
                capacity: terms.gap.of(terms.queue as u64),
            };
        }
        at_mut(&mut local.charges, self.index).units = demand.cost as u64;
        Ok(lease)
    }

    /// Clears a debt that the terms in force could not have run up: one from earlier terms, or the
    /// look of one when the credit clock has wrapped while the bucket was idle.
    #[inline(always)]
    fn mend(&self, flow: &Flow, bucket: Bucket<'_>) {
        let (rule, terms) = (self.rule, &self.pace.terms);
        let is_stale = flow.serial.get() != u32::from(terms.serial);
        if is_stale {
            flow.serial.set(terms.serial.into());
        }
        if rule.has(feature::WINDOW) {
            return;
        }
        if is_stale {
            // A large packet's debt stands in full where the terms change all the time.
            let mut packet = i64::from(flow.largest.get()) << 8;
            if !rule.has(feature::TURNS) {
                packet = packet.min(terms.rate.of(LONGEST_STALL) as i64);
                flow.peak_spent.set(UNBORN);
            }
            let most = terms.queue + packet;
            bucket.forgive(most, if self.idle > LONG_IDLE { terms.burst } else { -most });
        }
        if self.idle > LONG_IDLE {
            bucket.forgive(terms.queue + LARGEST_COST, terms.burst);
        }
    }

    /// Charges the peak's bucket at the time that the rate lets the packet go, and returns the
    /// wait that satisfies both.
    #[inline(always)]
    fn peak(&self, env: &impl Env, demand: Demand, wait: u64) -> Option<u64> {
        let (peak, terms) = (env.pace(self.rule.pace + 2)?, &self.pace.terms);
        let credit = peak.credit(self.now + wait);
        let bucket = Bucket { spent: &self.flow.peak_spent, credit, burst: peak.terms.burst };
        bucket.open(bucket.burst);
        let room = terms.gap.of(demand.queue as u64);
        bucket.forgive(peak.terms.rate.of(room) as i64 + LARGEST_COST, bucket.burst);
        let queue = peak.terms.rate.of(room.saturating_sub(wait)) as i64;
        let grant = bucket.take(Demand { queue, lease: 0, ..demand }).ok()?;
        Some(wait + peak.terms.gap.of(grant.short as u64))
    }
}

/// More units than any aggregate costs, at any cold factor.
const LARGEST_COST: i64 = 1 << 40;

/// The flow's bucket now: filled if it is new, or if its window has ended.
#[inline(always)]
pub fn ready<'a>(rule: RuleRef<'_>, flow: &'a Flow, pace: &Pace, now: u64) -> Bucket<'a> {
    let bucket = Bucket { spent: &flow.spent, credit: pace.credit(now), burst: pace.terms.burst };
    bucket.open(pace.terms.initial);
    if rule.has(feature::WINDOW) {
        // A window's credit clock stands still.
        let start = flow.phase.get();
        let elapsed = now.wrapping_sub(start);
        if start == 0 || start > now + SECOND {
            flow.phase.replace(start, now);
        } else if elapsed as i64 >= rule.period as i64
            && flow.phase.replace(start, now - elapsed.checked_rem(rule.period).unwrap_or(0))
        {
            flow.spent.set(bucket.credit.wrapping_sub(bucket.burst as u64));
        }
    }
    bucket
}
