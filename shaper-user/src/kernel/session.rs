//! Reads and changes the rules in force, one command at a time.

use std::time::Duration;

use anyhow::Result;
use rustix::process::{Resource, getrlimit, setrlimit};

use super::{
    GaugeDial, host,
    live::Live,
    loader::Loader,
    run_dir::{self, Lock},
};
use crate::{
    net::{Link, Net},
    rules::Limits,
};

/// The right to read and change rules. It needs privilege, and other sessions wait for its end.
pub struct Session {
    pub(super) net: Net,
    pub(super) lock: Lock,
    pub(super) loader: Option<Loader>,
    /// The interface that was last read, since a change follows and its record may be large.
    last_read: Option<(u32, Live)>,
}

pub struct InForce {
    pub limits: Limits,
    /// Time until the earlier rules come back.
    pub trial_left: Option<Duration>,
    /// False if a program or queue is missing or left over, so that the same limits need
    /// installing again.
    pub whole: bool,
}

impl Session {
    pub fn open() -> Result<Self> {
        host::check()?;
        // A change holds a few descriptors for each interface until all are done.
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        if let Err(error) = setrlimit(Resource::Nofile, files) {
            log::debug!("cannot raise the limit on open files: {error}");
        }
        let lock = Lock::take()?;
        // A killed command may have left files, and this one may find nothing to change.
        run_dir::sweep(&[]);
        Ok(Self { lock, net: Net::open()?, loader: None, last_read: None })
    }

    pub fn links(&mut self) -> Result<Vec<Link>> {
        self.net.links()
    }

    pub fn link(&mut self, name: &str) -> Result<Link> {
        self.net.link(name)
    }

    pub(super) fn live(&mut self, link: &Link) -> Result<Live> {
        match self.last_read.take() {
            Some((index, live)) if index == link.index => Ok(live),
            _ => Live::find(&mut self.net, link),
        }
    }

    /// `None` if shaper has nothing on the interface. After a trial that began with no rules, the
    /// limits have none and are not whole.
    pub fn in_force(&mut self, link: &Link) -> Result<Option<InForce>> {
        let (live, now) = (self.live(link)?, host::now());
        let Some(record) = live.record() else { return Ok(None) };
        let limits = record.kept.limits[record.active(now)].clone();
        let first = &record.kept.limits[0];
        let whole = match &record.placing {
            Some(placing) => {
                live.current.iter().count() == live.programs.iter().count()
                    && placing.shape.missing(&live.current).next().is_none()
                    && self.net.queue_health(link, &placing.shape.needs)?.problems.is_empty()
                    && !limits.rules.is_empty()
                    // A trial's hook and table stay until the next change.
                    && (limits.hook, limits.max_flows) == (first.hook, first.max_flows)
            }
            None => false,
        };
        let trial_left =
            record.kept.trial_end.and_then(|end| end.checked_sub(now)).map(Duration::from_nanos);
        self.last_read = Some((link.index, live));
        Ok(Some(InForce { limits, trial_left, whole }))
    }

    /// Whether there is anything to clear on an interface that has no rules: a killed command, or
    /// the removal of the programs by hand, can leave queues.
    pub fn has_leftovers(&mut self, link: &Link) -> Result<bool> {
        self.net.has_additions(link)
    }

    /// Keeps a running trial; false if there is none.
    pub fn confirm(&mut self, link: &Link) -> Result<bool> {
        let Some(trial) = self.in_force(link)?.filter(|now| now.trial_left.is_some()) else {
            return Ok(false);
        };
        self.install(&[(link.clone(), trial.limits)], None)?;
        Ok(true)
    }

    /// The dials outlast the session, and work until [`super::stamp`] changes.
    pub fn gauges(&mut self, link: &Link) -> Result<Vec<GaugeDial>> {
        self.live(link)?.store()?.map_or(Ok(Vec::new()), |store| GaugeDial::all(&store))
    }
}
