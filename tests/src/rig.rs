//! Short ways to drive the loaded program on a clock that the test moves.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Result, ensure};
use shaper::{
    kernel::{Action, Rig, RigClock, RigHook},
    rules::parse_limits,
};

use crate::pin_to_cpu;

/// Loads the keys of one interface, with `[[rule]]` tables, on a clock that stands at 0.
///
/// The caller stays on one CPU from here on, where no tokens are out on lease to another.
pub fn load(hook: RigHook, limits: &str) -> Result<Rig> {
    static NEXT_CPU: AtomicUsize = AtomicUsize::new(0);
    pin_to_cpu(NEXT_CPU.fetch_add(1, Relaxed))?;
    Rig::load(&parse_limits(limits)?, hook, RigClock::Manual)
}

/// Loads one rule in XDP. Its keys are separated by semicolons.
pub fn one_rule(keys: &str) -> Result<Rig> {
    load(RigHook::Xdp, &rule(keys))
}

/// A `[[rule]]` table, from keys separated by semicolons.
pub fn rule(keys: &str) -> String {
    format!("[[rule]]\n{}\n", keys.replace(';', "\n"))
}

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// A frame that is sent at an even rate.
#[derive(Clone)]
pub struct Stream {
    pub frame: Vec<u8>,
    pub per_second: f64,
}

impl Stream {
    pub fn megabits(frame: Vec<u8>, rate: f64) -> Self {
        Self { per_second: rate * 1e6 / 8.0 / frame.len() as f64, frame }
    }
}

/// What became of a stream.
#[derive(Clone, Debug, Default)]
pub struct Fate {
    /// When each packet that passed would leave.
    pub departures: Vec<Duration>,
    pub dropped: u64,
}

impl Fate {
    pub fn passed(&self) -> u64 {
        self.departures.len() as u64
    }

    pub fn passed_in(&self, time: Range<Duration>) -> u64 {
        self.departures.iter().filter(|departure| time.contains(departure)).count() as u64
    }
}

pub trait Offer {
    fn passes(&self, frame: &[u8]) -> Result<bool>;

    /// How many of `count` copies pass.
    fn admitted(&self, frame: &[u8], count: u32) -> Result<u64>;

    /// Sends the streams side by side for a stretch of the clock.
    fn play(&self, streams: &[Stream], time: Range<Duration>) -> Result<Vec<Fate>>;
}

impl Offer for Rig {
    fn passes(&self, frame: &[u8]) -> Result<bool> {
        let action = self.run(frame)?.action;
        ensure!(action != Action::Aborted, "the program aborted on {frame:02x?}");
        Ok(action == Action::Pass)
    }

    fn admitted(&self, frame: &[u8], count: u32) -> Result<u64> {
        if count <= 1000 {
            return (0..count).map(|_| self.passes(frame).map(u64::from)).sum();
        }
        let before = self.stats()?.total.passed.packets;
        self.repeat(frame, count)?;
        Ok(self.stats()?.total.passed.packets - before)
    }

    fn play(&self, streams: &[Stream], time: Range<Duration>) -> Result<Vec<Fate>> {
        let gap = |index: usize| Duration::from_secs_f64(1.0 / streams[index].per_second);
        // They start spread over their first gaps, as senders that know nothing of each other do.
        let first = |index| time.start + gap(index) * index as u32 / streams.len() as u32;
        let mut due: BinaryHeap<_> = (0..streams.len()).map(|i| Reverse((first(i), i))).collect();
        let mut fates = vec![Fate::default(); streams.len()];
        while let Some(Reverse((now, index))) = due.pop().filter(|next| next.0.0 < time.end) {
            self.set_time(now);
            let ran = self.run(&streams[index].frame)?;
            match ran.action {
                Action::Pass => fates[index].departures.push(now + ran.delay),
                _ => fates[index].dropped += 1,
            }
            due.push(Reverse((now + gap(index), index)));
        }
        Ok(fates)
    }
}
