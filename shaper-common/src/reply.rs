//! The answer of a `reject` rule: a TCP reset, or an ICMP "administratively prohibited".

use bytemuck::Zeroable;
use network_types::{
    ip::{Ipv4Hdr, Ipv6Hdr},
    tcp::TcpHdr,
};

use crate::{
    env::Env,
    machine::{load, load_be16, opaque, steps},
    pace::Budget,
    packet::{Frame, Packet, family},
    parse::{ICMP, ICMPV6, TCP, tcp_flag},
    state::Local,
};

const BUDGET: Budget = Budget { per_second: 10_000, burst: 1_000 };
const HOPS: u32 = 64;
/// In 32-bit words. A message quotes the IP header and 8 bytes after it.
const RESET: usize = TcpHdr::LEN / 4;
const V4: usize = Ipv4Hdr::LEN / 4;
const V6: usize = Ipv6Hdr::LEN / 4;
pub const LONGEST: usize = 4 * (V6 + 2 + V6 + 2);

/// An IP packet that takes the place of the refused one, after its link header.
#[repr(C)]
#[derive(Zeroable)]
pub struct Reply {
    pub words: [u32; 32],
    length: u32,
    /// The offset in it of the refused packet's transport checksum, which a device may yet fill
    /// in, and the sum of the pseudo-header, which that device expects to find there.
    pub checksum_at: u32,
    pub pseudo_sum: u32,
    /// The Ethernet addresses, swapped.
    pub link: [[u8; 6]; 2],
}

/// Composes the answer to the packet and returns its length, unless it must have none.
#[inline(always)]
pub fn compose<E: Env>(env: &E, frame: &impl Frame<E>, local: &mut Local) -> Option<u32> {
    is_unicast(frame, &local.packet)?.then_some(())?;
    let now = local.now(env);
    let (packet, reply) = (&local.packet, &mut local.reply);
    let admit = || BUDGET.admits(&env.shared().replies, now, 1).then_some(());
    if packet.tuple.family == family::V4 {
        build::<E, V4>(frame, packet, reply, admit)?;
    } else {
        build::<E, V6>(frame, packet, reply, admit)?;
    }
    if frame.bare().is_none() {
        reply.link = [*frame.header(6)?, *frame.header(0)?];
    }
    // Bounded anew for the verifier.
    Some(opaque(u64::from(reply.length) - 1) as u32 % size_of_val(&reply.words) as u32 + 1)
}

/// Whether one host sent it to one host, with a transport header that can be answered.
#[inline(always)]
fn is_unicast<E: Env>(frame: &impl Frame<E>, packet: &Packet) -> Option<bool> {
    let tuple = &packet.tuple;
    let (src, dst) = (tuple.src[0].to_ne_bytes()[0], tuple.dst[0].to_ne_bytes()[0]);
    let hosts = match tuple.family {
        family::V4 => src != 0 && src < 224 && dst < 224,
        family::V6 => {
            src != 0xff
                && dst != 0xff
                && tuple.src[0] | tuple.src[1] | tuple.src[2] | tuple.src[3] != 0
        }
        _ => false,
    };
    let stations = frame.bare().is_some() || {
        let [destination, .., source] = frame.header::<[u8; 7]>(0)?;
        (destination | source) & 1 == 0
    };
    Some(hosts && stations && packet.tunnelled == 0 && packet.transport != 0)
}

