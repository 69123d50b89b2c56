//! Random, damaged and truncated frames through the loaded program.

use anyhow::Result;
use fastrand::Rng;
use shaper::kernel::{Action, RigHook};
use shaper_tests::{
    headers::{HOP_BY_HOP, ROUTING, extension, fragment, ipv4_options},
    packet::{self, ETHERNET, Flags},
    rig::{load, rule},
};

/// Every stage of the program has something to do.
const RULES: [&str; 6] = [
    "name = 'office'; src = ['10.0.0.0/30', 'fd00::/126']; dport = [22]; allow = true",
    "name = 'flows'; rate = '20pps'",
    "name = 'starts'; per = 'src'; rate = '5conn/s'; over = 'reject'",
    "name = 'quota'; per = 'dst'; proto = ['udp']; rate = '1MB/s'; window = true",
    "name = 'link'; per = 'total'; fair = 'src'; rate = '20mbit'",
    "name = 'watch'; per = 'total'; sport = ['1-4000']; rate = '100pps'; observe = true",
];

fn seeds() -> Vec<Vec<u8>> {
    let v4 = packet::tcp("10.0.0.1:4000", "10.0.0.2:443", Flags::Syn, 60);
    let v6 = packet::udp("[fd00::1]:4000", "[fd00::2]:547", 100);
    let plain = [
        ipv4_options(&v4, 3),
        extension(&extension(&v6, ROUTING, 24), HOP_BY_HOP, 8),
        fragment(&v4, 1, 0),
        fragment(&v6, 1, 64),
        packet::udp("10.0.0.1:68", "10.0.0.2:67", 300),
        packet::ping("fd00::1", "fd00::2", 80),
        v4,
        v6,
    ];
    let wrapped = |frame: Vec<u8>| {
        [packet::qinq(&packet::pppoe(&frame), 1, 2), packet::mpls(&frame, &[1, 2]), frame]
    };
    plain.into_iter().flat_map(wrapped).collect()
}

fn garbage(random: &mut Rng, seeds: &[Vec<u8>], shortest: usize) -> Vec<u8> {
    let mut frame = seeds[random.usize(..seeds.len())].clone();
    match random.u8(..8) {
        0 => random.fill(&mut frame),
        1 => random.fill(&mut frame[ETHERNET..]),
        _ => {
            for _ in 0..random.u8(..5) {
                let at = random.usize(..frame.len().min(96));
                frame[at] = random.u8(..);
            }
        }
    }
    if random.bool() {
        frame.truncate(random.usize(shortest..=frame.len()));
    }
    frame
}

fn nothing_aborts_and_the_counters_add_up(
    hook: RigHook,
    frames: u32,
    shortest: usize,
) -> Result<()> {
    let rig = load(hook, &RULES.map(rule).concat())?;
    let (mut random, seeds) = (Rng::with_seed(7), seeds());
    let (mut passed, mut dropped) = ((0, 0), (0, 0));
    for number in 0..frames {
        let frame = garbage(&mut random, &seeds, shortest);
        rig.set_time(std::time::Duration::from_micros(10) * number);
        let count = match rig.run(&frame)?.action {
            Action::Pass => &mut passed,
            Action::Drop | Action::Reply => &mut dropped,
            Action::Aborted => panic!("aborted on {frame:02x?}"),
        };
        *count = (count.0 + 1, count.1 + frame.len() as u64);
    }
    let stats = rig.stats()?;
    assert_eq!((stats.total.passed.packets, stats.total.passed.bytes), passed);
    assert_eq!((stats.total.dropped.packets, stats.total.dropped.bytes), dropped);
    assert_eq!(stats.rules.iter().map(|rule| rule.traffic.dropped.packets).sum::<u64>(), dropped.0);
    assert!(
        passed.0 > 0 && dropped.0 > 0 && stats.unparsed.packets > 0 && stats.protected.packets > 0
    );
    Ok(())
}

#[test]
fn a_million_frames_through_xdp() -> Result<()> {
    nothing_aborts_and_the_counters_add_up(RigHook::Xdp, 1_000_000, ETHERNET)
}

#[test]
fn frames_through_tc() -> Result<()> {
    // The kernel refuses to make a test packet that is shorter than the IP header it announces.
    nothing_aborts_and_the_counters_add_up(RigHook::TcIngress, 200_000, ETHERNET + 40)
}
