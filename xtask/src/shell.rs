//! Where things are, and how other programs are run.

use std::{
    env,
    ffi::OsStr,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
};

use anyhow::{Context, Result, ensure};

use crate::debian;

/// The top of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}

/// The path of this program. Call it before any build, which may replace the file: the kernel
/// then reports the path as deleted.
pub fn own_path() -> Result<&'static Path> {
    static PATH: LazyLock<Option<PathBuf>> = LazyLock::new(|| env::current_exe().ok());
    PATH.as_deref().context("cannot tell where xtask is")
}

/// Cargo's target directory, which also holds the tools and kernels that tasks fetch.
pub fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Cargo, at the top of the checkout.
pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(root());
    // `cargo run` describes xtask's own package in these. Build scripts that watch them would
    // run again whenever a build by hand and a build by xtask take turns.
    for (name, _) in env::vars_os() {
        if name
            .to_str()
            .is_some_and(|n| n.starts_with("CARGO_PKG_") || n.starts_with("CARGO_MANIFEST_"))
        {
            command.env_remove(name);
        }
    }
    command
}

/// PATH, then the folders that only root's has, then the programs that were unpacked for tests.
fn program_folders() -> Vec<PathBuf> {
    let more = ["/usr/sbin".into(), "/sbin".into(), debian::unpacked_at("prometheus/usr/bin")];
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).chain(more).collect()
}

/// The PATH of tests and benchmarks.
pub fn search_path() -> Result<String> {
    Ok(env::join_paths(program_folders())?.to_string_lossy().into_owned())
}

pub fn find(program: &str) -> Option<PathBuf> {
    program_folders().into_iter().map(|folder| folder.join(program)).find(|file| file.is_file())
}

/// A command that runs as root: through sudo, unless this process is root already.
pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if Path::new("/proc/self").metadata().is_ok_and(|process| process.uid() == 0) {
        return Command::new(program);
    }
    let mut command = Command::new("sudo");
    command.arg(program);
    command
}

/// A program and its arguments, as root, with the settings that sudo would take away.
pub fn as_root_with_path(command: &[impl AsRef<OsStr>]) -> Result<Command> {
    let kept = ["CARGO_HOME", "CARGO_TARGET_DIR", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "SHAPER"];
    let settings = kept.iter().filter_map(|name| Some(format!("{name}={}", env::var(name).ok()?)));
    let mut root = as_root("env");
    root.arg(format!("PATH={}", search_path()?)).args(settings).args(command);
    Ok(root)
}

/// Runs a command to its end, with failure as an error that names it.
pub trait Run {
    fn run(&mut self) -> Result<()>;

    /// Also returns its standard output, trimmed.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let words = [self.get_program()].into_iter().chain(self.get_args());
        let line = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
        let output = output.with_context(|| format!("cannot run `{line}`"))?;
        ensure!(output.status.success(), "`{line}` failed ({})", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}
