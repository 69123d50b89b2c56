//! The measuring instruments, with no limit in their way.

use std::time::Duration;

use anyhow::Result;
use shaper_tests::{
    IFACE, Outcome, Pair, SERVER, SERVER6, join, packet,
    tcp::{Sink, Transfer, connect_at_once},
    udp::{Receiver, Sender},
    wait_for,
    wire::Wire,
};

#[test]
fn a_receiver_counts_whole_frames_of_each_flow() -> Result<()> {
    let Pair { client, server } = Pair::new()?;
    let receiver = Receiver::bind(&server, 9000)?;
    let paced = Sender::new(&client, (SERVER, 9000))?.start(1e6, Duration::from_millis(200));
    let burst = Sender::new(&client, (SERVER6, 9000))?.frame_size(100).burst(7)?;
    Wire::open(&client, IFACE)?.send(&packet::udp("10.0.0.1:7", "10.0.0.2:9000", 333))?;
    let paced = join(paced)?;
    let received = receiver.finish()?;
    assert_eq!(received.from_port(paced.port).bytes(), 25_000);
    assert_eq!(received.from_port(burst.port).bytes(), 700);
    assert_eq!(received.from_port(7).bytes(), 333);
    assert!(client.link_counter(IFACE, "tx_bytes")? >= received.bytes());
    Ok(())
}

#[test]
fn connects_are_told_apart() -> Result<()> {
    let Pair { client, server } = Pair::new()?;
    let sink = Sink::listen(&server, 80)?;
    let transfer = Transfer::start(&client, (SERVER, 80), "cubic")?;
    wait_for("a megabyte", || Ok(sink.bytes() > 1_000_000))?;
    transfer.stop()?;
    let time = shaper_tests::PATIENCE;
    assert_eq!(connect_at_once(&client, (SERVER, 80), 20, time)?.established.len(), 20);
    assert_eq!(connect_at_once(&client, (SERVER, 81), 20, time)?.refused, 20);
    Ok(())
}

#[test]
fn hosts_share_no_files_under_run_and_nobody_has_no_privilege() -> Result<()> {
    let Pair { client, server } = Pair::new()?;
    client.run("touch /run/mark")?;
    client.run("ls /run/mark")?;
    assert!(server.run("ls /run/mark").is_err());
    assert_eq!(Outcome::of(client.command_as_nobody("id").arg("-u"))?.success()?, "65534\n");
    client.shaper_as_nobody("--help")?.success()?;
    Ok(())
}
