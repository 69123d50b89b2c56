//! Loads, attaches and reads the programs.
#![allow(unused_variables)]

use std::{os::fd::BorrowedFd, time::Duration};

use anyhow::Result;

use crate::{
    net::Link,
    rules::{GaugeSpec, Limits},
    snapshot::{Event, Flow, Hook, InterfaceStats, Snapshot},
};

/// The right to read and change rules. It needs privilege, and other sessions wait for its end.
pub struct Session;

pub struct InForce {
    pub limits: Limits,
    /// Time until the earlier rules come back.
    pub trial_left: Option<Duration>,
    /// False if a program or queue is missing, so that the same limits need installing again.
    pub whole: bool,
}

pub struct Installed {
    /// The ingress hook, or `Tc` with egress rules alone.
    pub hook: Hook,
    /// Why `auto` did not take XDP.
    pub why: Option<String>,
}

/// Sets the rate of one gauge rule.
pub struct GaugeDial {
    pub rule: String,
    pub gauge: GaugeSpec,
}

impl GaugeDial {
    pub fn set(&mut self, reading: f64) -> Result<()> {
        todo!()
    }
}

/// Held by the one `serve` of a network namespace. Gauge rules are refused without it.
pub struct Serving;

impl Serving {
    pub fn claim() -> Result<Self> {
        todo!()
    }
}

impl Session {
    pub fn open() -> Result<Self> {
        todo!()
    }

    pub fn links(&mut self) -> Result<Vec<Link>> {
        todo!()
    }

    pub fn link(&mut self, name: &str) -> Result<Link> {
        todo!()
    }

    pub fn in_force(&mut self, link: &Link) -> Result<Option<InForce>> {
        todo!()
    }

    /// Puts limits in force on all of the interfaces or none. Limits with no rules detach.
    pub fn install(
        &mut self,
        changes: &[(Link, Limits)],
        trial: Option<Duration>,
    ) -> Result<Vec<Installed>> {
        todo!()
    }

    /// Keeps a running trial; false if there is none.
    pub fn confirm(&mut self, link: &Link) -> Result<bool> {
        todo!()
    }

    /// The dials outlast the session, and work until [`stamp`] changes.
    pub fn gauges(&mut self, link: &Link) -> Result<Vec<GaugeDial>> {
        todo!()
    }
}

/// A number that changes whenever rules change on any interface. It is cheap to read.
pub fn stamp() -> Result<u64> {
    todo!()
}

/// The totals of one interface or all, for any user.
pub fn snapshot(interface: Option<&str>) -> Result<Snapshot> {
    todo!()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pick {
    All,
    /// The N keys that offered the most bytes, and the N that lost the most packets.
    Top(usize),
}

pub fn flows(interface: &str, rule: Option<&str>, pick: Pick) -> Result<Vec<Flow>> {
    todo!()
}

/// Sampled refusals. It follows changes of rules.
pub struct Events;

impl Events {
    pub fn open(interface: Option<&str>) -> Result<Self> {
        todo!()
    }

    /// Waits up to `timeout` for events. Call it at least once a second, or sampling stops.
    pub fn poll(&mut self, timeout: Duration) -> Result<Vec<Event>> {
        todo!()
    }
}

/// The program as `attach` loads it, on no interface, for tests and benchmarks.
pub struct Rig;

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

impl Rig {
    pub fn load(limits: &Limits, hook: RigHook, clock: RigClock) -> Result<Self> {
        todo!()
    }

    /// Changes the rules as `apply` would.
    pub fn change(&mut self, limits: &Limits) -> Result<()> {
        todo!()
    }

    pub fn set_time(&self, since_load: Duration) {
        todo!()
    }

    /// The step of the coarse clock.
    pub fn tick(&self) -> Duration {
        todo!()
    }

    pub fn run(&self, frame: &[u8]) -> Result<Ran> {
        todo!()
    }

    /// Runs a tc program on a GSO aggregate with this much payload in each segment.
    pub fn run_aggregate(&self, frame: &[u8], segment: u32) -> Result<Ran> {
        todo!()
    }

    /// Runs one frame `count` times in one system call, and returns the mean time of a run.
    pub fn repeat(&self, frame: &[u8], count: u32) -> Result<Duration> {
        todo!()
    }

    pub fn set_gauge(&mut self, rule: &str, reading: f64) -> Result<()> {
        todo!()
    }

    pub fn program(&self) -> BorrowedFd<'_> {
        todo!()
    }

    pub fn stats(&self) -> Result<InterfaceStats> {
        todo!()
    }

    pub fn flows(&self, pick: Pick) -> Result<Vec<Flow>> {
        todo!()
    }
}
