//! What a packet costs. Contenders take turns in short rounds, so that all meet the same machine,
//! and each figure is the median over the rounds of the cost over an empty program.

mod chart;
mod cores;
mod driver;
mod features;
mod sources;
#[path = "../../../../../shaper-ebpf/src/bin/yardsticks/traffic.rs"]
mod traffic;
mod veth;

use std::fs;

use anyhow::Result;
use shaper::rules::{Limits, parse_limits};
use shaper_tests::{pin_to_cpu, report::median};

use self::driver::{Contender, TABLE};
use crate::Options;

const CHART: &str = "docs/cpu-cost.svg";

pub fn run(options: &Options) -> Result<()> {
    let cpu = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpu.lines().find_map(|line| line.strip_prefix("model name")?.split(": ").nth(1));
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let cores = std::thread::available_parallelism()?;
    println!("{}, {cores} cores, Linux {}", model.unwrap_or("Unknown CPU"), kernel.trim());

    let on_one_cpu = || -> Result<()> {
        pin_to_cpu(0)?;
        let bars = sources::run(options)?;
        features::run(options)?;
        cores::run(options, cores.get())?;
        veth::run(options)?;
        if options.rows.is_empty() && !options.quick {
            fs::write(CHART, chart::draw(&bars))?;
            eprintln!("wrote {CHART}");
        }
        Ok(())
    };
    std::thread::scope(|scope| scope.spawn(on_one_cpu).join().expect("the benchmark's thread"))
}

/// `[[rule]]` tables, on a flow table of the size that every contender has.
fn limits(rules: &str) -> Result<Limits> {
    Ok(Limits { max_flows: TABLE, ..parse_limits(rules)? })
}

/// Each contender's nanoseconds a packet, round by round.
struct Rounds(Vec<Vec<f64>>);

impl Rounds {
    /// `time` runs the contender of the given index once.
    fn take(
        rounds: usize,
        contenders: usize,
        mut time: impl FnMut(usize) -> Result<f64>,
    ) -> Result<Self> {
        let round = |_| (0..contenders).map(&mut time).collect();
        (0..rounds).map(round).collect::<Result<_>>().map(Self)
    }

    fn total(&self, contender: usize) -> f64 {
        median(self.0.iter().map(|round| round[contender]))
    }

    fn over(&self, contender: usize, baseline: usize) -> f64 {
        median(self.0.iter().map(|round| round[contender] - round[baseline]))
    }
}

/// Times the contenders after a round that does not count. Also returns the share of its packets
/// that the first, which is shaper, passed: the proof that a row measures what its name says.
fn race(options: &Options, contenders: &[&Contender]) -> Result<(Rounds, String)> {
    let (rounds, packets) = if options.quick { (3, 1_000_000) } else { (7, 2_000_000) };
    let time = |index: usize| contenders[index].turn(packets);
    Rounds::take(1, contenders.len(), time)?;
    let before = contenders[0].stats()?.total;
    let times = Rounds::take(rounds, contenders.len(), time)?;
    let after = contenders[0].stats()?.total;
    let passed = after.passed.packets - before.passed.packets;
    Ok((times, percent(passed, passed + after.dropped.packets - before.dropped.packets)))
}

fn percent(part: u64, whole: u64) -> String {
    format!("{:.0}%", 100.0 * part as f64 / whole as f64)
}

fn nanoseconds(cost: f64) -> String {
    format!("{cost:.1}")
}

/// `1`, `100k`, `16m`: short enough to type as the name of a row.
fn short(count: u32) -> String {
    match count {
        ..1000 => count.to_string(),
        1000..1_000_000 => format!("{}k", count / 1000),
        _ => format!("{}m", count / 1_000_000),
    }
}
