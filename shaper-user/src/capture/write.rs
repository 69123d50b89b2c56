//! Writes the packets that passed, in the order in which they leave.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    io::{BufWriter, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use pcap_parser::Linktype;

use super::Packet;
use crate::files::Replacement;

/// The most memory that delayed packets take. Past it the earliest is written before its turn,
/// with its right time.
const MAX_WAITING_BYTES: usize = 256 << 20;
const SNAP_LENGTH: u32 = 1 << 18;

/// A capture file that comes into being when it is finished.
pub struct Departures {
    path: PathBuf,
    writer: Writer,
    waiting: BinaryHeap<Reverse<Waiting>>,
    waiting_bytes: usize,
    arrivals: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Waiting {
    time_ns: u64,
    arrival: u64,
    link: i32,
    length: u32,
    data: Box<[u8]>,
}

impl Waiting {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.data.len()
    }
}

impl Departures {
    pub fn create(path: &Path) -> Result<Self> {
        let writer = Writer {
            out: BufWriter::with_capacity(1 << 18, Replacement::begin(path)?),
            pcapng: path.extension().is_some_and(|end| end.eq_ignore_ascii_case("pcapng")),
            links: Vec::new(),
        };
        Ok(Self {
            path: path.into(),
            writer,
            waiting: BinaryHeap::new(),
            waiting_bytes: 0,
            arrivals: 0,
        })
    }

    pub fn add(&mut self, packet: Packet<'_>, delay_ns: u64) -> Result<()> {
        let Packet { time_ns, link, data, length } = packet;
        self.release(time_ns)?;
        if delay_ns == 0 {
            return self.write(packet);
        }
        self.arrivals += 1;
        let time_ns = time_ns.saturating_add(delay_ns);
        let late =
            Waiting { time_ns, arrival: self.arrivals, link: link.0, length, data: data.into() };
        self.waiting_bytes += late.bytes();
        self.waiting.push(Reverse(late));
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.release(u64::MAX)?;
        self.writer.finish().with_context(|| format!("cannot write {:?}", self.path))
    }

    /// Writes the packets that have left by `now`.
    fn release(&mut self, now: u64) -> Result<()> {
        while self.waiting.peek().is_some_and(|first| first.0.time_ns <= now)
            || self.waiting_bytes > MAX_WAITING_BYTES
        {
            let Some(Reverse(first)) = self.waiting.pop() else { break };
            self.waiting_bytes -= first.bytes();
            let Waiting { time_ns, link, length, ref data, .. } = first;
            self.write(Packet { time_ns, link: Linktype(link), data, length })?;
        }
        Ok(())
    }

    fn write(&mut self, packet: Packet<'_>) -> Result<()> {
        self.writer.packet(packet).with_context(|| format!("cannot write {:?}", self.path))
    }
}

/// Little-endian pcap or pcapng, with times in nanoseconds.
struct Writer {
    out: BufWriter<Replacement>,
    pcapng: bool,
    /// The link types that have been declared, by interface id.
    links: Vec<Linktype>,
}

impl Writer {
    fn words(&mut self, words: &[u32]) -> Result<()> {
        Ok(words.iter().try_for_each(|word| self.out.write_all(&word.to_le_bytes()))?)
    }

    /// The id of the interface with this link type, which is declared when it is first needed.
    fn interface(&mut self, link: Linktype) -> Result<u32> {
        if let Some(id) = self.links.iter().position(|known| *known == link) {
            return Ok(id as u32);
        }
        match (self.pcapng, self.links.is_empty()) {
            // Magic, version 2.4, two unused words.
            (false, true) => {
                self.words(&[0xa1b2_3c4d, 2 | 4 << 16, 0, 0, SNAP_LENGTH, link.0 as u32])?
            }
            (false, false) => bail!("pcap cannot hold two link types; end the name in .pcapng"),
            (true, first) => {
                if first {
                    // A section: byte-order magic, version 1.0, length unknown.
                    self.words(&[0x0a0d_0d0a, 28, 0x1a2b_3c4d, 1, u32::MAX, u32::MAX, 28])?;
                }
                // An interface, whose one option is if_tsresol (9) of one byte: 10^-9 s.
                self.words(&[1, 32, link.0 as u32, SNAP_LENGTH, 9 | 1 << 16, 9, 0, 32])?;
            }
        }
        self.links.push(link);
        Ok(self.links.len() as u32 - 1)
    }

    fn packet(&mut self, Packet { time_ns, link, data, length }: Packet<'_>) -> Result<()> {
        let interface = self.interface(link)?;
        let data = &data[..data.len().min(SNAP_LENGTH as usize)];
        let captured = data.len() as u32;
        if !self.pcapng {
            let seconds =
                (time_ns / 1_000_000_000).try_into().context("pcap's times end in 2106")?;
            self.words(&[seconds, (time_ns % 1_000_000_000) as u32, captured, length])?;
            return Ok(self.out.write_all(data)?);
        }
        // An enhanced packet block, padded to whole words.
        let size = 32 + captured.next_multiple_of(4);
        self.words(&[
            6,
            size,
            interface,
            (time_ns >> 32) as u32,
            time_ns as u32,
            captured,
            length,
        ])?;
        self.out.write_all(data)?;
        self.out.write_all(&[0; 3][..(size - 32 - captured) as usize])?;
        self.words(&[size])
    }

    fn finish(mut self) -> Result<()> {
        if self.links.is_empty() {
            self.interface(Linktype::ETHERNET)?;
        }
        self.out.into_inner().map_err(|error| error.into_error())?.finish()
    }
}
