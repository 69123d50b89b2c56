//! One rule's verdict on one packet, from its bucket.

use bytemuck::Zeroable;

use crate::{
    SECOND, cache,
    env::{Env, Step},
    fair, key,
    machine::{at, at_mut},
    pace::{Bucket, Demand, Grant, Pace, Terms, UNBORN},
    plan::{RuleRef, feature},
    queue::Waiting,
    state::{Flow, Local, Tally},
    table, voucher, warm,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome(pub u64);

impl Outcome {
    /// Charged to the bucket.
    pub const PASS: Self = Self(0);
    /// Charged to this CPU's lease.
    pub const LEASED: Self = Self(1);
    /// The key has no bucket.
    pub const UNTRACKED: Self = Self(2);
    pub const RATE: Self = Self(3);
    pub const PEAK: Self = Self(4);
    pub const WINDOW: Self = Self(5);
    pub const QUEUE: Self = Self(6);
    pub const FAIR: Self = Self(7);
    pub const CONNECTIONS: Self = Self(8);

    #[inline(always)]
    pub fn is_refusal(self) -> bool {
        self.0 >= Self::RATE.0
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::PEAK => "peak",
            Self::WINDOW => "window",
            Self::QUEUE => "queue",
            Self::FAIR => "fair",
            Self::CONNECTIONS => "connections",
            _ => "rate",
        }
    }

    /// The refusal of a rule's main bucket.
    #[inline(always)]
    pub fn over(rule: RuleRef<'_>) -> Self {
        if rule.has(feature::CONNECTIONS) {
            Self::CONNECTIONS
        } else if rule.has(feature::WINDOW) {
            Self::WINDOW
        } else if rule.has(feature::DELAY) {
            Self::QUEUE
        } else {
            Self::RATE
        }
    }
}

/// What a rule took for the packet in hand, so that a later refusal can give it back.
#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub struct Charge {
    pub key: u64,
    pub outcome: u64,
    pub units: u64,
    /// The bucket's heat before.
    pub heat: u64,
}

/// A key is busy once it has had this many packets in about a tick.
const BUSY: u64 = 3;
/// In [`Flow::seen`]: it may have had packets since, through a voucher.
pub const VOUCHED: u64 = 4;
/// A key gets a voucher only if its packets come closer together than this.
const ACTIVE: i64 = 2 * SECOND as i64;
const CLOSE_TOGETHER: u64 = 1 << 22;
/// No credit clock can go half way round in less than this.
const LONG_IDLE: i64 = 600 * SECOND as i64;

/// The key of the packet's bucket, and the verdict if this CPU can give it alone.
#[inline(always)]
pub fn quickly(env: &impl Env, local: &mut Local, index: u64) -> (u64, Option<Outcome>) {
    let rule = env.plan().rule(index);
    let (key, cost) = (key::of(env, local, rule, index), rule.cost(&local.packet));
    if env.plan().uses(feature::SEVERAL | feature::TABLE) {
        at_mut(&mut local.charges, index).key = key;
    }
    (key, if rule.has(feature::CACHED) { cache::probe(local, rule, key, cost) } else { None })
}

