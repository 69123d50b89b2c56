//! Rates that move, with figures from Sentinel and Guava, under both `drop` and `delay`.

use super::*;

const OVERS: [&str; 2] = ["--over drop", "--over delay"];

fn gaps(times: &[f64], count: usize) -> Vec<f64> {
    times.windows(2).take(count).map(|pair| pair[1] - pair[0]).collect()
}

#[test]
fn a_cold_bucket_warms_up_under_load() -> Result<()> {
    let expected = [34, 36, 38, 40, 43, 47, 51, 58, 68, 85, 100, 100].map(f64::from);
    for over in OVERS {
        let flags = format!("--rate 100pps --burst 0 --warm-up 10s {over}");
        let left = departures(even(0.0, 0.1, 120_000), &flags)?;
        assert_each_within(&each_second(&left, 12), &expected, 2.0);
    }
    Ok(())
}

#[test]
fn the_gaps_of_a_warm_up_are_guavas() -> Result<()> {
    for (flags, expected) in [
        ("--rate 2pps", &[1375.0, 1125.0, 875.0, 625.0, 500.0, 500.0][..]),
        ("--rate 5pps --cold-factor 10", &[1752.5, 1257.5, 762.5, 300.2, 200.0]),
    ] {
        let flags = format!("{flags} --burst 0 --warm-up 4s");
        let dropping = departures(even(0.0, 0.5, 12_000), &flags)?;
        assert_each_within(&gaps(&dropping, expected.len()), expected, 2.0);
        let queueing =
            departures(even(0.0, 0.0, 8), &format!("{flags} --over delay --queue 1min"))?;
        assert_each_within(&gaps(&queueing, expected.len()), expected, 2.0);
    }
    Ok(())
}

#[test]
fn traffic_warms_a_bucket_and_silence_cools_it() -> Result<()> {
    for over in OVERS {
        let flags = format!("--rate 100pps --burst 0 --warm-up 2s {over}");
        // Saturated for 4 s, silent for 3 s, a trickle for 10 s, then saturated again.
        let busy = |start| even(start, 0.5, 8000);
        let offered = busy(0.0).chain(even(7000.0, 1000.0, 10)).chain(busy(17_000.0));
        let counts = each_second(&departures(offered, &flags)?, 21);
        assert_each_within(&[counts[3], counts[17], counts[20]], &[100.0, counts[0], 100.0], 3.0);
        assert!(counts[0] < 45.0, "{counts:?}");
    }
    Ok(())
}

#[test]
fn a_rate_under_the_cold_factor_still_warms_up() -> Result<()> {
    for over in ["--over drop", "--over delay --queue 5s"] {
        let flags = format!("--rate 1pps --burst 0 --warm-up 10s {over}");
        let mut left = departures(even(0.0, 10.0, 3000), &flags)?;
        left.retain(|time| *time > 20_000.0);
        assert_each_within(&gaps(&left, 3), &[1000.0; 3], 11.0);
    }
    Ok(())
}

#[test]
fn a_gauge_moves_the_rate_between_its_marks() -> Result<()> {
    const RULE: &str = "--rate 1000pps --min-rate 100pps --gauge memory:host \
                        --gauge-low 1024B --gauge-high 2048B";
    for over in OVERS {
        for (reading, rate) in
            [(100, 1000.0), (1024, 1000.0), (1536, 550.0), (2048, 100.0), (3072, 100.0)]
        {
            let left =
                departures(even(0.0, 0.5, 8000), &format!("{RULE} {over} --reading {reading}"))?;
            assert_each_within(&each_second(&left, 4)[3..], &[rate], 2.0);
        }
    }
    Ok(())
}

#[test]
fn a_rule_yields_while_another_is_busy() -> Result<()> {
    for over in ["drop", "delay"] {
        let rules = format!(
            "[[rule]]\nname = 'y'\nsrc = '10.1.0.1'\nrate = '1000pps'\n\
             [[rule]]\nname = 'x'\nsrc = '10.1.0.2'\nrate = '1000pps'\nover = '{over}'\n\
             yield-to = 'y'\nyield-above = '10pps'\nmin-rate = 0"
        );
        for (y_a_second, x_passes) in [(9, "P"), (20, "D")] {
            // Y runs for 6 s and X from the third second on, and again once Y has long stopped.
            let y = even(0.0, 1000.0 / y_a_second as f64, 6 * y_a_second).map(|p| (p.0, 1));
            let x = even(2005.0, 20.0, 200).chain(even(9000.0, 20.0, 50)).map(|p| (p.0, 2));
            let mut packets: Vec<_> = y.chain(x).collect();
            packets.sort_by(|a, b| a.0.total_cmp(&b.0));
            let mut pcap = Pcap::new(ETHERNET);
            packets.iter().for_each(|&(time, source)| pcap.add(millis(time), &from(source), UNIT));

            let all = letters(&verdicts_under(&pcap, &rules)?);
            let of = |source| -> String {
                all.chars().zip(&packets).filter(|(_, p)| p.1 == source).map(|(c, _)| c).collect()
            };
            assert_eq!(of(1), "P".repeat(6 * y_a_second), "{over}");
            assert_eq!(of(2), x_passes.repeat(200) + &"P".repeat(50), "{over}");
        }
    }
    Ok(())
}
