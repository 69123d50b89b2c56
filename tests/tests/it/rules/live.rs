//! Changes, trials and connection limits under real traffic.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use aya::{maps::MapInfo, programs::loaded_programs};
use shaper_tests::{
    PATIENCE, assert_near,
    tcp::{Sink, Transfer, connect_at_once},
    wait_for,
};

use super::*;

fn wait_for_progress(sink: &Sink) -> Result<()> {
    let before = sink.bytes();
    wait_for("the transfer to go on", || Ok(sink.bytes() > before + 100_000))
}

#[test]
fn of_200_connects_10_succeed_and_a_running_transfer_goes_on() -> Result<()> {
    let Pair { client, server } = Pair::new()?;
    let sink = Sink::listen(&server, 443)?;
    let transfer = Transfer::start(&client, (SERVER, 443), "cubic")?;
    server.shaper(
        "attach -i eth0 --dport 443 --per src --rate 10conn/s --burst 100conn --initial 10conn \
         --over reject",
    )?;
    let start = Instant::now();
    let connects = connect_at_once(&client, (SERVER, 443), 200, PATIENCE)?;
    // The bucket earns another connection for each 100 ms that the connects take.
    let earned = (start.elapsed().as_secs_f64() * 10.0 + 0.1) as usize;
    let established = connects.established.len();
    assert!((10..=10 + earned).contains(&established), "{established} in {:?}", start.elapsed());
    assert_eq!(connects.refused, 200 - established);

    wait_for_progress(&sink)?;
    // Each SYN was answered the first time, and nothing else was refused.
    let stats = server.stats(IFACE)?;
    assert_eq!(
        [stats.total.dropped.packets, stats.rules[0].rejected.packets],
        [connects.refused as u64; 2]
    );

    server.shaper("set -i eth0 --rate 0")?;
    assert_eq!(connect_at_once(&client, (SERVER, 443), 3, PATIENCE)?.refused, 3);
    wait_for_progress(&sink)?;
    transfer.stop()
}

#[test]
fn a_trial_that_locks_out_a_connection_ends_by_itself() -> Result<()> {
    let Pair { client, server } = Pair::new()?;
    server.shaper("attach -i eth0 --per total --rate 20mbit")?;
    let earlier = server.shaper("show")?;
    let sink = Sink::listen(&server, 22)?;
    let transfer = Transfer::start(&client, (SERVER, 22), "cubic")?;
    wait_for_progress(&sink)?;

    let start = Instant::now();
    assert_says(&server.shaper("set -i eth0 --rate 0 --for 2s")?, "come back in 2 s");
    // No shaper process runs from here until the connection has come back.
    thread::sleep(Duration::from_millis(300));
    wait_for_progress(&sink)?;
    assert!(start.elapsed() > Duration::from_secs(2), "the trial locked nothing out");
    transfer.stop()?;
    assert_eq!(server.shaper("show")?, earlier);
    assert_fails(server.try_shaper("confirm")?, 1, "no trial is running");
    Ok(())
}

#[test]
fn a_first_rule_on_trial_goes_and_a_confirmed_one_stays() -> Result<()> {
    let pair = Pair::new()?;
    let server = &pair.server;
    server.shaper("attach -i eth0 --rate 0 --for 100ms")?;
    wait_for("the trial to end", || Ok(delivered(&pair, 3)? == 3))?;
    assert_eq!(names(server, IFACE)?, [""; 0]);

    let time = Duration::from_secs(4);
    server.write("shaper.toml", files::file(&["eth0/shut/0"]))?;
    server.shaper(&format!("apply shaper.toml --for {}s", time.as_secs()))?;
    assert_says(&server.shaper("confirm")?, "eth0: the rules on trial stay");
    thread::sleep(time);
    assert_eq!(delivered(&pair, 3)?, 0);
    Ok(())
}

#[test]
fn a_second_trial_falls_back_to_the_last_rules_that_were_kept() -> Result<()> {
    let host = host_with(&["eth0"])?;
    host.shaper("attach -i eth0 --rate 9mbit")?;
    let kept = host.shaper("show")?;
    host.shaper("set -i eth0 --rate 0 --for 1h")?;
    assert_says(&host.shaper("show")?, "# On trial");
    host.shaper("set -i eth0 --rate 1kbit --for 100ms")?;
    wait_for("the kept rules", || Ok(host.shaper("show")? == kept))
}

#[test]
fn a_change_gives_a_drained_bucket_no_new_burst() -> Result<()> {
    let pair = Pair::new()?;
    pair.server
        .shaper("attach -i eth0 --proto udp --per src --rate 1packet/h --burst 50packets")?;
    assert_eq!(delivered(&pair, 60)?, 50);
    for change in [
        "set -i eth0 --rate 2packets/h",
        "set -i eth0 --burst 500packets",
        "set -i eth0 --rate 1packet/day --burst 20packets",
        "attach -i eth0 --name other --dport 1 --rate 1mbit",
    ] {
        pair.server.shaper(change)?;
        assert_eq!(delivered(&pair, 60)?, 0, "{change}");
    }
    Ok(())
}

