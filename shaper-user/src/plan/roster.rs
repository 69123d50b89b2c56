//! Gives each rule and subscriber a place in the state that outlasts a change of rules.
//!
//! A rule keeps its place for as long as it keeps its name, and a subscriber likewise.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use shaper_common::{SECOND, key, plan::SLOTS};

use super::{Way, terms};
use crate::rules::{Kind, Limit, Limits, Per, Rule};

/// A new connection rule spends this long learning the UDP flows that are under way.
const LEARNING: u64 = 2 * SECOND;

/// One loading of an interface's rules.
#[derive(Clone)]
pub struct Generation {
    pub number: u32,
    pub seeds: [u64; 10],
    /// The rules; then, in a trial, those that come back at its end.
    pub rosters: Vec<Roster>,
    pub trial_end: Option<u64>,
}

#[derive(Clone, Default)]
pub struct Roster {
    pub limits: Limits,
    /// One for each rule.
    pub seats: Vec<Seat>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seat {
    pub slot: u32,
    /// The generation that gave the rule its slot.
    pub tag: u32,
    /// By direction. A new salt gives every key a new bucket.
    pub salts: [u64; 2],
    pub learning_end: u64,
    /// What earlier rules had counted in the slot.
    pub baseline: [u64; 16],
    /// By direction, the key of each subscriber of its table.
    pub subscribers: [Vec<u64>; 2],
}

impl Seat {
    /// The key of the rule's bucket for all.
    pub fn total(&self, way: Way) -> u64 {
        key::fixed(key::TOTAL, 4 * self.slot + 2 * way as u32, self.tag)
    }
}

impl Roster {
    pub fn rules(&self) -> impl Iterator<Item = (&Rule, &Seat)> + Clone {
        self.limits.rules.iter().zip(&self.seats)
    }
}

impl Generation {
    /// Before the first rule.
    pub fn none(random: &mut fastrand::Rng) -> Self {
        let seeds = std::array::from_fn(|_| random.u64(..));
        Self { number: 0, seeds, rosters: vec![Roster::default()], trial_end: None }
    }

    pub fn active(&self, now: u64) -> usize {
        active(self.trial_end, now)
    }

    /// The rosters that are in force or are yet to be, in that order.
    pub fn living(&self, now: u64) -> impl Iterator<Item = (usize, &Roster)> + Clone {
        self.rosters.iter().enumerate().skip(self.active(now))
    }

    pub fn rules(&self) -> impl Iterator<Item = (&Rule, &Seat)> + Clone {
        self.rosters.iter().flat_map(Roster::rules)
    }

    pub fn subscriber_keys(&self) -> impl Iterator<Item = u64> {
        self.rules().flat_map(|(_, seat)| seat.subscribers.iter().flatten().copied())
    }

    /// One more than the highest index of a subscriber.
    pub fn subscriber_places(&self) -> usize {
        self.subscriber_keys().map(|key| key::index(key) as usize + 1).max().unwrap_or(0)
    }

    /// The `hold` of its keys in the flow table, by the tag that they bear.
    pub fn holds(&self) -> HashMap<u32, u32> {
        let mut holds = HashMap::default();
        for (rule, seat) in self.rules() {
            let Some(limit) = rule.limit.as_ref().filter(|limit| keyed_by(limit).is_some()) else {
                continue;
            };
            for salt in seat.salts {
                let longest = holds.entry(salt as u32).or_default();
                *longest = terms::hold(limit).max(*longest);
            }
        }
        holds
    }

