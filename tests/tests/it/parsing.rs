//! No way round: however a packet is wrapped or cut up, it is charged to the right key.

use anyhow::Result;
use shaper::kernel::{Pick, RigHook};
use shaper_tests::{
    headers::{
        AUTHENTICATION, DESTINATION_OPTIONS, HOP_BY_HOP, ROUTING, extension, fragment, ipv4_options,
    },
    packet::{self, Flags, ethernet, mpls, pppoe, qinq, udp, vlan},
    rig::{Offer, load, one_rule, rule},
};

const HOOKS: [RigHook; 2] = [RigHook::Xdp, RigHook::TcIngress];
const ONE_PACKET: &str = "rate = '1packet/h'";

fn v4(port: u16) -> Vec<u8> {
    udp(&format!("10.0.0.1:{port}"), "10.0.0.2:9000", 100)
}

fn v6(port: u16) -> Vec<u8> {
    udp(&format!("[fd00::1]:{port}"), "[fd00::2]:9000", 100)
}

type Wrap = fn(&[u8]) -> Vec<u8>;

const AROUND_IP: [(&str, Wrap); 8] = [
    ("VLAN", |frame| vlan(frame, 7)),
    ("QinQ", |frame| qinq(frame, 7, 8)),
    ("two 802.1Q tags", |frame| vlan(&vlan(frame, 7), 8)),
    ("PPPoE", pppoe),
    ("PPPoE in QinQ", |frame| qinq(&pppoe(frame), 7, 8)),
    ("MPLS", |frame| mpls(frame, &[100])),
    ("three MPLS labels in a VLAN", |frame| vlan(&mpls(frame, &[100, 200, 300]), 7)),
    ("a first fragment", |frame| fragment(frame, 1, 0)),
];
const INSIDE_IPV4: [(&str, Wrap); 2] = [
    ("an option", |frame| ipv4_options(frame, 1)),
    ("40 bytes of options", |frame| ipv4_options(frame, 10)),
];
const INSIDE_IPV6: [(&str, Wrap); 5] = [
    ("hop-by-hop options", |frame| extension(frame, HOP_BY_HOP, 8)),
    ("a routing header", |frame| extension(frame, ROUTING, 40)),
    ("an authentication header", |frame| extension(frame, AUTHENTICATION, 24)),
    ("long destination options", |frame| extension(frame, DESTINATION_OPTIONS, 512)),
    ("a chain of four", |frame| {
        let kinds = [DESTINATION_OPTIONS, ROUTING, DESTINATION_OPTIONS, HOP_BY_HOP];
        kinds.into_iter().fold(frame.to_vec(), |frame, kind| extension(&frame, kind, 16))
    }),
];

#[test]
fn a_wrapped_packet_shares_the_bucket_of_the_plain_one() -> Result<()> {
    for hook in HOOKS {
        let rig = load(hook, &rule(ONE_PACKET))?;
        for (plain, inside) in [v4, v6].into_iter().zip([&INSIDE_IPV4[..], &INSIDE_IPV6]) {
            for ((name, wrap), port) in AROUND_IP.iter().chain(inside).zip(4000..) {
                assert!(
                    rig.passes(&wrap(&plain(port)))?,
                    "{hook:?}: {name} has no bucket of its own"
                );
                assert!(!rig.passes(&plain(port))?, "{hook:?}: {name} was charged to another key");
            }
        }
        assert_eq!(rig.stats()?.unparsed.packets, 0);
    }
    Ok(())
}

#[test]
fn every_part_of_the_five_tuple_makes_another_flow() -> Result<()> {
    let rig = one_rule(ONE_PACKET)?;
    let frames = [
        v4(4000),
        v4(4001),
        udp("10.0.0.3:4000", "10.0.0.2:9000", 100),
        udp("10.0.0.1:4000", "10.0.0.3:9000", 100),
        udp("10.0.0.1:4000", "10.0.0.2:9001", 100),
        udp("10.0.0.2:9000", "10.0.0.1:4000", 100),
        packet::tcp("10.0.0.1:4000", "10.0.0.2:9000", Flags::Ack, 100),
        v6(4000),
    ];
    for frame in &frames {
        assert_eq!(rig.admitted(frame, 3)?, 1, "{frame:02x?}");
    }
    let flows = rig.flows(Pick::All)?;
    assert_eq!(flows.len(), frames.len());
    let flow = flows.iter().find(|flow| flow.key.sport == Some(4001)).expect("the second flow");
    assert_eq!(
        (flow.key.src, flow.key.dst),
        ("10.0.0.1/32".parse().ok(), "10.0.0.2/32".parse().ok())
    );
    assert_eq!((flow.key.proto, flow.key.dport), (Some(17), Some(9000)));
    assert_eq!((flow.traffic.passed.bytes, flow.traffic.dropped.bytes), (100, 200));
    Ok(())
}

#[test]
fn later_fragments_are_charged_to_the_first_ones_flow() -> Result<()> {
    for hook in HOOKS {
        let rig = load(hook, &rule("dport = [9000]; rate = '3packets/h'"))?;
        for plain in [v4, v6] {
            assert!(rig.passes(&fragment(&plain(4000), 77, 0))?);
            assert!(rig.passes(&fragment(&plain(1111), 77, 64))?);
            assert!(rig.passes(&fragment(&plain(2222), 77, 128))?);
            assert!(!rig.passes(&fragment(&plain(3333), 77, 192))?, "{hook:?}");
            assert!(!rig.passes(&plain(4000))?, "{hook:?}");
            assert!(rig.passes(&plain(1111))?, "{hook:?}: payload was read as ports");
        }
    }
    Ok(())
}

