//! Finds a frame's addresses and ports.

use network_types::{
    eth::{EthHdr, EtherType},
    ip::{IpProto, Ipv4Hdr, Ipv6Hdr},
    mpls::Mpls,
    udp::UdpHdr,
    vlan::VlanHdr,
};

use crate::{
    control::{self, Class},
    env::Env,
    key,
    machine::{Word, at, load, load_be16, steps},
    packet::{Frame, NO_VLAN, Packet, Tuple, UNKNOWN_PROTO, family, opening, portage},
    plan::feature,
};

pub const IPV4: u16 = EtherType::Ipv4 as u16;
pub const IPV6: u16 = EtherType::Ipv6 as u16;
const DOT1Q: u16 = EtherType::Ieee8021q as u16;
const DOT1AD: u16 = EtherType::Ieee8021ad as u16;
const QINQ: u16 = EtherType::Ieee8021QinQ1 as u16;
const PPPOE: u16 = 0x8864u16.to_be();
const MPLS: u16 = 0x8847u16.to_be();
const MPLS_MULTICAST: u16 = 0x8848u16.to_be();
/// Not an EtherType: whatever follows the last MPLS label.
const LABELLED: u16 = 0xffff;

pub const TCP: u16 = IpProto::Tcp as u16;
pub const UDP: u16 = IpProto::Udp as u16;
pub const ICMP: u16 = IpProto::Icmp as u16;
pub const ICMPV6: u16 = IpProto::Ipv6Icmp as u16;

pub mod tcp_flag {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;
}

/// The most tags and labels, and the most extension headers, that are looked through.
const DEPTH: u32 = 12;
/// No header is looked for past this offset, which the verifier needs bounded.
pub const FARTHEST: usize = 1023;
const OFFSET_MASK: u16 = 0x1fff;
const MORE_FRAGMENTS: u16 = 0x2000;

/// Parses untagged TCP or UDP with no options, and returns where it claims to end. Anything else
/// is left for [`thorough`].
#[inline(always)]
pub fn plain<E: Env>(env: &E, frame: &impl Frame<E>, packet: &mut Packet) -> Option<u32> {
    let (kind, network) = start(frame)?;
    if kind == IPV4 {
        let ip = frame.header::<Ipv4Hdr>(network)?;
        let fragmented = load::<u16, 2>(&ip.frags) & (OFFSET_MASK | MORE_FRAGMENTS).to_be() != 0;
        if ip.vihl != 0x45 || fragmented {
            return None;
        }
        let length = ipv4(ip, &mut packet.tuple);
        plain_transport(env, frame, packet, network, Ipv4Hdr::LEN).map(|()| network as u32 + length)
    } else if kind == IPV6 {
        let length = ipv6(frame.header(network)?, &mut packet.tuple)?;
        plain_transport(env, frame, packet, network, Ipv6Hdr::LEN).map(|()| network as u32 + length)
    } else {
        None
    }
}

#[inline(always)]
fn plain_transport<E: Env>(
    env: &E,
    frame: &impl Frame<E>,
    packet: &mut Packet,
    network: usize,
    header: usize,
) -> Option<()> {
    matches!(packet.tuple.proto, TCP | UDP).then_some(())?;
    (packet.network, packet.transport) = (network as u16, (network + header) as u16);
    (packet.vlan, packet.tunnelled) = (frame.stripped_vlan(), 0);
    ports(env, frame, network + header, packet)?;
    (!control::may_be_dhcp(&packet.tuple)).then_some(())
}

/// Parses any frame, and returns its class of control traffic. Where it claims to end is left in
/// `packet.bytes`.
#[inline(always)]
pub fn thorough<E: Env>(env: &E, frame: &impl Frame<E>, packet: &mut Packet) -> Option<Class> {
    // Field by field: BPF would clear the whole of it one byte at a time.
    let tuple = &mut packet.tuple;
    (tuple.src[0], tuple.dst[0], tuple.ports, tuple.proto, tuple.family) =
        (0, 0, 0, 0, family::NONE);
    (packet.transport, packet.opening, packet.tunnelled) = (0, opening::NO, 0);
    (packet.vlan, packet.bytes) = (frame.stripped_vlan(), 0);
    let kind = unwrap(frame, packet)?;
    let network = usize::from(packet.network);
    let fragment = if kind == IPV4 {
        let ip = frame.header::<Ipv4Hdr>(network)?;
        if ip.version() != 4 || usize::from(ip.ihl()) < Ipv4Hdr::LEN {
            return None;
        }
        packet.bytes = network as u32 + ipv4(ip, &mut packet.tuple);
        packet.transport = packet.network + u16::from(ip.ihl());
        let id = u32::from(load::<u16, 2>(&ip.id)) | u32::from(ip.proto) << 16;
        Fragment { id, place: load_be16(&ip.frags) & (OFFSET_MASK | MORE_FRAGMENTS) }
    } else if kind == IPV6 {
        packet.bytes = network as u32 + ipv6(frame.header(network)?, &mut packet.tuple)?;
        packet.transport = packet.network + Ipv6Hdr::LEN as u16;
        extensions(frame, packet)
    } else {
        return control::of_link(frame, kind, network);
    };

    let later = fragment.place & OFFSET_MASK != 0;
    if later && packet.tuple.family == family::V6 {
        // Reassembly goes by the first fragment's protocol alone (RFC 8200, 4.5).
        packet.tuple.proto = UNKNOWN_PROTO;
    }
    let portless = !has_ports(packet.tuple.proto) && packet.tuple.proto != UNKNOWN_PROTO;
    packet.tuple.portage = if portless { portage::NONE } else { portage::UNKNOWN };
    if later {
        packet.transport = 0;
    } else if !portless {
        let readable = has_ports(packet.tuple.proto)
            && ports(env, frame, packet.transport.into(), packet).is_some();
        if !readable {
            packet.opening = opening::HIDDEN;
        }
    }
    if fragment.place != 0 {
        share_ports(env, &mut packet.tuple, fragment.id, later);
    }
    if later { None } else { control::of_ip(frame, packet) }
}

