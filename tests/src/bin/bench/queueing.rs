//! TCP through shaper and through the kernel's own limiters, beyond a router. It needs fq, netem,
//! cake and `tc police`, so it runs in a guest.
//!
//! Rows are named like `20mbit-30ms-cubic-tbf` and `ping-20mbit-cake`.

use std::{collections::HashMap, fs, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use shaper_tests::{
    Host, IFACE, SERVER,
    report::{Table, median, verdict},
    route::Route,
    tcp::{Sink, Transfer},
    udp::Receiver,
};

use crate::{Options, tcp::PAYLOAD};

const MEGABITS: [u32; 2] = [20, 100];
/// The round trip that the targets are set for.
const LONG: Duration = Duration::from_millis(30);
const SHORT: Duration = Duration::from_millis(1);
const PORT: u16 = 5201;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Limiter {
    Tbf,
    Htb,
    Cake,
    DelayEgress,
    DelayIngress,
    Police,
    Nftables,
    Drop,
}

impl Limiter {
    /// In both lists, a row of shaper's follows those that it is judged by.
    const QUEUES: [Self; 5] =
        [Self::Tbf, Self::Htb, Self::Cake, Self::DelayEgress, Self::DelayIngress];
    const POLICERS: [Self; 3] = [Self::Police, Self::Nftables, Self::Drop];

    /// Its part of a row's name, and its label.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Tbf => ("tbf", "tbf"),
            Self::Htb => ("htb", "htb with fq_codel"),
            Self::Cake => ("cake", "cake"),
            Self::DelayEgress => ("delay-egress", "**shaper** `delay`, egress"),
            Self::DelayIngress => ("delay-ingress", "**shaper** `delay`, ingress"),
            Self::Police => ("police", "tc police"),
            Self::Nftables => ("nftables", "nftables"),
            Self::Drop => ("drop", "**shaper** `drop`"),
        }
    }

    /// Queues stand on the router's egress and policers on the server's ingress. Where a limiter
    /// has no default, it gets shaper's: a queue of 100 ms, or a burst of 250 ms.
    fn install(self, Route { router, server, .. }: &Route, megabits: u32) -> Result<()> {
        let (rate, bytes) = (format!("{megabits}mbit"), megabits * 125_000);
        let attach = format!("attach --iface {IFACE} --per total --rate {rate}");
        let root = format!("tc qdisc add dev {IFACE} root");
        match self {
            Self::Tbf => router.run(&format!("{root} tbf rate {rate} burst 32k latency 100ms")),
            Self::Htb => {
                router.run(&format!("{root} handle 1: htb default 1"))?;
                let class = format!("classid 1:1 htb rate {rate} burst 32k cburst 32k");
                router.run(&format!("tc class add dev {IFACE} parent 1: {class}"))?;
                router.run(&format!("tc qdisc add dev {IFACE} parent 1:1 fq_codel"))
            }
            Self::Cake => router.run(&format!("{root} cake bandwidth {rate}")),
            Self::DelayEgress => {
                router.shaper(&format!("{attach} --over delay --direction egress"))
            }
            Self::DelayIngress => server.shaper(&format!("{attach} --over delay")),
            Self::Police => {
                server.run(&format!("tc qdisc add dev {IFACE} ingress"))?;
                let police = format!("police rate {rate} burst {} mtu 128k drop", bytes / 4);
                server.run(&format!("tc filter add dev {IFACE} ingress matchall action {police}"))
            }
            Self::Nftables => {
                let rules = format!(
                    "table netdev limiter {{
                       chain in {{
                         type filter hook ingress device {IFACE} priority 0
                         limit rate over {bytes} bytes/second drop
                       }}
                     }}\n"
                );
                server.write("limiter.nft", rules)?;
                server.run("nft -f limiter.nft")
            }
            Self::Drop => server.shaper(&attach),
        }
        .map(drop)
    }

    fn remove(self, Route { router, server, .. }: &Route) -> Result<()> {
        match self {
            Self::Tbf | Self::Htb | Self::Cake => {
                router.run(&format!("tc qdisc del dev {IFACE} root"))
            }
            Self::DelayEgress => router.shaper(&format!("detach --iface {IFACE}")),
            Self::DelayIngress | Self::Drop => server.shaper(&format!("detach --iface {IFACE}")),
            Self::Police => server.run(&format!("tc qdisc del dev {IFACE} ingress")),
            Self::Nftables => server.run("nft delete table netdev limiter"),
        }
        .map(drop)
    }
}

pub fn run(options: &Options) -> Result<()> {
    // One route serves every row, since making one is slow under emulation.
    let route = Route::new()?;
    route.client.sysctl("net/ipv4/tcp_ecn", "1")?;
    route.client.sysctl("net/ipv4/tcp_no_metrics_save", "1")?;
    // This keeps packet timestamps switched on. Else each ping makes the kernel patch its own code
    // under traffic, which can crash an emulated guest.
    let _stamping = Receiver::bind(&route.server, PORT)?;
    for round_trip in [LONG, SHORT] {
        route.set_round_trip(round_trip)?;
        throughput(options, &route, round_trip)?;
    }
    route.set_round_trip(LONG)?;
    latency(options, &route)
}