#[test]
fn a_later_fragment_cannot_leave_its_limit() -> Result<()> {
    const NEXT_HEADER: usize = packet::ETHERNET + 40;
    let rig = load(HOOKS[0], &rule("proto = ['udp']; dport = [9000]; rate = '0'"))?;
    let mut disguised = fragment(&v6(4000), 7, 64);
    disguised[NEXT_HEADER] = 59;
    assert!(!rig.passes(&fragment(&v6(4000), 7, 0))? && !rig.passes(&disguised)?);

    let elsewhere = packet::udp("10.0.0.1:4000", "10.0.0.2:53", 100);
    assert!(!rig.passes(&fragment(&v4(4000), 7, 0))?);
    assert!(rig.passes(&fragment(&elsewhere, 7, 0))?);
    assert!(!rig.passes(&fragment(&v4(4000), 7, 64))?, "a second first fragment renamed the rest");
    Ok(())
}

#[test]
fn more_tags_than_are_followed_do_not_hide_a_new_connection() -> Result<()> {
    let rig = load(HOOKS[0], &rule("per = 'total'; rate = '1conn/h'"))?;
    let syn = packet::tcp("10.0.0.1:4000", "10.0.0.2:443", packet::Flags::Syn, 60);
    assert_eq!(rig.admitted(&(0..20).fold(syn, |frame, _| packet::vlan(&frame, 0)), 5)?, 1);
    Ok(())
}

#[test]
fn unknown_ports_match_a_limit_and_never_an_allow() -> Result<()> {
    let limits =
        rule("name = 'open'; dport = [9000]; allow = true") + &rule("dport = [53]; rate = '0'");
    let endless = (0..60).fold(v6(4000), |frame, _| extension(&frame, DESTINATION_OPTIONS, 8));
    for hook in HOOKS {
        let rig = load(hook, &limits)?;
        assert!(rig.passes(&v4(4000))? && rig.passes(&v6(4000))?);
        for (name, frame) in [
            ("an IPv4 fragment with no first", fragment(&v4(4000), 5, 64)),
            ("an IPv6 fragment with no first", fragment(&v6(4000), 5, 64)),
            ("IPv4 cut within its ports", v4(4000)[..36].to_vec()),
            ("IPv6 cut within its ports", v6(4000)[..56].to_vec()),
            ("more extension headers than are followed", endless.clone()),
        ] {
            assert!(!rig.passes(&frame)?, "{hook:?}: {name}");
        }
        assert!(rig.passes(&packet::ping("10.0.0.1", "10.0.0.2", 100))?, "ICMP has no ports");
    }
    Ok(())
}

#[test]
fn a_source_that_rotates_within_its_prefix_keeps_one_bucket() -> Result<()> {
    let from = |source: &str| {
        let to = if source.starts_with('[') { "[fd00::2]:9000" } else { "10.0.0.2:9000" };
        udp(&format!("{source}:4000"), to, 100)
    };
    for (keys, groups) in [
        (
            "",
            [
                ["[2001:db8:0:1::1]", "[2001:db8:0:1:ffff::9]"],
                ["[2001:db8:0:2::1]", "[2001:db8:0:2::2]"],
            ],
        ),
        (
            "prefix6 = 47",
            [["[2001:db8:2::1]", "[2001:db8:3:ff::1]"], ["[2001:db8:4::1]", "[2001:db8:5::1]"]],
        ),
        ("prefix4 = 23", [["10.1.2.1", "10.1.3.255"], ["10.1.4.0", "10.1.5.9"]]),
    ] {
        let rig = one_rule(&format!("per = 'src'; {ONE_PACKET}; {keys}"))?;
        for [first, second] in groups {
            assert!(rig.passes(&from(first))?, "{first}");
            assert!(!rig.passes(&from(second))?, "{second}");
        }
    }
    Ok(())
}

#[test]
fn frames_with_no_ip_header_share_one_key_under_limits_that_match_everything() -> Result<()> {
    let limits = rule("rate = '2packets/h'") + &rule("name = 'dns'; dport = [53]; rate = '0'");
    let rig = load(RigHook::Xdp, &limits)?;
    let frames = [
        ethernet(0x88b5, &[1; 50]),
        v4(4000)[..30].to_vec(),
        v6(4000)[..40].to_vec(),
        vlan(&ethernet(0x88b6, &[2; 50]), 7),
    ];
    let verdicts: Vec<_> = frames.iter().map(|frame| rig.passes(frame)).collect::<Result<_>>()?;
    assert_eq!(verdicts, [true, true, false, false]);
    assert_eq!(rig.stats()?.unparsed.packets, 4);
    assert!(rig.passes(&v4(4000))?);
    Ok(())
}

#[test]
fn a_jumbo_frame_in_several_buffers_is_charged_in_full() -> Result<()> {
    let rig = one_rule("rate = '20kB/h'")?;
    assert_eq!(rig.admitted(&udp("10.0.0.1:4000", "10.0.0.2:9000", 9014), 3)?, 2);
    assert_eq!(rig.stats()?.total.passed.bytes, 2 * 9014);
    Ok(())
}
