use std::{
    fmt,
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, bail};

use super::{change, flags::Trial};
use crate::{
    kernel::{InForce, Session, TrialEnd},
    net::Link,
    refuse,
    rules::{self, Config, Invalid, Key, Limits, Origin, Rule, Settings, quoted},
    views::text::escaped,
};

/// Put a file's rules in force, and remove those that a file made earlier
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo shaper apply /etc/shaper/shaper.toml --dry-run
  sudo shaper apply /etc/shaper/shaper.toml --for 1min")]
pub struct Args {
    /// The rule file
    file: PathBuf,
    /// Change only this interface
    #[arg(short, long, value_name = "IF")]
    iface: Option<String>,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also remove the rules that `attach` made
    #[arg(long)]
    prune: bool,
    #[command(flatten)]
    trial: Trial,
}

pub fn run(args: Args) -> Result<()> {
    let config = Config::load(&args.file)?;
    let Args { iface, dry_run, prune, trial, .. } = args;
    if iface.is_none() && config.is_nameless() {
        refuse!("the file has no [[interface]]; add one, or name it with --iface");
    }
    let options = Options {
        interface: iface.as_deref(),
        dry_run,
        prune,
        trial: trial.time,
        uncovered: false,
    };
    let report = apply(&mut Session::open()?, &config, options)?;
    Ok(write!(io::stdout(), "{report}")?)
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options<'a> {
    /// Change only this interface.
    pub interface: Option<&'a str>,
    /// The file need not cover that interface, which then loses the rules of earlier files.
    pub uncovered: bool,
    pub dry_run: bool,
    pub prune: bool,
    pub trial: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Added,
    Changed,
    Removed,
    Unchanged,
    /// There is no such interface yet.
    Pending,
}

impl Fate {
    const ALL: [Self; 5] =
        [Self::Added, Self::Changed, Self::Removed, Self::Unchanged, Self::Pending];

    pub fn word(self) -> &'static str {
        ["added", "changed", "removed", "unchanged", "pending"][self as usize]
    }
}

/// What became of each rule. It prints as `apply` does.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// A rule's fate, and its interface, name and description.
    pub lines: Vec<(Fate, String)>,
    pub notes: Vec<String>,
}

impl Report {
    /// `1 added, 2 unchanged`.
    pub fn summary(&self) -> String {
        let count = |fate: &Fate| match self.lines.iter().filter(|line| line.0 == *fate).count() {
            0 => None,
            count => Some(format!("{count} {}", fate.word())),
        };
        Fate::ALL.iter().filter_map(count).collect::<Vec<_>>().join(", ")
    }

    fn add(&mut self, fate: Fate, interface: &str, rule: &Rule) {
        let mut line = format!("{} {}", escaped(interface), quoted(&rule.name));
        match fate {
            Fate::Added | Fate::Changed => line += &format!(": {}", rules::describe(rule)),
            Fate::Pending => line += ": no such interface yet",
            Fate::Removed | Fate::Unchanged => {}
        }
        self.lines.push((fate, line));
    }

