//! The same limits on every kind of device, in both directions and both families.

use std::{
    io::{ErrorKind, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use shaper_tests::{
    Host, IFACE, PATIENCE, Pair, SERVER, SERVER6,
    route::{Route, TO_CLIENT},
    tcp::Sink,
    tun::Tunnel,
    udp::Sender,
};

use super::{PACED, PORT, TEN, WAYS, Way, is_paced, passes_ten};

const DEVICE: &str = "upper";

/// A way from a client to a server, and where on it a limit can stand.
struct Path {
    ends: Pair,
    to: Vec<IpAddr>,
    ingress: (Host, &'static str),
    egress: (Host, &'static str),
    _tunnel: Option<Tunnel>,
}

impl Path {
    fn new(ends: Pair, interface: &'static str, to: Vec<IpAddr>) -> Self {
        let (ingress, egress) =
            ((ends.server.clone(), interface), (ends.client.clone(), interface));
        Self { ends, to, ingress, egress, _tunnel: None }
    }

    /// Gives addresses to a device that `make` adds on each host, given that host's number.
    fn over(ends: Pair, make: impl Fn(u8) -> String) -> Result<Self> {
        for (number, host) in [(1, &ends.client), (2, &ends.server)] {
            host.ip(&format!(
                "{}
                 link set {DEVICE} up
                 address add 10.1.0.{number}/24 dev {DEVICE}
                 address add fd01::{number}/64 dev {DEVICE} nodad",
                make(number)
            ))?;
        }
        let path = Self::new(ends, DEVICE, vec!["10.1.0.2".parse()?, "fd01::2".parse()?]);
        path.to.iter().try_for_each(|to| path.ends.client.reach(&to.to_string()))?;
        Ok(path)
    }

    fn check(&self, rule: &str, check: impl Fn(&Pair, IpAddr) -> Result<()>) -> Result<()> {
        for way in WAYS {
            let (host, interface) = if way == Way::Ingress { &self.ingress } else { &self.egress };
            way.attach(host, interface, rule)?;
            for &to in &self.to {
                check(&self.ends, to).with_context(|| format!("{way:?} to {to}: {rule}"))?;
            }
            host.shaper(&format!("detach --iface {interface}"))?;
        }
        Ok(())
    }

    fn drops_and_rejects(&self) -> Result<()> {
        self.check(TEN, passes_ten)?;
        self.check(&format!("--dport {PORT} --rate 0 --over reject"), is_rejected)
    }

    fn delays(&self) -> Result<()> {
        self.check(PACED, |ends, to| is_paced(ends, Sender::new(&ends.client, (to, PORT))?))
    }
}

/// Both ports are open, so only shaper can be the one that answers.
fn is_rejected(Pair { client, server }: &Pair, to: IpAddr) -> Result<()> {
    let (to, any) = (SocketAddr::new(to, PORT), Ipv6Addr::UNSPECIFIED);
    let (_tcp, _udp) = (Sink::listen(server, PORT)?, server.bind(|| UdpSocket::bind((any, PORT)))?);
    let connect = client.enter(|| TcpStream::connect_timeout(&to, PATIENCE));
    let refused = connect.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
    ensure!(refused, "TCP: {connect:?}");

    let socket = client.enter(|| UdpSocket::bind((any, 0)))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.connect(to)?;
    let answer = socket.send(b"anyone there?").and_then(|_| socket.recv(&mut [0]));
    // How Linux reports "administratively prohibited".
    let prohibited = if to.is_ipv4() { libc::EHOSTUNREACH } else { libc::EACCES };
    let told = answer.as_ref().is_err_and(|error| error.raw_os_error() == Some(prohibited));
    ensure!(told, "UDP: {answer:?}");
    Ok(())
}

fn veth() -> Result<Path> {
    Ok(Path::new(Pair::new()?, IFACE, vec![SERVER.into(), SERVER6.into()]))
}

fn loopback() -> Result<Path> {
    let host = Host::new()?;
    let to = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    Ok(Path::new(Pair { client: host.clone(), server: host }, "lo", to))
}

fn forwarded() -> Result<Path> {
    let Route { client, router, server } = Route::new()?;
    let path = Path::new(Pair { client, server }, IFACE, vec![SERVER.into()]);
    Ok(Path { ingress: (router.clone(), TO_CLIENT), egress: (router, IFACE), ..path })
}

fn tun() -> Result<Path> {
    let ends = Pair { client: Host::new()?, server: Host::new()? };
    let tunnel = Tunnel::new([&ends.client, &ends.server], DEVICE)?;
    Ok(Path { _tunnel: Some(tunnel), ..Path::over(ends, |_| String::new())? })
}

fn enslaved(kind: &str) -> Result<Path> {
    Path::over(Pair::new()?, |_| {
        format!(
            "link add {DEVICE} type {kind}
             link set {IFACE} down
             link set {IFACE} master {DEVICE}
             link set {IFACE} up"
        )
    })
}

fn vlan() -> Result<Path> {
    Path::over(Pair::new()?, |_| format!("link add {DEVICE} link {IFACE} type vlan id 7"))
}

fn wireguard() -> Result<Path> {
    let ends = Pair::new()?;
    let hosts = [&ends.client, &ends.server];
    let mut keys = Vec::new();
    for host in hosts {
        let private = host.run("wg genkey")?;
        host.write("key", &private)?;
        let mut derive = host.command("wg");
        let derive = derive.arg("pubkey").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        derive.stdin.as_ref().context("a pipe")?.write_all(private.as_bytes())?;
        keys.push(String::from_utf8(derive.wait_with_output()?.stdout)?);
    }
    for (host, (peer, key)) in hosts.into_iter().zip([(2, &keys[1]), (1, &keys[0])]) {
        host.run(&format!("ip link add {DEVICE} type wireguard"))?;
        host.run(&format!(
            "wg set {DEVICE} listen-port 51820 private-key key peer {key} \
             endpoint 10.0.0.{peer}:51820 allowed-ips 10.1.0.0/24,fd01::/64"
        ))?;
    }
    Path::over(ends, |_| String::new())
}

/// Makes two tests of each path. The first needs no more of the kernel than the path does.
macro_rules! paths {
    ($($(#[$needs:meta])* $name:ident: $path:expr;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            $(#[$needs])*
            fn drops_and_rejects() -> Result<()> {
                $path?.drops_and_rejects()
            }

            #[test]
            #[ignore = "needs fq"]
            fn delays() -> Result<()> {
                $path?.delays()
            }
        }
    )*};
}

paths! {
    veth: veth();
    loopback: loopback();
    forwarded: forwarded();
    tun: tun();
    bridge: enslaved("bridge");
    #[ignore = "needs bonding"]
    bond: enslaved("bond");
    #[ignore = "needs 802.1Q"]
    vlan: vlan();
    #[ignore = "needs WireGuard"]
    wireguard: wireguard();
}

/// The limit stands on the device below, where the kernel does not see the frames as IP.
#[test]
#[ignore = "needs 802.1Q and fq"]
fn frames_with_two_tags_are_limited_and_delayed() -> Result<()> {
    let stacked = Path::over(Pair::new()?, |_| {
        format!(
            "link add outer link {IFACE} up type vlan protocol 802.1ad id 5
             link add {DEVICE} link outer type vlan id 7"
        )
    })?;
    let path = Path::new(stacked.ends, IFACE, stacked.to);
    path.check(&format!("--vlan 5 {TEN}"), passes_ten)?;
    path.delays()
}
