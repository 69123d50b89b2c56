//! The `fq` qdiscs that hold packets until their departure times.

use std::{collections::BTreeSet, fmt, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use netlink_packet_core::{DefaultNla, Emitable};
use netlink_packet_route::tc::TcHandle;
use serde::{Deserialize, Serialize};

use super::{
    Found, Link, Net, QueueHealth, Undo,
    qdisc::{self, MARK, Qdisc, Qdiscs},
    socket::{Attributes, Refusal, Request},
};

const TCA_FQ_PLIMIT: u16 = 1;
const TCA_FQ_FLOW_PLIMIT: u16 = 2;
const TCA_FQ_ORPHAN_MASK: u16 = 10;
const TCA_FQ_HORIZON: u16 = 14;
const TCA_FQ_HORIZON_DROP: u16 = 15;

/// fq's own defaults, which stay available to the traffic that no rule delays.
const SPARE_PACKETS: u32 = 10_000;
const SPARE_TIME: Duration = Duration::from_secs(10);
/// Forwarded flows are hashed into this many queues, and a packet can wait for a slower flow that
/// shares its queue. The default is 1,024. Each queue in use takes 128 bytes.
const ORPHAN_MASK: u32 = 0xffff;

/// The most that the `delay` rules of one direction can leave waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queue {
    pub packets: u32,
    pub longest_wait: Duration,
}

impl Queue {
    /// fq counts its horizon in 32 bits of microseconds.
    pub const LONGEST_WAIT: Duration = Duration::from_secs(71 * 60);
}

/// The kernel has no `fq`.
#[derive(Debug)]
pub struct NoFq;

impl fmt::Display for NoFq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("this kernel has no fq queue (CONFIG_NET_SCH_FQ), which `delay` needs")
    }
}

impl std::error::Error for NoFq {}

/// The parameters of an `fq` that shaper sets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    limit: u32,
    flow_limit: u32,
    orphan_mask: u32,
    horizon_micros: u32,
    /// Otherwise a packet that is due after the horizon leaves early.
    horizon_drop: bool,
}

impl Settings {
    fn holding(queue: Queue) -> Self {
        let limit = queue.packets.saturating_add(SPARE_PACKETS).min(i32::MAX.cast_unsigned());
        let horizon = queue.longest_wait.saturating_add(SPARE_TIME);
        Self {
            limit,
            flow_limit: limit,
            orphan_mask: ORPHAN_MASK,
            horizon_micros: horizon.as_micros().try_into().unwrap_or(u32::MAX),
            horizon_drop: true,
        }
    }

    fn of(fq: &Qdisc) -> Self {
        let options = Attributes(&fq.options);
        let number = |kind| options.number(kind).unwrap_or(0);
        Self {
            limit: number(TCA_FQ_PLIMIT),
            flow_limit: number(TCA_FQ_FLOW_PLIMIT),
            orphan_mask: number(TCA_FQ_ORPHAN_MASK),
            horizon_micros: number(TCA_FQ_HORIZON),
            horizon_drop: options.bytes(TCA_FQ_HORIZON_DROP) != Some(&[0]),
        }
    }

    /// These settings, but with no less room than `other`.
    fn at_least(self, other: Self) -> Self {
        Self {
            limit: self.limit.max(other.limit),
            flow_limit: self.flow_limit.max(other.flow_limit),
            horizon_micros: self.horizon_micros.max(other.horizon_micros),
            ..self
        }
    }

