//! Reads, makes and removes queueing disciplines of any kind.

use std::collections::HashMap;

use anyhow::Result;
use netlink_packet_core::{DefaultNla, NLM_F_CREATE, NLM_F_EXCL, parse_u32};
use netlink_packet_route::{
    RouteNetlinkMessage,
    tc::{TcAttribute, TcHandle, TcHeader, TcMessage},
};

use super::{
    Net,
    socket::{Attributes, Request},
};

/// The number in all of shaper's handles, "SH" in ASCII. By it a command knows what an earlier one
/// made, with no other record.
pub const MARK: u16 = 0x5348;

const HEADER: usize = 20;
const TCA_INGRESS_BLOCK: u16 = 13;
const TCA_EGRESS_BLOCK: u16 = 14;
const TCA_STATS_QUEUE: u16 = 3;

#[derive(Clone, Debug)]
pub struct Qdisc {
    pub kind: String,
    /// 0 for one that the kernel made by default.
    pub handle: u16,
    pub parent: TcHandle,
    pub options: Vec<u8>,
    pub waiting: u32,
    pub dropped: u32,
    /// The filters of this side are a block that other interfaces may share.
    pub shared_ingress: bool,
    pub shared_egress: bool,
}

/// The qdiscs of one interface. One that has never been up has no root.
#[derive(Clone, Debug, Default)]
pub struct Qdiscs {
    pub root: Option<Qdisc>,
    pub children: Vec<Qdisc>,
    /// `clsact` or `ingress`.
    pub filters: Option<Qdisc>,
}

/// Splits a reply about a qdisc, a filter or a chain.
pub fn split(payload: &[u8]) -> Option<(TcHeader, Attributes<'_>)> {
    Some((TcHeader::parse(payload).ok()?, Attributes::after(HEADER, payload)))
}

pub fn message(index: u32, parent: TcHandle, attributes: Vec<TcAttribute>) -> TcMessage {
    let header = TcHeader { index: index.cast_signed(), parent, ..TcHeader::default() };
    TcMessage::from_parts(header, attributes)
}

fn described(index: u32, parent: TcHandle, handle: u16, kind: &str, options: &[u8]) -> TcMessage {
    let mut message = message(index, parent, vec![TcAttribute::Kind(kind.into())]);
    message.header.handle.major = handle;
    if !options.is_empty() {
        let options = DefaultNla::new(libc::TCA_OPTIONS, options.to_vec());
        message.attributes.push(TcAttribute::Other(options));
    }
    message
}

/// Takes the place of a default qdisc, and is refused over any other.
pub fn create(index: u32, parent: TcHandle, handle: u16, kind: &str, options: &[u8]) -> Request {
    let message = described(index, parent, handle, kind, options);
    Request(RouteNetlinkMessage::NewQueueDiscipline(message), NLM_F_CREATE | NLM_F_EXCL)
}

/// Changes a qdisc in place, which keeps its packets.
pub fn adjust(index: u32, qdisc: &Qdisc, options: &[u8]) -> Request {
    let message = described(index, qdisc.parent, qdisc.handle, &qdisc.kind, options);
    Request(RouteNetlinkMessage::NewQueueDiscipline(message), 0)
}

/// Is refused if another qdisc has taken the place.
pub fn delete(index: u32, parent: TcHandle, handle: u16, kind: &str) -> Request {
    Request(RouteNetlinkMessage::DelQueueDiscipline(described(index, parent, handle, kind, &[])), 0)
}

fn parse(payload: &[u8]) -> Option<(u32, Qdisc)> {
    let (header, attributes) = split(payload)?;
    let kind = attributes.text(libc::TCA_KIND)?;
    // Most virtual interfaces have this default, and it says nothing.
    if kind == "noqueue" && header.handle.major == 0 {
        return None;
    }
    // `struct gnet_stats_queue`: qlen, backlog, drops and so on.
    let queue = attributes.nested(libc::TCA_STATS2).bytes(TCA_STATS_QUEUE).unwrap_or_default();
    let field = |number| queue.chunks(4).nth(number).and_then(|field| parse_u32(field).ok());
    let qdisc = Qdisc {
        kind,
        handle: header.handle.major,
        parent: header.parent,
        options: attributes.nested(libc::TCA_OPTIONS).0.to_vec(),
        waiting: field(0).unwrap_or(0),
        dropped: field(2).unwrap_or(0),
        shared_ingress: attributes.bytes(TCA_INGRESS_BLOCK).is_some(),
        shared_egress: attributes.bytes(TCA_EGRESS_BLOCK).is_some(),
    };
    Some((header.index.cast_unsigned(), qdisc))
}

impl Net {
    /// The kernel lists the qdiscs of all interfaces or none, so one list serves many questions.
    pub(super) fn qdiscs(&mut self, index: u32) -> Result<Qdiscs> {
        let all = match self.seen.qdiscs.take() {
            Some(all) => all,
            None => self.list_qdiscs()?,
        };
        Ok(self.seen.qdiscs.insert(all).get(&index).cloned().unwrap_or_default())
    }

    fn list_qdiscs(&mut self) -> Result<HashMap<u32, Qdiscs>> {
        let query = RouteNetlinkMessage::GetQueueDiscipline(TcMessage::default());
        let mut all = HashMap::<u32, Qdiscs>::new();
        for (index, qdisc) in self.socket.dump(&query, parse)? {
            let qdiscs = all.entry(index).or_default();
            match qdisc.parent {
                TcHandle::ROOT => qdiscs.root = Some(qdisc),
                TcHandle::CLSACT => qdiscs.filters = Some(qdisc),
                _ => qdiscs.children.push(qdisc),
            }
        }
        Ok(all)
    }
}
