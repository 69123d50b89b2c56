//! Rates, worked out from successive readings of a counter.

use std::{collections::VecDeque, time::Instant};

use crate::snapshot::{Count, Traffic, Unit};

/// How many readings the chart spans.
pub(super) const SPAN: usize = 60;

/// Bytes, packets or connections a second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Pace {
    pub passed: f64,
    pub dropped: f64,
}

impl Pace {
    /// Absent if the counters went back, as they do when a rule or a key is made anew.
    pub fn between(before: Traffic, after: Traffic, seconds: f64, unit: Unit) -> Option<Self> {
        let gain = |before, after| {
            let gain = amount(after, unit).checked_sub(amount(before, unit))?;
            (seconds > 0.0).then(|| gain as f64 / seconds)
        };
        let passed = gain(before.passed, after.passed)?;
        Some(Self { passed, dropped: gain(before.dropped, after.dropped)? })
    }

    pub fn offered(self) -> f64 {
        self.passed + self.dropped
    }
}

fn amount(count: Count, unit: Unit) -> u64 {
    match unit {
        Unit::Bytes => count.bytes,
        Unit::Packets | Unit::Connections => count.packets,
    }
}

#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub at: Instant,
    pub traffic: Traffic,
    pub unit: Unit,
    pub limit: Option<f64>,
}

#[derive(Clone, Copy)]
pub(super) struct Point {
    pub at: Instant,
    pub pace: Pace,
    pub limit: Option<f64>,
}

pub(super) struct History {
    pub last: Reading,
    pub points: VecDeque<Point>,
}

impl History {
    pub fn new(last: Reading) -> Self {
        Self { last, points: VecDeque::new() }
    }

    pub fn add(&mut self, next: Reading) {
        let last = std::mem::replace(&mut self.last, next);
        let seconds = (next.at - last.at).as_secs_f64();
        match Pace::between(last.traffic, next.traffic, seconds, next.unit) {
            Some(pace) if last.unit == next.unit => {
                self.points.push_back(Point { at: next.at, pace, limit: next.limit });
            }
            _ => self.points.clear(),
        }
        if self.points.len() > SPAN + 1 {
            self.points.pop_front();
        }
    }

    pub fn pace(&self) -> Option<Pace> {
        self.points.back().map(|point| point.pace)
    }
}
