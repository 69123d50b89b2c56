//! The files in `frozen/` are what released versions left in kernels. Never rewrite them.

use crate::rules::{Limits, Origin, parse_limits};

/// Every field and variant of the model.
fn sample() -> Limits {
    let mut limits = parse_limits(include_str!("frozen/limits.toml")).unwrap();
    limits.rules[0].origin = Origin::Command;
    limits
}

#[test]
fn limits_that_an_earlier_release_stored_are_still_read() {
    let stored = include_bytes!("frozen/limits.postcard");
    assert_eq!(postcard::from_bytes::<Limits>(stored).unwrap(), sample());
}

#[test]
fn limits_survive_a_compact_format_and_a_textual_one() {
    let limits = sample();
    let bytes = postcard::to_stdvec(&limits).unwrap();
    assert_eq!(postcard::from_bytes::<Limits>(&bytes).unwrap(), limits);
    let json = serde_json::to_string(&limits).unwrap();
    assert_eq!(serde_json::from_str::<Limits>(&json).unwrap(), limits);
}
