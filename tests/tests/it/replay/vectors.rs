//! Token buckets, queues and windows, with figures from Go's x/time/rate, Bucket4j and Sentinel.

use shaper_tests::packet::Flags;

use super::*;

#[test]
fn a_bucket_admits_what_gos_does() -> Result<()> {
    let times = [0.0, 0.0, 0.0, 0.0, 200.0, 300.0, 400.0, 400.0, 400.0, 400.0, 900.0];
    let packets = times.into_iter().zip([2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 3]);
    assert_eq!(letters(&verdicts(&flow(packets), "--rate 10kB/s --burst 3kB")?), "PDPDPPPPDDP");
    assert_eq!(passes(&verdicts(&flow(even(0.0, 0.0, 15)), "--rate 1pps --burst 5packets")?), 5);
    let steady = verdicts(&flow(even(0.0, 2.0, 2500)), "--rate 100pps --burst 100packets")?;
    assert!((599..=601).contains(&passes(&steady)), "{}", passes(&steady));
    Ok(())
}

#[test]
fn a_bucket_can_start_empty() -> Result<()> {
    let pcap = flow([(0.0, 1), (97.0, 9), (97.0, 1), (100.0, 1), (100.0, 1)]);
    assert_eq!(letters(&verdicts(&pcap, "--rate 100kB/s --burst 10kB --initial 0")?), "DPDPD");
    Ok(())
}

#[test]
fn a_clock_that_steps_back_earns_nothing() -> Result<()> {
    let pcap = flow([5000.0, 5000.0, 1000.0, 3000.0, 5000.0, 6000.0, 6000.0].map(|time| (time, 1)));
    assert_eq!(letters(&verdicts(&pcap, "--rate 1pps --burst 2packets")?), "PPDDDPD");
    Ok(())
}

#[test]
fn the_tightest_of_several_rules_decides() -> Result<()> {
    let rules = r#"rule = [
        { name = "hour", rate = "700000packets/h" },
        { name = "minute", rate = "14500packets/min" },
        { name = "second", rate = "300pps", burst = "300packets" },
    ]"#;
    let verdicts =
        verdicts_under(&flow(even(0.0, 0.0, 1).chain(even(43_200_000.0, 0.0, 301))), rules)?;
    assert_eq!(passes(&verdicts[1..]), 300);
    let last =
        serde_json::json!({"packet": 302, "verdict": "drop", "rule": "second", "reason": "rate"});
    assert_eq!(verdicts[301], last);
    Ok(())
}

#[test]
fn a_rate_may_be_under_one_a_second() -> Result<()> {
    let pcap = flow(even(0.0, 0.0, 6).chain([(4999.0, 1), (5000.0, 1), (5000.0, 1)]));
    assert_eq!(letters(&verdicts(&pcap, "--rate 1packet/5s --burst 5packets")?), "PPPPPDDPD");
    Ok(())
}

#[test]
fn a_packet_above_the_burst_passes_from_a_full_bucket_on_debt() -> Result<()> {
    let pcap = flow([(0.0, 5), (299.0, 1), (300.0, 1), (300.0, 5)]);
    assert_eq!(letters(&verdicts(&pcap, "--rate 10kB/s --burst 3kB")?), "PDPD");
    Ok(())
}

#[test]
fn a_peak_spreads_a_burst_out() -> Result<()> {
    let left =
        departures(even(0.0, 0.1, 10_000), "--rate 10pps --burst 5000packets --peak 1000pps")?;
    assert!((990..=1020).contains(&left.len()), "{}", left.len());
    Ok(())
}

#[test]
fn only_the_start_of_a_connection_is_charged() -> Result<()> {
    let mut pcap = Pcap::new(ETHERNET);
    let mut send = |port, flags| {
        let frame = packet::tcp(&format!("10.1.0.1:{port}"), "10.0.0.2:443", flags, 60);
        pcap.add(Duration::ZERO, &frame, 60);
    };
    (1000..1200).for_each(|port| send(port, Flags::Syn));
    // An established connection, then a repeated SYN that was admitted and one that was not.
    (0..50).for_each(|_| send(999, Flags::Ack));
    [1000, 1199].into_iter().for_each(|port| send(port, Flags::Syn));
    let verdicts = verdicts(&pcap, "--per src --rate 10conn/s --burst 100conn --initial 10conn")?;
    assert_eq!(letters(&verdicts), "P".repeat(10) + &"D".repeat(190) + &"P".repeat(51) + "D");
    Ok(())
}

#[test]
fn a_refused_udp_flow_does_not_become_known() -> Result<()> {
    let mut pcap = Pcap::new(ETHERNET);
    // Flows 1 and 2 are learnt in the first 2 s, flow 3 takes the one token, and flow 4 is refused.
    for (time, source) in [(0, 1), (1, 2), (3, 3), (3, 4), (4, 4), (4, 3), (4, 2), (4, 1)] {
        pcap.add(Duration::from_secs(time), &from(source), 60);
    }
    assert_eq!(letters(&verdicts(&pcap, "--per total --rate 1conn/min")?), "PPPDDPPP");
    Ok(())
}

