//! Reads and prints the elements of a match: addresses, protocols, ports and VLAN ids.

use std::{net::IpAddr, ops::RangeInclusive};

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use super::{Files, Invalid, Set, error::closest, quoted};
use crate::refuse;

pub(super) const MAX_ELEMENTS: usize = 100_000;

/// The first name of a number is the one printed.
const PROTOCOLS: [(&str, u8); 21] = [
    ("icmp", 1),
    ("igmp", 2),
    ("ipip", 4),
    ("tcp", 6),
    ("udp", 17),
    ("dccp", 33),
    ("ipv6", 41),
    ("rsvp", 46),
    ("gre", 47),
    ("esp", 50),
    ("ah", 51),
    ("icmpv6", 58),
    ("icmp6", 58),
    ("ipv6-icmp", 58),
    ("eigrp", 88),
    ("ospf", 89),
    ("pim", 103),
    ("vrrp", 112),
    ("l2tp", 115),
    ("sctp", 132),
    ("udplite", 136),
];

pub fn protocol_name(number: u8) -> Option<&'static str> {
    PROTOCOLS.iter().find(|(_, known)| *known == number).map(|(name, _)| *name)
}

pub(super) trait Element: PartialEq + Sized {
    fn order(&self) -> impl Ord + use<Self>;
    fn spell(&self) -> String;
}

impl Element for IpNet {
    fn order(&self) -> impl Ord + use<> {
        *self
    }

    fn spell(&self) -> String {
        if self.prefix_len() == self.max_prefix_len() {
            self.addr().to_string()
        } else {
            self.to_string()
        }
    }
}

impl Element for u8 {
    fn order(&self) -> impl Ord + use<> {
        *self
    }

    fn spell(&self) -> String {
        protocol_name(*self).map_or_else(|| self.to_string(), str::to_owned)
    }
}

impl Element for RangeInclusive<u16> {
    fn order(&self) -> impl Ord + use<> {
        (*self.start(), *self.end())
    }

    fn spell(&self) -> String {
        match (self.start(), self.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        }
    }
}

pub(super) fn spell<T: Element>(set: &Set<T>) -> Vec<String> {
    let excluded = set.exclude.iter().map(|element| format!("!{}", element.spell()));
    set.include.iter().map(T::spell).chain(excluded).collect()
}

/// Reads a list, in which order and repeats mean nothing. A fault comes with its item's index.
pub(super) fn parse<T: Element>(
    items: &[String],
    element: impl Fn(&str, &mut Vec<T>) -> Result<(), Invalid>,
) -> Result<Set<T>, Vec<(Option<usize>, Invalid)>> {
    let mut set = Set::default();
    if matches!(items, [only] if only.trim().eq_ignore_ascii_case("any")) {
        return Ok(set);
    }
    let mut faults = Vec::new();
    for (index, item) in items.iter().enumerate() {
        for text in item.split([',', '\n']).map(str::trim).filter(|text| !text.is_empty()) {
            let added = match text.strip_prefix('!') {
                Some(text) => element(text.trim(), &mut set.exclude),
                None => element(text, &mut set.include),
            };
            faults.extend(added.err().map(|fault| (Some(index), fault)));
            if set.include.len() + set.exclude.len() > MAX_ELEMENTS {
                return Err(vec![(None, Invalid("a list holds at most 100,000 entries".into()))]);
            }
        }
    }
    // An empty list must not come to mean every packet, least of all in an `allow` rule.
    if faults.is_empty() && set.is_any() {
        faults.push((None, Invalid("the list is empty; leave it out to match all".into())));
    }
    for list in [&mut set.include, &mut set.exclude] {
        list.sort_unstable_by_key(T::order);
        list.dedup();
    }
    if faults.is_empty() { Ok(set) } else { Err(faults) }
}

/// An address, a prefix or a range; or `@FILE`, with one of these on each line.
pub(super) fn addresses_or_file(
    text: &str,
    files: Files<'_>,
    list: &mut Vec<IpNet>,
) -> Result<(), Invalid> {
    let Some(path) = text.strip_prefix('@') else { return addresses(text, list) };
    let before = list.len();
    for (line, number) in files.read(path)?.lines().zip(1..) {
        let entry = line.split(['#', ';']).next().unwrap_or_default().trim();
        if !entry.is_empty() && list.len() <= MAX_ELEMENTS {
            addresses(entry, list)
                .map_err(|fault| Invalid(format!("{}, line {number}: {fault}", quoted(path))))?;
        }
    }
    if list.len() == before {
        refuse!("{} holds no address", quoted(path));
    }
    Ok(())
}

/// An address, a prefix, or a range such as `192.0.2.10-192.0.2.20`.
pub(super) fn addresses(text: &str, list: &mut Vec<IpNet>) -> Result<(), Invalid> {
    let address = |part: &str| {
        part.trim()
            .parse::<IpAddr>()
            .map_err(|_| Invalid(format!("{} is not an IP address or prefix", quoted(text))))
    };
    if let Some((start, length)) = text.split_once('/') {
        let start = address(start)?;
        match length.trim().parse().ok().and_then(|length| IpNet::new(start, length).ok()) {
            Some(prefix) => list.push(prefix.trunc()),
            None => {
                let most = IpNet::from(start).max_prefix_len();
                refuse!("{} needs a prefix length from 0 to {most}", quoted(text))
            }
        }
    } else if let Some((first, last)) = text.split_once('-') {
        list.extend(match (address(first)?, address(last)?) {
            (IpAddr::V4(a), IpAddr::V4(b)) if a <= b => IpSubnets::from(Ipv4Subnets::new(a, b, 0)),
            (IpAddr::V6(a), IpAddr::V6(b)) if a <= b => IpSubnets::from(Ipv6Subnets::new(a, b, 0)),
            _ => refuse!("{} does not run upwards within IPv4 or IPv6", quoted(text)),
        });
    } else {
        list.push(address(text)?.into());
    }
    Ok(())
}

pub(super) fn protocol(text: &str, list: &mut Vec<u8>) -> Result<(), Invalid> {
    let named = PROTOCOLS.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    let Some(number) = named.map(|(_, number)| *number).or_else(|| text.parse().ok()) else {
        let meant = closest(text, PROTOCOLS.iter().map(|(name, _)| *name)).unwrap_or("tcp");
        refuse!("{} is not a protocol's name, such as {meant}, or a number to 255", quoted(text))
    };
    list.push(number);
    Ok(())
}

/// A port or VLAN id up to `most`, or a range of them.
pub(super) fn range(
    text: &str,
    most: u16,
    list: &mut Vec<RangeInclusive<u16>>,
) -> Result<(), Invalid> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first > last => refuse!("{} runs backwards", quoted(text)),
        (Ok(first), Ok(last)) if last <= most => list.push(first..=last),
        _ => refuse!("{} is not a number from 0 to {most}, or a range like 10-20", quoted(text)),
    }
    Ok(())
}
