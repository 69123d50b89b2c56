//! Rules that fall to their lowest rate while another rule is busy.

use bytemuck::Zeroable;

use crate::{
    MILLISECOND, SECOND,
    env::{Env, Step},
    machine::{Word, at, at_mut, steps},
    plan::feature,
    state::Local,
};

const PARTS: u64 = 40;
const PART: u64 = SECOND / PARTS;
const AMOUNT_BITS: u32 = 40;

/// What has passed lately. Each word holds the number of a part of a second, and its amount.
#[repr(C)]
#[derive(Zeroable)]
pub struct Meter([Word; 64]);

impl Meter {
    #[inline(always)]
    fn add(&self, now: u64, amount: u64) {
        let part = now / PART;
        let (word, label) = (at(&self.0, part), part << AMOUNT_BITS);
        let old = word.get();
        if (old ^ label) >> AMOUNT_BITS == 0 || !word.replace(old, label | amount) {
            word.add(amount);
        }
    }

    #[inline(always)]
    pub fn last_second(&self, now: u64) -> u64 {
        steps(PARTS as u32, PARTS as u32).fold(0, |sum, age| {
            let part = (now / PART).wrapping_sub(age as u64);
            let amount = at(&self.0, part).get() ^ (part << AMOUNT_BITS);
            if amount >> AMOUNT_BITS == 0 { sum + amount } else { sum }
        })
    }
}

/// What this CPU has not yet added to a meter.
#[repr(C)]
#[derive(Zeroable)]
pub struct Unsent {
    amount: u32,
    stamp: u32,
}

/// Meters a packet that has passed the rules in `mask`, for the rule at `index` if it yields to
/// one of them.
#[inline(always)]
pub fn feed(env: &impl Env, local: &mut Local, index: u64, mask: u64) -> Option<()> {
    let watch = at(&env.plan().watches, index);
    (watch.target & mask != 0).then_some(())?;
    let amount = match watch.counts {
        feature::PACKETS => local.packet.segments,
        feature::CONNECTIONS => (local.starts != 0).into(),
        _ => local.packet.bytes,
    };
    let (now, stamp) = (local.now(env), local.stamp);
    let unsent = at_mut(&mut local.unsent, watch.slot.into());
    unsent.amount += amount;
    if unsent.stamp != stamp || u64::from(unsent.amount) > watch.batch {
        at(&env.board().meters, watch.slot.into()).add(now, unsent.amount.into());
        *unsent = Unsent { amount: 0, stamp };
        env.call(Step::Steer, local, index, 0);
    }
    Some(())
}

/// Turns the rule at `index` to the pace that its meter calls for.
#[inline(always)]
pub fn steer(env: &impl Env, local: &mut Local, index: u64) -> Option<()> {
    let watch = at(&env.plan().watches, index);
    let state = at(&env.shared().rules, watch.slot.into());
    let (now, steered) = (local.time(), state.steered.get());
    (now >= steered + MILLISECOND / 2 && state.steered.replace(steered, now)).then_some(())?;
    let meter = at(&env.board().meters, watch.slot.into());
    let turn = u32::from(meter.last_second(now) > watch.above);
    (u64::from(turn) != state.turn.get()).then_some(())?;
    let first = u32::from(watch.pace);
    let (from, to) = (env.pace(first + 1 - turn)?, env.pace(first + turn)?);
    // With no packet of either rule since, the meter emptied a second after the last.
    let since = if turn == 0 { now.min(steered + SECOND) } else { now };
    to.since.set(since);
    to.base.set(from.credit(since));
    state.turn.publish(turn.into());
    Some(())
}
