//! What the screen knows, and what the user has chosen to see.

use std::{collections::HashMap, time::Instant};

use anyhow::Result;
use ratatui::crossterm::event::KeyCode;

use super::{
    history::{History, Pace, Reading},
    scout::{Report, Scan, Target},
};
use crate::snapshot::{Flow, InterfaceStats, RuleStats, Snapshot, Traffic, Unit};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Order {
    #[default]
    Offered,
    Passed,
    Dropped,
}

/// An interface, and one of its rules or its totals.
type Subject = (String, Option<String>);

#[derive(Default)]
pub(super) struct Model {
    pub colour: bool,
    pub snapshot: Snapshot,
    /// Why the last snapshot could not be taken, or which interface went from under the user.
    pub notice: Option<String>,
    pub order: Order,
    pub scan: Option<Result<Scan, String>>,
    /// Held by name, so that it stays put when rules come and go.
    chosen: Option<Subject>,
    histories: HashMap<Subject, History>,
    reasons: HashMap<Subject, &'static str>,
}

impl Model {
    pub fn new(colour: bool) -> Self {
        Self { colour, ..Self::default() }
    }

    pub fn update(&mut self, snapshot: Result<Snapshot>, at: Instant) {
        let failure = snapshot.as_ref().err().map(|error| format!("{error:#}"));
        let was_empty = self.snapshot.interfaces.is_empty();
        self.snapshot = snapshot.unwrap_or_default();
        self.record(at);
        if was_empty && !self.snapshot.interfaces.is_empty() {
            self.notice = None;
        }
        match &self.chosen {
            Some(subject) if self.histories.contains_key(subject) => {}
            Some((name, _)) if self.interface().is_none() => {
                self.notice = Some(format!("{name} is gone, or has no limits any more"));
                self.choose_interface(0);
            }
            _ => self.choose_interface(self.position().unwrap_or(0)),
        }
        if failure.is_some() {
            self.notice = failure;
        }
    }

    fn record(&mut self, at: Instant) {
        let mut earlier = std::mem::take(&mut self.histories);
        for stats in &self.snapshot.interfaces {
            for rule in rows(stats) {
                let reading = Reading {
                    at,
                    traffic: rule.map_or(stats.total, judged),
                    unit: unit(rule),
                    limit: rule.filter(|r| r.enabled).and_then(|r| Some(r.rate?.per_second)),
                };
                let subject = subject(stats, rule);
                let mut history = earlier.remove(&subject);
                history.iter_mut().for_each(|history| history.add(reading));
                self.histories.insert(subject, history.unwrap_or_else(|| History::new(reading)));
            }
        }
        self.reasons.retain(|subject, _| self.histories.contains_key(subject));
    }

    pub fn learn(&mut self, report: Report) {
        match report {
            Report::Flows(target, scan) if Some(&target) == self.target().as_ref() => {
                self.scan = Some(scan);
            }
            Report::Flows(..) => {}
            Report::Reasons(interface, reasons) => self.reasons.extend(
                reasons.into_iter().map(|(rule, reason)| ((interface.clone(), Some(rule)), reason)),
            ),
        }
    }

    pub fn press(&mut self, key: KeyCode) {
        let (Some(stats), Some(position)) = (self.interface(), self.position()) else { return };
        let (row, rows) = (self.row(), stats.rules.len() + 1);
        let interfaces = self.snapshot.interfaces.len();
        match key {
            KeyCode::Down | KeyCode::Char('j') => self.choose(position, (row + 1) % rows),
            KeyCode::Up | KeyCode::Char('k') => self.choose(position, (row + rows - 1) % rows),
            KeyCode::Right | KeyCode::Tab => self.choose_interface((position + 1) % interfaces),
            KeyCode::Left | KeyCode::BackTab => {
                self.choose_interface((position + interfaces - 1) % interfaces);
            }
            KeyCode::Char('s') => {
                self.order = match self.order {
                    Order::Offered => Order::Dropped,
                    Order::Dropped => Order::Passed,
                    Order::Passed => Order::Offered,
                }
            }
            _ => {}
        }
        self.notice = None;
    }

    /// Opens on the limit that has refused the most.
    fn choose_interface(&mut self, position: usize) {
        let rules = self.snapshot.interfaces.get(position).map_or(&[][..], |stats| &stats.rules);
        let limits = rules.iter().enumerate().rev().filter(|(_, rule)| rule.rate.is_some());
        let worst = limits.max_by_key(|(_, rule)| judged(rule).dropped.packets);
        self.choose(position, worst.map_or(rules.len(), |(row, _)| row));
    }

