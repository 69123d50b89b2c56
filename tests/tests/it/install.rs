//! The systemd units and the maintainer scripts, run on private hosts with the binary under test.

use std::{
    env, fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use shaper::net::Net;
use shaper_tests::{
    Host, Outcome, Pair, SERVER, checkout,
    daemon::Daemon,
    shaper_binary,
    udp::{Receiver, Sender},
    wait_for,
};

/// The values of a key in one of the units.
pub fn unit_settings(unit: &str, key: &str) -> Result<Vec<String>> {
    let text = fs::read_to_string(checkout().join("packaging/systemd").join(unit))?;
    let values = text.lines().filter_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    Ok(values.map(String::from).collect())
}

/// What dpkg would run. systemd is played by scripts that note their calls, so that the machine's
/// own is never reached.
pub struct Scripts<'a> {
    host: &'a Host,
    folder: &'a Path,
}

impl<'a> Scripts<'a> {
    pub fn new(host: &'a Host, folder: &'a Path, binary: &Path) -> Result<Self> {
        fs::create_dir(host.dir().join("bin"))?;
        symlink(binary, host.dir().join("bin/shaper"))?;
        let note = r#"echo "$*" >> calls"#;
        for (name, body) in
            [("systemctl", note), ("deb-systemd-invoke", note), ("ischroot", "false")]
        {
            let script = host.write(&format!("bin/{name}"), format!("#!/bin/sh\n{body}\n"))?;
            fs::set_permissions(script, PermissionsExt::from_mode(0o755))?;
        }
        host.run("mkdir -p /run/systemd/system")?;
        Ok(Self { host, folder })
    }

    /// Runs these calls in turn, and returns what they asked of systemd.
    fn run(&self, calls: &[&str]) -> Result<String> {
        let log = self.host.write("calls", "")?;
        let path = format!("{}/bin:{}", self.host.dir().display(), env::var("PATH")?);
        for call in calls {
            let (script, arguments) = call.split_once(' ').context("no arguments")?;
            let mut command = self.host.command(self.folder.join(script));
            let outcome = Outcome::of(command.args(arguments.split(' ')).env("PATH", &path))?;
            assert!(outcome.code == Some(0) && outcome.stderr.is_empty(), "{call}: {outcome:?}");
        }
        Ok(fs::read_to_string(log)?)
    }

    pub fn install(&self) -> Result<String> {
        self.run(&["postinst configure"])
    }

    pub fn upgrade(&self) -> Result<String> {
        self.run(&["prerm upgrade 9.0", "postrm upgrade 9.0", "postinst configure 0.0.1"])
    }

    pub fn remove(&self) -> Result<String> {
        self.run(&["prerm remove", "postrm remove"])
    }
}

fn xdp_program(host: &Host) -> Result<Option<u32>> {
    host.enter(|| Ok(Net::open()?.link("eth0")?.xdp))
}

#[test]
fn an_install_starts_nothing_and_only_a_removal_detaches() -> Result<()> {
    let (Pair { server, .. }, folder) = (&Pair::new()?, checkout().join("packaging/debian"));
    let scripts = Scripts::new(server, &folder, &shaper_binary())?;
    assert_eq!(scripts.install()?, "daemon-reload\n");
    assert_eq!(xdp_program(server)?, None);

    server.shaper("attach --iface eth0 --rate 1mbit")?;
    assert_eq!(scripts.upgrade()?, "daemon-reload\ntry-restart shaper.service\n");
    assert!(xdp_program(server)?.is_some());
    assert_eq!(scripts.remove()?, "stop shaper.service\ndaemon-reload\n");
    assert_eq!(xdp_program(server)?, None);
    Ok(())
}

#[test]
fn an_upgrade_under_traffic_loses_no_conforming_packet_and_gives_no_new_burst() -> Result<()> {
    let (Pair { client, server }, folder) = (&Pair::new()?, checkout().join("packaging/debian"));
    let scripts = Scripts::new(server, &folder, &shaper_binary())?;
    server.shaper("attach --iface eth0 --name polite --dport 9000 --rate 100mbit --burst 10s")?;
    server.shaper("attach --iface eth0 --name greedy --dport 9001 --rate 10packets/day")?;
    let rules = server.shaper("show")?;
    let receivers = [Receiver::bind(server, 9000)?, Receiver::bind(server, 9001)?];
    let senders = [Sender::new(client, (SERVER, 9000))?, Sender::new(client, (SERVER, 9001))?];
    let done = AtomicBool::new(false);
    let sent = thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            let mut sent = 0;
            while !done.load(Ordering::Relaxed) {
                sent += senders[0].pace(20e6, Duration::from_millis(5))?.packets;
                senders[1].burst(11)?;
            }
            anyhow::Ok(sent)
        });
        let upgrades = (0..5).map(|_| {
            let old = xdp_program(server)?;
            scripts.upgrade()?;
            Ok(xdp_program(server)?.is_some_and(|new| Some(new) != old))
        });
        let moved = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            upgrades.collect::<Result<Vec<_>>>()
        }));
        done.store(true, Ordering::Relaxed);
        assert_eq!(moved.expect("the scripts")?, [true; 5]);
        traffic.join().expect("the sender")
    })?;
    let [polite, greedy] = receivers.map(Receiver::finish);
    assert_eq!((polite?.packets(), greedy?.packets()), (sent, 10));
    assert_eq!(server.stats("eth0")?.rules[0].traffic.passed.packets, sent);
    assert_eq!(server.shaper("show")?, rules);
    Ok(())
}

