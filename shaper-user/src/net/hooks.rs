//! Puts programs on an interface's hooks. Attached over netlink, they last as long as it does.

use std::{
    fmt,
    os::fd::{AsRawFd, BorrowedFd},
};

use anyhow::{Context, Result, anyhow};
use netlink_packet_route::{
    RouteNetlinkMessage,
    link::{LinkAttribute, LinkXdp},
};
use serde::{Deserialize, Serialize};

use super::{
    Link, Net, clsact,
    filter::{Filters, Role, Side},
    link,
    socket::{Refusal, Request},
};

const XDP_FLAGS_DRV_MODE: u32 = 1 << 2;
const XDP_FLAGS_REPLACE: u32 = 1 << 4;

/// One of something for each of shaper's places on an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hooks<T> {
    pub xdp: Option<T>,
    pub ingress: Option<T>,
    pub egress: Option<T>,
    /// Runs twice on a packet that is to wait. As the last ingress filter it returns -1 to send the
    /// packet to the ifb device, or else 0. On that device's egress it sets the departure time.
    pub redirect: Option<T>,
}

// Deriving it would ask `T` for a default, and a descriptor has none.
impl<T> Default for Hooks<T> {
    fn default() -> Self {
        Self { xdp: None, ingress: None, egress: None, redirect: None }
    }
}

/// Native XDP cannot be had on this interface, for this reason.
#[derive(Debug)]
pub struct NoNativeXdp(pub String);

impl fmt::Display for NoNativeXdp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NoNativeXdp {}

type Program<'a> = Option<BorrowedFd<'a>>;

struct Step {
    what: Change,
    request: Request,
    undo: Request,
}

/// In the order of their steps. New programs go in before old ones come out, so that no packet
/// finds the way open.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Change {
    TakeXdp,
    ReplaceXdp,
    PutFilter,
    RemoveFilter,
    ReleaseXdp,
}

/// The kernel swaps only if the slot holds `old`, so another tool's program is never replaced.
fn swap_xdp(link: &Link, old: Program<'_>, new: Program<'_>) -> Request {
    let number = |program: Program<'_>| program.map_or(-1, |fd| fd.as_raw_fd());
    let xdp = LinkAttribute::Xdp(vec![
        LinkXdp::Fd(number(new)),
        LinkXdp::ExpectedFd(number(old).cast_unsigned()),
        LinkXdp::Flags(XDP_FLAGS_DRV_MODE | XDP_FLAGS_REPLACE),
    ]);
    Request(RouteNetlinkMessage::SetLink(link::message(link.index, vec![xdp])), 0)
}

fn xdp_step(link: &Link, old: Program<'_>, new: Program<'_>) -> Option<Step> {
    let what = match (old, new) {
        (None, None) => return None,
        (None, Some(_)) => Change::TakeXdp,
        (Some(_), Some(_)) => Change::ReplaceXdp,
        (Some(_), None) => Change::ReleaseXdp,
    };
    Some(Step { what, request: swap_xdp(link, old, new), undo: swap_xdp(link, new, old) })
}

fn filter_step(
    filters: &Filters,
    role: Role,
    ifb: Option<u32>,
    old: Program<'_>,
    new: Program<'_>,
) -> Result<Option<Step>> {
    let present = filters.own(role).is_some();
    if !present && new.is_none() {
        return Ok(None);
    }
    let place = filters.place(role)?;
    let make = |program: Program<'_>| program.map_or(place.remove(), |fd| place.put(fd, ifb));
    let what = if new.is_some() { Change::PutFilter } else { Change::RemoveFilter };
    Ok(Some(Step { what, request: make(new), undo: make(old.filter(|_| present)) }))
}

fn explain(link: &Link, what: Change, refusal: Refusal) -> anyhow::Error {
    let (name, mtu) = (&link.name, link.mtu);
    let reason = match (what, refusal.errno) {
        (Change::PutFilter | Change::RemoveFilter, _) => {
            return anyhow!(refusal).context(format!("cannot change the tc filters of {name}"));
        }
        (Change::ReplaceXdp | Change::ReleaseXdp, _) | (_, libc::EPERM | libc::ENODEV) => {
            return anyhow!(refusal).context(format!("cannot change the XDP program of {name}"));
        }
        (_, libc::EEXIST | libc::EBUSY) => {
            format!(
                "another program holds the XDP slot of {name} or of a device that it is part of"
            )
        }
        (_, libc::EOPNOTSUPP) if refusal.message.as_ref().is_none_or(|m| m.contains("native")) => {
            format!("the driver of {name} has no native XDP")
        }
        _ => format!("the driver of {name} refuses native XDP at MTU {mtu}: {refusal}"),
    };
    NoNativeXdp(reason).into()
}

