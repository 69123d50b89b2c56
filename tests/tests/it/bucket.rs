//! The token bucket in the loaded program: other limiters' expected results, and the arithmetic
//! that they get wrong.

use std::time::{Duration, Instant};

use anyhow::Result;
use shaper::{
    kernel::{Rig, RigClock, RigHook},
    rules::parse_limits,
};
use shaper_tests::{
    assert_near, on_cpus,
    packet::{self, Flags},
    pin_to_cpu,
    rig::{Offer, Stream, load, ms, one_rule, rule},
};

fn frame(length: usize) -> Vec<u8> {
    packet::udp("10.0.0.1:4000", "10.0.0.2:9000", length)
}

/// Plays `time in ms:cost in hundreds of bytes` and `P` or `D`, comma-separated.
fn expect(rig: &Rig, script: &str) -> Result<()> {
    for (index, step) in script.split(", ").enumerate() {
        let words: Vec<_> = step.split([':', ' ']).collect();
        rig.set_time(ms(words[0].parse()?));
        let passed = rig.passes(&frame(words[1].parse::<usize>()? * 100))?;
        assert_eq!(passed, words[2] == "P", "step {index}, {step}");
    }
    Ok(())
}

#[test]
fn go_sequence_of_costs_holds_on_every_hook() -> Result<()> {
    for (hook, direction) in
        [(RigHook::Xdp, "ingress"), (RigHook::TcIngress, "ingress"), (RigHook::TcEgress, "egress")]
    {
        let keys = format!("rate = '1000bytes/s'; burst = '300bytes'; direction = '{direction}'");
        expect(
            &load(hook, &rule(&keys))?,
            "0:2 P, 0:2 D, 0:1 P, 0:1 D, 200:1 P, 300:1 P, 400:1 P, 400:1 P, 400:1 D, 400:1 D, 900:3 P",
        )?;
    }
    Ok(())
}

#[test]
fn fifteen_at_once_from_three_threads_get_five_tokens() -> Result<()> {
    let rig = one_rule("rate = '1pps'; burst = '5packets'")?;
    for port in 1..=50 {
        let frame = packet::udp(&format!("10.0.0.1:{}", 4000 + port), "10.0.0.2:9000", 100);
        assert_eq!(on_cpus(3, |_| rig.admitted(&frame, 5))?.iter().sum::<u64>(), 5, "flow {port}");
    }
    Ok(())
}

#[test]
fn a_long_run_gets_the_burst_and_the_rate() -> Result<()> {
    let rig = one_rule("rate = '100pps'; burst = '100packets'")?;
    let fates = rig.play(&[Stream { frame: frame(100), per_second: 500.0 }], ms(0)..ms(5000))?;
    assert!((599..=601).contains(&fates[0].passed()), "{} passed", fates[0].passed());
    Ok(())
}

#[test]
fn an_empty_bucket_fills_from_its_first_packet() -> Result<()> {
    let rig = one_rule("rate = '10000bytes/s'; burst = '1000bytes'; initial = '0'")?;
    expect(&rig, "0:1 D, 97:9 P, 97:1 D, 100:1 P, 100:1 D")
}

#[test]
fn a_clock_that_steps_back_earns_nothing() -> Result<()> {
    let rig = one_rule("rate = '1000bytes/s'; burst = '300bytes'")?;
    expect(&rig, "9000:3 P, 2000:1 D, 8000:1 D, 9000:1 D, 9100:1 P, 9100:1 D")
}

#[test]
fn the_tightest_of_three_limits_decides_after_a_long_idle() -> Result<()> {
    let limits = [("hour", 700_000, "h"), ("minute", 14_500, "min"), ("second", 300, "s")].map(
        |(name, n, unit)| {
            rule(&format!("name = '{name}'; rate = '{n}packets/{unit}'; burst = '{n}packets'"))
        },
    );
    let rig = load(RigHook::Xdp, &limits.concat())?;
    assert!(rig.passes(&frame(100))?);
    rig.set_time(Duration::from_hours(12));
    assert_eq!(rig.admitted(&frame(100), 301)?, 300);
    Ok(())
}

#[test]
fn new_connections_get_the_initial_tokens_and_established_ones_are_untouched() -> Result<()> {
    let rig = one_rule("per = 'src'; rate = '10conn/s'; burst = '100conn'; initial = '10conn'")?;
    let segment = |port, flags| packet::tcp(&format!("10.0.0.1:{port}"), "10.0.0.2:443", flags, 60);
    let admitted = (5000..5200).map(|port| rig.admitted(&segment(port, Flags::Syn), 1));
    assert_eq!(admitted.sum::<Result<u64>>()?, 10);
    assert_eq!(rig.admitted(&segment(4000, Flags::Ack), 200)?, 200);
    Ok(())
}

#[test]
fn rates_below_one_a_second_are_kept() -> Result<()> {
    let rig = one_rule("rate = '1packet/5s'; burst = '5packets'")?;
    assert_eq!(rig.admitted(&frame(100), 6)?, 5);
    expect(&rig, "4980:1 D, 5000:1 P, 5000:1 D")?;
    expect(&one_rule("rate = '1packet/day'")?, "0:1 P, 86399000:1 D, 86400000:1 P, 86400000:1 D")
}

