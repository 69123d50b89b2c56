//! Samples of refusals, in a ring that any number of readers can follow.

use bytemuck::{Pod, Zeroable};

use crate::{
    env::Env,
    machine::{Word, at},
    pace::Budget,
    packet::Tuple,
    state::Local,
};

/// For each rule, so that a flood on one does not hide another.
const BUDGET: Budget = Budget { per_second: 20, burst: 20 };
pub const RING_LENGTH: usize = 2048;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Event {
    pub time: u64,
    pub key: u64,
    pub tuple: Tuple,
    pub bytes: u32,
    pub slot: u16,
    pub way: u8,
    pub outcome: u8,
}

#[repr(C)]
#[derive(Zeroable)]
pub struct Ring {
    /// How many events have been started.
    pub written: Word,
    places: [Place; RING_LENGTH],
}

#[repr(C)]
#[derive(Zeroable)]
struct Place {
    /// One more than the number of the event, once all of it is there.
    done: Word,
    event: Word<Event>,
}

impl Ring {
    /// The event with this number, unless it is unfinished or has been overwritten.
    pub fn read(&self, number: u64) -> Option<Event> {
        let place = at(&self.places, number);
        (place.done.add(0) == number + 1).then(|| place.event.get())
    }
}

/// Samples the refusal that the rule at `index` gave.
#[inline(always)]
pub fn report(env: &impl Env, local: &mut Local, index: u64, outcome: u64) -> Option<()> {
    let (shared, slot, time) = (env.shared(), env.plan().rule(index).slot, local.now(env));
    let listening = shared.listening.get();
    if listening < time {
        shared.listening.replace(listening, 0);
        return None;
    }
    BUDGET.admits(&at(&shared.rules, slot.into()).events, time, 1).then_some(())?;
    let number = shared.events.written.add(1);
    let place = at(&shared.events.places, number);
    place.event.set(Event {
        time,
        key: at(&local.charges, index).key,
        tuple: local.packet.tuple,
        bytes: local.packet.bytes,
        slot: slot as u16,
        way: env.plan().way as u8,
        outcome: outcome as u8,
    });
    place.done.publish(number + 1);
    Some(())
}
