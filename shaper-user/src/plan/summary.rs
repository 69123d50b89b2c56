//! What it takes to turn counters into statistics. It holds no address, so any user may read it.

use serde::{Deserialize, Serialize};
use shaper_common::{
    SECOND,
    state::{Board, Counters, RuleCounters, Tally},
};

use super::{
    Generation, Seat, active,
    clocks::gauge_rate,
    terms::{per_second, rates},
};
use crate::{
    rules::{Kind, Rate, Rule, Source, Word},
    snapshot::{Count, FlowTable, GaugeStatus, InterfaceStats, RateNow, RuleStats, Traffic, Unit},
    store::peek,
};

#[derive(Serialize, Deserialize)]
pub struct Summary {
    /// The capacity of the flow table; 0 if there is none.
    flows: u32,
    table: u32,
    trial_end: Option<u64>,
    rosters: Vec<Vec<Entry>>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    /// With no counts and no rate.
    described: RuleStats,
    slot: u32,
    tag: u32,
    baseline: [u64; 16],
    limit: Option<Rates>,
}

#[derive(Serialize, Deserialize)]
struct Rates {
    kind: Kind,
    /// The rule's own, and its lowest.
    rates: [Rate; 2],
    gauge_marks: Option<[f64; 2]>,
    yield_above: Option<f64>,
}

/// Which rule a reading of a gauge is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GaugeMark {
    pub slot: u32,
    pub tag: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub value: f64,
    pub time: u64,
}

/// The sum over all CPUs of some of their counters.
pub fn sum<T: bytemuck::Pod>(counters: &[Counters], part: impl Fn(&Counters) -> &T) -> T {
    let mut total = T::zeroed();
    for cpu in counters {
        let words = bytemuck::cast_slice_mut::<T, u64>(std::slice::from_mut(&mut total));
        let own = bytemuck::cast_slice::<T, u64>(std::slice::from_ref(part(cpu)));
        words.iter_mut().zip(own).for_each(|(total, own)| *total = total.wrapping_add(peek(own)));
    }
    total
}

impl From<Tally> for Count {
    fn from(Tally { packets, bytes }: Tally) -> Self {
        Self { packets, bytes }
    }
}

fn traffic(passed: Tally, dropped: Tally) -> Traffic {
    Traffic { passed: passed.into(), dropped: dropped.into() }
}

impl Summary {
    pub fn new(generation: &Generation, flows: u32, table: u32) -> Self {
        let rosters =
            generation.rosters.iter().map(|roster| roster.rules().map(Entry::new).collect());
        Self { flows, table, trial_end: generation.trial_end, rosters: rosters.collect() }
    }

    /// Fills in all that the pipeline counts.
    pub fn stats(
        &self,
        counters: &[Counters],
        board: &Board,
        now: u64,
        reading: impl Fn(GaugeMark) -> Option<Reading>,
    ) -> InterfaceStats {
        let [ingress, egress] = sum(counters, |cpu| &cpu.ways);
        let trial_left = self.trial_end.and_then(|end| end.checked_sub(now));
        let entries = self.rosters.get(active(self.trial_end, now));
        let rules =
            entries.into_iter().flatten().map(|entry| entry.stats(counters, board, now, &reading));
        InterfaceStats {
            total: traffic(
                ingress.passed.plus(egress.passed),
                ingress.dropped.plus(egress.dropped),
            ),
            ingress: traffic(ingress.passed, ingress.dropped),
            egress: traffic(egress.passed, egress.dropped),
            protected: ingress.protected.plus(egress.protected).into(),
            unparsed: ingress.unparsed.plus(egress.unparsed).into(),
            flow_table: (self.flows != 0).then(|| FlowTable {
                keys: board.table.keys(self.table),
                capacity: self.flows.into(),
                flooded: board.table.is_overrun(now),
            }),
            trial_seconds_left: trial_left.map(|left| left as f64 / SECOND as f64),
            rules: rules.collect(),
            ..InterfaceStats::default()
        }
    }
}

impl Entry {
    fn new((rule, seat): (&Rule, &Seat)) -> Self {
        let limit = rule.limit.as_ref();
        let described = RuleStats {
            name: rule.name.clone(),
            direction: rule.direction.word().into(),
            action: limit.map_or("allow", |limit| limit.over.word()).into(),
            per: limit.map(|limit| limit.per.word().into()),
            enabled: rule.enabled,
            observe: limit.is_some_and(|limit| limit.observe),
            ..RuleStats::default()
        };
        let limit = limit.map(|limit| {
            let (gauge_marks, yield_above) =
                match limit.follow.as_ref().map(|follow| &follow.source) {
                    Some(&Source::Gauge { low, high, .. }) => (Some([low, high]), None),
                    Some(&Source::Yield { above, .. }) => (None, per_second(above)),
                    None => (None, None),
                };
            Rates { kind: limit.kind(), rates: rates(limit), gauge_marks, yield_above }
        });
        Self { described, slot: seat.slot, tag: seat.tag, baseline: seat.baseline, limit }
    }

    fn stats(
        &self,
        counters: &[Counters],
        board: &Board,
        now: u64,
        reading: impl Fn(GaugeMark) -> Option<Reading>,
    ) -> RuleStats {
        let slot = self.slot as usize;
        let words: [u64; 16] = bytemuck::cast(sum(counters, |cpu| &cpu.rules[slot]));
        let own: [u64; 16] =
            std::array::from_fn(|word| words[word].wrapping_sub(self.baseline[word]));
        let own: RuleCounters = bytemuck::cast(own);
        let mut stats = RuleStats {
            traffic: traffic(own.passed, own.dropped),
            delayed: own.delayed.into(),
            marked: own.marked.into(),
            rejected: own.rejected.into(),
            would_drop: own.would_drop.into(),
            untracked: own.untracked.into(),
            ..self.described.clone()
        };
        let Some(limit) = &self.limit else { return stats };
        let is_busy = |above| board.meters[slot].last_second(now) as f64 > above;
        let mut rate = limit.rates[usize::from(limit.yield_above.is_some_and(is_busy))];
        if let Some(marks) = limit.gauge_marks {
            let reading = reading(GaugeMark { slot: self.slot, tag: self.tag });
            rate = reading.map_or(rate, |reading| gauge_rate(limit.rates, marks, reading.value));
            stats.gauge = Some(GaugeStatus {
                reading: reading.map(|reading| reading.value),
                age_seconds: reading
                    .map(|reading| now.saturating_sub(reading.time) as f64 / SECOND as f64),
            });
        }
        let unit = match limit.kind {
            Kind::Bits => Unit::Bytes,
            Kind::Packets => Unit::Packets,
            Kind::Connections => Unit::Connections,
        };
        stats.rate = per_second(rate).map(|per_second| RateNow { unit, per_second });
        stats
    }
}
