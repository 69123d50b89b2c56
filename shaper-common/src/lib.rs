//! The packet pipeline: parse, match, decide, act, count.
//!
//! It is written once, against the [`env::Env`] and [`packet::Frame`] traits. The eBPF programs
//! implement them with maps and helpers, and `replay` with plain memory. [`pipeline::run`] is the
//! way in.
//!
//! Nearly every function here is `#[inline(always)]`: BPF calls take five arguments, and are slow
//! under return mitigations. The few calls that remain are the [`env::Step`]s.

#![no_std]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch, core_intrinsics))]
#![cfg_attr(target_arch = "bpf", allow(internal_features))]

pub mod cache;
pub mod charge;
pub mod connection;
pub mod control;
pub mod decide;
pub mod env;
pub mod events;
pub mod fair;
pub mod key;
pub mod machine;
pub mod matching;
pub mod pace;
pub mod packet;
pub mod parse;
pub mod pipeline;
pub mod plan;
pub mod queue;
pub mod reply;
pub mod state;
pub mod table;
pub mod voucher;
pub mod warm;
pub mod yielding;

pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1_000 * MILLISECOND;
