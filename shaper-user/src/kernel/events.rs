//! Reads the samples of refusals, and the programs' diagnostics.

use std::{
    collections::HashMap,
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use aya_log::EbpfLogger;
use shaper_common::{
    SECOND,
    decide::Outcome,
    events::{self, RING_LENGTH},
};

use super::{host, live::Live, loader::log_feature};
use crate::{
    net::{Hooks, Net},
    plan::Way,
    snapshot::Event,
    store::{self, Store},
};

/// Sampling goes on for this long after the last poll.
const PATIENCE: u64 = 3 * SECOND;
const PAUSE: Duration = Duration::from_millis(25);
const SEARCH_EVERY: Duration = Duration::from_millis(250);

/// Sampled refusals. It follows changes of rules.
pub struct Events {
    net: Net,
    interface: Option<String>,
    /// By the index of the interface.
    sources: HashMap<u32, Source>,
    searched: Instant,
}

struct Source {
    interface: String,
    programs: Hooks<u32>,
    store: Store,
    /// The id of the map that has the ring, and the number of the next event in it.
    ring: u32,
    next: u64,
    loggers: Vec<EbpfLogger<&'static dyn log::Log>>,
}

impl Events {
    pub fn open(interface: Option<&str>) -> Result<Self> {
        host::check()?;
        let mut net = Net::open()?;
        let interface = interface.map(|name| net.link(name)).transpose()?.map(|link| link.name);
        let mut events = Self { net, interface, sources: HashMap::new(), searched: Instant::now() };
        events.search()?;
        Ok(events)
    }

    /// Waits up to `timeout` for events. Call it at least once a second, or sampling stops.
    pub fn poll(&mut self, timeout: Duration) -> Result<Vec<Event>> {
        let deadline = Instant::now() + timeout;
        loop {
            if self.searched.elapsed() >= SEARCH_EVERY {
                self.search()?;
            }
            let mut events: Vec<_> = self.sources.values_mut().flat_map(Source::read).collect();
            let left = deadline.saturating_duration_since(Instant::now());
            if !events.is_empty() || left.is_zero() {
                events.sort_by_key(|event| event.time);
                return Ok(events);
            }
            thread::sleep(left.min(PAUSE));
        }
    }

    /// Finds the interfaces with rules, and opens those whose programs are new.
    fn search(&mut self) -> Result<()> {
        self.searched = Instant::now();
        let mut earlier = std::mem::take(&mut self.sources);
        let links = self.net.links()?;
        for link in links
            .into_iter()
            .filter(|link| self.interface.as_ref().is_none_or(|name| *name == link.name))
        {
            let (programs, old) = (self.net.attached(&link)?, earlier.remove(&link.index));
            let source = match old {
                Some(old) if old.programs == programs => Source { interface: link.name, ..old },
                old => {
                    let live = Live::find(&mut self.net, &link)?;
                    let Some(store) = live.store()? else { continue };
                    let ring = store.shared.map().map_or(Ok(0), |map| map.id())?;
                    let resumed = old.filter(|old| old.ring == ring).map(|old| old.next);
                    let next = resumed.unwrap_or(store.shared().events.written.get());
                    let logged = live.current.iter().filter(|_| log_feature() != 0);
                    let loggers =
                        logged.filter_map(|&id| EbpfLogger::init_from_id(id).ok()).collect();
                    Source { interface: link.name, programs, store, ring, next, loggers }
                }
            };
            source.listen();
            self.sources.insert(link.index, source);
        }
        Ok(())
    }
}

impl Source {
    fn listen(&self) {
        self.store.shared().listening.set(host::now() + PATIENCE);
    }

    fn read(&mut self) -> Vec<Event> {
        self.loggers.iter_mut().for_each(EbpfLogger::flush);
        let ring = &self.store.shared().events;
        let written = ring.written.get();
        self.next = self.next.max(written.saturating_sub(RING_LENGTH as u64 / 2));
        let samples: Vec<_> = (self.next..written).map_while(|number| ring.read(number)).collect();
        self.next += samples.len() as u64;
        samples.iter().filter_map(|sample| self.describe(sample)).collect()
    }

    /// `None` if its rule is gone.
    fn describe(&self, sample: &events::Event) -> Option<Event> {
        let generation = &self.store.generation;
        let mut rules = generation.rosters[generation.active(sample.time)].rules();
        let (rule, seat) = rules.find(|(_, seat)| seat.slot == u32::from(sample.slot))?;
        let (limit, way) = (rule.limit.as_ref()?, Way::ALL[usize::from(sample.way & 1)]);
        let row = seat.subscribers[way as usize].iter().position(|&key| key == sample.key);
        let (proto, ports) = store::transport(&sample.tuple);
        Some(Event {
            time: SystemTime::now() - Duration::from_nanos(host::now().saturating_sub(sample.time)),
            interface: self.interface.clone(),
            direction: way.word(),
            rule: rule.name.clone(),
            reason: Outcome(sample.outcome.into()).reason(),
            observed: limit.observe,
            subscriber: row
                .zip(limit.table.as_ref())
                .map(|(row, table)| table.subscribers[row].name.clone()),
            addresses: store::addresses(&sample.tuple),
            proto,
            ports,
            bytes: sample.bytes,
        })
    }
}
