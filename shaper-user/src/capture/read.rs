//! Reads pcap and pcapng.

use std::io::{Cursor, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use pcap_parser::{
    Block, InterfaceDescriptionBlock, LegacyPcapReader, Linktype, OptionCode, PcapBlockOwned,
    PcapError, PcapHeader, PcapNGReader, traits::PcapReaderIterator,
};

use super::Packet;

/// It holds the largest pcapng block.
const BUFFER_BYTES: usize = 4 << 20;
/// Twice the 256 KiB that tcpdump captures of a packet at most.
const MAX_RECORD_BYTES: usize = 512 << 10;
const PCAPNG_MAGIC: [u8; 4] = [0x0a, 0x0d, 0x0d, 0x0a];
const MAX_INTERFACES: usize = 1 << 16;
const NANOS: u128 = 1_000_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub packets: u64,
    /// The capture ends inside a packet, as one does whose writer was killed.
    pub cut_short: bool,
}

/// Calls `each` with every packet, in the order of the file.
pub fn read(
    mut input: impl Read,
    mut each: impl FnMut(Packet<'_>) -> Result<()>,
) -> Result<Summary> {
    // The readers want a whole header from their first read, which a pipe need not give.
    let mut head = Vec::new();
    input.by_ref().take(1 << 16).read_to_end(&mut head).context("cannot read the capture")?;
    let (pcapng, gzip) = (head.starts_with(&PCAPNG_MAGIC), head.starts_with(&[0x1f, 0x8b]));
    let input = Cursor::new(head).chain(input);
    let unknown = |_| match gzip {
        true => anyhow!("the capture is compressed; pipe it in with `zcat FILE | shaper replay -`"),
        false => anyhow!("the capture is neither pcap nor pcapng"),
    };
    let mut reader: Box<dyn PcapReaderIterator> = match pcapng {
        true => Box::new(PcapNGReader::new(BUFFER_BYTES, input).map_err(unknown)?),
        false => Box::new(LegacyPcapReader::new(BUFFER_BYTES, input).map_err(unknown)?),
    };
    let mut interfaces = Vec::new();
    let (mut packets, mut big_endian) = (0, false);
    loop {
        let damaged = || format!("the capture is damaged after packet {packets}");
        // pcap-parser overflows on a block that claims to be shorter than its own framing, and
        // asks for more data when a whole block is malformed inside.
        let claimed = block_length(reader.data(), big_endian).filter(|_| pcapng);
        ensure!(claimed.is_none_or(|length| length >= 12), damaged());
        let whole = reader.data().len() >= claimed.unwrap_or(MAX_RECORD_BYTES);
        match reader.next() {
            Ok((size, block)) => {
                if let PcapBlockOwned::NG(Block::SectionHeader(section)) = &block {
                    big_endian = section.big_endian();
                }
                if let Some(packet) = packet(&block, &mut interfaces).with_context(damaged)? {
                    packets += 1;
                    each(packet)?;
                }
                reader.consume_noshift(size);
            }
            Err(PcapError::Incomplete(_)) if !whole => {
                reader.refill().map_err(|_| anyhow!("cannot read on after packet {packets}"))?;
            }
            Err(PcapError::Eof | PcapError::UnexpectedEof) if !whole => {
                return Ok(Summary { packets, cut_short: !reader.data().is_empty() });
            }
            Err(_) => bail!(damaged()),
        }
    }
}

/// The length that the next pcapng block claims. A section's is in a byte order yet to be read.
fn block_length(data: &[u8], big_endian: bool) -> Option<usize> {
    let length = *data.get(4..).filter(|_| !data.starts_with(&PCAPNG_MAGIC))?.first_chunk()?;
    Some(if big_endian { u32::from_be_bytes(length) } else { u32::from_le_bytes(length) } as usize)
}

/// How to read the packets of one capturing interface.
#[derive(Clone, Copy)]
struct Interface {
    link: Linktype,
    ticks_a_second: u128,
    offset_seconds: i64,
    fcs_bytes: u32,
}

impl Interface {
    fn of_pcap(header: &PcapHeader) -> Self {
        // The top four bits count the FCS in 16-bit words, if bit 26 says so.
        let field = header.network.0 as u32;
        Self {
            link: Linktype(header.network.0 & 0xffff),
            ticks_a_second: if header.is_nanosecond_precision() { NANOS } else { 1_000_000 },
            offset_seconds: 0,
            fcs_bytes: if field & (1 << 26) == 0 { 0 } else { 2 * (field >> 28) },
        }
    }

    fn of_pcapng(block: &InterfaceDescriptionBlock<'_>) -> Result<Self> {
        const IF_FCSLEN: OptionCode = OptionCode(13);
        let base: u128 = if block.if_tsresol & 0x80 == 0 { 10 } else { 2 };
        let ticks = base.checked_pow((block.if_tsresol & 0x7f).into());
        let fcs = block.options.iter().find(|option| option.code == IF_FCSLEN);
        Ok(Self {
            link: block.linktype,
            ticks_a_second: ticks.context("an interface has an impossible clock")?,
            offset_seconds: block.if_tsoffset,
            // Writers disagree on whether this is in bits or in bytes.
            fcs_bytes: match fcs.and_then(|option| option.value.first()) {
                Some(4 | 32) => 4,
                _ => 0,
            },
        })
    }

    fn packet(self, ticks: u128, data: &[u8], length: u32) -> Result<Packet<'_>> {
        let nanos = match self.ticks_a_second {
            NANOS => ticks,
            1_000_000 => ticks * 1000,
            other => ticks * NANOS / other,
        };
        let nanos = nanos as i128 + i128::from(self.offset_seconds) * NANOS as i128;
        let time_ns = i64::try_from(nanos).ok().and_then(|nanos| nanos.try_into().ok());
        let length = length.max(data.len() as u32).saturating_sub(self.fcs_bytes);
        Ok(Packet {
            time_ns: time_ns.context("a packet has an impossible time")?,
            link: self.link,
            data: &data[..data.len().min(length as usize)],
            length,
        })
    }
}