    fn choose(&mut self, position: usize, row: usize) {
        let stats = self.snapshot.interfaces.get(position);
        let chosen = stats.map(|stats| subject(stats, stats.rules.get(row)));
        if chosen != self.chosen {
            (self.chosen, self.scan) = (chosen, None);
        }
    }

    pub fn position(&self) -> Option<usize> {
        let (name, _) = self.chosen.as_ref()?;
        self.snapshot.interfaces.iter().position(|stats| stats.name == *name)
    }

    pub fn interface(&self) -> Option<&InterfaceStats> {
        Some(&self.snapshot.interfaces[self.position()?])
    }

    /// The chosen one of the interface's [`rows`].
    pub fn row(&self) -> usize {
        let chosen = self.chosen.as_ref().and_then(|(_, rule)| rule.as_ref());
        let mut rows = self.interface().into_iter().flat_map(rows);
        rows.position(|rule| rule.map(|rule| &rule.name) == chosen).unwrap_or(0)
    }

    pub fn rule(&self) -> Option<&RuleStats> {
        self.interface()?.rules.get(self.row())
    }

    /// The keys to list: the chosen rule's, or every rule's if it has none.
    pub fn target(&self) -> Option<Target> {
        let stats = self.interface().filter(|stats| stats.flow_table.is_some())?;
        let keyed = self.rule().filter(|rule| rule.per.as_ref().is_some_and(|per| per != "total"));
        Some(Target { interface: stats.name.clone(), rule: keyed.map(|rule| rule.name.clone()) })
    }

    pub fn history(&self, stats: &InterfaceStats, rule: Option<&RuleStats>) -> &History {
        &self.histories[&subject(stats, rule)]
    }

    pub fn reason(&self, stats: &InterfaceStats, rule: &RuleStats) -> Option<&'static str> {
        self.reasons.get(&subject(stats, Some(rule))).copied()
    }

    /// The scanned keys in the chosen order: by rate, and among equals by their totals.
    pub fn ranked<'a>(&self, scan: &'a Scan) -> Vec<(&'a Flow, Unit, Option<Pace>)> {
        let rules = self.interface().map_or(&[][..], |stats| &stats.rules);
        let measure = |pace: Option<Pace>| match (self.order, pace.unwrap_or_default()) {
            (Order::Offered, pace) => pace.offered(),
            (Order::Passed, pace) => pace.passed,
            (Order::Dropped, pace) => pace.dropped,
        };
        // Rates in different units cannot be compared, so a mixed list is all in bytes.
        let own = |flow: &Flow| unit(rules.iter().find(|rule| rule.name == flow.rule));
        let first = scan.flows.first().map(|(flow, _)| own(flow));
        let shared = first.filter(|&first| scan.flows.iter().all(|(flow, _)| own(flow) == first));
        let unit = shared.unwrap_or(Unit::Bytes);
        let since = |before, flow: &Flow, time| Pace::between(before, flow.traffic, time, unit);
        let mut ranked: Vec<_> = (scan.flows.iter())
            .map(|(flow, before)| (flow, unit, before.and_then(|b| since(b, flow, scan.seconds))))
            .collect();
        let total = |flow| measure(since(Traffic::default(), flow, 1.0));
        ranked.sort_by(|&(a, _, a_pace), &(b, _, b_pace)| {
            measure(b_pace).total_cmp(&measure(a_pace)).then_with(|| total(b).total_cmp(&total(a)))
        });
        ranked
    }
}

/// The rows of the table of rules: each rule, and then `None` for the interface's totals.
pub(super) fn rows(stats: &InterfaceStats) -> impl Iterator<Item = Option<&RuleStats>> {
    stats.rules.iter().map(Some).chain([None])
}

fn subject(stats: &InterfaceStats, rule: Option<&RuleStats>) -> Subject {
    (stats.name.clone(), rule.map(|rule| rule.name.clone()))
}

fn unit(rule: Option<&RuleStats>) -> Unit {
    rule.and_then(|rule| rule.rate).map_or(Unit::Bytes, |rate| rate.unit)
}

/// The rule's verdicts, as they would be if it did not only observe.
fn judged(rule: &RuleStats) -> Traffic {
    let Traffic { mut passed, mut dropped } = rule.traffic;
    passed.packets = passed.packets.saturating_sub(rule.would_drop.packets);
    passed.bytes = passed.bytes.saturating_sub(rule.would_drop.bytes);
    dropped.packets += rule.would_drop.packets;
    dropped.bytes += rule.would_drop.bytes;
    Traffic { passed, dropped }
}
