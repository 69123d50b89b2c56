use std::io::{self, Write};

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::{
    change::Edit,
    flags::{RuleFlags, Trial},
};
use crate::{
    refuse,
    rules::{self, Files, Invalid, Key, Kind, Limits, Problem, Rate, Rule, Settings},
};

/// Change some keys of a rule, and leave the rest
#[derive(clap::Args)]
#[command(mut_arg("name", |name| name.help("The rule to change, where there are several")))]
#[command(after_help = "Examples:
  sudo shaper set --iface eth0 --rate 10mbit
  sudo shaper set --iface eth0 --name https --unset burst,initial")]
pub struct Args {
    /// The interface
    #[arg(short, long, value_name = "IF")]
    iface: String,
    /// Put these keys back to their defaults
    #[arg(long, value_name = "KEYS", value_delimiter = ',', hide_possible_values = true)]
    #[arg(value_parser = resettable())]
    unset: Vec<Key>,
    #[command(flatten)]
    trial: Trial,
    #[command(flatten)]
    flags: RuleFlags,
}

fn resettable() -> impl TypedValueParser<Value = Key> {
    let names = RuleFlags::keys().filter(|key| *key != Key::Name).map(Key::name);
    PossibleValuesParser::new(names).try_map(|name| Key::named(&name).ok_or("no such key"))
}

pub fn run(args: Args) -> Result<()> {
    let mut changes = args.flags.0;
    let name = changes.text(Key::Name).map(str::to_owned);
    changes.remove(Key::Name);
    let keys: Vec<_> = changes.keys().chain(args.unset.iter().copied()).collect();
    if keys.is_empty() {
        refuse!("nothing to set; give a key, such as --rate 10mbit or --unset burst");
    } else if let Some(key) = args.unset.iter().find(|key| changes.has(**key)) {
        refuse!("`{key}` is both set and unset");
    }
    let amend = |mut settings: Settings| {
        args.unset.iter().for_each(|key| settings.remove(*key));
        settings.overlay(&changes);
        settings
    };

    let mut edit = Edit::open(&args.iface)?;
    let (interface, selected) = (edit.interface(), edit.select(name.as_deref())?);
    let tuning = amend(Settings::of_interface(&edit.limits));
    edit.limits = Limits { rules: edit.limits.rules, ..Limits::default() };
    tuning.tune(&mut edit.limits).map_err(Invalid::from)?;
    let mut old = None;
    if !keys.iter().all(|key| key.is_of_interface()) {
        if selected.len() > 1 {
            refuse!("{interface} has several rules; choose one with --name: {}", edit.names());
        }
        let rule = &mut edit.limits.rules[selected.start];
        let new = build(amend(Settings::of(rule)), rule, &changes)?;
        old = Some(std::mem::replace(rule, new));
    }
    let done = edit.commit(args.trial.time)?;

    let out = &mut io::stdout().lock();
    for rule in &done.limits.rules[selected] {
        done.describe(out, rule)?;
    }
    if let Some(old) = old {
        writeln!(out, "it was: {}", rules::describe(&old))?;
    }
    if keys.contains(&Key::MaxFlows) {
        writeln!(out, "the flow table of {interface} holds {} keys", done.limits.max_flows)?;
    }
    done.conclude(out)
}

/// Builds the changed rule. A fault in a key that was not given says how to be rid of that key.
fn build(mut settings: Settings, old: &Rule, changes: &Settings) -> Result<Rule, Invalid> {
    // A bare 0 would make a limit on connections one on all packets, and cut those that run.
    let connections = old.limit.as_ref().is_some_and(|limit| limit.kind() == Kind::Connections);
    if connections && changes.text(Key::Rate).is_some_and(|rate| rate.parse() == Ok(Rate::ZERO)) {
        settings.insert(Key::Rate, vec![Rate::zero(Kind::Connections).to_string()]);
    }
    settings.rule(old.origin, Files::here()).map_err(|mut problems| {
        for Problem { key, message, .. } in &mut problems {
            if !changes.has(*key) && *key != Key::Rate {
                *message += &format!("; change it too, or add --unset {key}");
            }
        }
        problems.into()
    })
}
