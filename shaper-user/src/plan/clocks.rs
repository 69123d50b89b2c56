//! Sets the paces of a generation so that each credit clock goes on from where the last one was.
//! That is all it takes for every bucket to keep its level through a change of rules.
//!
//! A roster has three paces for each rule: the two that it turns between, and its peak. After
//! those of both rosters come the subscribers', by their index.

use foldhash::HashMap;
use shaper_common::{
    key,
    pace::{FIRST_CREDIT, Pace, Terms},
    plan::MAX_RULES,
    state::{RuleState, Shared},
};

use super::{
    Generation, Machine, Seat,
    terms::{between, peak_terms, rates, terms},
};
use crate::rules::{Limit, Rate, Rule, Source};

/// The index of a rule's first pace. A rule that turns, and that a trial leaves as it is, keeps its
/// paces when the trial ends: where its clock will then stand cannot be known.
pub fn pace_index(generation: &Generation, roster: usize, position: usize) -> usize {
    let rule = &generation.rosters[roster].limits.rules[position];
    let turns = rule.limit.as_ref().is_some_and(|limit| limit.follow.is_some());
    let is_same = |other: &Rule| turns && other.name == rule.name && other.limit == rule.limit;
    3 * generation.rosters[0]
        .limits
        .rules
        .iter()
        .position(is_same)
        .unwrap_or(roster * MAX_RULES + position)
}

pub(super) fn subscriber_paces(generation: &Generation, roster: usize) -> usize {
    3 * 2 * MAX_RULES + if roster == 0 { 0 } else { roster * generation.subscriber_places() }
}

pub fn pace_count(generation: &Generation) -> usize {
    subscriber_paces(generation, generation.rosters.len())
}

/// The rate of a gauge rule at a reading.
pub(super) fn gauge_rate(rates: [Rate; 2], marks: [f64; 2], reading: f64) -> Rate {
    between(rates[0], rates[1], (reading - marks[0]) / (marks[1] - marks[0]))
}

/// The terms of a gauge rule at a reading; `None` for any other rule.
pub fn gauge_terms(limit: &Limit, reading: Option<f64>, machine: Machine) -> Option<Terms> {
    let Source::Gauge { low, high, .. } = limit.follow.as_ref()?.source else { return None };
    let rate = gauge_rate(rates(limit), [low, high], reading.unwrap_or(low));
    Some(terms(limit, rate, None, machine))
}

/// Puts new terms in force under running packets, through the pace that they are not using.
pub fn turn_to(paces: &mut [Pace], state: &RuleState, terms: Terms, now: u64) {
    let turn = (state.turn.get() & 1) as usize;
    if paces[turn].terms != terms {
        let from = Moment::of(&paces[turn], now);
        start(&mut paces[1 - turn], terms, Some(from), now);
        state.turn.publish(1 - turn as u64);
    }
}

/// A credit clock at the moment that another takes over.
#[derive(Clone, Copy)]
struct Moment {
    credit: u64,
    burst: i64,
    open: bool,
}

impl Moment {
    fn of(pace: &Pace, time: u64) -> Self {
        Self { credit: pace.credit(time), burst: pace.last_burst, open: pace.terms.is(Terms::OPEN) }
    }
}

fn start(pace: &mut Pace, terms: Terms, from: Option<Moment>, time: u64) {
    let credit = from.map_or(FIRST_CREDIT, |from| {
        let gift = match from {
            // Nothing was charged, so every bucket is full.
            Moment { open: true, .. } => terms.burst + terms.queue,
            // What a key has used of its window stays used.
            _ if terms.is(Terms::WINDOW) => terms.burst - from.burst,
            _ => 0,
        };
        from.credit.wrapping_add_signed(gift)
    });
    let meters = !terms.is(Terms::OPEN | Terms::CLOSED);
    pace.last_burst = from.filter(|_| !meters).map_or(terms.burst, |from| from.burst);
    pace.terms = terms;
    pace.since.set(time);
    pace.base.set(credit);
}

/// A generation with its paces.
#[derive(Clone, Copy)]
pub struct Clocks<'a> {
    pub generation: &'a Generation,
    pub paces: &'a [Pace],
}

