//! Tests of the real binary and the real program, in a real kernel. They need root, and are one
//! binary because linking is slow. Run them with `cargo xtask test`.
//!
//! A test that needs what some kernels lack is marked `#[ignore = "needs fq"]`. It is reported as
//! skipped on the host, and runs in the guests.

mod attachment;
mod bucket;
mod changes;
mod crowds;
mod docs;
mod fair;
mod floods;
mod garbage;
mod gauges;
mod guarantees;
mod install;
mod live;
mod metrics;
mod moving;
mod net;
mod package;
mod parsing;
mod privilege;
mod protected;
mod reference;
mod replay;
mod rules;
mod serve;
mod support;
mod verifier;
mod views;
