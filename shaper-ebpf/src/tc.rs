//! The tc hooks: ingress and egress, and the hand-over of delayed ingress to an ifb device.

use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_INGRESS, BPF_F_PSEUDO_HDR, TC_ACT_SHOT, TC_ACT_UNSPEC},
    helpers::generated::{
        bpf_l4_csum_replace, bpf_redirect, bpf_skb_change_tail, bpf_skb_ecn_set_ce,
        bpf_skb_pull_data, bpf_skb_set_tstamp, bpf_skb_store_bytes,
    },
    macros::classifier,
    programs::TcContext,
};
use shaper_common::{
    control,
    env::Env,
    machine::at_mut,
    packet::{Frame, Header, NO_VLAN, Packet},
    parse,
    pipeline::Verdict,
    plan::feature,
    reply,
    state::Local,
};

use crate::{
    kernel::Kernel,
    linear::{Linear, linear},
};

const TAG_LENGTH: u32 = 4;
/// Headers that are not in the linear part are pulled into it, up to this length.
const PULLED: u32 = 256;
const LOOPBACK: u32 = 1;
const MONOTONIC: u8 = 1;
/// `fq` sends packets of this priority at once, whatever their departure time.
const CONTROL_PRIORITY: u32 = 7;

/// A field of the context. The verifier allows only plain loads and stores of each.
macro_rules! field {
    ($skb:expr, $field:ident) => {
        // SAFETY: the context is the one that the kernel passed in.
        unsafe { (&raw const (*$skb).$field).read_volatile() }
    };
    ($skb:expr, $field:ident = $value:expr) => {
        // SAFETY: the context is the one that the kernel passed in.
        unsafe { (&raw mut (*$skb).$field).write_volatile($value) }
    };
}

#[classifier]
fn shaper_tc(context: TcContext) -> i32 {
    let skb = context.skb.skb;
    let Some((local, counters)) = Kernel::cpu() else { return TC_ACT_UNSPEC };
    let ingress = Kernel.plan().way == 0;
    if ingress {
        local.departure = 0;
    }
    match Kernel::run(&Buffer::new(skb), local, counters) {
        Verdict::Pass => {}
        Verdict::Queue(time) if ingress => local.departure = time,
        Verdict::Queue(time) => hold(skb, time),
        Verdict::Drop(_) => return TC_ACT_SHOT,
        // On loopback the way out is the way back, and a redirect would lose the route.
        Verdict::Reply(_) if !ingress && field!(skb, ifindex) == LOOPBACK => {}
        Verdict::Reply(_) => {
            let (device, back) = (field!(skb, ifindex), if ingress { 0 } else { BPF_F_INGRESS });
            // SAFETY: the helper takes no pointer.
            return unsafe { bpf_redirect(device, back.into()) } as i32;
        }
    }
    // Unlike TC_ACT_OK, this lets the filters of other tools see the packet.
    TC_ACT_UNSPEC
}

/// Runs twice on a delayed ingress packet, on the same CPU. As the last ingress filter it selects
/// the packet for the ifb device, and on that device's egress it sets the time, which the redirect
/// may have cleared.
#[classifier]
fn shaper_redirect(context: TcContext) -> i32 {
    match Kernel::cpu() {
        Some((local, _)) if local.departure != 0 => {
            hold(context.skb.skb, local.departure);
            TC_ACT_UNSPEC
        }
        _ => 0,
    }
}

/// Sets the departure time, unless the sender has set a later one.
#[inline(always)]
fn hold(skb: *mut __sk_buff, time: u64) {
    let paced = field!(skb, tstamp_type) == MONOTONIC;
    let time = if paced { time.max(field!(skb, tstamp)) } else { time };
    // SAFETY: the context is the one that the kernel passed in.
    if unsafe { bpf_skb_set_tstamp(skb, time, MONOTONIC.into()) } != 0 {
        // The helper takes only plain IPv4 and IPv6.
        field!(skb, tstamp = time);
    }
    let priority = field!(skb, priority);
    if priority & 0xf == CONTROL_PRIORITY {
        field!(skb, priority = priority - 1);
    }
}

struct Buffer {
    skb: *mut __sk_buff,
    linear: Linear,
}

impl Buffer {
    #[inline(always)]
    fn new(skb: *mut __sk_buff) -> Self {
        Self { skb, linear: linear!(skb, __sk_buff) }
    }

