//! Builds the host's programs, and learns from cargo where they are.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{Run, cargo};

/// Every package that runs on the host. Always building all of them keeps the features of their
/// dependencies the same from task to task, so that nothing is compiled twice.
pub const HOST_PACKAGES: [&str; 2] = ["--workspace", "--exclude=shaper-ebpf"];

pub struct Executable {
    pub name: String,
    pub path: PathBuf,
    /// The folder of its package, where cargo would run it.
    pub folder: PathBuf,
    pub is_test: bool,
}

pub fn build(arguments: &[&str]) -> Result<Vec<Executable>> {
    let messages = cargo()
        .args(["build", "--message-format=json-render-diagnostics"])
        .args(HOST_PACKAGES)
        .args(arguments)
        .read()?;
    let executable = |line| {
        let message: Value = serde_json::from_str(line).ok()?;
        Some(Executable {
            name: message["target"]["name"].as_str()?.to_owned(),
            path: message["executable"].as_str()?.into(),
            folder: Path::new(message["manifest_path"].as_str()?).parent()?.to_owned(),
            is_test: message["profile"]["test"].as_bool()?,
        })
    };
    let mut executables: Vec<_> = messages.lines().filter_map(executable).collect();
    executables.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(executables)
}

/// Builds `shaper` and the program `name` that drives it, and returns the path of the latter.
pub fn build_driver(name: &str, profile: &str) -> Result<PathBuf> {
    let built = build(&["--profile", profile, "--bin=shaper", "--bin", name])?;
    let driver = built.into_iter().find(|executable| executable.name == name);
    Ok(driver.with_context(|| format!("cargo built no {name}"))?.path)
}
