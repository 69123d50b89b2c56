//! The program as `attach` loads it, on no interface, for tests and benchmarks.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use anyhow::{Context, Result};
use shaper_common::{plan::feature, reply};

use super::{
    host,
    loader::{Entry, Loader},
    sys,
};
use crate::{
    plan::Way,
    rules::Limits,
    snapshot::{Flow, Hook, InterfaceStats},
    store::{Backing, Pick, Store, peek},
};

/// The manual clock starts at this many ticks, since to the pipeline 0 means never.
const START_TICKS: u32 = 1 << 20;
/// A `struct __sk_buff` in 32-bit words, and where `tstamp` and `gso_size` are in it.
const SKB_WORDS: usize = 48;
const TSTAMP: usize = 38;
const GSO_SIZE: usize = 44;

pub struct Rig {
    hook: RigHook,
    clock: RigClock,
    store: Store,
    program: OwnedFd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RigHook {
    Xdp,
    TcIngress,
    TcEgress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RigClock {
    Real,
    /// Starts at 0 and moves only by [`Rig::set_time`].
    Manual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Pass,
    Drop,
    /// The frame was turned into an answer to its sender.
    Reply,
    Aborted,
}

pub struct Ran {
    pub action: Action,
    pub frame: Vec<u8>,
    pub delay: Duration,
}

impl RigClock {
    fn now(self, store: &Store) -> u64 {
        match self {
            Self::Real => host::now(),
            Self::Manual => store.shared().manual_time.get(),
        }
    }
}

fn set_time(store: &Store, since_load: Duration) {
    let start = store.machine.tick.unwrap_or_default() * START_TICKS;
    store.shared().manual_time.set((start + since_load).as_nanos() as u64);
}

impl Rig {
    pub fn load(limits: &Limits, hook: RigHook, clock: RigClock) -> Result<Self> {
        host::check()?;
        let empty = Store::new(Backing::Kernel, host::machine()?, &mut host::random()?)?;
        set_time(&empty, Duration::ZERO);
        Self::succeed(&empty, limits, hook, clock)
    }

    /// Changes the rules as `apply` would.
    pub fn change(&mut self, limits: &Limits) -> Result<()> {
        *self = Self::succeed(&self.store, limits, self.hook, self.clock)?;
        Ok(())
    }

    fn succeed(old: &Store, limits: &Limits, hook: RigHook, clock: RigClock) -> Result<Self> {
        let random = &mut host::random()?;
        let mut store = old.next(limits, clock.now(old), None, random)?;
        let compiled = store.compile(
            if clock == RigClock::Manual { feature::MANUAL_CLOCK } else { 0 },
            random.u32(..),
        );
        let (entry, way) = match hook {
            RigHook::Xdp => (Entry::Xdp, Way::Ingress),
            RigHook::TcIngress => (Entry::Tc, Way::Ingress),
            RigHook::TcEgress => (Entry::Tc, Way::Egress),
        };
        let lookup = Loader::lookup(&compiled.lookup)?;
        let program = Loader::new()?.load(entry, &compiled.plans[way as usize], &lookup, &store)?;
        let moved = store.take_over(old, || clock.now(old));
        store.settle(old, moved);
        Ok(Self { hook, clock, store, program })
    }

    pub fn set_time(&self, since_load: Duration) {
        set_time(&self.store, since_load);
    }

    /// The step of the cheap clock.
    pub fn tick(&self) -> Duration {
        self.store.machine.tick.unwrap_or_default()
    }

    fn now(&self) -> u64 {
        self.clock.now(&self.store)
    }

    pub fn run(&self, frame: &[u8]) -> Result<Ran> {
        self.run_aggregate(frame, 0)
    }

    /// Runs a tc program on a GSO aggregate with this much payload in each segment.
    pub fn run_aggregate(&self, frame: &[u8], segment: u32) -> Result<Ran> {
        let (mut out, mut skb) = (vec![0; frame.len() + reply::LONGEST], [0u32; SKB_WORDS]);
        skb[GSO_SIZE] = segment;
        let context =
            if self.hook == RigHook::Xdp { &mut [] } else { bytemuck::bytes_of_mut(&mut skb) };
        let (before, cpu) = (self.now(), rustix::thread::sched_getcpu());
        let run = sys::test_run(self.program(), frame, &mut out, context, 1)
            .context("cannot run the program")?;
        out.truncate(run.length);
        let action = match (self.hook, run.result as i32) {
            (RigHook::Xdp, 1) => Action::Drop,
            (RigHook::Xdp, 2) => Action::Pass,
            (RigHook::Xdp, 3) => Action::Reply,
            (RigHook::Xdp, _) => Action::Aborted,
            (_, 2) => Action::Drop,
            (_, -1) => Action::Pass,
            (_, 7) => Action::Reply,
            (_, _) => Action::Aborted,
        };
        let departure = match self.hook {
            // Right unless the thread moved to another CPU just now.
            RigHook::TcIngress => peek(&self.store.locals[cpu].departure),
            _ => bytemuck::cast([skb[TSTAMP], skb[TSTAMP + 1]]),
        };
        Ok(Ran {
            action,
            frame: out,
            delay: Duration::from_nanos(departure.saturating_sub(before)),
        })
    }

    /// Runs one frame `count` times in one system call, and returns the mean time of a run.
    pub fn repeat(&self, frame: &[u8], count: u32) -> Result<Duration> {
        let run = sys::test_run(self.program(), frame, &mut [], &mut [], count)
            .context("cannot run the program")?;
        Ok(Duration::from_nanos(run.nanoseconds.into()))
    }

    pub fn set_gauge(&mut self, rule: &str, reading: f64) -> Result<()> {
        self.store.set_gauge(rule, reading, self.now())
    }

    pub fn program(&self) -> BorrowedFd<'_> {
        self.program.as_fd()
    }

    pub fn stats(&self) -> Result<InterfaceStats> {
        let hook = if self.hook == RigHook::Xdp { Hook::Xdp } else { Hook::Tc };
        Ok(InterfaceStats { hook, ..self.store.stats(self.now()) })
    }

    pub fn flows(&self, pick: Pick) -> Result<Vec<Flow>> {
        self.store.kernel_flows(None, pick, self.now())
    }
}
