//! The text of each key that was given, from flags or from a file.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    DEFAULT_COLD_FACTOR, Direction, Key, Limit, Limits, Over, Rule, Source, Table, Time, lists,
    spell, words,
};

/// Keys and their text, not yet parsed.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// A key that takes one value has one item.
    pub(super) values: BTreeMap<Key, Vec<String>>,
    /// The table of the rule that these came from, which holds until `table` is given again.
    pub(super) table: Option<Arc<Table>>,
}

impl Settings {
    pub fn insert(&mut self, key: Key, items: Vec<String>) {
        self.values.insert(key, items);
    }

    pub fn remove(&mut self, key: Key) {
        self.values.remove(&key);
        if key == Key::Table {
            self.table = None;
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.values.keys().copied()
    }

    pub fn has(&self, key: Key) -> bool {
        self.values.contains_key(&key)
    }

    pub fn text(&self, key: Key) -> Option<&str> {
        self.values.get(&key)?.first().map(String::as_str)
    }

    /// The name that the rule has, or would have if it were valid.
    pub fn name(&self) -> String {
        match self.text(Key::Name) {
            Some(name) => name.trim().to_owned(),
            None => self.text(Key::Direction).unwrap_or("ingress").trim().to_ascii_lowercase(),
        }
    }

    /// Lays `changes` over these settings, and forgets the keys that they leave with no use, as
    /// `over = "drop"` does `queue`.
    pub fn overlay(&mut self, changes: &Self) {
        self.values.extend(changes.values.clone());
        for &key in Key::ALL {
            if !changes.has(key) && self.lacks(key).is_some() {
                self.remove(key);
            }
        }
    }

    pub(super) fn allows(&self) -> bool {
        self.text(Key::Allow).is_some_and(|text| words::switch(text) == Ok(true))
    }

    /// Why `key` would have no use beside the other keys.
    pub(super) fn lacks(&self, key: Key) -> Option<&'static str> {
        let delays =
            || self.text(Key::Over).is_some_and(|t| t.trim().eq_ignore_ascii_case("delay"));
        Some(match key {
            _ if key.is_of_limit() && self.allows() => "with `allow`, which sets no limit",
            Key::RateColumn | Key::RateUnit if !self.has(Key::Table) => "without `table`",
            Key::ColdFactor if !self.has(Key::WarmUp) => "without `warm-up`",
            Key::GaugeLow | Key::GaugeHigh if !self.has(Key::Gauge) => "without `gauge`",
            Key::YieldAbove if !self.has(Key::YieldTo) => "without `yield-to`",
            Key::MinRate if !self.has(Key::Gauge) && !self.has(Key::YieldTo) => {
                "without `gauge` or `yield-to`"
            }
            Key::Queue | Key::InitialQueue if !delays() => "unless `over` is `delay`",
            _ => return None,
        })
    }

    /// The keys of an interface that are not at their defaults.
    pub fn of_interface(limits: &Limits) -> Self {
        let (mut settings, default) = (Self::default(), Limits::default());
        settings.put_unless(Key::MaxFlows, limits.max_flows, default.max_flows);
        settings.put_unless(Key::Hook, limits.hook, default.hook);
        settings
    }

    /// The name of a rule, and its keys that are not at their defaults. They build it again.
    pub fn of(rule: &Rule) -> Self {
        let mut settings = Self::default();
        settings.put(Key::Name, Some(&rule.name));
        settings.put_unless(Key::Enabled, rule.enabled, true);
        settings.put_unless(Key::Direction, rule.direction, Direction::Ingress);
        let matches = &rule.matches;
        let lists = [
            (Key::Src, lists::spell(&matches.src)),
            (Key::Dst, lists::spell(&matches.dst)),
            (Key::Proto, lists::spell(&matches.proto)),
            (Key::Sport, lists::spell(&matches.sport)),
            (Key::Dport, lists::spell(&matches.dport)),
            (Key::Vlan, lists::spell(&matches.vlan)),
        ];
        settings.values.extend(lists.into_iter().filter(|(_, items)| !items.is_empty()));
        match &rule.limit {
            Some(limit) => settings.put_limit(limit),
            None => settings.put(Key::Allow, Some(true)),
        }
        settings
    }

    fn put_limit(&mut self, limit: &Limit) {
        let default = Limit::new(limit.rate);
        self.put_unless(Key::Per, limit.per, default.per);
        self.put_unless(Key::Prefix4, limit.prefix4, default.prefix4);
        self.put_unless(Key::Prefix6, limit.prefix6, default.prefix6);
        self.table.clone_from(&limit.table);
        self.put(Key::Fair, limit.fair);
        self.put(Key::Rate, Some(limit.rate));
        self.put(Key::Burst, limit.burst);
        self.put(Key::Initial, limit.initial);
        self.put(Key::Peak, limit.peak);
        self.put_unless(Key::Window, limit.window, false);
        if let Some(warm_up) = limit.warm_up {
            self.put(Key::WarmUp, Some(Time(warm_up.period)));
            self.put_unless(Key::ColdFactor, warm_up.cold_factor, DEFAULT_COLD_FACTOR);
        }
        if let Some(follow) = &limit.follow {
            match follow.min_rate {
                rate if rate.is_zero() => self.put(Key::MinRate, Some(0)),
                rate => self.put(Key::MinRate, Some(rate)),
            }
            match &follow.source {
                Source::Gauge { gauge, low, high } => {
                    self.put(Key::Gauge, Some(gauge));
                    self.put(Key::GaugeLow, Some(spell::mark(gauge, *low)));
                    self.put(Key::GaugeHigh, Some(spell::mark(gauge, *high)));
                }
                Source::Yield { to, above } => {
                    self.put(Key::YieldTo, Some(to));
                    self.put(Key::YieldAbove, Some(above));
                }
            }
        }
        self.put_unless(Key::Over, limit.over, default.over);
        if let Over::Delay { queue, initial_queue } = limit.over {
            self.put(Key::Queue, queue);
            self.put(Key::InitialQueue, initial_queue);
        }
        self.put_unless(Key::Overhead, limit.overhead, 0);
        self.put_unless(Key::Observe, limit.observe, false);
    }

    fn put(&mut self, key: Key, value: Option<impl std::fmt::Display>) {
        if let Some(value) = value {
            self.insert(key, vec![format!("{value:#}")]);
        }
    }

    fn put_unless<T: std::fmt::Display + PartialEq>(&mut self, key: Key, value: T, default: T) {
        self.put(key, (value != default).then_some(value));
    }
}
