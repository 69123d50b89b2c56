//! shaper's tc filters, among those of other tools.

use std::{
    collections::HashSet,
    fmt,
    os::fd::{AsRawFd, BorrowedFd},
};

use anyhow::{Context, Result};
use netlink_packet_core::{DefaultNla, Emitable, NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::{
    RouteNetlinkMessage,
    tc::{
        TcAction, TcActionAttribute, TcActionMirrorOption, TcActionOption, TcActionType,
        TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcMessage, TcMirror,
        TcMirrorActionType, TcOption,
    },
};

use super::{
    Net,
    qdisc::{self, MARK},
    socket::{Attributes, Request},
};

pub const TCA_CHAIN: u16 = 11;
const TCA_BPF_ACT: u16 = 1;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_ID: u16 = 11;
const ALL_PROTOCOLS: u16 = (libc::ETH_P_ALL as u16).to_be();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Ingress,
    Egress,
}

impl Side {
    pub fn parent(self) -> TcHandle {
        let minor = match self {
            Self::Ingress => TcHandle::MIN_INGRESS,
            Self::Egress => TcHandle::MIN_EGRESS,
        };
        TcHandle { minor, ..TcHandle::CLSACT }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Decides what happens to a packet. It comes first, so that no other filter can skip it.
    Limit,
    /// Sends packets to the ifb device. It comes last, since they meet no filter after that.
    Redirect,
}

impl Role {
    fn handle(self) -> u32 {
        u32::from(MARK) + self as u32
    }

    fn name(self) -> &'static str {
        match self {
            Self::Limit => "shaper",
            Self::Redirect => "shaper-redirect",
        }
    }
}

/// Anyone's filter, or with handle 0 the heading of all those of one priority.
#[derive(Clone, Debug)]
pub struct Filter {
    pub priority: u16,
    pub handle: u32,
    pub kind: String,
    pub name: Option<String>,
    pub program: Option<u32>,
    protocol: u16,
}

impl Filter {
    fn parse(payload: &[u8]) -> Option<Self> {
        let (header, attributes) = qdisc::split(payload)?;
        let kind = attributes.text(libc::TCA_KIND)?;
        let bpf =
            if kind == "bpf" { attributes.nested(libc::TCA_OPTIONS) } else { Attributes(&[]) };
        Some(Self {
            priority: (header.info >> 16) as u16,
            protocol: header.info as u16,
            handle: header.handle.into(),
            kind,
            name: bpf.text(TCA_BPF_NAME),
            program: bpf.number(TCA_BPF_ID),
        })
    }

    pub fn role(&self) -> Option<Role> {
        [Role::Limit, Role::Redirect]
            .into_iter()
            .find(|role| self.handle == role.handle() && self.name.as_deref() == Some(role.name()))
    }
}

/// The filters on one side of an interface, in the order in which they run.
pub struct Filters {
    index: u32,
    side: Side,
    pub list: Vec<Filter>,
}

impl Filters {
    pub fn own(&self, role: Role) -> Option<&Filter> {
        self.list.iter().find(|filter| filter.role() == Some(role))
    }

    /// Where shaper's filter stands, or else the best place for it.
    pub fn place(&self, role: Role) -> Result<Place> {
        // One priority holds filters of one kind and protocol, and runs the newest first.
        let joinable = |filter: &Filter| {
            role == Role::Limit && filter.kind == "bpf" && filter.protocol == ALL_PROTOCOLS
        };
        let taken: HashSet<u16> =
            self.list.iter().filter(|filter| !joinable(filter)).map(|f| f.priority).collect();
        let mut free = (1..=u16::MAX).filter(|priority| !taken.contains(priority));
        let priority = match (self.own(role), role) {
            (Some(own), _) => Some(own.priority),
            (None, Role::Limit) => free.next(),
            (None, Role::Redirect) => free.next_back(),
        };
        let priority = priority.context("every priority of tc filter is taken")?;
        Ok(Place { index: self.index, side: self.side, role, priority })
    }
}

#[derive(Clone, Copy)]
pub struct Place {
    index: u32,
    side: Side,
    role: Role,
    priority: u16,
}

impl Place {
    /// Adds the filter or replaces it in one step. With an `ifb`, the program only selects packets,
    /// and an action sends them there. `bpf_redirect` cannot: Linux 6.1 drops what it sends to an
    /// ifb, and every version drops frames that have no Ethernet header.
    pub fn put(self, program: BorrowedFd<'_>, ifb: Option<u32>) -> Request {
        let options = [
            TcFilterBpfOption::ProgFd(program.as_raw_fd().cast_unsigned()),
            TcFilterBpfOption::ProgName(self.role.name().into()),
            ifb.map_or(TcFilterBpfOption::Flags(TcBpfFlags::DirectAction), redirect_to),
        ];
        let mut message = self.message();
        message.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
        Request(RouteNetlinkMessage::NewTrafficFilter(message), NLM_F_CREATE | NLM_F_REPLACE)
    }

    pub fn remove(self) -> Request {
        Request(RouteNetlinkMessage::DelTrafficFilter(self.message()), 0)
    }

    fn message(self) -> TcMessage {
        let kind = TcAttribute::Kind("bpf".into());
        let mut message = qdisc::message(self.index, self.side.parent(), vec![kind]);
        message.header.handle = self.role.handle().into();
        message.header.info = u32::from(self.priority) << 16 | u32::from(ALL_PROTOCOLS);
        message
    }
}

fn redirect_to(ifb: u32) -> TcFilterBpfOption {
    let mut mirred = TcMirror::default();
    mirred.generic.action = TcActionType::Stolen;
    mirred.eaction = TcMirrorActionType::EgressRedir;
    mirred.ifindex = ifb;
    let mut action = TcAction::default();
    action.attributes = vec![
        TcActionAttribute::Kind("mirred".into()),
        TcActionAttribute::Options(vec![TcActionOption::Mirror(TcActionMirrorOption::Parms(
            mirred,
        ))]),
    ];
    let mut bytes = vec![0; action.buffer_len()];
    action.emit(&mut bytes);
    TcFilterBpfOption::Other(DefaultNla::new(TCA_BPF_ACT, bytes))
}

impl Net {
    pub(super) fn filters(&mut self, index: u32, side: Side) -> Result<Filters> {
        let list = match self.qdiscs(index)?.filters {
            // An `ingress` qdisc would list its one side under both names.
            Some(qdisc) if qdisc.kind == "clsact" || side == Side::Ingress => {
                let query = qdisc::message(index, side.parent(), vec![TcAttribute::Chain(0)]);
                self.socket.dump(&RouteNetlinkMessage::GetTrafficFilter(query), Filter::parse)?
            }
            _ => Vec::new(),
        };
        Ok(Filters { index, side, list })
    }

    pub(super) fn has_own_filter(&mut self, index: u32) -> Result<bool> {
        let sides = [self.filters(index, Side::Ingress)?, self.filters(index, Side::Egress)?];
        Ok(sides.iter().flat_map(|side| &side.list).any(|filter| filter.role().is_some()))
    }
}
