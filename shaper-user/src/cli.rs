//! The command line.

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::commands;

/// Limits the rate of network traffic, in the kernel
#[derive(Parser)]
#[command(name = "shaper", version, max_term_width = 100)]
#[command(after_help = "Examples:
  sudo shaper attach --iface eth0 --rate 3mbps --burst 24mbit
  shaper stats
  sudo shaper detach --iface eth0

Exit status: 0 done, 1 failed, 2 bad usage or bad rules. A failed command changes nothing.")]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Attach(commands::attach::Args),
    Set(commands::set::Args),
    Confirm(commands::confirm::Args),
    Detach(commands::detach::Args),
    /// Put disabled rules back in force
    #[command(after_help = "Example:\n  sudo shaper enable --iface eth0 --name web")]
    Enable(commands::switch::Args),
    /// Take rules out of force, keeping them and their counters
    #[command(after_help = "Example:\n  sudo shaper disable --iface eth0 --name web")]
    Disable(commands::switch::Args),
    Apply(commands::apply::Args),
    Check(commands::check::Args),
    Show(commands::show::Args),
    Stats(commands::stats::Args),
    Flows(commands::flows::Args),
    Events(commands::events::Args),
    Replay(commands::replay::Args),
    Doctor(commands::doctor::Args),
    Serve(commands::serve::Args),
    Upgrade(commands::upgrade::Args),
    Completions(commands::completions::Args),
    #[command(hide = true)]
    Manpages(commands::completions::ManpagesArgs),
}

impl Cli {
    pub fn run(self) -> Result<()> {
        match self.command {
            Command::Attach(args) => commands::attach::run(args),
            Command::Set(args) => commands::set::run(args),
            Command::Confirm(args) => commands::confirm::run(args),
            Command::Detach(args) => commands::detach::run(args),
            Command::Enable(args) => commands::switch::run(args, true),
            Command::Disable(args) => commands::switch::run(args, false),
            Command::Apply(args) => commands::apply::run(args),
            Command::Check(args) => commands::check::run(args),
            Command::Show(args) => commands::show::run(args),
            Command::Stats(args) => commands::stats::run(args),
            Command::Flows(args) => commands::flows::run(args),
            Command::Events(args) => commands::events::run(args),
            Command::Replay(args) => commands::replay::run(args),
            Command::Doctor(args) => commands::doctor::run(args),
            Command::Serve(args) => commands::serve::run(args),
            Command::Upgrade(args) => commands::upgrade::run(args),
            Command::Completions(args) => commands::completions::run(args),
            Command::Manpages(args) => commands::completions::manpages(args),
        }
    }
}
