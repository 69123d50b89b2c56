//! One file a command: its arguments, and what it does and prints.

pub mod apply;
pub mod attach;
mod change;
pub mod check;
pub mod completions;
pub mod confirm;
pub mod detach;
pub mod doctor;
pub mod events;
mod flags;
pub mod flows;
pub mod replay;
pub mod serve;
pub mod set;
pub mod show;
pub mod stats;
pub mod switch;
pub mod upgrade;
