//! A packet as the rules see it, and the frame that it comes from.

use bytemuck::{Pod, Zeroable};
use network_types::{
    ip::{Ipv4Hdr, Ipv6Hdr},
    mpls::Mpls,
    tcp::TcpHdr,
    udp::UdpHdr,
};

use crate::{env::Env, state::Local};

/// Values of [`Tuple::family`].
pub mod family {
    /// No readable IP header.
    pub const NONE: u8 = 0;
    pub const V4: u8 = 4;
    pub const V6: u8 = 6;
    /// More tags or labels than are looked through: any limit may be meant for it.
    pub const BURIED: u8 = 1;
}

/// Values of [`Tuple::portage`].
pub mod portage {
    pub const KNOWN: u8 = 0;
    pub const UNKNOWN: u8 = 1;
    /// The protocol has no ports.
    pub const NONE: u8 = 2;
}

/// Values of [`Packet::opening`].
pub mod opening {
    pub const NO: u8 = 0;
    pub const SYN: u8 = 1;
    pub const UDP: u8 = 2;
    /// It may start a connection, and cannot be told from another that does.
    pub const HIDDEN: u8 = 3;
}

pub const UNKNOWN_PROTO: u16 = 256;
pub const NO_VLAN: u16 = 4096;

/// Addresses and ports, in network order. IPv4 uses the first word, and the rest mean nothing.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Tuple {
    pub src: [u32; 4],
    pub dst: [u32; 4],
    /// The source port, then the destination port; zero unless known.
    pub ports: u32,
    pub proto: u16,
    pub family: u8,
    pub portage: u8,
}

impl Tuple {
    #[inline(always)]
    pub fn is_ip(&self) -> bool {
        self.family >= family::V4
    }

    /// The two ports, each still in network order.
    #[inline(always)]
    pub fn raw_ports(&self) -> [u16; 2] {
        [self.ports as u16, (self.ports >> 16) as u16]
    }
}

#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Default, Zeroable)]
pub struct Packet {
    pub tuple: Tuple,
    /// The length of all its segments on the wire.
    pub bytes: u32,
    pub segments: u32,
    /// The length of the first segment.
    pub first: u32,
    /// The sequence number of a SYN.
    pub sequence: u32,
    /// Offsets of the headers. `transport` is zero where there is none.
    pub network: u16,
    pub transport: u16,
    pub vlan: u16,
    pub opening: u8,
    /// It is inside PPPoE or MPLS, where a reply cannot be made by swapping addresses.
    pub tunnelled: u8,
}

impl Packet {
    #[inline(always)]
    pub fn set_length(&mut self, bytes: u32) {
        (self.bytes, self.first, self.segments) = (bytes, bytes, 1);
    }

    /// Sizes a GSO or GRO aggregate as its segments, each of which repeats `headers` bytes.
    #[inline(always)]
    pub fn split(&mut self, headers: u32, segment: u32) {
        if self.bytes > headers + segment && segment != 0 {
            self.segments = (self.bytes - headers).div_ceil(segment);
            self.bytes += (self.segments - 1) * headers;
            self.first = headers + segment;
        }
    }
}

/// A header that may be read in place.
///
/// # Safety
/// Any bytes, at any alignment, must be a value of the type.
pub unsafe trait Header {}

macro_rules! headers {
    ($($header:ty),*) => {$(
        const _: () = assert!(align_of::<$header>() == 1);
        // SAFETY: it holds only integers, and its alignment is checked above.
        unsafe impl Header for $header {}
    )*};
}

headers!(Mpls, Ipv4Hdr, Ipv6Hdr, TcpHdr, UdpHdr);

// SAFETY: they are bytes.
unsafe impl<const N: usize> Header for [u8; N] {}

/// One packet at a hook, or in a capture.
pub trait Frame<E: Env> {
    /// The header at `offset`, if all of it is there.
    fn header<T: Header>(&self, offset: usize) -> Option<&T>;

    /// `None` if the frame starts with an Ethernet header; else the EtherType, in network order,
    /// of what it starts with.
    fn bare(&self) -> Option<u16>;

    /// The id of a tag that the device took off, or [`NO_VLAN`].
    fn stripped_vlan(&self) -> u16;

    /// Sets the packet's sizes. Its IP header claims that it ends at `claimed`; 0 if unknown.
    fn measure(&self, packet: &mut Packet, claimed: u32);

    /// Calls [`crate::parse::thorough`].
    fn dissect(&self, env: &E, local: &mut Local) -> u64;

    /// Calls [`crate::reply::compose`], and turns the frame into its result.
    fn reply(&self, env: &E, local: &mut Local) -> bool;

    /// Marks congestion; false if the sender does not use ECN.
    fn mark(&self, packet: &Packet) -> bool;
}
