use std::time::Duration;

use proptest::{prelude::*, test_runner::RngSeed};

use super::assert_refused;
use crate::rules::{
    Amount,
    Kind::{self, Bits, Connections, Packets},
    Rate, Size, Time, units,
};

fn rate(kind: Kind, count: u64, seconds: u64) -> Rate {
    Rate::Limited { amount: Amount::whole(kind, count), period: Duration::from_secs(seconds) }
}

#[test]
fn rates_are_read_exactly() {
    for text in
        ["3mbps", "3Mbps", "3 Mbit/s", "3mbit", "3MBIT", "3Mb/s", "375kB/s", " 3e6 bit/sec "]
    {
        assert_eq!(text.parse(), Ok(rate(Bits, 3_000_000, 1)), "{text}");
    }
    for (text, expected) in [
        ("1.5gbit", rate(Bits, 1_500_000_000, 1)),
        ("40.96Gbps", rate(Bits, 40_960_000_000, 1)),
        ("512kbit", rate(Bits, 512_000, 1)),
        ("3MB/s", rate(Bits, 24_000_000, 1)),
        ("2MiB/s", rate(Bits, 16 << 20, 1)),
        ("10GB/day", rate(Bits, 80_000_000_000, 86_400)),
        ("10 gigabytes per hour", rate(Bits, 80_000_000_000, 3600)),
        ("10tbit", rate(Bits, 10_000_000_000_000, 1)),
        ("10pps", rate(Packets, 10, 1)),
        ("14.88Mpps", rate(Packets, 14_880_000, 1)),
        ("600packets/min", rate(Packets, 600, 60)),
        ("1packet/5s", rate(Packets, 1, 5)),
        ("1packet/day", rate(Packets, 1, 86_400)),
        ("10conn/s", rate(Connections, 10, 1)),
        ("0conn/min", Rate::zero(Connections)),
        ("0", Rate::ZERO),
        ("Unlimited", Rate::Unlimited),
    ] {
        assert_eq!(text.parse(), Ok(expected), "{text}");
    }
}

#[test]
fn sizes_are_amounts_or_times() {
    let amount = |kind, count| Size::Amount(Amount::whole(kind, count));
    let millis = |count| Size::Time(Duration::from_millis(count));
    for (text, expected) in [
        ("24mbit", amount(Bits, 24_000_000)),
        ("1500bytes", amount(Bits, 12_000)),
        ("64KiB", amount(Bits, 8 << 16)),
        ("5GB", amount(Bits, 40_000_000_000)),
        ("20packets", amount(Packets, 20)),
        ("100conn", amount(Connections, 100)),
        ("0", millis(0)),
        ("250ms", millis(250)),
        ("1.5 s", millis(1500)),
        ("10MIN", millis(600_000)),
        ("1h 30min", millis(5_400_000)),
        ("1day", millis(86_400_000)),
    ] {
        assert_eq!(text.parse(), Ok(expected), "{text}");
    }
}

#[test]
fn a_refusal_names_its_cause() {
    for text in ["3mb", "3mb/s", "3MBps", "3MBPS", "3MB/S", "512kb/s"] {
        assert_refused(text.parse::<Rate>(), "could be bits or bytes");
    }
    for (text, cause) in [
        ("3", "has no unit"),
        ("3/s", "has no unit"),
        ("3M", "could be bits, bytes or packets"),
        ("1,500kbit", "comma"),
        ("1.500.000bit", "not a number"),
        ("-3mbit", "negative"),
        ("", "does not start with a number"),
        ("10GB", "a rate needs a time"),
        ("3mbps/s", "time twice"),
        ("3mbit/0s", "no time"),
        ("3mbit/fortnight", "no known time"),
        ("3 furlongs", "unknown unit"),
        ("10.1tbit", "above the highest rate, 10 Tbit/s"),
        ("1packet/2days", "below the lowest rate"),
        ("0.0000001pps", "too many decimals"),
        ("1e100bit", "largest amount"),
    ] {
        assert_refused(text.parse::<Rate>(), cause);
    }
    for (text, cause) in [
        ("100", "has no unit"),
        ("10m", "minutes, megabits or megabytes"),
        ("3mbps", "is a rate"),
        ("3MB/s", "is a rate"),
        ("1500b", "bits or bytes"),
        ("2PB", "largest amount"),
        ("367days", "longer than 366 days"),
    ] {
        assert_refused(text.parse::<Size>(), cause);
    }
    assert_refused(units::time("1M"), "minutes or months");
    assert_refused(units::time("1 5s"), "a space in its number");
}

#[test]
fn quantities_print_as_people_write_them() {
    for text in
        ["3 Mbit/s", "40 Mbit/s", "2 MiB/s", "10 GB/day", "14.88 Mpps", "1 packet/5s", "10 conn/s"]
    {
        assert_eq!(text.parse::<Rate>().unwrap().to_string(), text);
    }
    for text in ["24 Mbit", "64 KiB", "20 packets", "250 ms", "2 days", "0"] {
        assert_eq!(text.parse::<Size>().unwrap().to_string(), text);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn what_is_printed_reads_back(
        kind in prop::sample::select(vec![Bits, Packets, Connections]),
        digits in 1..10_000_000u128,
        factor in prop::sample::select(vec![1, 1000, 1 << 13, 1_000_000, 8_000_000 << 10]),
        nanos in 1..86_400_000_000_000u64,
    ) {
        let (amount, time) = (Amount { kind, millionths: digits * factor }, Duration::from_nanos(nanos));
        prop_assert_eq!(amount.to_string().parse(), Ok(Size::Amount(amount)));
        prop_assert_eq!(Time(time).to_string().parse(), Ok(Size::Time(time)));
        let rate = Rate::Limited { amount, period: time };
        match format!("{rate:#}").parse::<Rate>() {
            Ok(read) => prop_assert_eq!(read, rate),
            Err(fault) => prop_assert!(fault.0.contains("est rate"), "{}", fault),
        }
    }
}
