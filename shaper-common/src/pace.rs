//! Bucket arithmetic.
//!
//! A rule has a credit clock, which counts the units that its rate has earned. A bucket is one
//! word: the credit that it has spent. Its level is the difference, up to the burst. So time is
//! never stored, nothing is rounded twice, and a change of rate needs no visit to any bucket.

use bytemuck::{Pod, Zeroable};

use crate::{SECOND, machine::Word};

/// A byte is `1 << BYTE_SHIFT` units.
pub const BYTE_SHIFT: u32 = 8;
/// A packet or a connection is `1 << PACKET_SHIFT` units.
pub const PACKET_SHIFT: u32 = 20;
/// A bucket that has had no packet. Credit clocks start at [`FIRST_CREDIT`], far from it.
pub const UNBORN: u64 = 0;
pub const FIRST_CREDIT: u64 = (1 << 62) + 1;

/// A fixed-point factor with 64 bits on each side of the point.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Ratio {
    pub whole: u64,
    pub fraction: u64,
}

impl Ratio {
    /// Rounded up, so that a product that should be whole is not one short. The denominator must
    /// be from 1 to 2^127.
    pub const fn new(numerator: u128, denominator: u128) -> Self {
        let (mut fraction, mut rest, mut bit) = (0u128, numerator % denominator, 0);
        while bit < 64 {
            rest <<= 1;
            fraction = fraction << 1 | (rest >= denominator) as u128;
            if rest >= denominator {
                rest -= denominator;
            }
            bit += 1;
        }
        fraction += (rest != 0) as u128;
        let whole = numerator / denominator + (fraction >> 64);
        Self { whole: whole as u64, fraction: fraction as u64 }
    }

    /// The product, rounded down and wrapping. BPF has no widening multiplication.
    #[inline(always)]
    pub fn of(&self, value: u64) -> u64 {
        const LOW: u64 = u32::MAX as u64;
        let (value_high, value_low) = (value >> 32, crate::machine::opaque(value & LOW));
        let (high, low) = (self.fraction >> 32, self.fraction & LOW);
        let middle = value_high * low + ((value_low * low) >> 32);
        let carry = (value_low * high + (middle & LOW)) >> 32;
        value.wrapping_mul(self.whole).wrapping_add(value_high * high + (middle >> 32) + carry)
    }
}

/// A rate and the sizes that go with it, in units.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Terms {
    /// Units a nanosecond.
    pub rate: Ratio,
    pub burst: i64,
    pub queue: i64,
    /// The most that one CPU may take ahead, in bytes or packets.
    pub lease: u32,
    pub flags: u16,
    /// Differs between terms that allow different debts.
    pub serial: u16,
    /// The level of a new bucket; negative if its queue starts filled.
    pub initial: i64,
    /// The most that a voucher may take ahead.
    pub voucher: u64,
    /// Nanoseconds a unit.
    pub gap: Ratio,
    /// Heat a unit; see [`crate::warm`].
    pub warming: Ratio,
}

impl Terms {
    /// Nothing passes.
    pub const CLOSED: u16 = 1;
    /// Everything passes.
    pub const OPEN: u16 = 2;
    /// The burst is too short for a clock that moves once a tick.
    pub const PRECISE: u16 = 4;
    /// The burst is the amount of a window.
    pub const WINDOW: u16 = 8;

    #[inline(always)]
    pub fn is(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }
}

/// Terms with their credit clock.
#[repr(C, align(64))]
#[derive(Zeroable)]
pub struct Pace {
    pub since: Word,
    /// The credit at `since`.
    pub base: Word,
    pub terms: Terms,
    /// The burst of the last terms that metered, for the next to go on from.
    pub last_burst: i64,
}

impl Pace {
    /// A time before `since` comes from a CPU that read its clock before the change of rate.
    #[inline(always)]
    pub fn credit(&self, now: u64) -> u64 {
        self.base.get().wrapping_add(self.terms.rate.of(now.saturating_sub(self.since.get())))
    }
}

/// A bucket at one moment.
#[derive(Clone, Copy)]
pub struct Bucket<'a> {
    pub spent: &'a Word,
    pub credit: u64,
    pub burst: i64,
}

/// What a packet asks of a bucket, in units.
#[derive(Clone, Copy)]
pub struct Demand {
    /// The level at which it may leave: the cost of its first segment.
    pub need: i64,
    pub cost: i64,
    /// How far below `need` the level may be.
    pub queue: i64,
    /// The most to take beyond the cost.
    pub lease: i64,
}

pub struct Grant {
    /// The units that must be earned before the packet leaves.
    pub short: i64,
    pub lease: i64,
}

impl Bucket<'_> {
    /// The level that the bucket would have with no burst to cap it.
    #[inline(always)]
    pub fn earned(&self) -> i64 {
        self.credit.wrapping_sub(self.spent.get()) as i64
    }

    #[inline(always)]
    fn level_at(&self, spent: u64) -> i64 {
        (self.credit.wrapping_sub(spent) as i64).min(self.burst)
    }

    #[inline(always)]
    pub fn level(&self) -> i64 {
        self.level_at(self.spent.get())
    }

    /// Gives a bucket its first level, unless it has had one.
    #[inline(always)]
    pub fn open(&self, level: i64) {
        if self.spent.get() == UNBORN {
            self.spent.replace(UNBORN, self.credit.wrapping_sub(level as u64));
        }
    }

    /// Sets the level if the bucket owes more than `most`.
    #[inline(always)]
    pub fn forgive(&self, most: i64, level: i64) {
        let spent = self.spent.get();
        if self.level_at(spent) < -most {
            self.spent.replace(spent, self.credit.wrapping_sub(level as u64));
        }
    }

    /// Charges a packet, or returns the level that was too low. A refusal writes nothing, and no
    /// CPU ever waits for another.
    #[inline(always)]
    pub fn take(&self, demand: Demand) -> Result<Grant, i64> {
        // A packet larger than the burst leaves from a full bucket, on debt.
        let need = demand.need.min(self.burst);
        let spent = self.spent.get();
        let level = self.level_at(spent);
        if level < need - demand.queue {
            return Err(level);
        }
        let lease = (level - demand.cost).min(demand.lease).max(0);
        let left = level - demand.cost - lease;
        if self.spent.replace(spent, self.credit.wrapping_sub(left as u64)) {
            return Ok(Grant { short: (need - level).max(0), lease });
        }
        // The CPU that won has dropped any overflow, so adding is enough.
        let level = self.level_at(self.spent.add(demand.cost as u64));
        if level < need - demand.queue {
            self.spent.subtract(demand.cost as u64);
            return Err(level);
        }
        Ok(Grant { short: (need - level).max(0), lease: 0 })
    }
}

/// A fixed allowance for something of shaper's own, such as replies.
pub struct Budget {
    pub per_second: u64,
    pub burst: u64,
}

impl Budget {
    /// Its bucket counts nanoseconds.
    #[inline(always)]
    pub fn admits(&self, spent: &Word, now: u64, amount: u64) -> bool {
        let gap = SECOND / self.per_second;
        let cost = (amount * gap) as i64;
        let bucket = Bucket { spent, credit: now + FIRST_CREDIT, burst: (self.burst * gap) as i64 };
        bucket.take(Demand { need: cost, cost, queue: 0, lease: 0 }).is_ok()
    }
}
