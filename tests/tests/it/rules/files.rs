//! `apply` and `check`.

use shaper_tests::wait_for;

use super::*;

/// A file with one rule of 1 Mbit/s for each `interface/name`, or of another with `/rate`.
pub fn file(rules: &[&str]) -> String {
    let (mut text, mut last) = (String::new(), "");
    for rule in rules {
        let parts: Vec<_> = rule.split('/').chain(["1mbit"]).collect();
        if std::mem::replace(&mut last, parts[0]) != parts[0] {
            text += &format!("[[interface]]\nname = '{last}'\n");
        }
        text += &format!("[[interface.rule]]\nname = '{}'\nrate = '{}'\n", parts[1], parts[2]);
    }
    text
}

fn apply(host: &Host, rules: &[&str], flags: &str) -> Result<String> {
    host.write("shaper.toml", file(rules))?;
    host.shaper(&format!("apply shaper.toml {flags}"))
}

#[test]
fn apply_lists_what_becomes_of_each_rule() -> Result<()> {
    let host = host_with(&["eth0", "vnet0", "vnet1"])?;
    apply(&host, &["eth0/same", "eth0/other", "eth0/old"], "")?;
    let rules = ["eth0/same", "eth0/other/2mbit", "vnet*/vm", "wg0/later"];
    let before = host.shaper("show")?;
    let rehearsal = apply(&host, &rules, "--dry-run")?;
    assert_eq!(host.shaper("show")?, before);

    let report = apply(&host, &rules, "")?;
    assert!(rehearsal.starts_with(&report), "{rehearsal}");
    for line in [
        r#"unchanged eth0 "same""#,
        r#"changed   eth0 "other": each flow is limited to 2 Mbit/s (250 kB/s)"#,
        r#"removed   eth0 "old""#,
        r#"added     vnet1 "vm""#,
        r#"pending   wg0 "later""#,
        "2 added, 1 changed, 1 removed, 1 unchanged, 1 pending",
    ] {
        assert_says(&report, line);
    }
    assert_eq!(names(&host, "eth0")?, ["same", "other"]);

    // Applying it again loads nothing.
    let loaded = programs(&host)?;
    assert_says(&apply(&host, &rules, "")?, "\n4 unchanged, 1 pending");
    assert_eq!(programs(&host)?, loaded);
    Ok(())
}

#[test]
fn rules_added_by_hand_outlast_a_reload_unless_pruned() -> Result<()> {
    let host = host_with(&["eth0", "eth1"])?;
    apply(&host, &["eth0/a", "eth1/b"], "")?;
    host.shaper("attach -i eth0 --name hand --rate 1mbit --max-flows 1000")?;
    apply(&host, &["eth0/c"], "--iface eth0")?;
    assert_eq!([names(&host, "eth0")?, names(&host, "eth1")?].concat(), ["c", "hand", "b"]);
    assert_says(&host.shaper("show")?, "max-flows = 1000");
    apply(&host, &["eth0/c"], "")?;
    assert_eq!([names(&host, "eth0")?, names(&host, "eth1")?].concat(), ["c", "hand"]);
    apply(&host, &["eth0/c"], "--prune")?;
    assert_eq!(names(&host, "eth0")?, ["c"]);
    Ok(())
}

#[test]
fn a_reload_does_not_keep_a_rule_that_is_on_trial() -> Result<()> {
    let host = host_with(&["eth0"])?;
    apply(&host, &["eth0/a"], "")?;
    host.shaper("attach -i eth0 --rate 0 --for 1h")?;
    assert_says(&apply(&host, &["eth0/a"], "")?, "the trial on eth0 goes on");
    host.write("shaper.toml", file(&["eth0/b"]))?;
    assert_fails(host.try_shaper("apply shaper.toml")?, 1, "a trial is running");
    assert_says(&host.shaper("apply shaper.toml --prune")?, "the trial on eth0 is over");
    assert!(!host.shaper("show")?.contains("trial"));
    Ok(())
}

