//! Traffic that keeps a host on the network, and so passes on budgets of its own.

use network_types::{
    eth::EtherType,
    ip::{IpProto, Ipv6Hdr},
};

use crate::{
    env::Env,
    machine::at,
    pace::Budget,
    packet::{Frame, Packet, Tuple, family, portage},
    parse::{ICMP, ICMPV6, UDP},
    state::Local,
};

/// 128 kbit/s, in bytes.
const BUDGET: Budget = Budget { per_second: 16_000, burst: 16_000 };

pub const PPPOE_DISCOVERY: u16 = 0x8863u16.to_be();

/// Each has its own budget, so that a flood of one does not starve another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Arp = 1,
    NeighbourDiscovery,
    Multicast,
    Dhcp,
    Lacp,
    Stp,
    Lldp,
    Pppoe,
    Vrrp,
    Ospf,
    TooBig,
}

/// Zero for ordinary traffic.
#[inline(always)]
pub fn code(class: Option<Class>) -> u64 {
    class.map_or(0, |class| class as u64)
}

/// The class of a frame with no IP header, whose payload is at `offset`.
#[inline(always)]
pub fn of_link<E: Env>(frame: &impl Frame<E>, kind: u16, offset: usize) -> Option<Class> {
    const ARP: u16 = EtherType::Arp as u16;
    const SLOW_PROTOCOLS: u16 = 0x8809u16.to_be();
    const LLDP: u16 = 0x88ccu16.to_be();
    const LONGEST_LLC_FRAME: u16 = 1500;
    const BRIDGE_SAP: u8 = 0x42;
    const PER_VLAN_STP: [u8; 6] = [0x01, 0x00, 0x0c, 0xcc, 0xcc, 0xcd];
    match kind {
        ARP => Some(Class::Arp),
        SLOW_PROTOCOLS => Some(Class::Lacp),
        LLDP => Some(Class::Lldp),
        PPPOE_DISCOVERY => Some(Class::Pppoe),
        _ if u16::from_be(kind) > LONGEST_LLC_FRAME => None,
        _ => {
            let stp = frame.header::<[u8; 1]>(offset)?[0] == BRIDGE_SAP
                || matches!(*frame.header(0)?, PER_VLAN_STP);
            stp.then_some(Class::Stp)
        }
    }
}

#[inline(always)]
pub fn of_ip<E: Env>(frame: &impl Frame<E>, packet: &Packet) -> Option<Class> {
    const IGMP: u16 = IpProto::Igmp as u16;
    const OSPF: u16 = IpProto::Ospfigp as u16;
    const VRRP: u16 = IpProto::Vrrp as u16;
    let message = || frame.header::<[u8; 2]>(packet.transport.into());
    match packet.tuple.proto {
        IGMP => Some(Class::Multicast),
        OSPF => Some(Class::Ospf),
        VRRP => Some(Class::Vrrp),
        UDP => is_dhcp(&packet.tuple).then_some(Class::Dhcp),
        ICMP => matches!(message()?, [3, 4]).then_some(Class::TooBig),
        ICMPV6 if packet.tuple.family == family::V6 => match message()?[0] {
            2 => Some(Class::TooBig),
            130..=132 | 143 => Some(Class::Multicast),
            // Only a neighbour can send with the full hop limit (RFC 4861).
            133..=137 if frame.header::<Ipv6Hdr>(packet.network.into())?.hop_limit == 255 => {
                Some(Class::NeighbourDiscovery)
            }
            _ => None,
        },
        _ => None,
    }
}

/// A quick test that holds for the destination ports of DHCP, and for few others.
#[inline(always)]
pub fn may_be_dhcp(tuple: &Tuple) -> bool {
    const DHCP_BITS: u16 = 67 | 68 | 546 | 547;
    tuple.raw_ports()[1] & !DHCP_BITS.to_be() == 0
}

#[inline(always)]
fn is_dhcp(tuple: &Tuple) -> bool {
    let [source, destination] = tuple.raw_ports().map(u16::from_be);
    let ports = if tuple.family == family::V4 {
        matches!(destination, 67 | 68) && matches!(source, 67 | 68)
    } else {
        // A DHCPv6 client or server may send from any port.
        matches!(destination, 546 | 547)
    };
    ports && tuple.proto == UDP && tuple.portage == portage::KNOWN
}

/// Whether the budget of the class with this [`code`] has room for the packet.
#[inline(always)]
pub fn admits<E: Env>(env: &E, local: &mut Local, code: u64) -> bool {
    let budgets = at(&env.shared().control, env.plan().way.into());
    BUDGET.admits(at(budgets, code), local.now(env), local.packet.bytes.into())
}
