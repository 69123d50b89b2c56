//! The one parser of each key: from [`Settings`] to a valid [`Rule`].

use std::{ops::RangeInclusive, str::FromStr, sync::Arc};

use super::{
    Columns, DEFAULT_COLD_FACTOR, Direction, Files, Follow, GaugeSpec, HookChoice, Invalid, Key,
    Kind, Limit, Limits, Matches, Origin, Over, Per, Problem, Rate, Rule, Set, Settings, Size,
    Source, Table, WarmUp, Word, lists, quoted, text, units, validate, words,
};
use crate::refuse;

const MAX_FLOWS: u32 = 1 << 24;
const MAX_NAME_BYTES: usize = 64;

impl Settings {
    /// Builds the rule, or finds all that is wrong with it.
    pub fn rule(&self, origin: Origin, files: Files<'_>) -> Result<Rule, Vec<Problem>> {
        let mut parser = Parser { settings: self, files, problems: Vec::new() };
        let rule = parser.rule(origin);
        if parser.problems.is_empty() {
            parser.problems = validate::rule(&rule);
        }
        parser.finish(rule)
    }

    /// Changes the keys of the interface that are given.
    pub fn tune(&self, limits: &mut Limits) -> Result<(), Vec<Problem>> {
        let mut parser = Parser { settings: self, files: Files::Forbidden, problems: Vec::new() };
        let max_flows = parser.get(Key::MaxFlows, |text| number(text, 1..=MAX_FLOWS));
        limits.max_flows = max_flows.unwrap_or(limits.max_flows);
        limits.hook = parser.get(Key::Hook, HookChoice::from_word).unwrap_or(limits.hook);
        parser.finish(())
    }
}

/// Goes on past a bad value with the key's default, so that every fault is found in one run.
struct Parser<'a> {
    settings: &'a Settings,
    files: Files<'a>,
    problems: Vec<Problem>,
}

