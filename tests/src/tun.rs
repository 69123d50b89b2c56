//! A tunnel of two tun devices, as a VPN in user space would make.

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::AsFd,
    sync::Arc,
    thread,
};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{Host, sys};

/// Carries packets between a device of this name on each host, until it is dropped.
pub struct Tunnel {
    _ends: Arc<[File; 2]>,
}

impl Tunnel {
    pub fn new(hosts: [&Host; 2], name: &str) -> Result<Self> {
        let open = |host: &Host| -> Result<File> {
            let device =
                host.enter(|| File::options().read(true).write(true).open("/dev/net/tun"))?;
            sys::make_tun(device.as_fd(), name)?;
            Ok(device)
        };
        let ends = Arc::new([open(hosts[0])?, open(hosts[1])?]);
        let wanted = Arc::downgrade(&ends);
        thread::spawn(move || -> Result<()> {
            let mut packet = vec![0; 1 << 16];
            while let Some(ends) = wanted.upgrade() {
                let mut ready = ends.each_ref().map(|end| PollFd::new(end, PollFlags::IN));
                poll(&mut ready, Some(&Timespec { tv_sec: 0, tv_nsec: 100_000_000 }))?;
                for from in (0..2).filter(|&end| ready[end].revents().contains(PollFlags::IN)) {
                    let length = (&ends[from]).read(&mut packet)?;
                    // An end that is not up yet refuses the packet, as a real peer would miss it.
                    let _ = (&ends[1 - from]).write(&packet[..length]);
                }
            }
            Ok(())
        });
        Ok(Self { _ends: ends })
    }
}
