//! Tells a daemon when interfaces come, go or change.

use std::{
    io::ErrorKind,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
};

use anyhow::{Context, Result};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

/// A non-blocking descriptor that turns readable when an interface changes.
pub struct LinkWatch(Socket);

impl LinkWatch {
    pub fn open() -> Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE).context("cannot open a netlink socket")?;
        socket.bind_auto()?;
        socket.add_membership(libc::RTNLGRP_LINK)?;
        socket.set_non_blocking(true)?;
        Ok(Self(socket))
    }

    /// Reads until the descriptor would block, and says whether anything changed.
    pub fn drain(&self) -> Result<bool> {
        let mut changed = false;
        loop {
            // What does not fit is discarded: the caller lists the interfaces anyway.
            match self.0.recv(&mut [0; 16].as_mut_slice(), 0) {
                Ok(_) => changed = true,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(changed),
                // There were more changes than the socket holds.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => changed = true,
                Err(error) => return Err(error).context("cannot watch the interfaces"),
            }
        }
    }
}

impl AsFd for LinkWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for LinkWatch {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
