//! What the commands that change rules have in common.

use std::{io::Write, time::Duration};

use anyhow::{Result, anyhow, bail};

use crate::{
    kernel::{Installed, Session, TrialEnd},
    net::{Link, NoFq},
    rules::{self, Direction, Limit, Limits, Over, Rule, Time, Word, quoted},
    snapshot::Hook,
    views::text::escaped,
};

/// The rules of one interface, while a command edits them.
pub(super) struct Edit {
    session: Session,
    link: Link,
    pub limits: Limits,
    trial_left: Option<Duration>,
}

impl Edit {
    pub fn open(interface: &str) -> Result<Self> {
        let mut session = Session::open()?;
        let link = session.link(interface)?;
        let in_force = session.in_force(&link)?;
        let trial_left = in_force.as_ref().and_then(|now| now.trial_left);
        let limits = in_force.map(|now| now.limits).unwrap_or_default();
        Ok(Self { session, link, limits, trial_left })
    }

    pub fn interface(&self) -> String {
        escaped(&self.link.name).into_owned()
    }

    pub fn names(&self) -> String {
        let names: Vec<_> = self.limits.rules.iter().map(|rule| quoted(&rule.name)).collect();
        names.join(", ")
    }

    /// The indices of the rule of that name, or with none of every rule. There is at least one.
    pub fn select(&self, name: Option<&str>) -> Result<std::ops::Range<usize>> {
        let (interface, rules) = (self.interface(), &self.limits.rules);
        if rules.is_empty() {
            bail!("{interface} has no rules; `shaper attach` adds one");
        }
        let Some(name) = name else { return Ok(0..rules.len()) };
        match rules.iter().position(|rule| rule.name == name.trim()) {
            Some(index) => Ok(index..index + 1),
            None => bail!("{interface} has no rule {}; it has {}", quoted(name), self.names()),
        }
    }

    /// Puts the edited rules in force, and lets other commands go ahead.
    pub fn commit(self, trial: Option<Duration>) -> Result<Done> {
        let interface = self.interface();
        let Self { mut session, link, limits, trial_left } = self;
        limits.validate()?;
        // Only `confirm` keeps a trial: some other change must not make a lock-out last.
        let running = trial_left.filter(|_| !limits.rules.is_empty());
        let (trial, time) = match (trial, running) {
            (None, Some(left)) => {
                (Some(TrialEnd::Unchanged), Some(Duration::from_secs(left.as_secs().max(1))))
            }
            _ => (trial.map(TrialEnd::After), trial),
        };
        let changes = [(link, limits)];
        let installed = install(&mut session, &changes, trial)?.pop();
        let [(_, limits)] = changes;
        Ok(Done { interface, limits, installed, trial: time })
    }
}

/// A change that is in force.
pub(super) struct Done {
    interface: String,
    pub limits: Limits,
    installed: Option<Installed>,
    trial: Option<Duration>,
}

impl Done {
    /// Says what a rule now does, and where.
    pub fn describe(&self, out: &mut impl Write, rule: &Rule) -> Result<()> {
        let xdp = self.installed.as_ref().is_some_and(|installed| installed.hook == Hook::Xdp);
        let hook = match rule.direction {
            Direction::Ingress if xdp => "XDP, native",
            Direction::Both if xdp => "XDP, native, and tc",
            _ => "tc",
        };
        writeln!(out, "{} {} ({hook}): {}", self.interface, title(rule), rules::describe(rule))?;
        let why = self.installed.as_ref().and_then(|installed| installed.why.as_ref());
        if let Some(why) = why.filter(|_| rule.direction != Direction::Egress) {
            writeln!(out, "ingress uses tc, not XDP: {why}")?;
        }
        Ok(())
    }

    /// Says whether the change will last.
    pub fn conclude(&self, out: &mut impl Write) -> Result<()> {
        if let Some(time) = self.trial {
            writeln!(out, "{}", trial_notice(time))?;
        }
        Ok(())
    }
}

/// A rule's direction, and its name if it has another.
pub(super) fn title(rule: &Rule) -> String {
    match rule.direction.word() {
        direction if direction == rule.name => direction.to_owned(),
        direction => format!("{direction} {}", quoted(&rule.name)),
    }
}

pub(super) fn trial_notice(time: Duration) -> String {
    format!(
        "this is a trial: the earlier rules come back in {} unless you run `shaper confirm`",
        Time(time)
    )
}

/// `1 rule`, `2 rules`.
pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The interface of that name, or with none every interface.
pub(super) fn links(session: &mut Session, interface: Option<&str>) -> Result<Vec<Link>> {
    match interface {
        Some(name) => Ok(vec![session.link(name)?]),
        None => session.links(),
    }
}

/// Installs limits. Where the kernel cannot queue, the error names the closest rule that it can run.
pub(super) fn install(
    session: &mut Session,
    changes: &[(Link, Limits)],
    trial: Option<TrialEnd>,
) -> Result<Vec<Installed>> {
    session.install(changes, trial).map_err(|error| {
        let mut rules = changes.iter().flat_map(|(_, limits)| &limits.rules);
        match rules.find_map(dropping) {
            Some(rule) if error.chain().any(|cause| cause.is::<NoFq>()) => {
                anyhow!("{error:#}; the closest rule that drops is {}", rules::as_flags(&rule))
            }
            _ => error,
        }
    })
}

/// A `delay` rule with its queue turned into burst, which admits the same packets with no wait.
fn dropping(rule: &Rule) -> Option<Rule> {
    let limit = rule.limit.as_ref().filter(|limit| matches!(limit.over, Over::Delay { .. }))?;
    let mut closest = Limit { over: Over::Drop, burst: None, ..limit.clone() };
    let mut room = limit.burst_at(limit.rate, None);
    room.millionths += limit.queue_at(limit.rate).millionths;
    // TCP does badly on a burst below the default.
    if room.millionths > closest.burst_at(limit.rate, None).millionths {
        closest.burst = Some(rules::Size::Amount(room));
    }
    Some(Rule { limit: Some(closest), ..rule.clone() })
}
