//! Two hosts with a router between them. Forwarding lets go of the sender's socket, so a queue
//! beyond the router cannot push back on it as it would across a bare veth.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::Result;

use crate::{Host, IFACE, Pair, wait_for};

/// The router's end of the link to the client. Its end towards the server is [`IFACE`].
pub const TO_CLIENT: &str = "eth1";
pub const FAR_CLIENT: Ipv4Addr = Ipv4Addr::new(10, 0, 1, 1);

/// The router and the server are a [`Pair`], and have its addresses.
pub struct Route {
    pub client: Host,
    pub router: Host,
    pub server: Host,
}

impl Route {
    pub fn new() -> Result<Self> {
        let (Pair { client: router, server }, client) = (Pair::new()?, Host::new()?);
        router.sysctl("net/ipv4/ip_forward", "1")?;
        router.ip(&format!(
            "link add {TO_CLIENT} up type veth peer name {IFACE} netns {}
             address add 10.0.1.2/24 dev {TO_CLIENT}",
            client.netns()
        ))?;
        client.ip(&format!(
            "link set {IFACE} up
             address add {FAR_CLIENT}/24 dev {IFACE}
             route add 10.0.0.0/24 via 10.0.1.2"
        ))?;
        server.ip("route add 10.0.1.0/24 via 10.0.0.1")?;
        client.reach("10.0.0.2")?;
        Ok(Self { client, router, server })
    }

    /// Holds what goes back to the client for this long. It needs netem.
    pub fn set_round_trip(&self, time: Duration) -> Result<()> {
        let micros = time.as_micros();
        let netem = format!("netem delay {micros}us limit 100000");
        self.router.run(&format!("tc qdisc replace dev {TO_CLIENT} root {netem}")).map(drop)
    }
}

impl Host {
    /// Runs `ip` commands, one a line, in one process: starting one is slow under emulation.
    pub fn ip(&self, lines: &str) -> Result<()> {
        self.write("commands.ip", format!("{lines}\n"))?;
        self.run("ip -batch commands.ip").map(drop)
    }

    /// Waits until a ping is answered, by when links are up and neighbours are known.
    pub fn reach(&self, address: &str) -> Result<()> {
        wait_for(address, || Ok(self.run(&format!("ping -n -c 1 -W 0.3 {address}")).is_ok()))
    }
}
