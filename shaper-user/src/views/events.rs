//! A sampled refusal, as a line of text or of JSON.

use std::net::IpAddr;

use serde::Serialize;

use super::{flows::key, text::escaped};
use crate::snapshot::{Event, Key};

/// `2030-01-01T00:00:00.000Z eth0 ingress web: refused (rate) tcp 192.0.2.1:5000 > ...`
pub fn event_line(event: &Event) -> String {
    let record = EventRecord::from(event);
    let who = key(&Key {
        subscriber: event.subscriber.clone(),
        src: record.src.map(Into::into),
        dst: record.dst.map(Into::into),
        proto: record.proto,
        sport: record.sport,
        dport: record.dport,
    });
    let EventRecord { time, direction, reason, bytes, .. } = record;
    let (interface, rule) = (escaped(&event.interface), escaped(&event.rule));
    let verdict = if event.observed { "would refuse" } else { "refused" };
    format!("{time} {interface} {direction} {rule}: {verdict} ({reason}) {who}, {bytes} bytes")
}

/// The JSON form of an event. Its fields are named like those of a flow.
#[derive(Serialize)]
pub struct EventRecord<'a> {
    time: String,
    interface: &'a str,
    direction: &'a str,
    rule: &'a str,
    reason: &'a str,
    observed: bool,
    subscriber: Option<&'a str>,
    src: Option<IpAddr>,
    dst: Option<IpAddr>,
    proto: Option<u8>,
    sport: Option<u16>,
    dport: Option<u16>,
    bytes: u32,
}

impl<'a> From<&'a Event> for EventRecord<'a> {
    fn from(event: &'a Event) -> Self {
        let (src, dst) = event.addresses.unzip();
        let (sport, dport) = event.ports.unzip();
        Self {
            time: humantime::format_rfc3339_millis(event.time).to_string(),
            interface: &event.interface,
            direction: event.direction,
            rule: &event.rule,
            reason: event.reason,
            observed: event.observed,
            subscriber: event.subscriber.as_deref(),
            src,
            dst,
            proto: event.proto,
            sport,
            dport,
            bytes: event.bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_says_when_where_why_and_who() {
        let event = Event {
            time: std::time::UNIX_EPOCH,
            interface: "eth0".into(),
            direction: "ingress",
            rule: "a\x1b".into(),
            reason: "peak",
            observed: true,
            subscriber: Some("flat\n7".into()),
            addresses: Some(([192, 0, 2, 1].into(), [192, 0, 2, 2].into())),
            proto: Some(6),
            ports: Some((5000, 443)),
            bytes: 60,
        };
        assert_eq!(
            event_line(&event),
            "1970-01-01T00:00:00.000Z eth0 ingress a\\u{1b}: would refuse (peak) \
             flat\\n7 tcp 192.0.2.1:5000 > 192.0.2.2:443, 60 bytes"
        );
    }
}
