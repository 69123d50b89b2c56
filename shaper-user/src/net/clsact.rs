//! The `clsact` qdisc, which holds an interface's tc filters: shaper's and other tools'.

use anyhow::{Context, Result, bail, ensure};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::{
    RouteNetlinkMessage,
    tc::{TcAttribute, TcHandle, TcMessage},
};

use super::{
    Link, Net, Undo,
    filter::{Side, TCA_CHAIN},
    qdisc::{self, MARK, Qdisc},
    socket::Request,
};

/// A `clsact` has a fixed handle, so one that shaper made is marked by an empty chain of filters.
/// No packet goes there, and it ends with the qdisc.
fn mark(index: u32) -> TcMessage {
    qdisc::message(index, Side::Egress.parent(), vec![TcAttribute::Chain(MARK.into())])
}

fn delete(index: u32) -> Request {
    qdisc::delete(index, TcHandle::CLSACT, TcHandle::CLSACT.major, "clsact")
}

/// Says why this qdisc cannot take a filter of shaper's on this side.
pub fn check(link: &Link, qdisc: &Qdisc, side: Side) -> Result<()> {
    let (name, kind) = (&link.name, &qdisc.kind);
    let shared = match side {
        Side::Ingress => qdisc.shared_ingress,
        Side::Egress if kind == "clsact" => qdisc.shared_egress,
        // The kernel would accept the filter, and run it on ingress.
        Side::Egress => bail!(
            "{name} has an `ingress` qdisc, which leaves no room for egress filters; `tc qdisc del \
             dev {name} ingress` removes it with its filters, which also work under `clsact`"
        ),
    };
    ensure!(
        !shared,
        "the {side} filters of {name} are a shared block, where a limit would apply to other \
         interfaces too; `tc qdisc del dev {name} {kind}` takes {name} out of it"
    );
    Ok(())
}

impl Net {
    pub(super) fn add_clsact(&mut self, link: &Link, undo: &mut Undo) -> Result<()> {
        if self.qdiscs(link.index)?.filters.is_some() {
            return Ok(());
        }
        let mark = RouteNetlinkMessage::NewTrafficChain(mark(link.index));
        self.look_afresh([]);
        let outcomes = self.socket.send_together(&[
            qdisc::create(link.index, TcHandle::CLSACT, TcHandle::CLSACT.major, "clsact", &[]),
            Request(mark, NLM_F_CREATE | NLM_F_EXCL),
        ])?;
        if outcomes[0].is_ok() {
            undo.push(vec![delete(link.index)]);
        }
        let outcome: Result<(), _> = outcomes.into_iter().collect();
        outcome.with_context(|| format!("cannot add a clsact qdisc to {}", link.name))
    }

    pub(super) fn has_own_clsact(&mut self, link: &Link) -> Result<bool> {
        Ok(self.chains(link)?.contains(&MARK.into()))
    }

    /// The numbers of the chains on both sides.
    fn chains(&mut self, link: &Link) -> Result<Vec<u32>> {
        let mut chains = Vec::new();
        if self.qdiscs(link.index)?.filters.is_some_and(|qdisc| qdisc.kind == "clsact") {
            for side in [Side::Ingress, Side::Egress] {
                let query = qdisc::message(link.index, side.parent(), Vec::new());
                let parse = |payload: &[u8]| qdisc::split(payload)?.1.number(TCA_CHAIN);
                chains
                    .extend(self.socket.dump(&RouteNetlinkMessage::GetTrafficChain(query), parse)?);
            }
        }
        Ok(chains)
    }

    /// Removes a `clsact` that shaper made, or hands it over if another tool has come to use it.
    pub(super) fn remove_clsact(&mut self, link: &Link) -> Result<()> {
        if !self.has_own_clsact(link)? || self.has_own_filter(link.index)? {
            return Ok(());
        }
        // Every filter is in a chain, and a chain ends with its last filter.
        let request = match self.chains(link)?.len() {
            1 => delete(link.index),
            _ => Request(RouteNetlinkMessage::DelTrafficChain(mark(link.index)), 0),
        };
        self.change(&[request])
            .with_context(|| format!("cannot remove the clsact qdisc of {}", link.name))
    }
}
