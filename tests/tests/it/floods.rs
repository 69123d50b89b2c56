//! More keys than the table holds, arriving faster than they can be given buckets.

use std::{collections::HashMap, net::Ipv4Addr, time::Duration};

use anyhow::Result;
use fastrand::Rng;
use shaper::{
    kernel::{Pick, Rig, RigHook},
    rules::DEFAULT_MAX_FLOWS,
};
use shaper_tests::{
    assert_near,
    packet::{self, Flags},
    rig::{Offer, load, ms, one_rule, rule},
};

/// Sends single packets from any source.
struct Sources<'a> {
    rig: &'a Rig,
    frame: Vec<u8>,
    random: Rng,
}

impl<'a> Sources<'a> {
    fn new(rig: &'a Rig) -> Self {
        let frame = packet::udp("10.0.0.1:4000", "192.0.2.1:9000", 60);
        Self { rig, frame, random: Rng::with_seed(4) }
    }

    fn send(&mut self, source: Ipv4Addr) -> Result<bool> {
        // No limiter reads the checksum, and leaving it saves most of this test's time.
        self.frame[packet::ETHERNET + 12..][..4].copy_from_slice(&source.octets());
        self.rig.passes(&self.frame)
    }

    /// From any of the 16 million addresses of 10.0.0.0/8. Returns how many passed.
    fn flood(&mut self, packets: u32) -> Result<u32> {
        let one = |_| {
            let source = 0x0a00_0000 | self.random.u32(..1 << 24);
            self.send(source.into()).map(u32::from)
        };
        (0..packets).map(one).sum()
    }
}

#[test]
fn below_the_limits_every_key_has_a_bucket_and_is_listed() -> Result<()> {
    const KEYS: u32 = 150_000;
    let rig = one_rule("per = 'src'; rate = '1packet/h'")?;
    let mut sources = Sources::new(&rig);
    for round in 0..2 {
        for key in 0..KEYS {
            // 95,000 new keys a second.
            rig.set_time(Duration::from_nanos(10_526) * (round * KEYS + key));
            assert_eq!(sources.send((0x0a00_0000 + key).into())?, round == 0, "key {key}");
        }
    }
    let stats = rig.stats()?;
    let table = stats.flow_table.expect("a flow table");
    assert_eq!(
        (table.keys, table.flooded, stats.rules[0].untracked.packets),
        (KEYS.into(), false, 0)
    );
    let flows = rig.flows(Pick::All)?;
    assert_eq!(flows.len(), KEYS as usize);
    assert!(flows.iter().all(|f| (f.traffic.passed.packets, f.traffic.dropped.packets) == (1, 1)));
    Ok(())
}

/// A second of calm, then five of 300,000 random sources a second, under 100 packets a second.
fn bystanders_and_offenders_amid_a_flood(max_flows: u32) -> Result<()> {
    const CALM: u64 = 1000;
    const END: u64 = 6000;
    const EACH: u8 = 200;
    let limits = format!("max-flows = {max_flows}\n{}", rule("per = 'src'; rate = '100pps'"));
    let rig = load(RigHook::Xdp, &limits)?;
    let mut sources = Sources::new(&rig);
    let address = |group, member| Ipv4Addr::new(172, 16, group, member);
    let (slow, conforming, new_offender, known_offender) = (1, 2, 3, address(4, 0));

    let (mut known_passed, mut conforming_sent, mut conforming_lost) = (0, 0, 0);
    let mut caught = [false; EACH as usize];
    for now in 0..END {
        rig.set_time(ms(now));
        if now >= CALM {
            sources.flood(300)?;
        }
        known_passed += u32::from(sources.send(known_offender)? && now >= CALM);
        for member in 0..EACH {
            let own_time = now + u64::from(member) * 5;
            if own_time % 1000 == 999 {
                assert!(sources.send(address(slow, member))?);
            }
            // At half the rate. Every second one starts only in the flood.
            if own_time % 20 == 0 && (member % 2 == 0 || now > 2 * CALM) {
                conforming_sent += 1;
                conforming_lost += u32::from(!sources.send(address(conforming, member))?);
            }
            // 1,000 packets at ten times the rate, some starting when the table is long full.
            let start = CALM + 200 + u64::from(member) * 18;
            if (start..start + 1000).contains(&now) && !caught[usize::from(member)] {
                caught[usize::from(member)] = !sources.send(address(new_offender, member))?;
            }
        }
    }

    assert_near("the known offender", known_passed.into(), (END - CALM) as f64 / 10.0, 0.05);
    let caught = caught.iter().filter(|&&caught| caught).count();
    assert!(caught * 100 >= usize::from(EACH) * 99, "{caught} of {EACH} new offenders were caught");
    assert!(
        conforming_lost * 1000 < conforming_sent,
        "{conforming_lost} of {conforming_sent} lost"
    );

    let flows = rig.flows(Pick::All)?;
    let passed: HashMap<_, _> =
        flows.iter().filter_map(|f| Some((f.key.src?.addr(), f.traffic.passed.packets))).collect();
    for member in 0..EACH {
        let packets = passed.get(&address(slow, member).into());
        assert_eq!(packets, Some(&(END / 1000)), "slow key {member} lost its bucket");
    }
    let stats = rig.stats()?;
    let table = stats.flow_table.expect("a flow table");
    assert!(table.flooded && stats.rules[0].untracked.packets > 0, "stats hides the flood");
    assert!(table.keys <= table.capacity && flows.len() <= max_flows as usize, "{table:?}");
    Ok(())
}

