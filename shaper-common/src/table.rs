//! The flow table: which keys get a bucket, and which lose theirs.
//!
//! Buckets are in a plain hash map. An LRU map would forgive offenders in a flood, so eviction is
//! done here, by a cursor that goes round an array of the keys' owners.
//!
//! In a flood of new keys, a filter spares unknown keys the lookup, and only a key that is sampled
//! twice gets a bucket. An offender soon is; a source that sends once never is.

use bytemuck::Zeroable;

use crate::{
    MILLISECOND, SECOND,
    env::{Env, Step},
    key,
    machine::{Word, at, steps},
    packet::Tuple,
    state::{Flow, Local, Seen},
    voucher,
};

/// Each new key adds this to a debt that time pays off: 100,000 keys a second.
const ARRIVAL: u64 = SECOND / 100_000;
/// The debt at which new keys count as a rush, and as a flood, and at which it stops growing.
const RUSH: u64 = MILLISECOND;
const FLOOD: u64 = SECOND;
const DEEPEST: u64 = FLOOD + 200 * MILLISECOND;
const SAMPLE_BITS: u32 = 5;
/// Places that a new key tries. In an overrun table, the last few may be taken from light keys.
const TRIES: u32 = 12;
const GENTLE_TRIES: u32 = 8;
/// A key that sends once a second must not look idle.
const IDLE: u64 = 2 * SECOND;
/// An owner that a CPU is rewriting.
const CLAIMED: u64 = 1;

#[repr(C, align(64))]
#[derive(Zeroable)]
pub struct Load {
    /// The time at which the debt of arrivals will have been paid.
    arrivals: Word,
    cursor: Word,
    /// How many places are taken, and in the high half the number of the table.
    keys: Word,
    /// When a key last found no room.
    crowded: Word,
}

impl Load {
    #[inline(always)]
    pub fn is_flooded(&self, now: u64) -> bool {
        self.arrivals.get() > now + FLOOD
    }

    #[inline(always)]
    pub fn keys(&self, table: u32) -> u64 {
        let keys = self.keys.get();
        if keys >> 32 == table.into() { keys & u64::from(u32::MAX) } else { 0 }
    }

    /// Counts a place in or out. The board is frozen, so only a program can start a new count.
    #[inline(always)]
    fn count(&self, table: u32, change: i64) {
        let keys = self.keys.get();
        if keys >> 32 < table.into() {
            self.keys.replace(keys, u64::from(table) << 32);
        }
        self.keys.add(change as u64);
    }

    /// Whether keys have lately gone without a bucket.
    #[inline(always)]
    pub fn is_overrun(&self, now: u64) -> bool {
        self.is_flooded(now) || self.crowded.get() > now.saturating_sub(SECOND)
    }
}

/// Who holds one place in the table.
#[repr(C)]
#[derive(Zeroable)]
pub struct Owner {
    /// 0 if the place is free.
    pub key: Word,
    /// The key's first packet.
    pub tuple: Word<Tuple>,
    /// The low half of its rule's salt.
    pub tag: Word<u32>,
    /// Its rule's `hold`, doubled, plus one if the key came in a rush.
    hold: Word<u32>,
}

impl Owner {
    #[inline(always)]
    pub fn set_hold(&self, seconds: u32, in_a_rush: bool) {
        self.hold.set(seconds << 1 | u32::from(in_a_rush));
    }
}

/// The filter has a bit for each group of keys that has a member in the table. After the bits come
/// 4-bit counts of the members, which only insertion and eviction touch.
pub const fn filter_words(bits: u32) -> u32 {
    bits / 64 + bits / 16
}

#[inline(always)]
fn group(env: &impl Env, key: u64) -> u32 {
    (key >> 32) as u32 & env.plan().filter_mask
}

/// False only if the key has no bucket.
#[inline(always)]
pub fn may_hold(env: &impl Env, key: u64) -> bool {
    let group = group(env, key);
    env.filter(group / 64).is_some_and(|bits| bits.get() >> (group % 64) & 1 != 0)
}

/// Counts a key into the filter, or with -1 out of it.
#[inline(always)]
fn recount(env: &impl Env, key: u64, change: i64) -> Option<()> {
    let group = group(env, key);
    let counts = env.filter(env.plan().filter_mask / 64 + 1 + group / 16)?;
    let (bits, nibble, bit) = (env.filter(group / 64)?, group % 16 * 4, 1 << (group % 64));
    counts.add((change << nibble) as u64);
    // Until the bit is seen to agree with the count, which another CPU may be changing too.
    for _ in steps(4, 4) {
        let old = bits.get();
        let new = if counts.get() >> nibble & 0xf == 0 { old & !bit } else { old | bit };
        if new == old {
            break;
        }
        bits.replace(old, new);
    }
    Some(())
}

