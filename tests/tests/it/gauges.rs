//! Rates that follow a gauge, driven by a real daemon.

use std::{
    fs,
    io::{Read, Write},
    process::Stdio,
    sync::mpsc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use shaper::kernel::Session;
use shaper_tests::{
    Host, Pair, SERVER, built,
    daemon::Daemon,
    stalls::unless_stalled,
    udp::{Receiver, Sender},
    wait_for,
};

use crate::serve::rate;

/// 1000 packets a second up to a reading of 10, and 100 from 20.
fn attach(host: &Host, interface: &str, gauge: &str) -> Result<String> {
    host.shaper(&format!(
        "attach --iface {interface} --per total --rate 1000pps --min-rate 100pps \
         --gauge {gauge} --gauge-low 10 --gauge-high 20"
    ))
}

fn wait_for_rate(host: &Host, interface: &str, expected: f64) -> Result<()> {
    wait_for(&format!("a rate of {expected}"), || {
        Ok(rate(host, interface).is_some_and(|rate| (rate - expected).abs() < 1.0))
    })
}

#[test]
fn the_rate_at_the_receiver_follows_the_memory_of_a_process() -> Result<()> {
    let Pair { client, server } = Pair::new()?;
    let _daemon = Daemon::serve(&server, "")?;
    // Holds as many MiB as each line says, and answers when it does.
    let script = "$| = 1; undef $memory; vec($memory, $_ << 20, 8) = 1; print 1";
    let mut perl = server.command("perl");
    let mut process =
        perl.args(["-ne", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut answers = process.stdout.take().context("no pipe")?;
    let mut input = process.stdin.take().context("no pipe")?;
    server.shaper(&format!(
        "attach --iface eth0 --per total --rate 1000pps --min-rate 200pps --burst 100ms \
         --gauge memory:pid:{} --gauge-low 16MiB --gauge-high 32MiB",
        process.id()
    ))?;
    let receiver = Receiver::bind(&server, 9000)?;
    let sender = Sender::new(&client, (SERVER, 9000))?;
    let mut follows = |mebibytes: u32, expected: f64| -> Result<()> {
        writeln!(input, "{mebibytes}")?;
        answers.read_exact(&mut [0])?;
        let settled = SystemTime::now() + Duration::from_millis(500);
        let sent = sender.pace(16e6, Duration::from_millis(1500))?;
        let received = receiver.so_far().between(settled, sent.end);
        let rate = received.packets() as f64 / received.seconds();
        ensure!((rate / expected - 1.0).abs() < 0.1, "{rate} packets a second, not {expected}");
        Ok(())
    };
    unless_stalled(|_| {
        follows(1, 1000.0)?;
        follows(48, 200.0)?;
        follows(1, 1000.0)
    })?;
    drop(input);
    Ok(process.wait().map(drop)?)
}

#[test]
fn a_failed_reading_keeps_the_last_rate_and_shows_its_age() -> Result<()> {
    let host = Host::new()?;
    let refusal = attach(&host, "lo", "file:reading").expect_err("no daemon is running");
    assert!(format!("{refusal:#}").contains("serve"));

    let daemon = Daemon::serve(&host, "--no-metrics")?;
    host.write("reading", "15\n")?;
    attach(&host, "lo", "file:reading")?;
    wait_for_rate(&host, "lo", 550.0)?;
    host.write("reading", "oops")?;
    wait_for("a warning", || Ok(host.shaper("stats")?.contains("keeps its last rate")))?;
    let gauge = host.stats("lo")?.rules[0].gauge.context("no gauge")?;
    assert!(gauge.reading == Some(15.0) && gauge.age_seconds > Some(2.0), "{gauge:?}");
    wait_for_rate(&host, "lo", 550.0)?;
    assert_eq!(daemon.process.output().matches("one number").count(), 1);

    host.write("reading", "25")?;
    wait_for_rate(&host, "lo", 100.0)?;
    daemon.process.wait_for_output("works again")
}

#[test]
fn gauges_and_scrapes_go_on_while_a_change_takes_long() -> Result<()> {
    let Pair { server, client: _client } = Pair::new()?;
    server.write("rules.toml", "[[interface]]\nname = 'lo'\n[[interface.rule]]\nrate = '1gbit'")?;
    let mut daemon = Daemon::serve(&server, "--config rules.toml")?;
    server.write("reading", "15")?;
    attach(&server, "eth0", "file:reading")?;
    wait_for_rate(&server, "eth0", 550.0)?;

    let session = server.enter(Session::open)?;
    daemon.process.signal(rustix::process::Signal::HUP)?;
    daemon.wait_for_notice("RELOADING=1")?;
    server.write("reading", "20")?;
    wait_for("the rate", || Ok(daemon.metric("shaper_rule_rate_packets")?.round() == 100.0))?;
    drop(session);
    daemon.wait_for_notice("READY=1")
}

#[test]
fn a_gauge_that_hangs_or_panics_holds_up_no_other() -> Result<()> {
    let host = Host::new()?;
    let ((release, nothing), (started, starts)) = (mpsc::channel::<f64>(), mpsc::channel());
    let stuck =
        move || started.send(()).map_err(anyhow::Error::from).and_then(|()| Ok(nothing.recv()?));
    let daemon = shaper::serve::Daemon::default()
        .no_metrics()
        .gauge("stuck", stuck)
        .gauge("broken", || -> Result<f64> { std::panic::resume_unwind(Box::new(())) })
        .gauge("not-a-number", || Ok(f64::NAN));
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let thread = host.spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            tokio::select! {
                Err(error) = daemon.serve() => Err(error),
                _ = stopped => Ok(()),
            }
        })
    });

    let gauges = ["custom:stuck", "custom:broken", "custom:not-a-number", "file:reading"];
    for (number, gauge) in gauges.iter().enumerate() {
        host.run(&format!("ip tuntap add tap{number} mode tap"))?;
        wait_for("the daemon", || Ok(attach(&host, &format!("tap{number}"), gauge).is_ok()))?;
    }
    for (reading, expected) in [("20", 100.0), ("15", 550.0), ("10", 1000.0)] {
        host.write("reading", reading)?;
        wait_for_rate(&host, "tap3", expected)?;
    }
    assert_eq!(starts.try_iter().count(), 1);
    assert_eq!(host.stats("tap2")?.rules[0].gauge.context("no gauge")?.reading, None);
    drop((stop, release));
    shaper_tests::join(thread)
}

#[test]
fn the_example_of_a_custom_gauge_works() -> Result<()> {
    let host = Host::new()?;
    let rules = "[[interface]]\nname = 'lo'\n[[interface.rule]]\nper = 'total'\nrate = '100conn/s'\n\
                 min-rate = '10conn/s'\ngauge = 'custom:backlog'\ngauge-low = 1\ngauge-high = 3";
    host.write("rules.toml", rules)?;
    fs::create_dir(host.dir().join("spool"))?;
    let mut example = host.command(built("examples/custom_gauge"));
    example.args(["rules.toml", "spool"]);
    let _daemon = Daemon::start(&host, example)?;
    for (job, expected) in [("a", 100.0), ("b", 55.0), ("c", 10.0)] {
        host.write(&format!("spool/{job}"), "")?;
        wait_for_rate(&host, "lo", expected)?;
    }
    Ok(())
}
