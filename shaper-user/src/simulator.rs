//! The kernel's pipeline, run in this process on a clock that the caller gives.

use std::cell::RefCell;

use anyhow::Result;
use foldhash::HashMap;
use shaper_common::{
    SECOND, charge,
    connection::Group,
    control,
    env::{Env, Step},
    machine::Word,
    pace::Pace,
    packet::{Frame, Header, NO_VLAN, Packet, family},
    parse, pipeline,
    plan::Plan,
    reply,
    state::{self, Board, Counters, Fixed, Local, Shared},
    table::Owner,
    voucher::Book,
};

pub use crate::plan::Way;
use crate::{
    plan::{Compiled, Machine},
    rules::Limits,
    snapshot::{Flow, Hook, InterfaceStats},
    store::{Backing, Pick, Region, Store},
};

/// When the rules come into force, on the pipeline's clock, for which 0 means never.
const START: u64 = 1000 * SECOND;

pub struct Simulator {
    store: Store,
    compiled: Compiled,
    table: Table,
    local: Region<Local>,
    counters: Region<Counters>,
    /// The caller's time of the first packet.
    origin: Option<u64>,
    now: u64,
    /// Every packet has a tick of its own.
    tick: u32,
}

/// What a frame starts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Ethernet,
    /// An IP header of either version.
    Ip,
    /// The payload of this EtherType.
    EtherType(u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass {
        delay_ns: u64,
    },
    /// `rule` is an index into the rules of the limits.
    Drop {
        rule: usize,
        reason: &'static str,
    },
}

impl Simulator {
    pub fn new(limits: &Limits) -> Result<Self> {
        // A fixed seed, so that a replay can be repeated.
        let random = &mut fastrand::Rng::with_seed(1);
        let empty = Store::new(Backing::Process, Machine { cpus: 1, tick: None }, random)?;
        let mut store = empty.next(limits, START, None, random)?;
        store.take_over(&empty, || START);
        let buckets =
            Region::new(Backing::Process, "the flow table", store.table.capacity as usize)?;
        Ok(Self {
            compiled: store.compile(0, 0),
            table: Table { buckets, places: RefCell::default(), free: RefCell::default() },
            local: store.locals.clone(),
            counters: store.counters.clone(),
            store,
            origin: None,
            now: START,
            tick: 0,
        })
    }

    /// Decides on a packet that is charged `length` bytes, of which `frame` holds the first. The
    /// rules come into force at the time of the first packet, and time never steps back.
    pub fn offer(
        &mut self,
        time_ns: u64,
        way: Way,
        framing: Framing,
        frame: &[u8],
        length: u32,
    ) -> Verdict {
        let origin = *self.origin.get_or_insert(time_ns);
        self.now = self.now.max(START + time_ns.saturating_sub(origin).min(1 << 61));
        self.tick = self.tick.wrapping_add(1);
        let plan = &self.compiled.plans[way as usize];
        let Self { store, table, now, tick, .. } = self;
        let env =
            Process { store, plan, lookup: &self.compiled.lookup, table, now: *now, tick: *tick };
        // No real packet is longer, and costs are 32 bits.
        let frame = Captured { bytes: frame, framing, length: length.clamp(1, 1 << 24) };
        match pipeline::run(&env, &frame, &mut self.local[0], &mut self.counters[0]) {
            pipeline::Verdict::Pass => Verdict::Pass { delay_ns: 0 },
            pipeline::Verdict::Queue(time) => Verdict::Pass { delay_ns: time - *now },
            pipeline::Verdict::Drop(refusal) | pipeline::Verdict::Reply(refusal) => {
                let (slot, seats) =
                    (plan.rule(refusal.index).slot, &store.generation.rosters[0].seats);
                let rule = seats.iter().position(|seat| seat.slot == slot).unwrap_or_default();
                Verdict::Drop { rule, reason: refusal.outcome.reason() }
            }
        }
    }

    pub fn set_gauge(&mut self, rule: &str, reading: f64) -> Result<()> {
        self.store.set_gauge(rule, reading, self.now)
    }

    pub fn stats(&self) -> InterfaceStats {
        InterfaceStats { hook: Hook::Replay, ..self.store.stats(self.now) }
    }

