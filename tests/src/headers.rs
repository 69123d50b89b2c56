//! The rarer IP headers, put into untagged frames that [`crate::packet`] built.

use crate::packet::ETHERNET;

const IPV4_END: usize = ETHERNET + 20;
const IPV6_END: usize = ETHERNET + 40;
pub const HOP_BY_HOP: u8 = 0;
pub const ROUTING: u8 = 43;
pub const AUTHENTICATION: u8 = 51;
pub const DESTINATION_OPTIONS: u8 = 60;
const FRAGMENT: u8 = 44;

fn put(frame: &mut [u8], offset: usize, value: u16) {
    frame[offset..offset + 2].copy_from_slice(&value.to_be_bytes());
}

/// Adds `words` times four no-op options to an IPv4 header. Its checksum goes stale.
pub fn ipv4_options(frame: &[u8], words: u8) -> Vec<u8> {
    let options = vec![1; usize::from(words) * 4];
    let mut frame = [&frame[..IPV4_END], &options, &frame[IPV4_END..]].concat();
    frame[ETHERNET] += words;
    let length = frame.len() - ETHERNET;
    put(&mut frame, ETHERNET + 2, length as u16);
    frame
}

/// Puts `header` first in an IPv6 packet's chain, and fills in its next-header byte.
fn chain(frame: &[u8], kind: u8, header: &[u8]) -> Vec<u8> {
    let mut frame = [&frame[..IPV6_END], header, &frame[IPV6_END..]].concat();
    frame[IPV6_END] = std::mem::replace(&mut frame[ETHERNET + 6], kind);
    let length = frame.len() - IPV6_END;
    put(&mut frame, ETHERNET + 4, length as u16);
    frame
}

/// Adds an IPv6 extension header of `length` bytes, a multiple of 8, ahead of any others.
pub fn extension(frame: &[u8], kind: u8, length: usize) -> Vec<u8> {
    let mut header = vec![0; length];
    header[1] = if kind == AUTHENTICATION { length / 4 - 2 } else { length / 8 - 1 } as u8;
    chain(frame, kind, &header)
}

/// Marks a packet of either family as the fragment at `offset` bytes of datagram `id`, with more
/// to come. In a later fragment, what looks like ports is payload.
pub fn fragment(frame: &[u8], id: u16, offset: u16) -> Vec<u8> {
    if frame[ETHERNET] >> 4 == 6 {
        let mut header = [0; 8];
        put(&mut header, 2, offset | 1);
        put(&mut header, 6, id);
        return chain(frame, FRAGMENT, &header);
    }
    let mut frame = frame.to_vec();
    put(&mut frame, ETHERNET + 4, id);
    put(&mut frame, ETHERNET + 6, 0x2000 | (offset / 8));
    frame
}
