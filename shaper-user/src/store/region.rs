//! An array that is either a BPF map or plain memory, and in both cases mapped into this process.

use std::{
    marker::PhantomData,
    ops::{Deref, DerefMut},
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::Arc,
};

use anyhow::{Context, Result};
use bytemuck::Zeroable;
use memmap2::{MmapOptions, MmapRaw};

use crate::kernel::maps::Map;

/// Where new regions are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    Kernel,
    Process,
}

/// A clone is the same memory, as the kernel's own view of it is.
pub struct Region<T> {
    memory: Arc<(MmapRaw, Option<Map>)>,
    length: usize,
    element: PhantomData<T>,
}

impl<T> Clone for Region<T> {
    fn clone(&self) -> Self {
        Self { memory: Arc::clone(&self.memory), length: self.length, element: PhantomData }
    }
}

impl<T: Zeroable> Region<T> {
    /// Zeroed, with at least one element.
    pub fn new(backing: Backing, name: &str, length: usize) -> Result<Self> {
        let length = length.max(1);
        match backing {
            Backing::Kernel => Self::of(Map::array::<T>(name, length)?, true),
            Backing::Process => {
                let memory = MmapOptions::new().len(length * size_of::<T>()).map_anon();
                let memory = memory.with_context(|| format!("cannot allocate {name}"))?;
                Ok(Self { memory: Arc::new((memory.into(), None)), length, element: PhantomData })
            }
        }
    }

    /// One that only programs can write, so that it is safe to let any user open it.
    pub fn public(backing: Backing, name: &str, length: usize) -> Result<Self> {
        match backing {
            Backing::Kernel => Self::of(Map::array::<T>(name, length)?.frozen()?, false),
            Backing::Process => Self::new(backing, name, length),
        }
    }

    /// Writing to a region that is not `writable` ends the process.
    pub fn of(map: Map, writable: bool) -> Result<Self> {
        let length = map.length_of::<T>()?;
        let (mut options, fd) = (MmapOptions::new(), map.as_fd().as_raw_fd());
        options.len(length * size_of::<T>());
        let memory = if writable { options.map_raw(fd) } else { options.map_raw_read_only(fd) };
        let memory = memory.context("cannot map a BPF array")?;
        Ok(Self { memory: Arc::new((memory, Some(map))), length, element: PhantomData })
    }
}

impl<T> Region<T> {
    pub fn map(&self) -> Option<&Map> {
        self.memory.1.as_ref()
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.map().map(AsFd::as_fd)
    }
}

impl<T: Zeroable> Deref for Region<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is page-aligned and this long, and holds zeros or what the pipeline
        // wrote as a `T`. What the kernel may change is a `Word`, or is read with `peek`.
        unsafe { std::slice::from_raw_parts(self.memory.0.as_ptr().cast(), self.length) }
    }
}

impl<T: Zeroable> DerefMut for Region<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above. Callers change only elements that no program is reading.
        unsafe { std::slice::from_raw_parts_mut(self.memory.0.as_mut_ptr().cast(), self.length) }
    }
}

/// Reads what another CPU may be writing.
pub fn peek<T: Copy>(value: &T) -> T {
    // SAFETY: the pointer comes from a reference.
    unsafe { std::ptr::read_volatile(value) }
}
