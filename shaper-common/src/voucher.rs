//! A compact table in front of a large flow table.
//!
//! For a key that the CPUs' caches do not hold, finding a bucket in the hash map takes two trips to
//! memory. A voucher takes one at most, and usually none: it is 16 bytes, and only as much of the
//! table is used as there are keys for. Like an entry of [`crate::cache`], it holds tokens taken
//! ahead of time or the fact that the bucket is dry, and counts the packets that it serves. Unlike
//! one, it is shared by all CPUs, and lasts for as long as its key sends every few seconds.

use bytemuck::Zeroable;

use crate::{
    cache::{self, Unsettled},
    decide::{NOWHERE, Outcome},
    env::{Env, Step},
    key,
    machine::{Word, at, same},
    packet::Packet,
    plan::{Cost, RuleRef, feature},
    state::{Local, Seen, Tally},
};

/// Time is kept in steps of about 17 ms.
const TIME_SHIFT: u32 = 24;
pub const STEP: u64 = 1 << TIME_SHIFT;
const STEPS: u64 = 240;
/// How far ahead one expires at most. A packet moves that on, in strides of about a second.
pub const LIFETIME: u64 = STEPS * STEP;
const STRIDE_SHIFT: u32 = 6;
/// More steps than all of a voucher's packets can keep it for.
const AGE: u64 = ((PACKETS + 1) * (STEPS + 1)).next_power_of_two();
/// The most tokens that one holds.
pub const MOST: u64 = 0xffff;
/// With fewer keys, hardly any is crowded out of a CPU's cache.
const FEWEST_KEYS: u64 = cache::PAIRS as u64 / 8;

// A state is, from the top: when it expires (24 bits), its mode (2), and the packets (6) and bytes
// (16) that it has served. Last come its tokens (16), or the strides for which its bucket stays dry
// after it expires (5) and the lowest cost that it refuses (11).
const EXPIRY_SHIFT: u32 = 40;
const MODE: u64 = 3 << 38;
const LEASE: u64 = 0;
const FREE: u64 = 1 << 38;
const DRY: u64 = 2 << 38;
/// A CPU is renewing it.
const CLAIMED: u64 = MODE;
const PACKETS_SHIFT: u32 = 32;
const PACKETS: u64 = 0x3f;
const BYTES_SHIFT: u32 = 16;
const STRIDES_SHIFT: u32 = 11;
const COST: u64 = (1 << STRIDES_SHIFT) - 1;

#[repr(C)]
#[derive(Zeroable)]
pub struct Voucher {
    /// As in the cache.
    name: Word,
    state: Word,
}

/// The places that a key may have: one cache line.
pub type Book = [Voucher; 4];

/// The number of books for a table of this many keys.
#[inline(always)]
pub fn books(keys: u32) -> u32 {
    covering(keys.saturating_sub(1) / 4) + 1
}

/// The least mask that is not below a number.
#[inline(always)]
fn covering(number: u32) -> u32 {
    let spread = |mask: u32, shift: u32| mask | mask >> shift;
    spread(spread(spread(spread(spread(number, 1), 2), 4), 8), 16)
}

/// The mask of the books in use, which have two places for each key; 0 if none are.
#[inline(always)]
pub fn mask(keys: u64, all_books: u32) -> u32 {
    if keys < FEWEST_KEYS { 0 } else { covering(keys as u32 / 2) & (all_books - 1) }
}

/// The step that is `ahead` of now. Each set of rules jumps the clock on, so that the vouchers of
/// the last have expired.
#[inline(always)]
fn step(env: &impl Env, now: u64, ahead: u64) -> u64 {
    let plan = env.plan();
    let sets = 2 * u64::from(plan.generation)
        + u64::from(plan.uses(feature::TRIAL) && now >= plan.trial_end);
    ((now + ahead) >> TIME_SHIFT) + sets * AGE
}