#[test]
fn a_flood_refused_by_its_own_limit_leaves_the_shared_one_to_others() -> Result<()> {
    let own = r#"{ name = "own", per = "src", rate = "100pps", burst = "10packets" }"#;
    let shared = r#"{ name = "shared", per = "total", rate = "250pps", burst = "30packets" }"#;
    let mut pcap = Pcap::new(ETHERNET);
    let polite = |index: &usize| index % 125 == 7;
    for index in 0..20_000 {
        pcap.add(millis(index as f64 / 10.0), &from(1 + u8::from(polite(&index))), UNIT);
    }
    let first = verdicts_under(&pcap, &format!("rule = [{own}, {shared}]"))?;
    assert!((0..20_000).filter(polite).all(|index| first[index]["verdict"] == "pass"));
    assert_eq!(passes(&first), 160 + 10 + 199);
    // The order of rules changes no verdict.
    assert_eq!(
        letters(&verdicts_under(&pcap, &format!("rule = [{shared}, {own}]"))?),
        letters(&first)
    );
    Ok(())
}

#[test]
fn allow_observe_overhead_and_exclusion_do_as_they_say() -> Result<()> {
    let mut pcap = Pcap::new(ETHERNET);
    [1, 1, 1, 2, 2, 2].into_iter().for_each(|source| pcap.add(Duration::ZERO, &from(source), UNIT));
    let limit = r#"per = "total", rate = "1kB/s", burst = "2kB""#;
    for (rules, expected) in [
        (format!("{{ {limit} }}"), "PPDDDD"),
        (format!(r#"{{ {limit} }}, {{ name = "a", src = "10.1.0.1", allow = true }}"#), "PPPPPD"),
        (format!(r#"{{ {limit}, src = "!10.1.0.2" }}"#), "PPDPPP"),
        (format!("{{ {limit}, overhead = 1 }}"), "PDDDDD"),
        (format!("{{ {limit}, observe = true }}"), "PPPPPP"),
        (format!("{{ {limit}, enabled = false }}"), "PPPPPP"),
        (format!("{{ {limit}, dport = 9001 }}"), "PPPPPP"),
    ] {
        assert_eq!(
            letters(&verdicts_under(&pcap, &format!("rule = [{rules}]"))?),
            expected,
            "{rules}"
        );
    }
    Ok(())
}

#[test]
fn a_window_admits_its_amount_in_each_interval() -> Result<()> {
    let pcap = flow(even(0.0, 0.0, 5).chain([(999.0, 1)]).chain(even(1000.0, 0.0, 6)));
    let verdicts = verdicts(&pcap, "--rate 5pps --window")?;
    assert_eq!(letters(&verdicts), "PPPPPDPPPPPD");
    assert_eq!(verdicts[5]["reason"], "window");
    Ok(())
}

#[test]
fn a_queue_keeps_the_times_of_gos_and_sentinels() -> Result<()> {
    const GO: &str = "--over delay --rate 10kB/s --burst 2kB";
    let left = departures([(0.0, 2), (0.0, 2), (300.0, 2)], &format!("{GO} --queue 1s"))?;
    assert_each_within(&left, &[0.0, 200.0, 400.0], 0.001);
    let left = departures([(0.0, 2), (0.0, 1), (0.0, 1)], &format!("{GO} --queue 100ms"))?;
    assert_each_within(&left, &[0.0, 100.0], 0.001);

    let left = departures(even(0.0, 0.0, 21), "--over delay --rate 50packets/10s --queue 2s")?;
    assert_each_within(&left, &even(0.0, 200.0, 11).map(|p| p.0).collect::<Vec<_>>(), 0.001);
    let verdicts = verdicts(&flow(even(0.0, 9.0, 100)), "--over delay --rate 100pps --queue 0")?;
    assert_eq!(letters(&verdicts), "PD".repeat(50));
    Ok(())
}

#[test]
fn the_textbook_leaky_bucket_gives_a_flat_rate() -> Result<()> {
    // 12 Mbit/s for 2 s, 5 s of silence, then 2 Mbit/s for 3 s.
    let offered = even(0.0, 2.0 / 3.0, 3000).chain(even(7000.0, 4.0, 750));
    let left = departures(offered.clone(), "--over delay --rate 3mbit --queue 24mbit")?;
    assert_eq!(left.len(), 3750);
    assert_each_within(&each_second(&left, 10), &[375.0; 10], 1.0);
    let longest = left.iter().zip(offered).map(|(left, (came, _))| left - came).fold(0.0, f64::max);
    assert_each_within(&[longest], &[6000.0], 3.0);
    Ok(())
}
