use std::io::{self, Write};

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use serde::Serialize;

use crate::{
    kernel::{self, Pick},
    snapshot::Flow,
    views,
};

/// List the busiest and the most limited keys
///
/// A key is a flow, a source, a destination or a subscriber, as its rule's `per` says. Its
/// counters run from when it got its bucket. This shows addresses, so it needs root.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  sudo shaper flows --iface eth0 --top 10\n  \
                        sudo shaper flows --iface eth0 --all --json")]
pub struct Args {
    /// The interface
    #[arg(long, short, value_name = "IF")]
    iface: String,
    /// Only the keys of this rule
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    /// List N keys: up to half that lost the most packets, and the rest that offered the most bytes
    #[arg(long, value_name = "N", default_value_t = 20)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1_000_000))]
    top: usize,
    /// Every key, and every subscriber of a table
    #[arg(long, conflicts_with = "top")]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Listing<'a> {
    interface: &'a str,
    flows: &'a [Flow],
}

pub fn run(args: Args) -> Result<()> {
    let pick = if args.all { Pick::All } else { Pick::Top(args.top) };
    let flows = kernel::flows(&args.iface, args.name.as_deref(), pick)?;
    let mut out = io::BufWriter::new(io::stdout().lock());
    if args.json {
        views::json(&Listing { interface: &args.iface, flows: &flows }, &mut out)?;
    } else if flows.is_empty() {
        eprintln!("no key has a bucket yet");
    } else {
        out.write_all(views::flow_table(&flows).as_bytes())?;
    }
    Ok(out.flush()?)
}
