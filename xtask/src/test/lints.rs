//! The checks that run no test: the committed object, formatting, lints and types.

use anyhow::Result;

use crate::{
    artifacts::HOST_PACKAGES,
    ebpf,
    shell::{Run, cargo, root, target_dir},
    tools,
};

const DENY_WARNINGS: [&str; 2] = ["--", "-Dwarnings"];
/// A workspace of its own, as cargo-fuzz wants.
const FUZZ: &str = "--manifest-path=fuzz/Cargo.toml";

pub struct Lint {
    pub name: &'static str,
    /// Whether `--quick` runs it too.
    pub quick: bool,
    pub run: fn() -> Result<()>,
}

pub const LINTS: [Lint; 6] = [
    Lint {
        name: "the committed eBPF object is what the source builds",
        quick: true,
        run: ebpf::check,
    },
    Lint { name: "rustfmt", quick: true, run: rustfmt },
    Lint { name: "clippy on the host's code", quick: true, run: clippy_host },
    Lint { name: "clippy on the eBPF programs", quick: true, run: clippy_ebpf },
    Lint { name: "clippy on the fuzz targets", quick: false, run: clippy_fuzz },
    Lint { name: "cargo check of what `cargo install` builds", quick: false, run: check_alone },
];

fn rustfmt() -> Result<()> {
    tools::rust_component("rustfmt", "bin/rustfmt")?;
    cargo().args(["fmt", "--all", "--check"]).run()?;
    cargo().args(["fmt", "--check", FUZZ]).run()
}

fn clippy(arguments: &[&str]) -> Result<()> {
    tools::rust_component("clippy", "bin/cargo-clippy")?;
    cargo()
        .args(["clippy", "--quiet", "--all-targets", "--target-dir"])
        .arg(target_dir())
        .args(arguments)
        .args(DENY_WARNINGS)
        .run()
}

fn clippy_host() -> Result<()> {
    clippy(&HOST_PACKAGES)
}

fn clippy_fuzz() -> Result<()> {
    // It starts from the versions that the product is tested with, and cargo adds the fuzzer's.
    std::fs::copy(root().join("Cargo.lock"), root().join("fuzz/Cargo.lock"))?;
    clippy(&[FUZZ])
}

fn clippy_ebpf() -> Result<()> {
    ebpf::cargo_for_bpf("clippy")?.arg("--bins").args(DENY_WARNINGS).run()
}

/// Alone, the product gets no feature of a dependency that only the tests switch on.
fn check_alone() -> Result<()> {
    cargo().args(["check", "--quiet", "--locked"]).run()
}
