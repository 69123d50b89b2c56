//! The live view, in a real terminal.

use std::{fs, time::Duration};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use shaper_tests::{Host, Pair, SERVER, terminal::Terminal, udp::Sender, wait_for};

const STATS: &str = "$SHAPER stats --interval 100ms";

fn limited() -> Result<(Pair, Terminal)> {
    let pair = Pair::new()?;
    pair.server.shaper("attach --iface eth0 --name web --rate 1mbit")?;
    let terminal = Terminal::open(&pair.server)?;
    Ok((pair, terminal))
}

#[test]
fn it_shows_who_is_limited_by_which_rule_and_why() -> Result<()> {
    let (pair, terminal) = limited()?;
    terminal.type_line(STATS)?;
    let sender = Sender::new(&pair.client, (SERVER, 9000))?;
    let parts = ["limit 1 Mbit/s/flow", "offered", "drop: rate", "> 10.0.0.2:9000", "q quit"];
    wait_for("the limited flow", || {
        sender.pace(8e6, Duration::from_millis(200))?;
        let screen = terminal.screen()?;
        Ok(parts.iter().all(|part| screen.contains(part)))
    })
    .with_context(|| terminal.screen().unwrap_or_default())?;
    terminal.press("s")?;
    terminal.wait_for("top flows of web, by dropped")?;
    terminal.press("Down")?;
    terminal.wait_for("> (all traffic)")
}

#[test]
fn it_follows_the_size_of_the_window() -> Result<()> {
    let (_pair, terminal) = limited()?;
    terminal.type_line(STATS)?;
    terminal.wait_for("LIMIT")?;
    terminal.tmux(&["resize-window", "-x30", "-y6"])?;
    terminal.wait_for("too small")?;
    terminal.tmux(&["resize-window", "-x120", "-y40"])?;
    terminal.wait_until("a full window", |screen| {
        let lines: Vec<_> = screen.lines().collect();
        lines[0].len() == 120 && lines[39].starts_with("q quit")
    })
}

#[test]
fn no_color_is_obeyed() -> Result<()> {
    let (_pair, terminal) = limited()?;
    for (setting, coloured) in [("NO_COLOR=", true), ("NO_COLOR=1", false)] {
        terminal.type_line(&format!("{setting} {STATS}"))?;
        terminal.wait_for("q quit")?;
        let screen = terminal.tmux(&["capture-pane", "-p", "-e"])?;
        assert_eq!(screen.replace("\x1b[39m", "").contains("\x1b[3"), coloured, "{screen:?}");
        terminal.press("q")?;
        wait_for("the shell", || terminal.is_restored())?;
    }
    Ok(())
}

#[test]
fn it_waits_for_limits_and_outlives_their_interface() -> Result<()> {
    let Pair { server, client: _client } = Pair::new()?;
    let terminal = Terminal::open(&server)?;
    for flags in ["", "--iface eth1"] {
        server.run("ip link add eth1 type veth peer name eth2")?;
        terminal.type_line(&format!("{STATS} {flags}"))?;
        terminal.wait_for("no limits")?;
        server.shaper("attach --iface eth1 --rate 1mbit")?;
        terminal.wait_for("1 Mbit/s")?;
        server.run("ip link delete eth1")?;
        terminal.wait_until("the loss", |s| s.contains("eth1") && !s.contains("LIMIT"))?;
        assert!(!terminal.is_restored()?, "it has ended");
        terminal.press("q")?;
        wait_for("the shell", || terminal.is_restored())?;
    }
    Ok(())
}

#[test]
fn every_way_out_restores_the_terminal() -> Result<()> {
    let (_pair, terminal) = limited()?;
    let leave = |line: &str, how: &dyn Fn() -> Result<()>| {
        terminal.type_line(line)?;
        terminal.wait_for("q quit")?;
        assert!(!terminal.is_restored()?);
        how()?;
        wait_for("the terminal to be restored", || terminal.is_restored())?;
        wait_for("the shell", || {
            Ok(terminal.job()?.to_string() == terminal.property("#{pane_pid}")?)
        })
    };
    for key in ["q", "C-c", "C-z"] {
        leave(STATS, &|| terminal.press(key))?;
    }
    leave("fg", &|| terminal.press("q"))?;
    for signal in [Signal::TERM, Signal::INT, Signal::HUP] {
        leave(STATS, &|| {
            Ok(kill_process(Pid::from_raw(terminal.job()?).context("no job")?, signal)?)
        })?;
    }
    Ok(())
}

#[test]
fn it_ends_with_its_terminal() -> Result<()> {
    let terminal = Terminal::open(&Host::new()?)?;
    terminal.type_line(STATS)?;
    terminal.wait_for("q quit")?;
    let program = format!("/proc/{}/exe", terminal.job()?);
    drop(terminal);
    wait_for("the live view to end", || Ok(fs::read_link(&program).is_err()))
}
