//! Rules are constants to the verifier, so each set takes it down other paths. These sets take it
//! down the most, on each kernel that the tests run on.

use anyhow::{Context, Result};
use shaper::{kernel::RigHook, rules::MAX_RULES};
use shaper_tests::{
    packet::{self, Flags},
    rig::{Offer, load, rule},
};

/// Every feature that any hook has. The first three match all that the tests send.
const FEATURES: [&str; 11] = [
    "per = 'total'; rate = '1gbit'",
    "rate = '5packets/h'",
    "per = 'total'; fair = 'src'; rate = '100mbit'",
    "src = ['192.0.2.0/28', '2001:db8::/32', '!192.0.2.1']; allow = true",
    "per = 'src'; dport = [443]; rate = '10conn/s'; over = 'reject'",
    "per = 'dst'; prefix4 = 24; proto = ['udp']; rate = '1GB/day'; window = true",
    "sport = ['1-1023']; rate = '1mbit'; peak = '2mbit'; overhead = 24; burst = '5ms'",
    "dst = ['198.51.100.0/24']; rate = '100pps'; warm-up = '10s'",
    "dport = [25]; rate = '9mbit'; min-rate = '1mbit'; yield-to = 'r0'; yield-above = '500mbit'",
    "dport = [80]; rate = '9mbit'; min-rate = '0'; gauge = 'file:/run/load'; gauge-low = 1; gauge-high = 2",
    "dport = ['!22']; per = 'src'; rate = '1pps'; observe = true",
];
const TC_ONLY: [&str; 2] =
    ["dport = [873]; per = 'total'; rate = '1mbit'; over = 'delay'", "vlan = [7]; rate = '1mbit'"];

#[test]
fn the_most_rules_with_every_feature_load_and_decide_on_each_hook() -> Result<()> {
    for (hook, direction, more) in [
        (RigHook::Xdp, "ingress", &[][..]),
        (RigHook::TcIngress, "ingress", &TC_ONLY),
        (RigHook::TcEgress, "both", &TC_ONLY),
    ] {
        let keys = FEATURES.iter().chain(more).chain(FEATURES[3..].iter().cycle()).take(MAX_RULES);
        let named = |(n, keys)| rule(&format!("name = 'r{n}'; direction = '{direction}'; {keys}"));
        let limits: String = keys.enumerate().map(named).collect();
        let rig = load(hook, &limits).with_context(|| format!("{hook:?}"))?;
        let frame = packet::tcp("10.0.0.1:4000", "10.0.0.2:9000", Flags::Ack, 100);
        assert_eq!(rig.admitted(&frame, 8)?, 5, "{hook:?}");
    }
    Ok(())
}