#[test]
fn an_upgrade_keeps_gauge_rules_with_no_daemon_and_confirms_no_trial() -> Result<()> {
    let Pair { server, .. } = &Pair::new()?;
    let daemon = Daemon::serve(server, "")?;
    server.shaper("attach --iface eth0 --rate 9pps --min-rate 1pps --gauge file:x --gauge-low 1 --gauge-high 2")?;
    drop(daemon);
    server.shaper("attach --iface lo --rate 1gbit --for 1h")?;
    let old = xdp_program(server)?;
    let outcome = server.try_shaper("upgrade")?;
    assert!(outcome.code == Some(1) && outcome.stderr.contains("lo: a trial"), "{outcome:?}");
    assert_ne!(xdp_program(server)?, old, "{outcome:?}");
    assert!(server.stats("lo")?.trial_seconds_left.is_some());
    Ok(())
}

#[test]
fn systemd_finds_no_fault_in_the_units() -> Result<()> {
    let host = Host::new()?;
    host.shaper("manpages man/man1")?;
    let units = ["shaper.service", "run-shaper-bpf.mount"];
    for unit in units {
        let text = fs::read_to_string(checkout().join("packaging/systemd").join(unit))?;
        host.write(unit, text.replace("/usr/bin/shaper", &shaper_binary().to_string_lossy()))?;
    }
    let mut verify = host.command("systemd-analyze");
    verify.arg("verify").args(units.map(|unit| host.dir().join(unit)));
    let outcome = Outcome::of(verify.env("MANPATH", host.dir().join("man")))?;
    assert!(outcome.code == Some(0) && !outcome.stderr.contains("shaper"), "{outcome:?}");
    Ok(())
}

#[test]
fn serve_works_with_just_what_the_unit_grants() -> Result<()> {
    let Pair { server, .. } = &Pair::new()?;
    let [place, options] =
        ["Where", "Options"].map(|key| unit_settings("run-shaper-bpf.mount", key));
    server.run(&format!("mount --mkdir -t bpf -o {} shaper {}", options?[0], place?[0]))?;

    let example = fs::read_to_string(checkout().join("packaging/shaper.toml"))?;
    let gauge = "[[interface]]\nname = 'vnet*'\n[[interface.rule]]\ndirection = 'both'\nrate = '9pps'\n\
                 min-rate = '1pps'\ngauge = 'file:reading'\ngauge-low = 1\ngauge-high = 2";
    server.write("rules.toml", format!("{example}\n{gauge}"))?;
    server.write("reading", "2")?;
    server.run("chown nobody reading")?;
    server.run("chmod 600 reading")?;

    let granted = unit_settings("shaper.service", "CapabilityBoundingSet")?.join(" ");
    let granted = granted.to_lowercase().replace("cap_", ",+").replace(' ', "");
    // As under ProtectSystem=strict, mounts are its own and the root is read-only.
    let sandbox = format!(
        "mount -o remount,bind,ro / && exec setpriv --no-new-privs --bounding-set -all{granted} \
         \"$0\" serve --config rules.toml"
    );
    let mut command = server.command("unshare");
    command.args(["--mount", "sh", "-c", &sandbox]).arg(shaper_binary());
    let mut daemon = Daemon::start(server, command)?;

    server.run("ip tuntap add vnet0 mode tap")?;
    wait_for("the gauge", || Ok(daemon.metric("shaper_rule_rate_packets").ok() == Some(1.0)))?;
    server.write("rules.toml", example.replace("100mbit", "200mbit"))?;
    daemon.reload()?;
    drop(daemon);
    let stats = server.shaper_as_nobody("stats")?.success()?;
    assert!(stats.contains("200 Mbit/s"), "{stats}");
    Ok(())
}
