//! `shaper completions`, and the hidden `shaper manpages`: both made from the command line's
//! definition.

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Cli;

/// Print completions for a shell
#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(shaper completions bash)")]
pub struct Args {
    /// The shell
    shell: Shell,
}

pub fn run(args: Args) -> Result<()> {
    // The generator panics if a write fails, as it does in a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "shaper", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// Write the man pages into a folder
#[derive(clap::Args)]
pub struct ManpagesArgs {
    dir: PathBuf,
}

pub fn manpages(ManpagesArgs { dir }: ManpagesArgs) -> Result<()> {
    fs::create_dir_all(&dir)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), &dir))
        .with_context(|| format!("cannot write the man pages into {}", dir.display()))
}