    #[inline(always)]
    fn store<T>(&self, offset: u32, bytes: &T, length: u32) -> bool {
        let bytes = core::ptr::from_ref(bytes).cast();
        // SAFETY: the verifier checks the length against the memory.
        unsafe { bpf_skb_store_bytes(self.skb, offset, bytes, length, 0) == 0 }
    }

    #[inline(always)]
    fn add_to_checksum(&self, offset: u32, sum: u32, flags: u32) -> bool {
        // SAFETY: the context is the one that the kernel passed in.
        unsafe { bpf_l4_csum_replace(self.skb, offset, 0, sum.into(), flags.into()) == 0 }
    }
}

impl Frame<Kernel> for Buffer {
    #[inline(always)]
    fn header<T: Header>(&self, offset: usize) -> Option<&T> {
        self.linear.header(offset)
    }

    #[inline(always)]
    fn bare(&self) -> Option<u16> {
        Kernel.plan().uses(feature::BARE).then(|| field!(self.skb, protocol) as u16)
    }

    #[inline(always)]
    fn stripped_vlan(&self) -> u16 {
        if field!(self.skb, vlan_present) == 0 {
            NO_VLAN
        } else {
            field!(self.skb, vlan_tci) as u16 & 0xfff
        }
    }

    #[inline(always)]
    fn measure(&self, packet: &mut Packet, _: u32) {
        let tag = if field!(self.skb, vlan_present) == 0 { 0 } else { TAG_LENGTH };
        packet.set_length(field!(self.skb, len) + tag);
        // `gso_segs` is not used: on a tap, the guest sets it.
        let segment = field!(self.skb, gso_size);
        if segment != 0 {
            // The bounds are read anew, since dissecting may have moved the bytes.
            let headers = parse::headers_length(&Self::new(self.skb), packet);
            packet.split(headers + tag, segment);
            // On egress the kernel's own sum also has the inner headers of a tunnel.
            packet.bytes = packet.bytes.max(field!(self.skb, wire_len));
        }
    }

    #[inline(always)]
    fn dissect(&self, _: &Kernel, local: &mut Local) -> u64 {
        shaper_tc_dissect(self.skb, local)
    }

    #[inline(always)]
    fn reply(&self, _: &Kernel, local: &mut Local) -> bool {
        shaper_tc_reply(self.skb, local) != 0
    }

    #[inline(always)]
    fn mark(&self, _: &Packet) -> bool {
        // SAFETY: the context is the one that the kernel passed in.
        unsafe { bpf_skb_ecn_set_ce(self.skb) != 0 }
    }
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn shaper_tc_dissect(skb: *mut __sk_buff, local: *mut Local) -> u64 {
    // SAFETY: the caller lends its reference.
    let Some(local) = (unsafe { local.as_mut() }) else { return 0 };
    let wanted = field!(skb, len).min(PULLED);
    if Buffer::new(skb).linear.len() < wanted {
        // SAFETY: no pointer into the packet is used after this. If it fails, what is not in the
        // linear part counts as hidden.
        unsafe { bpf_skb_pull_data(skb, wanted) };
    }
    control::code(parse::thorough(&Kernel, &Buffer::new(skb), &mut local.packet))
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn shaper_tc_reply(skb: *mut __sk_buff, local: *mut Local) -> u64 {
    // SAFETY: the caller lends its reference.
    let Some(local) = (unsafe { local.as_mut() }) else { return 0 };
    let buffer = Buffer::new(skb);
    let Some(length) = reply::compose(&Kernel, &buffer, local) else { return 0 };
    let (network, reply) = (u32::from(local.packet.network), &mut local.reply);

    // The packet may be one whose checksum a device is still to complete, and a program cannot
    // ask. So that field is written through the helper that knows: it keeps just the
    // pseudo-header's sum if so, and else comes to the value that it has now.
    let (word, shift) =
        (at_mut(&mut reply.words, (reply.checksum_at / 4).into()), reply.checksum_at % 4 * 8);
    let rest = (!(*word >> shift) & 0xffff) + (!reply.pseudo_sum & 0xffff);
    *word &= !(0xffff << shift);
    let checksum = network + reply.checksum_at;

    // SAFETY: no pointer into the packet is used after this.
    let done = unsafe { bpf_skb_change_tail(skb, network + length, 0) } == 0
        && (buffer.bare().is_some() || buffer.store(0, &reply.link, 12))
        && buffer.store(network, &reply.words, length)
        && buffer.add_to_checksum(checksum, reply.pseudo_sum, BPF_F_PSEUDO_HDR)
        && buffer.add_to_checksum(checksum, rest, 0);
    done.into()
}
