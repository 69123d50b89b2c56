//! Builds the tables that `shaper_common::matching` reads.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use shaper_common::{
    matching::{LINE_WORDS, PORT_WORDS, PROTO_WORDS, VLAN_WORDS, port_index, shortcut_lines},
    packet::portage,
    plan::{Ranges, Shortcuts, Tree},
};

use crate::rules::Set;

/// The first number of each range, and the value that holds from there on. It starts at 0.
type Steps = Vec<(u128, u64)>;
type Span = RangeInclusive<u128>;

/// All tables of an interface, end to end. Nothing starts at word 0.
pub struct Lookup {
    pub words: Vec<u64>,
}

impl Default for Lookup {
    fn default() -> Self {
        Self { words: vec![0] }
    }
}

impl Lookup {
    /// `hidden` are the rules that match a value that cannot be known.
    pub(super) fn protocols(&mut self, sets: &[&Set<u8>], hidden: u64) -> u32 {
        let span = |&proto: &u8| Some(proto.into()..=proto.into());
        self.table(sets, PROTO_WORDS, span, |value| value, &[hidden | any(sets)])
    }

    pub(super) fn vlans(&mut self, sets: &[&Set<RangeInclusive<u16>>]) -> u32 {
        self.table(sets, VLAN_WORDS, numbers, |value| value, &[unbounded(sets)])
    }

    pub(super) fn ports(&mut self, sets: &[&Set<RangeInclusive<u16>>], hidden: u64) -> u32 {
        let index = |port: usize| port_index((port as u16).to_be(), portage::KNOWN) as usize;
        self.table(sets, PORT_WORDS, numbers, index, &[hidden | any(sets), unbounded(sets)])
    }

    pub(super) fn addresses(&mut self, sets: &[&Set<IpNet>]) -> Ranges {
        if sets.iter().all(|set| set.is_any()) {
            return Ranges::default();
        }
        self.ranges([false, true].map(|v6| sweep(sets, |net| span(net, v6))))
    }

    /// The value of the longest prefix that holds each address, or 0.
    pub(super) fn longest_prefixes(
        &mut self,
        prefixes: impl Iterator<Item = (IpNet, u64)> + Clone,
    ) -> (Ranges, [Shortcuts; 2]) {
        let steps = [false, true].map(|v6| {
            let spans = prefixes.clone().filter_map(|(net, value)| Some((span(&net, v6)?, value)));
            innermost(spans.collect())
        });
        let shortcuts = [self.shortcuts(&steps[0], 32), self.shortcuts(&steps[1], 128)];
        (self.ranges(steps), shortcuts)
    }

    /// A prefix that finds its lines full is left to the tree, as is all of a small table.
    fn shortcuts(&mut self, steps: &Steps, address_bits: u32) -> Shortcuts {
        const FEWEST: usize = 256;
        let prefixes = steps.windows(2).filter_map(|pair| {
            let ((first, value), size) = (pair[0], pair[1].0 - pair[0].0);
            let length = address_bits - size.ilog2();
            let is_prefix =
                size.is_power_of_two() && first % size == 0 && (1..=64).contains(&length);
            (is_prefix && value != 0).then_some((
                length,
                (first << (128 - address_bits) >> 64) as u64,
                value,
            ))
        });
        let mut counts = [0usize; 65];
        prefixes.clone().for_each(|(length, ..)| counts[length as usize] += 1);
        let commonest = (0..).zip(counts).max_by_key(|&(_, count)| count);
        let Some((length, count)) = commonest.filter(|&(_, count)| count >= FEWEST) else {
            return Shortcuts::default();
        };

        let (width, lines) = (LINE_WORDS as usize, count.next_power_of_two() / 2);
        let start = self.words.len().next_multiple_of(width);
        self.words.resize(start + lines * width, 0);
        let shortcuts = Shortcuts {
            start: start as u32,
            line_mask: lines as u32 - 1,
            prefix_mask: !0 << (64 - length),
        };
        for (_, prefix, value) in prefixes.filter(|prefix| prefix.0 == length) {
            let lines = shortcut_lines(&shortcuts, prefix).map(|line| line as usize);
            let mut places = lines.into_iter().flat_map(|line| (line..line + width).step_by(2));
            if let Some(place) = places.find(|place| self.words[place + 1] == 0) {
                self.words[place..place + 2].copy_from_slice(&[prefix, value]);
            }
        }
        shortcuts
    }

    /// A mask for each value of a field, and then the masks of `specials`.
    fn table<T>(
        &mut self,
        sets: &[&Set<T>],
        length: usize,
        span: impl Fn(&T) -> Option<Span>,
        index: impl Fn(usize) -> usize,
        specials: &[u64],
    ) -> u32 {
        if sets.iter().all(|set| set.is_any()) {
            return 0;
        }
        let (start, values) = (self.words.len(), length - specials.len());
        self.words.resize(start + values, 0);
        let mut end = values;
        for (first, mask) in sweep(sets, span).into_iter().rev() {
            let first = (first as usize).min(end);
            (first..end).for_each(|value| self.words[start + index(value)] = mask);
            end = first;
        }
        self.words.extend(specials);
        start as u32
    }

