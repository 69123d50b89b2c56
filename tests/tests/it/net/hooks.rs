//! The choice of hook, and life beside other tools' programs.

use anyhow::Result;
use shaper::{
    kernel::{Rig, RigClock, RigHook},
    net::{Hooks, LinkWatch, Needs, Net},
    rules::parse_limits,
    snapshot::Hook,
};
use shaper_tests::{Host, IFACE, Pair, SERVER, stranger::Stranger, wait_for};

use super::{TEN, WAYS, Way, arrivals, assert_refused, detach, passes_ten, state};

fn add_filter(host: &Host, place: &str, stranger: Stranger) -> Result<String> {
    let path = stranger.pin(host)?;
    host.run(&format!("tc filter add dev {IFACE} {place} bpf direct-action pinned {path}"))
}

fn add_clsact(host: &Host) -> Result<String> {
    host.run(&format!("tc qdisc add dev {IFACE} clsact"))
}

#[test]
fn rules_move_between_hooks_and_detach_leaves_nothing() -> Result<()> {
    let pair = Pair::new()?;
    let (server, before) = (&pair.server, state(&pair.server)?);
    server.shaper(&format!("attach --iface {IFACE} {TEN}"))?;
    assert_eq!(server.stats(IFACE)?.hook, Hook::Xdp);
    for (name, hook) in [("tc", Hook::Tc), ("xdp", Hook::Xdp), ("tc", Hook::Tc)] {
        server.shaper(&format!("attach --iface {IFACE} --hook {name} {TEN}"))?;
        assert_eq!(server.stats(IFACE)?.hook, hook);
        let now = state(server)?;
        assert_eq!(now.contains("xdp"), hook == Hook::Xdp, "{now}");
        assert_eq!(now.contains("clsact"), hook == Hook::Tc, "{now}");
        passes_ten(&pair, SERVER)?;
    }
    server.shaper(&format!("attach --iface {IFACE} --direction both {TEN}"))?;
    detach(server)?;
    assert_eq!(state(server)?, before);
    assert_eq!(arrivals(&pair, SERVER, 30)?, 30);
    Ok(())
}

#[test]
fn a_strangers_xdp_program_is_named_and_left_alone() -> Result<()> {
    for mode in ["xdpdrv", "xdpgeneric"] {
        let pair = Pair::new()?;
        let (server, path) = (&pair.server, Stranger::XdpPass.pin(&pair.server)?);
        server.run(&format!("ip link set {IFACE} {mode} pinned {path}"))?;
        let before = state(server)?;
        assert_refused(server, &format!("--hook xdp {TEN}"), "stranger")?;
        let said = server.try_shaper(&format!("attach --iface {IFACE} {TEN}"))?;
        assert!(format!("{said:?}").contains("stranger"), "{said:?}");
        assert_eq!(server.stats(IFACE)?.hook, Hook::Tc);
        passes_ten(&pair, SERVER)?;
        detach(server)?;
        assert_eq!(state(server)?, before);
    }
    Ok(())
}

#[test]
fn a_driver_without_xdp_gets_tc_unless_xdp_was_asked_for() -> Result<()> {
    let host = Host::new()?;
    host.run(&format!("ip link add {IFACE} type bridge"))?;
    assert_refused(&host, &format!("--hook xdp --direction both {TEN}"), "no native XDP")?;
    host.shaper(&format!("attach --iface {IFACE} {TEN}"))?;
    assert_eq!(host.stats(IFACE)?.hook, Hook::Tc);
    assert_refused(&host, &format!("--hook xdp {TEN}"), "no native XDP")
}

#[test]
fn a_filter_that_accepts_everything_does_not_skip_the_limit() -> Result<()> {
    for (way, side) in [(Way::Ingress, "ingress"), (Way::Egress, "egress")] {
        let pair = Pair::new()?;
        let host = way.host(&pair);
        add_clsact(host)?;
        add_filter(host, &format!("{side} prio 1"), Stranger::TcAccept)?;
        let before = state(host)?;
        way.attach(host, IFACE, &format!("--hook tc {TEN}"))?;
        passes_ten(&pair, SERVER)?;
        detach(host)?;
        assert_eq!(state(host)?, before);
    }
    Ok(())
}

