//! Reads and writes packet captures as streams, in fixed memory.

mod read;
mod write;

use anyhow::{Result, bail};
use pcap_parser::Linktype;
pub use read::{Summary, read};
pub use write::Departures;

use crate::simulator::Framing;

/// One packet of a capture.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// Since the epoch.
    pub time_ns: u64,
    pub link: Linktype,
    /// What was captured, which a snap length may have cut short.
    pub data: &'a [u8],
    /// The length before that cut, without the FCS.
    pub length: u32,
}

impl<'a> Packet<'a> {
    /// The frame as an interface would have seen it, and the length that it is charged.
    pub fn charged(&self) -> Result<(Framing, &'a [u8], u32)> {
        const ETHERNET_HEADER: u32 = 14;
        let field = |at: usize| match self.data.get(at..at + 2) {
            Some(&[high, low]) => u16::from_be_bytes([high, low]),
            _ => 0,
        };
        // A cooked header stands in for the link's own, which counts if the link has one.
        let cooked = |header: u32, protocol: usize, hardware: usize| {
            let ethernet = matches!(field(hardware), libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK);
            (
                Framing::EtherType(field(protocol)),
                header,
                if ethernet { ETHERNET_HEADER } else { 0 },
            )
        };
        let (framing, skipped, restored) = match self.link {
            Linktype::ETHERNET => (Framing::Ethernet, 0, 0),
            // 12 and 14 are raw IP as some systems number it.
            Linktype::RAW | Linktype::IPV4 | Linktype::IPV6 | Linktype(12 | 14) => {
                (Framing::Ip, 0, 0)
            }
            Linktype::NULL | Linktype::LOOP => (Framing::Ip, 4, 0),
            Linktype::LINUX_SLL => cooked(16, 14, 2),
            Linktype::LINUX_SLL2 => cooked(20, 0, 8),
            Linktype(other) => bail!(
                "the capture has link type {other}; replay reads Ethernet, raw IP and Linux cooked"
            ),
        };
        let frame = self.data.get(skipped as usize..).unwrap_or_default();
        Ok((framing, frame, self.length.saturating_sub(skipped) + restored))
    }
}
