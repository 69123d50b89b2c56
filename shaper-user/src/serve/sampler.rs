//! Reads each gauge that a rule in force uses, and turns the rule's dial.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{self, MissedTickBehavior},
};

use crate::{
    gauge::{self, Gauge},
    kernel::{self, GaugeDial, Session},
    rules::GaugeSpec,
    views::text::escaped,
};

const PERIOD: Duration = Duration::from_millis(150);

/// A file that is being rewritten is empty for a moment, which is not worth a line in the log.
const FAILURES_TO_WARN: u32 = 3;

struct Source {
    /// Absent while a thread is reading it, so that a stuck gauge ties up only one.
    gauge: Option<Box<dyn Gauge>>,
    failures: u32,
}

/// What a thread comes back with.
enum Done {
    Read(GaugeSpec, Box<dyn Gauge>, Result<f64>),
    Found(Result<Dials>),
}

#[derive(Default)]
struct Dials {
    /// The [`kernel::stamp`] of the rules that they belong to.
    stamp: Option<u64>,
    all: Vec<GaugeDial>,
}

#[derive(Default)]
pub(super) struct Sampler {
    sources: HashMap<GaugeSpec, Source>,
    dials: Dials,
    threads: JoinSet<Done>,
    searching: bool,
    search_failed: bool,
}

impl Sampler {
    pub fn new(custom: HashMap<GaugeSpec, Box<dyn Gauge>>) -> Self {
        let sources = custom.into_iter().map(|(spec, gauge)| (spec, Source::new(gauge)));
        Self { sources: sources.collect(), ..Self::default() }
    }

    pub async fn run(mut self, mut links: watch::Receiver<()>) -> Infallible {
        let mut ticks = time::interval(PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = ticks.tick() => {
                    self.follow_rules(&mut links);
                    self.start_readings();
                }
                Some(done) = self.threads.join_next() => match done {
                    Ok(Done::Read(spec, gauge, reading)) => self.take_reading(&spec, gauge, reading),
                    Ok(Done::Found(dials)) => self.take_dials(dials),
                    Err(error) => std::panic::resume_unwind(error.into_panic()),
                },
            }
        }
    }

    /// The old dials stay in use meanwhile, as the search waits for any change in progress.
    fn follow_rules(&mut self, links: &mut watch::Receiver<()>) {
        // An interface takes its rules with it when it goes, and the stamp does not change.
        let moved = links.has_changed().unwrap_or(false);
        if !self.searching
            && (moved || self.search_failed || kernel::stamp().ok() != self.dials.stamp)
        {
            links.mark_unchanged();
            self.searching = true;
            self.threads.spawn_blocking(|| Done::Found(find_dials()));
        }
    }

    fn take_dials(&mut self, found: Result<Dials>) {
        let warned = std::mem::replace(&mut self.search_failed, found.is_err());
        self.searching = false;
        match found {
            Ok(dials) => self.dials = dials,
            Err(error) if !warned => log::warn!("cannot look for gauge rules: {error:#}"),
            Err(_) => {}
        }
        self.start_readings();
    }

    fn start_readings(&mut self) {
        let wanted: HashSet<_> = self.dials.all.iter().map(|dial| &dial.gauge).collect();
        self.sources.retain(|spec, source| {
            wanted.contains(spec) || source.gauge.is_none() || matches!(spec, GaugeSpec::Custom(_))
        });
        for spec in wanted.into_iter().cloned() {
            let source = self.sources.entry(spec.clone());
            let source = source.or_insert_with(|| Source::new(gauge::built_in(&spec)));
            if let Some(mut gauge) = source.gauge.take() {
                self.threads.spawn_blocking(move || {
                    let reading = read(gauge.as_mut());
                    Done::Read(spec, gauge, reading)
                });
            }
        }
    }

    fn take_reading(&mut self, spec: &GaugeSpec, gauge: Box<dyn Gauge>, reading: Result<f64>) {
        let Some(source) = self.sources.get_mut(spec) else { return };
        source.gauge = Some(gauge);
        let dials = self.dials.all.iter_mut().filter(|dial| dial.gauge == *spec);
        let turned = reading
            .and_then(|reading| dials.map(|dial| dial.set(reading)).fold(Ok(()), Result::and));
        let name = || escaped(&spec.to_string()).into_owned();
        match turned {
            Ok(()) if std::mem::take(&mut source.failures) >= FAILURES_TO_WARN => {
                log::info!("gauge {} works again", name());
            }
            Ok(()) => {}
            Err(error) => {
                source.failures = source.failures.saturating_add(1);
                if source.failures == FAILURES_TO_WARN {
                    let cause = format!("{error:#}");
                    log::warn!("gauge {}: {}; its rules keep their rate", name(), escaped(&cause));
                }
            }
        }
    }
}

impl Source {
    fn new(gauge: Box<dyn Gauge>) -> Self {
        Self { gauge: Some(gauge), failures: 0 }
    }
}

fn read(gauge: &mut dyn Gauge) -> Result<f64> {
    let reading = catch_unwind(AssertUnwindSafe(|| gauge.read()));
    let reading = reading.map_err(|_| anyhow!("it panicked"))??;
    ensure!(reading.is_finite(), "it read {reading}");
    Ok(reading)
}

fn find_dials() -> Result<Dials> {
    let mut session = Session::open()?;
    let mut dials = Dials { stamp: Some(kernel::stamp()?), all: Vec::new() };
    for link in session.links()? {
        match session.gauges(&link) {
            Ok(found) => dials.all.extend(found),
            Err(error) => log::warn!("no gauges are driven on {}: {error:#}", escaped(&link.name)),
        }
    }
    Ok(dials)
}
