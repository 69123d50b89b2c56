use std::io::{self, Write};

use anyhow::{Result, ensure};

use super::change;
use crate::{kernel::Session, net::Link, views::text::escaped};

/// Move the rules in force to this binary's program
///
/// Limits go on running the program of the shaper that made them. This installs the same rules
/// again, with their buckets and counters, and loses no packet. It also puts back a program or a
/// queue that something else removed. The Debian package runs it on each upgrade.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  sudo shaper upgrade")]
pub struct Args {
    /// Only this interface
    #[arg(long, short, value_name = "IF")]
    iface: Option<String>,
}

pub fn run(args: Args) -> Result<()> {
    let mut session = Session::open()?;
    let links = change::links(&mut session, args.iface.as_deref())?;
    let (mut report, mut failed) = (String::new(), 0);
    // One at a time, so that an interface that cannot move holds back no other.
    for link in links {
        let name = escaped(&link.name).into_owned();
        match upgrade(&mut session, link) {
            Ok(false) => {}
            Ok(true) => report += &format!("{name}: the rules now run in this binary's program\n"),
            Err(error) => {
                eprintln!("{name}: {error:#}");
                failed += 1;
            }
        }
    }
    if report.is_empty() && failed == 0 {
        report += "no limits are in force\n";
    }
    io::stdout().write_all(report.as_bytes())?;
    ensure!(failed == 0, "the old program stays in force on {failed} of the interfaces");
    Ok(())
}

/// False if the interface has no rules.
fn upgrade(session: &mut Session, link: Link) -> Result<bool> {
    let Some(in_force) = session.in_force(&link)? else { return Ok(false) };
    // Installing a trial's rules again would keep them for good.
    ensure!(
        in_force.trial_left.is_none(),
        "a trial is running; upgrade after it is confirmed or over"
    );
    let has_rules = !in_force.limits.rules.is_empty();
    change::install(session, &[(link, in_force.limits)], None)?;
    Ok(has_rules)
}
