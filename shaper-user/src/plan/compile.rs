//! Makes the plan of each direction.

use std::net::{Ipv4Addr, Ipv6Addr};

use bytemuck::Zeroable;
use ipnet::{Ipv4Net, Ipv6Net};
use shaper_common::{
    key,
    plan::{self, KeyMask, Plan, RuleSet, Watch, feature},
};

use super::{
    Generation, Machine, Roster, Seat, Way,
    clocks::{pace_index, subscriber_paces},
    lookup::{Lookup, mask_of},
    roster::keyed_by,
    terms::{self, per_second},
};
use crate::rules::{Kind, Limit, Matches, Over, Per, Rate, Rule, Source};

pub struct Compiled {
    /// By direction.
    pub plans: [Box<Plan>; 2],
    pub lookup: Vec<u64>,
}

/// A rule as one direction sees it.
#[derive(Clone, Copy)]
struct Member<'a> {
    /// Its position among the interface's rules.
    position: usize,
    rule: &'a Rule,
    seat: &'a Seat,
}

struct Compiler<'a> {
    generation: &'a Generation,
    machine: Machine,
    lookup: Lookup,
}

/// `base` has what does not come from the rules.
pub fn compile(generation: &Generation, machine: Machine, base: &Plan) -> Compiled {
    let mut compiler = Compiler { generation, machine, lookup: Lookup::default() };
    let mut plans = Way::ALL.map(|way| {
        let mut plan = Box::new(Plan { way: way as u32, seeds: generation.seeds, ..*base });
        if let Some(end) = generation.trial_end {
            (plan.features, plan.trial_end) = (plan.features | feature::TRIAL, end);
        }
        let mut first = 0;
        for (index, roster) in generation.rosters.iter().enumerate() {
            plan.sets[index] = compiler.set(&mut plan, index, roster, way, first);
            first += plan.sets[index].watches as usize;
        }
        let rules = plan.sets.iter().map(|set| set.first + set.count).max().unwrap_or(0);
        plan.index_mask = rules.next_power_of_two() - 1;
        plan
    });
    for plan in &mut plans {
        plan.lookup_mask = compiler.lookup.words.len().next_power_of_two() as u32 - 1;
    }
    Compiled { plans, lookup: compiler.lookup.words }
}

/// Whether the packets of a direction that the rule counts are keyed by source and by destination.
pub fn counted_by(rule: &Rule, way: Way) -> Option<Per> {
    Some(match (rule.limit.as_ref().and_then(keyed_by)?, way.swaps(rule)) {
        (Per::Src, true) => Per::Dst,
        (Per::Dst, true) => Per::Src,
        (per, _) => per,
    })
}