/// The steps until it expires, if it has not.
#[inline(always)]
fn steps_left(state: u64, step: u64) -> Option<u64> {
    // A step of leeway, for a CPU whose clock is behind that of the one that issued it.
    let left = (state >> EXPIRY_SHIFT).wrapping_sub(step + 1) & (u64::MAX >> EXPIRY_SHIFT);
    (left <= STEPS).then_some(left)
}

/// The index of a key's book. Subscribers are numbered in turn, and so fill whole books.
#[inline(always)]
fn book_of(key: u64, books: u32) -> u32 {
    (key::index(key) / 4) & books
}

/// The place with this name, or else any. There is no branch, as each is as likely.
#[inline(always)]
fn nearest(book: &Book, name: u64) -> u64 {
    let is_here = |place: usize| same(book[place].name.get(), name);
    is_here(1) | (is_here(2) * 2) | (is_here(3) * 3)
}

#[inline(always)]
fn unsettled(name: u64, state: u64) -> Unsettled {
    let (mode, tokens) = (state & MODE, (state & MOST) as u32);
    Unsettled {
        name,
        served: Tally {
            packets: state >> PACKETS_SHIFT & PACKETS,
            bytes: state >> BYTES_SHIFT & MOST,
        },
        passed: mode != DRY,
        tokens,
        also: if mode == LEASE { 0 } else { NOWHERE },
    }
}

impl Voucher {
    /// What it holds that belongs to its bucket.
    pub fn unsettled(&self) -> Unsettled {
        unsettled(self.name.get(), self.state.get())
    }

    /// Issues a claimed voucher with tokens, which are `free` if no bucket gave them.
    #[inline(always)]
    pub fn lease(&self, env: &impl Env, now: u64, tokens: u64, free: bool) {
        self.issue(env, now, LIFETIME, tokens | if free { FREE } else { LEASE });
    }

    /// Issues a claimed voucher that refuses this cost and more for a time.
    #[inline(always)]
    pub fn refuse(&self, env: &impl Env, now: u64, time: u64, cost: u32) {
        if u64::from(cost) <= COST && time != 0 {
            let lasting = time.min(LIFETIME);
            let strides =
                ((time - lasting) >> (TIME_SHIFT + STRIDE_SHIFT)).min(MOST >> STRIDES_SHIFT);
            self.issue(env, now, lasting, DRY | strides << STRIDES_SHIFT | u64::from(cost));
        } else {
            self.release();
        }
    }

    /// Leaves a claimed voucher empty.
    #[inline(always)]
    fn release(&self) {
        self.state.replace(CLAIMED, 0);
    }

    #[inline(always)]
    fn issue(&self, env: &impl Env, now: u64, lasting: u64, content: u64) {
        self.state.replace(CLAIMED, step(env, now, lasting) << EXPIRY_SHIFT | content);
    }
}

/// The state after the packet, and whether it passes; `None` if the voucher cannot say.
#[inline(always)]
fn serve(state: u64, step: u64, packet: &Packet, cost: Cost) -> Option<(u64, bool)> {
    let mut strides = (STEPS - steps_left(state, step)?) >> STRIDE_SHIFT;
    let (tally, held) = (Tally::of(packet), unsettled(0, state));
    let total = held.served.plus(tally);
    (total.packets <= PACKETS && total.bytes <= MOST).then_some(())?;
    let used = if held.passed {
        (cost.whole <= held.tokens).then_some(cost.whole.into())?
    } else {
        strides = strides.min((state & MOST) >> STRIDES_SHIFT);
        (u64::from(cost.first) >= state & COST).then_some(strides << STRIDES_SHIFT)?
    };
    let counted = tally.packets << PACKETS_SHIFT | tally.bytes << BYTES_SHIFT;
    Some((
        (state - used).wrapping_add(strides << (EXPIRY_SHIFT + STRIDE_SHIFT) | counted),
        held.passed,
    ))
}

