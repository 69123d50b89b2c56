//! Tables of subscribers.

use std::{fs, net::Ipv4Addr};

use shaper::snapshot::Flow;
use shaper_tests::{packet, wire::Wire};

use super::*;

const ATTACH: &str = "attach -i eth0 --proto udp --per src --rate 1packet/day --table plans.csv";
const PLANS: &str = "\u{feff}Plans for May\r\n\r\nAddress;Town;Name;Rate\r\n\
    10.1.0.0/16;Ys;ann;3packets/day\r\n10.2.0.1;Ys;ann;\r\n;;;\r\n\
    10.1.2.0/24;Ur;bo;5packets/day\r\n2001:db8::/56;Ur;cy;4packets/day\r\n";

/// Sends ten packets from each source in turn, and counts those that arrive.
fn delivered_from<const N: usize>(pair: &Pair, sources: [&str; N]) -> Result<[u64; N]> {
    let receiver = udp::Receiver::bind(&pair.server, PORT)?;
    let wire = Wire::open(&pair.client, IFACE)?;
    for (source, port) in sources.iter().zip(1..) {
        let server = if source.contains(':') { "[fd00::2]:9000" } else { "10.0.0.2:9000" };
        let frame = packet::udp(&format!("{source}:{port}"), server, 100);
        (0..10).try_for_each(|_| wire.send(&frame).map(drop))?;
    }
    let received = receiver.finish()?;
    Ok(std::array::from_fn(|index| received.from_port(index as u16 + 1).packets()))
}

fn attached(plans: &str) -> Result<Pair> {
    let pair = Pair::new()?;
    // Some hosts check that a source can be answered.
    pair.server.run("ip route add 10.0.0.0/8 dev eth0")?;
    pair.server.write("plans.csv", plans)?;
    pair.server.shaper(ATTACH)?;
    Ok(pair)
}

#[test]
fn the_longest_prefix_wins_and_rows_of_one_name_share_a_bucket() -> Result<()> {
    let pair = attached(PLANS)?;
    let sources = ["10.1.0.1", "10.2.0.1", "10.1.2.3", "[2001:db8:0:1::1]", "10.3.0.1", "10.3.0.2"];
    assert_eq!(delivered_from(&pair, sources)?, [3, 0, 5, 4, 1, 1]);

    let json: serde_json::Value =
        serde_json::from_str(&pair.server.shaper("flows -i eth0 --all --json")?)?;
    let flows: Vec<Flow> = serde_json::from_value(json["flows"].clone())?;
    let counters = |name: &str| {
        let flow = flows.iter().find(|flow| flow.key.subscriber.as_deref() == Some(name))?;
        Some((flow.traffic.passed.packets, flow.traffic.dropped.packets))
    };
    assert_eq!(["ann", "bo", "cy"].map(counters), [(3, 17), (5, 5), (4, 6)].map(Some));
    Ok(())
}

#[test]
fn an_edited_table_leaves_the_other_subscribers_alone() -> Result<()> {
    let pair = attached(PLANS)?;
    assert_eq!(delivered_from(&pair, ["10.1.0.1", "10.1.2.3"])?, [3, 5]);
    let edited = "name,address,rate\ndee,10.4.0.1,7packets/day\nbo,10.1.2.0/24,unlimited\n\
                  ann,10.1.0.0/16,3packets/day\n";
    pair.server.write("plans.csv", edited)?;
    pair.server.shaper("set -i eth0 --table plans.csv")?;
    let sources = ["10.1.0.1", "10.1.2.3", "10.4.0.1", "[2001:db8::1]"];
    assert_eq!(delivered_from(&pair, sources)?, [0, 10, 7, 1]);
    Ok(())
}

#[test]
fn a_bad_row_changes_nothing_and_show_gives_the_table_back() -> Result<()> {
    let Pair { server, client: _client } = attached(PLANS)?;
    server.write("plans.csv", format!("{PLANS}10.2.0.1;Ur;dee;1pps\r\n"))?;
    assert_fails(
        server.try_shaper(ATTACH)?,
        2,
        "line 9: 10.2.0.1 belongs to another subscriber, on line 5",
    );

    // The kernel holds the table, so `set` needs no file.
    fs::remove_file(server.dir().join("plans.csv"))?;
    server.shaper("set -i eth0 --rate 2packets/day")?;
    server.shaper("show --output saved")?;
    assert_eq!(
        fs::read_to_string(server.dir().join("saved/eth0-ingress.csv"))?,
        "name,address,rate\nann,10.1.0.0/16,3packets/day\nann,10.2.0.1,3packets/day\n\
         bo,10.1.2.0/24,5packets/day\ncy,2001:db8::/56,4packets/day\n"
    );
    Ok(())
}

#[test]
fn a_table_and_a_list_of_100_000_are_in_force_to_their_ends() -> Result<()> {
    let addresses = || (0..100_000).map(|index| Ipv4Addr::from(0x0a10_0000 + 2 * index));
    let rows = addresses().map(|address| format!("s{address},{address},6packets/day\n"));
    let pair = attached(&rows.collect::<String>())?;
    assert_eq!(delivered_from(&pair, ["10.16.0.0", "10.19.13.62", "10.19.13.63"])?, [6, 6, 1]);

    pair.server.write("list.txt", addresses().map(|a| format!("{a}\n")).collect::<String>())?;
    pair.server.shaper("attach -i eth0 --name friends --src @list.txt --allow")?;
    assert_eq!(delivered_from(&pair, ["10.16.0.0", "10.19.13.62", "10.19.13.63"])?, [10, 10, 0]);
    Ok(())
}
