//! The daemon and its rule file.

use std::{
    env, fs,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::process::Signal;
use shaper::{gauge, rules::GaugeSpec};
use shaper_tests::{
    Host, Pair, SERVER,
    daemon::Daemon,
    udp::{Receiver, Sender},
    wait_for,
};

fn write_rules(host: &Host, interface: &str, keys: &str) -> Result<()> {
    let rules = format!("[[interface]]\nname = '{interface}'\n[[interface.rule]]\n{keys}\n");
    host.write("rules.toml", rules).map(drop)
}

/// The rate of an interface's first rule, if it has one.
pub fn rate(host: &Host, interface: &str) -> Option<f64> {
    Some(host.stats(interface).ok()?.rules.first()?.rate?.per_second)
}

#[test]
fn stopping_or_killing_it_leaves_the_limits_in_force() -> Result<()> {
    for (signal, code) in [(Signal::TERM, Some(0)), (Signal::INT, Some(0)), (Signal::KILL, None)] {
        let Pair { client, server } = Pair::new()?;
        write_rules(&server, "eth0", "rate = '10packets/day'")?;
        let mut daemon = Daemon::serve(&server, "--config rules.toml")?;
        assert_eq!(daemon.process.stop(signal)?, code);
        let receiver = Receiver::bind(&server, 9000)?;
        Sender::new(&client, (SERVER, 9000))?.burst(40)?;
        assert_eq!(receiver.finish()?.packets(), 10);
        Daemon::serve(&server, "--config rules.toml").context("starting again")?;
    }
    Ok(())
}

#[test]
fn a_reload_takes_a_good_file_and_keeps_the_old_rules_for_a_bad_one() -> Result<()> {
    let Pair { server, client: _client } = Pair::new()?;
    write_rules(&server, "eth*", "rate = '10pps'")?;
    let mut daemon = Daemon::serve(&server, "--config rules.toml")?;
    for (keys, expected, successful) in
        [("rate = '20pps'", 20.0, 1.0), ("rat = '30pps'", 20.0, 0.0), ("", 20.0, 0.0)]
    {
        write_rules(&server, "eth*", keys)?;
        daemon.reload()?;
        assert_eq!(rate(&server, "eth0"), Some(expected));
        assert_eq!(daemon.metric("shaper_config_last_reload_successful")?, successful);
    }
    assert!(daemon.process.output().contains("rat = '30pps'"), "{}", daemon.process.output());

    server.run("ip link add eth1 type veth peer name other")?;
    wait_for("the last good rules on a new interface", || Ok(rate(&server, "eth1") == Some(20.0)))?;
    write_rules(&server, "eth*", "rate = '40pps'")?;
    daemon.reload()?;
    assert_eq!(daemon.metric("shaper_config_last_reload_successful")?, 1.0);
    assert_eq!([rate(&server, "eth0"), rate(&server, "eth1")], [Some(40.0); 2]);
    Ok(())
}

#[test]
fn it_refuses_a_bad_file_and_a_second_daemon() -> Result<()> {
    let host = Host::new()?;
    write_rules(&host, "eth0", "rate = '3mb'")?;
    assert_eq!(host.try_shaper("serve --config rules.toml")?.code, Some(2));

    let daemon = Daemon::serve(&host, "")?;
    let second = host.try_shaper("serve --no-metrics")?;
    assert!(second.code == Some(1) && second.stderr.contains("already"), "{second:?}");
    daemon.process.signal(Signal::HUP)?;
    daemon.process.wait_for_output("nothing to reload")
}

#[test]
fn an_interface_that_appears_gets_the_rules_and_no_other_is_touched() -> Result<()> {
    let host = Host::new()?;
    write_rules(&host, "vnet*", "rate = '10pps'")?;
    let _daemon = Daemon::serve(&host, "--config rules.toml")?;
    let limited = |name| wait_for(name, || Ok(rate(&host, name) == Some(10.0)));

    host.run("ip tuntap add vnet0 mode tap")?;
    limited("vnet0")?;
    host.shaper("set --iface vnet0 --rate 99pps")?;
    for _ in 0..2 {
        host.run("ip link add vnet1 type veth peer name other")?;
        limited("vnet1")?;
        assert_eq!(rate(&host, "other"), None);
        host.run("ip link delete vnet1")?;
    }
    host.run("ip tuntap add unnamed mode tap")?;
    host.run("ip link set unnamed name vnet2")?;
    limited("vnet2")?;
    assert_eq!(rate(&host, "vnet0"), Some(99.0));
    Ok(())
}

#[test]
fn the_rules_follow_a_name_as_it_comes_and_goes() -> Result<()> {
    let host = Host::new()?;
    write_rules(&host, "enp9s0", "rate = '10pps'")?;
    // The kernel tells of a new alternative name only once the link is up.
    host.ip("tuntap add tap0 mode tap\nlink set tap0 up")?;
    let _daemon = Daemon::serve(&host, "--config rules.toml")?;
    for (verb, expected) in [("add", Some(10.0)), ("del", None)] {
        host.run(&format!("ip link property {verb} dev tap0 altname enp9s0"))?;
        wait_for(verb, || Ok(rate(&host, "tap0") == expected))?;
    }
    Ok(())
}

#[test]
fn an_interface_that_cannot_take_the_rules_is_reported_and_holds_back_no_other() -> Result<()> {
    let host = Host::new()?;
    let rules = "[[interface]]\nname = 'vnet*'\nhook = 'xdp'\n[[interface.rule]]\nrate = '10pps'";
    host.write("rules.toml", rules)?;
    let daemon = Daemon::serve(&host, "--config rules.toml")?;
    let failed =
        |count| wait_for("the count", || Ok(daemon.metric("shaper_config_failed")? == count));
    // A bridge has no native XDP.
    host.run("ip link add vnet0 type bridge")?;
    host.run("ip link add vnet1 type veth peer name other")?;
    wait_for("vnet1", || Ok(rate(&host, "vnet1").is_some()))?;
    failed(1.0)?;
    assert!(daemon.process.output().contains("vnet0"));
    host.run("ip link delete vnet0")?;
    failed(0.0)
}

/// What the daemon holds. A map or a program can outlive its use only by a descriptor, a pin or a
/// filter, so counting those counts them, whatever other tests load meanwhile.
fn holdings(host: &Host, pid: u32) -> Result<[usize; 4]> {
    let mappings = fs::read_to_string(format!("/proc/{pid}/maps"))?;
    Ok([
        fs::read_dir(format!("/proc/{pid}/fd"))?.count(),
        mappings.lines().filter(|line| line.contains("bpf")).count(),
        host.run("find /run/shaper")?.lines().count(),
        host.run("tc filter show dev eth0 egress")?.lines().count(),
    ])
}

/// `SHAPER_SOAK_SECONDS=600` makes this a long one.
#[test]
fn a_soak_of_reloads_scrapes_and_interfaces_grows_nothing() -> Result<()> {
    let seconds = env::var("SHAPER_SOAK_SECONDS").map_or(Ok(0), |text| text.parse())?;
    let Pair { client, server } = Pair::new()?;
    let write = |round: u32| {
        let keys = "direction = 'both'\nmin-rate = '1pps'\ngauge = 'file:reading'\ngauge-low = 1";
        write_rules(&server, "eth*", &format!("{keys}\ngauge-high = 2\nrate = '{}pps'", 10 + round))
    };
    write(0)?;
    server.write("reading", "0")?;
    let mut daemon = Daemon::serve(&server, "--config rules.toml")?;
    let pid = daemon.process.pid();
    let mut memory = gauge::built_in(&GaugeSpec::ProcessMemory(pid));
    let mut rounds = 0;
    let mut soak = |least: u32, time: Duration| -> Result<([usize; 4], f64)> {
        let (start, goal) = (Instant::now(), rounds + least);
        while rounds < goal || start.elapsed() < time {
            rounds += 1;
            server.run("ip link add eth1 type veth peer name other")?;
            wait_for("rules on eth1", || Ok(rate(&server, "eth1").is_some()))?;
            server.run("ip link delete eth1")?;
            server.write("rules.toml", "not a rule file")?;
            daemon.reload()?;
            write(rounds)?;
            daemon.reload()?;
            Sender::new(&client, (SERVER, 9000))?.burst(50)?;
            (0..10).try_for_each(|_| daemon.metrics().map(drop))?;
        }
        let reading = f64::from(rounds);
        server.write("reading", reading.to_string())?;
        wait_for("the gauge", || Ok(daemon.metric("shaper_rule_reading{").ok() == Some(reading)))?;
        Ok((holdings(&server, pid)?, memory.read()?))
    };
    let time = Duration::from_secs(seconds);
    let (before, memory_before) = soak(5, time / 10)?;
    let (after, memory_after) = soak(15, time)?;
    println!("{rounds} rounds: {before:?} to {after:?}, {memory_before} to {memory_after} bytes");
    // A reading or a scrape may be under way at any one moment.
    wait_for("no growth", || Ok(holdings(&server, pid)?.iter().zip(before).all(|(&a, b)| a <= b)))?;
    assert!(memory_after < memory_before + 4e6);
    Ok(())
}
