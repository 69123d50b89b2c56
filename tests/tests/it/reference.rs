//! The loaded program against an exact bucket, and against the simulator behind `replay`.

use std::time::Duration;

use anyhow::{Result, ensure};
use proptest::{
    collection::vec,
    prelude::*,
    sample::{select, subsequence},
    test_runner::{Config, RngSeed, TestCaseError, TestRunner},
};
use shaper::{
    kernel::{Action, RigHook},
    rules::parse_limits,
    simulator::{Framing, Simulator, Verdict, Way},
};
use shaper_tests::{
    packet::{self, Flags},
    rig::{Offer, load, rule},
};

/// Each case loads a program, so there are few cases with much in each.
fn check<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value) -> Result<()>) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        max_shrink_iters: 200,
        failure_persistence: None,
        ..Config::default()
    };
    let test = |value| test(value).map_err(|error| TestCaseError::fail(format!("{error:#}")));
    if let Err(failure) = TestRunner::new(config).run(&strategy, test) {
        panic!("{failure}");
    }
}

const BILLION: i128 = 1_000_000_000;

/// A token bucket with no rounding. Tokens are in billionths of a byte or a packet.
#[derive(Clone, Debug)]
struct Exact {
    unit: &'static str,
    rate: i128,
    burst: i128,
    initial: i128,
    /// The length of each packet, and the time before it as a share of what it costs.
    packets: Vec<(usize, f64)>,
}

fn exact_bucket() -> impl Strategy<Value = Exact> {
    let packets =
        vec((60..1515_usize, prop_oneof![4 => Just(0.0), 8 => 0.0..2.0, 1 => 0.0..50.0]), 0..150);
    (any::<bool>(), 0.0..7.0, 0.0..1.0, 0.0..1.5_f64, packets).prop_map(
        |(bytes, magnitude, size, fill, packets)| {
            let (unit, typical) = if bytes { ("bytes", 800.0) } else { ("packets", 1.0) };
            // Slow rates come up more often, as only they have bursts that last for ticks.
            let rate = (typical * 10_f64.powf(magnitude * magnitude / 7.0)) as i128;
            let burst = (typical * 30.0 * size) as i128 + 1;
            Exact { unit, rate, burst, initial: (burst as f64 * fill.min(1.0)) as i128, packets }
        },
    )
}

#[test]
fn verdicts_are_those_of_an_exact_bucket() {
    check(16, vec(exact_bucket(), 1..32), |buckets| {
        let rules =
            buckets.iter().zip(9000..).map(|(Exact { unit, rate, burst, initial, .. }, port)| {
                rule(&format!(
                    "name = 'to-{port}'; dport = [{port}]; rate = '{rate}{unit}/s';\
                 burst = '{burst}{unit}'; initial = '{initial}{unit}'"
                ))
            });
        let rig = load(RigHook::Xdp, &rules.collect::<String>())?;
        let (tick, mut now) = (rig.tick().as_nanos() as i128, 0);
        for (bucket, port) in buckets.iter().zip(9000..) {
            let full = bucket.burst * BILLION;
            // A bucket that lasts 20 ticks sees time move only once a tick.
            let step = if full / bucket.rate >= 19 * tick { tick } else { 1 };
            // The program may round: by two nanoseconds, and a ten-thousandth of the burst.
            let rounding = 2 * bucket.rate + full / 10_000;
            let mut tokens = bucket.initial * BILLION;
            now = (now / tick + 1) * tick;
            for (index, &(length, pause)) in bucket.packets.iter().enumerate() {
                let cost = BILLION * if bucket.unit == "bytes" { length as i128 } else { 1 };
                let wait = ((cost / bucket.rate) as f64 * pause) as i128 / step * step;
                if index > 0 {
                    (now, tokens) = (now + wait, tokens + wait * bucket.rate);
                }
                rig.set_time(Duration::from_nanos(now as u64));
                let passed =
                    rig.passes(&packet::udp("10.0.0.1:4000", &format!("10.0.0.2:{port}"), length))?;
                let spare = tokens - cost.min(full);
                ensure!(
                    passed == (spare >= 0) || spare.abs() <= rounding,
                    "packet {index} to {port}: passed is {passed}, with {spare} billionths to spare"
                );
                tokens = tokens.min(full) - if passed { cost } else { 0 };
            }
        }
        Ok(())
    });
}

