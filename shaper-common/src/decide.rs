//! One rule's verdict on one packet: from this CPU's cache, from a voucher, or from its bucket.

use bytemuck::Zeroable;

use crate::{
    cache,
    charge::{Visit, ready},
    env::{Env, Step},
    key,
    machine::{at, at_mut},
    pace::{Pace, Terms, UNBORN},
    plan::{RuleRef, feature},
    state::{Flow, Local, Seen, Tally},
    table, voucher,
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
const BUSY: u64 = Seen::LONGEST_STREAK;
const CLOSE_TOGETHER: u64 = 1 << 22;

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
    let now = local.now(env);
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

    let seen = Seen(flow.seen.get());
    let streak = if seen.0 ^ now < CLOSE_TOGETHER { seen.streak() } else { 0 };
    let idle = now.wrapping_sub(seen.time()) as i64;
    let cached = rule.has(feature::CACHED)
        && cache::claim(env, local, rule, key, streak == BUSY, terms.lease);
    // A voucher from when other books were in use is only given back.
    let books = if seen.books() == 0 { local.books } else { seen.books() };
    let active =
        seen.books() != 0 || idle < voucher::LIFETIME as i64 && seen.0 & Seen::BRIEFLY_DRY == 0;
    // A key that may be about to prove busy is left to do so.
    let wanted = !cached && (streak == 0 || streak == BUSY) && active && books == local.books;
    let place = if rule.has(feature::VOUCHERS) && books != 0 && (wanted || seen.books() != 0) {
        voucher::claim(env, local, cache::name(rule, key), books, wanted, terms.voucher)
    } else {
        0
    };
    let vouched = place != 0;
    flow.seen.set(Seen::new(now, streak + 1, if vouched { local.books } else { 0 }).0);

    let visit = &mut local.visit;
    (visit.key, visit.now, visit.idle) = (key, now, idle);
    visit.lease =
        if cached { terms.lease.into() } else { terms.voucher as i64 * i64::from(vouched) };
    let outcome = Outcome(env.charge(local, flow, index));

    let (Visit { lease, level, dry_for, .. }, shift) = (&local.visit, rule.shift());
    let (lease, level, dry_for) = (*lease as u64, *level as u64, *dry_for);
    let voucher = voucher::claimed(env, local, key, place);
    if outcome.is_refusal() {
        flow.dropped.add(Tally::of(&local.packet));
        // Tokens stay good as time passes, but a short bucket is not dry for a whole tick.
        let lasts = !terms.is(Terms::PRECISE);
        let dry_for = if lasts && dry_for >= voucher::STEP { dry_for } else { 0 };
        if rule.has(feature::VOUCHERS) && dry_for == 0 {
            flow.seen.set(Seen::new(now, streak + 1, 0).0 | Seen::BRIEFLY_DRY);
        }
        if let Some(voucher) = voucher {
            voucher.refuse(env, now, dry_for, rule.cost(&local.packet).first);
        } else if cached && lasts {
            cache::claimed(local, rule, key).refuse((level >> shift) as u32, outcome);
        }
    } else {
        flow.passed.add(Tally::of(&local.packet));
        let (tokens, free) = ((lease >> shift) as u32, terms.is(Terms::OPEN));
        if let Some(voucher) = voucher {
            voucher.lease(env, now, tokens.into(), free);
        } else if cached {
            cache::claimed(local, rule, key).lease(tokens, if free { NOWHERE } else { also(rule) });
        }
        // A lease is whole bytes or packets.
        refund(env, flow, also(rule), lease & ((1 << shift) - 1));
    }
    Some(outcome)
}

#[inline(always)]
pub fn pace_of<'a>(env: &'a impl Env, rule: RuleRef<'_>, key: u64) -> Option<&'a Pace> {
    env.pace(if rule.has(feature::TABLE) && key::place(key) == key::SUBSCRIBER {
        rule.subscriber_paces + key::index(key)
    } else if rule.has(feature::TURNS) {
        rule.pace + (at(&env.shared().rules, rule.slot.into()).turn.get() & 1) as u32
    } else {
        rule.pace
    })
}

#[inline(always)]
pub fn total(env: &impl Env, key: u64) -> &Flow {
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

/// After the rule at `refuser` has refused, those of `others` before it give back what they took,
/// and those after it make their buckets.
#[inline(always)]
pub fn unwind(env: &impl Env, local: &mut Local, refuser: u64, others: u64) {
    let (plan, [first, second]) = (env.plan(), &env.plan().sets);
    let ended = plan.uses(feature::TRIAL) && refuser >= second.first.into();
    let set = if ended { second } else { first };
    for index in set.each(others, set.count) {
        env.call(if index < refuser { Step::Undo } else { Step::Open }, local, index, 0);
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
    flow.seen.replace(0, Seen::new(now, 0, 0).0);
    ready(rule, flow, pace_of(env, rule, key)?, now);
    Some(())
}
