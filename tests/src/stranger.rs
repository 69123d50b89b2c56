//! Another tool's program, which gives every packet the same verdict.

use std::{ffi::CString, os::fd::AsFd};

use anyhow::Result;

use crate::{Host, sys};

#[derive(Clone, Copy)]
pub enum Stranger {
    XdpPass,
    /// `TC_ACT_OK`, which skips the filters after it.
    TcAccept,
    TcDrop,
    /// `TC_ACT_UNSPEC`.
    TcContinue,
}

impl Stranger {
    /// Loads it under the name `stranger`. Returns the path that `ip` and `tc` take after `pinned`.
    pub fn pin(self, host: &Host) -> Result<String> {
        let (sched_cls, xdp) = (3, 6);
        let (kind, verdict): (u32, i32) = match self {
            Self::XdpPass => (xdp, 2),
            Self::TcAccept => (sched_cls, 0),
            Self::TcDrop => (sched_cls, 2),
            Self::TcContinue => (sched_cls, -1),
        };
        // r0 = verdict; exit
        let code = [u64::from(verdict.cast_unsigned()) << 32 | 0xb7, 0x95];
        let program = sys::load_program(kind, *b"stranger\0\0\0\0\0\0\0\0", &code)?;
        let folder = format!("/run/stranger{}", self as u8);
        host.run(&format!("mount --mkdir -t bpf bpf {folder}"))?;
        let path = CString::new(format!("{folder}/stranger"))?;
        host.enter(|| sys::pin(program.as_fd(), &path))?;
        Ok(path.into_string()?)
    }
}
