//! `stats`, `flows` and `events` in a pipe, and the pages made from the command line.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
    time::Instant,
};

use anyhow::{Context, Result};
use serde_json::Value;
use shaper::snapshot::Snapshot;
use shaper_tests::{
    Host, Outcome, Pair, SERVER,
    daemon::{Background, Daemon},
    terminal::Terminal,
    udp::Sender,
    wait_for,
};

/// Starts `shaper events`, and sends until it has printed a refusal.
fn events(pair: &Pair, flags: &str) -> Result<Background> {
    let events = Background::start(&mut pair.server.shaper_command(&format!("events {flags}")))?;
    let sender = Sender::new(&pair.client, (SERVER, 9000))?;
    wait_for("an event", || sender.burst(20).map(|_| events.output().ends_with('\n')))?;
    Ok(events)
}

fn first_json(text: &str) -> Result<Value> {
    serde_json::from_str(text.lines().next().unwrap_or_default()).context(text.to_owned())
}

#[test]
fn stats_and_flows_give_the_same_counts_as_text_and_as_json() -> Result<()> {
    let Pair { client, server } = Pair::new()?;
    server.shaper("attach --iface eth0 --name web --dport 9000 --rate 10packets/day")?;
    let greedy = Sender::new(&client, (SERVER, 9000))?.burst(40)?;
    Sender::new(&client, (SERVER, 9000))?.burst(5)?;
    wait_for("the packets", || Ok(server.stats("eth0")?.rules[0].traffic.passed.packets == 15))?;

    let words = |text: String| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let stats = words(server.shaper("stats")?);
    assert!(
        stats.contains("web ingress flow 10 packets/day drop 15 15 kB 30 30 kB 66.7%"),
        "{stats}"
    );
    let flows = words(server.shaper("flows --iface eth0 --top 1")?);
    let row = format!("udp 10.0.0.1:{} > 10.0.0.2:9000 10 10 kB 30 30 kB 75.0%", greedy.port);
    assert!(flows.contains(&row) && flows.matches("udp").count() == 1, "{flows}");

    let all = first_json(&server.shaper("flows --iface eth0 --name web --all --json")?)?;
    assert_eq!(all["flows"][0]["sport"], greedy.port);
    assert_eq!(all["flows"][0]["dropped"]["bytes"], 30_000);
    assert_eq!(all["flows"][1]["passed"]["packets"], 5);
    Ok(())
}

#[test]
fn a_small_limited_key_is_listed_among_large_ones() -> Result<()> {
    let Pair { client, server } = Pair::new()?;
    server.shaper("attach --iface eth0 --dport 9000 --rate 10packets/day")?;
    let send =
        |size, packets| Sender::new(&client, (SERVER, 9000))?.frame_size(size).burst(packets);
    let [_, busiest, _, limited] = [send(900, 10), send(1000, 10), send(800, 10), send(60, 11)];
    let top = first_json(&server.shaper("flows --iface eth0 --top 2 --json")?)?;
    let ports = top["flows"].as_array().context("no flows")?.iter().map(|flow| &flow["sport"]);
    assert_eq!(ports.collect::<Vec<_>>(), [busiest?.port, limited?.port]);
    Ok(())
}

#[test]
fn a_wrong_name_is_an_error_that_says_it() -> Result<()> {
    let Pair { server, client: _client } = Pair::new()?;
    server.shaper("attach --iface eth0 --rate 1mbit")?;
    for line in ["stats --iface", "flows --iface", "events --iface", "flows --iface eth0 --name"] {
        let outcome = server.try_shaper(&format!("{line} typo"))?;
        assert!(outcome.code != Some(0) && outcome.stderr.contains("typo"), "{line}: {outcome:?}");
    }
    assert_eq!(server.try_shaper("stats --interval 0s")?.code, Some(2));
    Ok(())
}

#[test]
fn streams_end_quietly_with_their_reader() -> Result<()> {
    let Pair { server, client: _client } = Pair::new()?;
    server.shaper("attach --iface eth0 --rate 1mbit")?;
    for (line, documents) in [("stats --json --interval 20ms", 3), ("events", 0)] {
        let mut command = server.shaper_command(line);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let lines = BufReader::new(child.stdout.take().context("no pipe")?).lines();
        let read: Result<Vec<Snapshot>> =
            lines.take(documents).map(|line| Ok(serde_json::from_str(&line?)?)).collect();
        assert_eq!(read?.len(), documents);
        wait_for(line, || Ok(child.try_wait()?.is_some()))?;
        assert_eq!(String::from_utf8(child.wait_with_output()?.stderr)?, "");
    }
    Ok(())
}

#[test]
fn flows_and_events_name_the_subscriber() -> Result<()> {
    let pair = Pair::new()?;
    pair.server
        .write("plans.csv", "name,address,rate\nbakery,10.0.0.1,1pps\nidle,10.9.9.9,1pps\n")?;
    pair.server
        .shaper("attach --iface eth0 --name plans --per src --table plans.csv --rate 5pps")?;
    let event = first_json(&events(&pair, "--json")?.output())?;
    let expected =
        [("subscriber", "bakery"), ("rule", "plans"), ("reason", "rate"), ("src", "10.0.0.1")];
    assert!(expected.iter().all(|(field, value)| event[field] == *value), "{event}");
    let flows = pair.server.shaper("flows --iface eth0 --all")?;
    assert!(flows.contains("bakery") && flows.contains("idle"), "{flows}");
    Ok(())
}

