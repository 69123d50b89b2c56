//! The commands that change rules, in a real kernel.

mod commands;
mod files;
mod interrupted;
mod live;
mod round_trip;
mod subscribers;

use std::collections::BTreeSet;

use anyhow::Result;
use shaper::net::Net;
use shaper_tests::{Host, IFACE, Outcome, Pair, SERVER, udp};

const PORT: u16 = 9000;

/// A host with veth interfaces of these names, which are up and lead nowhere.
fn host_with(interfaces: &[&str]) -> Result<Host> {
    let host = Host::new()?;
    for (index, name) in interfaces.iter().enumerate() {
        host.run(&format!("ip link add {name} up type veth peer peer{index}"))?;
    }
    Ok(host)
}

/// The names of an interface's rules, as `show` reads them from the kernel.
fn names(host: &Host, interface: &str) -> Result<Vec<String>> {
    let shown: serde_json::Value =
        serde_json::from_str(&host.shaper(&format!("show --json -i {interface}"))?)?;
    let rules = shown["interfaces"][0]["rules"].as_array().into_iter().flatten();
    Ok(rules.filter_map(|rule| Some(rule["name"].as_str()?.to_owned())).collect())
}

/// How many of `packets` sent back to back reach the server.
fn delivered(pair: &Pair, packets: u64) -> Result<u64> {
    let receiver = udp::Receiver::bind(&pair.server, PORT)?;
    udp::Sender::new(&pair.client, (SERVER, PORT))?.burst(packets)?;
    Ok(receiver.finish()?.packets())
}

/// The ids of the programs on [`IFACE`].
fn programs(host: &Host) -> Result<BTreeSet<u32>> {
    host.enter(|| {
        let mut net = Net::open()?;
        let link = net.link(IFACE)?;
        let hooks = net.attached(&link)?;
        Ok([hooks.xdp, hooks.ingress, hooks.egress, hooks.redirect].into_iter().flatten().collect())
    })
}

/// Every file that shaper keeps on a host.
fn kept_files(host: &Host) -> Result<Vec<String>> {
    Ok(host.run("find /run/shaper -type f")?.lines().map(str::to_owned).collect())
}

#[track_caller]
fn assert_fails(outcome: Outcome, code: i32, cause: &str) {
    let clear = outcome.stderr.contains(cause) && outcome.stdout.is_empty();
    assert!(outcome.code == Some(code) && clear, "expected {code} and {cause:?}: {outcome:?}");
}

#[track_caller]
fn assert_says(output: &str, text: &str) {
    assert!(output.contains(text), "no {text:?} in:\n{output}");
}
