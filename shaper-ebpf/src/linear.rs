//! Direct access to the part of a packet that is in one piece.

use shaper_common::{machine::opaque, packet::Header, parse::FARTHEST};

/// The addresses of the first byte and of the end.
#[derive(Clone, Copy)]
pub struct Linear {
    pub data: *const u8,
    pub end: u64,
}

impl Linear {
    #[inline(always)]
    pub fn header<'a, T: Header>(self, offset: usize) -> Option<&'a T> {
        // Left to itself, LLVM checks one copy of a number and reads through another, which the
        // verifier cannot relate.
        let start = if core::intrinsics::is_val_statically_known(offset) {
            self.data.wrapping_add(offset)
        } else {
            if offset > FARTHEST {
                return None;
            }
            opaque(self.data as u64 + (opaque(offset as u64) & FARTHEST as u64)) as *const u8
        };
        if opaque(start.wrapping_add(size_of::<T>()) as u64) > self.end {
            return None;
        }
        // SAFETY: it lies within the packet, so it is not null, and any bytes are a `T`.
        unsafe {
            core::hint::assert_unchecked(!start.is_null());
            Some(&*start.cast())
        }
    }

    #[inline(always)]
    pub fn len(self) -> u32 {
        opaque(self.end - self.data as u64) as u32
    }
}

/// Reads the two bounds from a context, anew each time. They are 32-bit fields that the verifier
/// widens to pointers, so LLVM must not see their type.
macro_rules! linear {
    ($context:expr, $type:ty) => {{
        let (data, end): (*const u8, u64);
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
