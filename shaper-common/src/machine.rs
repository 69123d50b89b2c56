//! The operations that are written differently for BPF and for a host.

use core::cell::UnsafeCell;
#[cfg(target_arch = "bpf")]
use core::intrinsics::{self, AtomicOrdering};
#[cfg(not(target_arch = "bpf"))]
use core::sync::atomic::{AtomicU64, Ordering};

use bytemuck::{Pod, Zeroable};

/// Memory that other CPUs, and the command line, may write at any moment.
#[repr(transparent)]
pub struct Word<T = u64>(UnsafeCell<T>);

// SAFETY: the cell has the layout of its content.
unsafe impl<T: Zeroable> Zeroable for Word<T> {}

// SAFETY: it is read and written only by value, and a torn value is still a `T`.
unsafe impl<T: Pod> Sync for Word<T> {}

impl<T: Pod> Word<T> {
    pub const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    #[inline(always)]
    pub fn get(&self) -> T {
        // SAFETY: the pointer comes from a reference, and any bits are a `T`.
        unsafe { self.0.get().read_volatile() }
    }

    #[inline(always)]
    pub fn set(&self, value: T) {
        // SAFETY: the pointer comes from a cell, to whose content no reference is ever made.
        unsafe { self.0.get().write_volatile(value) }
    }
}

impl Word {
    /// Adds atomically, wrapping, and returns the earlier value.
    #[inline(always)]
    pub fn add(&self, amount: u64) -> u64 {
        #[cfg(target_arch = "bpf")]
        // SAFETY: the pointer comes from an aligned cell.
        return unsafe {
            intrinsics::atomic_xadd::<u64, u64, { AtomicOrdering::SeqCst }>(self.0.get(), amount)
        };
        #[cfg(not(target_arch = "bpf"))]
        self.atomic().fetch_add(amount, Ordering::SeqCst)
    }

    #[inline(always)]
    pub fn subtract(&self, amount: u64) -> u64 {
        self.add(amount.wrapping_neg())
    }

    /// Stores `new` if the word still holds `old`.
    #[inline(always)]
    pub fn replace(&self, old: u64, new: u64) -> bool {
        #[cfg(target_arch = "bpf")]
        // SAFETY: the pointer comes from an aligned cell.
        return unsafe {
            const ORDER: AtomicOrdering = AtomicOrdering::SeqCst;
            intrinsics::atomic_cxchg::<u64, ORDER, ORDER>(self.0.get(), old, new).1
        };
        #[cfg(not(target_arch = "bpf"))]
        self.atomic().compare_exchange(old, new, Ordering::SeqCst, Ordering::SeqCst).is_ok()
    }

    /// Stores after every earlier write, also on a CPU that reorders writes. One writer at a time.
    #[inline(always)]
    pub fn publish(&self, value: u64) {
        self.replace(self.get(), value);
    }

    #[cfg(not(target_arch = "bpf"))]
    fn atomic(&self) -> &AtomicU64 {
        // SAFETY: the cell is aligned and outlives the reference.
        unsafe { AtomicU64::from_ptr(self.0.get()) }
    }
}

/// Hides what the compiler knows of a value, so that it keeps a bound that the verifier must see,
/// or leaves arithmetic free of branches.
#[inline(always)]
pub fn opaque(value: u64) -> u64 {
    #[cfg(target_arch = "bpf")]
    {
        let mut value = value;
        // SAFETY: the assembly is empty.
        unsafe { core::arch::asm!("/* {0} */", inout(reg) value, options(pure, nomem, nostack)) };
        value
    }
    #[cfg(not(target_arch = "bpf"))]
    value
}

/// 1 if the two are equal and else 0, with no branch for a CPU to guess wrongly.
#[inline(always)]
pub fn same(a: u64, b: u64) -> u64 {
    !opaque((a ^ b) | (a ^ b).wrapping_neg()) >> 63
}

/// `0..count`, as a loop that is not unrolled and that the verifier sees end by `most`.
#[inline(always)]
pub fn steps(count: u32, most: u32) -> impl Iterator<Item = usize> {
    let mut next = 0;
    core::iter::from_fn(move || {
        let step = next;
        next = opaque(step + 1);
        (step < opaque(count.into()) && step < most.into()).then_some(step as usize)
    })
}

/// An element of an array whose length is a power of two; the index wraps.
#[inline(always)]
pub fn at<T, const N: usize>(array: &[T; N], index: u64) -> &T {
    const { assert!(N.is_power_of_two()) };
    &array[opaque(index) as usize % N]
}

#[inline(always)]
pub fn at_mut<T, const N: usize>(array: &mut [T; N], index: u64) -> &mut T {
    const { assert!(N.is_power_of_two()) };
    &mut array[opaque(index) as usize % N]
}

/// The bytes of a header field as one number, in their order in memory.
#[inline(always)]
pub fn load<T: Pod, const N: usize>(bytes: &[u8; N]) -> T {
    const { assert!(size_of::<T>() == N) };
    #[cfg(target_arch = "bpf")]
    // SAFETY: the sizes agree, and the verifier allows unaligned loads from a packet on the CPUs
    // that have them. LLVM would load an unaligned field one byte at a time.
    return unsafe { bytes.as_ptr().cast::<T>().read_volatile() };
    #[cfg(not(target_arch = "bpf"))]
    bytemuck::pod_read_unaligned(bytes)
}

/// A big-endian header field.
#[inline(always)]
pub fn load_be16(bytes: &[u8; 2]) -> u16 {
    u16::from_be(load(bytes))
}