impl Parser<'_> {
    fn finish<T>(self, value: T) -> Result<T, Vec<Problem>> {
        if self.problems.is_empty() { Ok(value) } else { Err(self.problems) }
    }

    fn get<T>(&mut self, key: Key, parse: impl FnOnce(&str) -> Result<T, Invalid>) -> Option<T> {
        let parsed = parse(self.settings.text(key)?);
        parsed
            .map_err(|fault| self.problems.push(Problem::new(key, format!("{key}: {fault}"))))
            .ok()
    }

    /// Gets a key that `master` cannot do without.
    fn need<T>(
        &mut self,
        master: Key,
        key: Key,
        parse: impl FnOnce(&str) -> Result<T, Invalid>,
    ) -> Option<T> {
        if !self.settings.has(key) {
            self.problems.push(Problem::new(master, format!("`{master}` needs `{key}`")));
        }
        self.get(key, parse)
    }

    fn list<T: lists::Element>(
        &mut self,
        key: Key,
        element: impl Fn(&str, &mut Vec<T>) -> Result<(), Invalid>,
    ) -> Set<T> {
        let Some(items) = self.settings.values.get(&key) else { return Set::default() };
        lists::parse(items, element).unwrap_or_else(|faults| {
            let problem = |(item, fault)| Problem { key, item, message: format!("{key}: {fault}") };
            self.problems.extend(faults.into_iter().map(problem));
            Set::default()
        })
    }

    fn rule(&mut self, origin: Origin) -> Rule {
        for key in self.settings.keys() {
            if let Some(why) = self.settings.lacks(key) {
                self.problems.push(Problem::new(key, format!("`{key}` has no meaning {why}")));
            }
        }
        self.get(Key::Name, name);
        let files = self.files;
        let addresses = |text: &str, list: &mut _| lists::addresses_or_file(text, files, list);
        let ports = |text: &str, list: &mut _| lists::range(text, u16::MAX, list);
        Rule {
            name: self.settings.name(),
            origin,
            enabled: self.get(Key::Enabled, words::switch).unwrap_or(true),
            direction: self.get(Key::Direction, Direction::from_word).unwrap_or_default(),
            matches: Matches {
                src: self.list(Key::Src, addresses),
                dst: self.list(Key::Dst, addresses),
                proto: self.list(Key::Proto, lists::protocol),
                sport: self.list(Key::Sport, ports),
                dport: self.list(Key::Dport, ports),
                vlan: self.list(Key::Vlan, |text, list| lists::range(text, 4095, list)),
            },
            limit: (self.get(Key::Allow, words::switch) != Some(true)).then(|| self.limit()),
        }
    }

    fn limit(&mut self) -> Limit {
        if !self.settings.has(Key::Rate) {
            let message = "the rule needs a `rate`, such as 3mbit, or else `allow`";
            self.problems.push(Problem::new(Key::Rate, message));
        }
        let default = Limit::new(self.get(Key::Rate, str::parse).unwrap_or(Rate::ZERO));
        let sizes = [Key::Burst, Key::Initial].map(|key| self.settings.text(key)?.parse().ok());
        let in_connections = sizes
            .iter()
            .any(|size| matches!(size, Some(Size::Amount(size)) if size.kind == Kind::Connections));
        let length = |most| move |text: &str| number(text.trim().trim_start_matches('/'), 0..=most);
        Limit {
            per: self.get(Key::Per, Per::from_word).unwrap_or(default.per),
            prefix4: self.get(Key::Prefix4, length(32)).unwrap_or(default.prefix4),
            prefix6: self.get(Key::Prefix6, length(128)).unwrap_or(default.prefix6),
            table: self.table(),
            fair: self.get(Key::Fair, fair).flatten(),
            // A bare 0 beside a size in connections refuses new ones, and cuts none that run.
            rate: if default.rate == Rate::ZERO && in_connections {
                Rate::zero(Kind::Connections)
            } else {
                default.rate
            },
            burst: self.get(Key::Burst, str::parse),
            initial: self.get(Key::Initial, str::parse),
            peak: self.get(Key::Peak, str::parse),
            window: self.get(Key::Window, words::switch).unwrap_or(false),
            warm_up: self.warm_up(),
            follow: self.follow(default.rate),
            over: match self.get(Key::Over, Over::from_word).unwrap_or(default.over) {
                Over::Delay { .. } => Over::Delay {
                    queue: self.get(Key::Queue, str::parse),
                    initial_queue: self.get(Key::InitialQueue, str::parse),
                },
                over => over,
            },
            overhead: self.get(Key::Overhead, overhead).unwrap_or(0),
            observe: self.get(Key::Observe, words::switch).unwrap_or(false),
        }
    }

    fn table(&mut self) -> Option<Arc<Table>> {
        let (settings, files) = (self.settings, self.files);
        if !settings.has(Key::Table) {
            return settings.table.clone();
        }
        let columns =
            Columns { rate: settings.text(Key::RateColumn), unit: settings.text(Key::RateUnit) };
        if columns.unit.is_some() {
            self.get(Key::RateUnit, |unit| {
                if !unit.trim().starts_with(char::is_alphabetic) {
                    refuse!("{} is not a unit such as mbit, kB/s or pps", quoted(unit));
                }
                format!("0{unit}").parse::<Rate>()
            })?;
        }
        // No path holds a line break, so such a value is the table itself.
        let table = self.get(Key::Table, |value| match value.contains('\n') {
            true => Table::from_csv(value, "the inline table", columns),
            false => Table::from_csv(&files.read(value)?, &quoted(value), columns),
        });
        table.map(Arc::new)
    }

    fn warm_up(&mut self) -> Option<WarmUp> {
        let period = self.get(Key::WarmUp, |text| match units::positive_time(text)? {
            time if time > units::DAY => refuse!("{} is longer than a day", quoted(text)),
            time => Ok(time),
        });
        let cold_factor = self.get(Key::ColdFactor, |text| match text.trim().parse() {
            Ok(factor) if factor > 1.0 && factor <= 1000.0 => Ok(factor),
            _ => refuse!("{} is not a number above 1 and up to 1000", quoted(text)),
        });
        Some(WarmUp { period: period?, cold_factor: cold_factor.unwrap_or(DEFAULT_COLD_FACTOR) })
    }

    fn follow(&mut self, rate: Rate) -> Option<Follow> {
        let (master, source) = match [Key::Gauge, Key::YieldTo].map(|key| self.settings.has(key)) {
            [false, false] => return None,
            [true, false] => (Key::Gauge, self.gauge()),
            [false, true] => {
                let to = self.get(Key::YieldTo, name);
                let above = self.need(Key::YieldTo, Key::YieldAbove, str::parse);
                (Key::YieldTo, to.zip(above).map(|(to, above)| Source::Yield { to, above }))
            }
            [true, true] => {
                self.problems.push(validate::clash(Key::YieldTo, "`gauge`"));
                return None;
            }
        };
        let min_rate = self.need(master, Key::MinRate, Rate::from_str)?;
        let min_rate = if min_rate.is_zero() { Rate::zero(rate.kind()) } else { min_rate };
        Some(Follow { min_rate, source: source? })
    }

    fn gauge(&mut self) -> Option<Source> {
        let files = self.files;
        let gauge = self.get(Key::Gauge, |text| gauge(text, files))?;
        let low = self.need(Key::Gauge, Key::GaugeLow, |text| mark(text, &gauge));
        let high = self.need(Key::Gauge, Key::GaugeHigh, |text| mark(text, &gauge));
        Some(Source::Gauge { gauge, low: low?, high: high? })
    }
}

