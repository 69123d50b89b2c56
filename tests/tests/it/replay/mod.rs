//! `shaper replay`, and through it the results that other limiters give.

mod formats;
mod moving;
mod vectors;

use std::{io::Write, process::Stdio, thread, time::Duration};

use anyhow::Result;
use serde_json::Value;
use shaper_tests::{
    Host, Outcome,
    capture::{ETHERNET, Pcap},
    packet,
};

/// Bytes in one unit of cost, so that `10kB/s` is ten a second.
const UNIT: usize = 1000;

fn millis(count: f64) -> Duration {
    Duration::from_secs_f64(count / 1000.0)
}

/// The headers of a packet from `10.1.0.{source}`.
fn from(source: u8) -> Vec<u8> {
    packet::udp(&format!("10.1.0.{source}:5000"), "10.0.0.2:9000", 60)
}

/// One flow: the time in milliseconds and the cost of each packet.
fn flow(packets: impl IntoIterator<Item = (f64, usize)>) -> Pcap {
    let (mut pcap, frame) = (Pcap::new(ETHERNET), from(1));
    packets.into_iter().for_each(|(time, cost)| pcap.add(millis(time), &frame, cost * UNIT));
    pcap
}

/// `count` packets of cost 1, `gap` milliseconds apart from `start` on.
fn even(start: f64, gap: f64, count: usize) -> impl Iterator<Item = (f64, usize)> + Clone {
    (0..count).map(move |index| (start + gap * index as f64, 1))
}

/// Runs `replay` with the capture on standard input.
fn piped(host: &Host, capture: &[u8], flags: &str) -> Result<Outcome> {
    let (reader, mut writer) = std::io::pipe()?;
    thread::scope(|scope| {
        // A command that refuses its flags reads nothing.
        scope.spawn(move || writer.write_all(capture).ok());
        Outcome::of(host.shaper_command(&format!("replay - {flags}")).stdin(Stdio::from(reader)))
    })
}

fn verdicts_in(host: &Host, capture: &[u8], flags: &str) -> Result<Vec<Value>> {
    let lines = piped(host, capture, &format!("--verdicts {flags}"))?.success()?;
    Ok(lines.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
}

fn verdicts(pcap: &Pcap, flags: &str) -> Result<Vec<Value>> {
    verdicts_in(&Host::new()?, &pcap.0, flags)
}

fn verdicts_under(pcap: &Pcap, rules: &str) -> Result<Vec<Value>> {
    let host = Host::new()?;
    host.write("rules.toml", rules)?;
    verdicts_in(&host, &pcap.0, "--config rules.toml")
}

/// P for a pass and D for a drop.
fn letters(verdicts: &[Value]) -> String {
    verdicts.iter().map(|line| if line["verdict"] == "pass" { 'P' } else { 'D' }).collect()
}

fn passes(verdicts: &[Value]) -> usize {
    letters(verdicts).matches('P').count()
}

/// The times in milliseconds at which the packets of one flow leave, of those that do.
fn departures(packets: impl IntoIterator<Item = (f64, usize)>, flags: &str) -> Result<Vec<f64>> {
    let packets: Vec<_> = packets.into_iter().collect();
    let verdicts = verdicts(&flow(packets.clone()), flags)?;
    let leaves =
        |((time, _), line): (&(f64, _), &Value)| Some(time + line["delay_ns"].as_f64()? / 1e6);
    Ok(packets.iter().zip(&verdicts).filter_map(leaves).collect())
}

/// How many of `times` fall in each of the first `seconds`.
fn each_second(times: &[f64], seconds: usize) -> Vec<f64> {
    let within = |second| times.iter().filter(|time| (**time / 1000.0) as usize == second).count();
    (0..seconds).map(|second| within(second) as f64).collect()
}

#[track_caller]
fn assert_each_within(actual: &[f64], expected: &[f64], margin: f64) {
    let close = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() <= margin);
    assert!(close && actual.len() == expected.len(), "{actual:?} is not {expected:?} ± {margin}");
}
