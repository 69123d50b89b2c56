//! `enable` and `disable`.

use std::io::{self, Write};

use anyhow::Result;

use super::change::Edit;
use crate::rules::quoted;

#[derive(clap::Args)]
pub struct Args {
    /// The interface
    #[arg(short, long, value_name = "IF")]
    iface: String,
    /// Only the rule of this name
    #[arg(long)]
    name: Option<String>,
}

pub fn run(args: Args, enabled: bool) -> Result<()> {
    let mut edit = Edit::open(&args.iface)?;
    let (interface, selected) = (edit.interface(), edit.select(args.name.as_deref())?);
    for rule in &mut edit.limits.rules[selected.clone()] {
        rule.enabled = enabled;
    }
    let done = edit.commit(None)?;

    let out = &mut io::stdout().lock();
    let state = if enabled { "enabled" } else { "disabled" };
    for rule in &done.limits.rules[selected] {
        writeln!(out, "{interface}: {} is {state}", quoted(&rule.name))?;
    }
    done.conclude(out)
}