/// `IP` is the length of the IP header in words, which also tells its version.
#[inline(always)]
fn build<E: Env, const IP: usize>(
    frame: &impl Frame<E>,
    packet: &Packet,
    reply: &mut Reply,
    admit: impl Fn() -> Option<()>,
) -> Option<()> {
    let (network, transport) = (usize::from(packet.network), usize::from(packet.transport));
    let (tuple, words) = (&packet.tuple, &mut reply.words);
    // With options, the quoted bytes would not reach the ports.
    (transport == network + 4 * IP).then_some(())?;
    let (proto, body, checksum_word) = if tuple.proto == TCP {
        let tcp = frame.header::<[u8; TcpHdr::LEN]>(transport)?;
        let flags = tcp[13];
        (flags & tcp_flag::RST == 0).then_some(())?;
        admit()?;
        let field = |at: usize| tcp[at..].first_chunk::<4>().map_or(0, load::<u32, 4>);
        let claimed = load_be16(frame.header(network + if IP == V4 { 2 } else { 4 })?);
        let headers = u32::from(tcp[12] >> 4) * 4 + if IP == V4 { Ipv4Hdr::LEN as u32 } else { 0 };
        let consumed = u32::from(claimed).saturating_sub(headers)
            + u32::from(flags & tcp_flag::SYN != 0)
            + u32::from(flags & tcp_flag::FIN != 0);
        // RFC 9293, 3.10.7.1.
        let (sequence, acknowledged, flags) = if flags & tcp_flag::ACK == 0 {
            let next = u32::from_be(field(4)).wrapping_add(consumed);
            (0, next.to_be(), tcp_flag::RST | tcp_flag::ACK)
        } else {
            (field(8), 0, tcp_flag::RST)
        };
        let control = u32::from_ne_bytes([(RESET as u8) << 4, flags, 0, 0]);
        let reset = [tuple.ports.rotate_left(16), sequence, acknowledged, control, 0];
        words[IP..IP + RESET].copy_from_slice(&reset);
        reply.checksum_at = 4 * IP as u32 + 16;
        (TCP, RESET, IP + 4)
    } else {
        let kind = frame.header::<[u8; 8]>(transport)?[0];
        let is_error = match tuple.proto {
            ICMP => !matches!(kind, 8 | 13),
            ICMPV6 => kind != 128,
            _ => false,
        };
        (!is_error).then_some(())?;
        admit()?;
        let (proto, kind, code) = if IP == V4 { (ICMP, 3, 13) } else { (ICMPV6, 1, 1) };
        (words[IP], words[IP + 1]) = (u32::from_ne_bytes([kind, code, 0, 0]), 0);
        for i in steps(IP as u32 + 2, IP as u32 + 2) {
            *words.get_mut(IP + 2 + i)? = load(frame.header::<[u8; 4]>(network + 4 * i)?);
        }
        reply.checksum_at = 4 * IP as u32 + 6;
        (proto, IP + 4, IP)
    };

    let (proto_byte, body_bytes) = (u32::from(proto), 4 * body as u32);
    reply.length = 4 * IP as u32 + body_bytes;
    let addresses = if IP == V4 {
        let fixed = [0x4500_0000 | reply.length, 0x4000, HOPS << 24 | proto_byte << 16];
        words[..3].copy_from_slice(&fixed.map(u32::to_be));
        (words[3], words[4]) = (tuple.dst[0], tuple.src[0]);
        words[2] |= u32::from(!sum(words, 0, V4, 0)) << 16;
        3
    } else {
        let fixed = [0x6000_0000, body_bytes << 16 | proto_byte << 8 | HOPS];
        words[..2].copy_from_slice(&fixed.map(u32::to_be));
        words[2..6].copy_from_slice(&tuple.dst);
        words[6..10].copy_from_slice(&tuple.src);
        2
    };
    let pseudo = sum(words, addresses, IP - addresses, (proto_byte << 16 | body_bytes).to_be());
    reply.pseudo_sum = if proto == ICMP { 0 } else { pseudo.into() };
    let checksum = u32::from(!sum(words, IP, body, reply.pseudo_sum));
    *words.get_mut(checksum_word)? |= if proto == TCP { checksum } else { checksum << 16 };
    Some(())
}

/// The Internet checksum of `count` words, not yet inverted.
#[inline(always)]
fn sum(words: &[u32; 32], from: usize, count: usize, start: u32) -> u16 {
    let mut sum = u64::from(start);
    for i in steps(count as u32, 16) {
        sum += u64::from(*crate::machine::at(words, (from + i) as u64));
    }
    for _ in 0..3 {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    sum as u16
}
