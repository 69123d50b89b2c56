//! Finds interfaces.

use anyhow::{Result, bail, ensure};
use netlink_packet_core::{DefaultNla, parse_u32};
use netlink_packet_route::{
    RouteNetlinkMessage,
    link::{
        InfoKind, LinkAttribute, LinkExtentMask, LinkFlags, LinkHeader, LinkInfo, LinkLayerType,
        LinkMessage,
    },
};

use super::{
    Net, ifb,
    socket::{Attributes, Refusal, text},
};

const HEADER: usize = 16;
/// The longest alternative name; a plain name has at most 15 bytes.
const LONGEST_NAME: usize = 127;
/// Where the program id stands, by mode: any single one, driver, generic, hardware.
const IFLA_XDP_PROG_IDS: [u16; 4] = [4, 5, 6, 7];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub alternative_names: Vec<String>,
    pub mtu: u32,
    pub up: bool,
    /// Transmit queues, in use or not.
    pub tx_queues: u16,
    /// `veth`, `tun` and so on; absent for hardware.
    pub kind: Option<String>,
    /// Frames start with an Ethernet header, not with an IP header.
    pub ethernet: bool,
    /// The id of the program in the XDP slot, whoever put it there.
    pub xdp: Option<u32>,
}

impl Link {
    fn parse(payload: &[u8]) -> Option<Self> {
        let header = LinkHeader::parse(payload).ok()?;
        let mut link = Self {
            index: header.index,
            up: header.flags.contains(LinkFlags::Up),
            ethernet: matches!(
                header.link_layer_type,
                LinkLayerType::Ether | LinkLayerType::Loopback
            ),
            ..Self::default()
        };
        for (kind, value) in Attributes::after(HEADER, payload).iter() {
            match kind {
                libc::IFLA_IFNAME => link.name = text(value),
                libc::IFLA_PROP_LIST => {
                    link.alternative_names =
                        Attributes(value).iter().map(|(_, name)| text(name)).collect();
                }
                libc::IFLA_MTU => link.mtu = parse_u32(value).ok()?,
                libc::IFLA_NUM_TX_QUEUES => {
                    link.tx_queues = parse_u32(value).ok()?.try_into().unwrap_or(u16::MAX);
                }
                libc::IFLA_LINKINFO => link.kind = Attributes(value).text(libc::IFLA_INFO_KIND),
                libc::IFLA_XDP => {
                    link.xdp =
                        IFLA_XDP_PROG_IDS.iter().find_map(|&id| Attributes(value).number(id));
                }
                _ => {}
            }
        }
        Some(link)
    }
}

/// A message about the interface with this index, or with 0 about the one that it names.
pub(super) fn message(index: u32, attributes: Vec<LinkAttribute>) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.header.index = index;
    message.attributes = attributes;
    message
}

fn query(index: u32, by: Option<LinkAttribute>) -> RouteNetlinkMessage {
    let brief = LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]);
    RouteNetlinkMessage::GetLink(message(index, by.into_iter().chain([brief]).collect()))
}

impl Net {
    /// Every interface but shaper's own ifb devices.
    pub fn links(&mut self) -> Result<Vec<Link>> {
        let mut links = self.socket.dump(&query(0, None), Link::parse)?;
        links.retain(|link| ifb::owner(link).is_none());
        links.sort_unstable_by_key(|link| link.index);
        self.look_afresh(&links);
        Ok(links)
    }

    /// The interface with this name or alternative name.
    pub fn link(&mut self, name: &str) -> Result<Link> {
        let Some(link) = self.find_by_name(name)? else {
            bail!("there is no interface {name:?}; `ip link` lists them");
        };
        ensure!(
            ifb::owner(&link).is_none(),
            "{name} is shaper's own queue for another interface; name that one"
        );
        self.look_afresh([&link]);
        Ok(link)
    }

    pub fn link_at(&mut self, index: u32) -> Result<Option<Link>> {
        let link = self.find_by_index(index)?;
        self.look_afresh(&link);
        Ok(link)
    }

    pub(super) fn find_by_name(&mut self, name: &str) -> Result<Option<Link>> {
        if name.is_empty() || name.len() > LONGEST_NAME || name.contains('\0') {
            return Ok(None);
        }
        // This attribute finds plain names too.
        let name = DefaultNla::new(libc::IFLA_ALT_IFNAME, [name.as_bytes(), b"\0"].concat());
        self.find(query(0, Some(LinkAttribute::Other(name))))
    }

    pub(super) fn find_by_index(&mut self, index: u32) -> Result<Option<Link>> {
        self.find(query(index, None))
    }

    /// The ifb devices, and perhaps others: a kernel that has not loaded a kind lists everything.
    pub(super) fn find_ifbs(&mut self) -> Result<Vec<Link>> {
        let kind = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Ifb)]);
        self.socket.dump(&query(0, Some(kind)), Link::parse)
    }

    fn find(&mut self, query: RouteNetlinkMessage) -> Result<Option<Link>> {
        match self.socket.get(query, Link::parse) {
            Err(error) if Refusal::errno_of(&error) == Some(libc::ENODEV) => Ok(None),
            link => link.map(Some),
        }
    }
}
