//! Rates that move: warm-up, gauges and yielding, whether the excess is dropped or delayed.

use std::time::Duration;

use anyhow::{Context, Result};
use shaper::kernel::{Rig, RigHook};
use shaper_tests::{
    assert_near, packet,
    rig::{Fate, Offer, Stream, load, ms, one_rule, rule},
};

/// Runs `test` with the rule under each `over`. Any `others` are loaded beside it.
fn each_action(keys: &str, others: &str, test: impl Fn(&mut Rig) -> Result<()>) -> Result<()> {
    for over in ["drop", "delay"] {
        // Shown if the test fails.
        println!("over = {over}; {keys}");
        let limits = rule(&format!(
            "name = 'x'; direction = 'egress'; dport = [9000]; over = '{over}'; {keys}"
        ));
        test(&mut load(RigHook::TcEgress, &(limits + others))?).context(over)?;
    }
    Ok(())
}

fn stream(port: u16, per_second: f64) -> Stream {
    Stream { frame: packet::udp("10.0.0.1:4000", &format!("10.0.0.2:{port}"), 100), per_second }
}

fn offer(rig: &Rig, per_second: f64, from: u64, to: u64) -> Result<Fate> {
    Ok(rig.play(&[stream(9000, per_second)], ms(from)..ms(to))?.remove(0))
}

fn assert_seconds(fate: &Fate, from: u64, expected: &[u64]) {
    let second = |n| fate.passed_in(ms(from + 1000 * n)..ms(from + 1000 * (n + 1)));
    let counts: Vec<_> = (0..expected.len() as u64).map(second).collect();
    let close = counts.iter().zip(expected).all(|(count, expected)| count.abs_diff(*expected) <= 2);
    assert!(close, "admitted {counts:?}, not {expected:?}");
}

const WARMING: &str = "rate = '100pps'; burst = '0'; warm-up = '10s'";

#[test]
fn a_saturated_bucket_warms_along_the_curve_and_silence_cools_it() -> Result<()> {
    each_action(WARMING, "", |rig| {
        let curve = [34, 36, 38, 40, 43, 47, 51, 58, 68, 85, 100, 100];
        assert_seconds(&offer(rig, 10_000.0, 0, 12_000)?, 0, &curve);
        assert_seconds(&offer(rig, 10_000.0, 22_200, 24_200)?, 22_200, &curve[..2]);
        Ok(())
    })
}

#[test]
fn gaps_shrink_as_in_guava() -> Result<()> {
    let cases: [(&str, &[f64]); 2] = [
        ("rate = '2pps'; cold-factor = 3", &[1375.0, 1125.0, 875.0, 625.0, 500.0, 500.0]),
        ("rate = '5pps'; cold-factor = 10", &[1752.5, 1257.5, 762.5, 300.2, 200.0]),
    ];
    for (keys, gaps) in cases {
        each_action(&format!("{keys}; burst = '0'; warm-up = '4s'"), "", |rig| {
            let departures = offer(rig, 2000.0, 0, 5200)?.departures;
            assert!(departures.len() > gaps.len(), "only {departures:?}");
            for (pair, &gap) in departures.windows(2).zip(gaps) {
                assert_near("a gap", (pair[1] - pair[0]).as_secs_f64() * 1e3, gap, 0.01);
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn time_and_light_load_do_not_warm_a_bucket() -> Result<()> {
    each_action(WARMING, "", |rig| {
        assert_eq!(offer(rig, 2.0, 0, 60_000)?.dropped, 0);
        let first_second = offer(rig, 5000.0, 60_000, 61_000)?.passed_in(ms(60_000)..ms(61_000));
        assert!((32..45).contains(&first_second), "{first_second} were admitted");
        Ok(())
    })
}

#[test]
fn a_rate_below_the_cold_factor_still_warms_up() -> Result<()> {
    each_action("rate = '2pps'; burst = '0'; warm-up = '10s'; cold-factor = 5", "", |rig| {
        let fate = offer(rig, 200.0, 0, 25_000)?;
        assert!(fate.passed_in(ms(0)..ms(5000)) <= 3);
        assert_near("warm", fate.passed_in(ms(15_000)..ms(25_000)) as f64, 20.0, 0.05);
        Ok(())
    })
}

#[test]
fn a_cold_bucket_has_a_smaller_burst_and_each_key_warms_alone() -> Result<()> {
    let rig = one_rule("rate = '100pps'; burst = '30packets'; warm-up = '10s'")?;
    assert_seconds(&offer(&rig, 500.0, 0, 14_000)?, 12_000, &[100, 100]);
    assert_near("a cold burst", rig.admitted(&stream(9001, 0.0).frame, 100)? as f64, 10.0, 0.1);
    Ok(())
}

#[test]
fn the_rate_follows_a_gauge_between_its_marks() -> Result<()> {
    let keys = "rate = '1000pps'; min-rate = '100pps'; gauge = 'file:/run/load';\
                gauge-low = 1024; gauge-high = 2048";
    each_action(keys, "", |rig| {
        let steps = [(100, 1000), (1024, 1000), (1536, 550), (2048, 100), (3072, 100), (0, 1000)];
        for ((reading, rate), step) in steps.into_iter().zip(0..) {
            let start = 3000 * step;
            rig.set_time(ms(start));
            rig.set_gauge("x", reading.into())?;
            let fate = offer(rig, 3000.0, start, start + 3000)?;
            let passed = fate.passed_in(ms(start + 2000)..ms(start + 3000));
            assert_near(&format!("at a reading of {reading}"), passed as f64, rate.into(), 0.02);
            let shown = rig.stats()?.rules[0].rate.context("a rate")?.per_second;
            assert_near("the rate in stats", shown, rate.into(), 0.001);
        }
        Ok(())
    })
}

#[test]
fn a_rule_yields_while_another_is_busy() -> Result<()> {
    let keys = "rate = '100pps'; min-rate = '0'; yield-to = 'y'; yield-above = '10pps'";
    let other =
        rule("name = 'y'; direction = 'egress'; dport = [53]; per = 'total'; rate = '1000pps'");
    each_action(keys, &other, |rig| {
        for ((busy, expected), phase) in [(9.0, 150), (20.0, 0), (9.0, 150)].into_iter().zip(0..) {
            let start = Duration::from_secs(5 * phase);
            let fates =
                rig.play(&[stream(9000, 50.0), stream(53, busy)], start..start + ms(5000))?;
            let settled = fates[0].passed_in(start + ms(2000)..start + ms(5000));
            assert_eq!((settled, fates[1].dropped), (expected, 0), "with y at {busy} a second");
        }
        Ok(())
    })
}
