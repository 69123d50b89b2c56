//! What `serve` needs to drive gauge rules.

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::FileExt,
};

use anyhow::{Context, Result, bail};

use super::{
    host,
    run_dir::{self, Lock},
};
use crate::{
    plan::{GaugeMark, Reading},
    rules::GaugeSpec,
    store::{Dial, Store},
};

/// Held by the one `serve` of a network namespace. New gauge rules are refused without it.
pub struct Serving {
    _lock: File,
}

impl Serving {
    pub fn claim() -> Result<Self> {
        host::check()?;
        match Self::try_claim(&Lock::take()?)? {
            Some(serving) => Ok(serving),
            None => bail!("`shaper serve` is already running in this network namespace"),
        }
    }

    /// Under the lock, so that a command that only looks cannot make a `serve` fail to start.
    pub(super) fn try_claim(_: &Lock) -> Result<Option<Self>> {
        let file = run_dir::serve_lock()?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { _lock: file })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => {
                Err(error).context("cannot tell whether `serve` is running")
            }
        }
    }
}

/// Sets the rate of one gauge rule.
pub struct GaugeDial {
    pub rule: String,
    pub gauge: GaugeSpec,
    dial: Dial,
    /// Tells any user the last reading: the rule's tag, the reading and its time.
    file: File,
}

impl GaugeDial {
    pub(super) fn all(store: &Store) -> Result<Vec<Self>> {
        let counters = store.counters.map().context("the counters are not in the kernel")?.id()?;
        let open = |dial: Dial| {
            let path = run_dir::gauge_path(counters, dial.mark.slot);
            let file = run_dir::create_gauge_file(&path)
                .with_context(|| format!("cannot write {}", path.display()))?;
            Ok(Self { rule: dial.rule.clone(), gauge: dial.gauge.clone(), dial, file })
        };
        store.dials(host::now()).map(open).collect()
    }

    /// Does nothing while the rule waits for a trial to end, or once its own trial has.
    pub fn set(&mut self, reading: f64) -> Result<()> {
        let now = host::now();
        if self.dial.times.contains(&now) {
            self.dial.set(reading, now)?;
            let words = [self.dial.mark.tag.into(), reading.to_bits(), now];
            self.file
                .write_all_at(bytemuck::bytes_of(&words), 0)
                .context("cannot publish the reading")?;
        }
        Ok(())
    }
}

/// The last reading of a rule on the interface whose counters are the map with this id.
pub(super) fn last_reading(counters: u32, mark: GaugeMark) -> Option<Reading> {
    let bytes = fs::read(run_dir::gauge_path(counters, mark.slot)).ok()?;
    let [tag, value, time]: [u64; 3] = bytemuck::try_pod_read_unaligned(&bytes).ok()?;
    (tag == u64::from(mark.tag)).then(|| Reading { value: f64::from_bits(value), time })
}