/// The verdict, if the key has a voucher that gives it.
#[inline(always)]
pub fn spend(
    env: &impl Env,
    local: &Local,
    rule: RuleRef<'_>,
    key: u64,
    now: u64,
) -> Option<Outcome> {
    let name = cache::name(rule, key);
    let book = env.vouchers(book_of(key, local.books))?;
    let voucher = at(book, nearest(book, name));
    let state = voucher.state.get();
    (voucher.name.get() == name).then_some(())?;
    let (next, passes) = serve(state, step(env, now, 0), &local.packet, rule.cost(&local.packet))?;
    voucher
        .state
        .replace(state, next)
        .then(|| if passes { Outcome::PASS } else { Outcome::over(rule) })
}

/// Gives what the key's voucher among these books holds back to its bucket, which takes at `most`
/// so many tokens. If one is `wanted`, claims that voucher or one that has expired, which the
/// caller must issue. Returns one more than its place in the book, or 0.
#[inline(always)]
pub fn claim(
    env: &impl Env,
    local: &mut Local,
    name: u64,
    books: u32,
    wanted: bool,
    most: u64,
) -> u64 {
    env.call(Step::Redeem, local, name, u64::from(books) << 32 | u64::from(wanted) << 16 | most)
}

/// The work of [`claim`], whose last three arguments are packed into `order`.
#[inline(always)]
pub fn redeem(env: &impl Env, local: &Local, name: u64, order: u64) -> Option<u64> {
    let (books, wanted, most) = ((order >> 32) as u32, order >> 16 & 1 != 0, order & MOST);
    let book = env.vouchers(book_of(name, books))?;
    let mut place = nearest(book, name);
    if at(book, place).name.get() != name {
        wanted.then_some(())?;
        let step = step(env, local.time(), 0);
        place = (0..4).find(|&place| steps_left(at(book, place).state.get(), step).is_none())?;
    }
    let voucher = at(book, place);
    let state = voucher.state.get();
    (state != CLAIMED && voucher.state.replace(state, CLAIMED)).then_some(())?;
    let owner = voucher.name.get();
    voucher.name.set(name);
    // Tokens from before a cut in the rate must not refill the smaller bucket.
    let excess = if owner == name { (state & MOST).saturating_sub(most) } else { 0 };
    if let Some(flow) = unsettled(owner, state - excess).settle(env)
        && owner != name
        && let seen = Seen(flow.seen.get())
        && let Some(expiry) = expiry_of(state, seen)
    {
        // Nothing else will say that its key was sending.
        flow.seen.replace(seen.0, Seen::new(expiry.min(local.time()), 0, 0).0);
    }
    if !wanted {
        voucher.release();
    }
    wanted.then_some(place + 1)
}

/// The voucher that [`claim`] has given the key.
#[inline(always)]
pub fn claimed<'a>(env: &'a impl Env, local: &Local, key: u64, place: u64) -> Option<&'a Voucher> {
    let place = place.checked_sub(1)?;
    Some(at(env.vouchers(book_of(key, local.books))?, place))
}

/// When the key's voucher expires, if it has served packets that the bucket has not seen. The last
/// of them came in the [`LIFETIME`] before.
#[inline(always)]
pub fn expiry<'a>(key: u64, seen: Seen, book: impl Fn(u32) -> Option<&'a Book>) -> Option<u64> {
    let book = book(book_of(key, Some(seen.books()).filter(|&books| books != 0)?))?;
    expiry_of(book.iter().find(|voucher| voucher.name.get() & !1 == key)?.state.get(), seen)
}

#[inline(always)]
fn expiry_of(state: u64, issued: Seen) -> Option<u64> {
    let steps = (state >> EXPIRY_SHIFT).wrapping_sub(issued.time() >> TIME_SHIFT) % AGE;
    let served = state >> PACKETS_SHIFT & PACKETS != 0 && issued.books() != 0;
    served.then_some(issued.time() + (steps << TIME_SHIFT))
}
