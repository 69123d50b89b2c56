//! Finds out what the kernel and an interface can do, and changes neither.

use std::{os::fd::BorrowedFd, thread};

use anyhow::{Context, Result};
use netlink_packet_core::{DefaultNla, Emitable, NetlinkSerializable, parse_u16, parse_u64};
use netlink_sys::protocols::NETLINK_GENERIC;
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::{
    Hooks, Link, Needs, Net,
    filter::{Filter, Role, Side},
    socket::{Attributes, Socket},
};

const GENERIC_HEADER: usize = 4;
const NETDEV_CMD_DEV_GET: u8 = 1;
const NETDEV_A_DEV_IFINDEX: u16 = 1;
const NETDEV_A_DEV_XDP_FEATURES: u16 = 3;
const NETDEV_XDP_ACT_BASIC: u64 = 1;
const NETDEV_XDP_ACT_RX_SG: u64 = 1 << 5;

/// What a driver says of its native XDP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XdpSupport {
    None,
    /// Only for frames that fit one page.
    SingleBuffer,
    MultiBuffer,
}

/// A request of generic netlink with one attribute.
struct Generic {
    family: u16,
    command: u8,
    attribute: DefaultNla,
}

impl NetlinkSerializable for Generic {
    fn message_type(&self) -> u16 {
        self.family
    }

    fn buffer_len(&self) -> usize {
        GENERIC_HEADER + self.attribute.buffer_len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        let (header, rest) = buffer.split_at_mut(GENERIC_HEADER);
        header.copy_from_slice(&[self.command, 1, 0, 0]);
        self.attribute.emit(rest);
    }
}

/// Absent before Linux 6.3, where only an attach can tell.
pub fn xdp_support(link: &Link) -> Option<XdpSupport> {
    let mut socket = Socket::open(NETLINK_GENERIC).ok()?;
    let mut ask = |family, command, attribute, answer| {
        let read = |payload: &[u8]| {
            Attributes::after(GENERIC_HEADER, payload).bytes(answer).map(<[u8]>::to_vec)
        };
        socket.get(Generic { family, command, attribute }, read).ok()
    };
    let name = DefaultNla::new(libc::CTRL_ATTR_FAMILY_NAME as u16, b"netdev\0".into());
    let (control, id) = (libc::GENL_ID_CTRL as u16, libc::CTRL_ATTR_FAMILY_ID as u16);
    let netdev = parse_u16(&ask(control, libc::CTRL_CMD_GETFAMILY as u8, name, id)?).ok()?;
    let index = DefaultNla::new(NETDEV_A_DEV_IFINDEX, link.index.to_ne_bytes().into());
    let features = ask(netdev, NETDEV_CMD_DEV_GET, index, NETDEV_A_DEV_XDP_FEATURES)?;
    Some(match parse_u64(&features).ok()? {
        features if features & NETDEV_XDP_ACT_BASIC == 0 => XdpSupport::None,
        features if features & NETDEV_XDP_ACT_RX_SG == 0 => XdpSupport::SingleBuffer,
        _ => XdpSupport::MultiBuffer,
    })
}

impl Net {
    /// Sets up what `needs` asks for, with this tc program in every place, on the loopback of a
    /// namespace that ends with the call. That loads the modules that a real attach would.
    pub fn rehearse(&mut self, needs: &Needs, program: BorrowedFd<'_>) -> Result<()> {
        let attach = || {
            // SAFETY: only unsharing the table of descriptors is unsafe.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }
                .context("cannot make a network namespace to try it in")?;
            let mut net = Self::open()?;
            let link = net.link("lo")?;
            net.prepare(&link, needs, None)?;
            let hooks = Hooks {
                xdp: None,
                ingress: needs.tc_ingress.then_some(program),
                egress: needs.tc_egress.then_some(program),
                redirect: needs.ingress_queue.and(Some(program)),
            };
            net.switch(&link, Hooks::default(), hooks)
        };
        self.without_spare_ifbs(|_| {
            thread::scope(|scope| scope.spawn(attach).join())
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Other tools' filters that run before one of shaper's, and so can keep packets from it.
    pub fn filters_ahead(&mut self, link: &Link) -> Result<Vec<String>> {
        let mut ahead = Vec::new();
        for side in [Side::Ingress, Side::Egress] {
            let list = self.filters(link.index, side)?.list;
            let Some(last) = list.iter().rposition(|filter| filter.role().is_some()) else {
                continue;
            };
            let limit = list.iter().position(|filter| filter.role() == Some(Role::Limit));
            for (position, filter) in list[..last].iter().enumerate() {
                if filter.handle != 0 && filter.role().is_none() {
                    let skipped = if Some(position) < limit { "the rules" } else { "its delay" };
                    let filter = describe(filter);
                    ahead
                        .push(format!("a packet that the {side} {filter} accepts skips {skipped}"));
                }
            }
        }
        ahead.dedup();
        Ok(ahead)
    }
}

fn describe(filter: &Filter) -> String {
    let name = filter.name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
    format!("{} filter{name} at priority {}", filter.kind, filter.priority)
}
