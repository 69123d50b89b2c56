//! The memory that the pipeline runs on, in the kernel or in a replay: how it is made, carried
//! through a change of rules, and read.

mod dial;
mod flows;
mod region;

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use shaper_common::{
    connection::{GROUPS, Group},
    key,
    machine::Word,
    pace::Pace,
    plan::{Plan, feature},
    state::{Board, Counters, Fixed, Flow, Local, Shared},
    table::{Owner, filter_words},
    voucher::{self, Book, Voucher},
};

pub use self::{
    dial::Dial,
    flows::{Pick, addresses, transport},
    region::{Backing, Region, peek},
};
use crate::{
    kernel::maps::{Map, name},
    plan::{self, Clocks, Compiled, Generation, Machine, Seat, Summary, Way},
    rules::{Kind, Limits, Rule, Source},
    snapshot::InterfaceStats,
};

/// Bits of the filter for each key that the table can hold.
const FILTER_BITS: u32 = 8;

/// A generation of rules, and all the memory that its programs use.
pub struct Store {
    pub backing: Backing,
    pub machine: Machine,
    pub generation: Generation,
    pub shared: Region<Shared>,
    pub board: Region<Board>,
    pub counters: Region<Counters>,
    pub locals: Region<Local>,
    pub connections: Region<Group>,
    pub subscribers: Region<Fixed>,
    pub table: Table,
    pub paces: Region<Pace>,
}

#[derive(Clone)]
pub struct Table {
    /// 0 where no rule has keys.
    pub capacity: u32,
    /// The number of the generation that made it.
    pub number: u32,
    pub owners: Region<Owner>,
    pub vouchers: Region<Book>,
    pub filter: Region<Word>,
    /// The hash map; a replay keeps its own.
    pub flows: Option<Map>,
}

impl Table {
    fn new(backing: Backing, capacity: u32, number: u32) -> Result<Self> {
        let make = || -> Result<Self> {
            let hash = || Map::hash::<u64, Flow>(name::FLOWS, capacity.max(1));
            let words = filter_words(Self::filter_bits(capacity));
            Ok(Self {
                capacity,
                number,
                flows: (backing == Backing::Kernel).then(hash).transpose()?,
                owners: Region::new(backing, name::OWNERS, capacity as usize)?,
                vouchers: Region::new(backing, name::VOUCHERS, voucher::books(capacity) as usize)?,
                filter: Region::new(backing, name::FILTER, words as usize)?,
            })
        };
        make().with_context(|| {
            format!("no memory for a table of {capacity} flows; lower `max-flows`")
        })
    }

    fn filter_bits(capacity: u32) -> u32 {
        (capacity * FILTER_BITS).next_power_of_two().max(64)
    }
}

impl Store {
    /// With no rules.
    pub fn new(backing: Backing, machine: Machine, random: &mut fastrand::Rng) -> Result<Self> {
        let cpus = machine.cpus as usize;
        Ok(Self {
            backing,
            machine,
            generation: Generation::none(random),
            shared: Region::new(backing, name::SHARED, 1)?,
            board: Region::public(backing, name::BOARD, 1)?,
            counters: Region::public(backing, name::COUNTERS, cpus)?,
            locals: Region::new(backing, name::LOCALS, cpus)?,
            connections: Region::new(backing, name::CONNECTIONS, 0)?,
            subscribers: Region::new(backing, name::SUBSCRIBERS, 0)?,
            table: Table::new(backing, 0, 0)?,
            paces: Region::new(backing, name::PACES, 0)?,
        })
    }

    pub fn shared(&self) -> &Shared {
        &self.shared[0]
    }

    /// The store of the next generation. It shares all that it can with this one, which it leaves
    /// running as it is. [`Store::take_over`] makes it ready for packets.
    pub fn next(
        &self,
        limits: &Limits,
        now: u64,
        trial_end: Option<u64>,
        random: &mut fastrand::Rng,
    ) -> Result<Self> {
        let counted =
            |slot: u32| bytemuck::cast(plan::sum(&self.counters, |cpu| &cpu.rules[slot as usize]));
        let generation = self.generation.next(limits, now, trial_end, random, counted);
        let backing = self.backing;

        let (old_holds, holds) = (self.generation.holds(), generation.holds());
        // One table serves a trial and the rules that come back after it.
        let rosters = generation.rosters.iter().filter(|roster| !roster.seats.is_empty());
        let capacity = rosters
            .map(|roster| roster.limits.max_flows)
            .max()
            .filter(|_| !holds.is_empty())
            .unwrap_or(0);
        let has_keys = holds.keys().any(|tag| old_holds.contains_key(tag));
        let keeps_table = capacity == self.table.capacity && (capacity == 0 || has_keys);
        let table = if keeps_table {
            self.table.clone()
        } else {
            Table::new(backing, capacity, generation.number)?
        };

        let groups = if generation.rules().any(|(rule, _)| tracks_connections(rule)) {
            GROUPS as usize
        } else {
            1
        };
        let connections = match groups == self.connections.len() {
            true => self.connections.clone(),
            false => Region::new(backing, name::CONNECTIONS, groups)?,
        };

        let places = generation.subscriber_places();
        let subscribers =
            match places <= self.subscribers.len() && (places > 0 || self.subscribers.len() == 1) {
                true => self.subscribers.clone(),
                // With room to grow, since moving to a larger array is not seamless.
                false => Region::new(
                    backing,
                    name::SUBSCRIBERS,
                    if places == 0 { 0 } else { places + places / 4 + 1024 },
                )?,
            };
        let paces = Region::new(backing, name::PACES, plan::pace_count(&generation))?;
        Ok(Self {
            backing,
            machine: self.machine,
            generation,
            shared: self.shared.clone(),
            board: self.board.clone(),
            counters: self.counters.clone(),
            locals: self.locals.clone(),
            connections,
            subscribers,
            table,
            paces,
        })
    }

