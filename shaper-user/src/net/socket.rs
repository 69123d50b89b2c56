//! Requests and replies on a netlink socket.

use std::{fmt, io};

use anyhow::{Context, Result, bail};
use netlink_packet_core::{
    NLA_HEADER_SIZE, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE,
    NLMSG_ERROR, NetlinkBuffer, NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable,
    NlasIterator, parse_u32,
};
use netlink_packet_route::RouteNetlinkMessage;

/// The kernel fills at most 32 kB of a datagram, unless one message needs more.
const DATAGRAM: usize = 64 * 1024;
/// Requests sent at once: few enough for their acks to fit the default receive buffer.
const BATCH: usize = 64;
const DUMP_TRIES: usize = 100;
const HEADER: usize = 16;
const NLMSGERR_ATTR_MSG: u16 = 1;

/// A change to ask of the kernel.
#[derive(Clone, Debug)]
pub struct Request(pub RouteNetlinkMessage, pub u16);

/// The kernel's refusal of a request.
#[derive(Debug)]
pub struct Refusal {
    pub errno: i32,
    /// The kernel's own explanation, where it gave one.
    pub message: Option<String>,
}

impl Refusal {
    /// The error number, if `error` is a refusal.
    pub fn errno_of(error: &anyhow::Error) -> Option<i32> {
        error.downcast_ref::<Self>().map(|refusal| refusal.errno)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.message {
            Some(message) => f.write_str(message),
            None if self.errno == libc::EPERM => f.write_str("this needs privilege: use sudo"),
            None => io::Error::from_raw_os_error(self.errno).fmt(f),
        }
    }
}

impl std::error::Error for Refusal {}

/// The attributes of a reply, read on demand. A typed parse of a whole message would cost many
/// times more, and would fail on whatever a newer kernel or another tool has put in it.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// The attributes that follow a fixed header of this length.
    pub fn after(header: usize, payload: &'a [u8]) -> Self {
        Self(payload.get(header..).unwrap_or_default())
    }

    pub fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        NlasIterator::new(self.0).map_while(Result::ok).map(|attribute| {
            let (kind, end) = (attribute.kind(), usize::from(attribute.length()));
            (kind, &attribute.into_inner()[NLA_HEADER_SIZE..end])
        })
    }

    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        self.iter().find_map(|(found, value)| (found == kind).then_some(value))
    }

    pub fn nested(self, kind: u16) -> Self {
        Self(self.bytes(kind).unwrap_or_default())
    }

    pub fn number(self, kind: u16) -> Option<u32> {
        parse_u32(self.bytes(kind)?).ok()
    }

    pub fn text(self, kind: u16) -> Option<String> {
        self.bytes(kind).map(text)
    }
}

pub fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value.strip_suffix(b"\0").unwrap_or(value)).into_owned()
}

pub struct Socket {
    socket: netlink_sys::Socket,
    sequence: u32,
    datagram: Vec<u8>,
}

impl Socket {
    pub fn open(protocol: isize) -> Result<Self> {
        let socket = netlink_sys::Socket::new(protocol).context("cannot open a netlink socket")?;
        socket.set_ext_ack(true)?;
        socket.set_cap_ack(true)?;
        Ok(Self { socket, sequence: 0, datagram: Vec::with_capacity(DATAGRAM) })
    }

    /// Sends the requests in one system call, which no signal can cut in two, and returns the
    /// outcome of each. The kernel goes on after one that fails.
    pub fn send_together(&mut self, requests: &[Request]) -> Result<Vec<Result<(), Refusal>>> {
        if requests.is_empty() {
            return Ok(Vec::new());
        }
        self.send(requests.iter().map(|request| (request.0.clone(), request.1 | NLM_F_ACK)))?;
        self.receive(requests.len(), |_, _| ())
    }

    /// Sends the requests in order, and fails if any is refused.
    pub fn change(&mut self, requests: &[Request]) -> Result<()> {
        for batch in requests.chunks(BATCH) {
            self.send_together(batch)?.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(())
    }

    /// Asks for one object.
    pub fn get<T>(
        &mut self,
        message: impl NetlinkSerializable,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<T> {
        let mut object = None;
        self.send([(message, NLM_F_ACK)])?;
        self.receive(1, |_, payload| object = parse(payload))?.remove(0)?;
        object.context("the kernel's reply cannot be read")
    }

    /// Lists the objects that `parse` takes, starting again if they change meanwhile.
    pub fn dump<T>(
        &mut self,
        message: &RouteNetlinkMessage,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>> {
        for _ in 0..DUMP_TRIES {
            let (mut objects, mut interrupted) = (Vec::new(), false);
            self.send([(message.clone(), NLM_F_DUMP)])?;
            let mut outcomes = self.receive(1, |flags, payload| {
                interrupted |= flags & NLM_F_DUMP_INTR != 0;
                objects.extend(parse(payload));
            })?;
            outcomes.remove(0)?;
            if !interrupted {
                return Ok(objects);
            }
        }
        bail!("the interfaces change too fast to be listed; try again")
    }

    fn send<M: NetlinkSerializable>(
        &mut self,
        messages: impl IntoIterator<Item = (M, u16)>,
    ) -> Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut bytes = Vec::new();
        for (message, flags) in messages {
            let mut header = NetlinkHeader::default();
            header.flags = NLM_F_REQUEST | flags;
            header.sequence_number = self.sequence;
            let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(message));
            message.finalize();
            let start = bytes.len();
            bytes.resize(start + message.buffer_len().next_multiple_of(4), 0);
            message.serialize(&mut bytes[start..]);
        }
        self.socket.send(&bytes, 0).context("cannot send a netlink request")?;
        Ok(())
    }

    /// Reads until `count` requests have ended, and hands each reply's flags and payload to `each`.
    fn receive(
        &mut self,
        count: usize,
        mut each: impl FnMut(u16, &[u8]),
    ) -> Result<Vec<Result<(), Refusal>>> {
        let mut outcomes = Vec::with_capacity(count);
        while outcomes.len() < count {
            self.datagram.clear();
            match self.socket.recv(&mut self.datagram, 0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                received => received.context("cannot read a netlink reply")?,
            };
            let mut rest = self.datagram.as_slice();
            while !rest.is_empty() {
                let message = NetlinkBuffer::new_checked(rest)?;
                let payload = message.payload();
                match message.message_type() {
                    _ if message.sequence_number() != self.sequence => {}
                    // An ack repeats the header of its request.
                    NLMSG_ERROR => outcomes.push(outcome(payload, HEADER)),
                    NLMSG_DONE => outcomes.push(outcome(payload, 0)),
                    _ => each(message.flags(), payload),
                }
                let length = (message.length() as usize).next_multiple_of(4);
                rest = rest.get(length..).unwrap_or_default();
            }
        }
        Ok(outcomes)
    }
}

fn outcome(payload: &[u8], echoed: usize) -> Result<(), Refusal> {
    match payload.first_chunk().map(|code| i32::from_ne_bytes(*code)) {
        Some(code) if code < 0 => Err(Refusal {
            errno: -code,
            message: Attributes::after(4 + echoed, payload).text(NLMSGERR_ATTR_MSG),
        }),
        _ => Ok(()),
    }
}
