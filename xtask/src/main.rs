//! Builds, tests, measures and packages shaper: `cargo xtask --help`.

mod artifacts;
mod bench;
mod debian;
mod ebpf;
mod guest;
mod package;
mod shell;
mod test;
mod tools;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::shell::Run;

/// Builds, tests, measures and packages shaper. Each task installs what it lacks, and says so.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compile the eBPF programs into shaper-user/ebpf/shaper.o
    BuildEbpf(ebpf::Options),
    /// Limit a bursty flow and a polite one between two private namespaces, and show the result
    Demo,
    /// Run the lints and the tests, on this kernel and on Debian's under QEMU
    Test(test::Options),
    /// Measure shaper beside its peers, and print Markdown tables
    Bench(bench::Options),
    /// Build the Debian package into target/package
    Package,
    /// Run a command as root on one of Debian's kernels under QEMU
    Guest(guest::Options),
}

fn demo() -> Result<()> {
    debian::install(&[("ip", "iproute2")])?;
    shell::as_root_with_path(&[artifacts::build_driver("demo", "dev")?])?.run()
}

fn run() -> Result<ExitCode> {
    if ebpf::is_rustc_wrapper() {
        ebpf::wrap_rustc()?;
    }
    shell::own_path()?;
    match Task::parse() {
        Task::BuildEbpf(options) => ebpf::run(&options)?,
        Task::Demo => demo()?,
        Task::Test(options) => return test::run(&options),
        Task::Bench(options) => bench::run(&options)?,
        Task::Package => package::run()?,
        Task::Guest(options) => return guest::run(&options),
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
