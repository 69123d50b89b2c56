//! No lock-out: what keeps a link alive passes on budgets of its own.

use anyhow::Result;
use shaper_tests::{
    IFACE, Pair, SERVER, SERVER6, assert_near,
    headers::{HOP_BY_HOP, extension},
    packet::{ETHERNET, ethernet, ip, ping, udp, vlan},
    rig::{Offer, Stream, ms, one_rule},
    udp::Sender,
    wait_for,
};

/// Bytes a second.
const BUDGET: f64 = 128_000.0 / 8.0;

fn padded(start: &[u8]) -> Vec<u8> {
    [start, &[0; 46][start.len()..]].concat()
}

fn arp() -> Vec<u8> {
    ethernet(0x0806, &padded(&[0, 1, 8, 0, 6, 4, 0, 1]))
}

fn to_bridges(mut frame: Vec<u8>, last: u8) -> Vec<u8> {
    frame[..6].copy_from_slice(&[0x01, 0x80, 0xc2, 0, 0, last]);
    frame
}

/// Each but ARP, as it is on the wire.
fn control_frames() -> Vec<(&'static str, Vec<u8>)> {
    let with_hops = |mut frame: Vec<u8>, hops| {
        let offset = if frame[ETHERNET] >> 4 == 4 { 8 } else { 7 };
        frame[ETHERNET + offset] = hops;
        frame
    };
    let v4 = |to, protocol, start: &[u8], hops| {
        with_hops(ip("10.0.0.1", to, protocol, &padded(start)), hops)
    };
    let v6 = |to, protocol, start: &[u8], hops| {
        with_hops(ip("fe80::1", to, protocol, &padded(start)), hops)
    };
    vec![
        ("neighbour solicitation", v6("ff02::1:ff00:2", 58, &[135], 255)),
        ("router advertisement", v6("ff02::1", 58, &[134], 255)),
        ("IGMP", v4("224.0.0.1", 2, &[0x11], 1)),
        ("MLD", extension(&v6("ff02::16", 58, &[143], 1), HOP_BY_HOP, 8)),
        ("DHCP", udp("10.0.0.1:67", "255.255.255.255:68", 320)),
        ("DHCPv6", udp("[fe80::1]:547", "[fe80::2]:546", 160)),
        ("LACP", to_bridges(ethernet(0x8809, &padded(&[1, 1])), 2)),
        ("STP", to_bridges(ethernet(38, &padded(&[0x42, 0x42, 3])), 0)),
        ("LLDP", to_bridges(ethernet(0x88cc, &padded(&[2, 7])), 0x0e)),
        ("PPPoE discovery", ethernet(0x8863, &padded(&[0x11, 9]))),
        ("PPP echo", ethernet(0x8864, &padded(&[0x11, 0, 0, 1, 0, 10, 0xc0, 0x21, 9]))),
        ("VRRP", v4("224.0.0.18", 112, &[0x31], 255)),
        ("OSPF", v4("224.0.0.5", 89, &[2, 1], 1)),
        ("OSPFv3 in a VLAN", vlan(&v6("ff02::5", 89, &[3, 1], 1), 7)),
        ("fragmentation needed", v4("10.0.0.2", 1, &[3, 4], 60)),
        ("packet too big", v6("fd00::2", 58, &[2], 60)),
    ]
}

#[test]
fn each_passes_under_a_rate_of_zero_at_128_kilobits_a_second() -> Result<()> {
    let rig = one_rule("rate = '0'")?;
    for ((name, frame), turn) in control_frames().into_iter().chain([("ARP", arp())]).zip(0..) {
        let (start, length) = (ms(10_000 * turn), frame.len() as f64);
        rig.set_time(start);
        assert!(rig.admitted(&frame, 5000)? > 0, "{name} is locked out");
        let stream = Stream { frame, per_second: 1.5 * BUDGET / length };
        let fates = rig.play(&[stream], start..start + ms(1000))?;
        assert_near(name, fates[0].passed() as f64 * length, BUDGET, 0.05);
    }
    let stats = rig.stats()?;
    assert_eq!(stats.protected, stats.total.passed);
    Ok(())
}

#[test]
fn a_flood_of_one_leaves_the_others_their_budgets_and_is_ordinary_traffic() -> Result<()> {
    let rig = one_rule("per = 'total'; rate = '100packets/h'")?;
    let passed = rig.admitted(&arp(), 5000)?;
    let stats = rig.stats()?;
    assert_eq!(passed, stats.protected.packets + 100);
    assert_eq!(stats.rules[0].traffic.passed.packets, 100);
    for (name, frame) in control_frames() {
        assert!(rig.passes(&frame)?, "{name}");
    }
    for frame in [
        ping("10.0.0.1", "10.0.0.2", 98),
        ping("fd00::1", "fd00::2", 118),
        udp("10.0.0.1:67", "10.0.0.2:53", 99),
    ] {
        assert!(!rig.passes(&frame)?, "{frame:02x?} is not control traffic");
    }
    Ok(())
}

#[test]
fn neighbours_resolve_under_a_rate_of_zero() -> Result<()> {
    let Pair { client, server } = Pair::new()?;
    server.shaper(&format!("attach --iface {IFACE} --rate 0"))?;
    for host in [&client, &server] {
        host.run(&format!("ip neighbour flush dev {IFACE} nud all"))?;
    }
    for address in [SERVER.into(), std::net::IpAddr::from(SERVER6)] {
        let sender = Sender::new(&client, (address, 9000))?;
        wait_for("the neighbour", || {
            sender.burst(1)?;
            Ok(client.run(&format!("ip neighbour show {address}"))?.contains("REACHABLE"))
        })?;
    }
    assert!(server.stats(IFACE)?.total.dropped.packets >= 2);
    Ok(())
}
