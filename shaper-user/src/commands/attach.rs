use std::io::{self, Write};

use anyhow::Result;

use super::{
    change::Edit,
    flags::{RuleFlags, Trial},
};
use crate::rules::{self, Files, Invalid, Key, Limits, Origin};

/// Add a rule to an interface, or replace the one of that name
#[derive(clap::Args)]
#[command(after_help = "Examples:
  Limit each flow:
    sudo shaper attach --iface eth0 --rate 3mbps --burst 24mbit
  Give each client 10 new connections a second on port 443:
    sudo shaper attach --iface eth0 --name https --dport 443 --per src --rate 10conn/s
  Try a cap on the link over SSH; it ends by itself unless confirmed:
    sudo shaper attach --iface eth0 --per total --rate 100mbit --for 1min")]
pub struct Args {
    /// The interface
    #[arg(short, long, value_name = "IF")]
    iface: String,
    #[command(flatten)]
    trial: Trial,
    #[command(flatten)]
    flags: RuleFlags,
}

pub fn run(args: Args) -> Result<()> {
    let settings = args.flags.0;
    // Bad flags are told before privilege is asked for.
    let rule = settings.rule(Origin::Command, Files::here()).map_err(Invalid::from)?;
    settings.tune(&mut Limits::default()).map_err(Invalid::from)?;

    let mut edit = Edit::open(&args.iface)?;
    settings.tune(&mut edit.limits).map_err(Invalid::from)?;
    let rules = &mut edit.limits.rules;
    let replaced = match rules.iter_mut().find(|old| old.name == rule.name) {
        Some(old) => Some(std::mem::replace(old, rule.clone())),
        None => {
            rules.push(rule.clone());
            None
        }
    };
    let done = edit.commit(args.trial.time)?;

    let out = &mut io::stdout().lock();
    done.describe(out, &rule)?;
    if let Some(old) = replaced {
        writeln!(out, "it replaces: {}", rules::describe(&old))?;
    }
    if let Some(advice) = rules::advice(&rule).filter(|_| !settings.has(Key::Per)) {
        writeln!(out, "{advice}")?;
    }
    done.conclude(out)
}
