//! Moves the rate of a gauge rule under running packets.

use anyhow::{Result, anyhow, ensure};
use shaper_common::{pace::Pace, state::Shared};

use super::{Region, Store};
use crate::{
    plan::{self, GaugeMark, Machine, Reading},
    rules::{GaugeSpec, Limit, Source, quoted},
};

pub struct Dial {
    pub rule: String,
    pub gauge: GaugeSpec,
    pub mark: GaugeMark,
    /// When its roster is in force.
    pub times: std::ops::Range<u64>,
    limit: Limit,
    machine: Machine,
    shared: Region<Shared>,
    paces: Region<Pace>,
    first_pace: usize,
}

impl Dial {
    pub fn set(&mut self, reading: f64, now: u64) -> Result<()> {
        ensure!(reading.is_finite(), "the reading {reading} is not a number");
        let state = &self.shared[0].rules[self.mark.slot as usize];
        if let Some(terms) = plan::gauge_terms(&self.limit, Some(reading), self.machine) {
            state.set_reading(reading);
            plan::turn_to(&mut self.paces[self.first_pace..], state, terms, now);
        }
        Ok(())
    }
}

impl Store {
    /// A dial for each gauge rule that is in force, or will be after a trial.
    pub fn dials(&self, now: u64) -> impl Iterator<Item = Dial> {
        let end = self.generation.trial_end.unwrap_or(u64::MAX);
        self.generation.living(now).flat_map(move |(index, roster)| {
            roster.rules().enumerate().filter_map(move |(position, (rule, seat))| {
                let limit = rule.limit.as_ref()?;
                let Source::Gauge { gauge, .. } = &limit.follow.as_ref()?.source else {
                    return None;
                };
                Some(Dial {
                    rule: rule.name.clone(),
                    gauge: gauge.clone(),
                    mark: GaugeMark { slot: seat.slot, tag: seat.tag },
                    times: if index == 0 { 0..end } else { end..u64::MAX },
                    limit: limit.clone(),
                    machine: self.machine,
                    shared: self.shared.clone(),
                    paces: self.paces.clone(),
                    first_pace: plan::pace_index(&self.generation, index, position),
                })
            })
        })
    }

    pub fn set_gauge(&self, rule: &str, reading: f64, now: u64) -> Result<()> {
        let dial = self.dials(now).find(|dial| dial.rule == rule);
        dial.ok_or_else(|| anyhow!("no rule {} has a gauge", quoted(rule)))?.set(reading, now)
    }

    /// The last reading that a dial was set to, as if it were taken `now`.
    pub fn reading(&self, mark: GaugeMark, now: u64) -> Option<Reading> {
        Some(Reading { value: self.shared().rules[mark.slot as usize].reading()?, time: now })
    }
}
