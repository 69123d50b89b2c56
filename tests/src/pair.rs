//! Two hosts and the veth between them.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::Result;

use crate::{Host, wait_for};

/// The name of both ends.
pub const IFACE: &str = "eth0";
pub const CLIENT: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
pub const SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);
pub const CLIENT6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1);
pub const SERVER6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 2);
pub const CLIENT_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const SERVER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

/// A client and a server in 10.0.0.0/24 and fd00::/64. Each has a permanent neighbour entry for
/// the other, so the only packets that they send unasked are a few MLD reports.
pub struct Pair {
    pub client: Host,
    pub server: Host,
}

impl Pair {
    pub fn new() -> Result<Self> {
        Self::with_queues(1)
    }

    /// With several queues, XDP can run on as many CPUs at once.
    pub fn with_queues(queues: usize) -> Result<Self> {
        let (client, server) = (Host::new()?, Host::new()?);
        let end = |address| {
            format!(
                "name {IFACE} address {} numtxqueues {queues} numrxqueues {queues}",
                mac(address)
            )
        };
        let (near, far, netns) = (end(CLIENT_MAC), end(SERVER_MAC), server.netns());
        client.run(&format!("ip link add {near} type veth peer {far} netns {netns}"))?;
        configure(&client, (CLIENT, CLIENT6), (SERVER, SERVER6), SERVER_MAC)?;
        configure(&server, (SERVER, SERVER6), (CLIENT, CLIENT6), CLIENT_MAC)?;
        for host in [&client, &server] {
            // An interface drops what it is given until the kernel has noticed its carrier.
            let show = format!("ip link show {IFACE}");
            wait_for("the link", || Ok(host.run(&show)?.contains("state UP")))?;
        }
        Ok(Self { client, server })
    }
}

fn mac(address: [u8; 6]) -> String {
    address.map(|byte| format!("{byte:02x}")).join(":")
}

fn configure(
    host: &Host,
    (own, own6): (Ipv4Addr, Ipv6Addr),
    (peer, peer6): (Ipv4Addr, Ipv6Addr),
    peer_mac: [u8; 6],
) -> Result<()> {
    host.sysctl(&format!("net/ipv6/conf/{IFACE}/router_solicitations"), "0")?;
    host.sysctl(&format!("net/ipv6/conf/{IFACE}/accept_dad"), "0")?;
    let peer_mac = mac(peer_mac);
    let script = format!(
        "link set {IFACE} up
         address add {own}/24 dev {IFACE}
         address add {own6}/64 dev {IFACE} nodad
         neighbour add {peer} lladdr {peer_mac} dev {IFACE}
         neighbour add {peer6} lladdr {peer_mac} dev {IFACE}\n"
    );
    let file = host.write("addresses.ip", script)?;
    host.run("ip -batch addresses.ip")?;
    Ok(std::fs::remove_file(file)?)
}
