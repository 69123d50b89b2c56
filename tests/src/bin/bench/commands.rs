//! How long each command takes, from its start to its exit, at its usual size and at ten times that.

use std::{
    net::Ipv4Addr,
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use shaper_tests::{
    Host, IFACE, Outcome, Pair,
    capture::{ETHERNET, Pcap},
    packet,
    report::{Table, median, verdict},
    wire::Wire,
};

use crate::Options;

pub fn run(options: &Options) -> Result<()> {
    let mut bench =
        Bench { options, table: Table::new("Commands", &["Command", "Size", "Cost", "Target"]) };
    // A group runs if its name is asked for; `true` is the usual size, which the targets are for.
    type Group = fn(&mut Bench<'_>, bool) -> Result<()>;
    let groups: [(&str, Group); 6] = [
        ("attach", attach),
        ("rules", rules),
        ("lists", lists),
        ("tables", tables),
        ("flows", flows),
        ("replay", replay),
    ];
    for (_, group) in groups.into_iter().filter(|(name, _)| options.wants(name)) {
        group(&mut bench, true)?;
        if !options.quick {
            group(&mut bench, false)?;
        }
    }
    Ok(())
}

struct Bench<'a> {
    options: &'a Options,
    table: Table,
}

impl Bench<'_> {
    /// The median time of `command` in milliseconds, with `before` run untimed ahead of each round.
    fn time(&self, host: &Host, before: Option<&str>, command: &str) -> Result<f64> {
        let budget = Duration::from_secs(if self.options.quick { 1 } else { 3 });
        let (begun, mut times) = (Instant::now(), Vec::new());
        while times.len() < 3 || times.len() < 21 && begun.elapsed() < budget {
            before.map(|command| host.shaper(command)).transpose()?;
            let start = Instant::now();
            Outcome::of(host.shaper_command(command).stdout(Stdio::null()))?.success()?;
            times.push(start.elapsed().as_secs_f64() * 1e3);
        }
        Ok(median(times))
    }

    /// Times each command, with its label, what runs before it, and its target in milliseconds.
    fn rows(
        &mut self,
        host: &Host,
        size: &str,
        rows: &[(&str, Option<&str>, &str, Option<f64>)],
    ) -> Result<()> {
        for &(label, before, command, target) in rows {
            let ms = self.time(host, before, command)?;
            let target = target.map(|target| verdict(&format!("{target} ms"), ms < target));
            self.table.row(&[
                label.into(),
                size.into(),
                format!("{ms:.1} ms"),
                target.unwrap_or_default(),
            ]);
        }
        Ok(())
    }
}

fn attach(bench: &mut Bench<'_>, usual: bool) -> Result<()> {
    let pair = Pair::new()?;
    let flows = if usual { 262_144 } else { 2_621_440 };
    let size = format!("max-flows {flows}");
    let attach = &format!("attach -i {IFACE} --rate 3mbit --max-flows {flows}");
    let detach = "detach -i eth0";
    bench.rows(
        &pair.server,
        &size,
        &[
            ("`attach`", Some(detach), attach, usual.then_some(150.0)),
            ("`detach`", Some(attach), detach, None),
            ("`set`", Some(attach), "set -i eth0 --rate 5mbit", usual.then_some(50.0)),
            ("`disable`", Some(attach), "disable -i eth0", None),
            ("`confirm`", Some("set -i eth0 --rate 5mbit --for 1h"), "confirm", None),
        ],
    )?;
    pair.server.shaper(attach)?;
    let megabytes = kernel_memory(&pair.server)? / 1e6;
    let most = 64.0 + 0.128 * thread::available_parallelism()?.get() as f64;
    let target =
        if usual { verdict(&format!("{most:.1} MB"), megabytes < most) } else { String::new() };
    bench.table.row(&["kernel memory".into(), size, format!("{megabytes:.1} MB"), target]);
    Ok(())
}

/// The bytes that the kernel charges for the XDP program and its maps.
fn kernel_memory(host: &Host) -> Result<f64> {
    let json = |command: String| anyhow::Ok(serde_json::from_str::<Value>(&host.run(&command)?)?);
    let id = &json(format!("ip -json link show {IFACE}"))?[0]["xdp"]["prog"]["id"];
    let program = json(format!("bpftool --json prog show id {id}"))?;
    let maps = program["map_ids"].as_array().context("the program has no maps")?;
    let maps = maps.iter().map(|id| json(format!("bpftool --json map show id {id}")));
    let bytes = |object: Result<Value>| object?["bytes_memlock"].as_f64().context("no size");
    maps.chain([Ok(program.clone())]).map(bytes).sum()
}

fn rules(bench: &mut Bench<'_>, usual: bool) -> Result<()> {
    let (host, interfaces) = (Host::new()?, if usual { 1 } else { 10 });
    for number in 0..interfaces {
        host.run(&format!("ip link add eth{number} up type veth peer name peer{number}"))?;
    }
    for rate in [1, 2] {
        let rule = |port| {
            format!("{{ name = 'r{port}', dport = {port}, per = 'src', rate = '{rate}mbit' }},\n")
        };
        let rules: String = (1..=64).map(rule).collect();
        let section = |number| format!("[[interface]]\nname = 'eth{number}'\nrule = [\n{rules}]\n");
        host.write(&format!("{rate}.toml"), (0..interfaces).map(section).collect::<String>())?;
    }
    let target = |ms| usual.then_some(ms);
    bench.rows(
        &host,
        &format!("{interfaces} × 64 rules"),
        &[
            ("`check`", None, "check 1.toml", None),
            ("`apply`, new", Some("detach --all"), "apply 1.toml", target(250.0)),
            ("`apply`, changed", Some("apply 1.toml"), "apply 2.toml", target(250.0)),
            ("`apply`, unchanged", None, "apply 2.toml", None),
            ("`set`", None, "set -i eth0 --name r1 --rate 3mbit", target(50.0)),
            ("`show`", None, "show", None),
            ("`stats --json`", None, "stats --json", target(10.0)),
        ],
    )
}

