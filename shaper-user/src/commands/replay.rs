use std::{
    fs::File,
    io::{self, BufWriter, IsTerminal, Read, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{change::title, flags::RuleFlags};
use crate::{
    capture::{self, Departures},
    kernel::Pick,
    refuse,
    rules::{self, Config, Direction, Files, Invalid, Limits, Origin, Source, quoted},
    simulator::{Simulator, Verdict, Way},
    snapshot::Snapshot,
    views,
};

/// Show what rules would do to a capture, on its own timestamps; no interface is touched
#[derive(clap::Args)]
#[command(after_help = "Examples:
  shaper replay monday.pcap --per src --rate 3mbit --top 10
  shaper replay monday.pcap --config shaper.toml --write passed.pcap
  zcat monday.pcap.gz | shaper replay - --rate 100pps --verdicts")]
pub struct Args {
    /// A pcap or pcapng file, or - for standard input
    capture: PathBuf,
    /// Take the rules from this file, not from flags
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Whose rules to take, where the file has several interfaces
    #[arg(short, long, value_name = "IF", requires = "config")]
    iface: Option<String>,
    /// The way that the packets went (default: ingress, unless every rule is for egress)
    #[arg(long = "as", value_name = "WAY", value_parser = ["ingress", "egress"])]
    way: Option<String>,
    /// The reading of every gauge: a number, or bytes of memory (default: the low mark)
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = rules::units::number_or_bytes)]
    reading: Option<f64>,
    /// Print the totals as one JSON document
    #[arg(long, conflicts_with = "verdicts")]
    json: bool,
    /// Print a line of JSON for each packet
    #[arg(long)]
    verdicts: bool,
    /// Also list N of the busiest and the most limited keys
    #[arg(long, value_name = "N", conflicts_with_all = ["json", "verdicts"])]
    top: Option<usize>,
    /// Save what passed, at its departure time: as pcapng if OUT ends so, else as pcap
    #[arg(short, long, value_name = "OUT")]
    write: Option<PathBuf>,
    #[command(flatten)]
    flags: RuleFlags,
}

pub fn run(args: Args) -> Result<()> {
    let limits = limits(&args)?;
    let way = way(&args, &limits);
    let mut simulator = Simulator::new(&limits)?;
    set_gauges(&mut simulator, &limits, args.reading)?;
    let input = open(&args)?;
    let mut departures = args.write.as_deref().map(Departures::create).transpose()?;
    let mut verdicts = args.verdicts.then(|| Verdicts::new(&limits));

    let summary = capture::read(input, |packet| {
        let (framing, frame, length) = packet.charged()?;
        let verdict = simulator.offer(packet.time_ns, way, framing, frame, length);
        if let (Some(departures), Verdict::Pass { delay_ns }) = (&mut departures, verdict) {
            departures.add(packet, delay_ns)?;
        }
        match verdicts.as_mut().map(|verdicts| verdicts.print(verdict)) {
            // The file is still wanted when the reader of the verdicts has had enough.
            Some(Err(error))
                if error.kind() == io::ErrorKind::BrokenPipe && departures.is_some() =>
            {
                verdicts = None;
            }
            printed => printed.transpose().map(drop)?,
        }
        Ok(())
    })?;
    departures.map(Departures::finish).transpose()?;
    if summary.cut_short {
        log::warn!("the capture ends in the middle of packet {}", summary.packets + 1);
    }
    if args.verdicts {
        return Ok(verdicts.map_or(Ok(()), |mut verdicts| verdicts.out.flush())?);
    }

    let out = &mut io::stdout().lock();
    let mut stats = simulator.stats();
    let name = args.capture.file_name().unwrap_or_default().to_string_lossy();
    stats.name = args.iface.unwrap_or_else(|| name.into_owned());
    let snapshot = Snapshot { interfaces: vec![stats], ..Snapshot::default() };
    if args.json {
        return Ok(views::json(&snapshot, out)?);
    }
    for rule in &limits.rules {
        writeln!(out, "{}: {}", title(rule), rules::describe(rule))?;
    }
    write!(out, "\n{}", views::table(&snapshot))?;
    if let Some(count) = args.top {
        write!(out, "\n{}", views::flow_table(&simulator.flows(Pick::Top(count))))?;
    }
    Ok(())
}