    fn ranges(&mut self, [mut v4, v6]: [Steps; 2]) -> Ranges {
        v4.retain(|&(first, _)| first <= u32::MAX.into());
        Ranges { v4: self.tree(&v4, false), v6: self.tree(&v6, true) }
    }

    /// The last range is repeated until there is a power of two of them.
    fn tree(&mut self, steps: &Steps, v6: bool) -> Tree {
        let leaves = steps.len().next_power_of_two();
        let tree = Tree { start: self.words.len() as u32, depth: leaves.ilog2() };
        let step = |rank: usize| steps[rank.min(steps.len() - 1)];
        for node in 0..leaves {
            let rank = node
                .checked_ilog2()
                .map_or(0, |level| (2 * (node - (1 << level)) + 1) << (tree.depth - level - 1));
            if v6 {
                self.words.push((step(rank).0 >> 64) as u64);
            }
            self.words.push(step(rank).0 as u64);
        }
        self.words.extend((0..leaves).map(|rank| step(rank).1));
        tree
    }
}

/// The mask with a bit for each item that passes the test.
pub(super) fn mask_of<T>(items: &[T], test: impl Fn(&T) -> bool) -> u64 {
    items.iter().enumerate().map(|(bit, item)| u64::from(test(item)) << bit).sum()
}

fn any<T>(sets: &[&Set<T>]) -> u64 {
    mask_of(sets, |set| set.is_any())
}

/// The sets that hold whatever they do not exclude, and so a packet without the field.
fn unbounded<T>(sets: &[&Set<T>]) -> u64 {
    mask_of(sets, |set| set.include.is_empty())
}

fn numbers(range: &RangeInclusive<u16>) -> Option<Span> {
    Some((*range.start()).into()..=(*range.end()).into())
}

fn span(net: &IpNet, v6: bool) -> Option<Span> {
    match net {
        IpNet::V4(net) if !v6 => {
            Some(net.network().to_bits().into()..=net.broadcast().to_bits().into())
        }
        IpNet::V6(net) if v6 => Some(net.network().to_bits()..=net.broadcast().to_bits()),
        _ => None,
    }
}

fn push(steps: &mut Steps, first: u128, value: u64) {
    steps.pop_if(|last| last.0 == first);
    if steps.last().is_none_or(|last| last.1 != value) {
        steps.push((first, value));
    }
}

/// The mask of the sets that hold each number.
fn sweep<T>(sets: &[&Set<T>], span: impl Fn(&T) -> Option<Span>) -> Steps {
    let mut edges = Vec::new();
    for (bit, set) in sets.iter().enumerate() {
        for (list, items) in [&set.include, &set.exclude].into_iter().enumerate() {
            for span in items.iter().filter_map(&span) {
                edges.push((*span.start(), bit as u8, list as u8, 1));
                edges.extend(span.end().checked_add(1).map(|end| (end, bit as u8, list as u8, -1)));
            }
        }
    }
    edges.sort_unstable_by_key(|edge| edge.0);
    let mut mask = unbounded(sets);
    let mut steps = vec![(0, mask)];
    let mut inside: Vec<[i32; 2]> =
        sets.iter().map(|set| [set.include.is_empty().into(), 0]).collect();
    for (first, bit, list, change) in edges {
        let counts = &mut inside[usize::from(bit)];
        counts[usize::from(list)] += change;
        mask = mask & !(1 << bit) | u64::from(counts[0] > 0 && counts[1] <= 0) << bit;
        push(&mut steps, first, mask);
    }
    steps
}

/// The value of the innermost span around each number. Spans nest or are apart, as prefixes do.
fn innermost(mut spans: Vec<(Span, u64)>) -> Steps {
    spans.sort_unstable_by_key(|(span, _)| (*span.start(), std::cmp::Reverse(*span.end())));
    let (mut steps, mut around) = (vec![(0, 0)], Vec::<(u128, u64)>::new());
    let leave = |steps: &mut Steps, around: &mut Vec<(u128, u64)>, until: u128| {
        while let Some((last, _)) = around.pop_if(|outer| outer.0 < until) {
            push(steps, last + 1, around.last().map_or(0, |outer| outer.1));
        }
    };
    for (span, value) in spans {
        leave(&mut steps, &mut around, *span.start());
        push(&mut steps, *span.start(), value);
        around.push((*span.end(), value));
    }
    leave(&mut steps, &mut around, u128::MAX);
    steps
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn nearly_every_address_of_a_pool_has_a_shortcut() {
        const COUNT: u32 = 30_000;
        for stride in [1, 3, 256, 0x9e37] {
            let address = |nth: u32| Ipv4Addr::from(0x6440_0000 + nth * stride);
            let rows = (0..COUNT).map(|nth| (IpNet::V4(address(nth).into()), u64::from(nth) + 1));
            let mut lookup = Lookup::default();
            let (_, [shortcuts, _]) = lookup.longest_prefixes(rows);
            let length = (LINE_WORDS * (shortcuts.line_mask + 1)) as usize;
            let places = lookup.words[shortcuts.start as usize..][..length].chunks(2);
            let found = places.filter(|place| place[1] != 0).count() as u32;
            assert!(found >= COUNT * 99 / 100, "stride {stride}: {found}");
        }
    }
}
