//! `attach`, `set`, `enable`, `disable` and `detach`.

use clap::CommandFactory;

use super::*;

#[test]
fn attach_says_what_it_understood() -> Result<()> {
    let host = host_with(&["eth0"])?;
    assert_eq!(
        host.shaper("attach --iface eth0 --rate 3mbps --burst 24mbit")?,
        "eth0 ingress (XDP, native): each flow is limited to 3 Mbit/s (375 kB/s), burst 24 Mbit \
         (8 s); the excess is dropped\nevery connection has its own limit; for a cap on a host or \
         on the link, use --per src or --per total\n"
    );
    let again = host.shaper("attach --iface eth0 --rate 5mbps --per total")?;
    assert_says(&again, "it replaces: each flow is limited to 3 Mbit/s");
    assert_eq!(names(&host, "eth0")?, ["ingress"]);
    Ok(())
}

#[test]
fn an_unnamed_rule_for_the_other_direction_leaves_the_first() -> Result<()> {
    let host = host_with(&["eth0"])?;
    host.shaper("attach -i eth0 --rate 3mbit")?;
    assert_says(
        &host.shaper("attach -i eth0 --rate 1mbit --direction egress")?,
        "eth0 egress (tc)",
    );
    assert_eq!(names(&host, "eth0")?, ["ingress", "egress"]);
    Ok(())
}

#[test]
fn set_changes_only_the_given_keys() -> Result<()> {
    let host = host_with(&["eth0"])?;
    host.shaper("attach -i eth0 --rate 3mbit --burst 1s --dport 80 --dport 443,8443 --observe")?;
    host.shaper("set -i eth0 --rate 5mbit --observe=false --max-flows 1000")?;
    let head = "[[interface]]\nname = \"eth0\"\n";
    let rule = "\n[[interface.rule]]\nname = \"ingress\"\n";
    let keys = "dport = [80, 443, 8443]\nrate = \"5Mbit/s\"\nburst = \"1s\"\n";
    assert_eq!(host.shaper("show")?, format!("{head}max-flows = 1000\n{rule}{keys}"));
    host.shaper("set -i eth0 --unset burst,dport,max-flows")?;
    assert_eq!(host.shaper("show")?, format!("{head}{rule}rate = \"5Mbit/s\"\n"));
    Ok(())
}

#[test]
fn a_refused_command_says_why_in_a_line_and_changes_nothing() -> Result<()> {
    let host = host_with(&["eth0", "eth1"])?;
    host.shaper("attach -i eth0 --name a --rate 3mbit --burst 1MB")?;
    host.shaper(
        "attach -i eth0 --name b --rate 3mbit --yield-to a --yield-above 1mbit --min-rate 0",
    )?;
    let before = (host.shaper("show")?, programs(&host)?);
    for (command, code, cause) in [
        ("attach -i eth0 --rate 3mb", 2, "could be bits or bytes"),
        ("attach -i eth0 --rate 3mbit --max-flows 0", 2, "from 1 to 16777216"),
        ("attach -i eth9 --rate 3mbit", 1, "eth9"),
        ("set -i eth0 --rate 1mbit", 2, "choose one with --name"),
        ("set -i eth0 --name a", 2, "nothing to set"),
        ("set -i eth0 --name a --rate 5pps", 2, "--unset burst"),
        ("set -i eth0 --name c --rate 1mbit", 1, r#"has no rule "c"; it has "a", "b""#),
        ("set -i eth1 --rate 1mbit", 1, "eth1 has no rules"),
        ("detach -i eth0 --name a", 2, r#""b" yields to "a""#),
        ("confirm", 1, "no trial is running"),
    ] {
        let outcome = host.try_shaper(command)?;
        assert_eq!(outcome.stderr.lines().count(), 1, "{outcome:?}");
        assert_fails(outcome, code, cause);
    }
    assert_eq!((host.shaper("show")?, programs(&host)?), before);
    Ok(())
}

#[test]
fn a_disabled_rule_keeps_its_counters_and_its_bucket() -> Result<()> {
    let pair = Pair::new()?;
    pair.server.shaper("attach -i eth0 --proto udp --per src --rate 5packets/day")?;
    assert_eq!(delivered(&pair, 8)?, 5);
    pair.server.shaper("disable -i eth0")?;
    assert_eq!(delivered(&pair, 8)?, 8);
    pair.server.shaper("enable -i eth0 --name ingress")?;
    assert_eq!(delivered(&pair, 8)?, 0);
    let counted = pair.server.stats(IFACE)?.rules[0].traffic;
    assert_eq!((counted.passed.packets, counted.dropped.packets), (5, 11));
    Ok(())
}

#[test]
fn detach_removes_one_rule_or_all() -> Result<()> {
    let host = host_with(&["eth0", "eth1"])?;
    for flags in ["-i eth0 --name a", "-i eth0 --name b", "-i eth1"] {
        host.shaper(&format!("attach {flags} --rate 1mbit"))?;
    }
    assert_says(&host.shaper("detach -i eth0 --name a")?, r#"eth0: removed "a""#);
    assert_eq!(names(&host, "eth0")?, ["b"]);
    assert_eq!(host.shaper("detach --all")?.lines().count(), 2);
    assert!(!host.run("ip link")?.contains("xdp"));
    assert_says(&host.shaper("detach -i eth0")?, "no rules");
    Ok(())
}

/// Whether the host has `fq` varies, and either answer is checked.
#[test]
fn delay_is_attached_or_the_closest_rule_that_drops_is() -> Result<()> {
    let host = host_with(&["eth0", "eth1"])?;
    let has_fq = host.run("tc qdisc add dev eth1 root fq").is_ok();
    let outcome =
        host.try_shaper("attach -i eth0 --direction egress --rate 3mbit --over delay --queue 8s")?;
    if has_fq {
        assert_says(&outcome.success()?, "waits in a queue of 24 Mbit (8 s)");
    } else {
        const CLOSEST: &str = "--name egress --direction egress --rate 3Mbit/s --burst 24Mbit";
        assert_says(&outcome.stderr, "CONFIG_NET_SCH_FQ");
        assert_fails(outcome, 1, CLOSEST);
        host.shaper(&format!("attach -i eth0 {CLOSEST}"))?;
    }
    Ok(())
}

#[test]
fn every_command_has_an_example_in_its_help() -> Result<()> {
    let cli = shaper::cli::Cli::command();
    cli.clone().debug_assert();
    let host = Host::new()?;
    for name in cli.get_subcommands().filter(|c| !c.is_hide_set()).map(clap::Command::get_name) {
        let help = host.shaper(&format!("{name} --help"))?;
        let examples = help.split_once("Example").map_or("", |(_, examples)| examples);
        assert_says(examples, &format!("shaper {name}"));
    }
    Ok(())
}
