//! Any frame goes through the packet parser and the rules, and is counted once.
#![no_main]

use std::cell::RefCell;

use shaper::{
    rules::parse_limits,
    simulator::{Framing, Simulator, Verdict, Way},
};

/// Rules that between them look at every field that the parser finds.
const RULES: &str = r#"
max-flows = 64
rule = [
    { name = "office", src = ["192.0.2.0/28", "2001:db8::/48"], dport = "!22", allow = true },
    { name = "flows", direction = "both", rate = "1mbit" },
    { name = "starts", proto = "tcp,udp", per = "src", rate = "10conn/s", over = "reject" },
    { name = "tagged", vlan = "1-100", sport = "0-1023", per = "dst", rate = "1mbit", over = "delay" },
    { name = "link", per = "total", fair = "src", rate = "2mbit" },
]
"#;

thread_local! {
    /// One simulator for the whole run, so that fragments and flows meet their like again.
    static RUN: RefCell<(Simulator, u64)> =
        RefCell::new((Simulator::new(&parse_limits(RULES).unwrap()).unwrap(), 0));
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [how, cut, frame @ ..] = input else { return };
    let (framing, frame) = match (how & 3, frame) {
        (0, [high, low, rest @ ..]) => {
            (Framing::EtherType(u16::from_be_bytes([*high, *low])), rest)
        }
        (1, _) => (Framing::Ip, frame),
        _ => (Framing::Ethernet, frame),
    };
    let way = if how & 4 == 0 { Way::Ingress } else { Way::Egress };
    let length = frame.len() as u32 + u32::from(*cut).pow(2);
    RUN.with_borrow_mut(|(simulator, now)| {
        *now += u64::from(how >> 3).pow(5);
        let before = simulator.stats().total;
        let verdict = simulator.offer(*now, way, framing, frame, length);
        let after = simulator.stats().total;
        let passed = u64::from(matches!(verdict, Verdict::Pass { .. }));
        assert_eq!(after.passed.packets - before.passed.packets, passed);
        assert_eq!(after.dropped.packets - before.dropped.packets, 1 - passed);
    });
});
