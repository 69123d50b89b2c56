//! Says in plain English what a rule does, so that a misread unit or key shows at once.

use std::time::Duration;

use super::{
    Amount, Direction, Kind, Limit, Matches, Over, Per, Rate, Rule, Size, Source, Time, lists,
    quoted,
    spell::{self, BITS, BYTES, Ladder},
};

/// One sentence, such as `each flow is limited to 3 Mbit/s (375 kB/s), burst 24 Mbit (8 s); the
/// excess is dropped`.
pub fn describe(rule: &Rule) -> String {
    let scope = scope(&rule.matches);
    let mut text = match (&rule.limit, scope.as_str()) {
        (None, "") => "all packets bypass every limit".to_owned(),
        (None, scope) => format!("packets{scope} bypass every limit"),
        (Some(limit), "") => sentence(limit),
        (Some(limit), scope) => format!("of packets{scope}, {}", sentence(limit)),
    };
    if rule.direction == Direction::Both {
        text += "; egress likewise, with source and destination swapped";
    }
    if !rule.enabled {
        text += " (disabled)";
    }
    text
}

/// What a user who left `per` at its default may not expect.
pub fn advice(rule: &Rule) -> Option<&'static str> {
    let limit = rule.limit.as_ref()?;
    let limits = limit.rate != Rate::Unlimited && !limit.rate.is_zero();
    (limit.per == Per::Flow && limits).then_some(
        "every connection has its own limit; \
         for a cap on a host or on the link, use --per src or --per total",
    )
}

fn scope(matches: &Matches) -> String {
    let parts = [
        ("of protocol", lists::spell(&matches.proto)),
        ("from", lists::spell(&matches.src)),
        ("from port", lists::spell(&matches.sport)),
        ("to", lists::spell(&matches.dst)),
        ("to port", lists::spell(&matches.dport)),
        ("on VLAN", lists::spell(&matches.vlan)),
    ];
    let few = |items: &[&str]| match items.len() {
        ..=4 => items.join(", "),
        all => format!("{} and {} more", items[..3].join(", "), all - 3),
    };
    let part = |(lead, items): &(&str, Vec<String>)| {
        let include: Vec<_> =
            items.iter().map(String::as_str).filter(|i| !i.starts_with('!')).collect();
        let exclude: Vec<_> = items.iter().filter_map(|item| item.strip_prefix('!')).collect();
        match (include.is_empty(), exclude.is_empty()) {
            (true, true) => String::new(),
            (false, true) => format!(" {lead} {}", few(&include)),
            (true, false) => format!(" not {lead} {}", few(&exclude)),
            (false, false) => format!(" {lead} {} (but not {})", few(&include), few(&exclude)),
        }
    };
    parts.iter().map(part).collect()
}

fn sentence(limit: &Limit) -> String {
    let who = holder(limit, limit.per);
    let mut text = match limit.table.as_ref().map(|table| table.subscribers.len()) {
        Some(1) => format!("1 subscriber has its own rate, and otherwise {who}"),
        Some(count) => format!("{count} subscribers have their own rates, and otherwise {who}"),
        None => who,
    };
    let rate = limit.rate;
    match rate {
        Rate::Unlimited if limit.table.is_none() => return text + " is only counted",
        Rate::Unlimited => text += " is only counted",
        _ if rate.is_zero() && rate.kind() == Kind::Connections => {
            text += " may open no connection"
        }
        _ if rate.is_zero() => text += " may pass nothing",
        _ if limit.window => text += &format!(" has a quota of {}", both_units(rate)),
        _ => {
            text += &format!(" is limited to {}", both_units(rate));
            text += &match limit.burst_at(rate, None) {
                Amount { millionths: 0, .. } => ", no burst".to_owned(),
                burst => format!(", burst {}", with_time(burst, rate)),
            };
            text.extend(limit.initial.map(|size| format!(", starting with {}", size.at(rate))));
        }
    }
    text.extend(clauses(limit).into_iter().flatten().map(|clause| format!(", {clause}")));
    text + "; " + &excess(limit)
}

