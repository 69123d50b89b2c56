//! Puts new limits in force.

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use shaper_common::plan::feature;

use super::{
    Serving, Session, host,
    live::{Live, Program},
    loader::{Entry, Loader, log_feature},
    maps::{Map, name},
    record::{Notice, Record},
    run_dir,
    shape::Shape,
    sys,
};
use crate::{
    net::{Found, Hooks, Link, Needs, NoNativeXdp},
    plan::Way,
    rules::{HookChoice, Limits, Rule, Source, quoted},
    snapshot::Hook,
    store::{Backing, Moved, Store},
};

pub struct Installed {
    /// The ingress hook, or `Tc` with egress rules alone.
    pub hook: Hook,
    /// Why `auto` did not take XDP.
    pub why: Option<String>,
}

/// When the earlier rules come back.
#[derive(Clone, Copy)]
pub enum TrialEnd {
    After(Duration),
    /// At the end of the trial that is running.
    Unchanged,
}

/// One side of a swap.
#[derive(Default)]
struct Side {
    programs: Hooks<Program>,
    needs: Needs,
}

impl Side {
    fn fds(&self) -> Hooks<BorrowedFd<'_>> {
        self.programs.filter_map(|program| Some(program.as_fd()))
    }
}

/// A change of programs on one interface, which can still be taken back.
struct Swap<'a> {
    link: &'a Link,
    old: Side,
    new: Side,
    found: Option<Found>,
    /// The new store, the old, and what is left to do once the swap is final.
    stores: Option<(Store, Store, Moved)>,
}

impl Session {
    /// Puts limits in force on all of the interfaces or none. Limits with no rules detach.
    pub fn install(
        &mut self,
        changes: &[(Link, Limits)],
        trial: Option<TrialEnd>,
    ) -> Result<Vec<Installed>> {
        self.lock.announce_change()?;
        let mut swaps = Vec::new();
        let installed: Result<Vec<_>> = changes
            .iter()
            .map(|(link, limits)| match self.swap(link, limits, trial, &mut swaps) {
                Err(error) if changes.len() > 1 => {
                    Err(error.context(link.name.escape_debug().to_string()))
                }
                result => result,
            })
            .collect();

        let mut retired = Vec::new();
        for Swap { link, mut old, mut new, found, stores } in swaps {
            if installed.is_err() {
                if new.programs.iter().next().is_some() || old.programs.iter().next().is_some() {
                    warn(self.net.switch(link, new.fds(), old.fds()));
                }
                std::mem::swap(&mut old, &mut new);
            } else if let Some((store, earlier, moved)) = stores {
                store.settle(&earlier, moved);
            }
            retired.extend(old.programs.iter().map(|program| program.id));
            warn(self.tidy(link, &new, found.as_ref()));
        }
        warn(self.net.sweep());
        run_dir::sweep(&retired);
        installed
    }

    fn tidy(&mut self, link: &Link, side: &Side, found: Option<&Found>) -> Result<()> {
        match side.programs.iter().next() {
            Some(_) => self.net.tidy(link, &side.needs, found),
            None => self.net.restore(link, found),
        }
    }

