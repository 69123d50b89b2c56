//! Builds, tests, measures and packages shaper: `cargo xtask --help`.

mod ebpf;
mod shell;
mod tools;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Builds, tests, measures and packages shaper. Each task installs what it lacks, and says so.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compile the eBPF programs into shaper-user/ebpf/shaper.o
    BuildEbpf(ebpf::Options),
}

fn run() -> Result<()> {
    if ebpf::is_rustc_wrapper() {
        return ebpf::wrap_rustc();
    }
    match Task::parse() {
        Task::BuildEbpf(options) => ebpf::run(&options),
    }
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
