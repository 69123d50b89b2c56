//! Ethernet frames from the client's address to the server's. A length is the whole frame's,
//! which is what a packet costs; headers that need more get it. Bad arguments panic.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use etherparse::{IpHeaders, IpNumber, PacketBuilder, PacketBuilderStep, checksum::Sum16BitWords};

use crate::pair::{CLIENT_MAC, SERVER_MAC};

/// The length of an Ethernet header, and so where an untagged frame's IP header starts.
pub const ETHERNET: usize = 14;
const ETHER_TYPE: usize = 12;
const TTL: u8 = 64;

fn between(src: IpAddr, dst: IpAddr) -> PacketBuilderStep<IpHeaders> {
    let link = PacketBuilder::ethernet2(CLIENT_MAC, SERVER_MAC);
    match (src, dst) {
        (IpAddr::V4(src), IpAddr::V4(dst)) => link.ipv4(src.octets(), dst.octets(), TTL),
        (IpAddr::V6(src), IpAddr::V6(dst)) => link.ipv6(src.octets(), dst.octets(), TTL),
        _ => panic!("{src} and {dst} are of different families"),
    }
}

fn address(text: &str) -> IpAddr {
    text.parse().expect("an address")
}

fn endpoint(text: &str) -> SocketAddr {
    text.parse().expect("an address and a port")
}

/// Ends a builder with as many zeros as make a frame of `length`. Its steps share no trait.
macro_rules! padded {
    ($builder:expr, $length:expr) => {{
        let (builder, mut frame) = ($builder, Vec::new());
        let payload = vec![0; $length.saturating_sub(builder.size(0))];
        builder.write(&mut frame, &payload).expect("a packet that IP can carry");
        frame
    }};
}

/// `udp("10.0.0.1:1000", "10.0.0.2:53", 100)`, or with `[fd00::1]:1000`.
pub fn udp(src: &str, dst: &str, length: usize) -> Vec<u8> {
    let (src, dst) = (endpoint(src), endpoint(dst));
    padded!(between(src.ip(), dst.ip()).udp(src.port(), dst.port()), length)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flags {
    Syn,
    SynAck,
    Ack,
    Rst,
}

pub fn tcp(src: &str, dst: &str, flags: Flags, length: usize) -> Vec<u8> {
    let (src, dst) = (endpoint(src), endpoint(dst));
    let segment = between(src.ip(), dst.ip()).tcp(src.port(), dst.port(), 1000, u16::MAX);
    let segment = match flags {
        Flags::Syn => segment.syn(),
        Flags::SynAck => segment.syn().ack(1),
        Flags::Ack => segment.ack(1),
        Flags::Rst => segment.rst(),
    };
    padded!(segment, length)
}

/// An echo request between two addresses of either family.
pub fn ping(src: &str, dst: &str, length: usize) -> Vec<u8> {
    let packet = between(address(src), address(dst));
    if address(src).is_ipv4() {
        padded!(packet.icmpv4_echo_request(1, 1), length)
    } else {
        padded!(packet.icmpv6_echo_request(1, 1), length)
    }
}

/// An IP packet of any protocol.
pub fn ip(src: &str, dst: &str, protocol: u8, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    between(address(src), address(dst))
        .write(&mut frame, IpNumber(protocol), payload)
        .expect("a packet that IP can carry");
    frame
}

/// A frame of any EtherType.
pub fn ethernet(ether_type: u16, payload: &[u8]) -> Vec<u8> {
    [&SERVER_MAC, &CLIENT_MAC, &ether_type.to_be_bytes()[..], payload].concat()
}

fn tagged(frame: &[u8], ether_type: u16, id: u16) -> Vec<u8> {
    ethernet(ether_type, &[&id.to_be_bytes(), &frame[ETHER_TYPE..]].concat())
}

/// Adds an 802.1Q tag: 4 bytes.
pub fn vlan(frame: &[u8], id: u16) -> Vec<u8> {
    tagged(frame, 0x8100, id)
}

/// Adds an 802.1ad tag over an 802.1Q tag: 8 bytes.
pub fn qinq(frame: &[u8], outer: u16, inner: u16) -> Vec<u8> {
    tagged(&vlan(frame, inner), 0x88a8, outer)
}

/// Puts an untagged IP frame into a PPPoE session: 8 bytes.
pub fn pppoe(frame: &[u8]) -> Vec<u8> {
    let packet = &frame[ETHERNET..];
    let protocol = if packet[0] >> 4 == 4 { 0x21 } else { 0x57 };
    let [high, low] = (packet.len() as u16 + 2).to_be_bytes();
    ethernet(0x8864, &[&[0x11, 0, 0, 1, high, low, 0, protocol], packet].concat())
}

/// Puts an untagged IP frame under MPLS labels: 4 bytes each.
pub fn mpls(frame: &[u8], labels: &[u32]) -> Vec<u8> {
    let stack = labels.iter().enumerate().flat_map(|(index, label)| {
        let bottom = u32::from(index + 1 == labels.len());
        (label << 12 | bottom << 8 | u32::from(TTL)).to_be_bytes()
    });
    ethernet(0x8847, &stack.chain(frame[ETHERNET..].iter().copied()).collect::<Vec<_>>())
}

/// Rewrites the source of an untagged IPv4 frame with no options. The transport's checksum goes
/// stale, which no limiter looks at; a stack drops it, and so never answers a made-up source.
pub fn set_source(frame: &mut [u8], source: Ipv4Addr) {
    let header = &mut frame[ETHERNET..ETHERNET + 20];
    header[12..16].copy_from_slice(&source.octets());
    header[10..12].fill(0);
    let checksum = Sum16BitWords::new().add_slice(header).ones_complement();
    header[10..12].copy_from_slice(&checksum.to_ne_bytes());
}
