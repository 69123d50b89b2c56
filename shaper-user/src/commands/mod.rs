//! One file a command: its arguments, and what it does and prints.

pub mod apply;
pub mod attach;
mod change;
pub mod check;
pub mod confirm;
pub mod detach;
pub mod doctor;
mod flags;
pub mod replay;
pub mod set;
pub mod show;
pub mod switch;
