//! A limit outlasts its command and belongs to one interface, whatever that is called and
//! wherever it is; and an attach that cannot work says so in one line.

use anyhow::{Context, Result};
use serde_json::Value;
use shaper::snapshot::Snapshot;
use shaper_tests::{
    Host, IFACE, Outcome, Pair, SERVER,
    daemon::Background,
    shaper_binary,
    stranger::Stranger,
    udp::{Receiver, Sender},
    wait_for,
};

const TEN: &str = "--rate 10packets/h";

/// How many of 30 datagrams reach `server`.
fn arrivals(client: &Host, server: &Host) -> Result<u64> {
    let receiver = Receiver::bind(server, 9000)?;
    Sender::new(client, (SERVER, 9000))?.burst(30)?;
    Ok(receiver.finish()?.packets())
}

fn rule_names(json: &str) -> Result<Vec<String>> {
    let snapshot: Snapshot = serde_json::from_str(json)?;
    Ok(snapshot
        .interfaces
        .into_iter()
        .flat_map(|stats| stats.rules)
        .map(|rule| rule.name)
        .collect())
}

#[test]
fn a_limit_outlasts_attach_is_read_without_sudo_and_ends_with_detach() -> Result<()> {
    let Pair { client, server } = Pair::new()?;
    // The BPF file system takes no name with a dot.
    server.ip(&format!(
        "link set {IFACE} down\nlink set {IFACE} name wan.1.2\nlink set wan.1.2 up"
    ))?;
    client.reach("10.0.0.2")?;
    server.shaper(&format!("attach --iface wan.1.2 {TEN}"))?;
    assert_eq!(arrivals(&client, &server)?, 10);

    let snapshot: Snapshot =
        serde_json::from_str(&server.shaper_as_nobody("stats --json")?.success()?)?;
    let stats = &snapshot.interfaces[0];
    assert_eq!((&*stats.name, stats.total.dropped.bytes), ("wan.1.2", 20_000));

    server.shaper("detach --iface wan.1.2")?;
    assert_eq!(arrivals(&client, &server)?, 30);
    assert!(!server.run("ip link show wan.1.2")?.contains("xdp"));
    Ok(())
}

/// `shaper` under `ip netns exec`, where a mount ends with the command.
fn shaper_in(machine: &Host, namespace: &str, arguments: &str) -> Result<String> {
    let mut command = machine.command("ip");
    command.args(["netns", "exec", namespace]).arg(shaper_binary());
    Outcome::of(command.args(arguments.split_whitespace()))?.success()
}

#[test]
fn the_same_name_in_two_namespaces_has_two_limits_that_outlast_ip_netns_exec() -> Result<()> {
    // First with nothing mounted on the machine, then with its own first limit in place.
    for machine_has_a_limit in [false, true] {
        let (machine, pairs) = (Host::new()?, [Pair::new()?, Pair::new()?]);
        if machine_has_a_limit {
            machine.shaper(&format!("attach --iface lo --name own {TEN}"))?;
        }
        machine.run("mkdir -p /run/netns")?;
        for (name, pair, amount) in [("a", &pairs[0], 5), ("b", &pairs[1], 7)] {
            machine.run(&format!("touch /run/netns/{name}"))?;
            machine.run(&format!(
                "mount --no-canonicalize --bind {} /run/netns/{name}",
                pair.server.netns()
            ))?;
            let attach =
                format!("attach --iface {IFACE} --name in-{name} --rate {amount}packets/h");
            shaper_in(&machine, name, &attach)?;
        }
        let arrivals = |index: usize| arrivals(&pairs[index].client, &pairs[index].server);
        assert_eq!((arrivals(0)?, arrivals(1)?), (5, 7));
        assert_eq!(rule_names(&shaper_in(&machine, "a", "stats --json")?)?, ["in-a"]);

        shaper_in(&machine, "a", "detach --all")?;
        assert_eq!((arrivals(0)?, arrivals(1)?), (30, 7));
        assert_eq!(rule_names(&shaper_in(&machine, "b", "stats --json")?)?, ["in-b"]);
        let own = rule_names(&machine.shaper_as_nobody("stats --json")?.success()?)?;
        assert_eq!(own, ["own"][..usize::from(machine_has_a_limit)]);
    }
    Ok(())
}

