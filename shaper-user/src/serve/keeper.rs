//! Keeps the rule file in force: at the start, on SIGHUP, and on interfaces that appear.

use std::{collections::HashMap, convert::Infallible, path::PathBuf, time::Duration};

use anyhow::Result;
use sd_notify::NotifyState;
use tokio::{
    signal::unix::Signal,
    sync::{mpsc, watch},
    time::{self, MissedTickBehavior},
};

use super::{blocking, ready, tell_systemd};
use crate::{
    commands::apply::{Fate, Options, Report, apply},
    kernel::Session,
    net::Net,
    refuse,
    rules::Config,
    views::{metrics::ConfigHealth, text::escaped},
};

const RETRY: Duration = Duration::from_secs(5);

/// An index, a name and the alternative names, so that one made anew or renamed counts as new.
type Identity = (u32, String, Vec<String>);

/// The work is all on one thread. A reload may take hundreds of megabytes, and the allocator would
/// keep some of that for each thread that had done one.
pub(super) async fn keep(
    path: PathBuf,
    health: watch::Sender<Option<ConfigHealth>>,
    mut hangups: Signal,
    mut changes: watch::Receiver<()>,
) -> Result<Infallible> {
    let (jobs, mut inbox) = mpsc::channel::<fn(&mut Keeper)>(1);
    let worker = blocking(move || {
        let mut keeper = Keeper::start(path, health)?;
        ready();
        while let Some(job) = inbox.blocking_recv() {
            job(&mut keeper);
        }
        Ok(())
    });
    let events = async {
        let mut retries = time::interval(RETRY);
        retries.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // Events that come while the worker is busy are merged, since each source holds just one.
        while let Ok(turn) = jobs.reserve().await {
            turn.send(tokio::select! {
                _ = hangups.recv() => Keeper::reload,
                _ = changes.changed() => |keeper| keeper.adopt_links(false),
                _ = retries.tick() => Keeper::retry,
            });
        }
        std::future::pending().await
    };
    tokio::select! {
        Err(error) = worker => Err(error),
        never = events => Ok(never),
    }
}

struct Keeper {
    path: PathBuf,
    /// The last version of the file that came into force.
    config: Config,
    /// Each interface that has been seen, and why it has not got its rules if it has not.
    links: HashMap<Identity, Result<(), String>>,
    /// Whether the last listing of the interfaces, and the last reload, succeeded.
    listed: bool,
    reloaded: bool,
    health: watch::Sender<Option<ConfigHealth>>,
}

impl Keeper {
    fn start(path: PathBuf, health: watch::Sender<Option<ConfigHealth>>) -> Result<Self> {
        let config = Config { sections: Vec::new() };
        let mut keeper =
            Self { path, config, links: HashMap::new(), listed: true, reloaded: true, health };
        keeper.load()?;
        keeper.publish();
        Ok(keeper)
    }

    fn load(&mut self) -> Result<()> {
        let config = Config::load(&self.path)?;
        if config.is_nameless() {
            refuse!("the file has no [[interface]]; add one with a name or a pattern");
        }
        // Listed first, so that one that appears meanwhile counts as new.
        let links = present()?;
        let report = apply(&mut Session::open()?, &config, Options::default())?;
        log_changes(&report);
        log::info!("{}: {}", escaped(&self.path.to_string_lossy()), report.summary());
        self.links = links.into_iter().map(|link| (link, Ok(()))).collect();
        self.config = config;
        Ok(())
    }

    fn reload(&mut self) {
        let now = NotifyState::monotonic_usec_now();
        tell_systemd(&Vec::from_iter([NotifyState::Reloading].into_iter().chain(now)));
        let result = self.load();
        if let Err(error) = &result {
            log::error!("the reload failed, and the old rules stay: {error:#}");
        }
        self.reloaded = result.is_ok();
        self.publish();
        tell_systemd(&[NotifyState::Ready]);
    }

    /// Interfaces that have had their rules are left alone, so that changes by hand stay. Those
    /// that failed wait for a `retry`, as a failed attempt can itself look like a change.
    fn adopt_links(&mut self, retry: bool) {
        let listing = present();
        self.listed = listing.is_ok();
        let links = match listing {
            Ok(links) => links,
            Err(error) => return log::error!("{error:#}"),
        };
        let mut earlier = std::mem::take(&mut self.links);
        for link in links {
            let before = earlier.remove(&link);
            let (_, name, _) = &link;
            let now = match &before {
                Some(result) if result.is_ok() || !retry => result.clone(),
                _ => self.adopt(name),
            };
            if let Err(why) = &now
                && before.as_ref() != Some(&now)
            {
                log::error!("{} is without its rules: {why}", escaped(name));
            }
            self.links.insert(link, now);
        }
        self.publish();
    }

    fn retry(&mut self) {
        if !self.listed || self.links.values().any(Result::is_err) {
            self.adopt_links(true);
        }
    }

    fn adopt(&self, name: &str) -> Result<(), String> {
        // One that was renamed out of the file still has the file's rules.
        let options = Options { interface: Some(name), uncovered: true, ..Options::default() };
        let report =
            Session::open().and_then(|mut session| apply(&mut session, &self.config, options));
        report.map(|report| log_changes(&report)).map_err(|error| format!("{error:#}"))
    }

    fn publish(&self) {
        let failed_interfaces = self.links.values().filter(|result| result.is_err()).count();
        self.health.send_replace(Some(ConfigHealth { reloaded: self.reloaded, failed_interfaces }));
        let status = match (self.reloaded, failed_interfaces) {
            (false, _) => "the last reload failed; the earlier rules are in force",
            (true, 0) => "the rule file is in force",
            (true, _) => "some interfaces are without their rules",
        };
        tell_systemd(&[NotifyState::Status(status)]);
    }
}

fn present() -> Result<Vec<Identity>> {
    Ok(Net::open()?
        .links()?
        .into_iter()
        .map(|link| (link.index, link.name, link.alternative_names))
        .collect())
}

fn log_changes(report: &Report) {
    for (fate, line) in report.lines.iter().filter(|(fate, _)| *fate != Fate::Unchanged) {
        log::info!("{} {line}", fate.word());
    }
    report.notes.iter().for_each(|note| log::info!("{note}"));
}
