//! Whether some packet matches two rules.

use std::{net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;

use super::{Direction, Key, Matches, Rule, Set};

/// The packets that a rule matches, as the values that each field may take.
#[derive(Clone)]
pub(super) struct Region {
    /// IPv4, then IPv6.
    src: [Spans; 2],
    dst: [Spans; 2],
    proto: Spans,
    sport: Spans,
    dport: Spans,
    vlan: Spans,
}

impl Region {
    pub(super) fn of(matches: &Matches) -> Self {
        // One value past the end stands for a packet that has no such field.
        let numbers = |set: &Set<RangeInclusive<u16>>| {
            Spans::of(set, 1 << 16, |range| Some(((*range.start()).into(), (*range.end()).into())))
        };
        Self {
            src: addresses(&matches.src),
            dst: addresses(&matches.dst),
            proto: Spans::of(&matches.proto, 255, |&number| Some((number.into(), number.into()))),
            sport: numbers(&matches.sport),
            dport: numbers(&matches.dport),
            vlan: numbers(&matches.vlan),
        }
    }

    /// What a rule matches on ingress and on egress.
    pub(super) fn each_way(rule: &Rule) -> [Option<Self>; 2] {
        let region = Self::of(&rule.matches);
        match rule.direction {
            Direction::Ingress => [Some(region), None],
            Direction::Egress => [None, Some(region)],
            Direction::Both => {
                let Self { src, dst, sport, dport, proto, vlan } = region.clone();
                let back = Self { src: dst, dst: src, sport: dport, dport: sport, proto, vlan };
                [Some(region), Some(back)]
            }
        }
    }

    /// The key that leaves no value to match.
    pub(super) fn emptied_by(&self) -> Option<Key> {
        let one = std::slice::from_ref;
        let fields: [(Key, &[Spans]); 6] = [
            (Key::Src, &self.src),
            (Key::Dst, &self.dst),
            (Key::Proto, one(&self.proto)),
            (Key::Sport, one(&self.sport)),
            (Key::Dport, one(&self.dport)),
            (Key::Vlan, one(&self.vlan)),
        ];
        let empty = |spans: &[Spans]| spans.iter().all(|spans| spans.0.is_empty());
        fields.into_iter().find(|(_, spans)| empty(spans)).map(|(key, _)| key)
    }

    pub(super) fn meets(&self, other: &Self) -> bool {
        self.proto.meets(&other.proto)
            && self.sport.meets(&other.sport)
            && self.dport.meets(&other.dport)
            && self.vlan.meets(&other.vlan)
            && (0..2).any(|v| self.src[v].meets(&other.src[v]) && self.dst[v].meets(&other.dst[v]))
    }
}

fn addresses(set: &Set<IpNet>) -> [Spans; 2] {
    let number = |address| match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    };
    [(32, u32::MAX.into()), (128, u128::MAX)].map(|(bits, last)| {
        Spans::of(set, last, |net| {
            (net.max_prefix_len() == bits).then(|| (number(net.network()), number(net.broadcast())))
        })
    })
}

/// Inclusive ranges, in order and apart.
#[derive(Clone)]
struct Spans(Vec<(u128, u128)>);

impl Spans {
    /// The members of a set whose values run from 0 to `last`.
    fn of<T>(set: &Set<T>, last: u128, span: impl Fn(&T) -> Option<(u128, u128)>) -> Self {
        let mut outside: Vec<_> = set.exclude.iter().filter_map(&span).collect();
        if !set.include.is_empty() {
            outside.extend(Self::gaps(set.include.iter().filter_map(&span).collect(), last).0);
        }
        Self::gaps(outside, last)
    }

    /// What none of `spans` covers.
    fn gaps(mut spans: Vec<(u128, u128)>, last: u128) -> Self {
        spans.sort_unstable();
        let mut gaps = Vec::new();
        let mut next = 0;
        for (start, end) in spans {
            if start > next {
                gaps.push((next, start - 1));
            }
            if end == last {
                return Self(gaps);
            }
            next = next.max(end + 1);
        }
        gaps.push((next, last));
        Self(gaps)
    }

    fn meets(&self, other: &Self) -> bool {
        self.0.iter().any(|&(start, end)| {
            let first = other.0.partition_point(|span| span.1 < start);
            other.0.get(first).is_some_and(|span| span.0 <= end)
        })
    }
}
