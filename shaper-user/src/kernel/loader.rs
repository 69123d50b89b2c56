//! Loads the programs of the embedded object onto maps that already exist.
//!
//! aya parses and links the object. Its own loader is not used, because it can share maps only
//! through pins, and reads the kernel's BTF first, which takes longer than all the rest.

use std::{
    collections::HashSet,
    ffi::CStr,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use anyhow::{Context, Result, anyhow, ensure};
use aya_obj::{
    Object,
    btf::BtfFeatures,
    generated::{
        BPF_F_XDP_HAS_FRAGS, BPF_PSEUDO_MAP_FD, BPF_PSEUDO_MAP_VALUE, bpf_attach_type,
        bpf_prog_type,
    },
};
use shaper_common::plan::{Plan, feature};

use super::{
    maps::{Map, name},
    sys,
};
use crate::{
    specialise::{self, Constants},
    store::{Backing, Region, Store},
};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../ebpf/shaper.o");

const LOAD_IMMEDIATE_64: u8 = 0x18;
/// The verifier allows no direct access past 512 MiB.
const MOST_LOOKUP_WORDS: usize = 1 << 25;
const LOG_RING: usize = 1 << 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Xdp,
    Tc,
    Redirect,
}

impl Entry {
    pub fn name(self) -> &'static str {
        match self {
            Self::Xdp => "shaper_xdp",
            Self::Tc => "shaper_tc",
            Self::Redirect => "shaper_redirect",
        }
    }
}

/// The plan's feature for diagnostics, if `RUST_LOG` asks for them.
pub fn log_feature() -> u32 {
    if log::log_enabled!(target: "shaper_ebpf", log::Level::Debug) { feature::LOG } else { 0 }
}

pub struct Loader {
    object: Object,
    btf: OwnedFd,
}

impl Loader {
    pub fn new() -> Result<Self> {
        let mut object = Object::parse(OBJECT)?;
        // Linux 6.1 has every one of them.
        let features = BtfFeatures::new(true, true, true, false, true, true, true, true);
        let btf =
            object.fixup_and_sanitize_btf(&features)?.context("the object has no BTF")?.to_bytes();
        let btf = sys::load_btf(&btf).context("the kernel refuses the program's types")?;
        Ok(Self { object, btf })
    }

    /// The map of a generation's lookup words, which all its programs share.
    pub fn lookup(words: &[u64]) -> Result<Region<u64>> {
        ensure!(
            words.len() <= MOST_LOOKUP_WORDS,
            "the rules have too many addresses in all: their tables would take over 256 MiB"
        );
        let mut region =
            Region::new(Backing::Kernel, name::LOOKUP, words.len().next_power_of_two())?;
        region[..words.len()].copy_from_slice(words);
        Ok(region)
    }

    pub fn load(
        &self,
        entry: Entry,
        plan: &Plan,
        lookup: &Region<u64>,
        store: &Store,
    ) -> Result<OwnedFd> {
        let mut object = self.object.clone();
        object.programs.retain(|name, _| name == entry.name());
        let shapes = std::mem::take(&mut object.maps);
        let plan_map = Map::constant(name::PLAN, bytemuck::bytes_of(plan))?;
        // What is left are aya-log's ring and its strings.
        let own = |name: &str, shape: &aya_obj::Map| match shape.data() {
            [] if plan.uses(feature::LOG) => {
                Map::ring(name, LOG_RING.max(rustix::param::page_size()))
            }
            [] => Map::ring(name, rustix::param::page_size()),
            data => Map::constant(name, data),
        };
        let mut maps = Vec::new();
        for (name, shape) in &shapes {
            let map = match name.as_str() {
                name::PLAN => Some(&plan_map),
                name::LOOKUP => lookup.map(),
                name => store.map(name),
            };
            maps.push((name.as_str(), map.cloned().map_or_else(|| own(name, shape), Ok)?, shape));
        }

        let text: HashSet<usize> = object.functions.keys().map(|&(section, _)| section).collect();
        let relocations =
            maps.iter().map(|(name, map, shape)| (*name, map.as_fd().as_raw_fd(), *shape));
        object.relocate_maps(relocations, &text)?;
        object.relocate_calls(&text)?;
        let key =
            object.programs.get(entry.name()).context("the object lacks a program")?.function_key();
        let function = object.functions.get_mut(&key).context("the object lacks a function")?;
        let direct = [
            store.shared.fd(),
            store.board.fd(),
            store.locals.fd(),
            store.counters.fd(),
            lookup.fd(),
        ];
        let direct = Vec::from_iter(direct.into_iter().flatten().chain([plan_map.as_fd()]));
        point_at_values(&mut function.instructions, &direct);
        let fd = plan_map.as_fd().as_raw_fd();
        specialise::function(function, Constants { fd, bytes: bytemuck::bytes_of(plan) });

        let (kind, attach_type, flags) = match entry {
            Entry::Xdp => (
                bpf_prog_type::BPF_PROG_TYPE_XDP,
                bpf_attach_type::BPF_XDP as u32,
                BPF_F_XDP_HAS_FRAGS,
            ),
            Entry::Tc | Entry::Redirect => (bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS, 0, 0),
        };
        let load = sys::Load {
            function,
            kind,
            attach_type,
            flags,
            license: &object.license,
            btf: self.btf.as_fd(),
        };
        let program = sys::load_program(&load, &mut []).map_err(|error| {
            let mut log = vec![0; 64 << 20];
            drop(sys::load_program(&load, &mut log));
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            log::debug!("the verifier's log:\n{log}");
            let last =
                log.lines().rfind(|line| !line.starts_with("processed ")).unwrap_or_default();
            anyhow!(
                "the kernel refuses the program: {error} {last}; RUST_LOG=shaper=debug shows more"
            )
        })?;
        log::debug!(
            "{} has {} instructions, verified in {} steps",
            entry.name(),
            function.instructions.len(),
            sys::program_info(program.as_fd())?.verified
        );
        // The next change finds the state through the program, also what this one never uses.
        for (_, map, _) in &maps {
            sys::bind(program.as_fd(), map.as_fd())
                .context("cannot keep a map with the program")?;
        }
        Ok(program)
    }
}

/// Makes each load of one of these maps a load of its first value.
fn point_at_values(instructions: &mut [aya_obj::generated::bpf_insn], maps: &[BorrowedFd<'_>]) {
    for instruction in instructions {
        if instruction.code == LOAD_IMMEDIATE_64
            && u32::from(instruction.src_reg()) == BPF_PSEUDO_MAP_FD
            && maps.iter().any(|map| map.as_raw_fd() == instruction.imm)
        {
            instruction.set_src_reg(BPF_PSEUDO_MAP_VALUE as u8);
        }
    }
}

impl Store {
    fn map(&self, name: &str) -> Option<&Map> {
        match name {
            name::SHARED => self.shared.map(),
            name::BOARD => self.board.map(),
            name::LOCALS => self.locals.map(),
            name::COUNTERS => self.counters.map(),
            name::PACES => self.paces.map(),
            name::SUBSCRIBERS => self.subscribers.map(),
            name::CONNECTIONS => self.connections.map(),
            name::OWNERS => self.table.owners.map(),
            name::VOUCHERS => self.table.vouchers.map(),
            name::FILTER => self.table.filter.map(),
            name::FLOWS => self.table.flows.as_ref(),
            _ => None,
        }
    }
}
