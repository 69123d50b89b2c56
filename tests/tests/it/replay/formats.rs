//! The captures that `replay` reads and writes.

use std::{fs, io::Read};

use shaper::snapshot::Snapshot;
use shaper_tests::capture::{START, words};

use super::*;

const RULE: &str = "--src 10.1.0.1 --dport 9000 --rate 10kB/s --burst 2kB";
const TIMES: [f64; 5] = [0.0, 0.0, 0.0, 125.0, 125.0];
const EXPECTED: &str = "PPDPD";

fn sample() -> Pcap {
    flow(TIMES.map(|time| (time, 1)))
}

/// The time since the start, the length and the data of each packet.
fn packets(file: &[u8]) -> Result<Vec<(Duration, u32, Vec<u8>)>> {
    let mut packets = Vec::new();
    shaper::capture::read(file, |packet| {
        packets.push((
            Duration::from_nanos(packet.time_ns) - START,
            packet.length,
            packet.data.to_vec(),
        ));
        Ok(())
    })?;
    Ok(packets)
}

#[test]
fn every_link_type_gives_the_same_verdicts_and_charges_the_uncut_length() -> Result<()> {
    let (host, frame) = (Host::new()?, from(1));
    let (ethernet, ip) = frame.split_at(packet::ETHERNET);
    let cooked = [&[0, 0, 0, 1, 0, 6][..], &[0; 8], &[8, 0]].concat();
    let cooked2 = [&[8, 0, 0, 0, 0, 0, 0, 2, 0, 1, 0, 6][..], &[0; 8]].concat();
    // A cooked header stands for an Ethernet header of 14 bytes, and raw IP has none.
    for (link_type, header, length) in
        [(1, ethernet, UNIT), (101, &[], UNIT), (113, &cooked, UNIT + 2), (276, &cooked2, UNIT + 6)]
    {
        let mut pcap = Pcap::new(link_type);
        TIMES.iter().for_each(|time| pcap.add(millis(*time), &[header, ip].concat(), length));
        assert_eq!(letters(&verdicts_in(&host, &pcap.0, RULE)?), EXPECTED, "{link_type}");

        host.write("in.pcap", &pcap.0)?;
        let totals: Snapshot =
            serde_json::from_str(&host.shaper(&format!("replay in.pcap --json {RULE}"))?)?;
        let total = totals.interfaces[0].total;
        assert_eq!((total.passed.bytes, total.dropped.bytes), (3000, 2000), "{link_type}");
    }
    Ok(())
}

#[test]
fn big_endian_pcap_and_pcapng_with_a_binary_clock_are_read() -> Result<()> {
    let big = |words: &[u32]| words.iter().flat_map(|word| word.to_be_bytes()).collect::<Vec<_>>();
    let mut pcap = big(&[0xa1b2_c3d4, 2 << 16 | 4, 0, 0, 65535, 1]);
    // A section, and an interface whose clock ticks 2^10 times a second.
    let mut pcapng = words(&[0x0a0d_0d0a, 28, 0x1a2b_3c4d, 1, !0, !0, 28]);
    pcapng.extend(words(&[1, 32, 1, 65535, 9 | 1 << 16, 0x8a, 0, 32]));
    for time in TIMES {
        pcap.extend([big(&[7, (time * 1e3) as u32, 60, 1000]), from(1)].concat());
        let block = words(&[6, 92, 0, 0, (time * 1.024) as u32, 60, 1000]);
        pcapng.extend([block, from(1), words(&[92])].concat());
    }
    for file in [pcap, pcapng] {
        assert_eq!(letters(&verdicts_in(&Host::new()?, &file, RULE)?), EXPECTED);
    }
    Ok(())
}

