//! shaper on real interfaces: its hooks and queues, every kind of device, and other tools.

mod devices;
mod doctor;
mod hooks;
mod mending;
mod offloads;
mod qdiscs;
mod queueing;

use std::{
    net::IpAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use shaper_tests::{
    Host, IFACE, Pair, SERVER,
    udp::{Receiver, Sender},
    wait_for,
};

const PORT: u16 = 9000;
/// Passes ten test packets of each flow, and then no more while a test lasts.
const TEN: &str = "--proto udp --dport 9000 --rate 1packet/h --burst 10packets";
/// Passes one test packet every [`GAP`].
const PACED: &str = "--proto udp --dport 9000 --rate 20pps --over delay --queue 5s";
const GAP: Duration = Duration::from_millis(50);

/// Test traffic always goes from a client to a server, so a limit can stand at either end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    Ingress,
    Egress,
}

const WAYS: [Way; 2] = [Way::Ingress, Way::Egress];

impl Way {
    fn host(self, pair: &Pair) -> &Host {
        match self {
            Self::Ingress => &pair.server,
            Self::Egress => &pair.client,
        }
    }

    fn attach(self, host: &Host, interface: &str, rule: &str) -> Result<String> {
        let direction = format!("{self:?}").to_lowercase();
        // Under emulation, the default table takes seconds to make.
        let flags = format!("--direction {direction} --max-flows 4096 {rule}");
        host.shaper(&format!("attach --iface {interface} {flags}"))
    }

    /// A new pair with this rule on the way.
    fn limited(self, rule: &str) -> Result<Pair> {
        let pair = Pair::new()?;
        self.attach(self.host(&pair), IFACE, rule)?;
        Ok(pair)
    }
}

/// A host with both ends of a veth, for tests that send nothing.
fn lone_host(queues: usize) -> Result<Host> {
    let (host, queues) = (Host::new()?, format!("numtxqueues {queues} numrxqueues {queues}"));
    host.ip(&format!("link add {IFACE} {queues} type veth peer name far {queues}"))?;
    host.sysctl(&format!("net/ipv6/conf/{IFACE}/disable_ipv6"), "1")?;
    host.ip(&format!("link set {IFACE} up\nlink set far up"))?;
    wait_for("the link", || Ok(host.run("ip link")?.matches("state UP").count() == 2))?;
    Ok(host)
}

/// Runs `check` on every case at once, which saves time where the cases mostly wait.
fn together<T: Send + std::fmt::Debug>(
    cases: impl IntoIterator<Item = T>,
    check: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    thread::scope(|scope| {
        let start = |case| {
            let (name, check) = (format!("{case:?}"), &check);
            scope.spawn(move || check(case).context(name))
        };
        let threads: Vec<_> = cases.into_iter().map(start).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a case"))
    })
}

/// Sends `count` packets of a new flow at once, and returns how many arrive.
fn arrivals(pair: &Pair, to: impl Into<IpAddr>, count: u64) -> Result<u64> {
    let receiver = Receiver::bind(&pair.server, PORT)?;
    Sender::new(&pair.client, (to.into(), PORT))?.burst(count)?;
    Ok(receiver.finish()?.packets())
}

/// Checks that a flow meets [`TEN`].
fn passes_ten(pair: &Pair, to: impl Into<IpAddr>) -> Result<()> {
    let receiver = Receiver::bind(&pair.server, PORT)?;
    Sender::new(&pair.client, (to.into(), PORT))?.burst(30)?;
    wait_for("ten packets", || Ok(receiver.so_far().packets() >= 10))?;
    let packets = receiver.finish()?.packets();
    ensure!(packets == 10, "{packets} packets of 30 arrived, with a burst of 10");
    Ok(())
}

/// Checks that a flow meets [`PACED`]: all of a burst arrives, and no sooner than it may.
fn is_paced(pair: &Pair, sender: Sender) -> Result<()> {
    let (receiver, start) = (Receiver::bind(&pair.server, PORT)?, Instant::now());
    sender.burst(10)?;
    wait_for("ten delayed packets", || Ok(receiver.so_far().packets() == 10))?;
    ensure!(start.elapsed() >= GAP * 9, "ten packets took only {:?}", start.elapsed());
    receiver.finish().map(drop)
}

fn sender(pair: &Pair) -> Result<Sender> {
    Sender::new(&pair.client, (SERVER, PORT))
}

/// All that shaper could leave behind on a host, as `ip` and `tc` print it.
fn state(host: &Host) -> Result<String> {
    let sides = ["ingress", "egress"]
        .map(|side| format!("filter show dev {IFACE} {side}\nchain show dev {IFACE} {side}\n"));
    host.write("state.tc", format!("qdisc show\n{}", sides.concat()))?;
    let text = host.run("ip -oneline link")? + &host.run("tc -batch state.tc")?;
    // A root qdisc's count of references is that of its queues, or more for a moment.
    let mut words: Vec<_> = text.split(' ').collect();
    while let Some(at) = words.iter().position(|word| *word == "refcnt") {
        words.drain(at..at + 2);
    }
    Ok(words.join(" "))
}

fn detach(host: &Host) -> Result<String> {
    host.shaper(&format!("detach --iface {IFACE}"))
}

/// Checks that `attach` fails with this in its message, and changes nothing.
#[track_caller]
fn assert_refused(host: &Host, rule: &str, cause: &str) -> Result<()> {
    let before = state(host)?;
    let outcome = host.try_shaper(&format!("attach --iface {IFACE} {rule}"))?;
    assert_eq!(outcome.code, Some(1), "{outcome:?}");
    assert!(outcome.stderr.contains(cause), "{outcome:?}");
    assert_eq!(state(host)?, before);
    Ok(())
}
