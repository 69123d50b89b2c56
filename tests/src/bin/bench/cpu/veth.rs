//! shaper beside nftables and hashlimit, on real packets.
//!
//! Veth does the receiver's work on the sender's CPU, so the time to send a packet holds all of it.
//! Each limiter allows a source one packet an hour, and what it passes is dropped right behind it.
//! Its baseline is the same hook giving the same verdict with no limiter.

use std::time::Instant;

use anyhow::Result;
use aya::{Ebpf, programs::XdpMode};
use shaper_tests::{
    IFACE, Pair, packet,
    report::{Table, verdict},
    wire::Wire,
};

use super::{
    Rounds,
    driver::{FLOOD, FLOOD_ONSET, Load, TABLE, introduce, xdp_program, yardsticks},
    short,
    traffic::IN_TURN,
};
use crate::Options;

/// The most that hashlimit takes.
const HASHLIMIT_TABLE: u32 = 1 << 20;

struct Lane {
    pair: Pair,
    wire: Wire,
    load: Load,
    program: Option<Ebpf>,
}

impl Lane {
    fn new(sources: u32) -> Result<Self> {
        let pair = Pair::new()?;
        let wire = Wire::open(&pair.client, IFACE)?;
        Ok(Self { pair, wire, load: Load::plain(sources), program: None })
    }

    /// nftables at its earliest hook: `rule`, and then a drop.
    fn nftables(self, rule: &str) -> Result<Self> {
        let rules = format!(
            "table netdev bench {{
               set sources {{ type ipv4_addr; size {TABLE}; flags dynamic, timeout; timeout 10m; }}
               chain in {{ type filter hook ingress device {IFACE} priority 0; policy drop; {rule} }}
             }}\n"
        );
        self.pair.server.write("rules.nft", rules)?;
        self.pair.server.run("nft -f rules.nft")?;
        Ok(self)
    }

    fn iptables(self, matches: &str) -> Result<Self> {
        self.pair.server.run("iptables -t raw -P PREROUTING DROP")?;
        self.pair.server.run(&format!("iptables -t raw -A PREROUTING {matches} -j DROP"))?;
        Ok(self)
    }

    fn xdp(mut self, name: &str) -> Result<Self> {
        let program = xdp_program(self.program.insert(yardsticks(None)?), name)?;
        self.pair.server.enter(|| program.attach(IFACE, XdpMode::Driver))?;
        self.nftables("")
    }

    fn shaper(self) -> Result<Self> {
        let rule = format!("--per src --rate 1packet/h --max-flows {TABLE} --hook xdp");
        self.pair.server.shaper(&format!("attach --iface {IFACE} {rule}"))?;
        self.nftables("")
    }

    /// Nanoseconds a packet.
    fn send(&mut self, packets: u32) -> Result<f64> {
        let start = Instant::now();
        for _ in 0..packets {
            packet::set_source(&mut self.load.frame, self.load.traffic.next_packet().0.into());
            self.wire.send(&self.load.frame)?;
        }
        Ok(start.elapsed().as_nanos() as f64 / f64::from(packets))
    }
}

/// Each limiter with its baseline.
fn lanes(sources: u32) -> Result<[[Lane; 2]; 3]> {
    let lane = || Lane::new(sources);
    let hashlimit = format!(
        "-m hashlimit --hashlimit-name bench --hashlimit-mode srcip --hashlimit-above 1/hour \
         --hashlimit-burst 1 --hashlimit-htable-size {HASHLIMIT_TABLE} \
         --hashlimit-htable-max {HASHLIMIT_TABLE}"
    );
    let meter = "update @sources { ip saddr limit rate over 1/hour burst 1 packets } drop;";
    Ok([
        [lane()?.shaper()?, lane()?.xdp(if sources == FLOOD { "xdp_empty" } else { "xdp_drop" })?],
        [lane()?.nftables(meter)?, lane()?.nftables("drop;")?],
        [lane()?.iptables(&hashlimit)?, lane()?.iptables("")?],
    ])
}

/// A limiter's cost over its baseline, and in all.
fn race(options: &Options, mut lanes: [Lane; 2]) -> Result<(f64, f64)> {
    let (sources, limiter) = (lanes[0].load.traffic.sources, &mut lanes[0]);
    if sources == FLOOD {
        limiter.send(FLOOD_ONSET)?;
    } else {
        let order = std::mem::replace(&mut limiter.load.traffic.order, IN_TURN);
        introduce(sources, || limiter.send(1).map(drop))?;
        limiter.load.traffic.order = order;
    }
    // Short turns cancel the most noise, and the baseline's must not thin a flood out to a trickle.
    // All of a flood's turns together still fit hashlimit's table.
    let rounds = if options.quick { 31 } else { 151 };
    let turns = [5000, if sources == FLOOD { 2000 } else { 5000 }];
    let rounds = Rounds::take(rounds, 2, |index| lanes[index].send(turns[index]))?;
    Ok((rounds.over(0, 1), rounds.total(0)))
}

pub fn run(options: &Options) -> Result<()> {
    let mut table = Table::new(
        "Over veth, in ns a packet over a plain drop (in brackets, with the sender and the veth)",
        &["Sources", "shaper", "nftables", "hashlimit", "Target"],
    );
    for sources in [1, 100_000, FLOOD] {
        let name = format!("veth-{}", short(sources));
        if !options.wants(&name) {
            continue;
        }
        let races = lanes(sources)?.into_iter().map(|lanes| race(options, lanes));
        let costs: Vec<_> = races.collect::<Result<_>>()?;
        let cell = |at: usize| format!("{:.0} ({:.0})", costs[at].0, costs[at].1);
        let target = verdict("half of each", costs[0].0 * 2.0 <= costs[1].0.min(costs[2].0));
        table.row(&[name, cell(0), cell(1), cell(2), target]);
    }
    Ok(())
}
