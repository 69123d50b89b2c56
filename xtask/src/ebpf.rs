//! Compiles the eBPF programs, to the same bytes in any checkout and for any user.

use std::{
    env, ffi::OsString, fs, io::ErrorKind, os::unix::process::CommandExt, path::PathBuf,
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{
    shell::{Run, cargo, own_path, root, target_dir},
    tools,
};

const TARGET: &str = "bpfel-unknown-none";
const OBJECT: &str = "shaper-user/ebpf/shaper.o";
/// Functions that stay global, so that the verifier checks each once and on its own.
const EXPORTS: &str = "shaper-ebpf/exports.txt";
/// Set where cargo runs xtask in place of rustc.
const WRAPPING: &str = "XTASK_WRAPS_RUSTC";

#[derive(clap::Args)]
pub struct Options {
    /// Change nothing, and fail if the committed object is not what the source builds
    #[arg(long)]
    check: bool,
}

pub fn run(options: &Options) -> Result<()> {
    if options.check {
        return check();
    }
    let (built, object) = (build_shaper()?, root().join(OBJECT));
    // Writing the same bytes again would make cargo rebuild everything that embeds them.
    if fs::read(&object).is_ok_and(|committed| committed == built) {
        eprintln!("{OBJECT} is up to date");
    } else {
        fs::create_dir_all(object.with_file_name(""))?;
        fs::write(&object, &built)?;
        eprintln!("wrote {OBJECT} ({} bytes)", built.len());
    }
    Ok(())
}

pub fn check() -> Result<()> {
    let built = build_shaper()?;
    ensure!(
        fs::read(root().join(OBJECT)).is_ok_and(|committed| committed == built),
        "{OBJECT} is not what the source builds; run `cargo xtask build-ebpf` and commit it"
    );
    Ok(())
}

fn build_shaper() -> Result<Vec<u8>> {
    let exports = match fs::read_to_string(root().join(EXPORTS)) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        read => read.context(EXPORTS)?,
    };
    let names = exports.lines().map(str::trim).filter(|l| !l.is_empty() && !l.starts_with('#'));
    Ok(fs::read(build("shaper-ebpf", &names.collect::<Vec<_>>())?)?)
}

/// Builds one binary of shaper-ebpf, and returns the path of its object, with BTF and no DWARF.
pub fn build(binary: &str, exports: &[&str]) -> Result<PathBuf> {
    let mut linker = OsString::from("-Clinker=");
    linker.push(tools::bpf_linker()?);
    cargo_for_bpf("rustc")?
        .args(["--bin", binary, "--", "-Clink-arg=--btf"])
        .arg(linker)
        .args(exports.iter().map(|name| format!("-Clink-arg=--export={name}")))
        .run()?;
    let linked = build_dir().join(TARGET).join("ebpf").join(binary);
    let object = build_dir().join(binary).with_extension("o");
    tools::objcopy()?.arg("--strip-debug").arg(linked).arg(&object).run()?;
    Ok(object)
}

fn build_dir() -> PathBuf {
    target_dir().join("bpf")
}

/// A cargo subcommand on shaper-ebpf, for the BPF target.
pub fn cargo_for_bpf(subcommand: &str) -> Result<Command> {
    tools::rust_component("rust-src", "lib/rustlib/src/rust/library/core")?;
    // The programs read no registers, so the architecture that aya asks for changes nothing.
    let flags = ["--cfg=bpf_target_arch=\"x86_64\"", "-Ctarget-cpu=v3"];
    let mut command = cargo();
    command
        .args([subcommand, "--quiet", "--package=shaper-ebpf", "--profile=ebpf"])
        .args(["--target", TARGET, "-Zbuild-std=core", "--target-dir"])
        .arg(build_dir())
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_INCREMENTAL", "0")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("RUSTC_WRAPPER", own_path()?)
        .env(WRAPPING, tools::sysroot()?);
    Ok(command)
}

pub fn is_rustc_wrapper() -> bool {
    env::var_os(WRAPPING).is_some()
}

/// Runs rustc for cargo, without the two things that differ between machines: paths, and cargo's
/// `-C metadata`, which hashes the host and the place of the toolchain into every symbol.
pub fn wrap_rustc() -> Result<()> {
    let mut arguments = env::args_os().skip(1);
    let mut rustc = Command::new(arguments.next().context("cargo named no compiler")?);
    let arguments: Vec<_> = arguments.collect();
    let package = env::var("CARGO_PKG_NAME").ok().filter(|_| arguments.contains(&TARGET.into()));
    let Some(package) = package else { return Err(rustc.args(arguments).exec().into()) };

    let package = format!("{package}-{}", env::var("CARGO_PKG_VERSION")?);
    for argument in arguments {
        if argument.as_encoded_bytes().starts_with(b"metadata=") {
            rustc.arg(format!("metadata={package}"));
        } else {
            rustc.arg(argument);
        }
    }
    // BTF quotes each source line that LLVM can open when it links. The workspace's paths become
    // relative, so the verifier's log shows its code; the others lead nowhere on any machine.
    // The last prefix that matches wins, and any of these folders may lie inside the checkout.
    let mut remap = |from: &str, to: &str| {
        rustc.arg(format!("--remap-path-prefix={from}={to}"));
    };
    let folder = env::var("CARGO_MANIFEST_DIR")?;
    remap(&root().to_string_lossy(), ".");
    if PathBuf::from(&folder).parent() != Some(root()) {
        remap(&folder, &format!("/dev/null/{package}"));
    }
    remap(&format!("{}/lib/rustlib/src/rust", env::var(WRAPPING)?), "/dev/null/rust");
    Err(rustc.exec().into())
}
