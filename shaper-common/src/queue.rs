//! What a `delay` rule does with a packet that it has admitted: when it leaves, and whether its
//! sender is told of congestion.

use bytemuck::Zeroable;

use crate::{MILLISECOND, env::Env, key, machine::at, plan::feature, state::Local};

/// A wait longer than this, or than half the queue, is a standing queue.
const STANDING: u64 = 25 * MILLISECOND;
/// Sparse flows may skip the queue with one part in this many of the bucket's rate.
const SPARSE_PARTS: u64 = 16;

/// The packet's place in a queue. Times are in nanoseconds.
#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub struct Waiting {
    /// One more than the index of the rule; 0 if no `delay` rule has admitted the packet.
    pub rule: u64,
    pub key: u64,
    pub now: u64,
    pub wait: u64,
    /// How long the rate takes to send the packet, and a full queue.
    pub cost: u64,
    pub capacity: u64,
}

/// Settles the packet's wait, and returns whether to mark it.
#[inline(always)]
pub fn schedule(env: &impl Env, local: &mut Local) -> bool {
    let waiting = &mut local.waiting;
    if env.plan().rule(waiting.rule.wrapping_sub(1)).has(feature::SPARSE) {
        let departures = &env.shared().departures;
        let flow = at(departures, key::flow(env.plan(), &local.packet.tuple, 0));
        let pause = waiting.cost * SPARSE_PARTS;
        // A flow with nothing in the queue cannot be reordered by skipping it.
        if waiting.wait != 0 && flow.get() <= waiting.now {
            let budget =
                at(departures, (key::index(waiting.key) ^ (waiting.key >> 35) as u32).into());
            let spent = budget.get().max(waiting.now) + pause;
            if spent - waiting.now <= waiting.capacity {
                budget.set(spent);
                waiting.wait = 0;
            }
        }
        flow.set(flow.get().max(waiting.now + waiting.wait.max(pause)));
    }
    waiting.wait > STANDING.min(waiting.capacity / 2)
}