#[test]
fn a_raised_rate_does_not_stall_behind_old_debt() -> Result<()> {
    let pair = Pair::new()?;
    // One frame of 1,000 bytes leaves this bucket days in debt.
    pair.server.shaper("attach -i eth0 --proto udp --per src --rate 100B/day")?;
    assert_eq!(delivered(&pair, 5)?, 1);
    pair.server.shaper("set -i eth0 --rate 8mbit")?;
    thread::sleep(Duration::from_millis(100));
    let receiver = udp::Receiver::bind(&pair.server, PORT)?;
    let sent =
        udp::Sender::new(&pair.client, (SERVER, PORT))?.pace(8e5, Duration::from_millis(500))?;
    assert_eq!(receiver.finish()?.packets(), sent.packets);
    Ok(())
}

/// The ids of the maps of these programs, of those that are still loaded.
fn maps_of(programs: &BTreeSet<u32>) -> BTreeSet<u32> {
    let loaded = loaded_programs().flatten().filter(|program| programs.contains(&program.id()));
    loaded.flat_map(|program| program.map_ids().ok().flatten().unwrap_or_default()).collect()
}

#[test]
fn a_thousand_changes_under_traffic_lose_nothing_and_leak_nothing() -> Result<()> {
    const RATE: f64 = 4e6;
    const BURST: f64 = 4e6;
    let Pair { client, server } = Pair::new()?;
    let rule = "[[interface]]\nname = 'eth0'\nmax-flows = 1000\n\
                [[interface.rule]]\nname = 'cap'\nproto = 'udp'\nrate = '4mbit'\nburst = '4mbit'\n";
    server.write("one.toml", rule)?;
    server
        .write("two.toml", format!("{rule}[[interface.rule]]\nper = 'total'\nrate = '1gbit'\n"))?;
    server.shaper("apply one.toml")?;
    let files = kept_files(&server)?.len();
    let (mut old_programs, mut old_maps) = (BTreeSet::new(), BTreeSet::new());

    let (receiver, done) = (udp::Receiver::bind(&server, PORT)?, AtomicBool::new(false));
    let send = |rate| -> Result<(u16, u64)> {
        let (sender, mut packets) = (udp::Sender::new(&client, (SERVER, PORT))?, 0);
        loop {
            let sent = sender.pace(rate, Duration::from_millis(200))?;
            packets += sent.packets;
            if done.load(Relaxed) {
                return Ok((sent.port, packets));
            }
        }
    };
    let mut change_often = || -> Result<()> {
        let commands = [
            "set -i eth0 --rate 3.9mbit",
            "apply two.toml",
            "set -i eth0 --name cap --burst 0.9s",
            "apply one.toml",
        ];
        let mut counted = [0; 4];
        for (index, command) in commands.iter().cycle().take(1000).enumerate() {
            if index % 9 == 0 {
                let (stats, programs) = (server.stats(IFACE)?, programs(&server)?);
                let (total, cap) = (stats.total, stats.rules[0].traffic);
                let now = [total.passed, total.dropped, cap.passed, cap.dropped].map(|c| c.packets);
                anyhow::ensure!(
                    now.iter().zip(counted).all(|(a, b)| *a >= b),
                    "{counted:?} to {now:?}"
                );
                counted = now;
                old_maps.extend(maps_of(&programs));
                old_programs.extend(programs);
            }
            server.shaper(command)?;
        }
        Ok(())
    };
    let (polite, greedy) = thread::scope(|scope| -> Result<_> {
        let senders = [RATE / 4.0, RATE * 2.0].map(|rate| scope.spawn(move || send(rate)));
        let changed = change_often();
        done.store(true, Relaxed);
        let [polite, greedy] = senders.map(|sender| sender.join().expect("a sender"));
        changed?;
        Ok((polite?, greedy?))
    })?;

    let received = receiver.finish()?;
    assert_eq!(received.from_port(polite.0).packets(), polite.1);
    let passed = received.from_port(greedy.0);
    let ceiling = BURST * 1.1 + RATE * passed.seconds();
    assert!(passed.bits() <= ceiling, "{} bits passed, of at most {ceiling}", passed.bits());
    assert_near("the greedy flow's bits", passed.bits(), ceiling, 0.1);
    assert_eq!(server.stats(IFACE)?.rules[0].traffic.passed.packets, received.packets());

    assert_eq!(kept_files(&server)?.len(), files);
    server.shaper("detach -i eth0")?;
    assert!(old_programs.len() > 100 && !old_maps.is_empty());
    // The kernel frees them after a grace period.
    wait_for("every program and map to be freed", || {
        Ok(maps_of(&old_programs).is_empty()
            && old_maps.iter().all(|id| MapInfo::from_id(*id).is_err()))
    })
}

#[test]
fn concurrent_commands_all_take_effect() -> Result<()> {
    let host = host_with(&["eth0"])?;
    let attach = |index| {
        host.shaper(&format!("attach -i eth0 --name r{index} --dport {index} --rate 1mbit"))
    };
    thread::scope(|scope| {
        let running: Vec<_> = (0..12).map(|index| scope.spawn(move || attach(index))).collect();
        running.into_iter().try_for_each(|command| command.join().expect("a command").map(drop))
    })?;
    let found: BTreeSet<_> = names(&host, "eth0")?.into_iter().collect();
    assert_eq!(found, (0..12).map(|index| format!("r{index}")).collect());
    Ok(())
}
