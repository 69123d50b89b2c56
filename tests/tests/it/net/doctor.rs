//! `shaper doctor` agrees with what `attach` then does.

use anyhow::Result;
use shaper_tests::{Host, IFACE, stranger::Stranger};

use super::{PACED, TEN, lone_host, state};

fn line<'a>(report: &'a str, subject: &str) -> &'a str {
    let about = |line: &&str| line.get(6..).is_some_and(|rest| rest.starts_with(subject));
    report.lines().find(about).unwrap_or_else(|| panic!("nothing about {subject} in\n{report}"))
}

#[test]
fn it_foretells_what_attach_does_and_changes_nothing() -> Result<()> {
    let host = lone_host(1)?;
    let before = state(&host)?;
    let report = host.shaper(&format!("doctor --iface {IFACE}"))?;
    assert_eq!(state(&host)?, before);
    for subject in ["kernel", "privilege", "XDP program", "tc program", "egress"] {
        assert!(line(&report, subject).starts_with("ok"), "{report}");
    }
    let delays = host.try_shaper(&format!("attach --iface {IFACE} {PACED}"))?.code == Some(0);
    assert_eq!(line(&report, "delay on ingress").starts_with("ok"), delays, "{report}");
    assert_eq!(report.contains("CONFIG_NET_SCH_FQ"), !delays, "{report}");
    Ok(())
}

#[test]
fn it_names_what_is_in_the_way_and_the_cure() -> Result<()> {
    let host = lone_host(1)?;
    host.run(&format!("ip link set {IFACE} xdp pinned {}", Stranger::XdpPass.pin(&host)?))?;
    host.run(&format!("tc qdisc add dev {IFACE} root htb"))?;
    let report = host.shaper(&format!("doctor --iface {IFACE}"))?;
    assert!(line(&report, "XDP slot").contains("stranger"), "{report}");
    assert!(line(&report, "egress queue").contains("tc qdisc del dev eth0 root"), "{report}");
    Ok(())
}

#[test]
fn it_fails_when_rules_are_not_in_force_or_there_is_no_such_interface() -> Result<()> {
    let host = lone_host(1)?;
    host.shaper(&format!("attach --iface {IFACE} --direction both {TEN}"))?;
    assert!(line(&host.shaper("doctor")?, "rules").starts_with("ok"));
    host.run(&format!("tc qdisc del dev {IFACE} clsact"))?;
    let outcome = host.try_shaper("doctor")?;
    assert!(outcome.code == Some(1) && line(&outcome.stdout, "rules").starts_with("FAIL"));
    let outcome = host.try_shaper("doctor --iface eth9")?;
    assert!(outcome.code == Some(1) && outcome.stderr.contains("eth9"), "{outcome:?}");
    Ok(())
}

#[test]
fn it_tells_a_user_without_privilege_to_use_sudo() -> Result<()> {
    let report = Host::new()?.shaper_as_nobody("doctor --iface lo")?.success()?;
    assert!(line(&report, "privilege").contains("sudo"), "{report}");
    assert!(line(&report, "interface").contains("lo"), "{report}");
    Ok(())
}
