//! Interfaces, hooks and queues, over netlink. Nothing here knows of rules or maps.
//!
//! A change of rules is [`Net::prepare`], [`Net::switch`] and then [`Net::tidy`], or
//! [`Net::restore`] after the last rule. Each goes by what is on the interface now, so each also
//! completes or clears the work of a command that was killed.

mod clsact;
mod filter;
mod fq;
mod hooks;
mod ifb;
mod link;
mod probe;
mod qdisc;
mod socket;
mod watch;

use std::{
    collections::{BTreeMap, HashMap},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use netlink_sys::protocols::NETLINK_ROUTE;
use serde::{Deserialize, Serialize};

use self::{
    filter::{Role, Side},
    qdisc::Qdiscs,
    socket::{Request, Socket},
};
pub use self::{
    fq::{NoFq, Queue},
    hooks::{Hooks, NoNativeXdp},
    link::Link,
    probe::{XdpSupport, xdp_support},
    watch::LinkWatch,
};

/// How long a queue that is no longer needed is given to empty: by a change, and by the last detach.
const TIDY_PATIENCE: Duration = Duration::from_millis(20);
const RESTORE_PATIENCE: Duration = Duration::from_secs(1);

/// A netlink connection to the caller's network namespace. Reading needs no privilege.
///
/// [`Net::attached`] and [`Net::queue_health`] may answer as of the last lookup of a link, or the
/// last change made through this connection.
pub struct Net {
    socket: Socket,
    seen: Seen,
}

/// What has been read since then. With it, a look at all interfaces takes two requests in all.
#[derive(Default)]
struct Seen {
    xdp: HashMap<u32, Option<u32>>,
    qdiscs: Option<HashMap<u32, Qdiscs>>,
}

/// For each step taken so far, the requests that take it back.
type Undo = Vec<Vec<Request>>;

/// What the rules need of an interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Needs {
    pub tc_ingress: bool,
    pub tc_egress: bool,
    pub ingress_queue: Option<Queue>,
    pub egress_queue: Option<Queue>,
}

impl Needs {
    fn sides(&self) -> impl Iterator<Item = Side> {
        let ingress = self.tc_ingress || self.ingress_queue.is_some();
        let egress = self.tc_egress || self.egress_queue.is_some();
        [ingress.then_some(Side::Ingress), egress.then_some(Side::Egress)].into_iter().flatten()
    }
}

/// How the interface was before shaper changed it. It is stored with the rules.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    /// The operator's own `fq` qdiscs, by handle. All else that shaper changes bears its mark.
    fq: BTreeMap<u16, fq::Settings>,
}

pub struct Prepared {
    pub found: Found,
    /// The index of the ifb device, where ingress is queued.
    pub ifb: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueHealth {
    pub dropped: u64,
    /// What has been changed behind shaper's back, a sentence each.
    pub problems: Vec<String>,
}

impl Net {
    pub fn open() -> Result<Self> {
        Ok(Self { socket: Socket::open(NETLINK_ROUTE)?, seen: Seen::default() })
    }

    /// Adds what `needs` asks for and the interface lacks, and takes nothing away. A failure
    /// changes nothing.
    pub fn prepare(
        &mut self,
        link: &Link,
        needs: &Needs,
        found: Option<&Found>,
    ) -> Result<Prepared> {
        self.look_afresh([]);
        self.check(link, needs)?;
        let mut undo = Undo::new();
        self.add(link, needs, found.cloned().unwrap_or_default(), &mut undo).inspect_err(|_| {
            for step in undo.iter().rev() {
                if let Err(error) = self.change(step) {
                    log::debug!("undoing a change to {}: {error:#}", link.name);
                }
            }
        })
    }

    /// Takes away what shaper added and `needs` no longer asks for. A queue that still holds
    /// packets is left for a later call.
    pub fn tidy(&mut self, link: &Link, needs: &Needs, found: Option<&Found>) -> Result<()> {
        self.clear(link, needs, found, false)
    }

    /// Leaves the interface as it was found, once its programs are gone. Packets that are still
    /// queued after a second are lost.
    pub fn restore(&mut self, link: &Link, found: Option<&Found>) -> Result<()> {
        self.clear(link, &Needs::default(), found, true)
    }

