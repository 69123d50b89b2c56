//! BPF maps.

use std::{
    os::fd::{AsFd, BorrowedFd},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use aya::maps::MapData;
use aya_obj::generated::{bpf_cmd, bpf_map_type};
use bytemuck::Zeroable;
use shaper_common::state::Flow;

use super::sys;

const BPF_F_RDONLY_PROG: u32 = 1 << 7;
const BPF_F_MMAPABLE: u32 = 1 << 10;

/// The names of the maps. But for the last two, they are those of `shaper-ebpf`.
pub mod name {
    pub const PLAN: &str = "shaper_plan";
    pub const SHARED: &str = "shaper_shared";
    pub const BOARD: &str = "shaper_board";
    pub const LOCALS: &str = "shaper_locals";
    pub const COUNTERS: &str = "shaper_counters";
    pub const LOOKUP: &str = "shaper_lookup";
    pub const PACES: &str = "shaper_paces";
    pub const SUBSCRIBERS: &str = "shaper_subs";
    pub const CONNECTIONS: &str = "shaper_conns";
    pub const OWNERS: &str = "shaper_owners";
    pub const VOUCHERS: &str = "shaper_vouchers";
    pub const FILTER: &str = "shaper_filter";
    pub const FLOWS: &str = "shaper_flows";
    pub const RECORD: &str = "shaper_record";
    pub const SUMMARY: &str = "shaper_summary";
}

/// A clone is the same map.
#[derive(Clone)]
pub struct Map(Arc<MapData>);

impl AsFd for Map {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.fd().as_fd()
    }
}

impl Map {
    fn create(
        name: &str,
        kind: bpf_map_type,
        sizes: [usize; 2],
        entries: usize,
        flags: u32,
    ) -> Result<Self> {
        let [key, value] = sizes.map(|size| size as u32);
        let shape =
            aya_obj::Map::new_from_params(kind as u32, key, value, entries.try_into()?, flags);
        Ok(Self(Arc::new(MapData::create(shape, name, None)?)))
    }

    /// An array that can be mapped into memory.
    pub fn array<T>(name: &str, length: usize) -> Result<Self> {
        // Programs reach these with no lookup, so all their elements are one value.
        let together =
            if [name::LOCALS, name::COUNTERS, name::LOOKUP].contains(&name) { length } else { 1 };
        let sizes = [4, together * size_of::<T>()];
        Self::create(
            name,
            bpf_map_type::BPF_MAP_TYPE_ARRAY,
            sizes,
            length / together,
            BPF_F_MMAPABLE,
        )
    }

    pub fn hash<K, V>(name: &str, capacity: u32) -> Result<Self> {
        let sizes = [size_of::<K>(), size_of::<V>()];
        Self::create(name, bpf_map_type::BPF_MAP_TYPE_HASH, sizes, capacity as usize, 0)
    }

    pub(super) fn ring(name: &str, bytes: usize) -> Result<Self> {
        Self::create(name, bpf_map_type::BPF_MAP_TYPE_RINGBUF, [0, 0], bytes, 0)
    }

    /// One value that nothing can change. The verifier reads it as constants.
    pub(super) fn constant(name: &str, bytes: &[u8]) -> Result<Self> {
        let map = Self::create(
            name,
            bpf_map_type::BPF_MAP_TYPE_ARRAY,
            [4, bytes.len()],
            1,
            BPF_F_RDONLY_PROG,
        )?;
        // SAFETY: the map's value has just been given this length.
        unsafe { sys::first_value(bpf_cmd::BPF_MAP_UPDATE_ELEM, map.as_fd(), bytes.as_ptr()) }
            .with_context(|| format!("cannot fill the map {name}"))?;
        map.frozen()
    }

    /// From now on only programs can write it.
    pub fn frozen(self) -> Result<Self> {
        sys::freeze(self.as_fd()).context("cannot freeze a map")?;
        Ok(self)
    }

    /// Returns its name too.
    pub(super) fn by_id(id: u32) -> Result<(String, Self)> {
        let map = MapData::from_id(id)?;
        Ok((map.info()?.name_as_str().unwrap_or_default().to_owned(), Self(Arc::new(map))))
    }

    pub(super) fn pinned(path: &Path) -> Result<Self> {
        Ok(Self(Arc::new(MapData::from_fd(sys::open_pin(path)?)?)))
    }

    pub(super) fn pin(&self, path: &Path) -> Result<()> {
        Ok(self.0.pin(path)?)
    }

    pub(super) fn id(&self) -> Result<u32> {
        Ok(self.0.info()?.id())
    }

    /// How many `T`s it holds.
    pub fn length_of<T>(&self) -> Result<usize> {
        let info = self.0.info()?;
        let size = info.value_size() as usize;
        ensure!(size.is_multiple_of(size_of::<T>()), "a map is of another version of shaper");
        Ok(info.max_entries() as usize * (size / size_of::<T>()))
    }

    /// A copy of an array's first value. One that was opened for reading only cannot be mapped.
    pub(super) fn value<T: Zeroable>(&self) -> Result<Vec<T>> {
        let info = self.0.info()?;
        ensure!(info.map_type()? == aya::maps::MapType::Array, "a map is not an array");
        let mut value =
            bytemuck::zeroed_vec::<T>(self.length_of::<T>()? / info.max_entries() as usize);
        // SAFETY: the buffer has the length of the array's value, which was written as `T`s.
        unsafe {
            sys::first_value(bpf_cmd::BPF_MAP_LOOKUP_ELEM, self.as_fd(), value.as_mut_ptr().cast())
        }?;
        Ok(value)
    }

    /// Visits every bucket of the flow table.
    pub(super) fn each_flow(&self, visit: &mut dyn FnMut(u64, &Flow)) -> Result<()> {
        const BATCH: usize = 4096;
        ensure!(
            self.0.info()?.value_size() as usize == size_of::<Flow>(),
            "a map is not the flow table"
        );
        let mut values: Vec<Flow> = std::iter::repeat_with(Flow::zeroed).take(BATCH).collect();
        let (mut keys, mut cursor) = (vec![0u64; BATCH], None);
        loop {
            // SAFETY: these are the flow table's types, and any bytes are a value of either.
            let (count, more) =
                unsafe { sys::next_batch(self.as_fd(), &mut cursor, &mut keys, &mut values) }
                    .context("cannot read the flow table")?;
            keys[..count].iter().zip(&values).for_each(|(&key, flow)| visit(key, flow));
            if !more {
                return Ok(());
            }
        }
    }
}
