//! shaper beside the textbook limiter, from one source to a flood of them.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use anyhow::{Context, Result};
use shaper::rules::{self, Limits, Subscriber};
use shaper_tests::{
    packet::{self, Flags},
    report::{Table, verdict},
};

use super::{
    chart::Bars,
    driver::{Bucket, Contender, FLOOD, Load},
    limits, nanoseconds, race, short,
    traffic::{ZIPF, address},
};
use crate::Options;

const SUBSCRIBERS: u32 = 100_000;

struct Row {
    name: String,
    load: Load,
    /// The textbook's bucket, and shaper's unless it has `rules` of its own.
    bucket: Bucket,
    rules: Option<fn() -> Result<Limits>>,
    /// How many times cheaper shaper is meant to be.
    target: f64,
}

/// A rate that the busiest of `sources` equal senders stays well within, with the default burst.
pub fn roomy(sources: u32) -> Bucket {
    let per_second = (25_000_000_000 / u64::from(sources)).max(375_000);
    Bucket { per_second, burst: per_second / 4 }
}

/// A rate that even the quietest sender exceeds. Among a million, each sends only now and then.
fn tight(sources: u32) -> Bucket {
    match sources {
        1 => Bucket { per_second: 375_000, burst: 93_750 },
        2..=1000 => Bucket { per_second: 8000, burst: 15_140 },
        _ => Bucket { per_second: 1, burst: 60 },
    }
}

pub fn rule(bucket: Bucket) -> String {
    format!("[[rule]]\nrate = '{}bytes/s'\nburst = '{}bytes'\n", bucket.per_second, bucket.burst)
}

fn subscribers() -> Result<Limits> {
    let mut limits = limits(&format!("{}per = 'src'", rule(roomy(SUBSCRIBERS))))?;
    let limit = limits.rules[0].limit.as_mut().context("a limit")?;
    let subscriber = |number| Subscriber {
        name: format!("customer-{number}"),
        addresses: vec![IpAddr::from(Ipv4Addr::from(address(number))).into()],
        rate: limit.rate,
        burst: None,
    };
    let subscribers = (0..SUBSCRIBERS).map(subscriber).collect();
    limit.table = Some(Arc::new(rules::Table { subscribers }));
    Ok(limits)
}

fn rows() -> Vec<Row> {
    let row = |name: String, load: &Load, bucket, target| Row {
        name,
        load: load.clone(),
        bucket,
        rules: None,
        target,
    };
    let mut rows = Vec::new();
    for (sources, target) in [(1, 4.0), (1000, 4.0), (100_000, 2.0), (1_000_000, 2.0)] {
        let (count, mut load) = (short(sources), Load::plain(sources));
        rows.push(row(format!("{count}-pass"), &load, roomy(sources), target));
        rows.push(row(format!("{count}-drop"), &load, tight(sources), target));
        if sources > 1000 {
            load.traffic.order = ZIPF;
            rows.push(row(
                format!("{count}-zipf-pass"),
                &load,
                roomy(load.traffic.halvings),
                target,
            ));
            rows.push(row(format!("{count}-zipf-drop"), &load, tight(sources), target));
        }
    }
    let mut flood = Load::plain(FLOOD);
    rows.push(row("16m-bytes".into(), &flood, roomy(FLOOD), 10.0));
    flood.frame = packet::tcp("10.0.0.1:4000", "10.0.0.2:443", Flags::Syn, 60);
    rows.push(Row {
        rules: Some(|| limits("[[rule]]\nper = 'src'\nrate = '10conn/s'")),
        ..row("16m-connections".into(), &flood, Bucket { per_second: 600, burst: 600 }, 10.0)
    });
    rows.push(Row {
        rules: Some(subscribers),
        ..row("100k-subscribers".into(), &Load::plain(SUBSCRIBERS), roomy(SUBSCRIBERS), 1.0)
    });
    rows
}

pub fn run(options: &Options) -> Result<Vec<Bars>> {
    let mut table = Table::new(
        "Beside the textbook limiter, in ns a packet over an empty program",
        &["Sources", "shaper", "Textbook", "Ratio", "Passed", "Keys in the map", "Target"],
    );
    let mut bars = Vec::new();
    for Row { name, load, bucket, rules, target } in rows() {
        if !options.wants(&name) {
            continue;
        }
        let textbook = Contender::textbook(bucket, &load)?;
        let empty = Contender::yardstick("empty", &load)?;
        let limits = rules.map_or_else(|| limits(&rule(bucket)), |rules| rules())?;
        let shaper = Contender::shaper(&limits, &load)?;
        let (rounds, passed) = race(options, &[&shaper, &textbook, &empty])?;
        let (own, other) = (rounds.over(0, 2), rounds.over(1, 2));
        table.row(&[
            name.clone(),
            nanoseconds(own),
            nanoseconds(other),
            format!("{:.1}x", other / own),
            passed,
            shaper.stats()?.flow_table.map_or(0, |table| table.keys).to_string(),
            verdict(&format!("{target}x"), own * target <= other),
        ]);
        bars.push(Bars { name, shaper: own, textbook: other });
    }
    Ok(bars)
}
