//! Finds shaper's programs on an interface, and opens their rules and state.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use anyhow::{Context, Result, bail};

use super::{
    host,
    loader::Entry,
    maps::{Map, name},
    record::Record,
    sys,
};
use crate::{
    net::{Hooks, Link, Net},
    rules::quoted,
    snapshot::Flow,
    store::{Backing, Pick, Region, Store, Table},
};

impl<T> Hooks<T> {
    pub(super) fn as_array(&self) -> [Option<&T>; 4] {
        [&self.xdp, &self.ingress, &self.egress, &self.redirect].map(Option::as_ref)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.as_array().into_iter().flatten()
    }

    pub(super) fn try_map<'a, U>(
        &'a self,
        mut f: impl FnMut(&'a T) -> Result<Option<U>>,
    ) -> Result<Hooks<U>> {
        let [xdp, ingress, egress, redirect] =
            self.as_array().map(|hook| hook.map_or(Ok(None), &mut f));
        Ok(Hooks { xdp: xdp?, ingress: ingress?, egress: egress?, redirect: redirect? })
    }

    pub(super) fn filter_map<'a, U>(&'a self, mut f: impl FnMut(&'a T) -> Option<U>) -> Hooks<U> {
        let [xdp, ingress, egress, redirect] = self.as_array().map(|hook| hook.and_then(&mut f));
        Hooks { xdp, ingress, egress, redirect }
    }
}

pub struct Program {
    pub id: u32,
    pub name: String,
    fd: OwnedFd,
    maps: Vec<u32>,
}

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Program {
    pub fn new(fd: OwnedFd) -> Result<Self> {
        let sys::ProgramInfo { id, name, maps, .. } = sys::program_info(fd.as_fd())?;
        Ok(Self { id, name, fd, maps })
    }

    /// `None` if it is gone.
    pub fn open(id: u32) -> Result<Option<Self>> {
        match sys::open_program(id) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            result => Self::new(result.with_context(|| format!("cannot open BPF program {id}"))?)
                .map(Some),
        }
    }

    pub fn is_shapers(&self) -> bool {
        [Entry::Xdp, Entry::Tc, Entry::Redirect].iter().any(|entry| entry.name() == self.name)
    }

    pub fn maps(&self) -> Result<Maps> {
        Ok(Maps(self.maps.iter().map(|&id| Map::by_id(id)).collect::<Result<_>>()?))
    }
}

/// The maps of a program, by name.
pub struct Maps(HashMap<String, Map>);

impl Maps {
    pub fn get(&self, name: &str) -> Result<Map> {
        self.0.get(name).cloned().with_context(|| format!("the program has no map {name}"))
    }
}

/// What is on an interface now.
#[derive(Default)]
pub struct Live {
    pub programs: Hooks<Program>,
    /// Another tool's XDP program.
    pub stranger: Option<Program>,
    /// The newest record, and the maps of a program that carries it.
    newest: Option<(Record, Maps)>,
    /// The programs that carry it.
    pub current: Hooks<u32>,
}

impl Live {
    pub fn find(net: &mut Net, link: &Link) -> Result<Self> {
        let mut programs = Self::programs(net, link)?;
        let stranger = programs.xdp.take_if(|program| !program.is_shapers());
        let (mut records, mut numbers) = (HashMap::<u32, Vec<u8>>::new(), HashMap::new());
        let mut newest = None;
        for program in programs.iter() {
            let maps = program.maps()?;
            let record = maps.get(name::RECORD)?;
            let id = record.id()?;
            if let std::collections::hash_map::Entry::Vacant(entry) = records.entry(id) {
                entry.insert(record.value()?);
            }
            let number = Record::number(&records[&id]);
            numbers.insert(program.id, number);
            if newest.as_ref().is_none_or(|&(best, _, _)| number > best) {
                newest = Some((number, id, maps));
            }
        }
        let Some((number, id, maps)) = newest else {
            return Ok(Self { stranger, ..Self::default() });
        };
        let record = Record::decode(&records[&id])
            .with_context(|| format!("cannot read the rules of {}", link.name))?;
        let current =
            programs.filter_map(|program| (numbers[&program.id] == number).then_some(program.id));
        Ok(Self { programs, stranger, newest: Some((record, maps)), current })
    }

    /// A reader that holds no lock may find that a program has just been replaced.
    fn programs(net: &mut Net, link: &Link) -> Result<Hooks<Program>> {
        for _ in 0..100 {
            let ids = net.attached(link)?;
            let programs = ids.try_map(|&id| Program::open(id))?;
            if programs.iter().count() == ids.iter().count() || net.link_at(link.index)?.is_none() {
                return Ok(programs);
            }
        }
        bail!("the programs of {} keep changing", link.name)
    }

    pub fn record(&self) -> Option<&Record> {
        self.newest.as_ref().map(|(record, _)| record)
    }

    /// The state of the newest programs, unless it is of another layout.
    pub fn store(&self) -> Result<Option<Store>> {
        let Some((record, maps)) = &self.newest else { return Ok(None) };
        let (Some(generation), Some(placing)) = (record.generation(), &record.placing) else {
            return Ok(None);
        };
        Ok(Some(Store {
            backing: Backing::Kernel,
            machine: host::machine()?,
            generation,
            shared: Region::of(maps.get(name::SHARED)?, true)?,
            board: Region::of(maps.get(name::BOARD)?, false)?,
            counters: Region::of(maps.get(name::COUNTERS)?, false)?,
            locals: Region::of(maps.get(name::LOCALS)?, true)?,
            connections: Region::of(maps.get(name::CONNECTIONS)?, true)?,
            subscribers: Region::of(maps.get(name::SUBSCRIBERS)?, true)?,
            paces: Region::of(maps.get(name::PACES)?, true)?,
            table: Table {
                capacity: placing.table.0,
                number: placing.table.1,
                owners: Region::of(maps.get(name::OWNERS)?, true)?,
                vouchers: Region::of(maps.get(name::VOUCHERS)?, true)?,
                filter: Region::of(maps.get(name::FILTER)?, true)?,
                flows: Some(maps.get(name::FLOWS)?),
            },
        }))
    }
}

impl Store {
    pub(super) fn kernel_flows(
        &self,
        rule: Option<&str>,
        pick: Pick,
        now: u64,
    ) -> Result<Vec<Flow>> {
        self.flows(rule, pick, now, |visit| {
            self.table.flows.iter().try_for_each(|map| map.each_flow(visit))
        })
    }
}

/// The buckets of an interface's rules, or of one of them.
pub fn flows(interface: &str, rule: Option<&str>, pick: Pick) -> Result<Vec<Flow>> {
    host::check()?;
    let mut net = Net::open()?;
    let link = net.link(interface)?;
    let (live, now) = (Live::find(&mut net, &link)?, host::now());
    let rules = live.record().map(|record| &record.kept.limits[record.active(now)].rules);
    let Some(rules) = rules.filter(|rules| !rules.is_empty()) else {
        bail!("{} has no rules; `shaper attach` adds one", link.name)
    };
    if let Some(name) = rule.filter(|&name| rules.iter().all(|rule| rule.name != name)) {
        let names: Vec<_> = rules.iter().map(|rule| quoted(&rule.name)).collect();
        bail!("{} has no rule {}; it has {}", link.name, quoted(name), names.join(", "));
    }
    let store = live
        .store()?
        .context("another version of shaper attached the rules; run `shaper upgrade`")?;
    store.kernel_flows(rule, pick, now)
}
