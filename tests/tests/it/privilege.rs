//! A user without privilege can change nothing, learn no address, and block no command of root's.

use anyhow::Result;
use shaper::snapshot::Snapshot;
use shaper_tests::{Host, Outcome, Pair, SERVER, daemon::Daemon, udp::Sender};

/// Rules that hold an address, a subscriber and a flow, none of which is for everyone to see.
fn limited() -> Result<Pair> {
    let pair = Pair::new()?;
    pair.server.write("plans.csv", "name,address,rate\nbakery,10.0.0.1,10packets/day\n")?;
    pair.server.shaper("attach --iface eth0 --name office --src 192.0.2.77 --allow")?;
    pair.server.shaper("attach --iface eth0 --per src --table plans.csv --rate 5pps --for 1h")?;
    Sender::new(&pair.client, (SERVER, 9000))?.burst(40)?;
    Ok(pair)
}

fn as_nobody(host: &Host, line: &str) -> Result<Outcome> {
    let words: Vec<_> = line.split_whitespace().collect();
    Outcome::of(host.command_as_nobody(words[0]).args(&words[1..]))
}

fn assert_no_secret(outcome: &Outcome) {
    for secret in ["192.0.2.77", "10.0.0.1", "bakery"] {
        assert!(!format!("{outcome:?}").contains(secret), "{outcome:?}");
    }
}

#[test]
fn totals_are_for_everyone() -> Result<()> {
    let Pair { server, .. } = &limited()?;
    let json = server.shaper_as_nobody("stats --json")?;
    assert_no_secret(&json);
    assert_no_secret(&server.shaper_as_nobody("stats")?);
    let snapshot: Snapshot = serde_json::from_str(&json.success()?)?;
    assert_eq!(snapshot.interfaces[0].rules[1].traffic.dropped.packets, 30);
    Ok(())
}

#[test]
fn every_other_command_says_that_it_needs_root_and_changes_nothing() -> Result<()> {
    let Pair { server, .. } = &limited()?;
    server.write("rules.toml", "[[interface]]\nname = 'eth0'\n[[interface.rule]]\nrate = '0'")?;
    let rules = || {
        server
            .shaper("show")
            .map(|text| text.lines().filter(|line| !line.starts_with('#')).collect::<String>())
    };
    let before = rules()?;
    for line in [
        "attach --iface eth0 --rate 0",
        "set --iface eth0 --name ingress --rate 0",
        "confirm",
        "disable --iface eth0",
        "detach --all",
        "apply rules.toml",
        "upgrade",
        "serve",
        "show",
        "flows --iface eth0 --all",
        "events",
    ] {
        let outcome = server.shaper_as_nobody(line)?;
        let advice = outcome.stderr.contains("sudo") || outcome.stderr.contains("root");
        assert!(outcome.code == Some(1) && advice, "{line}: {outcome:?}");
        assert_no_secret(&outcome);
    }
    assert_eq!(rules()?, before);
    assert!(server.stats("eth0")?.trial_seconds_left.is_some());
    Ok(())
}

#[test]
fn nothing_that_shaper_leaves_can_be_written_or_holds_an_address() -> Result<()> {
    let Pair { server, .. } = &limited()?;
    assert_eq!(as_nobody(server, "find /run/shaper -writable")?.stdout, "");
    let pins = as_nobody(server, "find /run/shaper/bpf -type f -readable")?.stdout;
    assert!(!pins.is_empty());
    for pin in pins.lines() {
        // Frozen, since a reader could pin a map again under a mode of its own choosing.
        let map = server.run(&format!("bpftool --json map show pinned {pin}"))?;
        assert!(map.contains(r#""frozen":1"#), "{pin}: {map}");
        let dump = server.run(&format!("bpftool --json map dump pinned {pin}"))?;
        let spelled =
            |bytes: &[u8]| -> String { bytes.iter().map(|b| format!("\"{b:#04x}\",")).collect() };
        for secret in
            [&[192, 0, 2, 77][..], &[77, 2, 0, 192], b"192.0.2.77", b"10.0.0.1", b"bakery"]
        {
            assert!(
                !dump.contains(spelled(secret).trim_end_matches(',')),
                "{pin} holds {secret:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn locks_on_all_that_a_user_can_open_block_no_command() -> Result<()> {
    let Pair { server, .. } = &limited()?;
    drop(Daemon::serve(server, "")?);
    let readable = as_nobody(server, "find /run/shaper -readable")?.stdout;
    let files: Vec<_> = server.enter(|| readable.lines().flat_map(std::fs::File::open).collect());
    assert!(!files.is_empty());
    files.iter().try_for_each(|file| file.try_lock())?;

    let _daemon = Daemon::serve(server, "")?;
    for line in ["confirm", "set --iface eth0 --name ingress --rate 9pps", "stats", "detach --all"]
    {
        let mut command = server.command("timeout");
        command.arg("30").arg(shaper_tests::shaper_binary()).args(line.split(' '));
        Outcome::of(&mut command)?.success()?;
    }
    Ok(())
}
