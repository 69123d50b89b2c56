//! Runs a program under the driver that varies its packets, and times it.

use std::{
    env, fs,
    os::fd::{AsRawFd, BorrowedFd},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, ProgramArray},
    programs::{ProgramFd, SchedClassifier, TestRun, TestRunOptions, Xdp, loaded_programs},
};
use rustix::time::{ClockId, clock_gettime};
use shaper::{
    kernel::{Rig, RigClock, RigHook},
    rules::Limits,
    snapshot::InterfaceStats,
};
use shaper_tests::packet;

use super::traffic::{IN_TURN, Traffic, UNIFORM, address};

/// The size of every limiter's table.
pub const TABLE: u32 = 2_000_000;
/// So many sources that one is long forgotten if it sends again.
pub const FLOOD: u32 = 1 << 24;
/// A flood stops while the other contenders have their turns. These packets start it again, untimed,
/// so that a turn measures a flood that is under way.
pub const FLOOD_ONSET: u32 = 200_000;
/// shaper gives every new key a bucket at under 100,000 a second.
const NEW_KEYS_A_SECOND: f64 = 85_000.0;
const WARM_UP_BATCH: u32 = 250;

// SAFETY: it is `repr(C)` and all `u32`, so it has no padding and any bits are valid.
unsafe impl aya::Pod for Traffic {}

/// What a program is fed.
#[derive(Clone)]
pub struct Load {
    pub frame: Vec<u8>,
    pub traffic: Traffic,
    pub hook: RigHook,
}

impl Load {
    /// 60-byte UDP over IPv4 in XDP, from sources drawn uniformly; in a flood, each in turn.
    pub fn plain(sources: u32) -> Self {
        let traffic = Traffic {
            count: 0,
            sources,
            halvings: sources.ilog2() + 1,
            order: if sources == FLOOD { IN_TURN } else { UNIFORM },
            offset: packet::ETHERNET as u32 + 12,
            mixed_sizes: 0,
            next: [address(0), 0],
        };
        Self {
            frame: packet::udp("10.0.0.1:4000", "10.0.0.2:443", 60),
            traffic,
            hook: RigHook::Xdp,
        }
    }
}

/// A token bucket in bytes.
#[derive(Clone, Copy, Default)]
pub struct Bucket {
    pub per_second: u64,
    pub burst: u64,
}

/// The bench-only programs, which `cargo xtask bench` puts beside this one.
pub fn yardsticks(textbook: Option<Bucket>) -> Result<Ebpf> {
    let path = env::current_exe()?.with_file_name("yardsticks.o");
    let object = fs::read(&path).context("no yardsticks.o; run this with `cargo xtask bench`")?;
    let Bucket { per_second, burst } = textbook.unwrap_or_default();
    let limit = [per_second, burst, (burst * 1_000_000_000).div_ceil(per_second.max(1))];
    let size = if textbook.is_some() { TABLE } else { 1 };
    let mut loader = EbpfLoader::new();
    Ok(loader
        .override_global("LIMIT", &limit, true)
        .map_max_entries("BUCKETS", size)
        .load(&object)?)
}

pub fn xdp_program<'a>(yardsticks: &'a mut Ebpf, name: &str) -> Result<&'a mut Xdp> {
    let program: &mut Xdp = yardsticks.program_mut(name).context("no such program")?.try_into()?;
    program.load()?;
    Ok(program)
}

fn load_program(yardsticks: &mut Ebpf, hook: RigHook, name: &str) -> Result<ProgramFd> {
    if hook == RigHook::Xdp {
        return Ok(xdp_program(yardsticks, &format!("xdp_{name}"))?.fd()?.try_clone()?);
    }
    let program = yardsticks.program_mut(&format!("tc_{name}")).context("no such program")?;
    let program: &mut SchedClassifier = program.try_into()?;
    program.load()?;
    Ok(program.fd()?.try_clone()?)
}

/// aya fills a program array only from descriptors that it opened.
fn reopen(program: BorrowedFd<'_>) -> Result<ProgramFd> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", program.as_raw_fd()))?;
    let id = info.lines().find_map(|line| line.strip_prefix("prog_id:"));
    let id: u32 = id.context("not a program")?.trim().parse()?;
    Ok(loaded_programs()
        .flatten()
        .find(|info| info.id() == id)
        .context("the program is gone")?
        .fd()?)
}

/// A program with its driver.
pub struct Contender {
    yardsticks: Ebpf,
    load: Load,
    rig: Option<Rig>,
}

