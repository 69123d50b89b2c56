//! Refuses keys that have no meaning together, and rules that cannot share an interface.

use super::{
    Invalid, Key, Kind, Limit, Limits, MAX_RULES, Matches, Over, Per, Problem, Rate, Rule, Size,
    Source, error::closest, overlap::Region, quoted, spell, units,
};

const TCP: u8 = 6;
const UDP: u8 = 17;
/// With DCCP, SCTP and UDP-Lite.
const WITH_PORTS: [u8; 5] = [TCP, UDP, 33, 132, 136];

impl Limits {
    /// Checks that rules, each valid alone, can share an interface.
    pub fn validate(&self) -> Result<(), Invalid> {
        let problems: Vec<_> = together(&self.rules).into_iter().map(|(_, fault)| fault).collect();
        if problems.is_empty() { Ok(()) } else { Err(problems.into()) }
    }
}

pub(super) fn host_memory() -> f64 {
    let info = rustix::system::sysinfo();
    info.totalram as f64 * f64::from(info.mem_unit)
}

pub(super) fn clash(key: Key, other: &str) -> Problem {
    Problem::new(key, format!("`{key}` has no meaning with {other}"))
}

/// The faults of a rule whose keys are each well formed.
pub(super) fn rule(rule: &Rule) -> Vec<Problem> {
    let mut problems = Vec::new();
    matches(&rule.matches, &mut problems);
    if let Some(limit) = &rule.limit {
        if limit.kind() == Kind::Connections && !may_be(&rule.matches, &[TCP, UDP]) {
            let message = "only TCP and UDP have connections, and `proto` matches neither";
            problems.push(Problem::new(Key::Proto, message));
        }
        combinations(limit, &mut problems);
        kinds(limit, &mut problems);
        // Quantities can be compared only once they are known to be of one kind.
        if problems.is_empty() {
            order(limit, &mut problems);
        }
    }
    problems
}

fn may_be(matches: &Matches, protocols: &[u8]) -> bool {
    let proto = &matches.proto;
    protocols.iter().any(|number| {
        (proto.include.is_empty() || proto.include.contains(number))
            && !proto.exclude.contains(number)
    })
}

fn matches(matches: &Matches, problems: &mut Vec<Problem>) {
    let region = Region::of(matches);
    if let Some(key) = region.emptied_by() {
        problems.push(Problem::new(key, format!("`{key}` excludes all that it includes")));
    } else if !region.meets(&region) {
        let message = "no packet matches: one of `src` and `dst` is IPv4 and the other IPv6";
        problems.push(Problem::new(Key::Dst, message));
    }
    for (key, ports) in [(Key::Sport, &matches.sport), (Key::Dport, &matches.dport)] {
        if !ports.include.is_empty() && !may_be(matches, &WITH_PORTS) {
            problems.push(clash(key, "a `proto` that has no ports"));
        }
    }
}

fn combinations(limit: &Limit, problems: &mut Vec<Problem>) {
    use Key::{
        Burst, Fair, Gauge, Initial, Overhead, Peak, Prefix4, Prefix6, Table, WarmUp, Window,
        YieldTo,
    };

    let source = limit.follow.as_ref().map(|follow| &follow.source);
    let given = |key| match key {
        Table => limit.table.is_some(),
        Fair => limit.fair.is_some(),
        Burst => limit.burst.is_some(),
        Initial => limit.initial.is_some(),
        Peak => limit.peak.is_some(),
        Window => limit.window,
        WarmUp => limit.warm_up.is_some(),
        Gauge => matches!(source, Some(Source::Gauge { .. })),
        YieldTo => matches!(source, Some(Source::Yield { .. })),
        Key::Over => limit.over != Over::Drop,
        Overhead => limit.overhead != 0,
        Prefix4 => limit.prefix4 != Limit::new(limit.rate).prefix4,
        Prefix6 => limit.prefix6 != Limit::new(limit.rate).prefix6,
        _ => unreachable!("`{key}` is in no combination"),
    };
    let by_address = |per| matches!(per, Per::Src | Per::Dst);
    let delays = matches!(limit.over, Over::Delay { .. });
    let kind = limit.kind();
    let per = format!("`per` {}", limit.per);

    let clashes: [(bool, &[Key], &str); 11] = [
        (limit.per != Per::Total, &[Fair], &format!("{per}; it shares out a `per` total")),
        (!by_address(limit.per), &[Table], &format!("{per}; it needs `per` src or dst")),
        (
            !by_address(limit.fair.unwrap_or(limit.per)),
            &[Prefix4, Prefix6],
            &format!("{per}; it needs a `per` or `fair` of src or dst"),
        ),
        (given(Fair), &[Window, WarmUp, Peak], "`fair`"),
        (given(Table), &[Window, Gauge, YieldTo], "`table`"),
        (given(Window), &[Burst, Initial, Peak, WarmUp, Gauge, YieldTo], "`window`"),
        (delays, &[Fair, Window], "`over` delay"),
        (kind == Kind::Connections, &[Fair], "a rate of connections"),
        (
            kind == Kind::Connections && delays,
            &[Key::Over],
            "a rate of connections, if it is `delay`",
        ),
        (kind != Kind::Bits, &[Overhead], &format!("a rate of {kind}")),
        (
            limit.rate == Rate::Unlimited && !given(Table),
            &[Fair, Peak, Window, WarmUp, Gauge, YieldTo, Key::Over],
            "an unlimited `rate`, which only counts",
        ),
    ];
    if kind == Kind::Connections && limit.per == Per::Flow && !limit.rate.is_zero() {
        let message = "a rate of connections limits nothing with `per` flow, as each flow starts \
                       once; set `per` to src, dst or total";
        problems.push(Problem::new(Key::Rate, message));
    }
    for (holds, keys, other) in clashes {
        problems.extend(keys.iter().filter(|&&key| holds && given(key)).map(|&k| clash(k, other)));
    }
}

