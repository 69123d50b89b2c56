//! A TCP server that counts what it reads, bulk senders, and many connects at once.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::Result;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    net::{self, AddressFamily, SocketFlags, SocketType, sockopt},
};

use crate::{Host, join};

const CHUNK: usize = 1 << 16;

/// Accepts on one port, in both families, until it is dropped, and reads all that comes.
pub struct Sink {
    listener: TcpListener,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    connections: AtomicU64,
    bytes: AtomicU64,
}

impl Sink {
    pub fn listen(host: &Host, port: u16) -> Result<Self> {
        let listener = host.bind(|| TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)))?;
        net::listen(&listener, 4096)?;
        let counts = Arc::new(Counts::default());
        let (acceptor, shared) = (listener.try_clone()?, Arc::clone(&counts));
        thread::spawn(move || {
            while let Ok((mut stream, _)) = acceptor.accept() {
                shared.connections.fetch_add(1, Relaxed);
                let counts = Arc::clone(&shared);
                thread::spawn(move || {
                    let mut buffer = vec![0; CHUNK];
                    while let Ok(length @ 1..) = stream.read(&mut buffer) {
                        counts.bytes.fetch_add(length as u64, Relaxed);
                    }
                });
            }
        });
        Ok(Self { listener, counts })
    }

    pub fn connections(&self) -> u64 {
        self.counts.connections.load(Relaxed)
    }

    /// Payload read until now, on all connections.
    pub fn bytes(&self) -> u64 {
        self.counts.bytes.load(Relaxed)
    }

    /// Payload bits a second over the next `time`.
    pub fn goodput(&self, time: Duration) -> f64 {
        let (start, before) = (Instant::now(), self.bytes());
        thread::sleep(time);
        (self.bytes() - before) as f64 * 8.0 / start.elapsed().as_secs_f64()
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        // This wakes the thread that accepts.
        let _ = net::shutdown(&self.listener, net::Shutdown::Both);
    }
}

fn socket(host: &Host, to: SocketAddr, flags: SocketFlags) -> io::Result<TcpStream> {
    let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let open = || net::socket_with(family, SocketType::STREAM, flags | SocketFlags::CLOEXEC, None);
    Ok(host.enter(open)?.into())
}

/// One connection that sends as fast as it may, until it is stopped or dropped.
pub struct Transfer {
    stream: TcpStream,
    writer: Option<JoinHandle<io::Error>>,
}

impl Transfer {
    /// `congestion` is `cubic`, `bbr` or another of the kernel's algorithms.
    pub fn start(host: &Host, to: impl Into<SocketAddr>, congestion: &str) -> Result<Self> {
        let to = to.into();
        let stream = socket(host, to, SocketFlags::empty())?;
        sockopt::set_tcp_congestion(&stream, congestion)?;
        // Closing then resets the connection, so that no unsent data lingers.
        sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
        net::connect(&stream, &to)?;
        let mut sending = stream.try_clone()?;
        let writer = thread::spawn(move || {
            let chunk = vec![0; CHUNK];
            loop {
                if let Err(error) = sending.write_all(&chunk) {
                    return error;
                }
            }
        });
        Ok(Self { stream, writer: Some(writer) })
    }

    /// Fails if the connection had broken.
    pub fn stop(mut self) -> Result<()> {
        match self.writer.take_if(|writer| writer.is_finished()) {
            Some(writer) => Err(join(writer).into()),
            None => Ok(()),
        }
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// What became of connects that were started together.
#[derive(Debug, Default)]
pub struct Connects {
    pub established: Vec<TcpStream>,
    pub refused: usize,
    pub unanswered: usize,
}

/// Sends `count` SYNs back to back, and waits up to `time` for the answers. TCP repeats an
/// unanswered SYN after a second.
pub fn connect_at_once(
    host: &Host,
    to: impl Into<SocketAddr>,
    count: usize,
    time: Duration,
) -> Result<Connects> {
    let to = to.into();
    let streams: Vec<_> =
        (0..count).map(|_| socket(host, to, SocketFlags::NONBLOCK)).collect::<io::Result<_>>()?;
    for stream in &streams {
        match net::connect(stream, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(error) => return Err(error.into()),
        }
    }
    let (deadline, mut connects) = (Instant::now() + time, Connects::default());
    for stream in streams {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()))?;
        if poll(&mut [PollFd::new(&stream, PollFlags::OUT)], Some(&left))? == 0 {
            connects.unanswered += 1;
            continue;
        }
        match stream.take_error()? {
            None => {
                stream.set_nonblocking(false)?;
                connects.established.push(stream);
            }
            Some(error) if error.kind() == ErrorKind::ConnectionRefused => connects.refused += 1,
            Some(error) => return Err(error.into()),
        }
    }
    Ok(connects)
}
