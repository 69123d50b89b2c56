//! What the pipeline remembers. It outlasts a change of rules.

use bytemuck::{Pod, Zeroable};

use crate::{
    cache::Cache,
    charge::Visit,
    decide::Charge,
    env::{Env, Step},
    events::Ring,
    fair::Share,
    machine::Word,
    packet::Packet,
    plan::{MAX_RULES, SLOTS},
    queue::Waiting,
    reply::Reply,
    voucher,
    yielding::{Meter, Unsent},
};

/// A bucket and its counters. With its key it fills a 128-byte element of a hash map.
#[repr(C)]
#[derive(Zeroable)]
pub struct Flow {
    pub spent: Word,
    /// A [`Seen`].
    pub seen: Word,
    pub passed: SharedTally,
    pub dropped: SharedTally,
    /// The serial of the terms that it last met.
    pub serial: Word<u32>,
    /// The highest cost that it has been charged, in units of 256.
    pub largest: Word<u32>,
    /// Its heat, or the start of its window.
    pub phase: Word,
    pub peak_spent: Word,
}

impl Flow {
    pub fn copy_from(&self, other: &Self) {
        fn words(flow: &Flow) -> [&Word; 8] {
            let Flow { spent, seen, passed, dropped, phase, peak_spent, .. } = flow;
            [
                spent,
                seen,
                &passed.packets,
                &passed.bytes,
                &dropped.packets,
                &dropped.bytes,
                phase,
                peak_spent,
            ]
        }
        words(self).into_iter().zip(words(other)).for_each(|(to, from)| to.set(from.get()));
        self.serial.set(other.serial.get());
        self.largest.set(other.largest.get());
    }
}

/// The last packet that came to a bucket itself; 0 before the first. Its time gives up the low bits.
#[derive(Clone, Copy)]
pub struct Seen(pub u64);

impl Seen {
    pub const LONGEST_STREAK: u64 = 3;
    /// It was refused, but not for long enough that a voucher could say so.
    pub const BRIEFLY_DRY: u64 = 0x80;
    const MARKS: u64 = 0xff;

    #[inline(always)]
    pub fn new(now: u64, streak: u64, books: u32) -> Self {
        Self(
            now & !Self::MARKS
                | u64::from(books.count_ones()) << 2
                | streak.min(Self::LONGEST_STREAK),
        )
    }

    #[inline(always)]
    pub fn time(self) -> u64 {
        self.0 & !Self::MARKS
    }

    /// How many packets have come close together.
    #[inline(always)]
    pub fn streak(self) -> u64 {
        self.0 & Self::LONGEST_STREAK
    }

    /// The mask of the books among which the key was given a voucher, or 0.
    #[inline(always)]
    pub fn books(self) -> u32 {
        (1 << (self.0 >> 2 & 0x1f)) - 1
    }
}

/// A bucket outside the flow table: a rule's total, or a subscriber's.
#[repr(C, align(64))]
#[derive(Zeroable)]
pub struct Fixed {
    /// The key that it has now, which an earlier owner's does not equal.
    pub key: Word,
    pub flow: Flow,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Tally {
    pub packets: u64,
    pub bytes: u64,
}

impl Tally {
    #[inline(always)]
    pub fn of(packet: &Packet) -> Self {
        Self { packets: packet.segments.into(), bytes: packet.bytes.into() }
    }

    #[inline(always)]
    pub fn count(&mut self, packet: &Packet) {
        *self = self.plus(Self::of(packet));
    }

    #[inline(always)]
    pub fn plus(self, other: Self) -> Self {
        Self {
            packets: self.packets.wrapping_add(other.packets),
            bytes: self.bytes.wrapping_add(other.bytes),
        }
    }

    #[inline(always)]
    pub fn negated(self) -> Self {
        Self { packets: self.packets.wrapping_neg(), bytes: self.bytes.wrapping_neg() }
    }
}

#[repr(C)]
#[derive(Zeroable)]
pub struct SharedTally {
    pub packets: Word,
    pub bytes: Word,
}

impl SharedTally {
    #[inline(always)]
    pub fn add(&self, tally: Tally) {
        self.packets.add(tally.packets);
        self.bytes.add(tally.bytes);
    }

