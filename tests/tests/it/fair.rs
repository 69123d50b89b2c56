//! A `total` rate shared max-min fairly.

use std::{ops::Range, time::Duration};

use anyhow::Result;
use shaper_tests::{
    IFACE, Pair, SERVER, assert_near, join, packet,
    rig::{Fate, Offer, Stream, ms, one_rule},
    tcp::{Sink, Transfer},
    udp::{Receiver, Sender},
};

const FRAME: usize = 1500;
const LINK: &str = "per = 'total'; rate = '100mbit'";

fn senders(megabits: &[f64]) -> Vec<Stream> {
    let sender = |(index, &rate): (usize, _)| {
        let source = format!("10.1.{}.{}:4000", index / 256, index % 256);
        Stream::megabits(packet::udp(&source, "10.0.0.2:9000", FRAME), rate)
    };
    megabits.iter().enumerate().map(sender).collect()
}

fn megabits(fate: &Fate, time: Range<Duration>) -> f64 {
    let seconds = (time.end - time.start).as_secs_f64();
    (fate.passed_in(time) * FRAME as u64 * 8) as f64 / seconds / 1e6
}

/// No stretch of time lets out more than the default burst, its slack, the rate and a packet.
fn assert_ceiling(fates: &[Fate]) {
    let mut departures: Vec<_> = fates.iter().flat_map(|fate| &fate.departures).collect();
    departures.sort();
    let (rate, mut excess, mut last) = (100e6 / 8.0, 0.0_f64, Duration::ZERO);
    for &time in departures {
        excess = (excess - rate * (time - last).as_secs_f64()).max(0.0) + FRAME as f64;
        assert!(excess <= rate * 0.25 * 1.1 + FRAME as f64, "{excess} bytes over at {time:?}");
        last = time;
    }
}

#[test]
fn the_modest_sender_loses_nothing_and_the_greedy_split_the_rest() -> Result<()> {
    let rig = one_rule(&format!("{LINK}; fair = 'src'"))?;
    let fates = rig.play(&senders(&[5.0, 60.0, 200.0, 1000.0]), ms(0)..ms(3000))?;
    assert!(fates[0].dropped * 100 < fates[0].passed(), "the modest one lost {}", fates[0].dropped);
    for fate in &fates[1..] {
        assert_near("a greedy sender", megabits(fate, ms(1000)..ms(3000)), 31.7, 0.05);
    }
    assert_ceiling(&fates);
    Ok(())
}

#[test]
fn shares_settle_within_a_second_of_a_sender_starting_or_stopping() -> Result<()> {
    let rig = one_rule(&format!("{LINK}; fair = 'flow'"))?;
    let (all, mut history) = (senders(&[150.0, 300.0, 60.0, 120.0]), Vec::new());
    for (count, phase) in [1, 2, 4, 2, 1].into_iter().zip(0..) {
        let start = ms(2000 * phase);
        let fates = rig.play(&all[..count], start..start + ms(2000))?;
        for fate in &fates {
            let got = megabits(fate, start + ms(1000)..start + ms(2000));
            assert_near(
                &format!("one of {count} in phase {phase}"),
                got,
                100.0 / count as f64,
                0.05,
            );
        }
        history.extend(fates);
    }
    assert_ceiling(&history);
    Ok(())
}

#[test]
fn a_thousand_greedy_senders_get_equal_shares() -> Result<()> {
    let rig = one_rule(&format!("{LINK}; fair = 'src'"))?;
    let rates: Vec<_> = (0..1000).map(|index| 0.2 + f64::from(index % 10) * 0.1).collect();
    let fates = rig.play(&senders(&rates), ms(0)..ms(8000))?;
    let shares: Vec<_> = fates.iter().map(|fate| megabits(fate, ms(1000)..ms(8000))).collect();
    let sum: f64 = shares.iter().sum();
    let jain = sum * sum / (1000.0 * shares.iter().map(|share| share * share).sum::<f64>());
    assert!(jain >= 0.99, "Jain's index is {jain}");
    assert_near("the total", sum, 100.0, 0.05);
    assert_ceiling(&fates);
    Ok(())
}

#[test]
fn many_flows_win_a_host_nothing() -> Result<()> {
    for (fair, crowded, lone) in [("src", "10.1.0.1", "10.2.0.1"), ("dst", "10.1.0.2", "10.2.0.2")]
    {
        let rig = one_rule(&format!("{LINK}; fair = '{fair}'"))?;
        let stream = |host: &str, port: u16, rate| {
            let (own, other) = (format!("{host}:{port}"), "10.0.0.9:9000");
            let (src, dst) = if fair == "src" { (&*own, other) } else { (other, &*own) };
            Stream::megabits(packet::udp(src, dst, FRAME), rate)
        };
        let crowd = (4000..4020).map(|port| stream(crowded, port, 10.0));
        let streams: Vec<_> = [stream(lone, 4000, 80.0)].into_iter().chain(crowd).collect();
        let fates = rig.play(&streams, ms(0)..ms(3000))?;
        assert_near(fair, megabits(&fates[0], ms(1000)..ms(3000)), 50.0, 0.05);
    }
    Ok(())
}

/// A tenth of the rates above, which two busy cores can still send evenly.
#[test]
fn the_receiver_gets_fair_shares() -> Result<()> {
    let Pair { client, server } = Pair::new()?;
    server.shaper(&format!("attach --iface {IFACE} --per total --fair flow --rate 10mbit"))?;
    let (receiver, mut running) = (Receiver::bind(&server, 9000)?, Vec::new());
    for rate in [0.5e6, 6e6, 20e6, 100e6] {
        running.push(Sender::new(&client, (SERVER, 9000))?.start(rate, ms(5000)));
    }
    let sent: Vec<_> = running.into_iter().map(join).collect::<Result<_>>()?;
    let received = receiver.finish()?;

    assert!(received.from_port(sent[0].port).packets() * 100 > sent[0].packets * 99);
    let settled = received.between(sent[3].start + ms(1000), sent[0].start + ms(5000));
    for greedy in &sent[1..] {
        let rate = settled.from_port(greedy.port).bits() / settled.seconds();
        assert_near("a greedy sender", rate, 3.17e6, 0.05);
    }
    assert!(received.bits() <= 10e6 * (received.seconds() + 0.25 * 1.1 + 0.02));
    Ok(())
}

#[test]
fn tcp_gets_its_share_beside_a_udp_flood() -> Result<()> {
    let Pair { client, server } = Pair::new()?;
    server.shaper(&format!("attach --iface {IFACE} --per total --fair flow --rate 20mbit"))?;
    let (sink, receiver) = (Sink::listen(&server, 80)?, Receiver::bind(&server, 9000)?);
    let flood = Sender::new(&client, (SERVER, 9000))?.start(100e6, ms(7500));
    let transfer = Transfer::start(&client, (SERVER, 80), "cubic")?;
    sink.goodput(ms(1000));
    let (goodput, share) = (sink.goodput(ms(6000)), 10e6 * 1448.0 / 1514.0);
    transfer.stop()?;
    assert!(join(flood)?.packets > 4 * receiver.finish()?.packets(), "the flood was not limited");
    assert!(goodput >= 0.8 * share, "TCP got {:.0}% of its share", 100.0 * goodput / share);
    Ok(())
}
