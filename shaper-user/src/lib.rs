//! The library behind the `shaper` command.
//!
//! Settings flow one way, from text to validated [`rules`] to the [`kernel`]. Counters flow back
//! into one [`snapshot`] type, which every view renders.

pub mod capture;

pub mod cli;

pub mod commands;

mod files;

pub mod gauge;

pub mod kernel;

pub mod net;

mod plan;

pub mod rules;

pub mod serve;

pub mod simulator;

pub mod snapshot;

mod specialise;

mod store;

pub mod views;