#[test]
fn a_trial_brings_back_the_rules_of_an_interface_that_it_cleared() -> Result<()> {
    let host = host_with(&["eth0", "eth1"])?;
    apply(&host, &["eth0/a", "eth1/b"], "")?;
    let before = host.shaper("show")?;
    assert_says(&apply(&host, &["eth0/a"], "--for 100ms")?, r#"removed   eth1 "b""#);
    shaper_tests::wait_for("the earlier rules", || Ok(host.shaper("show")? == before))
}

#[test]
fn one_bad_rule_refuses_the_whole_file() -> Result<()> {
    let host = host_with(&["eth0", "eth1"])?;
    apply(&host, &["eth0/a"], "")?;
    let before = host.shaper("show")?;
    host.write("typo.toml", file(&["eth0/a/2mbit", "eth1/b/2mb"]))?;
    host.write("empty.toml", "# nothing\n")?;
    for command in ["apply", "check"] {
        assert_fails(host.try_shaper(&format!("{command} typo.toml"))?, 2, "typo.toml:10:8");
        assert_fails(host.try_shaper(&format!("{command} empty.toml"))?, 2, "has no rules");
        assert_fails(host.try_shaper(&format!("{command} absent.toml"))?, 1, "cannot read");
    }
    assert_eq!(host.shaper("show")?, before);
    Ok(())
}

#[test]
fn a_failure_on_one_interface_changes_none() -> Result<()> {
    let host = host_with(&["eth0"])?;
    apply(&host, &["eth0/a"], "")?;
    let before = host.shaper("show")?;
    // A tun device has no Ethernet header, and so no XDP.
    host.run("ip tuntap add tun0 mode tun")?;
    let text = file(&["eth0/a/2mbit", "tun0/b"]).replace("'tun0'", "'tun0'\nhook = 'xdp'");
    host.write("shaper.toml", text)?;
    assert_ne!(host.try_shaper("apply shaper.toml")?.code, Some(0));
    assert_eq!(host.shaper("show")?, before);
    Ok(())
}

#[test]
fn a_file_with_no_interface_goes_on_the_one_named() -> Result<()> {
    let host = host_with(&["eth0"])?;
    host.write("any.toml", "[[rule]]\nrate = '1mbit'")?;
    assert_fails(host.try_shaper("apply any.toml")?, 2, "--iface");
    host.shaper("apply any.toml --iface eth0")?;
    assert_eq!(names(&host, "eth0")?, ["ingress"]);
    Ok(())
}

#[test]
fn check_needs_no_privilege_and_no_interface() -> Result<()> {
    let host = Host::new()?;
    host.write("shaper.toml", file(&["eth7/a"]))?;
    assert_says(&host.shaper_as_nobody("check shaper.toml")?.success()?, "valid: 1 rule\n");
    Ok(())
}

#[test]
fn a_file_may_use_an_alternative_name() -> Result<()> {
    let host = host_with(&["eth0"])?;
    host.run("ip link property add dev eth0 altname enp1s0")?;
    host.write("shaper.toml", file(&["enp1s0/a"]))?;
    for command in ["apply shaper.toml", "apply shaper.toml --iface enp1s0"] {
        host.shaper(command)?;
        assert_eq!(names(&host, "eth0")?, ["a"]);
    }
    Ok(())
}

#[test]
fn show_replaces_only_a_file_that_it_wrote() -> Result<()> {
    let host = host_with(&["eth0"])?;
    host.write("shaper.toml", file(&["eth0/a"]))?;
    host.shaper("apply shaper.toml")?;
    assert_fails(host.try_shaper("show --output .")?, 1, "was not written by `show`");
    host.shaper("show --output saved")?;
    assert_fails(host.shaper_as_nobody("check saved/shaper.toml")?, 1, "Permission denied");
    host.shaper("show --output saved").map(drop)
}

#[test]
fn another_change_does_not_make_a_trial_last() -> Result<()> {
    let host = host_with(&["eth0"])?;
    host.shaper("attach --iface eth0 --name lock --rate 0 --for 1h")?;
    assert_says(&host.shaper("attach --iface eth0 --name other --rate 1mbit")?, "this is a trial");
    assert!(host.stats("eth0")?.trial_seconds_left.is_some_and(|left| left > 3000.0));

    host.shaper("set --iface eth0 --name other --rate 2mbit --for 2s")?;
    wait_for("the end of the trial", || {
        Ok(host.try_shaper("set --iface eth0 --name other --rate 3mbit")?.code == Some(1))
    })
}