/// The length of the headers that each segment of an aggregate repeats.
#[inline(always)]
pub fn headers_length<E: Env>(frame: &impl Frame<E>, packet: &Packet) -> u32 {
    let offset = reread(&packet.transport);
    let length = match packet.tuple.proto {
        TCP => frame.header::<[u8; 13]>(offset).map_or(0, |tcp| usize::from(tcp[12] >> 4) * 4),
        UDP => UdpHdr::LEN,
        _ => 0,
    };
    (offset + length) as u32
}

/// The first EtherType, and the offset of its payload.
#[inline(always)]
fn start<E: Env>(frame: &impl Frame<E>) -> Option<(u16, usize)> {
    match frame.bare() {
        Some(kind) => Some((kind, 0)),
        None => Some((ether_type(frame, EthHdr::LEN)?, EthHdr::LEN)),
    }
}

/// The EtherType that ends at `end`.
#[inline(always)]
fn ether_type<E: Env>(frame: &impl Frame<E>, end: usize) -> Option<u16> {
    frame.header::<[u8; 2]>(end - 2).map(load)
}

/// Moves `packet.network` past tags, labels and PPPoE, and returns the EtherType found there.
#[inline(always)]
fn unwrap<E: Env>(frame: &impl Frame<E>, packet: &mut Packet) -> Option<u16> {
    let (mut kind, offset) = start(frame)?;
    packet.network = offset as u16;
    for _ in steps(DEPTH, DEPTH) {
        let offset = reread(&packet.network);
        let length = match kind {
            DOT1Q | DOT1AD | QINQ => {
                let tag = frame.header::<[u8; VlanHdr::LEN]>(offset)?;
                let tag =
                    VlanHdr { tci: [tag[0], tag[1]], ether_type: load(tag.last_chunk::<2>()?) };
                if packet.vlan == NO_VLAN {
                    packet.vlan = tag.vid();
                }
                kind = tag.ether_type;
                VlanHdr::LEN
            }
            PPPOE => {
                let [.., high, low] = *frame.header::<[u8; 8]>(offset)?;
                packet.tunnelled = 1;
                // An odd first byte is the whole of a compressed protocol number (RFC 1661, 6.5).
                let (protocol, length) = if high & 1 == 1 {
                    (high.into(), 7)
                } else {
                    (u16::from_be_bytes([high, low]), 8)
                };
                kind = match protocol {
                    0x0021 => IPV4,
                    0x0057 => IPV6,
                    0x0281 => MPLS,
                    0x8000.. => control::PPPOE_DISCOVERY,
                    _ => return None,
                };
                length
            }
            MPLS | MPLS_MULTICAST => {
                packet.tunnelled = 1;
                if frame.header::<Mpls>(offset)?.s() != 0 {
                    kind = LABELLED;
                }
                Mpls::LEN
            }
            LABELLED => return ip_version(frame.header::<[u8; 1]>(offset)?[0]),
            _ => return Some(kind),
        };
        packet.network = (offset + length) as u16;
    }
    (packet.tuple.family, packet.opening) = (family::BURIED, opening::HIDDEN);
    None
}

/// The EtherType of the IP header that starts with this byte.
#[inline(always)]
pub fn ip_version(first: u8) -> Option<u16> {
    match first >> 4 {
        4 => Some(IPV4),
        6 => Some(IPV6),
        _ => None,
    }
}

/// Reads an offset from memory, where the verifier does not follow its value. All paths to a
/// header then look alike, and it checks them once.
#[inline(always)]
fn reread(offset: &u16) -> usize {
    // SAFETY: the pointer comes from a reference.
    unsafe { core::ptr::read_volatile(offset) }.into()
}