    /// Whether the interface has a qdisc or a device that shaper made.
    pub fn has_additions(&mut self, link: &Link) -> Result<bool> {
        Ok(fq::any_own(&self.qdiscs(link.index)?)
            || self.has_own_clsact(link)?
            || self.ifb_of(link)?.is_some())
    }

    pub fn queue_health(&mut self, link: &Link, needs: &Needs) -> Result<QueueHealth> {
        let health = self.health(link, needs)?;
        if health.problems.is_empty() {
            return Ok(health);
        }
        // The qdiscs may have been listed before the change that brought these needs.
        self.look_afresh([]);
        self.health(link, needs)
    }

    fn health(&mut self, link: &Link, needs: &Needs) -> Result<QueueHealth> {
        let mut health = QueueHealth::default();
        if let Some(queue) = needs.ingress_queue {
            self.ifb_health(link, queue, &mut health)?;
        }
        if let Some(queue) = needs.egress_queue {
            self.fq_health(link, queue, &mut health)?;
        }
        for problem in &mut health.problems {
            problem.push_str("; `shaper upgrade` mends it");
        }
        Ok(health)
    }

    /// Finds, without changing anything, what on the interface is in the way of `needs`.
    pub fn check(&mut self, link: &Link, needs: &Needs) -> Result<()> {
        needs.ingress_queue.into_iter().chain(needs.egress_queue).try_for_each(fq::check_wait)?;
        for side in needs.sides() {
            if let Some(qdisc) = self.qdiscs(link.index)?.filters {
                clsact::check(link, &qdisc, side)?;
            }
        }
        if needs.egress_queue.is_some() {
            fq::check(link, &self.qdiscs(link.index)?)?;
        }
        Ok(())
    }

    fn add(
        &mut self,
        link: &Link,
        needs: &Needs,
        mut found: Found,
        undo: &mut Undo,
    ) -> Result<Prepared> {
        let ifb = needs.ingress_queue.map(|queue| self.add_ifb(link, queue, undo)).transpose()?;
        if let Some(queue) = needs.egress_queue {
            self.add_fq(link, queue, &mut found, undo)?;
        }
        if needs.sides().next().is_some() {
            self.add_clsact(link, undo)?;
        }
        Ok(Prepared { found, ifb: ifb.map(|ifb| ifb.index) })
    }

    fn clear(
        &mut self,
        link: &Link,
        needs: &Needs,
        found: Option<&Found>,
        last: bool,
    ) -> Result<()> {
        self.look_afresh([]);
        let found = &found.cloned().unwrap_or_default();
        let deadline = Instant::now() + if last { RESTORE_PATIENCE } else { TIDY_PATIENCE };
        let failed = || format!("cannot restore the queues of {}", link.name);

        if let Some(ifb) = self.ifb_of(link)? {
            // Without the device, a redirect that is still there would drop packets.
            let in_use = self.filters(link.index, Side::Ingress)?.own(Role::Redirect).is_some();
            if let Some(queue) = needs.ingress_queue {
                self.shrink_fq(&ifb, queue).with_context(failed)?;
            } else if !in_use && (self.empties(&ifb, found, deadline)? || last) {
                self.change(&[ifb::delete(&ifb)]).with_context(failed)?;
            }
        }
        if let Some(queue) = needs.egress_queue {
            self.shrink_fq(link, queue).with_context(failed)?;
        } else if self.empties(link, found, deadline)? || last {
            self.remove_fq(link, found).with_context(failed)?;
            // The kernel empties an interface's queues when its clsact goes, so that waits too.
            if needs.sides().next().is_none() {
                self.remove_clsact(link)?;
            }
        }
        Ok(())
    }

    fn empties(&mut self, link: &Link, found: &Found, deadline: Instant) -> Result<bool> {
        while self.waiting(link, found)? > 0 {
            if Instant::now() >= deadline {
                return Ok(false);
            }
            thread::sleep(Duration::from_millis(5));
            self.look_afresh([]);
        }
        Ok(true)
    }

    /// Forgets all but these links, which have just been read.
    fn look_afresh<'a>(&mut self, links: impl IntoIterator<Item = &'a Link>) {
        let xdp = links.into_iter().map(|link| (link.index, link.xdp)).collect();
        self.seen = Seen { xdp, qdiscs: None };
    }

    fn change(&mut self, requests: &[Request]) -> Result<()> {
        if !requests.is_empty() {
            self.look_afresh([]);
        }
        self.socket.change(requests)
    }
}
