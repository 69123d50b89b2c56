//! Measures how long the machine stands still, so that a test of timing can allow for just that.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::pin_to_cpu;

const NAP: Duration = Duration::from_millis(4);
/// An attempt that fails with no stall longer than this is the program's fault.
const HARMLESS: Duration = Duration::from_millis(30);
const ATTEMPTS: usize = 4;

/// Watches every CPU until it is dropped.
pub struct Stalls(Arc<AtomicU64>);

impl Stalls {
    pub fn watch() -> Result<Self> {
        let longest = Arc::new(AtomicU64::new(0));
        for cpu in 0..thread::available_parallelism()?.get() {
            let longest = Arc::downgrade(&longest);
            thread::spawn(move || -> Result<()> {
                pin_to_cpu(cpu)?;
                let mut last = Instant::now();
                while let Some(longest) = longest.upgrade() {
                    let gap = std::mem::replace(&mut last, Instant::now()).elapsed();
                    longest.fetch_max(gap.saturating_sub(NAP).as_nanos() as u64, Relaxed);
                    drop(longest);
                    thread::sleep(NAP);
                }
                Ok(())
            });
        }
        Ok(Self(longest))
    }

    pub fn longest(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed))
    }
}

/// Runs `attempt`, and runs it again if it fails while the machine stalls: a sender that is held
/// up offers other traffic than the test meant.
pub fn unless_stalled(mut attempt: impl FnMut(&Stalls) -> Result<()>) -> Result<()> {
    for _ in 1..ATTEMPTS {
        let stalls = Stalls::watch()?;
        match attempt(&stalls) {
            Err(error) if stalls.longest() > HARMLESS => {
                eprintln!("trying again after a stall of {:?}: {error:#}", stalls.longest());
            }
            outcome => return outcome,
        }
    }
    attempt(&Stalls::watch()?)
}