impl Net {
    /// The program ids in shaper's tc filters, and in the XDP slot whoever owns it.
    pub fn attached(&mut self, link: &Link) -> Result<Hooks<u32>> {
        let ingress = self.filters(link.index, Side::Ingress)?;
        let egress = self.filters(link.index, Side::Egress)?;
        let program = |filters: &Filters, role| filters.own(role).and_then(|own| own.program);
        Ok(Hooks {
            xdp: self.xdp_program(link)?,
            ingress: program(&ingress, Role::Limit),
            egress: program(&egress, Role::Limit),
            redirect: program(&ingress, Role::Redirect),
        })
    }

    /// Replaces the `old` programs with the `new`, all or none, after [`Net::prepare`]. The XDP
    /// slot is left alone if neither has a program there.
    ///
    /// The steps go in one system call, so a killed command leaves the old programs or the new.
    /// Only a move from tc to XDP takes two, since the driver may refuse its part: a kill between
    /// them leaves the new XDP program beside the old filters.
    pub fn switch(
        &mut self,
        link: &Link,
        old: Hooks<BorrowedFd<'_>>,
        new: Hooks<BorrowedFd<'_>>,
    ) -> Result<()> {
        self.look_afresh([]);
        let steps = self.steps(link, old, new)?;
        let takes_xdp = steps.first().is_some_and(|step| step.what == Change::TakeXdp);
        let alone = takes_xdp && self.has_own_filter(link.index)?;
        let (first, rest) = steps.split_at(usize::from(alone));
        self.look_afresh([]);

        let mut undo = Vec::new();
        for batch in [first, rest] {
            let requests: Vec<_> = batch.iter().map(|step| step.request.clone()).collect();
            let mut failure = None;
            for (step, outcome) in batch.iter().zip(self.socket.send_together(&requests)?) {
                match outcome {
                    Ok(()) => undo.insert(0, step.undo.clone()),
                    Err(refusal) => failure = failure.or(Some(explain(link, step.what, refusal))),
                }
            }
            if let Some(failure) = failure {
                return Err(match self.change(&undo) {
                    Ok(()) => failure,
                    Err(error) => error.context(format!("{failure:#}; nor can that be undone")),
                });
            }
        }
        Ok(())
    }

    fn steps(
        &mut self,
        link: &Link,
        old: Hooks<BorrowedFd<'_>>,
        new: Hooks<BorrowedFd<'_>>,
    ) -> Result<Vec<Step>> {
        if new.egress.is_some() {
            let qdisc = self.qdiscs(link.index)?.filters;
            let qdisc =
                qdisc.with_context(|| format!("{} has lost its clsact qdisc", link.name))?;
            clsact::check(link, &qdisc, Side::Egress)?;
        }
        let ingress = self.filters(link.index, Side::Ingress)?;
        let egress = self.filters(link.index, Side::Egress)?;
        let ifb = self.ifb_of(link)?.map(|ifb| ifb.index);
        let mut steps = Vec::new();
        if new.redirect.is_some() {
            let ifb = ifb.with_context(|| format!("{} has lost its ifb device", link.name))?;
            let stamp = self.filters(ifb, Side::Egress)?;
            steps.extend(filter_step(&stamp, Role::Limit, None, old.redirect, new.redirect)?);
        }
        // Without its ifb device, an old redirect is not worth putting back.
        let old_redirect = ifb.and(old.redirect);
        steps.extend(filter_step(&ingress, Role::Redirect, ifb, old_redirect, new.redirect)?);
        steps.extend(filter_step(&ingress, Role::Limit, None, old.ingress, new.ingress)?);
        steps.extend(filter_step(&egress, Role::Limit, None, old.egress, new.egress)?);
        let old_xdp = self.xdp_program(link)?.and(old.xdp);
        steps.extend(xdp_step(link, old_xdp, new.xdp));
        steps.sort_by_key(|step| step.what);
        Ok(steps)
    }

    fn xdp_program(&mut self, link: &Link) -> Result<Option<u32>> {
        match self.seen.xdp.get(&link.index) {
            Some(&program) => Ok(program),
            None => Ok(self.find_by_index(link.index)?.and_then(|link| link.xdp)),
        }
    }
}
