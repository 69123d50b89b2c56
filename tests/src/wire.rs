//! Raw frames and floods, through a packet socket.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    thread::{self, JoinHandle},
    time::Instant,
};

use anyhow::Result;
use rustix::{
    io::Errno,
    net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, netdevice},
};

use crate::{Host, PATIENCE, join, pin_to_cpu, sys};

/// Sends frames out of one interface of a host, as they are.
pub struct Wire(OwnedFd);

impl Wire {
    pub fn open(host: &Host, interface: &str) -> Result<Self> {
        let open =
            || net::socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None);
        let socket = host.enter(open)?;
        sys::bind_to_link(socket.as_fd(), netdevice::name_to_index(&socket, interface)?)?;
        Ok(Self(socket))
    }

    /// False if the frame was dropped on the way out, as by a full ring or an egress rule.
    pub fn send(&self, frame: &[u8]) -> Result<bool> {
        match net::send(&self.0, frame, SendFlags::empty()) {
            Ok(_) => Ok(true),
            Err(Errno::NOBUFS) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Sends `frame` as fast as the `cpu`th CPU can, letting `vary` change it before each send.
    pub fn flood(
        self,
        cpu: usize,
        mut frame: Vec<u8>,
        mut vary: impl FnMut(&mut [u8]) + Send + 'static,
    ) -> Flood {
        let running = Arc::new(());
        let wanted = Arc::downgrade(&running);
        let sender = thread::spawn(move || {
            pin_to_cpu(cpu)?;
            let (start, mut sent) = (Instant::now(), 0);
            while wanted.strong_count() > 0 && start.elapsed() < PATIENCE {
                for _ in 0..64 {
                    vary(&mut frame);
                    sent += u64::from(self.send(&frame)?);
                }
            }
            Ok(sent)
        });
        Flood { running, sender }
    }
}

/// Runs until it is stopped or dropped, and for [`PATIENCE`] at most.
pub struct Flood {
    running: Arc<()>,
    sender: JoinHandle<Result<u64>>,
}

impl Flood {
    /// Returns the number of frames that left the interface.
    pub fn stop(self) -> Result<u64> {
        drop(self.running);
        join(self.sender)
    }
}
