//! Packets larger than a plain frame: GSO and GRO aggregates, and jumbo frames.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use shaper::snapshot::{Count, Hook};
use shaper_tests::{
    IFACE, Pair, SERVER,
    route::Route,
    stalls::unless_stalled,
    tcp::{Sink, Transfer},
    udp::Receiver,
};

use super::{PORT, WAYS, Way, sender, together};

const MSS: f64 = 1448.0;

#[test]
fn an_aggregate_costs_what_its_segments_would() -> Result<()> {
    for way in WAYS {
        // An aggregate passes when its first segment would, so the second one passes on debt.
        let pair = way.limited("--hook tc --proto udp --rate 1packet/h --burst 50packets")?;
        let receiver = Receiver::bind(&pair.server, PORT)?;
        let sender = sender(&pair)?.option(libc::SOL_UDP, libc::UDP_SEGMENT, 1000)?;
        sender.frame_size(42 + 40 * 1000).burst(3)?;
        assert_eq!(receiver.finish()?.packets(), 80);
        let traffic = way.host(&pair).stats(IFACE)?.rules[0].traffic;
        assert_eq!(traffic.passed, Count { packets: 80, bytes: 80 * 1042 }, "{way:?}");
        assert_eq!(traffic.dropped, Count { packets: 40, bytes: 40 * 1042 }, "{way:?}");
    }
    Ok(())
}

#[test]
fn jumbo_frames_are_charged_in_full() -> Result<()> {
    for (way, hook) in
        [(Way::Ingress, Hook::Xdp), (Way::Ingress, Hook::Tc), (Way::Egress, Hook::Tc)]
    {
        let pair = Pair::new()?;
        for host in [&pair.client, &pair.server] {
            host.run(&format!("ip link set {IFACE} mtu 9000"))?;
        }
        let (host, name) = (way.host(&pair), format!("{hook:?}").to_lowercase());
        way.attach(host, IFACE, &format!("--hook {name} --proto udp --rate 1kB/h --burst 91kB"))?;
        let receiver = Receiver::bind(&pair.server, PORT)?;
        sender(&pair)?.frame_size(9014).burst(30)?;
        assert_eq!(receiver.finish()?.bytes(), 90_140, "{way:?} {hook:?}");
        let stats = host.stats(IFACE)?;
        assert_eq!((stats.hook, stats.rules[0].traffic.passed.bytes), (hook, 90_140));
    }
    Ok(())
}

/// Checks that TCP through a router gets about 1,000 full frames a second, and no more.
fn tcp_gets_its_rate(way: Way, rule: &str, offloads: &str) -> Result<()> {
    let Route { client, router, server } = Route::new()?;
    for host in [&client, &router, &server] {
        let features = format!("tso {offloads} gso {offloads} gro {offloads}");
        host.run(&format!("ethtool -K {IFACE} {features}"))?;
    }
    let host = if way == Way::Ingress { &server } else { &router };
    way.attach(host, IFACE, &format!("--hook tc --per total {rule}"))?;
    unless_stalled(|_| {
        let (sink, start) = (Sink::listen(&server, PORT)?, Instant::now());
        let transfer = Transfer::start(&client, (SERVER, PORT), "cubic")?;
        std::thread::sleep(Duration::from_secs(3));
        let (frames, seconds) = (sink.bytes() as f64 / MSS, start.elapsed().as_secs_f64());
        // The default burst with its slack, and one aggregate.
        let ceiling = 1000.0 * seconds + 275.0 + 45.0;
        ensure!((800.0 * seconds..=ceiling).contains(&frames), "{frames} frames in {seconds} s");
        transfer.stop()
    })
}

#[test]
fn tcp_gets_its_rate_through_a_policer_with_offloads_on_and_off() -> Result<()> {
    let rates = ["--rate 1514kB/s", "--rate 1000pps"];
    let cases = rates.into_iter().flat_map(|rate| [(rate, "on"), (rate, "off")]);
    let cases = cases.flat_map(|case| WAYS.map(|way| (way, case)));
    together(cases, |(way, (rule, offloads))| tcp_gets_its_rate(way, rule, offloads))
}

#[test]
#[ignore = "needs fq"]
fn tcp_gets_its_rate_through_a_queue_in_bytes_and_in_packets() -> Result<()> {
    let cases = [(Way::Ingress, "1000pps"), (Way::Egress, "1514kB/s")];
    together(cases, |(way, rate)| {
        tcp_gets_its_rate(way, &format!("--over delay --rate {rate}"), "on")
    })
}