#[test]
fn later_filters_still_run_and_keep_the_clsact_that_shaper_made() -> Result<()> {
    for (way, side) in [(Way::Ingress, "ingress"), (Way::Egress, "egress")] {
        let pair = way.limited(&format!("--hook tc {TEN}"))?;
        let host = way.host(&pair);
        add_filter(host, side, Stranger::TcDrop)?;
        assert_eq!(arrivals(&pair, SERVER, 30)?, 0);
        assert_eq!(host.stats(IFACE)?.rules[0].traffic.passed.packets, 10);
        detach(host)?;
        let left = state(host)?;
        assert!(left.contains("stranger") && !left.contains("shaper"), "{left}");
        assert_eq!(arrivals(&pair, SERVER, 30)?, 0);
    }
    Ok(())
}

#[test]
fn an_empty_clsact_of_the_operators_stays() -> Result<()> {
    for way in WAYS {
        let pair = Pair::new()?;
        let host = way.host(&pair);
        add_clsact(host)?;
        let before = state(host)?;
        way.attach(host, IFACE, &format!("--hook tc {TEN}"))?;
        detach(host)?;
        assert_eq!(state(host)?, before);
    }
    Ok(())
}

#[test]
fn an_ingress_qdisc_with_the_first_priority_taken_serves_ingress_only() -> Result<()> {
    let pair = Pair::new()?;
    let server = &pair.server;
    server.run(&format!("tc qdisc add dev {IFACE} ingress"))?;
    add_filter(server, "ingress prio 1 protocol ip", Stranger::TcContinue)?;
    let before = state(server)?;
    assert_refused(server, &format!("--direction egress {TEN}"), "tc qdisc del dev eth0 ingress")?;
    server.shaper(&format!("attach --iface {IFACE} --hook tc {TEN}"))?;
    passes_ten(&pair, SERVER)?;
    let doctor = server.shaper(&format!("doctor --iface {IFACE}"))?;
    assert!(doctor.contains("at priority 1 accepts skips the rules"), "{doctor}");
    detach(server)?;
    assert_eq!(state(server)?, before);
    Ok(())
}

#[test]
fn a_shared_block_is_refused_on_its_side_only() -> Result<()> {
    let pair = Pair::new()?;
    pair.client.run(&format!("tc qdisc add dev {IFACE} ingress_block 7 clsact"))?;
    assert_refused(&pair.client, &format!("--hook tc {TEN}"), "shared block")?;
    Way::Egress.attach(&pair.client, IFACE, TEN)?;
    passes_ten(&pair, SERVER)
}

#[test]
fn a_switch_that_fails_half_way_is_taken_back() -> Result<()> {
    let limits = parse_limits("[[rule]]\nrate = '1mbit'")?;
    let load = |hook| Rig::load(&limits, hook, RigClock::Real);
    let (old, new, xdp) =
        (load(RigHook::TcIngress)?, load(RigHook::TcIngress)?, load(RigHook::Xdp)?);
    let old = Hooks { ingress: Some(old.program()), ..Hooks::default() };
    // A tc filter cannot take an XDP program.
    let new = Hooks { ingress: Some(new.program()), egress: Some(xdp.program()), ..old };
    Host::new()?.enter(|| {
        let mut net = Net::open()?;
        let link = net.link("lo")?;
        net.prepare(&link, &Needs { tc_ingress: true, tc_egress: true, ..Needs::default() }, None)?;
        net.switch(&link, Hooks::default(), old)?;
        let before = net.attached(&link)?;
        assert!(before.ingress.is_some());
        assert!(net.switch(&link, old, new).is_err());
        assert_eq!(net.attached(&link)?, before);
        Ok(())
    })
}

#[test]
fn links_are_found_by_any_name_and_watched() -> Result<()> {
    let (host, long) = (Host::new()?, "a-name-longer-than-fifteen-bytes");
    let (mut net, watch) = host.enter(|| anyhow::Ok((Net::open()?, LinkWatch::open()?)))?;
    assert!(!watch.drain()?);
    host.ip(&format!(
        "link add a.b mtu 1400 type bridge\nlink property add dev a.b altname {long}"
    ))?;
    wait_for("word of the new link", || watch.drain())?;

    let link = net.link(long)?;
    assert_eq!((&*link.name, link.mtu, link.kind.as_deref()), ("a.b", 1400, Some("bridge")));
    assert_eq!(net.link_at(link.index)?.as_ref(), Some(&link));
    assert!(net.links()?.contains(&link));
    for name in ["", "a", "a.b\0", &"a".repeat(70_000)] {
        assert!(net.link(name).is_err_and(|error| error.to_string().contains("no interface")));
    }
    Ok(())
}
