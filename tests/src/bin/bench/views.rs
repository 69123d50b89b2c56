//! What watching costs: a scrape, and the live view.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use shaper_tests::{
    IFACE, Pair,
    daemon::Daemon,
    packet,
    report::{Table, median_time, verdict},
    terminal::Terminal,
    wire::Wire,
};

use crate::{Options, commands::open_flows};

pub fn run(options: &Options) -> Result<()> {
    let mut table = Table::new("Watching", &["What", "Cost", "Target"]);
    for (interfaces, rules) in [(1, 1), (1, 64), (10, 64)] {
        let row = format!("a scrape: {interfaces} × {rules} rules");
        if options.wants(&row) {
            let ms = scrape(interfaces, rules)?.as_secs_f64() * 1e3;
            let target = if interfaces == 1 { verdict("10 ms", ms < 10.0) } else { String::new() };
            table.row(&[row, format!("{ms:.1} ms"), target]);
        }
    }
    for flows in [100_000, 1_000_000] {
        let row = format!("the live view: {flows} flows");
        if options.wants(&row) {
            let percent = 100.0 * live_view(flows, if options.quick { 10 } else { 60 })?;
            let target =
                if flows == 100_000 { verdict("2%", percent < 2.0) } else { String::new() };
            table.row(&[row, format!("{percent:.2}% of a core"), target]);
        }
    }
    Ok(())
}

/// From connecting to the last byte of the answer.
fn scrape(interfaces: usize, rules: usize) -> Result<Duration> {
    let host = shaper_tests::Host::new()?;
    for number in 0..interfaces {
        host.run(&format!("ip link add eth{number} type veth peer name peer{number}"))?;
    }
    let rule =
        |port| format!("[[interface.rule]]\nname = 'r{port}'\ndport = {port}\nrate = '1mbit'\n");
    let rules: String = (1..=rules).map(rule).collect();
    host.write("rules.toml", format!("[[interface]]\nname = 'eth*'\n{rules}"))?;
    let daemon = Daemon::serve(&host, "--config rules.toml")?;
    median_time(101, || daemon.metrics())
}

/// The share of a core that it takes at 80 by 24 once it is under way, while one flow is refused.
fn live_view(flows: u32, seconds: u64) -> Result<f64> {
    let pair @ Pair { client, server } = &Pair::new()?;
    server.shaper(&format!("attach --iface {IFACE} --rate 1packet/h --max-flows {}", 2 * flows))?;
    open_flows(pair, flows)?;
    let wire = Wire::open(client, IFACE)?;
    let frame = packet::udp("10.0.0.1:1000", "10.0.0.2:9000", 100);

    let terminal = Terminal::open(server)?;
    terminal.type_line("$SHAPER stats")?;
    terminal.wait_until("the flows' rates", |screen| {
        screen.lines().any(|line| line.contains("udp ") && line.contains("pps"))
    })?;
    let pid = terminal.job()?;
    let (start, before) = (Instant::now(), cpu_seconds(pid)?);
    while start.elapsed().as_secs() < seconds {
        wire.send(&frame)?;
        thread::sleep(Duration::from_millis(1));
    }
    Ok((cpu_seconds(pid)? - before) / start.elapsed().as_secs_f64())
}

fn cpu_seconds(pid: i32) -> Result<f64> {
    let mut nanoseconds = 0.0;
    for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
        let stat = fs::read_to_string(thread?.path().join("schedstat"))?;
        nanoseconds += stat.split(' ').next().unwrap_or_default().parse::<f64>()?;
    }
    Ok(nanoseconds / 1e9)
}
