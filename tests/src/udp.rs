//! Paced UDP senders, and a receiver that notes when the kernel got each datagram. Sizes and
//! rates count whole Ethernet frames, as shaper does.

use std::{
    io::ErrorKind,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    os::fd::AsFd,
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use rustix::net::sockopt;

use crate::{Host, join, sys};

/// Enough for every datagram of a test, should its reader or its queue be held up.
const SOCKET_BUFFER: usize = 256 << 20;

fn headers(peer: SocketAddr) -> usize {
    if peer.is_ipv4() { 14 + 20 + 8 } else { 14 + 40 + 8 }
}

/// One flow: a socket that sends frames of one size.
pub struct Sender {
    socket: UdpSocket,
    to: SocketAddr,
    frame: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Sent {
    /// The source port, by which [`Received::from_port`] finds the flow.
    pub port: u16,
    pub packets: u64,
    pub bytes: u64,
    pub start: SystemTime,
    pub end: SystemTime,
}

impl Sent {
    pub fn seconds(&self) -> f64 {
        self.end.duration_since(self.start).unwrap_or_default().as_secs_f64()
    }
}

impl Sender {
    /// A flow of 1,000-byte frames from a free port.
    pub fn new(host: &Host, to: impl Into<SocketAddr>) -> Result<Self> {
        let to = to.into();
        let any =
            if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        Self::bound(host, SocketAddr::new(any, 0), to)
    }

    /// The same, from one of the host's addresses.
    pub fn bound(
        host: &Host,
        from: impl Into<SocketAddr>,
        to: impl Into<SocketAddr>,
    ) -> Result<Self> {
        let from = from.into();
        let socket = host.bind(|| UdpSocket::bind(from))?;
        sockopt::set_socket_send_buffer_size_force(&socket, SOCKET_BUFFER)?;
        Ok(Self { socket, to: to.into(), frame: 1000 })
    }

    pub fn frame_size(self, frame: usize) -> Self {
        Self { frame, ..self }
    }

    /// Sets a socket option that takes one `int`, such as `SO_PRIORITY` or `UDP_SEGMENT`.
    pub fn option(self, level: i32, option: i32, value: i32) -> Result<Self> {
        sys::set_option(self.socket.as_fd(), level, option, value)?;
        Ok(self)
    }

    /// Sends `packets` back to back.
    pub fn burst(&self, packets: u64) -> Result<Sent> {
        self.send(packets, Duration::ZERO)
    }

    /// Sends at an even rate. After a stall it catches up, so the count is always the same.
    pub fn pace(&self, bits_per_second: f64, time: Duration) -> Result<Sent> {
        let gap = Duration::from_secs_f64(self.frame as f64 * 8.0 / bits_per_second);
        self.send(time.div_duration_f64(gap).round() as u64, gap)
    }

    /// [`Self::pace`], on a thread.
    pub fn start(self, bits_per_second: f64, time: Duration) -> JoinHandle<Result<Sent>> {
        thread::spawn(move || self.pace(bits_per_second, time))
    }

    fn send(&self, packets: u64, gap: Duration) -> Result<Sent> {
        let payload = vec![0; self.frame - headers(self.to)];
        let (start, mut due) = (SystemTime::now(), Instant::now());
        for _ in 0..packets {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            self.socket.send_to(&payload, self.to)?;
            due += gap;
        }
        let (port, bytes) = (self.socket.local_addr()?.port(), packets * self.frame as u64);
        Ok(Sent { port, packets, bytes, start, end: SystemTime::now() })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub time: SystemTime,
    pub from: SocketAddr,
    pub bytes: u64,
}

/// Datagrams in the order of their arrival.
#[derive(Clone, Debug, Default)]
pub struct Received(pub Vec<Arrival>);

impl Received {
    pub fn from_port(&self, port: u16) -> Self {
        self.filter(|arrival| arrival.from.port() == port)
    }

    pub fn between(&self, start: SystemTime, end: SystemTime) -> Self {
        self.filter(|arrival| (start..end).contains(&arrival.time))
    }

    pub fn filter(&self, keep: impl Fn(&Arrival) -> bool) -> Self {
        Self(self.0.iter().copied().filter(keep).collect())
    }

    pub fn packets(&self) -> u64 {
        self.0.len() as u64
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|arrival| arrival.bytes).sum()
    }

    pub fn bits(&self) -> f64 {
        self.bytes() as f64 * 8.0
    }

    /// The time from the first arrival to the last.
    pub fn seconds(&self) -> f64 {
        let ends = self.0.first().zip(self.0.last());
        let time = ends.and_then(|(first, last)| last.time.duration_since(first.time).ok());
        time.unwrap_or_default().as_secs_f64()
    }
}

/// Receives on one port, in both families, until it is finished or dropped.
pub struct Receiver {
    received: Arc<Mutex<Received>>,
    reader: JoinHandle<Result<()>>,
    listening: Arc<()>,
}

impl Receiver {
    pub fn bind(host: &Host, port: u16) -> Result<Self> {
        let socket = host.bind(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port)))?;
        sockopt::set_socket_recv_buffer_size_force(&socket, SOCKET_BUFFER)?;
        socket.set_read_timeout(Some(Duration::from_millis(100)))?;
        // There is no datagram to ask about yet: this only switches stamping on.
        let _ = sys::arrival_time(socket.as_fd());

        let (received, listening) = (Arc::new(Mutex::new(Received::default())), Arc::new(()));
        let (log, wanted) = (Arc::clone(&received), Arc::downgrade(&listening));
        let reader = thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            loop {
                let last_round = wanted.strong_count() == 0;
                match socket.recv_from(&mut buffer) {
                    Ok((length, from)) => {
                        let from = SocketAddr::new(from.ip().to_canonical(), from.port());
                        let time = sys::arrival_time(socket.as_fd())?;
                        let bytes = (length + headers(from)) as u64;
                        log.lock().expect("the log").0.push(Arrival { time, from, bytes });
                    }
                    Err(error) if error.kind() == ErrorKind::WouldBlock && last_round => break,
                    Err(error)
                        if matches!(
                            error.kind(),
                            ErrorKind::WouldBlock | ErrorKind::Interrupted
                        ) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            Ok(())
        });
        Ok(Self { received, reader, listening })
    }

    /// What has been read until now.
    pub fn so_far(&self) -> Received {
        self.received.lock().expect("the log").clone()
    }

    /// Waits for 100 ms of silence, and returns everything.
    pub fn finish(self) -> Result<Received> {
        drop(self.listening);
        join(self.reader)?;
        Ok(std::mem::take(&mut *self.received.lock().expect("the log")))
    }
}