/// The nth of many addresses, no two of which are neighbours.
fn address(nth: u32) -> Ipv4Addr {
    Ipv4Addr::from(0x6440_0000 + 3 * nth)
}

fn lists(bench: &mut Bench<'_>, usual: bool) -> Result<()> {
    let (pair, count) = (Pair::new()?, if usual { 10_000 } else { 100_000 });
    pair.server.write(
        "list.txt",
        (0..count).map(|nth| format!("{}\n", address(nth))).collect::<String>(),
    )?;
    bench.rows(
        &pair.server,
        &format!("{count} prefixes"),
        &[
            ("`attach`", Some("detach --all"), "attach -i eth0 --src @list.txt --rate 0", None),
            ("`set`", None, "set -i eth0 --rate 1mbit", None),
        ],
    )
}

fn tables(bench: &mut Bench<'_>, usual: bool) -> Result<()> {
    let (pair, rows) = (Pair::new()?, if usual { 100_000 } else { 1_000_000 });
    for (name, edited) in [("first", 0), ("edited", 1)] {
        let plan = |nth| if nth == 0 { 5 + edited } else { 10 * (1 + nth % 8) };
        let row = |nth| format!("customer {nth},{},{}mbit\n", address(nth), plan(nth));
        pair.server.write(&format!("{name}.csv"), (0..rows).map(row).collect::<String>())?;
        let rule = format!("[[interface.rule]]\nper = 'src'\nrate = '1mbit'\ntable = '{name}.csv'");
        pair.server
            .write(&format!("{name}.toml"), format!("[[interface]]\nname = 'eth0'\n{rule}"))?;
    }
    let target = Some(if usual { 1000.0 } else { 10_000.0 });
    bench.rows(
        &pair.server,
        &format!("{rows} subscribers"),
        &[
            ("`check`", None, "check first.toml", None),
            ("`apply`, new", Some("detach --all"), "apply first.toml", target),
            ("`apply`, one row edited", Some("apply first.toml"), "apply edited.toml", target),
            ("`set`", None, "set -i eth0 --rate 2mbit", None),
            ("`show --output`", None, "show --output saved", None),
            ("`flows --all`", None, "flows -i eth0 --all --json", None),
            ("`stats --json`", None, "stats --json", Some(10.0)),
        ],
    )
}

/// Gives each of `flows` sources a bucket on the server, whose rule must keep them.
pub fn open_flows(pair: &Pair, flows: u32) -> Result<()> {
    let wire = Wire::open(&pair.client, IFACE)?;
    let mut frame = packet::udp("10.0.0.1:1000", "10.0.0.2:9000", 100);
    for nth in 0..flows {
        packet::set_source(&mut frame, address(nth));
        wire.send(&frame)?;
        // Keys that come faster count as a flood, and get no bucket.
        if nth % 80 == 0 {
            thread::sleep(Duration::from_millis(1));
        }
    }
    let keys = pair.server.stats(IFACE)?.flow_table.context("no flow table")?.keys;
    ensure!(keys >= u64::from(flows) * 99 / 100, "only {keys} keys got a bucket");
    Ok(())
}

fn flows(bench: &mut Bench<'_>, usual: bool) -> Result<()> {
    let (pair, flows) = (Pair::new()?, if usual { 100_000 } else { 1_000_000 });
    pair.server.shaper(&format!("attach -i eth0 --rate 1packet/h --max-flows {}", 2 * flows))?;
    open_flows(&pair, flows)?;
    bench.rows(
        &pair.server,
        &format!("{flows} flows"),
        &[
            ("`stats --json`", None, "stats --json", Some(10.0)),
            ("`flows --top 20`", None, "flows -i eth0 --top 20", Some(500.0)),
            ("`set`", None, "set -i eth0 --rate 2packets/h", Some(50.0)),
        ],
    )
}

fn replay(bench: &mut Bench<'_>, usual: bool) -> Result<()> {
    let (host, packets) = (Host::new()?, if usual { 1_000_000 } else { 10_000_000 });
    let (mut pcap, mut random) = (Pcap::new(ETHERNET), fastrand::Rng::with_seed(1));
    let mut frame = packet::udp("10.0.0.1:1000", "10.0.0.2:9000", 60);
    for micros in 0..packets {
        packet::set_source(&mut frame, address(random.u32(..10_000)));
        pcap.add(Duration::from_micros(micros), &frame, 1000);
    }
    host.write("in.pcap", pcap.0)?;
    for flags in ["--json", "--verdicts", "--over delay --write /dev/null"] {
        let ms = bench.time(&host, None, &format!("replay in.pcap --rate 500kbit {flags}"))?;
        let mpps = packets as f64 / ms / 1e3;
        bench.table.row(&[
            format!("`replay {}`", flags.trim_end_matches(" /dev/null")),
            format!("{packets} packets of 10000 flows"),
            format!("{ms:.0} ms, {mpps:.1} Mpps"),
            verdict("1 Mpps", mpps >= 1.0),
        ]);
    }
    Ok(())
}