fn sizes(limit: &Limit) -> impl Iterator<Item = (Key, Size)> {
    let (queue, initial_queue) = match limit.over {
        Over::Delay { queue, initial_queue } => (queue, initial_queue),
        Over::Drop | Over::Reject => (None, None),
    };
    [Key::Burst, Key::Initial, Key::Queue, Key::InitialQueue]
        .into_iter()
        .zip([limit.burst, limit.initial, queue, initial_queue])
        .filter_map(|(key, size)| Some((key, size?)))
}

/// The rule's own rate and each subscriber's, with the burst that a subscriber has of its own.
fn buckets(limit: &Limit) -> impl Iterator<Item = (Rate, Option<Size>)> {
    let subscribers = limit.table.iter().flat_map(|table| &table.subscribers);
    std::iter::once((limit.rate, None)).chain(subscribers.map(|row| (row.rate, row.burst)))
}

fn kinds(limit: &Limit, problems: &mut Vec<Problem>) {
    // With a rate of 0 or unlimited the sizes lie unused, so that `set` can go there and back.
    let Some(kind) = buckets(limit).find_map(|(rate, _)| rate.unit()) else { return };
    let of_sizes = sizes(limit).map(|(key, size)| match size {
        Size::Amount(amount) => (key, Some(amount.kind)),
        Size::Time(_) => (key, None),
    });
    let of_rates = [
        (Key::Peak, limit.peak.and_then(Rate::unit)),
        (Key::MinRate, limit.follow.as_ref().and_then(|follow| follow.min_rate.unit())),
        (Key::Table, buckets(limit).skip(1).find_map(|(rate, _)| rate.unit())),
    ];
    for (key, other) in of_sizes.chain(of_rates) {
        if let Some(other) = other.filter(|other| *other != kind) {
            let message = format!("`{key}` is in {other}, but the rate is in {kind}");
            problems.push(Problem::new(key, message));
        }
    }
}