/// The packet in a block, if it holds one.
fn packet<'a>(
    block: &PcapBlockOwned<'a>,
    interfaces: &mut Vec<Interface>,
) -> Result<Option<Packet<'a>>> {
    let interface = |id: u32| interfaces.get(id as usize).context("a packet has no interface");
    match block {
        PcapBlockOwned::Legacy(record) => {
            let interface = interface(0)?;
            let ticks = u128::from(record.ts_sec) * interface.ticks_a_second;
            let ticks = ticks + u128::from(record.ts_usec);
            return interface.packet(ticks, record.data, record.origlen).map(Some);
        }
        PcapBlockOwned::NG(Block::EnhancedPacket(block)) => {
            let ticks = u128::from(block.ts_high) << 32 | u128::from(block.ts_low);
            let data = block.data.get(..block.caplen as usize).unwrap_or(block.data);
            return interface(block.if_id)?.packet(ticks, data, block.origlen).map(Some);
        }
        PcapBlockOwned::NG(Block::SimplePacket(_)) => bail!("a packet has no timestamp"),
        PcapBlockOwned::LegacyHeader(header) => interfaces.push(Interface::of_pcap(header)),
        PcapBlockOwned::NG(Block::SectionHeader(_)) => interfaces.clear(),
        PcapBlockOwned::NG(Block::InterfaceDescription(_))
            if interfaces.len() == MAX_INTERFACES =>
        {
            bail!("it has more than {MAX_INTERFACES} interfaces")
        }
        PcapBlockOwned::NG(Block::InterfaceDescription(block)) => {
            interfaces.push(Interface::of_pcapng(block)?);
        }
        PcapBlockOwned::NG(_) => {}
    }
    Ok(None)
}
