use std::{
    io::{self, IsTerminal, Write},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use crate::{kernel, rules::units, snapshot::Snapshot, views};

/// Show what the limits pass and drop
///
/// On a terminal this is a live view: a chart of offered against passed traffic, the rules and,
/// for root, the top flows. In a pipe it prints one snapshot. Totals need no privilege.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  shaper stats\n  shaper stats --iface eth0 --json --interval 5s"
)]
pub struct Args {
    /// Only this interface
    #[arg(long, short, value_name = "IF")]
    iface: Option<String>,
    /// Print one snapshot, even on a terminal
    #[arg(long, conflicts_with = "interval")]
    once: bool,
    /// Print JSON, one document a line
    #[arg(long)]
    json: bool,
    /// Read again this often, until interrupted [default in the live view: 1s]
    #[arg(long, value_name = "TIME", value_parser = interval)]
    interval: Option<Duration>,
}

fn interval(text: &str) -> Result<Duration> {
    let time = units::time(text)?;
    let sensible = Duration::from_millis(10)..=Duration::from_secs(86_400);
    ensure!(sensible.contains(&time), "the interval must be between 10ms and 1day");
    Ok(time)
}

pub fn run(args: Args) -> Result<()> {
    let interface = args.iface.as_deref();
    if !args.once && !args.json && is_interactive() {
        return views::live::run(interface, args.interval.unwrap_or(Duration::from_secs(1)));
    }
    let mut out = io::BufWriter::new(io::stdout().lock());
    let mut due = Instant::now();
    loop {
        let snapshot = kernel::snapshot(interface)?;
        if args.json {
            views::json(&snapshot, &mut out)?;
        } else if let Some(name) = interface.filter(|_| snapshot == Snapshot::default()) {
            writeln!(out, "no limits are in force on {}", views::text::escaped(name))?;
        } else {
            let gap = if args.interval.is_some() { "\n" } else { "" };
            write!(out, "{}{gap}", views::table(&snapshot))?;
        }
        out.flush()?;
        let Some(interval) = args.interval else { return Ok(()) };
        due = Instant::now().max(due + interval);
        thread::sleep(due.saturating_duration_since(Instant::now()));
    }
}

fn is_interactive() -> bool {
    let dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
    io::stdin().is_terminal() && io::stdout().is_terminal() && !dumb
}
