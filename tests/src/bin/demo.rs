//! The main job, between two private namespaces: `cargo xtask demo`.

use std::{
    thread,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use shaper_tests::{
    IFACE, Pair, SERVER,
    udp::{Received, Receiver, Sender},
};

const PORT: u16 = 9000;
const SECOND: Duration = Duration::from_secs(1);
/// What the bursty flow offers in each second, in Mbit/s.
const BURSTY: [f64; 10] = [12.0, 12.0, 12.0, 12.0, 12.0, 0.0, 0.0, 0.0, 12.0, 12.0];
const POLITE: f64 = 1.0;

fn megabits(received: &Received) -> f64 {
    received.bits() / 1e6
}

/// One character for each half Mbit/s: `#` for what arrived, `.` for what was dropped.
fn bar(offered: f64, passed: f64) -> String {
    let cells = |megabits: f64| (megabits * 2.0).round() as usize;
    format!("{:.<width$}", "#".repeat(cells(passed)), width = cells(offered))
}

fn main() -> Result<()> {
    println!("Made two network namespaces, joined by a veth pair. In the receiving one:\n");
    let Pair { client, server } = Pair::new()?;
    let shaper = |arguments: &str| -> Result<()> {
        println!("$ shaper {arguments}\n{}", server.shaper(arguments)?);
        Ok(())
    };
    shaper(&format!("attach --iface {IFACE} --rate 3mbps --burst 24mbit"))?;

    let receiver = Receiver::bind(&server, PORT)?;
    let bursty = Sender::new(&client, (SERVER, PORT))?;
    let polite = Sender::new(&client, (SERVER, PORT))?;
    println!("Two UDP flows, in Mbit/s, counted at the receiver (# passed, . dropped):\n");
    println!("          polite flow       bursty flow");
    println!("second  offered  passed   offered  passed");
    let (mut polite_port, mut polite_sent) = (0, 0);
    for (second, offered) in BURSTY.into_iter().enumerate() {
        let sent = thread::scope(|scope| {
            let beside =
                (offered > 0.0).then(|| scope.spawn(|| bursty.pace(offered * 1e6, SECOND)));
            let sent = polite.pace(POLITE * 1e6, SECOND);
            beside.map(|thread| thread.join().expect("the sender")).transpose().and(sent)
        })?;
        // The last datagram is sent one gap before the second ends.
        thread::sleep(SECOND.saturating_sub(sent.start.elapsed()?));

        let arrived = receiver.so_far().between(sent.start, SystemTime::now());
        let calm = arrived.from_port(sent.port);
        let passed = megabits(&arrived) - megabits(&calm);
        (polite_port, polite_sent) = (sent.port, polite_sent + sent.packets);
        let (second, calm, bar) = (second + 1, megabits(&calm), bar(offered, passed));
        println!("{second:>6}  {POLITE:>7.1}  {calm:>6.1}   {offered:>7.1}  {passed:>6.1}  {bar}");
    }
    let polite_lost = polite_sent - receiver.finish()?.from_port(polite_port).packets();
    ensure!(polite_lost == 0, "the polite flow lost {polite_lost} packets");
    println!("\nThe bursty flow spent its burst, was held to its rate, and saved up while silent.");
    println!("The polite flow has a bucket of its own, and lost nothing.\n");

    shaper("stats --once")?;
    shaper(&format!("detach --iface {IFACE}"))?;
    println!("The namespaces end with this program, and leave nothing behind.");
    Ok(())
}
