//! The flags that several commands share.

use std::time::Duration;

use clap::{Arg, ArgAction, ArgMatches, Command, ValueHint};

use crate::rules::{Key, Settings, Shape, units};

/// A flag for each key of a rule and of its interface.
pub struct RuleFlags(pub Settings);

impl RuleFlags {
    /// `enabled` has commands of its own.
    pub fn keys() -> impl Iterator<Item = Key> {
        Key::ALL.iter().copied().filter(|key| *key != Key::Enabled)
    }
}

fn flag(key: Key) -> Arg {
    let arg = Arg::new(key.name())
        .long(key.name())
        .help(key.help())
        .help_heading((key != Key::Name).then_some(key.group()));
    let hint = if key == Key::Table { ValueHint::FilePath } else { ValueHint::Other };
    match key.shape() {
        Shape::Switch => arg
            .value_name("BOOL")
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true"),
        Shape::One(value) => arg.value_name(value).value_hint(hint).allow_negative_numbers(true),
        Shape::List(value) => arg.value_name(value).value_hint(hint).action(ArgAction::Append),
    }
}

impl clap::Args for RuleFlags {
    fn augment_args(command: Command) -> Command {
        command.args(Self::keys().map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for RuleFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self(Settings::default());
        flags.update_from_arg_matches(matches)?;
        Ok(flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for key in Self::keys() {
            if let Some(items) = matches.get_many::<String>(key.name()) {
                self.0.insert(key, items.cloned().collect());
            }
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Trial {
    /// Make it a trial: the earlier rules come back after this long, unless you run `confirm`
    #[arg(long = "for", value_name = "TIME", value_parser = units::positive_time)]
    pub time: Option<Duration>,
}
