//! The calls that no library makes safe.

use std::{
    io,
    os::{
        fd::{AsRawFd, BorrowedFd},
        unix::process::CommandExt,
    },
    process::Command,
    time::{Duration, SystemTime},
};

use rustix::thread::{UnshareFlags, unshare_unsafe};

/// Gives this thread its own working directory, without which it cannot change mount namespace.
pub fn unshare_directories() -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsafe.
    Ok(unsafe { unshare_unsafe(UnshareFlags::FS) }?)
}

/// Moves this thread into new network and mount namespaces.
pub fn unshare_host() -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsafe.
    Ok(unsafe { unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWNS) }?)
}

/// Runs `step` in the child before it executes. It may only make system calls.
pub fn before_exec(
    command: &mut Command,
    step: impl FnMut() -> io::Result<()> + Send + Sync + 'static,
) {
    // SAFETY: this module is private, and its callers' steps neither allocate nor lock.
    unsafe { command.pre_exec(step) };
}

/// When the kernel received the datagram last read. The first call switches stamping on.
pub fn arrival_time(socket: BorrowedFd<'_>) -> io::Result<SystemTime> {
    const SIOCGSTAMPNS: libc::Ioctl = 0x8907;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: this request writes one `timespec`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), SIOCGSTAMPNS, &raw mut time) })?;
    Ok(SystemTime::UNIX_EPOCH + Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Binds a packet socket to an interface, for sending only.
pub fn bind_to_link(socket: BorrowedFd<'_>, index: u32) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: 0,
        sll_ifindex: index as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let size = size_of_val(&address) as libc::socklen_t;
    // SAFETY: the pointer and the size are those of a live `sockaddr_ll`.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size) })
}

fn check(status: libc::c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