fn limits(args: &Args) -> Result<Limits> {
    let settings = &args.flags.0;
    let Some(path) = &args.config else {
        let rule = settings.rule(Origin::Command, Files::here()).map_err(Invalid::from)?;
        let mut limits = Limits { rules: vec![rule], ..Limits::default() };
        settings.tune(&mut limits).map_err(Invalid::from)?;
        limits.validate()?;
        return Ok(limits);
    };
    if let Some(key) = settings.keys().next() {
        refuse!("--{key} cannot go with --config; put it in the file");
    }
    let mut config = Config::load(path)?;
    let interface = match (&args.iface, config.sections.as_mut_slice()) {
        (Some(name), _) => name,
        (None, [only]) => {
            only.name = None;
            ""
        }
        (None, sections) => {
            let names: Vec<_> = sections.iter().map(|section| section.label()).collect();
            refuse!("the file has several interfaces; choose with --iface: {}", names.join(", "))
        }
    };
    match config.limits(interface)? {
        limits if limits.rules.is_empty() => {
            refuse!("the file has no rules for {}", quoted(interface))
        }
        limits => Ok(limits),
    }
}

/// A capture does not say reliably which way a packet went, so all are taken to go one way.
fn way(args: &Args, limits: &Limits) -> Way {
    let of_egress = || limits.rules.iter().map(|rule| rule.direction == Direction::Egress);
    match args.way.as_deref() {
        Some("egress") => Way::Egress,
        Some(_) => Way::Ingress,
        None if of_egress().all(|egress| egress) => Way::Egress,
        None => {
            if of_egress().any(|egress| egress) {
                log::warn!(
                    "the capture is taken as ingress; for the egress rules, add --as egress"
                );
            }
            Way::Ingress
        }
    }
}

fn set_gauges(simulator: &mut Simulator, limits: &Limits, reading: Option<f64>) -> Result<()> {
    let mut gauges = 0;
    for rule in limits.rules.iter().filter(|rule| rule.enabled) {
        let follow = rule.limit.as_ref().and_then(|limit| limit.follow.as_ref());
        if let Some(Source::Gauge { low, .. }) = follow.map(|follow| &follow.source) {
            simulator.set_gauge(&rule.name, reading.unwrap_or(*low))?;
            gauges += 1;
        }
    }
    if gauges == 0 && reading.is_some() {
        refuse!("--reading has no meaning without a rule that has a `gauge`");
    }
    Ok(())
}

/// Opens the capture behind a progress bar, which shows only on a terminal.
fn open(args: &Args) -> Result<impl Read + Send + use<>> {
    let path = &args.capture;
    let file = if path == Path::new("-") {
        if io::stdin().is_terminal() {
            refuse!("standard input is a terminal; pipe a capture in, or name its file");
        }
        std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned().map(File::from)
    } else {
        File::open(path)
    };
    let file = file.with_context(|| format!("cannot read {path:?}"))?;
    let input = file.metadata()?;
    let output = args.write.as_ref().and_then(|path| path.metadata().ok());
    if output.is_some_and(|output| (output.dev(), output.ino()) == (input.dev(), input.ino())) {
        refuse!("--write would replace the capture itself");
    } else if args.write.as_deref() == Some(Path::new("-")) {
        refuse!("--write takes a file, since the results go to standard output");
    }
    let (bar, template) = match input.is_file() {
        _ if args.verdicts && io::stdout().is_terminal() => (ProgressBar::hidden(), ""),
        true => (ProgressBar::new(input.len()), "{wide_bar} {percent}%, {eta} left"),
        false => (ProgressBar::no_length(), "{spinner} {decimal_bytes} read"),
    };
    let style = ProgressStyle::with_template(template)?;
    Ok(bar.with_style(style).with_finish(ProgressFinish::AndClear).wrap_read(file))
}

/// Prints a line for each packet.
struct Verdicts {
    out: BufWriter<io::Stdout>,
    /// The rules' names, as JSON.
    names: Vec<String>,
    packets: u64,
}

impl Verdicts {
    fn new(limits: &Limits) -> Self {
        let names = limits.rules.iter().map(|rule| serde_json::json!(rule.name).to_string());
        Self {
            out: BufWriter::with_capacity(1 << 16, io::stdout()),
            names: names.collect(),
            packets: 0,
        }
    }

    fn print(&mut self, verdict: Verdict) -> io::Result<()> {
        self.packets += 1;
        write!(self.out, r#"{{"packet": {}, "verdict": "#, self.packets)?;
        match verdict {
            Verdict::Pass { delay_ns } => writeln!(self.out, r#""pass", "delay_ns": {delay_ns}}}"#),
            Verdict::Drop { rule, reason } => {
                writeln!(
                    self.out,
                    r#""drop", "rule": {}, "reason": "{reason}"}}"#,
                    self.names[rule]
                )
            }
        }
    }
}
