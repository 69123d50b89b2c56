//! The ways of showing a [`crate::snapshot`]: tables, JSON, metrics and the live screen.
//!
//! Names come from users, so every view passes them through its own escaping.

mod events;
mod flows;
mod grid;
mod json;
pub mod live;
pub mod metrics;
#[cfg(test)]
mod sample;
mod table;
pub mod text;

pub use events::{EventRecord, event_line};
pub use flows::flow_table;
pub use json::json;
pub use table::table;