    /// The generation that puts `limits` in force. `counted` gives what a slot has counted so far.
    pub fn next(
        &self,
        limits: &Limits,
        now: u64,
        trial_end: Option<u64>,
        random: &mut fastrand::Rng,
        counted: impl Fn(u32) -> [u64; 16],
    ) -> Self {
        let number = self.number + 1;
        let living = || self.living(now).flat_map(|(_, roster)| roster.rules());
        let earlier = |name: &str| {
            living()
                .filter(|(rule, _)| rule.name == name)
                .min_by_key(|(rule, _)| rule.limit.is_none())
        };
        // A trial on top of a trial still ends in the rules that were last kept.
        let fallback = trial_end.and(self.rosters.last());

        // Slots that the running program counts in are taken last.
        let kept = limits.rules.iter().filter_map(|rule| earlier(&rule.name));
        let kept: Vec<_> = kept
            .chain(fallback.into_iter().flat_map(Roster::rules))
            .map(|(_, seat)| seat.slot)
            .collect();
        let mut slots: Vec<_> =
            (0..SLOTS as u32).rev().filter(|slot| !kept.contains(slot)).collect();
        slots.sort_by_key(|&slot| living().all(|(_, seat)| seat.slot != slot));

        let mut taken = vec![false; self.subscriber_places()];
        self.subscriber_keys().for_each(|key| taken[key::index(key) as usize] = true);
        let mut places = (0..).filter(|&index| taken.get(index as usize) != Some(&true));
        let mut new_key = || key::fixed(key::SUBSCRIBER, places.next().unwrap_or_default(), number);

        let seats = limits.rules.iter().map(|rule| {
            let old = earlier(&rule.name);
            // An `allow` rule has no clock for the buckets in its slot to go on from.
            let restarts = |old: &Rule| old.limit.is_none() && rule.limit.is_some();
            let (slot, tag, baseline) = match old {
                Some((old, seat)) if restarts(old) => (seat.slot, number, seat.baseline),
                Some((_, seat)) => (seat.slot, seat.tag, seat.baseline),
                None => {
                    let slot = slots.pop().expect("there are slots for two sets of rules");
                    (slot, number, counted(slot))
                }
            };
            let salts = Way::ALL.map(|way| match old {
                Some((old, seat)) if key_of(old, way) == key_of(rule, way) => {
                    seat.salts[way as usize]
                }
                _ => random.u64(..),
            });
            let learning_end = match old {
                Some((old, seat)) if sees_the_same_starts(old, rule) => seat.learning_end,
                _ => now + LEARNING,
            };
            let subscribers = Way::ALL.map(|way| subscriber_keys(rule, way, old, &mut new_key));
            Seat { slot, tag, salts, learning_end, baseline, subscribers }
        });
        let roster = Roster { limits: limits.clone(), seats: seats.collect() };
        let rosters = std::iter::once(roster).chain(fallback.cloned()).collect();
        Self { number, seeds: self.seeds, rosters, trial_end }
    }
}

/// The index of the roster that is in force.
pub fn active(trial_end: Option<u64>, now: u64) -> usize {
    trial_end.is_some_and(|end| now >= end).into()
}

/// What the limit's buckets in the flow table are keyed by, if it has any there.
pub(super) fn keyed_by(limit: &Limit) -> Option<Per> {
    limit.fair.or((limit.per != Per::Total).then_some(limit.per))
}

/// All that decides which bucket a packet meets.
fn key_of(rule: &Rule, way: Way) -> Option<impl PartialEq> {
    let limit = rule.limit.as_ref()?;
    Some((limit.per, limit.fair, limit.prefix4, limit.prefix6, way.swaps(rule)))
}

fn sees_the_same_starts(old: &Rule, new: &Rule) -> bool {
    let tracks = old.limit.as_ref().is_some_and(|limit| limit.kind() == Kind::Connections);
    tracks && old.enabled && old.direction == new.direction && old.matches == new.matches
}

fn subscriber_keys(
    rule: &Rule,
    way: Way,
    old: Option<(&Rule, &Seat)>,
    new_key: &mut impl FnMut() -> u64,
) -> Vec<u64> {
    fn names(rule: &Rule) -> impl Iterator<Item = &str> {
        let table = rule.limit.iter().flat_map(|limit| &limit.table);
        table.flat_map(|table| &table.subscribers).map(|row| row.name.as_str())
    }
    if !way.has(rule) {
        return Vec::new();
    }
    let known: HashMap<&str, u64> = match old {
        Some((old, seat)) if way.has(old) && names(old).eq(names(rule)) => {
            return seat.subscribers[way as usize].clone();
        }
        Some((old, seat)) => {
            names(old).zip(seat.subscribers[way as usize].iter().copied()).collect()
        }
        None => HashMap::default(),
    };
    names(rule).map(|name| known.get(name).copied().unwrap_or_else(&mut *new_key)).collect()
}
