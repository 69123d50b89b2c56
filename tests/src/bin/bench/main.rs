//! The benchmarks. Run them with `cargo xtask bench`; they print Markdown tables.

mod commands;
mod cpu;
mod queueing;
mod tcp;
mod views;

use anyhow::{Result, bail};
use clap::Parser;

/// A part's name, and the function that measures and prints it.
type Part = (&'static str, fn(&Options) -> Result<()>);

const PARTS: &[Part] = &[
    ("cpu", cpu::run),
    ("tcp", tcp::run),
    ("commands", commands::run),
    ("views", views::run),
    ("guest-queueing", queueing::run),
];

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
pub struct Options {
    /// The part to run; all of them if left out
    part: Option<String>,
    /// Only the rows whose names contain one of these
    rows: Vec<String>,
    /// Fewer and shorter rounds: a rough figure, soon
    #[arg(long)]
    pub quick: bool,
    /// Print the names of the parts
    #[arg(long)]
    list: bool,
}

impl Options {
    /// Whether the row of this name was asked for.
    pub fn wants(&self, row: &str) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|wanted| row.contains(wanted))
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    if options.list {
        PARTS.iter().for_each(|(name, _)| println!("{name}"));
        return Ok(());
    }
    let wanted = |(name, _): &&Part| options.part.as_ref().is_none_or(|part| part == name);
    if !PARTS.iter().any(|part| wanted(&part)) {
        let names: Vec<_> = PARTS.iter().map(|(name, _)| *name).collect();
        bail!("no such part; there are {}", names.join(", "));
    }
    PARTS.iter().filter(wanted).try_for_each(|(_, run)| run(&options))
}