/// Rules that overlap in every way.
const RULES: [&str; 12] = [
    "rate = '80kbit'; burst = '3000bytes'",
    "per = 'src'; rate = '50pps'; initial = '2packets'",
    "per = 'src'; prefix4 = 31; rate = '200kbit'; burst = '20kB'; peak = '800kbit'",
    "per = 'dst'; rate = '300kbit'; burst = '4000bytes'; overhead = 24",
    "per = 'total'; rate = '120pps'",
    "proto = ['tcp']; per = 'src'; rate = '3conn/s'; burst = '2conn'",
    "dport = [53]; per = 'src'; rate = '8pps'; window = true",
    "dport = ['!443']; per = 'total'; rate = '40pps'; observe = true",
    "src = ['10.0.0.3']; dport = [443]; allow = true",
    "dst = ['fd00::/64']; rate = '30pps'; warm-up = '2s'",
    "proto = ['icmp']; rate = '0'",
    "proto = ['udp']; sport = [4001]; rate = '5pps'; over = 'reject'",
];

fn any_frame() -> impl Strategy<Value = Vec<u8>> {
    (1..5, 4000..4002, select(&[53, 443][..]), 0..7, 80..1500_usize).prop_map(
        |(host, sport, dport, kind, length)| {
            let (src, dst) = (format!("10.0.0.{host}:{sport}"), format!("10.0.1.2:{dport}"));
            match kind {
                0 => packet::tcp(&src, &dst, Flags::Syn, 60),
                1 => packet::tcp(&src, &dst, Flags::Ack, length),
                2 => packet::udp(
                    &format!("[fd0{host}::1]:{sport}"),
                    &format!("[fd00::2]:{dport}"),
                    length,
                ),
                3 => packet::ping(&format!("10.0.0.{host}"), "10.0.1.2", length),
                4 => packet::qinq(&packet::udp(&src, &dst, length), 1, 2),
                5 => packet::ethernet(0x88b5, &vec![0; length]),
                _ => packet::udp(&src, &dst, length),
            }
        },
    )
}

#[test]
fn the_program_and_the_simulator_agree() {
    let hooks = select(&[RigHook::Xdp, RigHook::TcIngress][..]);
    let packets = vec((prop_oneof![Just(0), 0..4_u32], any_frame().no_shrink()), 1..1000);
    check(24, (subsequence(&RULES[..], 1..6), hooks, packets), |(rules, hook, packets)| {
        let named =
            rules.iter().enumerate().map(|(n, keys)| rule(&format!("name = 'r{n}'; {keys}")));
        let limits: String = named.collect();
        let (rig, mut simulator) = (load(hook, &limits)?, Simulator::new(&parse_limits(&limits)?)?);
        let mut now = Duration::ZERO;
        for (index, (ticks, frame)) in packets.iter().enumerate() {
            rig.set_time(now);
            let live = rig.run(frame)?.action;
            let (time, length) = (now.as_nanos() as u64, frame.len() as u32);
            let replayed = simulator.offer(time, Way::Ingress, Framing::Ethernet, frame, length);
            ensure!(
                (live == Action::Pass) == matches!(replayed, Verdict::Pass { .. }),
                "packet {index} at {now:?}: {live:?} live, but {replayed:?}, under\n{limits}"
            );
            now += rig.tick() * *ticks;
        }
        for (live, replayed) in rig.stats()?.rules.iter().zip(simulator.stats().rules) {
            let same = (live.traffic, live.would_drop) == (replayed.traffic, replayed.would_drop);
            ensure!(same, "{live:?} live, but {replayed:?}");
        }
        Ok(())
    });
}
