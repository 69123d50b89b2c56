//! The guarantees on real traffic, judged by what a receiver got.

use std::{
    net::Ipv4Addr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Instant,
};

use anyhow::Result;
use shaper::snapshot::InterfaceStats;
use shaper_tests::{
    Host, IFACE, PATIENCE, Pair, SERVER, assert_near, join, on_cpus, packet,
    rig::ms,
    udp::{Receiver, Sender},
    wait_for,
    wire::Wire,
};

fn each_flow_gets_its_burst_and_its_rate(hook: &str) -> Result<()> {
    let Pair { client, server } = Pair::new()?;
    server.shaper(&format!("attach --iface {IFACE} --rate 3mbps --burst 24mbit --hook {hook}"))?;
    let (receiver, mut running) = (Receiver::bind(&server, 9000)?, Vec::new());
    for rate in [1e6, 12e6, 12e6] {
        running.push(Sender::new(&client, (SERVER, 9000))?.start(rate, ms(4000)));
    }
    let sent: Vec<_> = running.into_iter().map(join).collect::<Result<_>>()?;
    let received = receiver.finish()?;

    assert_eq!(received.from_port(sent[0].port).packets(), sent[0].packets, "the polite flow");
    for greedy in &sent[1..] {
        let got = received.from_port(greedy.port);
        assert_near("a greedy flow's bits", got.bits(), 24e6 + 3e6 * got.seconds(), 0.01);
    }
    let lost = sent.iter().map(|sent| sent.bytes).sum::<u64>() - received.bytes();
    assert_eq!(server.stats(IFACE)?.total.dropped.bytes, lost);
    Ok(())
}

#[test]
fn each_flow_gets_its_burst_and_its_rate_in_xdp() -> Result<()> {
    each_flow_gets_its_burst_and_its_rate("xdp")
}

#[test]
fn each_flow_gets_its_burst_and_its_rate_in_tc() -> Result<()> {
    each_flow_gets_its_burst_and_its_rate("tc")
}

/// The offender's rate goes back and forth between these, in packets a second.
const RATES: [f64; 2] = [1000.0, 1500.0];
const BURST: f64 = 1000.0;
const OFFENDER: u16 = 4001;
const POLITE: u16 = 4002;
const BLOCKED: u16 = 4003;

/// Every second version has another rate, and another rule ahead of the rest.
fn rules(version: usize) -> String {
    let extra = "[[interface.rule]]\nname = 'extra'\ndport = [53]\nrate = '1mbit'";
    let (rate, extra) = (RATES[version % 2], ["", extra][version % 2]);
    format!(
        "[[interface]]\nname = '{IFACE}'\nmax-flows = 16384\n{extra}
         [[interface.rule]]\nname = 'blocked'\nsport = [{BLOCKED}]\nrate = '0'
         [[interface.rule]]\nname = 'hosts'\nper = 'src'\nrate = '{rate}pps'\nburst = '{BURST}packets'
         [[interface.rule]]\nname = 'link'\nper = 'total'\nrate = '100gbit'\n"
    )
}

/// The frames of one core that the veth took.
#[derive(Default)]
struct Offered {
    all: u64,
    polite: u64,
    arp: u64,
}

/// Floods from random sources, with an offender in it, and a little of everything else.
fn send_everything(client: &Host, cpu: usize, stop: &AtomicBool) -> Result<Offered> {
    let wire = Wire::open(client, IFACE)?;
    let from = |host, port| packet::udp(&format!("10.0.0.{host}:{port}"), "10.0.0.2:9000", 100);
    let (offender, polite, blocked) = (from(11, OFFENDER), from(12, POLITE), from(13, BLOCKED));
    // The receiver takes a tag of 0 for none.
    let disguised = packet::vlan(&offender, 0);
    let arp = packet::ethernet(0x0806, &[0; 46]);
    let mut spoofed = packet::udp("10.128.0.0:4000", "10.0.0.2:9", 60);
    let mut random = fastrand::Rng::with_seed(cpu as u64);

    let (mut offered, start) = (Offered::default(), Instant::now());
    let mut send = |frame: &[u8]| {
        let taken = u64::from(wire.send(frame)?);
        offered.all += taken;
        anyhow::Ok(taken)
    };
    let (mut next_polite, mut polite_sent, mut arp_sent) = (start, 0, 0);
    while !stop.load(Relaxed) && start.elapsed() < PATIENCE {
        if Instant::now() >= next_polite {
            next_polite = Instant::now() + ms(20);
            polite_sent += send(&polite)?;
            arp_sent += send(&arp)?;
        }
        for frame in [&offender, &disguised, &blocked] {
            send(frame)?;
        }
        for _ in 0..30 {
            packet::set_source(&mut spoofed, Ipv4Addr::from(0x0a80_0000 | random.u32(..1 << 23)));
            send(&spoofed)?;
        }
    }
    Ok(Offered { polite: polite_sent, arp: arp_sent, ..offered })
}