/// With a `key` of 0, [`quickly`] has not been tried.
#[inline(always)]
pub fn decide(env: &impl Env, local: &mut Local, index: u64, mut key: u64) -> Option<Outcome> {
    if env.plan().uses(feature::MANY) && key == 0 {
        match quickly(env, local, index) {
            (_, Some(outcome)) => return Some(outcome),
            (found, None) => key = found,
        }
    }
    let rule = env.plan().rule(index);
    let cost = rule.cost(&local.packet);
    let mut now = local.now(env);
    let vouching = rule.has(feature::VOUCHERS) && local.books != 0;
    if vouching && let Some(outcome) = voucher::spend(env, local, rule, key, now) {
        at_mut(&mut local.charges, index).units = u64::from(cost.whole) << rule.shift();
        return Some(outcome);
    }
    if rule.has(feature::YIELDS) {
        env.call(Step::Steer, local, index, 0);
    }
    let pace = pace_of(env, rule, key)?;
    let terms = &pace.terms;
    let flow = match find(env, local, rule, index, key) {
        Some(flow) => flow,
        None if rule.has(feature::FAIR) => {
            key = key::strangers(rule.total);
            at_mut(&mut local.charges, index).key = key;
            if let Some(outcome) = cache::probe(local, rule, key, cost) {
                return Some(outcome);
            }
            total(env, key)
        }
        None if terms.is(Terms::CLOSED) => return Some(Outcome::over(rule)),
        None => return Some(Outcome::UNTRACKED),
    };

    let seen = flow.seen.get();
    let streak = if seen ^ now < CLOSE_TOGETHER { seen & BUSY } else { 0 };
    let idle = now.wrapping_sub(seen) as i64;
    let cached = rule.has(feature::CACHED) && cache::claim(env, local, rule, key, streak == BUSY);
    // A key that may be about to prove busy is left to do so.
    let wanted = !cached && (streak == 0 || streak == BUSY) && idle < ACTIVE;
    let voucher = if vouching {
        voucher::claim(env, local, cache::name(rule, key), wanted, now)
    } else {
        None
    };
    let voucher = voucher.filter(|voucher| {
        wanted || {
            voucher.release();
            false
        }
    });
    let marks = (streak + 1).min(BUSY) | if voucher.is_some() { VOUCHED } else { 0 };
    flow.seen.set(now & !(BUSY | VOUCHED) | marks);
    if terms.is(Terms::PRECISE) {
        now = env.clock();
    }

    let lease = if cached { terms.lease } else { voucher.map_or(0, |_| terms.voucher as u32) };
    let shift = rule.shift();
    let demand = Demand {
        need: i64::from(cost.first) << shift,
        cost: i64::from(cost.whole) << shift,
        queue: if rule.has(feature::DELAY) { terms.queue } else { 0 },
        lease: i64::from(lease) << shift,
    };
    at_mut(&mut local.charges, index).units = 0;
    let verdict = if terms.is(Terms::CLOSED) {
        Err((Outcome::over(rule), 0))
    } else if terms.is(Terms::OPEN) {
        Ok(demand.lease)
    } else {
        Meeting { rule, index, key, flow, pace, now, idle }.charge(env, local, demand)
    };

    let tally = Tally::of(&local.packet);
    match verdict {
        Ok(lease) => {
            flow.passed.add(tally);
            let (tokens, free) = ((lease >> shift) as u32, terms.is(Terms::OPEN));
            if cached {
                cache::claimed(local, rule, key)
                    .lease(tokens, if free { NOWHERE } else { also(rule) });
            } else if let Some(voucher) = voucher {
                voucher.lease(env, now, tokens.into(), free);
            }
            // A lease is whole bytes or packets.
            refund(env, flow, also(rule), lease as u64 & ((1 << shift) - 1));
            Some(Outcome::PASS)
        }
        Err((outcome, level)) => {
            flow.dropped.add(tally);
            // Tokens stay good as time passes, but a short bucket is not dry for a whole tick.
            let lasts = !terms.is(Terms::PRECISE);
            if cached && lasts {
                cache::claimed(local, rule, key).refuse((level.max(0) >> shift) as u32, outcome);
            } else if let Some(voucher) = voucher {
                let short = (demand.need.min(terms.burst) - level) as u64;
                let time = if terms.is(Terms::CLOSED) { u64::MAX } else { terms.gap.of(short) };
                voucher.refuse(env, now, if lasts { time } else { 0 }, cost.first);
            }
            Some(outcome)
        }
    }
}

#[inline(always)]
fn pace_of<'a>(env: &'a impl Env, rule: RuleRef<'_>, key: u64) -> Option<&'a Pace> {
    env.pace(if rule.has(feature::TABLE) && key::place(key) == key::SUBSCRIBER {
        rule.subscriber_paces + key::index(key)
    } else if rule.has(feature::TURNS) {
        rule.pace + (at(&env.shared().rules, rule.slot.into()).turn.get() & 1) as u32
    } else {
        rule.pace
    })
}

#[inline(always)]
fn total(env: &impl Env, key: u64) -> &Flow {
    &at(&env.shared().totals, key::index(key).into()).flow
}

