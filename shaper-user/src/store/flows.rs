//! Lists buckets with their counters.

use std::{cmp::Reverse, net::IpAddr};

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use shaper_common::{
    SECOND, key,
    packet::{Tuple, UNKNOWN_PROTO, family, portage},
    state::{self, Seen, Tally},
    voucher::{self, Voucher},
};

use super::{Store, peek};
use crate::{
    plan::{Way, counted_by},
    rules::{Limit, Per, Rule},
    snapshot::{Flow, Key, Traffic},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pick {
    All,
    /// N keys: up to half that lost the most packets, and the rest that offered the most bytes.
    Top(usize),
}

/// A bucket, before the costly part of describing it.
struct Row {
    /// The position of its rule.
    rule: u8,
    way: Way,
    whose: Whose,
    /// Passed and dropped.
    tallies: [Tally; 2],
    key: u64,
    seen: Seen,
}

impl Row {
    fn by_bytes(&self) -> Reverse<u64> {
        Reverse(self.tallies[0].plus(self.tallies[1]).bytes)
    }

    fn by_losses(&self) -> Reverse<u64> {
        Reverse(self.tallies[1].packets)
    }
}

#[derive(Clone, Copy)]
enum Whose {
    Everyone,
    /// A position in the rule's table.
    Subscriber(u32),
    /// An index of the flow table's owners.
    Owner(u32),
    /// In the flow table. Its owner, rule and direction are looked for only if it is listed.
    Unknown,
}

impl Store {
    /// The buckets of the rules in force, or of the one that is named, busiest first. `hashed`
    /// visits every bucket of the flow table.
    pub fn flows(
        &self,
        name: Option<&str>,
        pick: Pick,
        now: u64,
        hashed: impl FnOnce(&mut dyn FnMut(u64, &state::Flow)) -> Result<()>,
    ) -> Result<Vec<Flow>> {
        let roster = &self.generation.rosters[self.generation.active(now)];
        let cached = self.cached();
        let mut rows = Vec::new();
        let mut add = |rule, way, whose, key, flow: &state::Flow| {
            let mut tallies = [flow.passed.get(), flow.dropped.get()];
            if let Some(more) = cached.get(&key) {
                tallies = [tallies[0].plus(more[0]), tallies[1].plus(more[1])];
            }
            rows.push(Row { rule, way, whose, tallies, key, seen: Seen(flow.seen.get()) });
            // Trimmed as it grows, so that memory follows the answer and not the table.
            if let Pick::Top(count) = pick
                && rows.len() > count.saturating_mul(8).saturating_add(4096)
            {
                keep_candidates(&mut rows, count);
            }
        };

        let mut tags = HashMap::default();
        for (position, (rule, seat)) in (0..).zip(roster.rules()) {
            if rule.limit.is_none() || name.is_some_and(|name| name != rule.name) {
                continue;
            }
            for way in Way::ALL.into_iter().filter(|way| way.has(rule)) {
                if counted_by(rule, way).is_some() {
                    tags.insert(seat.salts[way as usize] as u32, (position, way));
                } else {
                    let key = seat.total(way);
                    add(
                        position,
                        way,
                        Whose::Everyone,
                        key,
                        &self.shared().totals[key::index(key) as usize].flow,
                    );
                }
                for (row, &key) in (0..).zip(&seat.subscribers[way as usize]) {
                    add(
                        position,
                        way,
                        Whose::Subscriber(row),
                        key,
                        &self.subscribers[key::index(key) as usize].flow,
                    );
                }
            }
        }
        if !tags.is_empty() {
            // With no name, only the keys of rules that are gone are left out, and they are the fewer.
            let named = name.is_some();
            let owners = self.table.owners.iter();
            let marked = owners.filter(|owner| tags.contains_key(&owner.tag.get()) == named);
            let marked: HashSet<_> = marked.map(|owner| owner.key.get()).collect();
            hashed(&mut |key, flow| {
                if marked.contains(&key) == named {
                    add(0, Way::Ingress, Whose::Unknown, key, flow);
                }
            })?;
        }
        if let Pick::Top(count) = pick {
            keep_top(&mut rows, count);
        }
        self.find_owners(&mut rows, &tags);
        rows.sort_by_key(Row::by_bytes);
        Ok(rows
            .iter()
            .map(|row| self.describe(row, &roster.limits.rules[usize::from(row.rule)], now))
            .collect())
    }

    /// Completes the rows of the flow table, and drops those whose keys have been evicted since.
    fn find_owners(&self, rows: &mut Vec<Row>, tags: &HashMap<u32, (u8, Way)>) {
        let is_unknown = |row: &Row| matches!(row.whose, Whose::Unknown);
        let unknown = rows.iter_mut().filter(|row| is_unknown(row));
        let mut unknown: HashMap<_, _> = unknown.map(|row| (row.key, row)).collect();
        for (index, owner) in (0..).zip(self.table.owners.iter()) {
            if let Some(row) = unknown.get_mut(&owner.key.get())
                && let Some(&(rule, way)) = tags.get(&owner.tag.get())
            {
                (row.rule, row.way, row.whose) = (rule, way, Whose::Owner(index));
            }
        }
        rows.retain(|row| !is_unknown(row));
    }

    /// What caches and vouchers have counted for each key and not yet added to its bucket.
    fn cached(&self) -> HashMap<u64, [Tally; 2]> {
        let mut cached: HashMap<u64, [Tally; 2]> = HashMap::default();
        let entries = self
            .locals
            .iter()
            .flat_map(|local| local.cache.entries())
            .map(|entry| peek(entry).unsettled());
        let vouchers = self.table.vouchers.iter().flatten().map(Voucher::unsettled);
        for held in entries.chain(vouchers).filter(|held| held.served.packets != 0) {
            let sum = &mut cached.entry(held.key()).or_default()[usize::from(!held.passed)];
            *sum = sum.plus(held.served);
        }
        cached
    }

    fn describe(&self, row: &Row, rule: &Rule, now: u64) -> Flow {
        let key = rule.limit.as_ref().map(|limit| match row.whose {
            Whose::Everyone | Whose::Unknown => Key::default(),
            Whose::Subscriber(position) => {
                let table = limit.table.as_ref();
                let name = table.map(|table| table.subscribers[position as usize].name.clone());
                Key { subscriber: name, ..Key::default() }
            }
            Whose::Owner(index) => key_of(
                &self.table.owners[index as usize].tuple.get(),
                limit,
                counted_by(rule, row.way),
            ),
        });
        let vouched = voucher::expiry(row.key, row.seen, |at| self.table.vouchers.get(at as usize));
        let last = row.seen.time().max(vouched.unwrap_or(0).saturating_sub(voucher::LIFETIME));
        Flow {
            rule: rule.name.clone(),
            direction: row.way.word().into(),
            key: key.unwrap_or_default(),
            traffic: Traffic { passed: row.tallies[0].into(), dropped: row.tallies[1].into() },
            idle_seconds: (row.seen.0 != 0)
                .then(|| now.saturating_sub(last) as f64 / SECOND as f64),
        }
    }
}

/// Leaves every row that can still be among the `count` top ones.
fn keep_candidates(rows: &mut Vec<Row>, count: usize) {
    if rows.len() > count.saturating_mul(2) {
        rows.select_nth_unstable_by_key(count, Row::by_bytes);
        rows[count..].select_nth_unstable_by_key(count, Row::by_losses);
        rows.truncate(2 * count);
    }
}

/// The most limited keys get places of their own: under a packet rule they may send few bytes.
fn keep_top(rows: &mut Vec<Row>, count: usize) {
    rows.sort_unstable_by_key(Row::by_losses);
    let limited = rows.iter().take(count / 2).filter(|row| row.tallies[1].packets > 0).count();
    rows[limited..].sort_unstable_by_key(Row::by_bytes);
    rows.truncate(count);
}

/// Source and destination, if the packet had an IP header.
pub fn addresses(tuple: &Tuple) -> Option<(IpAddr, IpAddr)> {
    let address = |words: [u32; 4]| match tuple.family {
        family::V4 => Some(IpAddr::from(words[0].to_ne_bytes())),
        family::V6 => Some(IpAddr::from(bytemuck::cast::<_, [u8; 16]>(words))),
        _ => None,
    };
    address(tuple.src).zip(address(tuple.dst))
}

/// The protocol and the ports, as far as they are known.
pub fn transport(tuple: &Tuple) -> (Option<u8>, Option<(u16, u16)>) {
    let [source, destination] = tuple.raw_ports().map(u16::from_be);
    let known = tuple.is_ip() && tuple.proto != UNKNOWN_PROTO;
    let ports = (known && tuple.portage == portage::KNOWN).then_some((source, destination));
    (known.then_some(tuple.proto as u8), ports)
}

/// The part of a tuple that a limit's key is made of.
fn key_of(tuple: &Tuple, limit: &Limit, per: Option<Per>) -> Key {
    let Some((src, dst)) = addresses(tuple) else { return Key::default() };
    let network = |address: IpAddr| {
        let length = if address.is_ipv4() { limit.prefix4 } else { limit.prefix6 };
        IpNet::new(address, length).ok().map(|net| net.trunc())
    };
    match per {
        Some(Per::Src) => Key { src: network(src), ..Key::default() },
        Some(Per::Dst) => Key { dst: network(dst), ..Key::default() },
        _ => {
            let (proto, ports) = transport(tuple);
            let (sport, dport) = ports.unzip();
            Key {
                subscriber: None,
                src: Some(src.into()),
                dst: Some(dst.into()),
                proto,
                sport,
                dport,
            }
        }
    }
}