fn counters(stats: &InterfaceStats) -> Vec<u64> {
    let lasting = stats.rules.iter().filter(|rule| rule.name != "extra").map(|rule| rule.traffic);
    lasting.chain([stats.total]).flat_map(|t| [t.passed.packets, t.dropped.packets]).collect()
}

fn keep_changing_the_rules(server: &Host) -> Result<()> {
    let (start, mut before) = (Instant::now(), counters(&server.stats(IFACE)?));
    for version in (1..).take_while(|&version| version <= 10 || start.elapsed() < ms(5000)) {
        server.write("rules.toml", rules(version))?;
        server.shaper("apply rules.toml")?;
        let now = counters(&server.stats(IFACE)?);
        anyhow::ensure!(
            now.iter().zip(&before).all(|(now, before)| now >= before),
            "{before:?} fell to {now:?}"
        );
        before = now;
    }
    Ok(())
}

#[test]
fn all_hold_while_two_cores_flood_and_the_rules_change() -> Result<()> {
    let Pair { client, server } = Pair::with_queues(2)?;
    // Now the client sends nothing of its own, and every packet can be accounted for.
    client.sysctl("net/ipv6/conf/all/disable_ipv6", "1")?;
    server.write("rules.toml", rules(0))?;
    server.shaper("apply rules.toml")?;
    let (receiver, stop) = (Receiver::bind(&server, 9000)?, AtomicBool::new(false));
    let offered = thread::scope(|scope| {
        let senders = scope.spawn(|| on_cpus(2, |cpu| send_everything(&client, cpu, &stop)));
        let changed = keep_changing_the_rules(&server);
        stop.store(true, Relaxed);
        changed.and(senders.join().expect("the senders"))
    })?;
    let sum = |part: fn(&Offered) -> u64| offered.iter().map(part).sum::<u64>();
    let seen = |stats: InterfaceStats| stats.total.passed.packets + stats.total.dropped.packets;
    wait_for("the last packets", || Ok(seen(server.stats(IFACE)?) >= sum(|core| core.all)))?;
    let (received, stats) = (receiver.finish()?, server.stats(IFACE)?);

    // Ceiling and slack, with no way round by a tag and no new burst from a change.
    let offender = received.from_port(OFFENDER);
    let (passed, seconds) = (offender.packets() as f64, offender.seconds());
    assert!(passed <= BURST * 1.1 + RATES[1] * (seconds + 0.02) + 1.0, "{passed} in {seconds} s");
    // Floor, for the offender and for a flow within its rate.
    assert!(passed >= BURST * 0.9 + RATES[0] * seconds * 0.95, "only {passed} in {seconds} s");
    assert_eq!(received.from_port(POLITE).packets(), sum(|core| core.polite));
    // Floods: the table stays within its size, and the overflow is owned up to.
    let table = stats.flow_table.expect("a flow table");
    assert!(table.keys <= table.capacity, "{table:?}");
    assert!(stats.rules.iter().any(|rule| rule.untracked.packets > 0));
    // No lock-out.
    assert_eq!(stats.protected.packets, sum(|core| core.arp));
    // Changes are atomic: no packet slipped through between two sets of rules.
    assert_eq!(received.from_port(BLOCKED).packets(), 0);
    // Counters are exact.
    assert_eq!(seen(stats), sum(|core| core.all));
    Ok(())
}
