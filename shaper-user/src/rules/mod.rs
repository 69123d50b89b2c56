//! Rules as users write them: parsed, validated and printed. Nothing here knows of the kernel.

mod model;
mod quantity;

pub use model::*;
pub use quantity::*;
