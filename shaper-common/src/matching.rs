//! Finds the rules that a packet matches.
//!
//! Each field has a table from its value to the mask of rules that accept it, and the masks are
//! intersected. So the cost depends on the fields that rules ask about, not on how many rules do.
//!
//! Addresses are cut into ranges. A tree of depth `d` holds the start of each range but the first,
//! laid out as a binary heap from node 1, and then the `2^d` values. An IPv6 node is two words.

use crate::{
    env::Env,
    key,
    machine::{at, opaque, same, steps},
    packet::{NO_VLAN, Packet, UNKNOWN_PROTO, family, portage},
    plan::{Ranges, RuleSet, Shortcuts},
    state::Local,
};

pub const LINE_WORDS: u32 = 8;
pub const MAX_DEPTH: u32 = 26;
pub const PROTO_WORDS: usize = UNKNOWN_PROTO as usize + 1;
pub const VLAN_WORDS: usize = NO_VLAN as usize + 1;
pub const PORT_WORDS: usize = port_index(0, portage::NONE) as usize + 1;

/// Where a port, in network order, is in its table.
#[inline(always)]
pub const fn port_index(port: u16, portage: u8) -> u32 {
    if portage == portage::KNOWN { port as u32 } else { u16::MAX as u32 + portage as u32 }
}

#[inline(always)]
pub fn rules(env: &impl Env, set: &RuleSet, packet: &Packet) -> Option<u64> {
    let tuple = &packet.tuple;
    let field =
        |table: u32, value: u32| if table == 0 { Some(!0) } else { env.lookup(table + value) };
    let mut mask = (set.limits | set.allows) & field(set.vlan, packet.vlan.into())?;
    if !tuple.is_ip() {
        return Some(
            mask & if tuple.family == family::BURIED { set.limits } else { set.unaddressed },
        );
    }
    let ports = tuple.raw_ports();
    mask &= field(set.proto, tuple.proto.into())?;
    mask &= field(set.ports[0], port_index(ports[0], tuple.portage))?;
    mask &= field(set.ports[1], port_index(ports[1], tuple.portage))?;
    if set.addresses[0].v4.start != 0 {
        mask &= search(env, &set.addresses[0], tuple.family, &tuple.src)?;
    }
    if set.addresses[1].v4.start != 0 {
        mask &= search(env, &set.addresses[1], tuple.family, &tuple.dst)?;
    }
    Some(mask)
}

/// The key of the packet's subscriber in a rule's table, or 0.
#[inline(always)]
pub fn subscriber(env: &impl Env, local: &Local, index: u64) -> Option<u64> {
    let (rule, tuple) = (env.plan().rule(index), &local.packet.tuple);
    if !tuple.is_ip() {
        return None;
    }
    let address = if rule.key.by_dst == 0 { &tuple.src } else { &tuple.dst };
    let shortcuts = at(&rule.shortcuts, (tuple.family == family::V6).into());
    if shortcuts.start != 0 {
        let top = u64::from(u32::from_be(address[0])) << 32 | u64::from(u32::from_be(address[1]));
        let prefix = top & shortcuts.prefix_mask;
        for line in shortcut_lines(shortcuts, prefix) {
            let key_at = |place: u32| {
                let is_here = same(env.lookup(line + 2 * place)?, prefix);
                Some(env.lookup(line + 2 * place + 1)? & is_here.wrapping_neg())
            };
            let key = key_at(0)? | key_at(1)? | key_at(2)? | key_at(3)?;
            if key != 0 {
                return Some(key);
            }
        }
    }
    search(env, &rule.subscribers, tuple.family, address)
}

/// The first words of the two cache lines that may hold a prefix. A line has four, each with its
/// value.
#[inline(always)]
pub fn shortcut_lines(shortcuts: &Shortcuts, prefix: u64) -> [u32; 2] {
    // Spread once, a pool of consecutive addresses crowds into a third of the lines.
    let line = key::spread(key::spread(prefix ^ prefix >> 32)) as u32 & shortcuts.line_mask;
    [shortcuts.start + LINE_WORDS * line, shortcuts.start + LINE_WORDS * (line ^ 1)]
}

/// The walk has no branch on the address, which a CPU would guess wrongly half the time.
#[inline(always)]
fn search(env: &impl Env, ranges: &Ranges, family: u8, address: &[u32; 4]) -> Option<u64> {
    let word = |i: usize| u64::from(u32::from_be(address[i]));
    let mut node = 1u32;
    if family == family::V4 {
        let (tree, address) = (&ranges.v4, word(0));
        for _ in steps(tree.depth, MAX_DEPTH) {
            let below = opaque(address.wrapping_sub(env.lookup(tree.start + node)?)) >> 63;
            node = 2 * node + 1 - below as u32;
        }
        env.lookup(tree.start + node)
    } else {
        let (tree, high, low) = (&ranges.v6, word(0) << 32 | word(1), word(2) << 32 | word(3));
        for _ in steps(tree.depth, MAX_DEPTH) {
            let carry = borrow(low, env.lookup(tree.start + 2 * node + 1)?, 0);
            let below = borrow(high, env.lookup(tree.start + 2 * node)?, carry);
            node = 2 * node + 1 - below as u32;
        }
        env.lookup(tree.start + (1 << (tree.depth & 31)) + node)
    }
}

/// 1 if `a - b - carry` is negative.
#[inline(always)]
fn borrow(a: u64, b: u64, carry: u64) -> u64 {
    let difference = opaque(a.wrapping_sub(b).wrapping_sub(carry));
    ((!a & b) | (!(a ^ b) & difference)) >> 63
}