#[test]
fn what_passed_is_written_in_the_order_of_departure() -> Result<()> {
    let (host, mut pcap) = (Host::new()?, Pcap::new(ETHERNET));
    for (time, source) in [(0.0, 1), (0.0, 1), (0.0, 1), (0.0, 1), (150.0, 2)] {
        pcap.add(millis(time), &from(source), UNIT);
    }
    let expected = [(0.0, 1), (100.0, 1), (150.0, 2), (200.0, 1)]
        .map(|(time, source)| (millis(time), 1000, from(source)));
    for (name, magic) in [("out.pcap", 0xa1b2_3c4d), ("out.pcapng", 0x0a0d_0d0a)] {
        let flags = format!("--rate 10pps --over delay --queue 200ms --write {name}");
        piped(&host, &pcap.0, &flags)?.success()?;
        let file = fs::read(host.dir().join(name))?;
        assert!(file.starts_with(&words(&[magic])));
        assert_eq!(packets(&file)?, expected);
    }
    Ok(())
}

#[test]
fn a_capture_is_ingress_unless_the_rules_or_a_flag_say_egress() -> Result<()> {
    for (flags, expected) in [
        ("--direction egress", EXPECTED),
        ("--direction egress --as ingress", "PPPPP"),
        ("--direction both", EXPECTED),
        // On egress the rule looks for its source among destinations.
        ("--direction both --as egress", "PPPPP"),
    ] {
        assert_eq!(letters(&verdicts(&sample(), &format!("{RULE} {flags}"))?), expected, "{flags}");
    }
    Ok(())
}

#[test]
fn a_bad_capture_is_named_and_leaves_the_output_alone() -> Result<()> {
    let host = Host::new()?;
    let out = host.write("out.pcap", "precious")?;
    let mut wireless = Pcap::new(105);
    wireless.add(Duration::ZERO, &[0; 30], 30);
    let damaged = [sample().0, words(&[0, 0, u32::MAX, u32::MAX, 0])].concat();
    let section = words(&[0x0a0d_0d0a, 28, 0x1a2b_3c4d, 1, !0, !0, 28]);
    let short_block = [section.clone(), words(&[0x8000_0001, 8, 0, 0])].concat();
    let overlong_packet = [section, words(&[6, 32, 0, 0, 0, 99, 99, 32])].concat();
    for (file, cause) in [
        (&b""[..], "neither pcap nor pcapng"),
        (b"\x1f\x8b\x08", "compressed"),
        (&wireless.0, "link type 105"),
        (&damaged, "damaged after packet 5"),
        (&short_block, "damaged after packet 0"),
        (&overlong_packet, "damaged after packet 0"),
    ] {
        let outcome = piped(&host, file, "--rate 1mbit --write out.pcap")?;
        assert!(outcome.code == Some(1) && outcome.stderr.contains(cause), "{outcome:?}");
    }
    assert_eq!(host.try_shaper("replay out.pcap --rate 1mbit --write ./out.pcap")?.code, Some(2));
    assert_eq!(fs::read(out)?, b"precious");
    assert_eq!(fs::read_dir(host.dir())?.count(), 1);
    Ok(())
}

#[test]
fn a_capture_that_was_cut_off_is_read_as_far_as_it_goes() -> Result<()> {
    let file = sample().0;
    let outcome = piped(&Host::new()?, &file[..file.len() - 1], &format!("{RULE} --verdicts"))?;
    assert!(outcome.stderr.contains("middle of packet 5"), "{outcome:?}");
    assert_eq!(outcome.success()?.lines().count(), 4);
    Ok(())
}

#[test]
fn any_user_may_replay_and_a_closed_pipe_ends_it_quietly() -> Result<()> {
    let host = Host::new()?;
    host.write("in.pcap", flow(even(0.0, 1.0, 100_000)).0)?;
    let summary = host.shaper_as_nobody("replay in.pcap --rate 3mbps --top 1")?.success()?;
    assert!(summary.contains("3 Mbit/s (375 kB/s)") && summary.contains("10.1.0.1"), "{summary}");

    let mut command = host.shaper_command("replay in.pcap --rate 3mbps --verdicts");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let first = br#"{"packet": 1, "verdict": "pass", "delay_ns": 0}"#;
    let mut line = first.map(|_| 0);
    child.stdout.take().expect("a pipe").read_exact(&mut line)?;
    assert_eq!(&line, first);
    let output = child.wait_with_output()?;
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    Ok(())
}
