//! Changes behind shaper's back. Each time `stats` tells the truth, and the next command mends it.

use std::fs;

use anyhow::{Result, ensure};
use shaper::snapshot::Snapshot;
use shaper_tests::{Host, IFACE, Outcome, Pair, SERVER, shaper_binary};

use super::{
    PACED, TEN, WAYS, Way, arrivals, detach, is_paced, passes_ten, sender, state, together,
};

fn snapshot(host: &Host) -> Result<Snapshot> {
    Ok(serde_json::from_str(&host.shaper("stats --json")?)?)
}

/// Whether `stats` shows a limit, with nothing wrong.
fn claims_a_limit(host: &Host) -> Result<bool> {
    Ok(snapshot(host)?.interfaces.iter().any(|interface| interface.problems.is_empty()))
}

/// Takes the interface down, renames it, and brings it back into service.
fn rename(pair: &Pair, host: &Host, name: &str) -> Result<()> {
    host.ip(&format!("link set {IFACE} down\nlink set {IFACE} name {name}\nlink set {name} up"))?;
    pair.client.reach("10.0.0.2")
}

#[test]
fn a_limit_follows_its_interface_through_a_flap_and_a_new_name() -> Result<()> {
    for (way, hook) in [(Way::Ingress, "xdp"), (Way::Ingress, "tc"), (Way::Egress, "tc")] {
        let pair = way.limited(&format!("--hook {hook} {TEN}"))?;
        let host = way.host(&pair);
        rename(&pair, host, "wan.1")?;
        passes_ten(&pair, SERVER)?;
        let stats = host.stats("wan.1")?;
        assert_eq!((stats.rules[0].traffic.dropped.packets, stats.problems.len()), (20, 0));
        host.shaper("detach --iface wan.1")?;
        assert_eq!(arrivals(&pair, SERVER, 30)?, 30);
    }
    Ok(())
}

#[test]
#[ignore = "needs fq"]
fn a_queue_follows_its_interface_and_ends_with_it() -> Result<()> {
    together(WAYS, |way| {
        let pair = way.limited(PACED)?;
        let host = way.host(&pair);
        rename(&pair, host, "wan")?;
        is_paced(&pair, sender(&pair)?)?;
        ensure!(claims_a_limit(host)?);
        host.run("ip link del wan")?;
        ensure!(snapshot(host)?.interfaces.is_empty());
        host.shaper(&format!("attach --iface lo {TEN}"))?;
        let links = host.run("ip link")?;
        ensure!(!links.contains("shaper"), "{links}");
        Ok(())
    })
}

#[test]
fn an_interface_that_is_made_anew_has_no_rules_until_it_gets_some() -> Result<()> {
    let host = Host::new()?;
    let make = format!("link add {IFACE} index 50 type veth peer name other");
    host.ip(&make)?;
    host.shaper(&format!("attach --iface {IFACE} --name old --direction both {TEN}"))?;
    host.ip(&format!("link del {IFACE}\n{make}"))?;
    assert_eq!(snapshot(&host)?, Snapshot::default());
    host.shaper(&format!("attach --iface {IFACE} --name new {TEN}"))?;
    let rules = host.stats(IFACE)?.rules;
    assert_eq!(rules.iter().map(|rule| &rule.name).collect::<Vec<_>>(), ["new"]);
    Ok(())
}

/// The kernel keeps an XDP program across a move, and removes the tc filters.
#[test]
fn a_moved_interface_keeps_half_of_its_rules_and_gets_the_rest_back() -> Result<()> {
    let (Pair { client, server: old }, server) = (Pair::new()?, Host::new()?);
    old.shaper(&format!("attach --iface {IFACE} --direction both {TEN}"))?;
    old.run(&format!("ip link set {IFACE} netns {}", server.netns()))?;
    server.ip(&format!("link set {IFACE} up\naddress add {SERVER}/24 dev {IFACE}"))?;
    client.reach("10.0.0.2")?;
    assert_eq!(snapshot(&old)?, Snapshot::default());
    assert_ne!(server.stats(IFACE)?.problems, [""; 0]);

    server.shaper(&format!("set --iface {IFACE} --burst 10packets"))?;
    assert!(claims_a_limit(&server)?);
    assert!(state(&server)?.contains("shaper"));
    let pair = Pair { client, server };
    passes_ten(&pair, SERVER)?;
    detach(&pair.server)?;
    assert_eq!(arrivals(&pair, SERVER, 30)?, 30);
    Ok(())
}