impl Contender {
    /// `empty`, or `clock`.
    pub fn yardstick(name: &str, load: &Load) -> Result<Self> {
        let mut yardsticks = yardsticks(None)?;
        let program = load_program(&mut yardsticks, load.hook, name)?;
        Self::new(yardsticks, &program, load, None)
    }

    pub fn textbook(bucket: Bucket, load: &Load) -> Result<Self> {
        let mut yardsticks = yardsticks(Some(bucket))?;
        let program = load_program(&mut yardsticks, load.hook, "textbook")?;
        let mut textbook = Self::new(yardsticks, &program, load, None)?;
        textbook.set_order(IN_TURN)?;
        textbook.run(load.traffic.sources.clamp(2, TABLE + TABLE / 8))?;
        textbook.set_order(load.traffic.order)?;
        Ok(textbook)
    }

    /// With a bucket for every source, unless they are a flood.
    pub fn shaper(limits: &Limits, load: &Load) -> Result<Self> {
        let rig = Rig::load(limits, load.hook, RigClock::Real)?;
        let mut shaper = Self::new(yardsticks(None)?, &reopen(rig.program())?, load, Some(rig))?;
        if load.traffic.sources != FLOOD {
            shaper.set_order(IN_TURN)?;
            // One at a time: a repeated run first waits for RCU, which takes longer than a batch.
            introduce(load.traffic.sources, || shaper.run(1).map(drop))?;
            shaper.set_order(load.traffic.order)?;
        }
        Ok(shaper)
    }

    fn new(
        mut yardsticks: Ebpf,
        program: &ProgramFd,
        load: &Load,
        rig: Option<Rig>,
    ) -> Result<Self> {
        load_program(&mut yardsticks, load.hook, "driver")?;
        let slot = yardsticks.map_mut("UNDER_TEST").context("no program array")?;
        ProgramArray::try_from(slot)?.set(0, program, 0)?;
        let mut contender = Self { yardsticks, load: load.clone(), rig };
        contender.set_order(load.traffic.order)?;
        Ok(contender)
    }

    fn set_order(&mut self, order: u32) -> Result<()> {
        let mut map =
            Array::try_from(self.yardsticks.map_mut("TRAFFIC").context("no traffic map")?)?;
        let Traffic { count, .. } = map.get(&0, 0)?;
        Ok(map.set(0, Traffic { count, order, ..self.load.traffic }, 0)?)
    }

    /// One timed turn.
    pub fn turn(&self, packets: u32) -> Result<f64> {
        if self.load.traffic.sources == FLOOD {
            self.run(FLOOD_ONSET)?;
        }
        self.run(packets)
    }

    /// Nanoseconds of CPU a packet, the driver's included. The kernel's own figure is in whole
    /// nanoseconds, and counts the time in which another task had the CPU.
    fn run(&self, packets: u32) -> Result<f64> {
        let options = TestRunOptions {
            data_in: Some(&self.load.frame),
            repeat: packets,
            ..Default::default()
        };
        let program = |name| self.yardsticks.program(name).context("no driver");
        let start = thread_time();
        let (result, driver_failed) = match self.load.hook {
            RigHook::Xdp => (<&Xdp>::try_from(program("xdp_driver")?)?.test_run(options)?, 0),
            _ => (<&SchedClassifier>::try_from(program("tc_driver")?)?.test_run(options)?, 2),
        };
        let time = thread_time() - start;
        // XDP_ABORTED, or TC_ACT_SHOT: the tc hook is measured only on traffic that passes.
        ensure!(result.return_value != driver_failed, "the driver did not reach its program");
        Ok(time.as_nanos() as f64 / f64::from(packets))
    }

    pub fn stats(&self) -> Result<InterfaceStats> {
        self.rig.as_ref().context("only shaper counts")?.stats()
    }
}

/// Has `send` offer `sources` new keys, one a call, slowly enough for each to get a bucket.
pub fn introduce(sources: u32, mut send: impl FnMut() -> Result<()>) -> Result<()> {
    let pause = Duration::from_secs_f64(f64::from(WARM_UP_BATCH) / NEW_KEYS_A_SECOND);
    for _ in 0..sources.div_ceil(WARM_UP_BATCH) {
        let start = Instant::now();
        (0..WARM_UP_BATCH).try_for_each(|_| send())?;
        thread::sleep(pause.saturating_sub(start.elapsed()));
    }
    Ok(())
}

fn thread_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).expect("CPU time is not negative")
}