fn order(limit: &Limit, problems: &mut Vec<Problem>) {
    let mut fault = |key, message: String| problems.push(Problem::new(key, message));
    let rate = limit.rate;
    let runs = rate != Rate::Unlimited && !rate.is_zero();
    let fastest = buckets(limit)
        .map(|(rate, _)| rate)
        .filter(|rate| *rate != Rate::Unlimited)
        .fold(Rate::ZERO, |a, b| if b.exceeds(a) { b } else { a });
    let largest = units::largest(limit.kind());
    for (key, size) in sizes(limit) {
        let amount = size.at(rate);
        let room = match key {
            Key::Initial => Some((Key::Burst, limit.burst_at(rate, None))),
            Key::InitialQueue => Some((Key::Queue, limit.queue_at(rate))),
            _ => None,
        };
        if matches!(size, Size::Time(_)) && size.at(fastest).millionths > largest.millionths {
            fault(key, format!("`{key}` of {size} at {fastest} is more than {largest}"));
        } else if let Some((whole, room)) = room
            && runs
            && amount.millionths > room.millionths
        {
            fault(key, format!("`{key}` ({amount}) is more than the `{whole}` ({room})"));
        }
    }
    match limit.peak {
        Some(Rate::Unlimited) => {
            fault(Key::Peak, "`peak` cannot be unlimited; leave it out".into())
        }
        Some(peak) if peak.is_zero() || runs && !peak.exceeds(rate) => {
            fault(Key::Peak, format!("`peak` ({peak}) must be above `rate` ({rate})"));
        }
        _ => {}
    }
    let Some(follow) = &limit.follow else { return };
    if !rate.exceeds(follow.min_rate) {
        let message = format!("`min-rate` ({}) must be below `rate` ({rate})", follow.min_rate);
        fault(Key::MinRate, message);
    }
    match &follow.source {
        Source::Gauge { gauge, low, high } => {
            let [from, to] = [*low, *high].map(|mark| spell::mark(gauge, mark));
            if low >= high {
                fault(
                    Key::GaugeLow,
                    format!("`gauge-low` ({from}) must be below `gauge-high` ({to})"),
                );
            } else if gauge.is_memory() && *high > host_memory() {
                let host = (host_memory() / f64::from(1 << 20)).floor();
                fault(
                    Key::GaugeHigh,
                    format!("`gauge-high` ({to}) is above the host's memory ({host}MiB)"),
                );
            }
        }
        Source::Yield { above: Rate::Unlimited, .. } => {
            fault(Key::YieldAbove, "`yield-above` cannot be unlimited".into());
        }
        Source::Yield { .. } => {}
    }
}

/// The faults among the rules of one interface, each with the index of the rule to blame.
pub(super) fn together(rules: &[Rule]) -> Vec<(usize, Problem)> {
    if rules.len() > MAX_RULES {
        let message = format!("an interface holds at most {MAX_RULES} rules, not {}", rules.len());
        return vec![(MAX_RULES, Problem::new(Key::Name, message))];
    }
    let mut problems = Vec::new();
    let mut queues: Vec<(&Rule, [Option<Region>; 2])> = Vec::new();
    for (index, rule) in rules.iter().enumerate() {
        let mut fault = |key, message| problems.push((index, Problem::new(key, message)));
        let name = quoted(&rule.name);
        if rules[..index].iter().any(|earlier| earlier.name == rule.name) {
            fault(Key::Name, format!("two rules are named {name}; give each its own `name`"));
        }
        if let Some(message) = yielding(rule, rules) {
            fault(Key::YieldTo, message);
        }
        if rule.enabled && rule.limit.as_ref().is_some_and(|l| matches!(l.over, Over::Delay { .. }))
        {
            let ways = Region::each_way(rule);
            let meet = |(a, b): (&Option<Region>, &Option<Region>)| {
                a.as_ref().zip(b.as_ref()).is_some_and(|(a, b)| a.meets(b))
            };
            if let Some((other, _)) = queues.iter().find(|(_, at)| at.iter().zip(&ways).any(meet)) {
                let other = quoted(&other.name);
                fault(
                    Key::Over,
                    format!(
                        "at most one `delay` rule may match a packet, and both {other} and {name} can; \
                     narrow one, or exclude the other's traffic with `!`"
                    ),
                );
            }
            queues.push((rule, ways));
        }
    }
    problems
}

fn yields_to(rule: &Rule) -> Option<&str> {
    match &rule.limit.as_ref()?.follow.as_ref()?.source {
        Source::Yield { to, .. } => Some(to),
        Source::Gauge { .. } => None,
    }
}

/// What is wrong with the rule that `rule` yields to.
fn yielding(rule: &Rule, rules: &[Rule]) -> Option<String> {
    let named = |name: &str| rules.iter().find(|rule| rule.name == name);
    let to = yields_to(rule)?;
    if named(to).is_none() {
        let others = rules.iter().map(|rule| rule.name.as_str()).filter(|name| *name != rule.name);
        let meant = closest(to, others).map(|name| format!("; did you mean {}?", quoted(name)));
        let (name, to, meant) = (quoted(&rule.name), quoted(to), meant.unwrap_or_default());
        return Some(format!("{name} yields to {to}, but the interface has no such rule{meant}"));
    }
    let chain = std::iter::successors(Some(rule), |rule| named(yields_to(rule)?));
    let chain: Vec<_> = chain.take(rules.len() + 1).map(|rule| quoted(&rule.name)).collect();
    let end = chain.iter().skip(1).position(|name| *name == chain[0])?;
    Some(format!("`yield-to` goes round in a cycle: {}", chain[..end + 2].join(" to ")))
}
