use std::io::{self, Write};

use anyhow::{Result, bail};

use super::change;
use crate::{kernel::Session, views::text::escaped};

/// Keep the rules of a trial
#[derive(clap::Args)]
#[command(after_help = "Example:
  sudo shaper set --iface eth0 --rate 1mbit --for 30s
  sudo shaper confirm")]
pub struct Args {
    /// Only the trial on this interface
    #[arg(short, long, value_name = "IF")]
    iface: Option<String>,
}

pub fn run(args: Args) -> Result<()> {
    let mut session = Session::open()?;
    let mut kept = Vec::new();
    for link in change::links(&mut session, args.iface.as_deref())? {
        if session.confirm(&link)? {
            kept.push(link.name);
        }
    }
    drop(session);
    if kept.is_empty() {
        bail!(
            "no trial is running; if one ran out, the earlier rules are back (see `shaper show`)"
        );
    }
    for interface in kept {
        writeln!(io::stdout(), "{}: the rules on trial stay", escaped(&interface))?;
    }
    Ok(())
}
