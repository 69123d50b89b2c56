//! Interfaces, hooks and queues, over netlink. Nothing here knows of rules or maps.
#![allow(unused_variables)]

use std::{os::fd::BorrowedFd, time::Duration};

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// A netlink connection to the caller's network namespace. Reading needs no privilege.
pub struct Net;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    /// `veth`, `tun` and so on; absent for hardware.
    pub kind: Option<String>,
    /// Frames start with an Ethernet header, not with an IP header.
    pub ethernet: bool,
    /// The id of the program in the XDP slot, whoever put it there.
    pub xdp: Option<u32>,
}

/// One of something for each of shaper's places on an interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hooks<T> {
    pub xdp: Option<T>,
    pub ingress: Option<T>,
    pub egress: Option<T>,
    /// The last ingress filter, which hands delayed packets to the ifb device.
    pub redirect: Option<T>,
}

/// What the rules need of an interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Needs {
    pub tc_ingress: bool,
    pub tc_egress: bool,
    pub ingress_queue: Option<Queue>,
    pub egress_queue: Option<Queue>,
}

/// The most that the `delay` rules of one direction can leave waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queue {
    pub packets: u32,
    pub longest_wait: Duration,
}

/// How the interface was before shaper changed it. It is stored with the rules.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {}

pub struct Prepared {
    pub found: Found,
    /// The index of the ifb device, where ingress is queued.
    pub ifb: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueHealth {
    pub dropped: u64,
    /// What has been changed behind shaper's back, a sentence each.
    pub problems: Vec<String>,
}

/// The kernel has no `fq`.
#[derive(Debug)]
pub struct NoFq;

/// The driver refuses native XDP, for this reason.
#[derive(Debug)]
pub struct NoNativeXdp(pub String);

impl std::fmt::Display for NoFq {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("this kernel has no fq queue (CONFIG_NET_SCH_FQ), which `delay` needs")
    }
}

impl std::fmt::Display for NoNativeXdp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NoFq {}

impl std::error::Error for NoNativeXdp {}

impl Net {
    pub fn open() -> Result<Self> {
        todo!()
    }

    /// Every interface but shaper's own ifb devices.
    pub fn links(&mut self) -> Result<Vec<Link>> {
        todo!()
    }

    pub fn link(&mut self, name: &str) -> Result<Link> {
        todo!()
    }

    /// The program ids in shaper's tc filters, and in the XDP slot whoever owns it.
    pub fn attached(&mut self, link: &Link) -> Result<Hooks<u32>> {
        todo!()
    }

    /// Adds what `needs` asks for and the interface lacks, and takes nothing away. A failure
    /// changes nothing.
    pub fn prepare(
        &mut self,
        link: &Link,
        needs: &Needs,
        found: Option<&Found>,
    ) -> Result<Prepared> {
        todo!()
    }

    /// Replaces the `old` programs with the `new`, all or none. The XDP slot is left alone if
    /// neither has a program there.
    pub fn switch(
        &mut self,
        link: &Link,
        old: Hooks<BorrowedFd<'_>>,
        new: Hooks<BorrowedFd<'_>>,
    ) -> Result<()> {
        todo!()
    }

    /// Takes away what shaper added and `needs` no longer asks for.
    pub fn tidy(&mut self, link: &Link, needs: &Needs, found: Option<&Found>) -> Result<()> {
        todo!()
    }

    /// Removes the ifb devices of interfaces that are gone.
    pub fn sweep(&mut self) -> Result<()> {
        todo!()
    }

    pub fn queue_health(&mut self, link: &Link, needs: &Needs) -> Result<QueueHealth> {
        todo!()
    }
}
