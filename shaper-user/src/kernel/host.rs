//! What this machine and this process are.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use aya::util::KernelVersion;
use rustix::{
    system::uname,
    thread::{CapabilitySet, capabilities},
    time::{ClockId, clock_getres, clock_gettime},
};

use crate::plan::Machine;

/// Nanoseconds on the clock that the programs and `fq` use.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub fn machine() -> Result<Machine> {
    let cpus =
        aya::util::nr_cpus().map_err(|(path, error)| anyhow!("cannot read {path}: {error}"))?;
    // The coarse clock moves once a jiffy.
    let tick = Duration::try_from(clock_getres(ClockId::MonotonicCoarse))?;
    Ok(Machine { cpus: cpus as u32, tick: Some(tick) })
}

/// A generator for seeds that nobody outside can guess.
pub fn random() -> Result<fastrand::Rng> {
    let mut seed = [0; 8];
    rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())
        .context("cannot get a random seed")?;
    Ok(fastrand::Rng::with_seed(u64::from_ne_bytes(seed)))
}

/// Opening a program by its id takes CAP_SYS_ADMIN, which covers loading one too.
pub fn is_privileged() -> bool {
    let needed = CapabilitySet::NET_ADMIN | CapabilitySet::SYS_ADMIN;
    capabilities(None).is_ok_and(|sets| sets.effective.contains(needed))
}

/// Fails with what to do, unless this process can load and read programs.
pub fn check() -> Result<()> {
    ensure!(is_privileged(), "this needs root: run it with sudo");
    check_version()
}

pub fn check_version() -> Result<()> {
    let version = KernelVersion::current().context("cannot tell the kernel's version")?;
    require_supported(version, &uname().version().to_string_lossy())
}

/// `build` is what `uname -v` prints.
fn require_supported(version: KernelVersion, build: &str) -> Result<()> {
    ensure!(
        version >= KernelVersion::new(6, 1, 0),
        "Linux {version} is too old: shaper needs 6.1 or later"
    );
    // From then on, turning bottom halves off no longer keeps other packets from a CPU's memory.
    ensure!(
        !build.contains("PREEMPT_RT") || version < KernelVersion::new(6, 17, 0),
        "real-time Linux {version} can interrupt one packet with another, which shaper does not \
         allow for: boot a kernel without PREEMPT_RT"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::{KernelVersion, require_supported};

    #[test]
    fn an_old_kernel_is_named_with_the_one_that_is_needed() {
        let refusal = require_supported(KernelVersion::new(5, 15, 9), "#1 SMP").unwrap_err();
        assert_eq!(refusal.to_string(), "Linux 5.15.9 is too old: shaper needs 6.1 or later");
        assert!(require_supported(KernelVersion::new(6, 1, 0), "#1 SMP").is_ok());
    }

    #[test]
    fn a_real_time_kernel_is_refused_only_if_packets_can_interrupt_each_other() {
        let check = |minor, build| require_supported(KernelVersion::new(6, minor, 0), build);
        assert!(check(18, "#1 SMP PREEMPT_RT").unwrap_err().to_string().contains("PREEMPT_RT"));
        assert!(check(12, "#1 SMP PREEMPT_RT").is_ok());
        assert!(check(18, "#1 SMP PREEMPT_DYNAMIC").is_ok());
    }
}
