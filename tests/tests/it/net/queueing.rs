//! When delayed packets reach the receiver.

use std::{
    thread,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use shaper_tests::{
    IFACE, Pair, SERVER,
    stalls::{Stalls, unless_stalled},
    udp::{Received, Receiver, Sender},
    wait_for,
};

use super::{GAP, PACED, PORT, WAYS, Way, detach, is_paced, sender, state, together};

const MILLISECOND: Duration = Duration::from_millis(1);

fn sleep_until(time: SystemTime) {
    thread::sleep(time.duration_since(SystemTime::now()).unwrap_or_default());
}

fn collect(receiver: Receiver, packets: u64) -> Result<Received> {
    wait_for("the queue to empty", || Ok(receiver.so_far().packets() >= packets))?;
    receiver.finish()
}

/// Sends frames of one flow, each `(time, length)`, and checks that just those arrive that are due
/// at these times: never early, and late only by what the machine is. Times are in milliseconds.
fn leaves_at(way: Way, rule: &str, sends: &[(u32, usize)], due: &[u32]) -> Result<()> {
    let pair = way.limited(&format!("--proto udp --over delay {rule}"))?;
    // Under emulation the first packet is slow, so another flow sends it.
    let receiver = Receiver::bind(&pair.server, PORT)?;
    sender(&pair)?.burst(1)?;
    collect(receiver, 1)?;
    unless_stalled(|stalls| {
        let (receiver, mut sender) = (Receiver::bind(&pair.server, PORT)?, sender(&pair)?);
        let (start, mut port) = (SystemTime::now(), 0);
        for &(time, length) in sends {
            sleep_until(start + MILLISECOND * time);
            sender = sender.frame_size(length);
            port = sender.burst(1)?.port;
        }
        sleep_until(start + MILLISECOND * (due[due.len() - 1] + 300) + stalls.longest());
        let arrivals = receiver.finish()?.from_port(port).0;
        let times: Result<Vec<_>, _> =
            arrivals.iter().map(|a| a.time.duration_since(start)).collect();
        let (times, late) = (times?, MILLISECOND * 25 + stalls.longest() * 2);
        let on_time = |(time, due): (&Duration, &u32)| {
            let due = MILLISECOND * *due;
            (due.saturating_sub(MILLISECOND)..due + late).contains(time)
        };
        ensure!(
            times.len() == due.len() && times.iter().zip(due).all(on_time),
            "{rule}: packets arrived at {times:?}, and were due at {due:?} ms"
        );
        Ok(())
    })
}

#[test]
#[ignore = "needs fq"]
fn a_token_bucket_that_queues() -> Result<()> {
    let bucket = "--rate 5000B/s --burst 1000B";
    together(WAYS, |way| {
        let sends = [(0, 1000), (0, 1000), (300, 1000)];
        leaves_at(way, &format!("{bucket} --queue 1s"), &sends, &[0, 200, 400])?;
        let sends = [(0, 1000), (0, 500), (0, 500)];
        leaves_at(way, &format!("{bucket} --queue 100ms"), &sends, &[0, 100])
    })
}

#[test]
#[ignore = "needs fq"]
fn a_leaky_bucket_spaces_a_burst_and_drops_what_its_queue_cannot_hold() -> Result<()> {
    let due: Vec<_> = (0..=10).map(|place| place * 200).collect();
    together(WAYS, |way| leaves_at(way, "--rate 50packets/10s --queue 2s", &[(0, 100); 21], &due))
}

#[test]
#[ignore = "needs fq"]
fn with_no_queue_every_second_packet_of_a_slightly_fast_flow_passes() -> Result<()> {
    let sends: Vec<_> = (0..5).map(|place| (place * 400, 100)).collect();
    together(WAYS, |way| leaves_at(way, "--rate 2pps --queue 0", &sends, &[0, 800, 1600]))
}

#[test]
#[ignore = "needs fq"]
fn a_peak_spaces_the_burst_and_a_starting_fill_holds_the_first_packet() -> Result<()> {
    let peak = "--rate 2pps --burst 3packets --peak 10pps --queue 2s";
    leaves_at(Way::Egress, peak, &[(0, 100); 5], &[0, 100, 200, 500, 1000])?;
    let filled = "--rate 10pps --queue 1s --initial-queue 300ms";
    leaves_at(Way::Ingress, filled, &[(0, 100); 2], &[300, 400])
}

/// 12 Mbit/s for 2 s, 5 s of silence and 2 Mbit/s for 3 s come out as 3 Mbit/s for 10 s.
fn textbook(pair: &Pair, stalls: &Stalls) -> Result<()> {
    let second = Duration::from_secs(1);
    let (receiver, sender) = (Receiver::bind(&pair.server, PORT)?, sender(pair)?.frame_size(1500));
    let fast = sender.pace(12e6, second * 2)?;
    sleep_until(fast.start + second * 7);
    let sent = fast.packets + sender.pace(2e6, second * 3)?.packets;
    let received = collect(receiver, sent)?;
    ensure!(received.packets() == sent, "{} packets of {sent} arrived", received.packets());

    let start = received.0[0].time;
    let rate = |n| received.between(start + second * n, start + second * (n + 1)).bits() / 1e6;
    let rates: Vec<_> = (0..10).map(rate).collect();
    // A stall at the end of a second moves packets into the next.
    let tolerance = 0.02_f64.max(stalls.longest().as_secs_f64() + 0.01);
    println!("Mbit/s in each second: {rates:?}; longest stall {:?}", stalls.longest());
    ensure!(rates.iter().all(|rate| (rate / 3.0 - 1.0).abs() <= tolerance), "Mbit/s: {rates:?}");
    Ok(())
}

#[test]
#[ignore = "needs fq"]
fn the_textbook_leaky_bucket_gives_a_flat_rate_and_loses_nothing() -> Result<()> {
    together(WAYS, |way| {
        let pair = way.limited("--proto udp --rate 3mbps --over delay --queue 24mbit")?;
        unless_stalled(|stalls| textbook(&pair, stalls))?;
        let stats = way.host(&pair).stats(IFACE)?;
        ensure!(stats.total.dropped.packets == 0 && stats.queue_dropped == 0, "{stats:?}");
        Ok(())
    })
}

#[test]
#[ignore = "needs fq"]
fn the_highest_priority_waits_like_any_other() -> Result<()> {
    together(WAYS, |way| {
        let pair = way.limited(PACED)?;
        is_paced(&pair, sender(&pair)?.option(libc::SOL_SOCKET, libc::SO_PRIORITY, 7)?)
    })
}

#[test]
#[ignore = "needs fq"]
fn a_standing_queue_marks_packets_that_can_take_it() -> Result<()> {
    const ECT0: i32 = 2;
    together(WAYS, |way| {
        let pair = way.limited("--proto udp --rate 100pps --over delay --queue 1s")?;
        let receiver = Receiver::bind(&pair.server, PORT)?;
        let capable = || sender(&pair)?.option(libc::IPPROTO_IP, libc::IP_TOS, ECT0);
        let capable6 = Sender::new(&pair.client, (shaper_tests::SERVER6, PORT))?;
        let capable6 = capable6.option(libc::IPPROTO_IPV6, libc::IPV6_TCLASS, ECT0)?;
        // What the server's own stack counts, having checked the header's checksum.
        let marked = |counter: &str| -> Result<u64> {
            let line = pair.server.run(&format!("nstat -asz {counter}"))?;
            Ok(line.split_whitespace().nth(2).unwrap_or_default().parse()?)
        };
        capable()?.burst(2)?;
        sender(&pair)?.burst(90)?;
        wait_for("the packets", || Ok(receiver.so_far().packets() == 92))?;
        ensure!(marked("IpExtInCEPkts")? == 0, "a short queue or a plain flow was marked");

        capable()?.burst(90)?;
        capable6.burst(90)?;
        collect(receiver, 272)?;
        let (four, six) = (marked("IpExtInCEPkts")?, marked("Ip6InCEPkts")?);
        let counted = way.host(&pair).stats(IFACE)?.rules[0].marked.packets;
        ensure!(four > 0 && six > 0 && four + six == counted, "{four} + {six} marks of {counted}");
        Ok(())
    })
}

#[test]
#[ignore = "needs fq"]
fn a_sparse_flow_skips_a_shared_queue_and_is_charged() -> Result<()> {
    together(WAYS, |way| {
        let pair = way.limited("--proto udp --per total --rate 100kB/s --over delay --queue 3s")?;
        unless_stalled(|stalls| {
            let (receiver, bulk) = (Receiver::bind(&pair.server, PORT)?, sender(&pair)?);
            let first = bulk.burst(150)?;
            let sparse = sender(&pair)?.frame_size(100).pace(8000.0, Duration::from_secs(1))?;
            bulk.burst(1)?;
            let received = collect(receiver, 161)?;
            for (arrival, place) in received.from_port(sparse.port).0.iter().zip(0..) {
                let wait = arrival.time.duration_since(sparse.start + MILLISECOND * 100 * place)?;
                ensure!(wait < MILLISECOND * 50 + stalls.longest() * 2, "it waited {wait:?}");
            }
            let bulk = received.from_port(first.port);
            let end = bulk.0[150].time.duration_since(first.start)?;
            ensure!(end >= MILLISECOND * 1509, "151,000 bytes were sent before {end:?}");
            Ok(())
        })
    })
}

#[test]
#[ignore = "needs fq"]
fn a_flood_of_new_flows_gains_nothing_by_being_sparse() -> Result<()> {
    let pair =
        Way::Egress.limited("--proto udp --per total --rate 10kB/s --over delay --queue 1s")?;
    let senders = (0..150).map(|_| Sender::new(&pair.client, (SERVER, PORT)));
    let senders: Vec<_> = senders.collect::<Result<_>>()?;
    let (receiver, start) = (Receiver::bind(&pair.server, PORT)?, SystemTime::now());
    for sender in senders {
        sender.frame_size(200).burst(1)?;
    }
    let sending = start.elapsed()?;
    let passed = pair.client.stats(IFACE)?.rules[0].traffic.passed.packets;
    let received = collect(receiver, passed)?;
    // What one flow would get: the queue, the rate while it sends, and one packet.
    let most = 10_000.0 * (1.0 + sending.as_secs_f64()) + 200.0;
    ensure!((10_000.0..=most).contains(&(received.bytes() as f64)), "{passed} in {sending:?}");
    Ok(())
}

#[test]
#[ignore = "needs fq"]
fn queued_packets_keep_their_times_through_changes() -> Result<()> {
    together(WAYS, |way| {
        let pair = Pair::new()?;
        let (host, before) = (way.host(&pair), state(way.host(&pair))?);
        way.attach(host, IFACE, PACED)?;
        let receiver = Receiver::bind(&pair.server, PORT)?;
        let sent = sender(&pair)?.burst(100)?;
        host.shaper(&format!("set --iface {IFACE} --rate 1000pps --queue 10ms"))?;
        // This rule needs no queue at all.
        way.attach(host, IFACE, "--proto udp --rate 1gbit")?;
        for (arrival, place) in collect(receiver, 100)?.0.iter().zip(0..) {
            ensure!(arrival.time + MILLISECOND >= sent.start + GAP * place, "{place} came early");
        }
        detach(host)?;
        assert_eq!(state(host)?, before);
        Ok(())
    })
}

#[test]
#[ignore = "needs fq"]
fn a_cold_queue_starts_slowly_and_warms_up() -> Result<()> {
    // At 20 a second and a cold factor of 3, the gaps shrink from 150 ms to 50 over 10 packets.
    let due = [0, 145, 280, 405, 520, 625, 720, 805, 880, 945, 1000, 1050, 1100];
    leaves_at(Way::Egress, "--rate 20pps --warm-up 1s --queue 2s", &[(0, 100); 13], &due)
}
