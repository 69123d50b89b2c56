use std::{
    io::{self, Write},
    path::PathBuf,
};

use anyhow::Result;

use super::change::{counted, title};
use crate::rules::{self, Config};

/// Validate a rule file, with no privilege and no such interface needed
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shaper check /etc/shaper/shaper.toml")]
pub struct Args {
    /// The rule file
    file: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    let config = Config::load(&args.file)?;
    let out = &mut io::stdout().lock();
    let mut count = 0;
    for section in &config.sections {
        let interface = section.name.as_ref().map(|name| format!("{name} ")).unwrap_or_default();
        for rule in &section.rules {
            writeln!(out, "{interface}{}: {}", title(rule), rules::describe(rule))?;
            count += 1;
        }
    }
    Ok(writeln!(out, "the file is valid: {}", counted(count, "rule"))?)
}
