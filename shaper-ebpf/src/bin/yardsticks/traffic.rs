//! The traffic that the benchmark makes. The driver program and the benchmark both include this.

/// Each source in turn.
pub const IN_TURN: u32 = 0;
pub const UNIFORM: u32 = 1;
/// Zipf's law with exponent 1, in steps: each halving of the rank gets the same share of the
/// packets. That needs no table, which would compete for the cache with what is being measured.
pub const ZIPF: u32 = 2;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Traffic {
    /// Packets made so far.
    pub count: u32,
    /// At most 2^24.
    pub sources: u32,
    /// The number of bits in `sources`, which BPF has no instruction to count.
    pub halvings: u32,
    pub order: u32,
    /// Where in the frame the four bytes of the source go.
    pub offset: u32,
    /// Not 0: frames of 60, 590 and 1,514 bytes, as 7 : 4 : 1.
    pub mixed_sizes: u32,
    /// The next packet, drawn one ahead so that the program under test does not wait for it.
    pub next: [u32; 2],
}

/// The address of a source: all differ, and they lie scattered over 10.0.0.0/8.
pub const fn address(source: u32) -> u32 {
    0x0a00_0000 | (source.wrapping_add(1).wrapping_mul(0x9e37_79b1) & 0x00ff_ffff)
}

/// Scales 32 random bits to a number below `limit`.
const fn below(random: u32, limit: u32) -> u32 {
    ((random as u64 * limit as u64) >> 32) as u32
}

impl Traffic {
    /// The source address of the next packet, and its length if sizes are mixed, or else 0.
    #[inline(always)]
    pub fn next_packet(&mut self) -> (u32, u32) {
        self.count = self.count.wrapping_add(1);
        let mut random = u64::from(self.count).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        random = (random ^ random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        random = (random ^ random >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        let (high, low) = ((random >> 32) as u32, random as u32);
        let source = match self.order {
            IN_TURN => self.count.checked_rem(self.sources).unwrap_or(0),
            UNIFORM => below(high, self.sources),
            _ => {
                let end = self.sources >> below(low, self.halvings);
                end / 2 + below(high, end - end / 2)
            }
        };
        let length = match below(low, 12) {
            _ if self.mixed_sizes == 0 => 0,
            0..7 => 60,
            7..11 => 590,
            _ => 1514,
        };
        core::mem::replace(&mut self.next, [address(source), length]).into()
    }
}
