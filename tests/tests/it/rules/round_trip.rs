//! What `show` prints, `apply` finds unchanged.

use fastrand::Rng;
use shaper::rules::{Config, Files, Key, Limits, Origin, Rule, Settings, as_toml};

use super::*;

/// Keys that go together, and values for them, with `|` between the choices.
const CHOICES: &[&[(Key, &str)]] = &[
    &[(Key::Direction, "egress|both")],
    &[(Key::Src, "10.0.0.0/8,!10.1.2.3|2001:db8::/32,192.0.2.7-192.0.2.99|!::1")],
    &[(Key::Dst, "0.0.0.0/0|::ffff:10.0.0.1,198.51.100.1/24")],
    &[(Key::Proto, "tcp|udp,132|!icmp,!253")],
    &[(Key::Sport, "0|!22|1-5,3-9,80,443,8000-8100,65535")],
    &[(Key::Dport, "443|!0-1023")],
    &[(Key::Vlan, "7|!100-200")],
    &[(Key::Prefix4, "0|24"), (Key::Prefix6, "48|128")],
    &[(
        Key::Table,
        "ann,192.0.2.1,1.5mbit,1s\n\"b, \"\"c\"\" '''\",::/0,0,\n|é\\,10.0.0.0/8,9pps\n",
    )],
    &[(Key::Fair, "flow|src|dst")],
    &[(Key::Burst, "0|1.5s|64KiB|1501bytes|20packets|100conn")],
    &[(Key::Initial, "0|1ms|1conn")],
    &[(Key::Peak, "9.99tbit|20Mpps")],
    &[(Key::Window, "true")],
    &[(Key::WarmUp, "90s|1day"), (Key::ColdFactor, "3|1.1|1000")],
    &[(Key::YieldTo, "0"), (Key::YieldAbove, "0|1mbit|3conn/min"), (Key::MinRate, "0|1kbit")],
    &[(Key::Over, "reject")],
    &[(Key::Overhead, "24|38bytes")],
    &[(Key::Observe, "true")],
    &[(Key::Enabled, "false")],
];
const RATES: &str =
    "0|unlimited|3mbps|1.234567gbit|2MiB/s|10GB/day|14.88Mpps|0.5pps|1packet/5s|10conn/s";
const NAMES: &str = "web|it's \"so\"|back\\slash|true|ünï 流|# [x]|../up";
/// These need `fq` or `serve`.
const ON_PAPER: &[&[(Key, &str)]] = &[
    &[(Key::Over, "delay"), (Key::Queue, "2s|1MB"), (Key::InitialQueue, "0|1ms")],
    &[
        (Key::Gauge, "memory:host|memory:pid:1|memory:cgroup:a/b|file:/run/a b|custom:x"),
        (Key::GaugeLow, "0|-1.5|1MiB"),
        (Key::GaugeHigh, "0.1|1e9|100MB|75%"),
        (Key::MinRate, "0|1kbit|0.1pps"),
    ],
];

fn pick(random: &mut Rng, choices: &str) -> Vec<String> {
    random.choice(choices.split('|').map(str::to_owned).collect::<Vec<_>>()).into_iter().collect()
}

fn some_rule(random: &mut Rng, index: usize, more: &[&[(Key, &str)]]) -> Option<Rule> {
    let mut settings = Settings::default();
    let name = if index == 0 { String::new() } else { pick(random, NAMES).concat() };
    settings.insert(Key::Name, vec![format!("{name}{index}")]);
    if random.u8(..20) == 0 {
        settings.insert(Key::Allow, pick(random, "true"));
    } else {
        settings.insert(Key::Rate, pick(random, RATES));
        settings.insert(Key::Per, pick(random, "flow|src|dst|total"));
    }
    for keys in CHOICES.iter().chain(more) {
        if random.u8(..5) == 0 {
            keys.iter().for_each(|(key, choices)| settings.insert(*key, pick(random, choices)));
        }
    }
    settings.rule(Origin::File, Files::Forbidden).ok()
}

/// Adds random rules, and keeps those that are valid.
fn some_limits(seed: u64, more: &[&[(Key, &str)]]) -> Limits {
    let random = &mut Rng::with_seed(seed);
    let mut limits = Limits { max_flows: random.u32(1..10_000), ..Limits::default() };
    let count = random.usize(1..10);
    while limits.rules.len() < count {
        limits.rules.extend(some_rule(random, limits.rules.len(), more));
        if limits.validate().is_err() {
            limits.rules.pop();
        }
    }
    limits
}

fn text(limits: &Limits) -> String {
    as_toml("eth0", limits, |_, table| table.to_csv())
}

#[test]
fn printed_rules_read_back_as_themselves() -> Result<()> {
    for limits in (0..300).map(|seed| some_limits(seed, ON_PAPER)) {
        assert_eq!(
            Config::parse(&text(&limits), "shown", Files::Forbidden)?.limits("eth0")?,
            limits
        );
    }
    Ok(())
}

#[test]
fn what_show_prints_or_writes_is_applied_unchanged() -> Result<()> {
    let host = host_with(&["eth0"])?;
    host.shaper("attach -i eth0 --name hand --rate 1mbit")?;
    for limits in (0..20).map(|seed| some_limits(seed, &[])) {
        host.write("random.toml", text(&limits))?;
        host.shaper("apply random.toml").map_err(|error| error.context(text(&limits)))?;
        let count = names(&host, "eth0")?.len();
        host.write("shown.toml", host.shaper("show")?)?;
        host.shaper("show --output saved")?;
        for file in ["shown.toml", "saved/shaper.toml"] {
            assert_says(&host.shaper(&format!("apply {file}"))?, &format!("\n{count} unchanged\n"));
        }
        assert!(count >= limits.rules.len());
    }
    Ok(())
}
