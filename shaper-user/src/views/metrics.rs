//! A snapshot in Prometheus's text format. No label holds an address.

use std::{borrow::Cow, fmt};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, NoLabelSet, prometheus_text},
    metrics::MetricType,
    registry::Registry,
};

pub use prometheus_text::CONTENT_TYPE;

use super::text::escaped;
use crate::snapshot::{Count, InterfaceStats, RuleStats, Snapshot, Unit};

/// How `serve` has fared with its rule file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConfigHealth {
    pub reloaded: bool,
    /// Interfaces that appeared, and on which the rules could not be put.
    pub failed_interfaces: usize,
}

pub fn render(snapshot: Snapshot, config: Option<ConfigHealth>) -> String {
    let mut registry = Registry::with_prefix("shaper");
    registry.register_collector(Box::new(Scrape { snapshot, config }));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).expect("a String takes any text");
    text
}

#[derive(Debug)]
struct Scrape {
    snapshot: Snapshot,
    config: Option<ConfigHealth>,
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut out = Families(encoder);
        let interfaces: Vec<_> = (self.snapshot.interfaces.iter())
            .map(|stats| (Labels::default().and("interface", &stats.name), stats))
            .collect();
        let rules: Vec<_> = interfaces
            .iter()
            .flat_map(|(labels, stats)| {
                stats.rules.iter().map(|rule| (labels.and("rule", &rule.name), rule))
            })
            .collect();
        interface_families(&mut out, &interfaces)?;
        rule_families(&mut out, &rules)?;

        let version = [(Labels::default().and("version", env!("CARGO_PKG_VERSION")), ())];
        out.gauge("build_info", "The version of shaper serve.", &version, |()| Some(1.0))?;
        let config = Vec::from_iter(self.config.map(|health| (Labels::default(), health)));
        let help = "Whether the last attempt to apply the rule file succeeded.";
        out.gauge("config_last_reload_successful", help, &config, |c| Some(c.reloaded.into()))?;
        let help = "New interfaces on which the rule file could not be put in force.";
        out.gauge("config_failed_interfaces", help, &config, |c| Some(c.failed_interfaces as f64))
    }
}

fn interface_families(out: &mut Families, all: &[(Labels, &InterfaceStats)]) -> fmt::Result {
    let ways: Vec<_> = all
        .iter()
        .flat_map(|(labels, stats)| {
            [("ingress", stats.ingress), ("egress", stats.egress)]
                .map(|(way, traffic)| (labels.and("direction", way), traffic))
        })
        .collect();
    out.counts("passed", "passed on the interface", &ways, |t| t.passed)?;
    out.counts("dropped", "dropped on the interface", &ways, |t| t.dropped)?;
    out.counts("protected", "of link control passed on its own budget", all, |i| i.protected)?;
    out.counts("unparsed", "with no readable IP header", all, |i| i.unparsed)?;
    let help = "Packets that passed the rules and that fq then dropped.";
    out.counter("queue_dropped_packets", help, all, |i| i.queue_dropped)?;

    let help = "Keys that have a bucket.";
    out.gauge("flow_table_keys", help, all, |i| Some(i.flow_table?.keys as f64))?;
    let help = "Keys that the flow table can hold.";
    out.gauge("flow_table_capacity", help, all, |i| Some(i.flow_table?.capacity as f64))?;
    let help = "Whether new keys arrive too fast for each to get a bucket.";
    out.gauge("flow_table_flooded", help, all, |i| Some(i.flow_table?.flooded.into()))?;
    let help = "Time until a trial ends and the earlier rules come back.";
    out.gauge("trial_remaining_seconds", help, all, |i| i.trial_seconds_left)?;
    let help = "Programs and queues that were removed or changed by something else.";
    out.gauge("problems", help, all, |i| Some(i.problems.len() as f64))
}

