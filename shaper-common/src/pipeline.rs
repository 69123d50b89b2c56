//! The path of every packet.

use crate::{
    cache, connection,
    decide::Outcome,
    env::{Env, Step},
    key,
    machine::{at, at_mut, steps},
    matching,
    packet::{Frame, opening},
    parse,
    plan::{MAX_RULES, RuleSet, feature},
    state::{Counters, Local, RuleCounters, WayCounters},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    /// It passes, to leave at this time.
    Queue(u64),
    Drop(Refusal),
    /// It was refused, and the frame is now the answer.
    Reply(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The rule's index in the plan.
    pub index: u64,
    pub outcome: Outcome,
}

#[inline(always)]
pub fn run<E: Env>(
    env: &E,
    frame: &impl Frame<E>,
    local: &mut Local,
    counters: &mut Counters,
) -> Verdict {
    let plan = env.plan();
    local.stamp = env.tick().wrapping_add(plan.nonce);
    let mut pass = Pass { env, local, counters };
    if pass.parse(frame) {
        return pass.passed(Verdict::Pass);
    }
    let ended = plan.uses(feature::TRIAL) && pass.local.now(env) >= plan.trial_end;
    let set = if ended { &plan.sets[1] } else { &plan.sets[0] };
    let mask = pass.select(set);
    match pass.limit(set, mask) {
        Ok(()) => pass.admit(frame, set, mask),
        Err(refusal) => pass.refuse(frame, refusal),
    }
}

/// One packet's pass through the rules.
struct Pass<'a, E> {
    env: &'a E,
    local: &'a mut Local,
    counters: &'a mut Counters,
}