    pub fn flows(&self, pick: Pick) -> Vec<Flow> {
        let flows = self.store.flows(None, pick, self.now, |visit| {
            let places = self.table.places.borrow();
            places.iter().for_each(|(&key, &place)| visit(key, &self.table.buckets[place]));
            Ok(())
        });
        flows.unwrap_or_default()
    }
}

/// Stands in for the kernel's hash map.
struct Table {
    buckets: Region<state::Flow>,
    places: RefCell<HashMap<u64, usize>>,
    free: RefCell<Vec<usize>>,
}

struct Process<'a> {
    store: &'a Store,
    plan: &'a Plan,
    lookup: &'a [u64],
    table: &'a Table,
    now: u64,
    tick: u32,
}

impl Env for Process<'_> {
    fn plan(&self) -> &Plan {
        self.plan
    }

    fn shared(&self) -> &Shared {
        self.store.shared()
    }

    fn board(&self) -> &Board {
        &self.store.board[0]
    }

    fn lookup(&self, index: u32) -> Option<u64> {
        self.lookup.get(index as usize).copied()
    }

    fn pace(&self, index: u32) -> Option<&Pace> {
        self.store.paces.get(index as usize)
    }

    fn subscriber(&self, index: u32) -> Option<&Fixed> {
        self.store.subscribers.get(index as usize)
    }

    fn connections(&self, index: u32) -> Option<&Group> {
        self.store.connections.get(index as usize)
    }

    fn flow(&self, key: u64) -> Option<&state::Flow> {
        self.table.places.borrow().get(&key).map(|&place| &self.table.buckets[place])
    }

    fn insert(&self, key: u64, flow: &state::Flow) -> bool {
        let mut places = self.table.places.borrow_mut();
        let place = self.table.free.borrow_mut().pop().unwrap_or(places.len());
        self.table.buckets[place].copy_from(flow);
        places.insert(key, place).is_none()
    }

    fn remove(&self, key: u64) {
        self.table.free.borrow_mut().extend(self.table.places.borrow_mut().remove(&key));
    }

    fn owner(&self, index: u32) -> Option<&Owner> {
        self.store.table.owners.get(index as usize)
    }

    fn vouchers(&self, index: u32) -> Option<&Book> {
        self.store.table.vouchers.get(index as usize)
    }

    fn filter(&self, index: u32) -> Option<&Word> {
        self.store.table.filter.get(index as usize)
    }

    fn clock(&self) -> u64 {
        self.now
    }

    fn tick(&self) -> u32 {
        self.tick
    }

    fn charge(&self, local: &mut Local, flow: &state::Flow, index: u64) -> u64 {
        charge::charge(self, local, flow, index).map_or(0, |outcome| outcome.0)
    }

    fn call(&self, step: Step, local: &mut Local, a: u64, b: u64) -> u64 {
        step.perform(self, local, a, b)
    }
}

struct Captured<'a> {
    bytes: &'a [u8],
    framing: Framing,
    length: u32,
}

impl<E: Env> Frame<E> for Captured<'_> {
    fn header<T: Header>(&self, offset: usize) -> Option<&T> {
        let bytes = self
            .bytes
            .get(offset..offset + size_of::<T>())
            .filter(|_| offset <= parse::FARTHEST)?;
        // SAFETY: there are enough bytes, and any bytes at any alignment are a `T`.
        Some(unsafe { &*bytes.as_ptr().cast() })
    }

    fn bare(&self) -> Option<u16> {
        match self.framing {
            Framing::Ethernet => None,
            Framing::Ip => {
                Some(self.bytes.first().copied().and_then(parse::ip_version).unwrap_or(!1))
            }
            Framing::EtherType(kind) => Some(kind.to_be()),
        }
    }

    fn stripped_vlan(&self) -> u16 {
        NO_VLAN
    }

    fn measure(&self, packet: &mut Packet, _: u32) {
        packet.set_length(self.length);
    }

    fn dissect(&self, env: &E, local: &mut Local) -> u64 {
        control::code(parse::thorough(env, self, &mut local.packet))
    }

    fn reply(&self, env: &E, local: &mut Local) -> bool {
        reply::compose(env, self, local).is_some()
    }

    fn mark(&self, packet: &Packet) -> bool {
        let class = self.bytes.get(usize::from(packet.network) + 1).copied().unwrap_or(0);
        match packet.tuple.family {
            family::V4 => class & 0x03 != 0,
            family::V6 => class & 0x30 != 0,
            _ => false,
        }
    }
}