    /// Changes one interface and adds the swap to `swaps`, or fails and leaves it as it was.
    fn swap<'a>(
        &mut self,
        link: &'a Link,
        limits: &Limits,
        trial: Option<TrialEnd>,
        swaps: &mut Vec<Swap<'a>>,
    ) -> Result<Installed> {
        let mut live = self.live(link)?;
        let record = live.record();
        let shape = record
            .and_then(|record| Some(record.placing.as_ref()?.shape.clone()))
            .unwrap_or_default();
        let found = record.map(|record| record.kept.found.clone());
        self.check_gauges(limits, record)?;
        // A trial of no rules needs a program only if there are rules to come back.
        let returning =
            record.and_then(|record| record.kept.limits.last()).filter(|_| trial.is_some());
        let is_empty =
            limits.rules.is_empty() && returning.is_none_or(|limits| limits.rules.is_empty());

        let old = Side { programs: std::mem::take(&mut live.programs), needs: shape.needs };
        let mut swap = Swap { link, old, new: Side::default(), found, stores: None };
        let result = if is_empty {
            self.net
                .switch(link, swap.old.fds(), Hooks::default())
                .map(|()| Installed { hook: Hook::Tc, why: None })
        } else {
            self.replace(&mut swap, &live, limits, trial, shape.driver_refusal)
        };
        match result {
            Ok(_) => swaps.push(swap),
            Err(_) => {
                run_dir::sweep(&Vec::from_iter(swap.new.programs.iter().map(|program| program.id)));
                warn(self.tidy(link, &swap.old, swap.found.as_ref()));
            }
        }
        result
    }

    /// Without `serve`, a gauge rule may stay as it is, but none may be added or changed.
    fn check_gauges(&self, limits: &Limits, record: Option<&Record>) -> Result<()> {
        fn gauge(rule: &Rule) -> Option<&Source> {
            let source = &rule.limit.as_ref()?.follow.as_ref()?.source;
            matches!(source, Source::Gauge { .. }).then_some(source)
        }
        let known = || {
            record.iter().flat_map(|record| &record.kept.limits).flat_map(|limits| &limits.rules)
        };
        let is_new = |rule: &&Rule| {
            gauge(rule).is_some()
                && !known().any(|old| old.name == rule.name && gauge(old) == gauge(rule))
        };
        match limits.rules.iter().find(is_new) {
            Some(rule) if Serving::try_claim(&self.lock)?.is_some() => {
                bail!(
                    "rule {} has a gauge, which nothing would read: start `shaper serve` first",
                    quoted(&rule.name)
                )
            }
            _ => Ok(()),
        }
    }

    fn replace(
        &mut self,
        swap: &mut Swap<'_>,
        live: &Live,
        limits: &Limits,
        trial: Option<TrialEnd>,
        driver_refusal: Option<String>,
    ) -> Result<Installed> {
        let (link, random) = (swap.link, &mut host::random()?);
        let old = match live.store()? {
            Some(store) => store,
            None => adopt(live.record(), random)?,
        };
        let now = host::now();
        let trial_end = trial.and_then(|trial| match trial {
            TrialEnd::After(time) => Some(now + time.as_nanos() as u64),
            TrialEnd::Unchanged => Some(live.record()?.kept.trial_end?.max(now)),
        });
        let mut store = old.next(limits, now, trial_end, random)?;
        let compiled = store
            .compile(log_feature() | if link.ethernet { 0 } else { feature::BARE }, random.u32(..));
        let lookup = Loader::lookup(&compiled.lookup)?;
        let stranger = live.stranger.as_ref().map(|program| {
            format!(
                "{} has another XDP program, {} (id {})",
                link.name,
                quoted(&program.name),
                program.id
            )
        });

        let mut driver_refusal = driver_refusal.filter(|_| limits.hook == HookChoice::Auto);
        loop {
            let all: Vec<_> =
                store.generation.rosters.iter().map(|roster| &roster.limits).collect();
            let (mut shape, why) =
                Shape::choose(link, &all, stranger.clone().or(driver_refusal.clone()))?;
            shape.driver_refusal = driver_refusal.clone();
            self.net.check(link, &shape.needs)?;

            let loader = match &mut self.loader {
                Some(loader) => loader,
                none => none.insert(Loader::new()?),
            };
            let load = |wanted: bool, entry, way: Way| {
                let load = || {
                    Program::new(loader.load(
                        entry,
                        &compiled.plans[way as usize],
                        &lookup,
                        &store,
                    )?)
                };
                wanted.then(load).transpose()
            };
            let programs = Hooks {
                xdp: load(shape.xdp, Entry::Xdp, Way::Ingress)?,
                ingress: load(shape.needs.tc_ingress, Entry::Tc, Way::Ingress)?,
                egress: load(shape.needs.tc_egress, Entry::Tc, Way::Egress)?,
                redirect: load(shape.needs.ingress_queue.is_some(), Entry::Redirect, Way::Ingress)?,
            };
            swap.new = Side { programs, needs: shape.needs };
            let found =
                swap.found.insert(self.net.prepare(link, &shape.needs, swap.found.as_ref())?.found);
            label(&swap.new.programs, &store, &shape, found)?;

            let moved = store.take_over(&old, host::now);
            match self.net.switch(link, swap.old.fds(), swap.new.fds()) {
                Ok(()) => {
                    swap.stores = Some((store, old, moved));
                    return Ok(Installed { hook: shape.hook(), why });
                }
                Err(error) => match error.downcast_ref::<NoNativeXdp>() {
                    Some(refusal) if shape.xdp => driver_refusal = Some(refusal.0.clone()),
                    _ => return Err(error),
                },
            }
        }
    }
}

/// New state, for an interface that has none or whose state this release cannot use.
fn adopt(record: Option<&Record>, random: &mut fastrand::Rng) -> Result<Store> {
    let mut store = Store::new(Backing::Kernel, host::machine()?, random)?;
    let Some(record) = record else { return Ok(store) };
    store.generation.number = record.kept.number;
    // The rules that were last kept, which a trial must fall back to.
    let kept = record.kept.limits.last().context("the record has no rules")?;
    let mut next = store.next(kept, host::now(), None, random)?;
    next.take_over(&store, host::now);
    Ok(next)
}

/// Makes each program carry the record and the notice, and publishes what any user may read.
fn label(programs: &Hooks<Program>, store: &Store, shape: &Shape, found: &Found) -> Result<()> {
    let notice =
        Notice { number: store.generation.number, shape: shape.clone(), summary: store.summary() };
    let record = Map::constant(name::RECORD, &Record::new(store, shape, found).encode()?)?;
    let notice = Map::constant(name::SUMMARY, &notice.encode()?)?;
    let (counters, board) =
        store.counters.map().zip(store.board.map()).context("the state is not in the kernel")?;
    for program in programs.iter() {
        for map in [&record, &notice] {
            sys::bind(program.as_fd(), map.as_fd())
                .context("cannot store the rules with the program")?;
        }
        let public = [(name::COUNTERS, counters), (name::BOARD, board), (name::SUMMARY, &notice)];
        if let Err(error) = run_dir::publish(program.id, &public) {
            log::debug!("only root can read the counters: {error:#}");
        }
    }
    Ok(())
}

/// For a step that follows the outcome, and so cannot change it.
fn warn(result: Result<()>) {
    if let Err(error) = result {
        log::warn!("{error:#}");
    }
}
