//! The XDP hook.

use aya_ebpf::{
    bindings::{xdp_action, xdp_md},
    helpers::generated::{bpf_xdp_adjust_tail, bpf_xdp_get_buff_len, bpf_xdp_store_bytes},
    macros::xdp,
    programs::XdpContext,
};
use shaper_common::{
    control,
    packet::{Frame, Header, NO_VLAN, Packet},
    parse,
    pipeline::Verdict,
    reply,
    state::Local,
};

use crate::{
    kernel::Kernel,
    linear::{Linear, linear},
};

/// Frames up to this length may be longer than their IP packet, by padding.
const PADDED: u32 = 64;

#[xdp(frags)]
fn shaper_xdp(context: XdpContext) -> u32 {
    let Some((local, counters)) = Kernel::cpu() else { return xdp_action::XDP_ABORTED };
    match Kernel::run(&Buffer::new(context.ctx), local, counters) {
        Verdict::Pass | Verdict::Queue(_) => xdp_action::XDP_PASS,
        Verdict::Drop(_) => xdp_action::XDP_DROP,
        Verdict::Reply(_) => xdp_action::XDP_TX,
    }
}

struct Buffer {
    context: *mut xdp_md,
    linear: Linear,
}

impl Buffer {
    #[inline(always)]
    fn new(context: *mut xdp_md) -> Self {
        Self { context, linear: linear!(context, xdp_md) }
    }

    #[inline(always)]
    fn store<T>(&self, offset: u32, bytes: &mut T, length: u32) -> bool {
        let bytes = core::ptr::from_mut(bytes).cast();
        // SAFETY: the verifier checks the length against the memory.
        unsafe { bpf_xdp_store_bytes(self.context, offset, bytes, length) == 0 }
    }
}

impl Frame<Kernel> for Buffer {
    #[inline(always)]
    fn header<T: Header>(&self, offset: usize) -> Option<&T> {
        self.linear.header(offset)
    }

    #[inline(always)]
    fn bare(&self) -> Option<u16> {
        None
    }

    #[inline(always)]
    fn stripped_vlan(&self) -> u16 {
        NO_VLAN
    }

    #[inline(always)]
    fn measure(&self, packet: &mut Packet, claimed: u32) {
        // The helper is a call, and needed only if more of the frame may be in other buffers.
        let length = self.linear.len();
        let whole = claimed == length || claimed != 0 && claimed < length && length <= PADDED;
        if whole {
            packet.set_length(length);
        } else {
            // SAFETY: the context is the one that the kernel passed in.
            packet.set_length(unsafe { bpf_xdp_get_buff_len(self.context) } as u32);
        }
    }

    #[inline(always)]
    fn dissect(&self, _: &Kernel, local: &mut Local) -> u64 {
        shaper_xdp_dissect(self.context, local)
    }

    #[inline(always)]
    fn reply(&self, _: &Kernel, local: &mut Local) -> bool {
        shaper_xdp_reply(self.context, local) != 0
    }

    #[inline(always)]
    fn mark(&self, _: &Packet) -> bool {
        false
    }
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn shaper_xdp_dissect(context: *mut xdp_md, local: *mut Local) -> u64 {
    // SAFETY: the caller lends its reference.
    let Some(local) = (unsafe { local.as_mut() }) else { return 0 };
    control::code(parse::thorough(&Kernel, &Buffer::new(context), &mut local.packet))
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn shaper_xdp_reply(context: *mut xdp_md, local: *mut Local) -> u64 {
    // SAFETY: the caller lends its reference.
    let Some(local) = (unsafe { local.as_mut() }) else { return 0 };
    let buffer = Buffer::new(context);
    let Some(length) = reply::compose(&Kernel, &buffer, local) else { return 0 };
    let network = u32::from(local.packet.network);
    let growth = (network + length).wrapping_sub(local.packet.bytes) as i32;
    // SAFETY: no pointer into the packet is used after this.
    let resized = unsafe { bpf_xdp_adjust_tail(context, growth) } == 0;
    let reply = &mut local.reply;
    (resized
        && buffer.store(0, &mut reply.link, 12)
        && buffer.store(network, &mut reply.words, length))
    .into()
}
