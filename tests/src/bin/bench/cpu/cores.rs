//! Two cores on one bucket.

use std::time::Instant;

use anyhow::Result;
use shaper::kernel::{Rig, RigClock, RigHook};
use shaper_tests::{
    on_cpus, packet,
    report::{Table, verdict},
};

use super::{Rounds, limits, percent};
use crate::Options;

const TARGET: f64 = 1.8;

/// Seconds on the wall until each of `cores` has run `packets`.
fn seconds(rig: &Rig, frame: &[u8], cores: usize, packets: u32) -> Result<f64> {
    let start = Instant::now();
    on_cpus(cores, |_| rig.repeat(frame, packets))?;
    Ok(start.elapsed().as_secs_f64())
}

pub fn run(options: &Options, cores: usize) -> Result<()> {
    let mut table = Table::new(
        "Two cores on one `total` bucket, in millions of packets a second",
        &["Case", "One core", "Two cores", "Ratio", "Passed", "Target"],
    );
    let (rounds, packets) = if options.quick { (3, 10_000_000) } else { (7, 25_000_000) };
    for (name, rate, length) in
        [("two-cores-pass", "400gbit", 60), ("two-cores-drop", "10gbit", 1514)]
    {
        if !options.wants(name) {
            continue;
        } else if cores < 2 {
            eprintln!("{name} is left out: this machine has one core");
            continue;
        }
        let limits = limits(&format!("[[rule]]\nper = 'total'\nrate = '{rate}'"))?;
        let rig = Rig::load(&limits, RigHook::Xdp, RigClock::Real)?;
        let frame = packet::udp("10.0.0.1:4000", "10.0.0.2:443", length);
        let speeds = Rounds::take(rounds, 2, |index| {
            let cores = index + 1;
            // A run also waits for the kernel to set it up, however short it is.
            let time = seconds(&rig, &frame, cores, packets)? - seconds(&rig, &frame, cores, 2)?;
            Ok(cores as f64 * f64::from(packets) / time / 1e6)
        })?;
        let (one, two, total) = (speeds.total(0), speeds.total(1), rig.stats()?.total);
        table.row(&[
            name.into(),
            format!("{one:.0}"),
            format!("{two:.0}"),
            format!("{:.2}x", two / one),
            percent(total.passed.packets, total.passed.packets + total.dropped.packets),
            verdict(&format!("{TARGET}x"), two >= one * TARGET),
        ]);
    }
    Ok(())
}
