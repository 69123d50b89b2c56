//! The privileged half of the screen: which keys are the busiest, and why rules refuse.

use std::{
    collections::HashMap,
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

use rustix::time::{ClockId, clock_gettime};

use super::Message;
use crate::{
    kernel::{self, Events, Pick},
    snapshot::{Flow, Key, Traffic},
};

/// The kernel ranks keys by their totals and the screen by their present rates, so ask for many
/// more than fit.
const CANDIDATES: usize = 400;

/// A scan is followed by a rest this many times its CPU time, which holds scanning to 0.8% of a
/// core at any size of table.
const REST: u32 = 125;

/// Sampling of refusals stops unless they are collected every second.
const COLLECT: Duration = Duration::from_millis(800);

/// An interface, and one of its rules or all.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Target {
    pub interface: String,
    pub rule: Option<String>,
}

pub(super) enum Report {
    Flows(Target, Result<Scan, String>),
    /// The latest reason of each rule of this interface that has refused since the last report.
    Reasons(String, HashMap<String, &'static str>),
}

pub(super) struct Scan {
    /// Each key, with its counters at the scan before if it was among the busiest then.
    pub flows: Vec<(Flow, Option<Traffic>)>,
    /// The time since that scan.
    pub seconds: f64,
}

pub(super) struct Scout {
    target: Option<Target>,
    orders: Sender<Option<Target>>,
}

impl Scout {
    pub fn start(interval: Duration, reports: Sender<Message>) -> Self {
        let (orders, inbox) = mpsc::channel();
        thread::spawn(move || work(interval, &inbox, &reports));
        Self { target: None, orders }
    }

    pub fn look_at(&mut self, target: Option<Target>) {
        if self.target != target {
            self.target.clone_from(&target);
            let _ = self.orders.send(target);
        }
    }
}

fn work(interval: Duration, orders: &Receiver<Option<Target>>, reports: &Sender<Message>) {
    let mut watch: Option<Watch> = None;
    loop {
        let next = watch.as_ref().map(|watch| watch.due.saturating_duration_since(Instant::now()));
        match orders.recv_timeout(next.map_or(Duration::MAX, |next| next.min(COLLECT))) {
            Ok(target) => watch = orders.try_iter().last().unwrap_or(target).map(Watch::new),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let Some(watch) = &mut watch else { continue };
        for report in [watch.scan(interval), watch.reasons()].into_iter().flatten() {
            let _ = reports.send(Message::Scouted(report));
        }
    }
}

struct Watch {
    target: Target,
    events: Option<Events>,
    due: Instant,
    last: Option<(Instant, Vec<Flow>)>,
}

impl Watch {
    fn new(target: Target) -> Self {
        // What stops this also stops the scan, whose error the screen shows.
        let events = Events::open(Some(&target.interface)).ok();
        Self { target, events, due: Instant::now(), last: None }
    }

    fn reasons(&mut self) -> Option<Report> {
        let events = self.events.as_mut()?.poll(Duration::ZERO).ok()?;
        let reasons: HashMap<_, _> = events.into_iter().map(|e| (e.rule, e.reason)).collect();
        (!reasons.is_empty()).then(|| Report::Reasons(self.target.interface.clone(), reasons))
    }

    fn scan(&mut self, interval: Duration) -> Option<Report> {
        let (now, cpu) = (Instant::now(), cpu_time());
        if now < self.due {
            return None;
        }
        let Target { interface, rule } = &self.target;
        let found = kernel::flows(interface, rule.as_deref(), Pick::Top(CANDIDATES));
        // Rates need two scans, so the second comes without a rest.
        let rest = if self.last.is_some() { (cpu_time() - cpu) * REST } else { Duration::ZERO };
        self.due = Instant::now() + interval.max(rest);
        let scan =
            found.map(|flows| self.compare(now, flows)).map_err(|error| format!("{error:#}"));
        Some(Report::Flows(self.target.clone(), scan))
    }

    fn compare(&mut self, now: Instant, flows: Vec<Flow>) -> Scan {
        let (then, earlier) = self.last.replace((now, flows.clone())).unwrap_or((now, Vec::new()));
        let earlier: HashMap<_, _> =
            earlier.iter().map(|f| ((&f.rule, &f.direction, &f.key), f.traffic)).collect();
        // A rule's shared bucket is on the screen already, as the rule.
        let paired = flows.into_iter().filter(|flow| flow.key != Key::default()).map(|flow| {
            let before = earlier.get(&(&flow.rule, &flow.direction, &flow.key)).copied();
            (flow, before)
        });
        Scan { flows: paired.collect(), seconds: (now - then).as_secs_f64() }
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
