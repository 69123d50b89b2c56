//! Many keys and many prefixes: what the tables that make them fast must not change.

use std::{
    fmt::Write,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use anyhow::Result;
use fastrand::Rng;
use ipnet::IpNet;
use shaper::{
    kernel::{Pick, Rig, RigClock, RigHook},
    rules::{Limits, Subscriber, Table, parse_limits},
};
use shaper_tests::{
    packet,
    rig::{Offer, load, ms, one_rule, rule},
};

/// More than the CPUs' caches hold.
const KEYS: u32 = 6000;

/// Sends one 100-byte packet from each of some keys, and returns how many passed.
fn round(rig: &Rig, keys: impl Iterator<Item = u32>) -> Result<u64> {
    let mut frame = packet::udp("10.0.0.1:4000", "192.0.2.1:9000", 100);
    keys.map(|key| {
        packet::set_source(&mut frame, (0x0a00_0000 + key).into());
        rig.passes(&frame).map(u64::from)
    })
    .sum()
}

fn crowded(keys: &str) -> Result<Rig> {
    let rig = one_rule(keys)?;
    round(&rig, 100..KEYS)?;
    Ok(rig)
}

#[test]
fn in_a_large_table_each_key_gets_its_burst_and_rate_and_exact_counters() -> Result<()> {
    let rig = crowded("per = 'src'; rate = '2kB/s'; burst = '20kB'")?;
    // 100 keys offer 10 kB/s each for 10 s, from 10 ms on.
    let mut passed = 0;
    for step in 1..=1000 {
        rig.set_time(ms(10 * step));
        passed += round(&rig, 0..100)?;
    }
    // 200 packets of burst, and 199.8 that the rate earned.
    assert_eq!(passed, 100 * 399);
    let flows = rig.flows(Pick::All)?;
    let counts = flows.iter().map(|flow| (flow.traffic.passed.bytes, flow.traffic.dropped.packets));
    assert_eq!(counts.filter(|&counts| counts == (39_900, 601)).count(), 100);
    assert_eq!(flows.len() as u32, KEYS);
    Ok(())
}

#[test]
fn in_a_large_table_a_change_applies_at_once() -> Result<()> {
    let mut rig = crowded("per = 'src'; rate = '100bytes/min'; burst = '10kB'")?;
    let mut time = 0;
    let mut offer = |rig: &Rig, rounds| -> Result<u64> {
        let one = |_| {
            time += 20;
            rig.set_time(ms(time));
            round(rig, 0..10)
        };
        (0..rounds).map(one).sum()
    };
    assert_eq!(offer(&rig, 110)?, 10 * 100);
    rig.change(&parse_limits(&rule("per = 'src'; rate = '10kB/s'; burst = '1MB'"))?)?;
    assert_eq!(offer(&rig, 50)?, 10 * 50);
    rig.change(&parse_limits(&rule("per = 'src'; rate = '0'"))?)?;
    assert_eq!(offer(&rig, 5)?, 0);
    Ok(())
}

#[test]
fn in_a_large_table_a_packet_that_another_rule_refuses_is_not_charged() -> Result<()> {
    let limits = rule("name = 'own'; per = 'src'; rate = '1bytes/h'; burst = '10kB'")
        + &rule("name = 'shut'; per = 'total'; rate = '0'; dport = [1]");
    let rig = load(RigHook::Xdp, &limits)?;
    round(&rig, 100..KEYS)?;
    let refused = packet::udp("10.0.0.0:4000", "192.0.2.1:1", 100);
    let mut passed = 0;
    for step in 1..=150 {
        rig.set_time(ms(10 * step));
        assert!(!rig.passes(&refused)?);
        passed += round(&rig, 0..1)?;
    }
    assert_eq!(passed, 100);
    Ok(())
}

#[test]
fn in_a_large_table_slow_keys_get_their_rate_and_are_not_shown_as_idle() -> Result<()> {
    // Under the first, a key is refused for a minute on end; under the second, never.
    for (keys, expected) in [("burst = '200bytes'", 2 + 4), ("burst = '1MB'", 200)] {
        let rig = crowded(&format!("per = 'src'; rate = '100bytes/min'; {keys}"))?;
        let mut passed = 0;
        for step in 1..=200 {
            rig.set_time(ms(1300 * step));
            passed += round(&rig, 0..10)?;
            if step % 40 == 0 {
                let flows = rig.flows(Pick::All)?;
                let active = flows.iter().filter(|flow| flow.idle_seconds < Some(4.1));
                assert_eq!(active.count(), 10, "{keys}, step {step}");
            }
        }
        assert_eq!(passed, 10 * expected, "{keys}");
    }
    Ok(())
}

#[test]
fn in_a_full_table_a_key_that_sends_once_a_second_outlasts_changes_and_newcomers() -> Result<()> {
    const STEADY: u32 = 7000;
    let limits = Limits { max_flows: 8192, ..parse_limits(&rule("per = 'src'; rate = '1gbit'"))? };
    let mut rig = Rig::load(&limits, RigHook::Xdp, RigClock::Manual)?;
    for second in 1..=12 {
        rig.set_time(ms(1000 * second));
        round(&rig, 0..STEADY)?;
    }
    rig.change(&limits)?;
    // These take over vouchers, and the next look for places in the table.
    for time in [12_200, 12_300] {
        rig.set_time(ms(time));
        round(&rig, 10_000..10_500)?;
    }
    round(&rig, 20_000..25_000)?;
    rig.set_time(ms(13_000));
    round(&rig, 0..STEADY)?;
    let flows = rig.flows(Pick::All)?;
    let kept = flows.iter().filter(|flow| flow.traffic.passed.packets == 13);
    assert_eq!(kept.count() as u32, STEADY);
    Ok(())
}

/// Addresses that share their high bits often, so that prefixes nest and touch.
fn address(random: &mut Rng) -> IpAddr {
    let bits = random.u32(..) & *random.choice(&[0xc000_0fff, 0x0000_ffff, !0]).unwrap();
    let bits = if random.u8(..16) == 0 { !bits } else { bits };
    match random.bool() {
        true => Ipv4Addr::from(bits).into(),
        false => {
            Ipv6Addr::from(u128::from(bits) << *random.choice(&[0, 64, 64, 96]).unwrap()).into()
        }
    }
}

fn prefix(random: &mut Rng) -> IpNet {
    let address = address(random);
    let (usual, longest) = if address.is_ipv4() { (32, 32) } else { (64, 128) };
    let length = if random.u8(..4) == 0 { random.u8(2..=longest) } else { usual };
    IpNet::new_assert(address, length).trunc()
}

/// Addresses at and around the ends of the prefixes.
fn probes(prefixes: &[IpNet]) -> impl Iterator<Item = IpAddr> {
    let step = |address: IpAddr, by: i32| match address {
        IpAddr::V4(v4) => IpAddr::from(Ipv4Addr::from(v4.to_bits().wrapping_add_signed(by))),
        IpAddr::V6(v6) => Ipv6Addr::from(v6.to_bits().wrapping_add_signed(by.into())).into(),
    };
    prefixes.iter().flat_map(move |net| {
        [net.network(), net.broadcast(), step(net.network(), -1), step(net.broadcast(), 1)]
    })
}

fn from(source: IpAddr) -> Vec<u8> {
    let destination = if source.is_ipv4() { "192.0.2.1:9000" } else { "[2001:db8::1]:9000" };
    packet::udp(&std::net::SocketAddr::new(source, 4000).to_string(), destination, 100)
}

#[test]
fn an_address_list_matches_just_what_it_includes_and_does_not_exclude() -> Result<()> {
    for seed in 0..12 {
        let random = &mut Rng::with_seed(seed);
        let prefixes: Vec<_> = (0..random.usize(1..120)).map(|_| prefix(random)).collect();
        let (exclude, include) = prefixes.split_at(random.usize(..=prefixes.len()) / 2);
        let mut list = String::new();
        include.iter().try_for_each(|net| write!(list, "'{net}',"))?;
        exclude.iter().try_for_each(|net| write!(list, "'!{net}',"))?;
        let rig = one_rule(&format!("per = 'total'; rate = '0'; src = [{list}]"))?;
        for probe in probes(&prefixes) {
            let holds = |nets: &[IpNet]| nets.iter().any(|net| net.contains(&probe));
            assert_eq!(
                rig.passes(&from(probe))?,
                !holds(include) || holds(exclude),
                "seed {seed}, {probe}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_packet_goes_to_the_subscriber_with_the_longest_prefix() -> Result<()> {
    let random = &mut Rng::with_seed(1);
    let mut prefixes: Vec<_> = (0..1600).map(|_| prefix(random)).collect();
    prefixes.sort();
    prefixes.dedup();
    let mut limits = parse_limits(&rule("per = 'src'; rate = '1gbit'"))?;
    let limit = limits.rules[0].limit.as_mut().unwrap();
    let subscriber = |net: &IpNet| Subscriber {
        name: net.to_string(),
        addresses: vec![*net],
        rate: limit.rate,
        burst: None,
    };
    limit.table = Some(Arc::new(Table { subscribers: prefixes.iter().map(subscriber).collect() }));
    let rig = Rig::load(&limits, RigHook::Xdp, RigClock::Manual)?;

    let mut expected = std::collections::BTreeMap::new();
    for probe in probes(&prefixes) {
        assert!(rig.passes(&from(probe))?);
        let longest =
            prefixes.iter().filter(|net| net.contains(&probe)).max_by_key(|net| net.prefix_len());
        longest.into_iter().for_each(|net| *expected.entry(net.to_string()).or_insert(0) += 1);
    }
    let flows = rig.flows(Pick::All)?.into_iter().filter(|flow| flow.traffic.passed.packets != 0);
    let counted =
        flows.filter_map(|flow| Some((flow.key.subscriber?, flow.traffic.passed.packets)));
    assert!(counted.collect::<std::collections::BTreeMap<_, u64>>() == expected);
    Ok(())
}