/// The key's bucket, made now if it has none and there is room.
#[inline(always)]
fn find<'a>(
    env: &'a impl Env,
    local: &mut Local,
    rule: RuleRef<'_>,
    index: u64,
    key: u64,
) -> Option<&'a Flow> {
    if rule.has(feature::TABLE) && key::place(key) == key::SUBSCRIBER {
        Some(&env.subscriber(key::index(key))?.flow)
    } else if rule.has(feature::KEYED) {
        table::find(env, local, index, key)
    } else {
        Some(total(env, key))
    }
}

/// A packet at its bucket.
struct Meeting<'a> {
    rule: RuleRef<'a>,
    index: u64,
    key: u64,
    flow: &'a Flow,
    pace: &'a Pace,
    now: u64,
    /// Time since the bucket's last packet.
    idle: i64,
}

impl<'a> Meeting<'a> {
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
        if rule.has(feature::DELAY) && (demand.cost >> 8) as u32 > main.largest.get() {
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

    /// Clears a debt that the terms in force could not have run up: one from a longer queue, or
    /// the look of one when the credit clock has wrapped while the bucket was idle.
    #[inline(always)]
    fn mend(&self, flow: &Flow, bucket: Bucket<'_>) {
        let terms = &self.pace.terms;
        if flow.serial.get() != u32::from(terms.serial) {
            flow.serial.set(terms.serial.into());
            // Without a queue, a debt is that of one packet, which must still be paid.
            if flow.largest.get() != 0 {
                let packet = if self.rule.has(feature::DELAY) { flow.largest.get() } else { 0 };
                let most = terms.queue + (i64::from(packet) << 8);
                bucket.forgive(most, if self.idle > LONG_IDLE { terms.burst } else { -most });
                flow.largest.set(packet);
            }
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
fn ready<'a>(rule: RuleRef<'_>, flow: &'a Flow, pace: &Pace, now: u64) -> Bucket<'a> {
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

/// Stands for [`also`] in a lease that was taken from no bucket.
pub const NOWHERE: u16 = u16::MAX;

/// One more than the index of the total that a fair rule also charges, or 0.
#[inline(always)]
fn also(rule: RuleRef<'_>) -> u16 {
    if rule.has(feature::FAIR) { key::index(rule.total) as u16 + 1 } else { 0 }
}

#[inline(always)]
pub fn refund(env: &impl Env, flow: &Flow, also: u16, units: u64) {
    if units != 0 && also != NOWHERE && flow.spent.get() != UNBORN {
        flow.spent.subtract(units);
        if also != 0 {
            at(&env.shared().totals, u64::from(also) - 1).flow.spent.subtract(units);
        }
    }
}

/// Takes back what a rule charged for a packet that another has refused.
#[inline(always)]
pub fn undo(env: &impl Env, local: &mut Local, index: u64) -> Option<()> {
    let (rule, charge) = (env.plan().rule(index), *at(&local.charges, index));
    match Outcome(charge.outcome) {
        Outcome::LEASED => cache::undo(local, rule, charge.key),
        Outcome::PASS => {
            let flow = key::bucket(env, charge.key)?;
            flow.passed.add(Tally::of(&local.packet).negated());
            refund(env, flow, also(rule), charge.units);
            if rule.has(feature::PEAK) && charge.units != 0 {
                flow.peak_spent.subtract(u64::from(rule.cost(&local.packet).whole) << rule.shift());
            }
            if rule.has(feature::WARM_UP) && charge.units != 0 {
                flow.phase.set(charge.heat);
            }
        }
        _ => {}
    }
    Some(())
}

/// Makes a rule's bucket for a packet that an earlier rule has refused.
#[inline(always)]
pub fn open(env: &impl Env, local: &mut Local, index: u64) -> Option<()> {
    let rule = Some(env.plan().rule(index)).filter(|rule| rule.has(feature::EAGER))?;
    let (now, key) = (local.now(env), key::of(env, local, rule, index));
    let flow = if rule.has(feature::FAIR) {
        total(env, rule.total)
    } else {
        find(env, local, rule, index, key)?
    };
    flow.seen.replace(0, now & !(BUSY | VOUCHED));
    ready(rule, flow, pace_of(env, rule, key)?, now);
    Some(())
}
