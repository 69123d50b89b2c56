//! What a program carries about itself, in two frozen maps: the record, which has its rules and
//! needs privilege, and the notice, which any user may read.
//!
//! A record is [`FORMAT`], [`Kept`], [`LAYOUT`] and [`Placing`], each in postcard. Every later
//! release must read `Kept`. `Placing` and the state maps are reused only under the same layout;
//! else the rules go on with new buckets and counters.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::shape::Shape;
use crate::{
    net::Found,
    plan::{self, Generation, Roster, Seat, Summary},
    rules::Limits,
    store::Store,
};

const FORMAT: u32 = 1;
/// Raise it when `Placing`, `Notice` or the meaning of any state map changes.
const LAYOUT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Kept {
    pub number: u32,
    /// The rules; then, in a trial, those that come back at its end.
    pub limits: Vec<Limits>,
    pub trial_end: Option<u64>,
    pub found: Found,
}

#[derive(Serialize, Deserialize)]
pub struct Placing {
    pub shape: Shape,
    pub seeds: [u64; 10],
    pub seats: Vec<Vec<Seat>>,
    /// The capacity and the number of the flow table.
    pub table: (u32, u32),
}

pub struct Record {
    pub kept: Kept,
    pub placing: Option<Placing>,
}

impl Record {
    pub fn new(store: &Store, shape: &Shape, found: &Found) -> Self {
        let Generation { number, seeds, ref rosters, trial_end } = store.generation;
        let (limits, seats) =
            rosters.iter().map(|roster| (roster.limits.clone(), roster.seats.clone())).unzip();
        let table = (store.table.capacity, store.table.number);
        Self {
            kept: Kept { number, limits, trial_end, found: found.clone() },
            placing: Some(Placing { shape: shape.clone(), seeds, seats, table }),
        }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let bytes = postcard::to_stdvec(&(FORMAT, &self.kept, LAYOUT))?;
        self.placing
            .iter()
            .try_fold(bytes, |bytes, placing| Ok(postcard::to_extend(placing, bytes)?))
    }

    /// The number of a record's generation, without the cost of reading the rest.
    pub fn number(bytes: &[u8]) -> u32 {
        postcard::take_from_bytes::<(u32, u32)>(bytes).map_or(0, |((_, number), _)| number)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        const DAMAGED: &str = "the record of the rules in the kernel is damaged";
        let (format, rest) = postcard::take_from_bytes::<u32>(bytes).context(DAMAGED)?;
        ensure!(
            format == FORMAT,
            "a newer shaper attached these rules (format {format}); use that one"
        );
        let ((kept, layout), rest) =
            postcard::take_from_bytes::<(Kept, u32)>(rest).context(DAMAGED)?;
        let placing =
            (layout == LAYOUT).then(|| postcard::from_bytes(rest)).transpose().context(DAMAGED)?;
        Ok(Self { kept, placing })
    }

    /// The index of the limits that are in force.
    pub fn active(&self, now: u64) -> usize {
        plan::active(self.kept.trial_end, now)
    }

    pub fn generation(&self) -> Option<Generation> {
        let (kept, placing) = (&self.kept, self.placing.as_ref()?);
        let parts = kept.limits.iter().cloned().zip(placing.seats.iter().cloned());
        let rosters = parts.map(|(limits, seats)| Roster { limits, seats }).collect();
        Some(Generation {
            number: kept.number,
            seeds: placing.seeds,
            rosters,
            trial_end: kept.trial_end,
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Notice {
    pub number: u32,
    pub shape: Shape,
    pub summary: Summary,
}

impl Notice {
    pub fn encode(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&(LAYOUT, self))?)
    }

    /// `None` if it is of another layout.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice::<(u32, Self)>(bytes)
            .ok()
            .filter(|notice| notice.0 == LAYOUT)
            .map(|notice| notice.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Format 1, as the first release wrote it, followed by a layout that no release has.
    const FROZEN: &[u8] = &[
        1, 7, 1, 128, 128, 16, 0, 1, 7, 105, 110, 103, 114, 101, 115, 115, 1, 1, 0, 0, 0, 0, 0, 0,
        0, 0, 0, 0, 0, 0, 0, 1, 1, 32, 64, 0, 0, 1, 0, 128, 224, 188, 239, 167, 87, 1, 0, 0, 0, 0,
        0, 0, 0, 0, 0, 0, 0, 0, 0,
    ];

    #[test]
    fn rules_of_the_first_format_open_under_any_layout() {
        let limits = crate::rules::parse_limits("[[rule]]\nrate = '3mbps'\nper = 'src'").unwrap();
        let record = Record::decode(FROZEN).unwrap();
        assert_eq!(Record::number(FROZEN), 7);
        assert_eq!(record.kept.limits, [limits]);
        assert!(record.placing.is_none());
    }

    #[test]
    fn a_later_format_is_refused_by_name() {
        let error = Record::decode(&[2, 0]).err().unwrap().to_string();
        assert!(error.contains("newer shaper"), "{error}");
    }
}