#[test]
fn a_removed_program_is_reported_and_put_back() -> Result<()> {
    for (way, rule, removal) in [
        (Way::Ingress, "--hook xdp", "ip link set eth0 xdp off"),
        (Way::Ingress, "--hook xdp --direction both", "ip link set eth0 xdp off"),
        (Way::Ingress, "--hook tc --direction both", "tc filter del dev eth0 ingress"),
        (Way::Egress, "--direction egress", "tc qdisc del dev eth0 clsact"),
    ] {
        let pair = Pair::new()?;
        let (host, before) = (way.host(&pair), state(way.host(&pair))?);
        let attach = format!("attach --iface {IFACE} {rule} {TEN}");
        host.shaper(&attach)?;
        host.run(removal)?;
        assert_eq!(arrivals(&pair, SERVER, 30)?, 30);
        assert!(!claims_a_limit(host)?, "{rule}: {removal}");
        host.shaper(&attach)?;
        assert!(claims_a_limit(host)?, "{rule}: {removal}");
        passes_ten(&pair, SERVER)?;
        detach(host)?;
        assert_eq!(state(host)?, before);
    }
    Ok(())
}

#[test]
#[ignore = "needs fq"]
fn a_damaged_queue_is_reported_and_mended() -> Result<()> {
    let egress = [
        "tc qdisc del dev eth0 parent 5348:2",
        "tc qdisc change dev eth0 parent 5348:1 fq flow_limit 2",
        "tc qdisc del dev eth0 root",
    ];
    let ingress = ["ip link del IFB", "ip link set IFB down", "tc qdisc del dev IFB root"];
    together([(Way::Egress, egress), (Way::Ingress, ingress)], |(way, damages)| {
        let pair = Pair::with_queues(2)?;
        let (host, before) = (way.host(&pair), state(way.host(&pair))?);
        let ifb = format!("shaper{}", host.run("cat /sys/class/net/eth0/ifindex")?.trim());
        way.attach(host, IFACE, PACED)?;
        for damage in damages {
            host.run(&damage.replace("IFB", &ifb))?;
            ensure!(!host.stats(IFACE)?.problems.is_empty(), "{damage} went unnoticed");
            // The same rule again is no change, and must mend all the same.
            way.attach(host, IFACE, PACED)?;
            is_paced(&pair, sender(&pair)?)?;
        }
        ensure!(claims_a_limit(host)?);
        detach(host)?;
        assert_eq!(state(host)?, before);
        Ok(())
    })
}

#[test]
#[ignore = "needs a memory cgroup to spare"]
fn a_table_larger_than_the_memory_allowed_leaves_the_old_rules() -> Result<()> {
    let pair = Way::Ingress.limited(TEN)?;
    let (server, before) = (&pair.server, state(&pair.server)?);
    server.run("mount --mkdir -t cgroup2 none /run/cgroup")?;
    let group = format!("/run/cgroup/shaper-test-{}", std::process::id());
    server.enter(|| {
        fs::write("/run/cgroup/cgroup.subtree_control", "+memory")?;
        fs::create_dir(&group)?;
        fs::write(format!("{group}/memory.max"), "64M")
    })?;
    let mut capped = server.command("sh");
    capped.args(["-c", r#"echo $$ > "$0"/cgroup.procs && exec "$@""#, &group]).arg(shaper_binary());
    let outcome = Outcome::of(capped.args(["set", "--iface", IFACE, "--max-flows", "2000000"]));
    server.enter(|| fs::remove_dir(&group))?;

    // The kernel either refuses the table or kills the command.
    let outcome = outcome?;
    assert!(outcome.code.is_none() || outcome.stderr.contains("max-flows"), "{outcome:?}");
    assert_eq!(state(server)?, before);
    assert_eq!(server.stats(IFACE)?.flow_table.map(|table| table.capacity), Some(4096));
    passes_ten(&pair, SERVER)?;
    server.shaper(&format!("set --iface {IFACE} --max-flows 1000"))?;
    passes_ten(&pair, SERVER)
}
