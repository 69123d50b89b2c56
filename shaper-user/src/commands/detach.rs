use std::io::{self, Write};

use anyhow::Result;

use super::change::{self, Edit};
use crate::{
    kernel::Session,
    rules::{self, Limits, Rule, quoted},
    views::text::escaped,
};

/// Remove rules; with the last one, the interface is as it was found
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo shaper detach --iface eth0 --name https
  sudo shaper detach --all")]
pub struct Args {
    /// The interface
    #[arg(short, long, value_name = "IF", required_unless_present = "all")]
    iface: Option<String>,
    /// Only the rule of this name
    #[arg(long)]
    name: Option<String>,
    /// Every rule of every interface in this network namespace
    #[arg(long, conflicts_with_all = ["iface", "name"])]
    all: bool,
}

pub fn run(args: Args) -> Result<()> {
    match (&args.iface, &args.name) {
        (Some(interface), Some(name)) => one_rule(interface, name),
        (interface, _) => every_rule(interface.as_deref()),
    }
}

fn one_rule(interface: &str, name: &str) -> Result<()> {
    let mut edit = Edit::open(interface)?;
    let (interface, index) = (edit.interface(), edit.select(Some(name))?.start);
    let removed = edit.limits.rules.remove(index);
    let done = edit.commit(None)?;
    report(&interface, &removed)?;
    done.conclude(&mut io::stdout())
}

fn every_rule(interface: Option<&str>) -> Result<()> {
    let mut session = Session::open()?;
    let (mut changes, mut removed) = (Vec::new(), Vec::new());
    for link in change::links(&mut session, interface)? {
        let in_force = session.in_force(&link)?;
        if in_force.is_some() || interface.is_some() || session.has_leftovers(&link)? {
            let rules = in_force.into_iter().flat_map(|now| now.limits.rules);
            removed.extend(rules.map(|rule| (link.name.clone(), rule)));
            changes.push((link, Limits::default()));
        }
    }
    session.install(&changes, None)?;
    drop(session);
    if removed.is_empty() {
        writeln!(io::stdout(), "there were no rules to remove")?;
    }
    removed.iter().try_for_each(|(interface, rule)| report(&escaped(interface), rule))
}

fn report(interface: &str, rule: &Rule) -> Result<()> {
    let (name, description) = (quoted(&rule.name), rules::describe(rule));
    Ok(writeln!(io::stdout(), "{interface}: removed {name}: {description}")?)
}
