//! Installs what a task needs and the machine lacks, and says so.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::shell::{Run, cargo, find, root, target_dir};

const LINKER_VERSION: &str = "0.13.0";
/// The LLVM of the Rust release in rust-toolchain.toml.
const LLVM_MAJOR: u32 = 22;

fn rustc_print(what: &str) -> Result<PathBuf> {
    Ok(Command::new("rustc").current_dir(root()).args(["--print", what]).read()?.into())
}

pub fn sysroot() -> Result<PathBuf> {
    rustc_print("sysroot")
}

/// LLVM's objcopy, which comes with rustc.
pub fn objcopy() -> Result<Command> {
    let mut command =
        Command::new(rustc_print("target-libdir")?.with_file_name("bin/rust-objcopy"));
    command.env("LD_LIBRARY_PATH", sysroot()?.join("lib"));
    Ok(command)
}

/// Adds a component to the toolchain, unless `file` is in the sysroot already.
pub fn rust_component(name: &str, file: &str) -> Result<()> {
    if sysroot()?.join(file).exists() {
        return Ok(());
    }
    eprintln!("installing the Rust component {name} with rustup");
    Command::new("rustup").current_dir(root()).args(["component", "add", name]).run()
}

/// The right release of bpf-linker: from PATH, or else built into the target directory.
pub fn bpf_linker() -> Result<PathBuf> {
    let tools = target_dir().join("tools");
    let own = tools.join("bin/bpf-linker");
    let fits = |linker: &PathBuf| {
        let version = Command::new(linker).arg("--version").read();
        version.is_ok_and(|version| version == format!("bpf-linker {LINKER_VERSION}"))
    };
    if let Some(linker) = find("bpf-linker").into_iter().chain([own.clone()]).find(fits) {
        return Ok(linker);
    }

    eprintln!("installing bpf-linker {LINKER_VERSION} into {}", tools.display());
    // It is linked against rustc's own LLVM, so that it reads the bitcode that rustc writes.
    let libraries = sysroot()?.join("lib");
    let llvm = tools.join("llvm");
    if llvm.exists() {
        fs::remove_dir_all(&llvm)?;
    }
    fs::create_dir_all(llvm.join("lib"))?;
    symlink(llvm_library(&libraries)?, llvm.join("lib/libLLVM.so"))?;
    cargo()
        .args(["install", "--quiet", "--force", "--locked", "--no-default-features"])
        .arg(format!("bpf-linker@{LINKER_VERSION}"))
        .arg(format!("--features=llvm-{LLVM_MAJOR}"))
        .arg("--root")
        .arg(&tools)
        .env("LLVM_PREFIX", &llvm)
        .env("CARGO_ENCODED_RUSTFLAGS", format!("-Clink-arg=-Wl,-rpath,{}", libraries.display()))
        .run()?;
    Ok(own)
}

fn llvm_library(libraries: &Path) -> Result<PathBuf> {
    let prefix = format!("libLLVM.so.{LLVM_MAJOR}.");
    fs::read_dir(libraries)?
        .flatten()
        .find(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
        .map(|entry| entry.path())
        .with_context(|| {
            format!("{} has no {prefix}*; use the Rust of rust-toolchain.toml", libraries.display())
        })
}
