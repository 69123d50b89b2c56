//! Builds capture files.

use std::time::Duration;

pub const ETHERNET: u32 = 1;
/// The time that [`Pcap::add`] counts from.
pub const START: Duration = Duration::from_secs(1_700_000_000);

/// A little-endian pcap file with times in nanoseconds.
pub struct Pcap(pub Vec<u8>);

impl Pcap {
    pub fn new(link_type: u32) -> Self {
        Self(words(&[0xa1b2_3c4d, 2 | 4 << 16, 0, 0, 1 << 18, link_type]))
    }

    /// Adds a packet of `length` bytes, of which `captured` are the first.
    pub fn add(&mut self, time: Duration, captured: &[u8], length: usize) {
        let time = START + time;
        let header =
            [time.as_secs() as u32, time.subsec_nanos(), captured.len() as u32, length as u32];
        self.0.extend(words(&header));
        self.0.extend(captured);
    }
}

pub fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}