fn throughput(options: &Options, route: &Route, round_trip: Duration) -> Result<()> {
    let millis = round_trip.as_millis();
    let mut table = Table::new(
        &format!("One TCP flow with ECN through a router, {millis} ms round trip"),
        &["Limit", "Sender", "Limiter", "Share of the rate's payload", "Retransmitted", "Target"],
    );
    for (megabits, congestion) in MEGABITS.into_iter().flat_map(|m| [(m, "cubic"), (m, "bbr")]) {
        let mut under_nftables = None;
        for limiter in Limiter::QUEUES.into_iter().chain(Limiter::POLICERS) {
            let (name, label) = limiter.names();
            if !options.wants(&format!("{megabits}mbit-{millis}ms-{congestion}-{name}")) {
                continue;
            }
            let (settle, time) = match limiter {
                _ if options.quick => (1.0, 2.0),
                // A policer's burst comes and goes, and so does CUBIC's window, over seconds.
                Limiter::Police | Limiter::Nftables | Limiter::Drop => (1.5, 13.5),
                _ => (1.5, 4.5),
            };
            limiter.install(route, megabits)?;
            let (sink, before) = (Sink::listen(&route.server, PORT)?, segments(&route.client)?);
            let transfer = Transfer::start(&route.client, (SERVER, PORT), congestion)?;
            // Goodput leaves out slow start and the first burst. Retransmissions count them.
            thread::sleep(Duration::from_secs_f64(settle));
            let goodput = sink.goodput(Duration::from_secs_f64(time));
            let share = goodput / (f64::from(megabits) * 1e6 * PAYLOAD);
            let after = segments(&route.client)?;
            let resent = (after.resent - before.resent) / (after.all - before.all);
            transfer.stop()?;
            limiter.remove(route)?;

            let target = match (limiter, under_nftables) {
                _ if round_trip != LONG => String::new(),
                (Limiter::DelayEgress | Limiter::DelayIngress, _) => {
                    verdict("98%, under 0.1% retransmitted", share >= 0.98 && resent < 0.001)
                }
                (Limiter::Drop, Some(theirs)) if congestion == "cubic" => verdict(
                    "95%, a quarter of nftables' retransmissions",
                    share >= 0.95 && resent <= theirs / 4.0,
                ),
                (Limiter::Drop, _) => verdict("95%", share >= 0.95),
                _ => String::new(),
            };
            if limiter == Limiter::Nftables {
                under_nftables = Some(resent);
            }
            table.row(&[
                format!("{megabits} Mbit/s"),
                congestion.to_uppercase(),
                label.into(),
                format!("{:.1}%", share * 100.0),
                format!("{:.2}%", resent * 100.0),
                target,
            ]);
        }
    }
    Ok(())
}

struct Segments {
    all: f64,
    resent: f64,
}

/// The TCP segments that a host has sent.
fn segments(host: &Host) -> Result<Segments> {
    let snmp = host.enter(|| fs::read_to_string("/proc/thread-self/net/snmp"))?;
    let mut lines = snmp.lines().filter(|line| line.starts_with("Tcp:")).map(str::split_whitespace);
    let (names, values) = lines.next().zip(lines.next()).context("no TCP counters")?;
    let counters: HashMap<_, _> = names.zip(values).collect();
    let (resent, new): (f64, f64) =
        (counters["RetransSegs"].parse()?, counters["OutSegs"].parse()?);
    Ok(Segments { all: resent + new, resent })
}

fn latency(options: &Options, route: &Route) -> Result<()> {
    let mut table = Table::new(
        "What a ping gains beside 8 CUBIC flows that fill the limit, 30 ms round trip",
        &["Limit", "Limiter", "Median", "99th percentile", "Lost", "Target"],
    );
    let count = if options.quick { 200 } else { 500 };
    for megabits in MEGABITS {
        let mut under_cake = 0.0;
        for limiter in Limiter::QUEUES {
            let (name, label) = limiter.names();
            if !options.wants(&format!("ping-{megabits}mbit-{name}")) {
                continue;
            }
            limiter.install(route, megabits)?;
            let idle = median(ping(&route.client, 30)?);
            let _sink = Sink::listen(&route.server, PORT)?;
            let start = |_| Transfer::start(&route.client, (SERVER, PORT), "cubic");
            let transfers = (0..8).map(start).collect::<Result<Vec<_>>>()?;
            thread::sleep(Duration::from_secs(1));
            let times = ping(&route.client, count)?;
            transfers.into_iter().try_for_each(Transfer::stop)?;
            limiter.remove(route)?;

            let tail = times[(times.len() * 99).div_ceil(100) - 1] - idle;
            if limiter == Limiter::Cake {
                under_cake = tail;
            }
            let target = match limiter {
                Limiter::DelayEgress | Limiter::DelayIngress => {
                    verdict("under 2 ms, or as under cake", tail < 2.0 || tail <= under_cake)
                }
                _ => String::new(),
            };
            let lost = count - times.len();
            table.row(&[
                format!("{megabits} Mbit/s"),
                label.into(),
                format!("{:.1} ms", median(times) - idle),
                format!("{tail:.1} ms"),
                format!("{lost} of {count}"),
                target,
            ]);
        }
    }
    Ok(())
}

/// The round trips of the pings that came back, in milliseconds and in ascending order.
fn ping(client: &Host, count: usize) -> Result<Vec<f64>> {
    let output = client.run(&format!("ping -n -i 0.01 -c {count} {SERVER}"))?;
    let time = |line: &str| line.split_once("time=")?.1.strip_suffix(" ms")?.parse().ok();
    let mut times: Vec<f64> = output.lines().filter_map(time).collect();
    ensure!(!times.is_empty(), "no times in the output of ping: {output}");
    times.sort_by(f64::total_cmp);
    Ok(times)
}