#[test]
fn a_window_passes_its_amount_in_each_interval() -> Result<()> {
    let rig = one_rule("rate = '5pps'; window = true")?;
    for (time, offered, passed) in [(0, 5, 5), (999, 1, 0), (1000, 6, 5)] {
        rig.set_time(ms(time));
        assert_eq!(rig.admitted(&frame(100), offered)?, passed, "at {time} ms");
    }
    Ok(())
}

#[test]
fn a_packet_larger_than_the_burst_passes_from_a_full_bucket_on_debt() -> Result<()> {
    let rig = one_rule("rate = '1000bytes/s'; burst = '300bytes'")?;
    expect(&rig, "0:10 P, 780:1 D, 800:1 P, 1080:10 D, 1100:10 P")
}

#[test]
fn a_flood_at_line_rate_still_earns_the_rate() -> Result<()> {
    const LINE_RATE: f64 = 14.88e6;
    // The precise clock moves on every packet, by a fortieth of a byte.
    let rig = one_rule("rate = '3mbit'; burst = '600bytes'; initial = '0'")?;
    let fates = rig.play(&[Stream { frame: frame(60), per_second: LINE_RATE }], ms(0)..ms(2))?;
    assert_eq!(fates[0].passed(), 750 / 60);

    let rig = one_rule("rate = '3mbit'; initial = '0'")?;
    for step in 0..=10 {
        rig.set_time(ms(20 * step));
        rig.repeat(&frame(60), (LINE_RATE * 0.020) as u32)?;
    }
    assert_near("bytes", rig.stats()?.total.passed.bytes as f64, 75_000.0, 0.001);
    Ok(())
}

#[test]
fn high_rates_are_met_within_a_thousandth_on_both_clocks() -> Result<()> {
    let cases: Vec<_> = [3.0, 5.0, 40.96, 400.0]
        .into_iter()
        .flat_map(|gigabits| [(gigabits, "250ms", ms(20)), (gigabits, "10ms", ms(5))])
        .zip(9000..)
        .collect();
    let rules = cases.iter().map(|((gigabits, burst, _), port)| {
        rule(&format!(
            "name = 'to-{port}'; dport = [{port}]; rate = '{gigabits}gbit'; burst = '{burst}'; initial = '0'"
        ))
    });
    let rig = load(RigHook::Xdp, &rules.collect::<String>())?;
    for (index, ((gigabits, burst, step), port)) in cases.into_iter().enumerate() {
        let frame = packet::udp("10.0.0.1:4000", &format!("10.0.0.2:{port}"), 1514);
        let (start, time) = (Duration::from_secs(index as u64), ms(40));
        let earned = |time: Duration| gigabits * 1e9 / 8.0 / 1514.0 * time.as_secs_f64();
        rig.set_time(start);
        let mut passed = rig.admitted(&frame, 1)?;
        for number in 1..=time.div_duration_f64(step).round() as u32 {
            rig.set_time(start + step * number);
            passed += rig.admitted(&frame, (earned(step) * 1.1) as u32)?;
        }
        assert_near(
            &format!("{gigabits} Gbit/s, burst {burst}"),
            passed as f64,
            earned(time),
            0.001,
        );
    }
    Ok(())
}

#[test]
fn five_gigabytes_of_burst_are_exact_also_after_a_year() -> Result<()> {
    let rig = one_rule("rate = '40gbit'; burst = '5GB'")?;
    for time in [Duration::ZERO, Duration::from_hours(365 * 24)] {
        rig.set_time(time);
        assert_eq!(rig.admitted(&frame(3125), 1_610_000)?, 1_600_000, "at {time:?}");
    }
    Ok(())
}

#[test]
fn a_flow_that_moves_to_another_cpu_keeps_its_burst() -> Result<()> {
    let rig = one_rule("rate = '3mbit'; burst = '24mbit'")?;
    let mut bits = 0.0;
    for (cpu, time) in [ms(0)..ms(100), ms(100)..ms(4000)].into_iter().enumerate() {
        pin_to_cpu(cpu)?;
        bits += rig.play(&[Stream::megabits(frame(1000), 12.0)], time)?[0].passed() as f64 * 8000.0;
    }
    assert_near("bits", bits, 24e6 + 3e6 * 4.0, 0.01);
    Ok(())
}

#[test]
fn two_cpus_on_one_bucket_keep_the_ceiling() -> Result<()> {
    const RATE: f64 = 100_000.0;
    // On ticks, on the precise clock, and with no key.
    for (per, burst) in [("flow", 25_000.0), ("flow", 100.0), ("total", 25_000.0)] {
        let keys = format!("per = '{per}'; rate = '{RATE}pps'; burst = '{burst}packets'");
        // A repeated run of XDP patches kernel code that the other CPU is in, which crashes QEMU 7.
        let rig = Rig::load(&parse_limits(&rule(&keys))?, RigHook::TcIngress, RigClock::Real)?;
        let start = Instant::now();
        on_cpus(2, |_| rig.repeat(&frame(100), 1_000_000))?;
        let time = (start.elapsed() + 5 * rig.tick()).as_secs_f64();
        let total = rig.stats()?.total;
        let passed = total.passed.packets as f64;
        assert!(passed <= burst * 1.1 + RATE * time + 1.0, "{keys}: {passed} in {time} s");
        assert!(passed >= burst * 0.9, "{keys}: only {passed}");
        assert_eq!(total.passed.packets + total.dropped.packets, 2_000_000);
    }
    Ok(())
}