/// Returns the length that the header claims.
#[inline(always)]
fn ipv4(ip: &Ipv4Hdr, tuple: &mut Tuple) -> u32 {
    (tuple.src[0], tuple.dst[0]) = (load(&ip.src_addr), load(&ip.dst_addr));
    (tuple.proto, tuple.family) = (ip.proto.into(), family::V4);
    load_be16(&ip.tot_len).into()
}

#[inline(always)]
fn ipv6(ip: &Ipv6Hdr, tuple: &mut Tuple) -> Option<u32> {
    if ip.version() != 6 {
        return None;
    }
    (tuple.src, tuple.dst) = (load(&ip.src_addr), load(&ip.dst_addr));
    (tuple.proto, tuple.family) = (ip.next_hdr.into(), family::V6);
    Some(u32::from(load_be16(&ip.payload_len)) + Ipv6Hdr::LEN as u32)
}

#[derive(Default)]
struct Fragment {
    id: u32,
    /// The offset and the more-fragments flag, as IPv4 lays them out. Zero for a whole packet.
    place: u16,
}

/// Moves `packet.transport` past IPv6 extension headers.
#[inline(always)]
fn extensions<E: Env>(frame: &impl Frame<E>, packet: &mut Packet) -> Fragment {
    const FRAGMENT: u16 = IpProto::Ipv6Frag as u16;
    const AUTHENTICATION: u16 = IpProto::Ah as u16;
    const HOP_BY_HOP: u16 = IpProto::HopOpt as u16;
    const ROUTING: u16 = IpProto::Ipv6Route as u16;
    const OPTIONS: u16 = IpProto::Ipv6Opts as u16;

    let mut fragment = Fragment::default();
    for _ in steps(DEPTH, DEPTH) {
        let (proto, offset) = (reread(&packet.tuple.proto) as u16, reread(&packet.transport));
        if !matches!(proto, HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | OPTIONS) {
            return fragment;
        }
        let header = frame.header::<[u8; 8]>(offset).filter(|_| fragment.place & OFFSET_MASK == 0);
        let Some(&[next, size, high, low, a, b, c, d]) = header else { break };
        let length = match proto {
            FRAGMENT => {
                let field = u16::from_be_bytes([high, low]);
                let place = (field >> 3) | ((field & 1) * MORE_FRAGMENTS);
                fragment = Fragment { id: u32::from_ne_bytes([a, b, c, d]), place };
                8
            }
            AUTHENTICATION => (usize::from(size) + 2) * 4,
            _ => (usize::from(size) + 1) * 8,
        };
        (packet.tuple.proto, packet.transport) = (next.into(), (offset + length) as u16);
    }
    packet.tuple.proto = UNKNOWN_PROTO;
    fragment
}

#[inline(always)]
fn has_ports(proto: u16) -> bool {
    const DCCP: u16 = IpProto::Dccp as u16;
    const SCTP: u16 = IpProto::Sctp as u16;
    const UDP_LITE: u16 = IpProto::UdpLite as u16;
    matches!(proto, TCP | UDP | DCCP | SCTP | UDP_LITE)
}

#[inline(always)]
fn ports<E: Env>(env: &E, frame: &impl Frame<E>, offset: usize, packet: &mut Packet) -> Option<()> {
    packet.tuple.ports = load(frame.header::<[u8; 4]>(offset)?);
    packet.tuple.portage = portage::KNOWN;
    if env.plan().uses(feature::CONNECTIONS) {
        packet.opening = match packet.tuple.proto {
            UDP => opening::UDP,
            TCP => match frame.header::<[u8; 10]>(offset + 4) {
                Some(&[a, b, c, d, .., flags])
                    if flags & (tcp_flag::SYN | tcp_flag::ACK) == tcp_flag::SYN =>
                {
                    packet.sequence = u32::from_ne_bytes([a, b, c, d]);
                    opening::SYN
                }
                Some(_) => opening::NO,
                None => opening::HIDDEN,
            },
            _ => opening::NO,
        };
    }
    Some(())
}

/// A first fragment leaves its protocol and ports for the later ones.
#[inline(always)]
fn share_ports<E: Env>(env: &E, tuple: &mut Tuple, id: u32, later: bool) {
    const MARK: u64 = !0 << 40;
    let datagram = key::datagram(env.plan(), tuple, id);
    let entry: &Word = at(&env.shared().fragments, datagram);
    let (found, mark) = (entry.get(), datagram & MARK);
    if !later {
        let own = mark | u64::from(tuple.proto) << 32 | u64::from(tuple.ports);
        // Of two first fragments that disagree, a host may keep either.
        let is_clear = tuple.portage != portage::UNKNOWN && (found & MARK != mark || found == own);
        entry.set(if is_clear { own } else { mark | !MARK });
    } else if found & MARK == mark && found != mark | !MARK {
        (tuple.ports, tuple.proto) = (found as u32, u16::from((found >> 32) as u8));
        tuple.portage = if has_ports(tuple.proto) { portage::KNOWN } else { portage::NONE };
    }
}
