//! The path of every packet.

use crate::{
    connection,
    decide::{self, Outcome},
    env::{Env, Step},
    machine::{at, at_mut, steps},
    matching,
    packet::{Frame, opening},
    parse,
    plan::{MAX_RULES, RuleSet, UNROLLED, feature},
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
    if plan.uses(feature::DELAY) {
        pass.local.waiting.rule = 0;
    }
    match pass.limit(set, mask & set.limits) {
        Ok(()) => pass.admit(frame, set, mask),
        Err(refusal) => pass.refuse(frame, set, mask, refusal),
    }
}

/// Runs the body for the index of each rule in a mask. `unrolled` tells whether that index is a
/// constant once the plan is known.
macro_rules! each_rule {
    ($set:expr, $mask:expr, |$index:ident, $unrolled:pat_param| $body:block) => {
        each_rule!($set, $mask, $index, $unrolled, $body, 0 1 2 3);
        for $index in $set.each($mask >> UNROLLED << UNROLLED, $set.count.saturating_sub(UNROLLED)) {
            let $unrolled = false;
            $body
        }
    };
    ($set:expr, $mask:expr, $index:ident, $unrolled:pat_param, $body:block, $($bit:literal)*) => {
        const { assert!([$($bit),*].len() == UNROLLED as usize) };
        $(if $set.count > $bit && $mask & (1 << $bit) != 0 {
            let ($index, $unrolled) = (u64::from($set.first) + $bit, true);
            $body
        })*
    };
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
        let claimed = self.local.packet.bytes;
        frame.measure(&mut self.local.packet, claimed);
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
            let asking = mask & set.tracked;
            self.local.starts = if asking != 0 && opening != opening::NO {
                let first = asking & asking.wrapping_neg();
                self.call(Step::Connection, set.index(first), asking ^ first)
            } else {
                0
            };
            if self.local.starts == 0 {
                mask &= !set.connections;
            } else if opening == opening::UDP && self.local.now(self.env) < set.learning_end {
                mask &= !set.learning;
            }
        }
        mask
    }

    /// Charges the packet to each limit in `mask`, until one refuses it.
    #[inline(always)]
    fn limit(&mut self, set: &RuleSet, mask: u64) -> Result<(), Refusal> {
        each_rule!(set, mask, |index, unrolled| {
            let (key, cached) =
                if unrolled { decide::quickly(self.env, self.local, index) } else { (0, None) };
            let outcome = match cached {
                Some(outcome) => outcome,
                None => Outcome(self.call(Step::Decide, index, key)),
            };
            self.note(index, outcome)?;
        });
        Ok(())
    }

    /// Acts on the outcome of one rule.
    #[inline(always)]
    fn note(&mut self, index: u64, outcome: Outcome) -> Result<(), Refusal> {
        if self.env.plan().uses(feature::SEVERAL) {
            at_mut(&mut self.local.charges, index).outcome = outcome.0;
        }
        if outcome.is_refusal() {
            if self.env.shared().listening.get() != 0 {
                self.call(Step::Report, index, outcome.0);
            }
            if !self.env.plan().rule(index).has(feature::OBSERVE) {
                self.count(index, |rule| &mut rule.dropped);
                return Err(Refusal { index, outcome });
            }
            self.count(index, |rule| &mut rule.would_drop);
        } else if outcome == Outcome::UNTRACKED {
            self.count(index, |rule| &mut rule.untracked);
            if self.env.plan().rule(index).has(feature::CONNECTIONS) {
                connection::uncharged(self.local);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn admit(&mut self, frame: &impl Frame<E>, set: &RuleSet, mask: u64) -> Verdict {
        let plan = self.env.plan();
        each_rule!(set, mask, |index, _| {
            self.count(index, |rule| &mut rule.passed);
        });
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
    fn refuse(
        &mut self,
        frame: &impl Frame<E>,
        set: &RuleSet,
        mask: u64,
        refusal: Refusal,
    ) -> Verdict {
        if self.env.plan().uses(feature::SEVERAL) {
            let refuser = 1u64 << ((refusal.index - u64::from(set.first)) & 63);
            let others = mask & ((refuser - 1) | set.eager) & !refuser;
            if others != 0 {
                self.call(Step::Unwind, refusal.index, others);
            }
        }
        Self::totals(self.counters, self.env.plan().way).dropped.count(&self.local.packet);
        let rejects = self.env.plan().rule(refusal.index).has(feature::REJECT);
        if rejects && frame.reply(self.env, self.local) {
            self.count(refusal.index, |rule| &mut rule.rejected);
            return Verdict::Reply(refusal);
        }
        Verdict::Drop(refusal)
    }
}