    pub fn get(&self) -> Tally {
        Tally { packets: self.packets.get(), bytes: self.bytes.get() }
    }
}

/// One CPU's counters. They hold no address, and any user may read them.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Counters {
    pub ways: [WayCounters; 2],
    pub rules: [RuleCounters; SLOTS],
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct WayCounters {
    pub passed: Tally,
    pub dropped: Tally,
    pub protected: Tally,
    pub unparsed: Tally,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct RuleCounters {
    pub passed: Tally,
    pub dropped: Tally,
    pub untracked: Tally,
    pub would_drop: Tally,
    pub delayed: Tally,
    pub marked: Tally,
    pub rejected: Tally,
    pub padding: Tally,
}

/// State of all CPUs that any user may read.
#[repr(C)]
#[derive(Zeroable)]
pub struct Board {
    pub table: crate::table::Load,
    /// By the slot of the rule that yields.
    pub meters: [Meter; SLOTS],
}

/// State of all CPUs that needs privilege.
#[repr(C)]
#[derive(Zeroable)]
pub struct Shared {
    /// Refusals are sampled until this time; 0 with no reader.
    pub listening: Word,
    pub manual_time: Word,
    pub rules: [RuleState; SLOTS],
    /// For each slot and direction, the total and then the share of keys that have no bucket.
    pub totals: [Fixed; 4 * SLOTS],
    /// By the index of the total, halved.
    pub shares: [Share; 2 * SLOTS],
    /// The budgets of control traffic, by direction and class.
    pub control: [[Word; 16]; 2],
    pub replies: Word,
    /// All zeros, for new keys to be inserted with. The stack has no room for it.
    pub blank: Flow,
    pub fragments: [Word; 1 << 14],
    /// Keys that were sampled once in a flood.
    pub candidates: [Word<u32>; 1 << 15],
    /// When each flow in a shared queue is next sparse.
    pub departures: [Word; 1 << 13],
    pub events: Ring,
}

#[repr(C, align(64))]
#[derive(Zeroable)]
pub struct RuleState {
    /// Which of its two paces is in force.
    pub turn: Word,
    /// When a rule that yields last chose its turn.
    pub steered: Word,
    /// The budget of its events.
    pub events: Word,
    /// The bits of its gauge's last reading, inverted so that 0 is none.
    reading: Word,
}

impl RuleState {
    pub fn reading(&self) -> Option<f64> {
        Some(self.reading.get()).filter(|&bits| bits != 0).map(|bits| f64::from_bits(!bits))
    }

    pub fn set_reading(&self, reading: f64) {
        self.reading.set(!reading.to_bits());
    }
}

/// One CPU's own memory. The kernel runs one packet at a time on a CPU, so it needs no atomics.
#[repr(C, align(64))]
#[derive(Zeroable)]
pub struct Local {
    pub packet: Packet,
    /// This packet's tick, with the plan's nonce.
    pub stamp: u32,
    /// The tick in which `time`, `flooded` and `books` were read.
    read_at: u32,
    time: u64,
    pub flooded: u32,
    /// The mask of the books of vouchers that are in use.
    pub books: u32,
    /// When the ingress packet in hand is to leave the ifb device; 0 if it does not go there.
    pub departure: u64,
    pub random: u64,
    /// The mark of the connection that the packet starts; 0 if it starts none.
    pub starts: u64,
    pub visit: Visit,
    pub waiting: Waiting,
    /// What each rule took for this packet, by its index.
    pub charges: [Charge; MAX_RULES],
    pub unsent: [Unsent; SLOTS],
    pub reply: Reply,
    pub cache: Cache,
}

impl Local {
    /// The time of this CPU's first packet in this tick: the precise clock is slow to read.
    #[inline(always)]
    pub fn now(&mut self, env: &impl Env) -> u64 {
        if self.read_at != self.stamp {
            env.call(Step::Survey, self, 0, 0);
        }
        self.time
    }

    /// [`Local::now`], for a step whose caller has asked already. It keeps calls shallow, as all of
    /// them share 512 bytes of stack.
    #[inline(always)]
    pub fn time(&self) -> u64 {
        self.time
    }

    /// Reads what changes slowly, once a tick.
    #[inline(always)]
    pub fn survey(&mut self, env: &impl Env) {
        let (plan, load) = (env.plan(), &env.board().table);
        (self.read_at, self.time) = (self.stamp, env.clock());
        self.flooded = load.is_flooded(self.time).into();
        // In a flood most packets have no bucket, and so no voucher to look for.
        let keys =
            if self.flooded == 0 { load.keys(plan.table) + u64::from(plan.subscribers) } else { 0 };
        self.books = voucher::mask(keys, voucher::books(plan.flows));
    }
}
