//! The programs that only the benchmark loads: a driver that makes traffic, and what shaper is
//! measured against. `cargo xtask bench` builds them.
#![no_std]
#![no_main]

#[expect(dead_code, reason = "the last order is named only by the benchmark")]
mod traffic;

use aya_ebpf::{
    EbpfContext,
    bindings::{
        TC_ACT_SHOT, TC_ACT_UNSPEC,
        xdp_action::{XDP_ABORTED, XDP_DROP, XDP_PASS},
    },
    helpers::{bpf_ktime_get_ns, bpf_xdp_adjust_tail, generated::bpf_xdp_get_buff_len},
    macros::{classifier, map, xdp},
    maps::{Array, LruHashMap, ProgramArray},
    programs::{TcContext, XdpContext},
};

use crate::traffic::Traffic;

#[map]
static TRAFFIC: Array<Traffic> = Array::with_max_entries(1, 0);
#[map]
static UNDER_TEST: ProgramArray = ProgramArray::with_max_entries(1, 0);

/// The `T` at `offset` of a frame, if the frame is long enough.
#[inline(always)]
fn at<T>((start, end): (usize, usize), offset: usize) -> Option<*mut T> {
    (start + offset + size_of::<T>() <= end).then_some((start + offset) as *mut T)
}

/// Gives the frame its next source, and jumps to the program under test. `resize` sets its length.
#[inline(always)]
fn drive(
    context: &impl EbpfContext,
    frame: impl Fn() -> (usize, usize),
    resize: impl Fn(u32),
) -> Option<()> {
    // SAFETY: the benchmark runs a driver on one CPU at a time.
    let traffic = unsafe { &mut *TRAFFIC.get_ptr_mut(0)? };
    let (source, length) = traffic.next_packet();
    if length != 0 {
        resize(length);
        // SAFETY: `at` has checked the bounds. This is the IPv4 header's total length.
        unsafe { at::<u16>(frame(), 16)?.write((length as u16 - 14).to_be()) };
    }
    // Eight bytes are written, as a wider read of a narrower write stalls the CPU, which a frame
    // from a network card would not.
    let field = at::<u64>(frame(), traffic.offset as usize & 0xff)?;
    // SAFETY: `at` has checked the bounds, and BPF may use packets unaligned.
    unsafe { field.write_volatile(field.read_volatile() >> 32 << 32 | u64::from(source.to_be())) };
    // SAFETY: nothing here needs dropping.
    unsafe { UNDER_TEST.tail_call(context, 0) };
    None
}

/// A tail call needs both programs to agree on `frags`, and shaper's has it.
#[xdp(frags)]
fn xdp_driver(context: XdpContext) -> u32 {
    let resize = |length: u32| {
        // SAFETY: no pointer into the frame is held across the calls.
        unsafe {
            let now = bpf_xdp_get_buff_len(context.ctx) as i32;
            bpf_xdp_adjust_tail(context.ctx, length as i32 - now)
        };
    };
    drive(&context, || (context.data(), context.data_end()), resize);
    XDP_ABORTED
}

#[classifier]
fn tc_driver(context: TcContext) -> i32 {
    drive(&context, || (context.data(), context.data_end()), |_| ());
    TC_ACT_SHOT
}

#[xdp(frags)]
fn xdp_empty(_: XdpContext) -> u32 {
    XDP_PASS
}

#[xdp(frags)]
fn xdp_drop(_: XdpContext) -> u32 {
    XDP_DROP
}

#[classifier]
fn tc_empty(_: TcContext) -> i32 {
    TC_ACT_UNSPEC
}

fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

/// Reads the precise clock, and does nothing else.
#[xdp(frags)]
fn xdp_clock(_: XdpContext) -> u32 {
    if now() == 0 { XDP_DROP } else { XDP_PASS }
}

/// Bytes a second, the burst in bytes, and the nanoseconds in which an empty bucket fills.
#[unsafe(no_mangle)]
static LIMIT: [u64; 3] = [0; 3];

/// Keyed by source, destination, ports and protocol. The benchmark sets the size.
#[map]
static BUCKETS: LruHashMap<[u32; 4], Bucket> = LruHashMap::with_max_entries(1, 0);

#[repr(C)]
struct Bucket {
    /// In billionths of a byte, so that refilling needs no division.
    tokens: u64,
    refilled: u64,
}

/// The limiter of the tutorials: an LRU map, the precise clock, no atomics and no counters.
#[xdp(frags)]
fn xdp_textbook(context: XdpContext) -> u32 {
    const BILLION: u64 = 1_000_000_000;
    let frame = (context.data(), context.data_end());
    let Some(key) = five_tuple(frame) else { return XDP_PASS };
    // SAFETY: the loader sets the constant, so the compiler must not fold it.
    let [rate, burst, fill_time] = unsafe { (&raw const LIMIT).read_volatile() };
    let (now, full, cost) = (now(), burst * BILLION, (frame.1 - frame.0) as u64 * BILLION);

    let Some(bucket) = BUCKETS.get_ptr_mut(key) else {
        let _ = BUCKETS.insert(key, Bucket { tokens: full.saturating_sub(cost), refilled: now }, 0);
        return XDP_PASS;
    };
    // SAFETY: the value outlives the program. Racing for it is part of the design being measured.
    let bucket = unsafe { &mut *bucket };
    bucket.tokens = full.min(bucket.tokens + fill_time.min(now - bucket.refilled) * rate);
    bucket.refilled = now;
    if bucket.tokens < cost {
        return XDP_DROP;
    }
    bucket.tokens -= cost;
    XDP_PASS
}

/// Of plain IPv4 only.
#[inline(always)]
fn five_tuple(frame: (usize, usize)) -> Option<[u32; 4]> {
    let start = at::<[u8; 38]>(frame, 0)?.cast::<u8>();
    // SAFETY: every offset is within those 38 bytes, and BPF may read packets unaligned.
    unsafe {
        let word = |offset| start.add(offset).cast::<u32>().read();
        let is_ipv4 = start.add(12).cast::<u16>().read() == 0x0800_u16.to_be();
        is_ipv4.then(|| [word(26), word(30), word(34), u32::from(start.add(23).read())])
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