fn rule_families(out: &mut Families, all: &[(Labels, &RuleStats)]) -> fmt::Result {
    out.counts("rule_passed", "passed under the rule", all, |r| r.traffic.passed)?;
    out.counts("rule_dropped", "dropped by the rule", all, |r| r.traffic.dropped)?;
    out.counts("rule_delayed", "queued by the rule", all, |r| r.delayed)?;
    out.counts("rule_marked", "marked with ECN by the rule", all, |r| r.marked)?;
    out.counts("rule_rejected", "dropped with an answer to the sender", all, |r| r.rejected)?;
    out.counts("rule_would_drop", "that an observing rule would drop", all, |r| r.would_drop)?;
    out.counts("rule_untracked", "whose key had no bucket", all, |r| r.untracked)?;

    for (unit, noun) in
        [(Unit::Bytes, "bytes"), (Unit::Packets, "packets"), (Unit::Connections, "connections")]
    {
        let name = format!("rule_rate_{noun}_per_second");
        out.gauge(&name, "The rate in force for each of the rule's buckets.", all, |r| {
            r.rate.filter(|rate| rate.unit == unit).map(|rate| rate.per_second)
        })?;
    }
    out.gauge("rule_enabled", "Whether the rule is switched on.", all, |r| Some(r.enabled.into()))?;
    let help = "The last good reading of the rule's gauge.";
    out.gauge("rule_reading", help, all, |r| r.gauge?.reading)?;
    let help = "The age of that reading; infinite if there has been none.";
    out.gauge("rule_reading_age_seconds", help, all, |r| {
        Some(r.gauge?.age_seconds.unwrap_or(f64::INFINITY))
    })?;

    let described: Vec<_> = all
        .iter()
        .map(|(labels, rule)| {
            let action = if rule.observe { "observe" } else { &rule.action };
            let labels = labels.and("direction", &rule.direction).and("action", action);
            (labels.and("per", rule.per.as_deref().unwrap_or_default()), ())
        })
        .collect();
    out.gauge("rule_info", "What kind of rule it is.", &described, |()| Some(1.0))
}

#[derive(Default)]
struct Labels<'a>(Vec<(&'static str, Cow<'a, str>)>);

impl<'a> Labels<'a> {
    /// The format has no escape for most control characters, and `curl` ends on a terminal.
    fn and(&self, name: &'static str, value: &'a str) -> Self {
        Self([&self.0[..], &[(name, escaped(value))]].concat())
    }
}

/// Writes metric families, with a sample for each labelled item.
struct Families<'a>(DescriptorEncoder<'a>);

impl Families<'_> {
    /// A counter of packets and one of bytes.
    fn counts<T>(
        &mut self,
        name: &str,
        what: &str,
        items: &[(Labels, T)],
        count: fn(&T) -> Count,
    ) -> fmt::Result {
        let (packets, bytes) = (format!("{name}_packets"), format!("{name}_bytes"));
        self.counter(&packets, &format!("Packets {what}."), items, |item| count(item).packets)?;
        self.counter(&bytes, &format!("Bytes {what}."), items, |item| count(item).bytes)
    }

    fn counter<T>(
        &mut self,
        name: &str,
        help: &str,
        items: &[(Labels, T)],
        value: impl Fn(&T) -> u64,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        items.iter().try_for_each(|(labels, item)| {
            family
                .encode_family(&labels.0)?
                .encode_counter::<NoLabelSet, _, u64>(&value(item), None)
        })
    }

    fn gauge<T>(
        &mut self,
        name: &str,
        help: &str,
        items: &[(Labels, T)],
        value: impl Fn(&T) -> Option<f64>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        for (labels, item) in items {
            if let Some(value) = value(item) {
                family.encode_family(&labels.0)?.encode_gauge(&value)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::views::sample;

    #[test]
    fn counters_and_rates_are_in_base_units() {
        let health = ConfigHealth { reloaded: false, failed_interfaces: 0 };
        let text = render(sample::snapshot("x"), Some(health));
        for line in [
            r#"shaper_passed_bytes_total{interface="x",direction="ingress"} 3000000"#,
            r#"shaper_rule_dropped_packets_total{interface="x",rule="x"} 1000"#,
            r#"shaper_rule_rate_bytes_per_second{interface="x",rule="x"} 375000.0"#,
            "shaper_config_last_reload_successful 0.0",
        ] {
            assert!(text.lines().any(|got| got == line), "no {line} in\n{text}");
        }
        assert!(!text.contains("shaper_rule_rate_packets_per_second{"));
    }

    #[test]
    fn a_name_cannot_leave_its_label() {
        let text = render(sample::snapshot("\"} 1\nevil\x1b"), None);
        assert!(text.contains(r#"shaper_problems{interface="\"} 1\\nevil\\u{1b}"} 0"#), "{text}");
    }
}
