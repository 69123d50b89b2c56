//! What `delay` puts on an interface, and what `detach` leaves.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use shaper::net::{Needs, Net, Queue};
use shaper_tests::{Host, IFACE, Pair, stranger::Stranger};

use super::{PACED, TEN, Way, assert_refused, detach, is_paced, lone_host, sender, state};

fn qdiscs(host: &Host, kind: &str) -> Result<Vec<Value>> {
    let all: Vec<Value> = serde_json::from_str(&host.run("tc -json qdisc show")?)?;
    Ok(all.into_iter().filter(|qdisc| qdisc["kind"] == kind).collect())
}

fn tc(host: &Host, lines: &[&str]) -> Result<String> {
    let lines = lines.iter().map(|line| format!("qdisc add dev {IFACE} {line}\n"));
    host.write("qdiscs.tc", lines.collect::<String>())?;
    host.run("tc -batch qdiscs.tc")
}

/// Delays the client's egress, lets `look` see its fq qdiscs, and checks that all is put back.
fn round_trip(pair: &Pair, look: impl FnOnce(Vec<Value>)) -> Result<()> {
    let before = state(&pair.client)?;
    Way::Egress.attach(&pair.client, IFACE, PACED)?;
    look(qdiscs(&pair.client, "fq")?);
    is_paced(pair, sender(pair)?)?;
    pair.client.shaper(&format!("set --iface {IFACE} --queue 60s"))?;
    assert_eq!(pair.client.stats(IFACE)?.problems, [""; 0]);
    detach(&pair.client)?;
    // Children are listed in the order of a hash table.
    let sorted = |text: String| text.lines().map(str::to_owned).collect::<Vec<_>>();
    let [mut now, mut before] = [state(&pair.client)?, before].map(sorted);
    now.sort();
    before.sort();
    assert_eq!(now, before);
    pair.client.reach("10.0.0.2")
}

#[test]
fn delay_works_with_fq_and_is_refused_by_name_without() -> Result<()> {
    let has_fq = Host::new()?.run("tc qdisc add dev lo root fq").is_ok();
    for (direction, queues) in [("ingress", 1), ("egress", 1), ("egress", 4)] {
        let host = lone_host(queues)?;
        let rule = format!("--direction {direction} {PACED}");
        if has_fq {
            host.shaper(&format!("attach --iface {IFACE} {rule}"))?;
            assert_eq!(qdiscs(&host, "fq")?.len(), queues);
        } else {
            assert_refused(&host, &rule, "CONFIG_NET_SCH_FQ")?;
            assert_refused(&host, &rule, "drop")?;
        }
    }
    Ok(())
}

#[test]
fn delay_is_refused_over_the_operators_qdisc_and_drop_is_not() -> Result<()> {
    for lines in [
        &["root handle 1: htb"][..],
        &["root handle 1: mq", "parent 1:2 tbf rate 1gbit burst 1m latency 1s"],
    ] {
        let host = lone_host(2)?;
        tc(&host, lines)?;
        let (before, rule) = (state(&host)?, format!("--direction egress {PACED}"));
        assert_refused(&host, &rule, "tc qdisc del dev eth0 root")?;
        Way::Egress.attach(&host, IFACE, TEN)?;
        detach(&host)?;
        assert_eq!(state(&host)?, before);
    }
    Ok(())
}

#[test]
#[ignore = "needs fq"]
fn fq_is_sized_for_the_queue_and_goes_with_its_ifb_device() -> Result<()> {
    let host = lone_host(1)?;
    let before = state(&host)?;
    let rule = "--direction both --per total --rate 1000pps --over delay --queue 30s";
    host.shaper(&format!("attach --iface {IFACE} {rule}"))?;
    let fqs = qdiscs(&host, "fq")?;
    assert_eq!(fqs.len(), 2);
    for options in fqs.iter().map(|fq| &fq["options"]) {
        assert!(options["limit"].as_u64() >= Some(30_000), "{options}");
        assert!(options["flow_limit"].as_u64() >= Some(30_000), "{options}");
        assert!(options["horizon"].as_u64() >= Some(30_000_000), "{options}");
    }
    assert_eq!(host.run("ip -oneline address")?.matches("shaper").count(), 0);
    detach(&host)?;
    assert_eq!(state(&host)?, before);
    Ok(())
}

#[test]
#[ignore = "needs fq"]
fn each_queue_gets_an_fq_of_its_own() -> Result<()> {
    round_trip(&Pair::with_queues(4)?, |fqs| {
        assert_eq!(fqs.len(), 4);
        assert!(fqs.iter().all(|fq| fq["parent"].is_string()), "{fqs:?}");
    })
}

#[test]
#[ignore = "needs fq"]
fn the_operators_fq_is_enlarged_and_gets_its_parameters_back() -> Result<()> {
    let pair = Pair::new()?;
    tc(&pair.client, &["root handle 7: fq limit 50 flow_limit 5 quantum 4000 horizon_cap"])?;
    round_trip(&pair, |fqs| {
        assert_eq!(
            (&fqs[0]["handle"], &fqs[0]["options"]["quantum"]),
            (&"7:".into(), &4000.into())
        );
    })
}

#[test]
#[ignore = "needs fq"]
fn the_operators_mq_gets_its_own_and_its_default_children_back() -> Result<()> {
    let pair = Pair::with_queues(3)?;
    tc(&pair.client, &["root handle 1: mq", "parent 1:2 handle 7: fq flow_limit 5 quantum 4000"])?;
    round_trip(&pair, |fqs| assert_eq!(fqs.len(), 3))
}

#[test]
#[ignore = "needs fq"]
fn other_filters_see_a_packet_before_it_waits() -> Result<()> {
    let pair = Way::Ingress.limited(PACED)?;
    let server = &pair.server;
    let add = |stranger: Stranger| -> Result<String> {
        let path = stranger.pin(server)?;
        server.run(&format!("tc filter add dev {IFACE} ingress bpf direct-action pinned {path}"))
    };
    add(Stranger::TcContinue)?;
    is_paced(&pair, sender(&pair)?)?;
    add(Stranger::TcDrop)?;
    assert_eq!(super::arrivals(&pair, shaper_tests::SERVER, 1)?, 0);
    Ok(())
}

#[test]
#[ignore = "needs fq"]
fn what_a_killed_command_prepared_is_cleared_by_the_next() -> Result<()> {
    let queue = Some(Queue { packets: 1, longest_wait: Duration::from_secs(1) });
    let needs = Needs { ingress_queue: queue, egress_queue: queue, ..Needs::default() };
    for command in [format!("attach --iface {IFACE} {TEN}"), "detach --all".into()] {
        let host = lone_host(2)?;
        let before = state(&host)?;
        host.enter(|| {
            let mut net = Net::open()?;
            let link = net.link(IFACE)?;
            net.prepare(&link, &needs, None)
        })?;
        assert_eq!(qdiscs(&host, "fq")?.len(), 3);
        host.shaper(&command)?;
        assert_eq!(qdiscs(&host, "fq")?.len(), 0);
        detach(&host)?;
        assert_eq!(state(&host)?, before);
    }
    Ok(())
}