#[test]
fn a_flood_does_not_swamp_the_reader_of_events() -> Result<()> {
    let pair = Pair::new()?;
    pair.server.shaper("attach --iface eth0 --rate 0")?;
    let start = Instant::now();
    let events = events(&pair, "--iface eth0")?;
    let flood = Sender::new(&pair.client, (SERVER, 9001))?.burst(100_000)?;
    let marker = Sender::new(&pair.client, (SERVER, 9002))?;
    wait_for("the end", || marker.burst(1).map(|_| events.output().contains(":9002,")))?;
    let sampled = events.output().lines().count() as f64;
    let budget = 1000.0 * (1.0 + start.elapsed().as_secs_f64());
    assert!(sampled <= budget, "{sampled} events for {} refusals", flood.packets);
    Ok(())
}

#[test]
fn control_characters_in_a_rule_or_subscriber_name_are_refused() -> Result<()> {
    let Pair { server, client: _client } = Pair::new()?;
    for name in ["a\nb", "\x1b[2J", "\u{9b}2J", "a\u{202e}b"] {
        server.write("plans.csv", format!("name,address,rate\n\"{name}\",10.0.0.1,1mbit\n"))?;
        for flags in [["--name", name], ["--table", "plans.csv"]] {
            let mut attach = server.shaper_command("attach --iface eth0 --per src --rate 1mbit");
            let outcome = Outcome::of(attach.args(flags))?;
            assert!(outcome.code == Some(2) && !outcome.stderr.contains(name), "{outcome:?}");
        }
    }
    Ok(())
}

#[test]
fn awkward_names_stay_text_in_every_view() -> Result<()> {
    const RULE: &str = r#"a"} 1 \ $(x) <b>"#;
    // The kernel allows almost anything in the name of an interface.
    const INTERFACE: &str = "e\x1b[2J\"";
    let pair = Pair::new()?;
    let server = &pair.server;
    Outcome::of(server.shaper_command("attach --iface eth0 --rate 1pps --name").arg(RULE))?
        .success()?;
    server.run("ip link set eth0 down")?;
    server.run(&format!("ip link set eth0 name {INTERFACE} up"))?;

    let daemon = Daemon::serve(server, "")?;
    let terminal = Terminal::open(server)?;
    terminal.type_line("$SHAPER stats")?;
    terminal.wait_until("both names", |screen| {
        screen.contains(RULE) && screen.contains(r"\u{1b}[2J")
    })?;
    let flows = format!("flows --iface {INTERFACE}");
    for text in [events(&pair, "")?.output(), server.shaper("stats")?, server.shaper(&flows)?] {
        assert!(text.contains(RULE) && !text.contains('\x1b'), "{text:?}");
    }
    assert_eq!(first_json(&events(&pair, "--json")?.output())?["interface"], INTERFACE);
    assert_eq!(first_json(&server.shaper(&format!("{flows} --json"))?)?["flows"][0]["rule"], RULE);
    assert_eq!(server.stats(INTERFACE)?.rules[0].name, RULE);
    let metrics = daemon.metrics()?;
    assert!(
        metrics.contains(r#"rule="a\"} 1 \\ $(x) <b>""#) && !metrics.contains('\x1b'),
        "{metrics}"
    );
    crate::metrics::lint(server, &metrics)
}

#[test]
fn every_command_has_an_example_a_man_page_and_completions() -> Result<()> {
    let host = Host::new()?;
    host.shaper("manpages man")?;
    let help = host.shaper("--help")?;
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let listed = listed.take_while(|line| !line.is_empty()).filter(|line| !line.starts_with("   "));
    let commands: Vec<_> =
        listed.filter_map(|line| line.split_whitespace().next()).filter(|c| *c != "help").collect();
    assert_eq!(fs::read_dir(host.dir().join("man"))?.count(), commands.len() + 1, "{commands:?}");
    for command in commands {
        let example = |text: &str| {
            let examples = text.split_once("Example").map_or("", |(_, rest)| rest);
            assert!(examples.contains(&format!("shaper {command}")), "{text}");
        };
        example(&host.shaper(&format!("{command} --help"))?);
        let page = format!("man/shaper-{command}.1");
        let man = Outcome::of(host.command("man").args(["--warnings", "--local-file", &page]))?;
        assert_eq!(man.stderr, "", "{page}");
        example(&man.stdout.split_whitespace().collect::<Vec<_>>().join(" "));
    }

    host.write("completions", host.shaper("completions bash")?)?;
    let tab = "source ./completions; COMP_WORDS=(shaper attach --bu); COMP_CWORD=2; \
               _shaper shaper --bu attach; echo $COMPREPLY";
    assert_eq!(Outcome::of(host.command("bash").args(["-c", tab]))?.success()?, "--burst\n");
    Ok(())
}