impl Compiler<'_> {
    /// Writes the roster's rules of one direction into the plan, from index `first`.
    fn set(
        &mut self,
        plan: &mut Plan,
        index: usize,
        roster: &Roster,
        way: Way,
        first: usize,
    ) -> RuleSet {
        let all = roster.rules().enumerate().map(|(position, (rule, seat))| Member {
            position,
            rule,
            seat,
        });
        let (members, others): (Vec<_>, Vec<_>) =
            all.filter(|member| member.rule.enabled).partition(|member| way.has(member.rule));
        let mut set = self.matches(&members, way);
        (set.first, set.count) = (first as u32, members.len() as u32);

        for (bit, member) in members.iter().enumerate() {
            let mut rule = plan::Rule { slot: member.seat.slot, ..plan::Rule::zeroed() };
            if let Some(limit) = &member.rule.limit {
                rule = self.rule(*member, limit, index, way);
            }
            set.eager |= u64::from(rule.features & feature::EAGER != 0) << bit;
            if rule.features & feature::CONNECTIONS != 0 {
                set.connections |= 1 << bit;
                set.learning_end = set.learning_end.max(member.seat.learning_end);
            }
            plan.features |= rule.features;
            plan.rules[first + bit] = rule;
            set.indexes[RuleSet::place(1 << bit) as usize] = (first + bit) as u8;
        }
        if set.count > plan::UNROLLED {
            plan.features |= feature::MANY;
        }
        if set.count > 1 {
            plan.features |= feature::SEVERAL;
        }
        // Rules that were made together learn together; the rest have finished.
        let is_new = |member: &Member| {
            set.learning_end - member.seat.learning_end.min(set.learning_end)
                < 2 * shaper_common::SECOND
        };
        set.learning = set.connections & mask_of(&members, is_new);
        set.tracked = set.connections;

        let yielders = others.iter().filter(|member| yields(member.rule).is_some());
        for (offset, member) in members.iter().chain(yielders).enumerate() {
            set.watches = offset as u32 + 1;
            let Some((to, above)) = yields(member.rule) else { continue };
            let target = mask_of(&members, |member| member.rule.name == to);
            let counts = match above.kind() {
                Kind::Bits => 0,
                Kind::Packets => feature::PACKETS,
                Kind::Connections => feature::CONNECTIONS,
            };
            if counts == feature::CONNECTIONS && target != 0 {
                set.tracked |= target;
                plan.features |= feature::CONNECTIONS;
            }
            let above = per_second(above).map_or(u64::MAX, |amount| amount as u64);
            plan.watches[first + offset] = Watch {
                target,
                above,
                batch: (above / 64 / u64::from(self.machine.cpus)).min(1 << 30),
                counts,
                slot: member.seat.slot as u16,
                pace: pace_index(self.generation, index, member.position) as u16,
            };
            set.watched |= target;
            plan.features |= feature::YIELDS;
        }
        set
    }

    fn matches(&mut self, members: &[Member], way: Way) -> RuleSet {
        let limits = mask_of(members, |member| member.rule.limit.is_some());
        let of = |member: &Member<'_>, side: usize| side ^ usize::from(way.swaps(member.rule));
        let matches: Vec<&Matches> = members.iter().map(|member| &member.rule.matches).collect();
        let sided = || members.iter().zip(&matches);
        let lookup = &mut self.lookup;
        RuleSet {
            limits,
            allows: mask_of(members, |member| member.rule.limit.is_none()),
            unaddressed: mask_of(&matches, |all| {
                all.src.is_any()
                    && all.dst.is_any()
                    && all.proto.is_any()
                    && all.sport.is_any()
                    && all.dport.is_any()
            }),
            proto: lookup.protocols(&Vec::from_iter(matches.iter().map(|all| &all.proto)), limits),
            vlan: lookup.vlans(&Vec::from_iter(matches.iter().map(|all| &all.vlan))),
            ports: [0, 1].map(|side| {
                let sets = sided().map(|(member, all)| [&all.sport, &all.dport][of(member, side)]);
                lookup.ports(&Vec::from_iter(sets), limits)
            }),
            addresses: [0, 1].map(|side| {
                let sets = sided().map(|(member, all)| [&all.src, &all.dst][of(member, side)]);
                lookup.addresses(&Vec::from_iter(sets))
            }),
            ..RuleSet::zeroed()
        }
    }

    fn rule(&mut self, member: Member, limit: &Limit, roster: usize, way: Way) -> plan::Rule {
        let Member { position, rule, seat } = member;
        let subscribers = limit.table.as_ref().map(|table| {
            let rows = table.subscribers.iter().zip(&seat.subscribers[way as usize]);
            let prefixes =
                rows.flat_map(|(row, &key)| row.addresses.iter().map(move |&net| (net, key)));
            self.lookup.longest_prefixes(prefixes)
        });
        let (subscribers, shortcuts) = subscribers.unwrap_or_default();
        let period = match (limit.warm_up, limit.rate) {
            (Some(warm_up), _) => warm_up.period,
            (None, Rate::Limited { period, .. }) => period,
            (None, Rate::Unlimited) => Default::default(),
        };
        let cold_factor = limit.warm_up.map_or(1.0, |warm_up| warm_up.cold_factor);
        let fixed_point = |value: f64| (value * 65536.0).round() as u32;
        plan::Rule {
            features: features(limit, self.machine),
            slot: seat.slot,
            key: key_mask(limit, counted_by(rule, way)),
            salt: seat.salts[way as usize],
            total: seat.total(way),
            overhead: limit.overhead.into(),
            pace: pace_index(self.generation, roster, position) as u32,
            subscriber_paces: subscriber_paces(self.generation, roster) as u32,
            hold: terms::hold(limit),
            period: period.as_nanos() as u64,
            coldness: fixed_point(cold_factor - 1.0),
            // So that an unused bucket is cold after half the period.
            cooling: fixed_point(4.0 / (1.0 + cold_factor)),
            subscribers,
            shortcuts,
        }
    }
}

