//! Loads, attaches and reads the programs.
//!
//! The kernel is the only record of what is in force. Each change loads new programs, which share
//! the state of the old ones and carry a [`record`] of their rules, and swaps them in at once.

mod events;
mod gauges;
mod host;
mod install;
mod live;
mod loader;
pub(crate) mod maps;
mod record;
mod rig;
mod run_dir;
mod session;
mod shape;
mod stats;
mod sys;

pub use self::{
    events::Events,
    gauges::{GaugeDial, Serving},
    host::{check_version, is_privileged},
    install::{Installed, TrialEnd},
    live::flows,
    rig::{Action, Ran, Rig, RigClock, RigHook},
    run_dir::stamp,
    session::{InForce, Session},
    stats::snapshot,
};
pub use crate::store::Pick;
