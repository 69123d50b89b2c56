//! Direct access to the part of a packet that is in one piece.

use shaper_common::{machine::opaque, packet::Header, parse::FARTHEST};

/// The addresses of the first byte and of the end.
#[derive(Clone, Copy)]
pub struct Linear {
    pub data: usize,
    pub end: usize,
}

impl Linear {
    #[inline(always)]
    pub fn header<'a, T: Header>(self, offset: usize) -> Option<&'a T> {
        if offset > FARTHEST {
            return None;
        }
        // Left to itself, LLVM checks one sum and reads through another, which the verifier
        // cannot relate.
        let start = opaque((self.data + offset) as u64) as usize;
        if opaque((start + size_of::<T>()) as u64) as usize > self.end {
            return None;
        }
        // SAFETY: it lies within the packet, and any bytes are a `T`.
        Some(unsafe { &*(start as *const T) })
    }

    #[inline(always)]
    pub fn len(self) -> u32 {
        opaque((self.end - self.data) as u64) as u32
    }
}

/// Reads the two bounds from a context, anew each time. They are 32-bit fields that the verifier
/// widens to pointers, so LLVM must not see their type.
macro_rules! linear {
    ($context:expr, $type:ty) => {{
        let (data, end): (usize, usize);
        // SAFETY: the context is the one that the kernel passed in.
        unsafe {
            core::arch::asm!(
                "{data} = *(u32 *)({context} + {data_at})",
                "{end} = *(u32 *)({context} + {end_at})",
                context = in(reg) $context,
                data = out(reg) data,
                end = out(reg) end,
                data_at = const core::mem::offset_of!($type, data),
                end_at = const core::mem::offset_of!($type, data_end),
                options(pure, readonly, nostack),
            );
        }
        $crate::linear::Linear { data, end }
    }};
}

pub(crate) use linear;