#[track_caller]
fn assert_one_line(outcome: Outcome, code: i32, words: &[&str]) {
    assert_eq!((outcome.code, outcome.stdout.as_str()), (Some(code), ""), "{outcome:?}");
    assert_eq!(outcome.stderr.lines().count(), 1, "{outcome:?}");
    assert!(words.iter().all(|word| outcome.stderr.contains(word)), "{words:?} in {outcome:?}");
}

#[test]
fn each_obstacle_gets_one_line_that_says_what_to_do() -> Result<()> {
    let server = &Pair::new()?.server;
    let attach = format!("attach --iface {IFACE} {TEN}");
    assert_one_line(server.shaper_as_nobody(&attach)?, 1, &["sudo"]);
    assert_one_line(
        server.try_shaper(&format!("attach --iface eth9 {TEN}"))?,
        1,
        &["eth9", "ip link"],
    );
    assert_one_line(
        server.try_shaper(&format!("attach --iface {IFACE} --rate 3mb"))?,
        2,
        &["bit", "byte"],
    );

    let stranger = Stranger::XdpPass.pin(server)?;
    server.run(&format!("ip link set {IFACE} xdp pinned {stranger}"))?;
    assert_one_line(server.try_shaper(&format!("{attach} --hook xdp"))?, 1, &["stranger", "tc"]);
    assert!(rule_names(&server.shaper("stats --json")?)?.is_empty());
    Ok(())
}

#[test]
fn the_default_table_takes_under_64_megabytes_and_128_kilobytes_a_cpu() -> Result<()> {
    let server = &Pair::new()?.server;
    server.shaper(&format!("attach --iface {IFACE} --rate 3mbps"))?;
    let json = |line: String| anyhow::Ok(serde_json::from_str::<Value>(&server.run(&line)?)?);
    let locked = |object: &Value| object["bytes_memlock"].as_u64().context("no size");

    let link = json(format!("ip -json link show {IFACE}"))?;
    let program = json(format!("bpftool --json prog show id {}", link[0]["xdp"]["prog"]["id"]))?;
    let mut bytes = locked(&program)?;
    for id in program["map_ids"].as_array().context("no maps")? {
        bytes += locked(&json(format!("bpftool --json map show id {id}"))?)?;
    }
    let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)? as u64;
    assert!(bytes < 64_000_000 + 128_000 * cpus, "{bytes} bytes on {cpus} CPUs");
    Ok(())
}

#[test]
fn diagnostics_are_in_the_program_only_when_asked_for_at_attach() -> Result<()> {
    const DEBUG: (&str, &str) = ("RUST_LOG", "shaper_ebpf=debug");
    let Pair { client, server } = Pair::new()?;
    let sender = Sender::new(&client, (SERVER, 9000))?.frame_size(777);
    let events = || Background::start(server.shaper_command("events").envs([DEBUG]));
    let attach = format!("attach --iface {IFACE} --name all --rate 0");

    server.shaper(&attach)?;
    let quiet = events()?;
    wait_for("events", || sender.burst(1).map(|_| quiet.output().matches("10.0.0.1").count() > 2))?;
    assert!(!quiet.output().contains("refused 777 bytes"), "{}", quiet.output());
    drop(quiet);

    server.shaper("detach --all")?;
    Outcome::of(server.shaper_command(&attach).envs([DEBUG]))?.success()?;
    let loud = events()?;
    wait_for("diagnostics", || sender.burst(1).map(|_| loud.output().contains("refused 777 bytes")))
        .with_context(|| loud.output())
}
