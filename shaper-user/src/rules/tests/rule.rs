use super::assert_refused;
use crate::rules::{
    Files, Key, Origin, Rule, Settings, as_flags, describe, parse_limits, parse_rule,
};

/// A rule from `key=value` words.
fn rule(words: &str) -> anyhow::Result<Rule> {
    parse_rule(&keys(words).join("\n"))
}

fn keys(words: &str) -> Vec<String> {
    let line = |word: &str| word.split_once('=').map(|(key, value)| format!("{key} = '{value}'"));
    words.split_whitespace().filter_map(line).collect()
}

fn together(rules: &[&str]) -> anyhow::Result<usize> {
    let table = |(words, index): (&&str, _)| {
        format!("[[rule]]\nname = 'r{index}'\n{}\n", keys(words).join("\n"))
    };
    Ok(parse_limits(&rules.iter().zip(0..).map(table).collect::<String>())?.rules.len())
}

#[test]
fn a_rule_is_told_in_both_units() {
    for (words, sentence) in [
        (
            "rate=3mbps burst=24mbit",
            "each flow is limited to 3 Mbit/s (375 kB/s), burst 24 Mbit (8 s); the excess is dropped",
        ),
        (
            "rate=10GB/day window=true per=src",
            "each source has a quota of 10 GB/day (80 Gbit/day); the excess is dropped",
        ),
        (
            "rate=1Gbps per=total over=delay",
            "the total is limited to 1 Gbit/s (125 MB/s), no burst; \
             the excess waits in a queue of 100 Mbit (100 ms)",
        ),
        (
            "src=10.0.0.0/8,!10.0.0.1 dport=!22 allow=true",
            "packets from 10.0.0.0/8 (but not 10.0.0.1) not to port 22 bypass every limit",
        ),
    ] {
        assert_eq!(describe(&rule(words).unwrap()), sentence);
    }
}

#[test]
fn the_order_and_spelling_of_a_list_mean_nothing() {
    let plain = rule("allow=true src=10.0.0.0/30,::1 proto=tcp,udp dport=80,8000-8100").unwrap();
    let other =
        "allow=yes src=::1/128,10.0.0.0-10.0.0.3,10.0.0.1/30 proto=17,TCP dport=8000-8100,80,80";
    assert_eq!(rule(other).unwrap(), plain);
    assert_eq!(
        as_flags(&plain),
        "--name ingress --src 10.0.0.0/30,::1 --proto tcp,udp --dport 80,8000-8100 --allow"
    );
}

#[test]
fn a_bad_value_or_combination_is_refused_by_name() {
    const GAUGE: &str = "gauge=memory:host min-rate=1mbit";
    assert_refused(rule("per=src"), "needs a `rate`");
    assert_refused(rule("allow=true rate=1mbit"), "`rate` has no meaning with `allow`");
    assert_refused(rule("rate=9conn/s over=delay"), "`over` has no meaning with a rate of conn");
    assert_refused(rule("rate=9conn/s proto=icmp"), "only TCP and UDP have connections");
    assert_refused(rule("rate=9conn/s per=total fair=src"), "`fair` has no meaning");
    assert_refused(rule("rate=9pps overhead=24"), "`overhead` has no meaning");
    assert_refused(rule("rate=unlimited window=true"), "`window` has no meaning");
    for (words, cause) in [
        ("burst=10packets", "`burst` is in packets, but the rate is in bits"),
        ("peak=9pps", "`peak` is in packets"),
        ("peak=3mbit", "must be above `rate`"),
        ("burst=1mbit initial=1s", "`initial` (3 Mbit) is more than the `burst` (1 Mbit)"),
        ("over=delay initial-queue=1s", "is more than the `queue`"),
        ("queue=1s", "unless `over` is `delay`"),
        ("cold-factor=2", "without `warm-up`"),
        ("warm-up=2days", "longer than a day"),
        ("warm-up=1s cold-factor=1", "above 1"),
        ("window=true burst=1s", "`burst` has no meaning with `window`"),
        ("window=true over=delay", "`window` has no meaning with `over` delay"),
        ("fair=src", "`fair` has no meaning with `per` flow"),
        ("per=total fair=total", "not one of flow, src, dst"),
        ("per=total fair=src peak=9mbit", "`peak` has no meaning with `fair`"),
        ("prefix4=24", "`prefix4` has no meaning with `per` flow"),
        ("per=src prefix6=129", "from 0 to 128"),
        ("per=source", "not one of flow, src, dst, total"),
        ("yield-to=a yield-above=1mbit", "`yield-to` needs `min-rate`"),
        ("yield-to=a gauge=memory:host", "`yield-to` has no meaning with `gauge`"),
        ("yield-to=a yield-above=1pps min-rate=3mbit", "must be below `rate`"),
        (&format!("{GAUGE} gauge-low=2MB gauge-high=1MB"), "must be below `gauge-high`"),
        (&format!("{GAUGE} gauge-low=2MB gauge-high=900TB"), "above the host's memory"),
        (&format!("{GAUGE} gauge-low=1024 gauge-high=1MB"), "has no unit"),
        ("gauge=cpu", "is not memory:host"),
        ("src=10.0.0.256", "not an IP address"),
        ("src=10.0.0.0/33", "from 0 to 32"),
        ("src=10.0.0.0/9,!10.0.0.0/8", "excludes all that it includes"),
        ("src=10.0.0.1 dst=::1", "no packet matches"),
        ("src=,", "the list is empty"),
        ("proto=icmp dport=80", "has no ports"),
        ("proto=upd", "not a protocol"),
        ("dport=90-80", "runs backwards"),
        ("vlan=4096", "from 0 to 4095"),
    ] {
        assert_refused(rule(&format!("rate=3mbit {words}")), cause);
    }
}

