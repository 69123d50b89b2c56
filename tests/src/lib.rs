//! What the tests, the benchmarks and the demo share: private hosts joined by veth, the real
//! binary, built packets, and traffic that is counted where it arrives.
//!
//! All of it needs root, and none of it touches the machine's own interfaces or mounts.

pub mod capture;
pub mod daemon;
pub mod headers;
pub mod host;
pub mod packet;
pub mod pair;
pub mod report;
pub mod rig;
pub mod route;
pub mod stalls;
pub mod stranger;
mod sys;
pub mod tcp;
pub mod terminal;
pub mod tun;
pub mod udp;
pub mod wire;

use std::{
    path::{Path, PathBuf},
    sync::{Barrier, LazyLock},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
pub use host::{Host, Outcome, shaper_binary};
pub use pair::{CLIENT, CLIENT6, IFACE, Pair, SERVER, SERVER6};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// How long anything may take before it counts as never: enough for a loaded, emulated guest.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The top of the source tree.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this is a folder of the workspace")
}

/// A path in the folder where cargo puts programs, as seen from a test.
pub fn built(path: &str) -> PathBuf {
    let test = std::env::current_exe().expect("the path of this program");
    test.ancestors().nth(2).expect("a test is in deps/").join(path)
}

/// Waits until `condition` holds, and fails after [`PATIENCE`].
pub fn wait_for(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !condition()? {
        ensure!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

/// Asserts that `actual` is off `expected` by at most the share `tolerance`.
#[track_caller]
pub fn assert_near(what: &str, actual: f64, expected: f64, tolerance: f64) {
    assert!(
        (actual - expected).abs() <= expected.abs() * tolerance,
        "{what}: {actual} is not within {}% of {expected}",
        tolerance * 100.0
    );
}

/// The result of a thread. Its panic becomes the caller's.
pub fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Keeps this thread on the `nth` of the CPUs that the process may use, counting round.
pub fn pin_to_cpu(nth: usize) -> Result<()> {
    // Read once, as a thread inherits the narrowed set of the one that starts it.
    static ALLOWED: LazyLock<rustix::io::Result<CpuSet>> =
        LazyLock::new(|| sched_getaffinity(None));
    let allowed = (*ALLOWED)?;
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let mut one = CpuSet::new();
    one.set(cpus[nth % cpus.len()]);
    Ok(sched_setaffinity(None, &one)?)
}

/// Runs `work` on each of `count` CPUs at once, and gives it the number of its CPU.
pub fn on_cpus<T: Send>(count: usize, work: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    let ready = Barrier::new(count);
    let on = |cpu| {
        let pinned = pin_to_cpu(cpu);
        ready.wait();
        pinned.and_then(|()| work(cpu))
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|cpu| scope.spawn(move || on(cpu))).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results
            .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