impl<E: Env> Pass<'_, E> {
    #[inline(always)]
    fn totals(counters: &mut Counters, way: u32) -> &mut WayCounters {
        at_mut(&mut counters.ways, way.into())
    }

    #[inline(always)]
    fn count(&mut self, index: u64, which: impl Fn(&mut RuleCounters) -> &mut crate::state::Tally) {
        let slot = self.env.plan().rule(index).slot;
        which(at_mut(&mut self.counters.rules, slot.into())).count(&self.local.packet);
    }

    #[inline(always)]
    fn call(&mut self, step: Step, a: u64, b: u64) -> u64 {
        self.env.call(step, self.local, a, b)
    }

    /// Returns whether the packet passes as control traffic.
    #[inline(always)]
    fn parse(&mut self, frame: &impl Frame<E>) -> bool {
        if let Some(claimed) = parse::plain(self.env, frame, &mut self.local.packet) {
            frame.measure(&mut self.local.packet, claimed);
            return false;
        }
        let class = frame.dissect(self.env, self.local);
        frame.measure(&mut self.local.packet, 0);
        let protected = class != 0 && self.call(Step::Protect, class, 0) != 0;
        let totals = Self::totals(self.counters, self.env.plan().way);
        if protected {
            totals.protected.count(&self.local.packet);
        } else if !self.local.packet.tuple.is_ip() {
            totals.unparsed.count(&self.local.packet);
        }
        protected
    }

    /// The rules that apply to the packet: all that match, or just those that allow it.
    #[inline(always)]
    fn select(&mut self, set: &RuleSet) -> u64 {
        let mut mask = matching::rules(self.env, set, &self.local.packet).unwrap_or(0);
        if mask & set.allows != 0 {
            mask &= set.allows;
        }
        if self.env.plan().uses(feature::CONNECTIONS) {
            let opening = self.local.packet.opening;
            let tracked = mask & set.tracked != 0 && opening != opening::NO;
            self.local.starts = if tracked { self.call(Step::Connection, 0, 0) } else { 0 };
            if self.local.starts == 0 {
                mask &= !set.connections;
            } else if opening == opening::UDP && self.local.now(self.env) < set.learning_end {
                mask &= !set.learning;
            }
        }
        mask
    }

    /// Charges the packet to every limit in `mask`, or to none.
    #[inline(always)]
    fn limit(&mut self, set: &RuleSet, mask: u64) -> Result<(), Refusal> {
        if self.env.plan().uses(feature::DELAY) {
            self.local.waiting.rule = 0;
        }
        let mask = mask & set.limits;
        if set.count == 1 {
            return if mask == 0 { Ok(()) } else { self.meet(set.first.into()) };
        }
        let mut refused = None;
        for (bit, index) in set.each(mask) {
            if let Err(refusal) = self.meet(index) {
                refused = Some((bit, refusal));
                break;
            }
        }
        let Some((refuser, refusal)) = refused else { return Ok(()) };
        for (bit, index) in set.each(mask & ((refuser - 1) | set.eager) & !refuser) {
            self.call(if bit < refuser { Step::Undo } else { Step::Open }, index, 0);
        }
        Err(refusal)
    }

    /// Charges the packet to one rule.
    #[inline(always)]
    fn meet(&mut self, index: u64) -> Result<(), Refusal> {
        let rule = self.env.plan().rule(index);
        let key = key::of(self.env, self.local, rule, index);
        at_mut(&mut self.local.charges, index).key = key;
        let cost = rule.cost(&self.local.packet);
        let cached = if rule.has(feature::CACHED) {
            cache::probe(self.local, rule, key, cost)
        } else {
            None
        };
        let outcome = match cached {
            Some(outcome) => outcome,
            None => Outcome(self.call(Step::Decide, index, key)),
        };
        at_mut(&mut self.local.charges, index).outcome = outcome.0;
        if outcome == Outcome::UNTRACKED {
            self.count(index, |rule| &mut rule.untracked);
        } else if outcome.is_refusal() {
            if self.env.shared().listening.get() != 0 {
                self.call(Step::Report, index, outcome.0);
            }
            if !rule.has(feature::OBSERVE) {
                return Err(Refusal { index, outcome });
            }
            self.count(index, |rule| &mut rule.would_drop);
        }
        Ok(())
    }

    #[inline(always)]
    fn admit(&mut self, frame: &impl Frame<E>, set: &RuleSet, mask: u64) -> Verdict {
        let plan = self.env.plan();
        if set.count == 1 {
            if mask != 0 {
                self.count(set.first.into(), |rule| &mut rule.passed);
            }
        } else {
            for (_, index) in set.each(mask) {
                self.count(index, |rule| &mut rule.passed);
            }
        }
        if plan.uses(feature::CONNECTIONS) && self.local.starts != 0 {
            connection::remember(self.env, self.local);
        }
        if mask & set.watched != 0 {
            for watch in steps(set.watches, MAX_RULES as u32) {
                let index = u64::from(set.first) + watch as u64;
                if at(&plan.watches, index).target != 0 {
                    self.call(Step::Feed, index, mask);
                }
            }
        }
        if !plan.uses(feature::DELAY) || self.local.waiting.rule == 0 {
            return self.passed(Verdict::Pass);
        }

        let index = self.local.waiting.rule - 1;
        if self.call(Step::Queue, 0, 0) != 0 && frame.mark(&self.local.packet) {
            self.count(index, |rule| &mut rule.marked);
        }
        if self.local.waiting.wait != 0 {
            self.count(index, |rule| &mut rule.delayed);
        }
        self.passed(Verdict::Queue(self.local.waiting.now + self.local.waiting.wait))
    }

    #[inline(always)]
    fn passed(&mut self, verdict: Verdict) -> Verdict {
        Self::totals(self.counters, self.env.plan().way).passed.count(&self.local.packet);
        verdict
    }

    #[inline(always)]
    fn refuse(&mut self, frame: &impl Frame<E>, refusal: Refusal) -> Verdict {
        Self::totals(self.counters, self.env.plan().way).dropped.count(&self.local.packet);
        self.count(refusal.index, |rule| &mut rule.dropped);
        let rejects = self.env.plan().rule(refusal.index).has(feature::REJECT);
        if rejects && frame.reply(self.env, self.local) {
            self.count(refusal.index, |rule| &mut rule.rejected);
            return Verdict::Reply(refusal);
        }
        Verdict::Drop(refusal)
    }
}