    fn compare(&mut self, interface: &str, old: &Limits, new: &Limits) {
        let named =
            |limits: &'_ Limits, name: &str| limits.rules.iter().position(|r| r.name == name);
        for rule in new.rules.iter().filter(|rule| rule.origin == Origin::File) {
            let fate = match named(old, &rule.name).map(|index| &old.rules[index]) {
                None => Fate::Added,
                // A file takes over a rule of `attach` by naming it.
                Some(old) if Rule { origin: Origin::File, ..old.clone() } == *rule => {
                    Fate::Unchanged
                }
                Some(_) => Fate::Changed,
            };
            self.add(fate, interface, rule);
        }
        for rule in old.rules.iter().filter(|rule| named(new, &rule.name).is_none()) {
            self.add(Fate::Removed, interface, rule);
        }
        let retuned = (old.max_flows, old.hook) != (new.max_flows, new.hook);
        if retuned && !old.rules.is_empty() && !new.rules.is_empty() {
            let keys = format!("{} {}, {} {}", Key::MaxFlows, new.max_flows, Key::Hook, new.hook);
            self.lines.push((Fate::Changed, format!("{}: {keys}", escaped(interface))));
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (fate, line) in &self.lines {
            writeln!(f, "{:9} {line}", fate.word())?;
        }
        writeln!(f, "{}", self.summary())?;
        self.notes.iter().try_for_each(|note| writeln!(f, "{note}"))
    }
}

/// Puts a file's rules in force on every interface or on none. An interface that has them already
/// is not touched.
pub fn apply(session: &mut Session, config: &Config, options: Options<'_>) -> Result<Report> {
    // The kernel knows an interface by its alternative names too, as `attach` does.
    let mut real_name = |name: &str| session.link(name).ok().map(|link| link.name);
    let config = &config.with_names(&mut real_name);
    if let Some(name) = options.interface.filter(|_| !options.uncovered)
        && !config.covers(real_name(name).as_deref().unwrap_or(name))
    {
        refuse!("the file has no rules for {}", quoted(name));
    }
    let links = change::links(session, options.interface)?;
    let mut report = Report::default();
    let mut changes: Vec<(Link, Limits)> = Vec::new();
    for link in &links {
        let in_force = session.in_force(link)?;
        let limits = plan(&link.name, in_force, config, options, &mut report)
            .with_context(|| escaped(&link.name).into_owned())?;
        changes.extend(limits.map(|limits| (link.clone(), limits)));
    }
    let absent = |section: &&rules::Section| !links.iter().any(|link| section.covers(&link.name));
    for section in config.sections.iter().filter(absent).filter(|_| options.interface.is_none()) {
        section.rules.iter().for_each(|rule| report.add(Fate::Pending, section.label(), rule));
    }

    if options.dry_run {
        report.notes.push("this was a dry run: nothing has changed".into());
    } else if !changes.is_empty() {
        let installed = change::install(session, &changes, options.trial.map(TrialEnd::After))?;
        for ((link, _), installed) in changes.iter().zip(installed) {
            let note = |why| format!("{} ingress uses tc, not XDP: {why}", escaped(&link.name));
            report.notes.extend(installed.why.map(note));
        }
        report.notes.extend(options.trial.map(change::trial_notice));
    }
    Ok(report)
}

/// The limits to install on one interface, unless it is to be left as it is.
fn plan(
    interface: &str,
    in_force: Option<InForce>,
    config: &Config,
    options: Options<'_>,
    report: &mut Report,
) -> Result<Option<Limits>> {
    let InForce { limits: old, trial_left, whole } =
        in_force.unwrap_or(InForce { limits: Limits::default(), trial_left: None, whole: true });
    let (settings, rules) = config.for_interface(interface)?;
    let covered = !rules.is_empty();
    let new = merge(&old, &settings, rules, options.prune)?;
    report.compare(interface, &old, &new);
    let same = new == old || new.rules.is_empty() && old.rules.is_empty();
    if same && (!covered || whole && trial_left.is_none()) {
        return Ok(None);
    } else if trial_left.is_none() || options.trial.is_some() {
        return Ok(Some(new));
    }
    // An unattended reload must not make a lock-out last that somebody is only trying.
    let interface = escaped(interface);
    if new.rules.iter().any(|rule| rule.origin == Origin::Command) {
        if !same {
            bail!(
                "a trial is running, and this would keep it; run `shaper confirm`, or let it end"
            );
        }
        report.notes.push(format!("the trial on {interface} goes on; `shaper confirm` keeps it"));
        return Ok(None);
    } else if !options.dry_run {
        report.notes.push(format!("the trial on {interface} is over, and these rules stay"));
    }
    Ok(Some(new))
}

/// The file's rules, then those of `attach` that it does not name.
fn merge(
    old: &Limits,
    settings: &Settings,
    mut rules: Vec<Rule>,
    prune: bool,
) -> Result<Limits, Invalid> {
    let stays = |old: &&Rule| {
        old.origin == Origin::Command && !prune && rules.iter().all(|rule| rule.name != old.name)
    };
    let kept: Vec<_> = old.rules.iter().filter(stays).cloned().collect();
    // The rules of `attach` may depend on the keys that it gave the interface.
    let base = if kept.is_empty() { &Limits::default() } else { old };
    rules.extend(kept);
    let mut limits = Limits { max_flows: base.max_flows, hook: base.hook, rules };
    settings.tune(&mut limits)?;
    limits.validate()?;
    Ok(limits)
}
