//! Tells the start of a connection from the rest of it.
//!
//! UDP flows and SYNs that have passed are remembered in a table of fixed size. An entry is a mark
//! of the flow, whether it has had a second packet, and the time of its last.

use crate::{env::Env, key, machine::Word, packet::opening, plan::feature, state::Local, table};

pub const GROUPS: u32 = 1 << 17;
pub type Group = [Word; 4];

/// Time is kept in steps of 2^28 ns, about a quarter of a second.
const TIME_SHIFT: u32 = 28;
const TIME: u64 = (1 << 24) - 1;
const REPEATED: u64 = TIME + 1;
const MARK: u64 = !(REPEATED | TIME);
const LIFETIME: u64 = (60 * crate::SECOND) >> TIME_SHIFT;
/// Stands for a start that cannot be remembered.
const NAMELESS: u64 = 1;
/// In a hash: it was not looked up, and is remembered only if it is charged after all.
const STRANGER: u64 = 1;

#[inline(always)]
fn group(env: &impl Env, hash: u64) -> Option<&Group> {
    env.connections((hash >> 1) as u32 % GROUPS)
}

#[inline(always)]
fn is_expired(entry: u64, time: u64) -> bool {
    // Another CPU's clock may be a step ahead.
    (time + 1).wrapping_sub(entry) & TIME > LIFETIME + 2
}

/// Whether a flood leaves the packet's key with no bucket under the rule at `index`. It has then
/// never been charged, so whether its SYN is a repeat is not worth a trip to memory.
#[inline(always)]
fn is_stranger(env: &impl Env, local: &Local, index: u64) -> bool {
    let (plan, rule) = (env.plan(), env.plan().rule(index));
    local.flooded != 0
        && rule.has(feature::CONNECTIONS)
        && !rule.has(feature::TOTAL | feature::FAIR | feature::TABLE)
        && !table::may_hold(env, key::hashed(plan, &local.packet.tuple, rule))
}

/// The hash of the connection that the packet starts, or 0 if it belongs to a known one. `index` is
/// the rule that asks, unless there are `others`.
#[inline(always)]
pub fn classify(env: &impl Env, local: &mut Local, index: u64, others: u64) -> Option<u64> {
    let time = local.now(env) >> TIME_SHIFT & TIME;
    let sequence = match local.packet.opening {
        opening::SYN => local.packet.sequence,
        opening::UDP => 0,
        _ => return Some(NAMELESS),
    };
    let hash = key::flow(env.plan(), &local.packet.tuple, sequence) & !STRANGER | 1 << 63;
    if local.packet.opening == opening::SYN && others == 0 && is_stranger(env, local, index) {
        return Some(hash | STRANGER);
    }
    for word in group(env, hash)? {
        let entry = word.get();
        if (entry ^ hash) & MARK == 0 && !is_expired(entry, time) {
            let renewed = hash & MARK | REPEATED | time;
            if entry != renewed {
                word.set(renewed);
            }
            return None;
        }
    }
    Some(hash)
}

/// Notes that a rule of connections had no bucket for the packet.
#[inline(always)]
pub fn uncharged(local: &mut Local) {
    if local.starts & STRANGER != 0 {
        local.starts = NAMELESS;
    }
}

/// Remembers the connection that a passed packet has started. It may displace one that has had a
/// single packet, as those of a flood have, but none that is in use.
#[inline(always)]
pub fn remember(env: &impl Env, local: &mut Local) -> Option<()> {
    let (hash, time) = (local.starts, local.now(env) >> TIME_SHIFT & TIME);
    (hash != NAMELESS).then_some(())?;
    let mut single = None;
    for word in group(env, hash)? {
        let entry = word.get();
        if entry == 0 || is_expired(entry, time) {
            single = Some(word);
            break;
        }
        if entry & REPEATED == 0 {
            single = Some(word);
        }
    }
    single?.set(hash & MARK | time);
    Some(())
}
