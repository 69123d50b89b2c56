//! Compiles rules into what the pipeline reads. Nothing here makes a system call.

mod clocks;
mod compile;
mod lookup;
mod roster;
mod summary;
mod terms;

use std::time::Duration;

pub use self::{
    clocks::{Clocks, gauge_terms, pace_count, pace_index, turn_to},
    compile::{Compiled, compile, counted_by},
    roster::{Generation, Roster, Seat, active},
    summary::{GaugeMark, Reading, Summary, sum},
    terms::queue_for,
};
use crate::rules::{Direction, Rule};

/// What the pipeline will run on.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub cpus: u32,
    /// The step of the cheap clock. With none, every packet reads the precise one and nothing is
    /// cached, so there is no slack.
    pub tick: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Ingress,
    Egress,
}

impl Way {
    pub const ALL: [Self; 2] = [Self::Ingress, Self::Egress];

    pub fn word(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        }
    }

    pub(crate) fn has(self, rule: &Rule) -> bool {
        !matches!(
            (self, rule.direction),
            (Self::Ingress, Direction::Egress) | (Self::Egress, Direction::Ingress)
        )
    }

    /// Whether the rule's source is the packet's destination.
    pub(crate) fn swaps(self, rule: &Rule) -> bool {
        self == Self::Egress && rule.direction == Direction::Both
    }
}