fn yields(rule: &Rule) -> Option<(&str, Rate)> {
    match &rule.limit.as_ref()?.follow.as_ref()?.source {
        Source::Yield { to, above } => Some((to, *above)),
        Source::Gauge { .. } => None,
    }
}

/// Whether a bucket that is made later differs from one that has been idle since now.
fn is_eager(limit: &Limit) -> bool {
    let backlog = matches!(limit.over, Over::Delay { initial_queue: Some(_), .. });
    limit.window || limit.initial.is_some() || backlog
}

fn features(limit: &Limit, machine: Machine) -> u32 {
    let (kind, keyed) = (limit.kind(), keyed_by(limit).is_some());
    let delays = matches!(limit.over, Over::Delay { .. });
    let peak = terms::peak_terms(limit, machine).is_some();
    // A lease has one price and no departure time.
    let cached = machine.tick.is_some() && limit.warm_up.is_none() && !delays && !peak;
    // A voucher lasts too long for a rate that moves, and takes from one bucket only.
    let steady = limit.follow.is_none() && limit.fair.is_none() && !limit.window;
    let source = limit.follow.as_ref().map(|follow| &follow.source);
    [
        (feature::KEYED, keyed),
        (feature::TOTAL, !keyed),
        (feature::TABLE, limit.table.is_some()),
        (feature::FAIR, limit.fair.is_some()),
        (feature::PACKETS, kind != Kind::Bits),
        (feature::CONNECTIONS, kind == Kind::Connections),
        (feature::OVERHEAD, limit.overhead != 0),
        (feature::WINDOW, limit.window),
        (feature::PEAK, peak),
        (feature::WARM_UP, limit.warm_up.is_some()),
        (feature::TURNS, source.is_some()),
        (feature::YIELDS, matches!(source, Some(Source::Yield { .. }))),
        (feature::DELAY, delays),
        (feature::SPARSE, delays && limit.per != Per::Flow),
        (feature::REJECT, limit.over == Over::Reject),
        (feature::OBSERVE, limit.observe),
        (feature::EAGER, is_eager(limit)),
        (feature::CACHED, cached),
        (feature::VOUCHERS, cached && keyed && steady),
    ]
    .into_iter()
    .filter_map(|(feature, used)| used.then_some(feature))
    .sum()
}

fn key_mask(limit: &Limit, per: Option<Per>) -> KeyMask {
    let v4 = Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, limit.prefix4).netmask().to_bits().to_be();
    let v6 = bytemuck::cast(
        Ipv6Net::new_assert(Ipv6Addr::UNSPECIFIED, limit.prefix6).netmask().octets(),
    );
    match per {
        Some(Per::Flow) => key::WHOLE_TUPLE,
        Some(Per::Src) => KeyMask { src4: v4, src6: v6, ..KeyMask::default() },
        Some(Per::Dst) => KeyMask { dst4: v4, dst6: v6, by_dst: 1, ..KeyMask::default() },
        Some(Per::Total) | None => KeyMask::default(),
    }
}