/// The paces of one roster, as those of the next look them up.
struct Predecessor {
    /// By slot and tag, the index of a rule's first pace and whether it turns.
    rules: HashMap<(u32, u32), (usize, bool)>,
    /// By index, the key of each subscriber.
    subscribers: Vec<u64>,
    subscriber_paces: usize,
}

impl Predecessor {
    fn new(generation: &Generation, roster: usize) -> Self {
        let mut found = Self {
            rules: HashMap::default(),
            subscribers: vec![0; generation.subscriber_places()],
            subscriber_paces: subscriber_paces(generation, roster),
        };
        for (position, (rule, seat)) in generation.rosters[roster].rules().enumerate() {
            let Some(limit) = &rule.limit else { continue };
            found.rules.insert(
                (seat.slot, seat.tag),
                (pace_index(generation, roster, position), limit.follow.is_some()),
            );
            for &key in seat.subscribers.iter().flatten() {
                found.subscribers[key::index(key) as usize] = key;
            }
        }
        found
    }

    /// The indexes of the rule's pace in force and of its peak.
    fn rule(&self, seat: &Seat, state: &RuleState) -> Option<[usize; 2]> {
        let &(first, turns) = self.rules.get(&(seat.slot, seat.tag))?;
        Some([first + usize::from(turns && state.turn.get() & 1 == 1), first + 2])
    }

    fn subscriber(&self, key: u64) -> Option<usize> {
        let index = key::index(key) as usize;
        (self.subscribers.get(index) == Some(&key)).then_some(self.subscriber_paces + index)
    }
}

impl Clocks<'_> {
    /// Fills the paces of the generation that follows this one at `now`.
    pub fn hand_over(
        &self,
        next: &Generation,
        paces: &mut [Pace],
        shared: &Shared,
        machine: Machine,
        now: u64,
    ) {
        let earlier =
            self.generation.living(now).map(|(index, _)| Predecessor::new(self.generation, index));
        let earlier: Vec<_> = earlier.collect();
        for (index, roster) in next.rosters.iter().enumerate() {
            // The rules that come back after a trial take over from the trial's.
            let trial =
                next.trial_end.filter(|_| index == 1).map(|end| (Predecessor::new(next, 0), end));
            let succeed = |paces: &mut [Pace],
                           at: usize,
                           terms: Terms,
                           find: &dyn Fn(&Predecessor) -> Option<usize>| {
                let on_trial =
                    trial.as_ref().and_then(|(trial, end)| Some((&paces[find(trial)?], *end)));
                let from =
                    on_trial.or_else(|| Some((&self.paces[earlier.iter().find_map(find)?], now)));
                let (from, time) = (
                    from.map(|(pace, time)| Moment::of(pace, time)),
                    from.map_or(now, |from| from.1),
                );
                start(&mut paces[at], terms, from, time);
            };
            let subscribers = subscriber_paces(next, index);
            for (position, (rule, seat)) in roster.rules().enumerate() {
                let Some(limit) = &rule.limit else { continue };
                let (first, state) =
                    (pace_index(next, index, position), &shared.rules[seat.slot as usize]);
                if first < 3 * index * MAX_RULES {
                    continue;
                }
                let gauged = gauge_terms(limit, state.reading(), machine);
                for (turn, rate) in rates(limit).into_iter().enumerate() {
                    let terms = gauged.unwrap_or_else(|| terms(limit, rate, None, machine));
                    succeed(paces, first + turn, terms, &|from| Some(from.rule(seat, state)?[0]));
                }
                let peak = peak_terms(limit, machine).unwrap_or_default();
                succeed(paces, first + 2, peak, &|from| Some(from.rule(seat, state)?[1]));

                let (rows, mut plans) =
                    (limit.table.iter().flat_map(|table| &table.subscribers), HashMap::default());
                for (row, &key) in seat.subscribers.iter().flat_map(|keys| rows.clone().zip(keys)) {
                    let plan = plans.entry((row.rate, row.burst));
                    let terms = *plan.or_insert_with(|| terms(limit, row.rate, row.burst, machine));
                    succeed(paces, subscribers + key::index(key) as usize, terms, &|from| {
                        from.subscriber(key)
                    });
                }
            }
        }
    }
}