    fn options(self) -> Vec<u8> {
        let number = |kind, value: u32| DefaultNla::new(kind, value.to_ne_bytes().into());
        let options = [
            number(TCA_FQ_PLIMIT, self.limit),
            number(TCA_FQ_FLOW_PLIMIT, self.flow_limit),
            number(TCA_FQ_ORPHAN_MASK, self.orphan_mask),
            number(TCA_FQ_HORIZON, self.horizon_micros),
            DefaultNla::new(TCA_FQ_HORIZON_DROP, vec![self.horizon_drop.into()]),
        ];
        let mut bytes = vec![0; options.as_slice().buffer_len()];
        options.as_slice().emit(&mut bytes);
        bytes
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Maker {
    Kernel,
    Shaper,
    Operator,
}

/// The handle of shaper's qdisc at the root, or under one queue of an `mq`.
fn own_handle(parent: TcHandle) -> u16 {
    if parent == TcHandle::ROOT { MARK } else { MARK.wrapping_add(parent.minor) }
}

fn maker(qdisc: &Qdisc) -> Maker {
    match (qdisc.handle, qdisc.kind.as_str()) {
        (0, _) => Maker::Kernel,
        (handle, "fq" | "mq") if handle == own_handle(qdisc.parent) => Maker::Shaper,
        _ => Maker::Operator,
    }
}

/// The qdiscs in which packets wait: those under an `mq`, or else the root.
fn leaves(qdiscs: &Qdiscs) -> &[Qdisc] {
    match &qdiscs.root {
        Some(root) if root.kind == "mq" => &qdiscs.children,
        root => root.as_slice(),
    }
}

pub fn any_own(qdiscs: &Qdiscs) -> bool {
    qdiscs.root.iter().chain(&qdiscs.children).any(|qdisc| maker(qdisc) == Maker::Shaper)
}

/// The operator's first qdisc that is in the way of departure times.
fn obstacle(qdiscs: &Qdiscs) -> Option<&Qdisc> {
    leaves(qdiscs).iter().find(|leaf| maker(leaf) == Maker::Operator && leaf.kind != "fq")
}

pub fn check(link: &Link, qdiscs: &Qdiscs) -> Result<()> {
    let name = &link.name;
    if let Some(Qdisc { kind, .. }) = obstacle(qdiscs) {
        bail!(
            "`delay` needs fq on {name}, and shaper will not replace the {kind} qdisc that was put \
             there; `tc qdisc del dev {name} root` removes it"
        );
    }
    Ok(())
}

pub fn check_wait(queue: Queue) -> Result<()> {
    ensure!(
        queue.longest_wait <= Queue::LONGEST_WAIT,
        "fq can hold a packet for at most {} minutes; use a smaller `queue`",
        Queue::LONGEST_WAIT.as_secs() / 60
    );
    Ok(())
}

fn create(index: u32, parent: TcHandle, settings: Settings) -> Request {
    qdisc::create(index, parent, own_handle(parent), "fq", &settings.options())
}

fn delete_root(index: u32, root: &Qdisc) -> Request {
    qdisc::delete(index, TcHandle::ROOT, root.handle, &root.kind)
}

/// Makes an operator's `mq` anew, with the operator's children. Nothing else brings back a queue's
/// default qdisc: deleting a child leaves one that drops everything.
fn rebuild(index: u32, mq: &Qdisc, children: &[Qdisc]) -> Vec<Request> {
    let kept = children.iter().filter(|child| maker(child) == Maker::Operator);
    let made = [mq].into_iter().chain(kept);
    let made = made.map(|q| qdisc::create(index, q.parent, q.handle, &q.kind, &q.options));
    [delete_root(index, mq)].into_iter().chain(made).collect()
}

/// The queues of this `mq` that have no `fq` with a handle. Under its own, shaper also fills those
/// that are not in use, as a tap or `ethtool -L` can put them to use at any time.
fn bare_queues(link: &Link, mq: &Qdisc, children: &[Qdisc]) -> Vec<TcHandle> {
    let made_by_kernel = |child: &&Qdisc| maker(child) == Maker::Kernel;
    if maker(mq) == Maker::Operator {
        return children.iter().filter(made_by_kernel).map(|child| child.parent).collect();
    }
    let mut queues: BTreeSet<u16> = (1..=link.tx_queues).collect();
    for child in children.iter().filter(|child| !made_by_kernel(child)) {
        queues.remove(&child.parent.minor);
    }
    queues.into_iter().map(|minor| TcHandle { major: mq.handle, minor }).collect()
}

impl Net {
    /// Sees that every packet that leaves `link` meets an `fq` with room for `queue`. One that is
    /// there already is only ever enlarged in place, so it keeps its packets.
    pub(super) fn add_fq(
        &mut self,
        link: &Link,
        queue: Queue,
        found: &mut Found,
        undo: &mut Undo,
    ) -> Result<()> {
        self.place_fq(link, Settings::holding(queue), found, undo).map_err(|error| {
            match Refusal::errno_of(&error) {
                Some(libc::ENOENT) => anyhow!(NoFq),
                _ => error.context(format!("cannot put fq on {}", link.name)),
            }
        })
    }

    fn place_fq(
        &mut self,
        link: &Link,
        wanted: Settings,
        found: &mut Found,
        undo: &mut Undo,
    ) -> Result<()> {
        let index = link.index;
        if self.qdiscs(index)?.root.is_none_or(|root| maker(&root) == Maker::Kernel) {
            self.add_root(link, wanted, undo)?;
        }
        let qdiscs = self.qdiscs(index)?;
        for fq in leaves(&qdiscs).iter().filter(|leaf| maker(leaf) != Maker::Kernel) {
            let now = Settings::of(fq);
            if maker(fq) == Maker::Operator && now.orphan_mask != ORPHAN_MASK {
                found.fq.insert(fq.handle, now);
            }
            if wanted.at_least(now) != now {
                self.change(&[qdisc::adjust(index, fq, &wanted.at_least(now).options())])?;
                undo.push(vec![qdisc::adjust(index, fq, &now.options())]);
            }
        }
        let Some(mq) = qdiscs.root.as_ref().filter(|root| root.kind == "mq") else { return Ok(()) };
        let bare = bare_queues(link, mq, &qdiscs.children);
        let requests: Vec<_> = bare.into_iter().map(|at| create(index, at, wanted)).collect();
        // If the first fails, as it does with no fq in the kernel, there is nothing to undo.
        let Some((first, rest)) = requests.split_first() else { return Ok(()) };
        self.change(std::slice::from_ref(first))?;
        if maker(mq) == Maker::Operator {
            undo.push(rebuild(index, mq, &qdiscs.children));
        }
        self.change(rest)
    }

    /// Replaces the default root: by an `mq` if several queues are in use, so that cores do not meet
    /// on one lock, or else by an `fq`.
    fn add_root(&mut self, link: &Link, wanted: Settings, undo: &mut Undo) -> Result<()> {
        let index = link.index;
        if link.tx_queues > 1 {
            let was_mq = self.qdiscs(index)?.root.is_some_and(|root| root.kind == "mq");
            let delete = vec![qdisc::delete(index, TcHandle::ROOT, MARK, "mq")];
            self.change(&[qdisc::create(index, TcHandle::ROOT, MARK, "mq", &[])])?;
            // Only the children of an `mq` tell how many queues are in use. A veth has one for each
            // CPU, and uses the first.
            if was_mq || self.qdiscs(index)?.children.len() > 1 {
                undo.push(delete);
                return Ok(());
            }
            self.change(&delete)?;
        }
        self.change(&[create(index, TcHandle::ROOT, wanted)])?;
        undo.push(vec![qdisc::delete(index, TcHandle::ROOT, MARK, "fq")]);
        Ok(())
    }

    /// Takes back the room of an earlier, larger queue, unless packets are using it.
    pub(super) fn shrink_fq(&mut self, link: &Link, queue: Queue) -> Result<()> {
        let wanted = Settings::holding(queue);
        let oversized = |fq: &&Qdisc| {
            maker(fq) == Maker::Shaper && fq.waiting == 0 && Settings::of(fq) != wanted
        };
        let qdiscs = self.qdiscs(link.index)?;
        let shrink = |fq| qdisc::adjust(link.index, fq, &wanted.options());
        self.change(&leaves(&qdiscs).iter().filter(oversized).map(shrink).collect::<Vec<_>>())
    }

    /// The packets in the qdiscs that [`Net::remove_fq`] would change.
    pub(super) fn waiting(&mut self, link: &Link, found: &Found) -> Result<u64> {
        let qdiscs = self.qdiscs(link.index)?;
        let ours = |fq: &&Qdisc| maker(fq) == Maker::Shaper || found.fq.contains_key(&fq.handle);
        Ok(leaves(&qdiscs).iter().filter(ours).map(|fq| u64::from(fq.waiting)).sum())
    }

    /// Brings back the default qdiscs, and the parameters of the operator's own `fq`.
    pub(super) fn remove_fq(&mut self, link: &Link, found: &Found) -> Result<()> {
        let index = link.index;
        for fq in leaves(&self.qdiscs(index)?).iter().filter(|leaf| leaf.kind == "fq") {
            // With another mask, it has been restored or made anew since.
            let untouched = Settings::of(fq).orphan_mask == ORPHAN_MASK;
            if let Some(earlier) = found.fq.get(&fq.handle).filter(|_| untouched) {
                self.change(&[qdisc::adjust(index, fq, &earlier.options())])?;
            }
        }
        let qdiscs = self.qdiscs(index)?;
        let any_by = |who| qdiscs.children.iter().any(|child| maker(child) == who);
        match &qdiscs.root {
            // Only an `fq` is known to survive being made anew from what the kernel says of it.
            _ if obstacle(&qdiscs).is_some() => Ok(()),
            Some(root) if maker(root) == Maker::Shaper && !any_by(Maker::Operator) => {
                self.change(&[delete_root(index, root)])
            }
            Some(mq) if any_by(Maker::Shaper) => self.change(&rebuild(index, mq, &qdiscs.children)),
            _ => Ok(()),
        }
    }

    pub(super) fn fq_health(
        &mut self,
        link: &Link,
        queue: Queue,
        health: &mut QueueHealth,
    ) -> Result<()> {
        let (name, qdiscs) = (&link.name, self.qdiscs(link.index)?);
        let leaves = leaves(&qdiscs);
        let fqs = || leaves.iter().filter(|leaf| leaf.kind == "fq");
        health.dropped += fqs().map(|fq| u64::from(fq.dropped)).sum::<u64>();
        let too_small = |fq| {
            let now = Settings::of(fq);
            Settings { orphan_mask: now.orphan_mask, ..Settings::holding(queue) }.at_least(now)
                != now
        };
        let mq = qdiscs.root.as_ref().filter(|root| root.kind == "mq");
        if leaves.is_empty()
            || fqs().count() < leaves.len()
            || mq.is_some_and(|mq| !bare_queues(link, mq, leaves).is_empty())
        {
            health.problems.push(format!(
                "the fq qdisc of {name} has been removed, so packets leave without their delay"
            ));
        } else if fqs().any(too_small) {
            health.problems.push(format!(
                "the fq qdisc of {name} has been changed, and is too small for the queue asked for"
            ));
        }
        Ok(())
    }
}