#[test]
fn the_default_table_tells_bystanders_from_offenders_amid_a_flood() -> Result<()> {
    bystanders_and_offenders_amid_a_flood(DEFAULT_MAX_FLOWS)
}

#[test]
fn a_small_table_tells_bystanders_from_offenders_amid_a_flood() -> Result<()> {
    bystanders_and_offenders_amid_a_flood(4096)
}

#[test]
fn keys_with_no_bucket_still_meet_the_shared_limits() -> Result<()> {
    let own = rule("per = 'src'; rate = '100pps'");
    let shared = rule("name = 'link'; per = 'total'; rate = '10000pps'; burst = '1000packets'");
    let rig = load(RigHook::Xdp, &format!("max-flows = 1024\n{own}{shared}"))?;
    let (mut sources, mut passed) = (Sources::new(&rig), 0);
    for step in 0..=25 {
        rig.set_time(ms(20 * step));
        passed += sources.flood(6000)?;
    }
    assert_near("packets", passed.into(), 1000.0 + 5000.0, 0.001);
    Ok(())
}

#[test]
fn amid_a_syn_flood_an_offender_is_caught_and_a_repeated_syn_is_still_free() -> Result<()> {
    let rig = one_rule("per = 'src'; rate = '1conn/h'")?;
    let syn = |from: &str| packet::tcp(from, "192.0.2.1:443", Flags::Syn, 60);
    assert!(rig.passes(&syn("172.16.0.1:4000"))?);
    let mut sources = Sources { frame: syn("10.0.0.1:4000"), ..Sources::new(&rig) };
    assert!(sources.flood(150_000)? > 149_000);
    assert!(rig.stats()?.flow_table.expect("a flow table").flooded);

    assert!(rig.passes(&syn("172.16.0.1:4000"))?);
    assert!(!rig.passes(&syn("172.16.0.1:4001"))?);
    assert_eq!(rig.admitted(&syn("172.16.0.3:4000"), 1000)?, 1000);
    let offer = |port| rig.passes(&syn(&format!("172.16.0.2:{port}"))).map(u32::from);
    (1..1000).map(offer).sum::<Result<u32>>()?;
    assert_eq!((1000..1100).map(offer).sum::<Result<u32>>()?, 0);
    Ok(())
}

#[test]
fn a_rate_of_zero_refuses_a_flood_too() -> Result<()> {
    let rig =
        load(RigHook::Xdp, &format!("max-flows = 1024\n{}", rule("per = 'src'; rate = '0'")))?;
    assert_eq!(Sources::new(&rig).flood(100_000)?, 0);
    Ok(())
}

#[test]
fn after_a_flood_new_keys_get_buckets_again() -> Result<()> {
    let rig =
        load(RigHook::Xdp, &format!("max-flows = 4096\n{}", rule("per = 'src'; rate = '100pps'")))?;
    let mut sources = Sources::new(&rig);
    for now in 0..200 {
        rig.set_time(ms(now));
        sources.flood(500)?;
    }
    for member in 0..200 {
        rig.set_time(ms(120_000 + 20 * u64::from(member)));
        let passed =
            (0..30).map(|_| sources.send(Ipv4Addr::new(172, 16, 0, member)).map(u32::from));
        assert_eq!(passed.sum::<Result<u32>>()?, 25, "key {member}");
    }
    assert!(!rig.stats()?.flow_table.expect("a flow table").flooded);
    Ok(())
}
