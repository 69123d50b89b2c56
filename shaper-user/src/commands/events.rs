use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{kernel::Events, views};

/// Print a sample of refusals as they happen
///
/// Each line gives the time, the rule, the reason and the addresses. The kernel samples on a
/// fixed budget, so count with `shaper stats` and not with this. It needs root.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  sudo shaper events\n  sudo shaper events --iface eth0 --json")]
pub struct Args {
    /// Only this interface
    #[arg(long, short, value_name = "IF")]
    iface: Option<String>,
    /// Print JSON, one event a line
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let mut events = Events::open(args.iface.as_deref())?;
    let mut out = io::BufWriter::new(io::stdout().lock());
    while !reader_left() {
        for event in events.poll(Duration::from_millis(250))? {
            if args.json {
                views::json(&views::EventRecord::from(&event), &mut out)?;
            } else {
                writeln!(out, "{}", views::event_line(&event))?;
            }
        }
        out.flush()?;
    }
    Ok(())
}

/// With no refusals there is no write to fail, and `shaper events | head` would never end.
fn reader_left() -> bool {
    let stdout = io::stdout();
    let mut output = [PollFd::new(&stdout, PollFlags::empty())];
    poll(&mut output, Some(&Timespec::default())).is_ok_and(|failed| failed > 0)
}
