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

/// Turns a descriptor of `/dev/net/tun` into a device that carries bare IP packets.
pub fn make_tun(device: BorrowedFd<'_>, name: &str) -> io::Result<()> {
    let mut request = [0u8; size_of::<libc::ifreq>()];
    let flags = (libc::IFF_TUN | libc::IFF_NO_PI) as u16;
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: this request reads and writes one `ifreq`.
    check(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) })
}

/// Sets a socket option that takes one `int`.
pub fn set_option(socket: BorrowedFd<'_>, level: i32, option: i32, value: i32) -> io::Result<()> {
    let (pointer, size) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the pointer and the size are those of a live `int`.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, pointer, size) })
}

/// Loads bare instructions, which aya takes only from an ELF file.
pub fn load_program(kind: u32, name: [u8; 16], code: &[u64]) -> io::Result<std::os::fd::OwnedFd> {
    const BPF_PROG_LOAD: libc::c_long = 5;
    #[repr(C)]
    struct Load([u32; 2], *const u64, *const libc::c_char, [u64; 3], [u8; 16]);
    let load = Load([kind, code.len() as u32], code.as_ptr(), c"GPL".as_ptr(), [0; 3], name);
    // SAFETY: `Load` is the start of this command's `bpf_attr`, and what it points to is live.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, BPF_PROG_LOAD, &load, size_of_val(&load)) };
    check(fd as libc::c_int)?;
    // SAFETY: the descriptor is new, and has no other owner.
    Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(fd as libc::c_int) })
}

pub fn pin(object: BorrowedFd<'_>, path: &std::ffi::CStr) -> io::Result<()> {
    const BPF_OBJ_PIN: libc::c_long = 6;
    #[repr(C)]
    struct Pin(*const libc::c_char, [libc::c_int; 2]);
    let pin = Pin(path.as_ptr(), [object.as_raw_fd(), 0]);
    // SAFETY: `Pin` is the start of this command's `bpf_attr`, and the path is live.
    check(unsafe { libc::syscall(libc::SYS_bpf, BPF_OBJ_PIN, &pin, size_of_val(&pin)) } as i32)
}