fn name(text: &str) -> Result<String, Invalid> {
    text::check_name(text, MAX_NAME_BYTES)?;
    text::check_name(text.trim(), MAX_NAME_BYTES)?;
    Ok(text.trim().to_owned())
}

fn number<T>(text: &str, range: RangeInclusive<T>) -> Result<T, Invalid>
where
    T: FromStr + PartialOrd + std::fmt::Display,
{
    match text.trim().replace('_', "").parse() {
        Ok(number) if range.contains(&number) => Ok(number),
        _ => refuse!("{} is not a number from {} to {}", quoted(text), range.start(), range.end()),
    }
}

fn fair(text: &str) -> Result<Option<Per>, Invalid> {
    match Per::from_word(text) {
        Ok(per) if per != Per::Total => Ok(Some(per)),
        _ if words::switch(text) == Ok(false) => Ok(None),
        _ => refuse!("{} is not one of flow, src, dst", quoted(text)),
    }
}

fn overhead(text: &str) -> Result<u16, Invalid> {
    let bytes = units::bytes(text).ok().and_then(|bytes| bytes.try_into().ok());
    bytes.map_or_else(|| number(text, 0..=u16::MAX), Ok)
}

fn gauge(text: &str, files: Files<'_>) -> Result<GaugeSpec, Invalid> {
    let after = |prefix: &str| {
        let (head, rest) = text.trim().split_at_checked(prefix.len())?;
        head.eq_ignore_ascii_case(prefix).then_some(rest)
    };
    if after("memory:host") == Some("") {
        Ok(GaugeSpec::HostMemory)
    } else if let Some(path) = after("memory:cgroup:") {
        // A cgroup's path is within its hierarchy, wherever the rule is written.
        text::check_name(path, 4096)?;
        Ok(GaugeSpec::CgroupMemory(path.into()))
    } else if let Some(pid) = after("memory:pid:") {
        number(pid, 1..=i32::MAX as u32).map(GaugeSpec::ProcessMemory)
    } else if let Some(path) = after("file:") {
        files.absolute(path).map(GaugeSpec::File)
    } else if let Some(custom) = after("custom:") {
        name(custom).map(GaugeSpec::Custom)
    } else {
        refuse!(
            "{} is not memory:host, memory:cgroup:PATH, memory:pid:N or file:PATH",
            quoted(text)
        )
    }
}

/// A mark of memory is an amount of bytes, or a share of the host's. Any other is a number.
fn mark(text: &str, gauge: &GaugeSpec) -> Result<f64, Invalid> {
    let plain = |text: &str| text.trim().parse().ok().filter(|mark: &f64| mark.is_finite());
    if let (GaugeSpec::HostMemory, Some(percent)) = (gauge, text.trim().strip_suffix('%')) {
        match plain(percent) {
            Some(percent @ 0.0..=100.0) => Ok((validate::host_memory() * percent / 100.0).floor()),
            _ => refuse!("{} is not from 0% to 100%", quoted(text)),
        }
    } else if !gauge.is_memory() {
        units::number_or_bytes(text)
    } else if plain(text).is_some_and(|mark| mark != 0.0) {
        refuse!("{} has no unit; write memory as in 512MiB or 2GB", quoted(text))
    } else {
        units::bytes(text).map(|bytes| bytes as f64)
    }
}