/// The bucket of a hashed key of the rule at `index`.
#[inline(always)]
pub fn find<'a>(env: &'a impl Env, local: &mut Local, index: u64, key: u64) -> Option<&'a Flow> {
    if (local.flooded == 0 || may_hold(env, key))
        && let Some(flow) = env.flow(key)
    {
        return Some(flow);
    }
    if local.flooded != 0 {
        let increment = env.plan().seeds[1] | 1;
        local.random = local.random.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(increment);
        if local.random >> (64 - SAMPLE_BITS) != 0 {
            return None;
        }
    }
    if env.call(Step::Admit, local, index, key) == 0 { None } else { env.flow(key) }
}

/// Gives an unknown key a bucket, if it has earned one and there is room.
#[inline(always)]
pub fn admit(env: &impl Env, local: &mut Local, index: u64, key: u64) -> Option<()> {
    let (load, now, sampled) = (&env.board().table, local.time(), local.flooded != 0);
    let arrivals = load.arrivals.get();
    if arrivals < now {
        load.arrivals.replace(arrivals, now + ARRIVAL);
    } else if arrivals < now + DEEPEST {
        load.arrivals.add(if sampled { ARRIVAL << SAMPLE_BITS } else { ARRIVAL });
    }
    if sampled {
        let (candidate, mark) = (at(&env.shared().candidates, key >> 14), (key >> 32) as u32);
        if candidate.get() != mark {
            candidate.set(mark);
            return None;
        }
    }
    local.flooded = load.is_flooded(now).into();

    let Some(owner) = make_room(env, local, load) else {
        load.crowded.set(now);
        return None;
    };
    let rule = env.plan().rule(index);
    owner.tuple.set(local.packet.tuple);
    owner.tag.set(rule.salt as u32);
    owner.set_hold(rule.hold, arrivals > now + RUSH);
    if env.insert(key, &env.shared().blank) {
        recount(env, key, 1);
        owner.key.publish(key);
    } else {
        // Another CPU has just inserted the key.
        load.count(env.plan().table, -1);
        owner.key.publish(0);
    }
    Some(())
}

/// Claims one of a few places.
#[inline(always)]
fn make_room<'a>(env: &'a impl Env, local: &mut Local, load: &Load) -> Option<&'a Owner> {
    let (cursor, overrun) = (load.cursor.add(1), u64::from(load.is_overrun(local.time())));
    for attempt in steps(TRIES, TRIES).map(|attempt| attempt as u64) {
        // Keys that came together are neighbours, and go idle together, so later tries skip about.
        let place = if attempt == 0 { cursor } else { key::spread(cursor << 4 | attempt) };
        let place = place.checked_rem(env.plan().flows.into())?;
        if env.call(Step::Vacate, local, place, attempt * overrun) != 0 {
            return env.owner(place as u32);
        }
    }
    None
}

/// Claims a place if it is free, or if its key can be spared.
#[inline(always)]
pub fn vacate(env: &impl Env, now: u64, place: u32, attempt: u32) -> Option<()> {
    let owner = env.owner(place)?;
    let key = owner.key.get();
    let kept = key == CLAIMED
        || key != 0
            && env.flow(key).is_some_and(|flow| !spare(env, key, owner, flow, now, attempt));
    (!kept && owner.key.replace(key, CLAIMED)).then_some(())?;
    if key == 0 {
        env.board().table.count(env.plan().table, 1);
    } else {
        env.remove(key);
        recount(env, key, -1);
    }
    Some(())
}

/// Whether a bucket may be forgotten. The first attempts take only one that is as good as new.
/// The later ones take more, but never an offender's.
#[inline(always)]
fn spare(env: &impl Env, key: u64, owner: &Owner, flow: &Flow, now: u64, attempt: u32) -> bool {
    // A bucket that has never been seen is about to meet its first packet.
    let (hold, seen) = (owner.hold.get(), Seen(flow.seen.get()));
    let last = voucher::expiry(key, seen, |index| env.vouchers(index)).unwrap_or(seen.time());
    let idle = if seen.0 == 0 { 0 } else { now.saturating_sub(last) };
    if idle >= u64::from(hold >> 1) * SECOND {
        return true;
    }
    let packets = flow.passed.packets.get();
    let light = if idle < IDLE {
        hold & 1 != 0 && packets <= 1
    } else {
        packets < 16 || attempt == TRIES - 1
    };
    attempt >= GENTLE_TRIES && light && flow.dropped.packets.get() <= u64::from(packets == 0)
}

/// The least `hold` of a rule, in seconds.
pub const LEAST_HOLD: u32 = (IDLE / SECOND) as u32;