#[test]
fn a_name_cannot_drive_a_terminal() {
    for name in [r"a\nb", r"\u001b[2J", r"a\u202eb", r"a\u009b"] {
        let fault =
            parse_rule(&format!("allow = true\nname = \"{name}\"")).unwrap_err().to_string();
        assert!(fault.contains("control character") && fault.is_ascii(), "{fault}");
    }
    let quotes = parse_rule("allow = true\nname = \"it's \\\"so\\\"\"").unwrap();
    assert_eq!(as_flags(&quotes), r#"--name 'it'\''s "so"' --allow"#);
}

#[test]
fn a_list_holds_100_000_prefixes() {
    let list = |count: u32| {
        let addresses: Vec<_> =
            (0..count).map(|n| std::net::Ipv4Addr::from(n * 2).to_string()).collect();
        rule(&format!("allow=true src={}", addresses.join(",")))
    };
    assert_eq!(list(100_000).unwrap().matches.src.include.len(), 100_000);
    assert_refused(list(100_001), "at most 100,000");
}

#[test]
fn at_most_one_delay_rule_may_match_a_packet() {
    for (a, b, apart) in [
        ("", "dport=80", false),
        ("dport=!80", "dport=80", true),
        ("dport=80-90", "dport=90", false),
        ("src=10.0.0.0/8", "src=10.1.0.0/16", false),
        ("src=10.0.0.0/8,!10.1.0.0/16", "src=10.1.0.0/16", true),
        ("src=10.0.0.0/8", "dst=::/0", true),
        ("src=!10.0.0.0/8", "dst=::/0", false),
        ("proto=tcp", "proto=udp", true),
        ("vlan=!0-2000", "vlan=!2001-4095", false),
        ("", "direction=egress", true),
        ("", "enabled=false", true),
        ("direction=both dport=80", "direction=egress sport=!80", true),
        ("direction=both dport=80", "direction=egress dport=!80", false),
    ] {
        let [a, b] = [a, b].map(|words| format!("rate=1mbit over=delay {words}"));
        match together(&[&a, &b]) {
            Ok(_) => assert!(apart, "{a} and {b} overlap"),
            refused if !apart => assert_refused(refused, "at most one `delay` rule"),
            Err(fault) => panic!("{fault}"),
        }
    }
}

#[test]
fn rules_yield_only_to_rules_that_exist_and_not_in_a_cycle() {
    let [r0, r1, r2] =
        [0, 1, 2].map(|n| format!("rate=1mbit min-rate=0 yield-above=1pps yield-to=r{n}"));
    assert_eq!(together(&[&r1, &r2, "allow=true"]).unwrap(), 3);
    assert_refused(together(&[&r1]), "has no such rule");
    assert_refused(together(&[&r0]), r#"cycle: "r0" to "r0""#);
    assert_refused(together(&[&r1, &r2, &r1]), r#"cycle: "r1" to "r2" to "r1""#);
}

#[test]
fn an_interface_holds_64_rules() {
    assert_eq!(together(&["rate=1mbit"; 64]).unwrap(), 64);
    assert_refused(together(&["rate=1mbit"; 65]), "at most 64 rules");
}

#[test]
fn a_change_forgets_only_the_keys_that_it_leaves_with_no_use() {
    let mut settings = Settings::of(&rule("rate=1mbit burst=1s over=delay queue=2s").unwrap());
    let mut changes = Settings::default();
    changes.insert(Key::Over, vec!["reject".into()]);
    settings.overlay(&changes);
    let changed = settings.rule(Origin::File, Files::Forbidden);
    assert_eq!(changed, Ok(rule("rate=1mbit burst=1s over=reject").unwrap()));
}

#[test]
fn a_limit_on_connections_needs_a_key_that_has_several() {
    assert_refused(parse_rule("rate = '10conn/s'"), "set `per` to src, dst or total");
    let closed = parse_rule("rate = '0'\nburst = '10conn'").unwrap();
    assert_eq!(closed.limit.unwrap().kind(), crate::rules::Kind::Connections);
}