    pub fn summary(&self) -> Summary {
        Summary::new(&self.generation, self.table.capacity, self.table.number)
    }

    /// The statistics, for a caller that sets the gauges itself.
    pub fn stats(&self, now: u64) -> InterfaceStats {
        self.summary().stats(&self.counters, &self.board[0], now, |mark| self.reading(mark, now))
    }

    /// The plans of its generation, with these features of a whole plan.
    pub fn compile(&self, features: u32, nonce: u32) -> Compiled {
        let base = Plan {
            features,
            nonce,
            cpus: self.machine.cpus,
            generation: self.generation.number,
            subscribers: self.generation.subscriber_places() as u32,
            flows: self.table.capacity,
            table: self.table.number,
            filter_mask: Table::filter_bits(self.table.capacity) - 1,
            manual_tick: match features & feature::MANUAL_CLOCK {
                0 => 0,
                _ => self.machine.tick.unwrap_or_default().as_nanos() as u32,
            },
            ..Plan::zeroed()
        };
        plan::compile(&self.generation, self.machine, &base)
    }

    /// Readies the buckets and clocks, just before packets move here from `old`. It changes
    /// nothing that `old` uses, so the move may still be given up.
    pub fn take_over(&mut self, old: &Self, now: impl Fn() -> u64) -> Moved {
        let number = self.generation.number;
        for (_, seat) in self.generation.rules().filter(|(_, seat)| seat.tag == number) {
            clear_slot(&mut self.shared[0], seat);
        }
        let mut moved = Moved::default();
        let moves = self.subscribers.as_ptr() != old.subscribers.as_ptr();
        for key in self.generation.subscriber_keys() {
            let index = key::index(key) as usize;
            match old.subscribers.get(index).filter(|bucket| bucket.key.get() == key) {
                Some(bucket) if moves => {
                    let Fixed { key: owner, flow } = &self.subscribers[index];
                    owner.set(key);
                    flow.copy_from(&bucket.flow);
                    moved.0.push((index, [flow.passed.get(), flow.dropped.get()]));
                }
                Some(_) => {}
                None => self.subscribers[index] = Fixed { key: Word::new(key), ..Fixed::zeroed() },
            }
        }
        let clocks = Clocks { generation: &old.generation, paces: &old.paces };
        clocks.hand_over(&self.generation, &mut self.paces, &self.shared[0], self.machine, now());
        moved
    }

    /// Tidies up once packets have moved here from `old`.
    pub fn settle(&self, old: &Self, moved: Moved) {
        for (index, [passed, dropped]) in moved.0 {
            let (from, to) = (&old.subscribers[index].flow, &self.subscribers[index].flow);
            to.passed.add(from.passed.get().plus(passed.negated()));
            to.dropped.add(from.dropped.get().plus(dropped.negated()));
        }
        let holds = self.generation.holds();
        if self.table.number != old.table.number {
            // Subscribers outlast a table, and so must what its vouchers have counted for them.
            for held in old.table.vouchers.iter().flatten().map(Voucher::unsettled) {
                let bucket = self.subscribers.get(key::index(held.key()) as usize);
                if let Some(Fixed { flow, .. }) =
                    bucket.filter(|bucket| bucket.key.get() == held.key())
                {
                    held.count(flow);
                }
            }
        } else if old.generation.holds().iter().any(|(tag, hold)| holds.get(tag) != Some(hold)) {
            // The keys of rules that are gone can be evicted at once.
            for owner in self.table.owners.iter().filter(|owner| owner.key.get() != 0) {
                owner.set_hold(holds.get(&owner.tag.get()).copied().unwrap_or(0), false);
            }
        }
    }
}

/// The counts of the subscribers that were copied to a larger array, as they were copied.
#[derive(Default)]
pub struct Moved(Vec<(usize, [shaper_common::state::Tally; 2])>);

fn tracks_connections(rule: &Rule) -> bool {
    rule.limit.as_ref().is_some_and(|limit| {
        let watched = limit.follow.as_ref().and_then(|follow| match follow.source {
            Source::Yield { above, .. } => Some(above.kind()),
            Source::Gauge { .. } => None,
        });
        limit.kind() == Kind::Connections || watched == Some(Kind::Connections)
    })
}

fn clear_slot(shared: &mut Shared, seat: &Seat) {
    shared.rules[seat.slot as usize] = Zeroable::zeroed();
    for total in Way::ALL.map(|way| seat.total(way)) {
        shared.shares[key::index(total) as usize / 2] = Zeroable::zeroed();
        for key in [total, key::strangers(total)] {
            shared.totals[key::index(key) as usize] =
                Fixed { key: Word::new(key), ..Fixed::zeroed() };
        }
    }
}
