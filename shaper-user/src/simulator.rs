//! The kernel's pipeline, run in this process on a clock that the caller gives.
#![allow(unused_variables)]

use anyhow::Result;

use crate::{
    kernel::Pick,
    rules::Limits,
    snapshot::{Flow, InterfaceStats},
};

pub struct Simulator;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Ingress,
    Egress,
}

/// What a frame starts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Ethernet,
    /// An IP header of either version.
    Ip,
    /// The payload of this EtherType.
    EtherType(u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass {
        delay_ns: u64,
    },
    /// `rule` is an index into the rules of the limits.
    Drop {
        rule: usize,
        reason: &'static str,
    },
}

impl Simulator {
    pub fn new(limits: &Limits) -> Result<Self> {
        todo!()
    }

    /// Decides on a packet that is charged `length` bytes, of which `frame` holds the first. The
    /// rules come into force at the time of the first packet.
    pub fn offer(
        &mut self,
        time_ns: u64,
        way: Way,
        framing: Framing,
        frame: &[u8],
        length: u32,
    ) -> Verdict {
        todo!()
    }

    pub fn set_gauge(&mut self, rule: &str, reading: f64) -> Result<()> {
        todo!()
    }

    pub fn stats(&self) -> InterfaceStats {
        todo!()
    }

    pub fn flows(&self, pick: Pick) -> Vec<Flow> {
        todo!()
    }
}
