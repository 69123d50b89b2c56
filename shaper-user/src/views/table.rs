//! A snapshot as plain text, and the wording that the live screen shares with it.

use super::{
    grid::grid,
    text::{self, escaped},
};
use crate::snapshot::{Count, GaugeStatus, Hook, InterfaceStats, RuleStats, Snapshot, Traffic};

pub(super) const NOTHING_ATTACHED: &str =
    "no limits are in force; add one with `shaper attach --iface IF --rate RATE`";

/// `serve` reads gauges several times a second, so a reading this old is worth a warning.
const STALE_SECONDS: f64 = 2.0;

/// Each interface's totals, its rules, and whatever else there is to say of it.
pub fn table(snapshot: &Snapshot) -> String {
    let readable = snapshot.interfaces.iter().map(interface);
    let others = snapshot.unreadable.iter().map(|name| unreadable(name) + "\n");
    let parts: Vec<_> = readable.chain(others).collect();
    if parts.is_empty() { format!("{NOTHING_ATTACHED}\n") } else { parts.join("\n") }
}

fn interface(stats: &InterfaceStats) -> String {
    let mut out = format!("{} ({}): {}\n", escaped(&stats.name), hook(stats), totals(stats.total));
    if stats.ingress != stats.total && stats.egress != stats.total {
        out += &format!("  ingress: {}\n", totals(stats.ingress));
        out += &format!("  egress: {}\n", totals(stats.egress));
    }
    let titles = [
        "RULE",
        "DIRECTION",
        "PER",
        "RATE",
        "ACTION",
        "PASSED",
        "BYTES",
        "DROPPED",
        "BYTES",
        "LOSS",
    ];
    out += &grid(titles, 5, stats.rules.iter().map(row));
    let details = stats.rules.iter().filter_map(|rule| {
        rule_details(rule).map(|details| format!("{}: {details}", escaped(&rule.name)))
    });
    let warnings = warnings(stats).into_iter().map(|warning| format!("warning: {warning}"));
    out.extend(details.chain(interface_details(stats)).chain(warnings).map(|line| line + "\n"));
    out
}

fn row(rule: &RuleStats) -> [String; 10] {
    let [passed, passed_bytes, dropped, dropped_bytes, loss] = figures(rule.traffic);
    [
        escaped(&rule.name).into(),
        rule.direction.clone(),
        rule.per.as_deref().unwrap_or("-").into(),
        limit(rule),
        action(rule).into(),
        passed,
        passed_bytes,
        dropped,
        dropped_bytes,
        loss,
    ]
}

/// Packets and bytes passed, packets and bytes dropped, and the share of packets dropped.
pub(super) fn figures(Traffic { passed, dropped }: Traffic) -> [String; 5] {
    [
        text::count(passed.packets),
        text::bytes(passed.bytes),
        text::count(dropped.packets),
        text::bytes(dropped.bytes),
        text::share(dropped.packets as f64, passed.packets as f64 + dropped.packets as f64),
    ]
}

fn totals(traffic: Traffic) -> String {
    format!("passed {}, dropped {}", packets(traffic.passed), packets(traffic.dropped))
}

fn packets(count: Count) -> String {
    let plural = if count.packets == 1 { "" } else { "s" };
    format!("{} packet{plural} ({})", text::count(count.packets), text::bytes(count.bytes))
}

pub(super) fn hook(stats: &InterfaceStats) -> &'static str {
    match stats.hook {
        Hook::Xdp => "XDP",
        Hook::Tc => "tc",
        Hook::Replay => "replay",
    }
}

pub(super) fn limit(rule: &RuleStats) -> String {
    match (rule.rate, &rule.per) {
        (Some(rate), _) => text::rate(rate),
        (None, Some(_)) => "unlimited".into(),
        (None, None) => "-".into(),
    }
}

pub(super) fn action(rule: &RuleStats) -> &str {
    match (rule.enabled, rule.observe) {
        (false, _) => "disabled",
        (true, true) => "observe",
        (true, false) => &rule.action,
    }
}

pub(super) fn unreadable(name: &str) -> String {
    format!("{}: has a program that only root can read; try `sudo shaper stats`", escaped(name))
}

