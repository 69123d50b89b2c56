//! What iperf3 gets through a policer with the default burst, over bare veth.

use std::process::Stdio;

use anyhow::{Context, Result};
use serde_json::Value;
use shaper_tests::{
    IFACE, Pair, SERVER,
    report::{Table, verdict},
    wait_for,
};

use crate::Options;

/// The share of a full frame that is TCP payload, with timestamps.
pub const PAYLOAD: f64 = MSS / 1514.0;
const MSS: f64 = 1448.0;

pub fn run(options: &Options) -> Result<()> {
    let columns = ["Limit", "Sender", "Share of the rate's payload", "Retransmitted", "Target"];
    let mut table = Table::new("iperf3 through `drop` with the default burst, bare veth", &columns);
    for (megabits, label) in [(3, "3 Mbit/s"), (100, "100 Mbit/s"), (1000, "1 Gbit/s")] {
        for congestion in ["cubic", "bbr"] {
            if !options.wants(&format!("{megabits}mbit-{congestion}")) {
                continue;
            }
            let seconds = if options.quick { 3 } else { 8 };
            let (goodput, retransmitted) = iperf3(megabits, congestion, seconds)?;
            let share = goodput / (f64::from(megabits) * 1e6 * PAYLOAD);
            table.row(&[
                label.into(),
                congestion.to_uppercase(),
                format!("{:.1}%", share * 100.0),
                format!("{:.1}%", retransmitted * 100.0),
                verdict("95%", share >= 0.95),
            ]);
        }
    }
    Ok(())
}

/// The bits a second that the server read, and the share of segments that were sent again.
fn iperf3(megabits: u32, congestion: &str, seconds: u32) -> Result<(f64, f64)> {
    let Pair { client, server } = Pair::new()?;
    server.shaper(&format!("attach --iface {IFACE} --rate {megabits}mbit"))?;
    let mut listener = server
        .command("iperf3")
        .args(["--server", "--one-off"])
        .stdout(Stdio::null())
        .spawn()
        .context("cannot run iperf3")?;
    wait_for("iperf3", || Ok(server.run("ss -Hltn")?.contains(":5201")))?;
    let report = client.run(&format!("iperf3 -c {SERVER} -C {congestion} -t {seconds} --json"))?;
    listener.wait()?;

    let report: Value = serde_json::from_str(&report)?;
    let figure = |path| report.pointer(path).and_then(Value::as_f64).context(path);
    let (resent, segments) =
        (figure("/end/sum_sent/retransmits")?, figure("/end/sum_received/bytes")? / MSS);
    Ok((figure("/end/sum_received/bits_per_second")?, resent / (resent + segments)))
}
