//! Keys and their counters as plain text.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::{
    grid::grid,
    table::figures,
    text::{self, escaped},
};
use crate::{
    rules::protocol_name,
    snapshot::{Flow, Key},
};

/// One row a key, in the order given.
pub fn flow_table(flows: &[Flow]) -> String {
    let titles =
        ["RULE", "DIRECTION", "KEY", "PASSED", "BYTES", "DROPPED", "BYTES", "LOSS", "IDLE"];
    let rows = flows.iter().map(|flow| {
        let [passed, passed_bytes, dropped, dropped_bytes, loss] = figures(flow.traffic);
        [
            escaped(&flow.rule).into(),
            flow.direction.clone(),
            key(&flow.key),
            passed,
            passed_bytes,
            dropped,
            dropped_bytes,
            loss,
            flow.idle_seconds.map_or("-".into(), text::seconds),
        ]
    });
    grid(titles, 3, rows)
}

/// `udp 192.0.2.1:5000 > 192.0.2.2:53`, `from 192.0.2.0/24`, or a subscriber's name. A key
/// with no part is a `per total` bucket, or the one that all frames with no IP header share.
pub(super) fn key(key: &Key) -> String {
    let ends = match (key.src, key.dst) {
        (Some(src), Some(dst)) => {
            Some(format!("{} > {}", end(src, key.sport), end(dst, key.dport)))
        }
        (Some(src), None) => Some(format!("from {}", end(src, None))),
        (None, Some(dst)) => Some(format!("to {}", end(dst, None))),
        (None, None) => None,
    };
    let subscriber = key.subscriber.as_deref().map(|name| escaped(name).into());
    let parts: Vec<String> =
        [subscriber, key.proto.map(protocol), ends].into_iter().flatten().collect();
    if parts.is_empty() { "(shared)".into() } else { parts.join(" ") }
}

fn end(net: IpNet, port: Option<u16>) -> String {
    let address: IpAddr = net.addr();
    match port {
        _ if net.prefix_len() < net.max_prefix_len() => net.to_string(),
        Some(port) => SocketAddr::new(address, port).to_string(),
        None => address.to_string(),
    }
}

fn protocol(number: u8) -> String {
    protocol_name(number).map_or_else(|| format!("proto {number}"), Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::views::sample;

    #[test]
    fn each_kind_of_key_reads_as_what_it_is() {
        let flow = sample::flow("r", 5000, Default::default()).key;
        assert_eq!(key(&flow), "udp 192.0.2.1:5000 > 192.0.2.2:53");
        let v6 = Key { src: "2001:db8::1/128".parse().ok(), dst: "::1/128".parse().ok(), ..flow };
        assert_eq!(key(&v6), "udp [2001:db8::1]:5000 > [::1]:53");
        let source = Key { src: "2001:db8::/64".parse().ok(), ..Key::default() };
        assert_eq!(key(&source), "from 2001:db8::/64");
        assert_eq!(key(&Key { subscriber: Some("a\nb".into()), ..Key::default() }), r"a\nb");
    }

    #[test]
    fn wide_characters_keep_the_columns_straight() {
        let flows = ["東京", "oslo"].map(|rule| sample::flow(rule, 1, sample::traffic(1, 0)));
        let text = flow_table(&flows);
        let lines: Vec<_> = text.lines().collect();
        assert_eq!(lines[1].replace("東京", "oslo"), lines[2]);
    }
}