/// The counters of a rule that have no column, and its gauge.
pub(super) fn rule_details(rule: &RuleStats) -> Option<String> {
    let counts = [
        ("would have dropped", rule.would_drop),
        ("delayed", rule.delayed),
        ("ECN-marked", rule.marked),
        ("rejected", rule.rejected),
        ("had no bucket for", rule.untracked),
    ];
    let gauge = rule.gauge.map(|gauge| match gauge {
        GaugeStatus { reading: Some(reading), age_seconds: Some(age) } => {
            format!("gauge read {reading}, {} ago", text::seconds(age))
        }
        _ => "gauge has no reading yet".into(),
    });
    let parts: Vec<_> = counted(counts).chain(gauge).collect();
    (!parts.is_empty()).then(|| parts.join(", "))
}

fn counted<const N: usize>(counts: [(&str, Count); N]) -> impl Iterator<Item = String> {
    let some = counts.into_iter().filter(|(_, count)| count.packets > 0);
    some.map(|(what, count)| format!("{what} {}", packets(count)))
}

pub(super) fn flow_table_use(stats: &InterfaceStats) -> Option<String> {
    let table = stats.flow_table?;
    Some(format!("flow table: {} of {} keys", text::count(table.keys), text::count(table.capacity)))
}

fn interface_details(stats: &InterfaceStats) -> impl Iterator<Item = String> {
    let counts = [
        ("link control passed on its own budget:", stats.protected),
        ("no readable IP header:", stats.unparsed),
    ];
    let queue = (stats.queue_dropped > 0)
        .then(|| format!("packets then dropped by fq: {}", text::count(stats.queue_dropped)));
    flow_table_use(stats).into_iter().chain(counted(counts)).chain(queue)
}

/// What an operator should act on, a sentence each.
pub(super) fn warnings(stats: &InterfaceStats) -> Vec<String> {
    let mut all: Vec<String> = stats.problems.iter().map(|text| escaped(text).into()).collect();
    if let Some(left) = stats.trial_seconds_left.map(text::seconds) {
        all.push(format!(
            "these rules are a trial that ends in {left}; `shaper confirm` keeps them"
        ));
    }
    if stats.flow_table.is_some_and(|table| table.flooded) {
        all.push("a flood of new keys: those with no bucket meet only the shared limits".into());
    }
    for rule in stats.rules.iter().filter(|rule| rule.enabled) {
        let age = rule.gauge.and_then(|gauge| gauge.age_seconds);
        if age.is_some_and(|age| age > STALE_SECONDS) {
            let name = escaped(&rule.name);
            all.push(format!(
                "{name} keeps its last rate: its gauge fails, or `serve` has stopped"
            ));
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::views::sample;

    #[test]
    fn a_plain_limit_takes_four_lines() {
        let expected = "\
eth0 (XDP): passed 3,000 packets (3 MB), dropped 1,000 packets (1 MB)
RULE  DIRECTION  PER   RATE      ACTION  PASSED  BYTES  DROPPED  BYTES   LOSS
eth0  ingress    flow  3 Mbit/s  drop     3,000   3 MB    1,000   1 MB  25.0%
flow table: 2 of 262,144 keys
";
        assert_eq!(table(&sample::snapshot("eth0")), expected);
    }

    #[test]
    fn everything_unusual_is_said() {
        let mut snapshot = sample::snapshot("eth0");
        snapshot.unreadable.push("eth1".into());
        let stats = &mut snapshot.interfaces[0];
        stats.queue_dropped = 7;
        stats.trial_seconds_left = Some(30.0);
        stats.problems.push("fq is gone".into());
        stats.flow_table.as_mut().unwrap().flooded = true;
        stats.rules[0].would_drop = sample::count(1);
        stats.rules[0].gauge = Some(GaugeStatus { reading: Some(1.5), age_seconds: Some(61.0) });
        let text = table(&snapshot);
        for part in [
            "eth0: would have dropped 1 packet (1 kB), gauge read 1.5, 1m 1s ago",
            "dropped by fq: 7",
            "warning: fq is gone",
            "trial that ends in 30s",
            "a flood of new keys",
            "keeps its last rate",
            "eth1: has a program that only root can read",
        ] {
            assert!(text.contains(part), "no {part:?} in\n{text}");
        }
    }

    #[test]
    fn names_stay_text() {
        let text = table(&sample::snapshot(sample::HOSTILE));
        assert_eq!(text.lines().count(), 4);
        assert!(!text.replace('\n', "").contains(text::is_command), "{text:?}");
    }
}
