//! What harder packets and larger rule sets add to the plainest case, all at 1,000 sources.

use anyhow::Result;
use shaper::kernel::RigHook;
use shaper_tests::{
    packet::{self, Flags},
    report::{Table, verdict},
};

use super::{
    driver::{Bucket, Contender, Load},
    limits, nanoseconds, race,
    sources::{roomy, rule},
};
use crate::Options;

const SOURCES: u32 = 1000;
/// The time that 10 GbE takes to carry its smallest frame.
const LINE_RATE: f64 = 67.0;

struct Row {
    name: &'static str,
    load: Load,
    rules: String,
    /// Nanoseconds that it may add.
    allowance: f64,
    reads_precise_clock: bool,
}

/// 63 rules that the benchmark's packets miss, each kind of match in turn.
fn unmatched_rules() -> String {
    let rule = |number: u32| {
        let matches = match number % 5 {
            0 => format!("dport = [{}]", 1000 + number),
            1 => format!("src = ['172.16.{number}.0/24']"),
            2 => format!("dst = ['192.168.{number}.0/24', '2001:db8:{number}::/48']"),
            3 => format!("proto = ['tcp']\ndport = ['{0}00-{0}99']", 100 + number),
            _ => format!("proto = ['udp']\nsport = [{number}]"),
        };
        format!("[[rule]]\nname = 'other-{number}'\nper = 'src'\nrate = '1mbit'\n{matches}\n")
    };
    (0..63).map(rule).collect()
}

fn rows() -> Vec<Row> {
    let bucket = roomy(SOURCES);
    let row = |name, change: fn(&mut Load)| {
        let mut load = Load::plain(SOURCES);
        change(&mut load);
        Row { name, load, rules: rule(bucket), allowance: 20.0, reads_precise_clock: false }
    };
    let ipv6 = |load: &mut Load| {
        load.frame = packet::udp("[2001:db8::1]:4000", "[fd00::2]:443", 62);
        load.traffic.offset = packet::ETHERNET as u32 + 8;
    };
    let stacked = |load: &mut Load| {
        load.frame = packet::qinq(&packet::pppoe(&load.frame), 100, 200);
        load.traffic.offset += 16;
    };
    vec![
        row("ipv6", ipv6),
        row("qinq-pppoe", stacked),
        // Larger frames need a higher rate to pass.
        Row {
            rules: rule(roomy(SOURCES / 8)),
            ..row("mixed-sizes", |load| load.traffic.mixed_sizes = 1)
        },
        Row {
            rules: rule(Bucket { burst: bucket.per_second / 200, ..bucket }),
            reads_precise_clock: true,
            ..row("short-burst", |_| ())
        },
        row("tc-hook", |load| load.hook = RigHook::TcIngress),
        Row {
            rules: unmatched_rules() + &rule(bucket),
            allowance: 40.0,
            ..row("63-unmatched", |_| ())
        },
    ]
}

fn additions(options: &Options) -> Result<()> {
    let mut table = Table::new(
        "Beside plain IPv4 in XDP, at 1,000 sources, in ns a packet over an empty program",
        &["Case", "This case", "Plain IPv4", "Added", "Passed", "Target"],
    );
    for row in rows().into_iter().filter(|row| options.wants(row.name)) {
        let plain = Load::plain(SOURCES);
        let (rounds, passed) = race(
            options,
            &[
                &Contender::shaper(&limits(&row.rules)?, &row.load)?,
                &Contender::yardstick("empty", &row.load)?,
                &Contender::shaper(&limits(&rule(roomy(SOURCES)))?, &plain)?,
                &Contender::yardstick("empty", &plain)?,
                &Contender::yardstick("clock", &plain)?,
            ],
        )?;
        let (cost, base) = (rounds.over(0, 1), rounds.over(2, 3));
        let (mut target, mut allowance) =
            (format!("adds {} or less", row.allowance), row.allowance);
        if row.reads_precise_clock {
            allowance += rounds.over(4, 3);
            target += &format!(", and the clock's {:.0}", rounds.over(4, 3));
        }
        let [own, plain, added] = [cost, base, cost - base].map(nanoseconds);
        table.row(&[
            row.name.into(),
            own,
            plain,
            added,
            passed,
            verdict(&target, cost - base <= allowance),
        ]);
    }
    Ok(())
}

/// An allowlist, connections and bytes for each source, and a fair total.
fn realistic_rules() -> String {
    let allowed: Vec<_> = (0..16).map(|office| format!("'198.18.{office}.0/28'")).collect();
    format!(
        "[[rule]]\nname = 'offices'\nallow = true\nsrc = [{}]\n\
         [[rule]]\nname = 'connections'\nper = 'src'\nrate = '10conn/s'\n\
         [[rule]]\nname = 'clients'\nper = 'src'\nrate = '200mbit'\n\
         [[rule]]\nname = 'link'\nper = 'total'\nfair = 'src'\nrate = '100gbit'\n",
        allowed.join(", ")
    )
}

fn realistic(options: &Options) -> Result<()> {
    let mut table = Table::new(
        "A realistic set of four rules, at 1,000 sources, in ns a packet over an empty program",
        &["Traffic", "shaper", "Passed", "Target"],
    );
    let udp = Load::plain(SOURCES);
    let frame = packet::tcp("10.0.0.1:4000", "10.0.0.2:443", Flags::Ack, 60);
    for (name, load) in [("realistic-tcp", Load { frame, ..udp.clone() }), ("realistic-udp", udp)] {
        if options.wants(name) {
            let shaper = Contender::shaper(&limits(&realistic_rules())?, &load)?;
            let (rounds, passed) =
                race(options, &[&shaper, &Contender::yardstick("empty", &load)?])?;
            let cost = rounds.over(0, 1);
            let target = verdict(&format!("under {LINE_RATE}"), cost < LINE_RATE);
            table.row(&[name.into(), nanoseconds(cost), passed, target]);
        }
    }
    Ok(())
}

pub fn run(options: &Options) -> Result<()> {
    additions(options)?;
    realistic(options)
}