fn holder(limit: &Limit, per: Per) -> String {
    let side = match per {
        Per::Flow => return "each flow".into(),
        Per::Total => return "the total".into(),
        Per::Src => "source",
        Per::Dst => "destination",
    };
    match (limit.prefix4, limit.prefix6) {
        (32, 64) => format!("each {side}"),
        (v4, v6) => format!("each {side} /{v4} (IPv6 /{v6})"),
    }
}

fn clauses(limit: &Limit) -> [Option<String>; 5] {
    [
        limit.peak.map(|peak| format!("never faster than {}", both_units(peak))),
        limit.fair.map(|per| format!("with a fair share for {}", holder(limit, per))),
        limit.warm_up.map(|warm_up| {
            format!(
                "warming up from 1/{} of the rate over {}",
                warm_up.cold_factor,
                Time(warm_up.period)
            )
        }),
        limit.follow.as_ref().map(|follow| {
            let when = match &follow.source {
                Source::Gauge { gauge, low, high } => {
                    let [low, high] = [*low, *high].map(|mark| spell::mark(gauge, mark));
                    format!("as {gauge} rises from {low} to {high}")
                }
                Source::Yield { to, above } => {
                    format!("while {} passes more than {}", quoted(to), both_units(*above))
                }
            };
            format!("falling to {} {when}", both_units(follow.min_rate))
        }),
        (limit.overhead != 0).then(|| format!("adding {} bytes to each packet", limit.overhead)),
    ]
}

fn excess(limit: &Limit) -> String {
    let rate = limit.rate;
    let what =
        if limit.kind() == Kind::Connections { "a connection over that" } else { "the excess" };
    match limit.over {
        _ if limit.observe => format!("{what} is only counted (observe)"),
        Over::Drop => format!("{what} is dropped"),
        Over::Reject => format!("{what} is dropped and its sender told"),
        Over::Delay { queue, initial_queue } => {
            let room = match limit.queue_at(rate) {
                Amount { millionths: 0, .. } => {
                    queue.unwrap_or(Size::Time(Duration::from_millis(100))).to_string()
                }
                room => with_time(room, rate),
            };
            let start = initial_queue.map(|size| format!(", which starts with {size}"));
            format!("{what} waits in a queue of {room}{}", start.unwrap_or_default())
        }
    }
}

/// `3 Mbit/s (375 kB/s)`, since `tc` and others read some spellings as the other unit.
fn both_units(rate: Rate) -> String {
    let text = rate.to_string();
    match (rate, text.split_once('/')) {
        (Rate::Limited { amount, .. }, Some((count, per))) if amount.kind == Kind::Bits => {
            let other = if count.ends_with("bit") { BYTES } else { BITS };
            format!("{text} ({}/{per})", rounded_on(other, amount))
        }
        _ => text,
    }
}

/// `24 Mbit (8 s)`.
fn with_time(amount: Amount, rate: Rate) -> String {
    const UNITS: [(f64, &str); 5] =
        [(86_400.0, "days"), (3600.0, "h"), (60.0, "min"), (1.0, "s"), (1e-3, "ms")];
    let Rate::Limited { amount: each, period } = rate else { return amount.to_string() };
    let seconds = amount.millionths as f64 / each.millionths as f64 * period.as_secs_f64();
    let (size, unit) = UNITS.into_iter().find(|(size, _)| seconds >= *size).unwrap_or((1e-6, "us"));
    let amount = match amount.to_string() {
        long if amount.kind == Kind::Bits && long.len() > 12 => rounded_on(BITS, amount),
        exact => exact,
    };
    format!("{amount} ({} {unit})", rounded(seconds / size)).replace("(1 days)", "(1 day)")
}

fn rounded_on(ladder: Ladder, amount: Amount) -> String {
    let (unit, size) = ladder.rung(amount.millionths);
    format!("{} {unit}", rounded(amount.millionths as f64 / size as f64))
}

/// Four figures, with no zeros at the end.
fn rounded(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}
