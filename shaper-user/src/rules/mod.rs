//! Rules as users write them: parsed, validated and printed. Nothing here knows of the kernel.
//!
//! Flags and files both become [`Settings`], the text of each [`Key`]. One parser builds a
//! [`Rule`] from them, and one printer turns a rule back into them.

mod build;
mod config;
mod describe;
mod error;
mod file;
mod keys;
mod lists;
mod model;
mod overlap;
mod print;
mod quantity;
mod settings;
mod spell;
mod stored;
mod table;
#[cfg(test)]
mod tests;
mod text;
pub mod units;
mod validate;
mod words;

pub use config::{Config, Section};
pub use describe::{advice, describe};
pub use error::{Invalid, Problem, quoted};
pub use file::{parse_limits, parse_rule};
pub use keys::{Key, Shape};
pub use lists::protocol_name;
pub use model::*;
pub use print::{as_flags, as_json, as_toml};
pub use quantity::*;
pub use settings::Settings;
pub use spell::Time;
pub use table::Columns;
pub use text::{Files, is_command};
pub use words::Word;
