//! What the views' tests render.

use crate::snapshot::*;

pub const HOSTILE: &str = "a\"b\\\n\x1b[2J\u{9b}\u{202e}";

pub fn count(packets: u64) -> Count {
    Count { packets, bytes: packets * 1000 }
}

pub fn traffic(passed: u64, dropped: u64) -> Traffic {
    Traffic { passed: count(passed), dropped: count(dropped) }
}

/// One interface with one rule, both of this name.
pub fn snapshot(name: &str) -> Snapshot {
    let rule = RuleStats {
        name: name.into(),
        direction: "ingress".into(),
        action: "drop".into(),
        per: Some("flow".into()),
        enabled: true,
        rate: Some(RateNow { unit: Unit::Bytes, per_second: 375_000.0 }),
        traffic: traffic(3000, 1000),
        ..Default::default()
    };
    let interface = InterfaceStats {
        name: name.into(),
        total: rule.traffic,
        ingress: rule.traffic,
        flow_table: Some(FlowTable { keys: 2, capacity: 262_144, flooded: false }),
        rules: vec![rule],
        ..Default::default()
    };
    Snapshot { interfaces: vec![interface], unreadable: Vec::new() }
}

pub fn flow(rule: &str, sport: u16, traffic: Traffic) -> Flow {
    let key = Key {
        subscriber: None,
        src: "192.0.2.1/32".parse().ok(),
        dst: "192.0.2.2/32".parse().ok(),
        proto: Some(17),
        sport: Some(sport),
        dport: Some(53),
    };
    Flow { rule: rule.into(), direction: "ingress".into(), key, traffic, idle_seconds: Some(0.2) }
}
