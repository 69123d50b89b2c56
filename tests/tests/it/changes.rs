//! What a bucket carries through a change of rules: never a stall, and never a new quota.

use std::thread;

use anyhow::Result;
use shaper::{kernel::Rig, rules::parse_limits};
use shaper_tests::{
    IFACE, Pair, SERVER, join, packet,
    rig::{Offer, load, ms, one_rule, rule},
    udp::{Receiver, Sender},
};

fn frame(source: u32) -> Vec<u8> {
    let mut frame = packet::udp("10.0.0.1:4000", "192.0.2.1:9000", 100);
    packet::set_source(&mut frame, source.into());
    frame
}

fn change(rig: &mut Rig, keys: &str) -> Result<()> {
    rig.change(&parse_limits(&rule(keys))?)
}

#[test]
fn a_spell_of_another_kind_of_rule_leaves_no_debt() -> Result<()> {
    for spell in ["per = 'total'; rate = '0'", "per = 'total'; rate = 'unlimited'", "allow = true"]
    {
        let mut rig = one_rule("per = 'total'; rate = '100pps'; burst = '300packets'")?;
        assert_eq!(rig.admitted(&frame(1), 400)?, 300);
        change(&mut rig, spell)?;
        change(&mut rig, "per = 'total'; rate = '100pps'; burst = '25packets'")?;
        rig.set_time(ms(100));
        let passed = rig.admitted(&frame(1), 100)?;
        assert_eq!(passed, if spell.contains("'0'") { 10 } else { 25 }, "after {spell}");
    }
    Ok(())
}

#[test]
fn what_is_used_of_a_quota_stays_used() -> Result<()> {
    let quota = |packets| format!("rate = '{packets}packets/day'; window = true");
    let mut rig = one_rule(&quota(1000))?;
    assert_eq!(rig.admitted(&frame(1), 400)?, 400);
    change(&mut rig, "rate = '0'")?;
    change(&mut rig, &quota(500))?;
    assert_eq!(rig.admitted(&frame(1), 400)?, 100);

    // Overuse of a quota is no debt under a plain rate.
    change(&mut rig, &quota(10))?;
    assert_eq!(rig.admitted(&frame(1), 1)?, 0);
    change(&mut rig, "rate = '100pps'")?;
    rig.admitted(&frame(1), 1)?;
    rig.set_time(ms(200));
    assert!((15..=20).contains(&rig.admitted(&frame(1), 100)?));
    Ok(())
}

#[test]
fn a_used_quota_is_not_evicted_while_the_table_has_room() -> Result<()> {
    let limits = |rate: &str| {
        "max-flows = 1024\n".to_owned()
            + &rule(&format!("name = 'quota'; src = ['0.0.0.0/24']; per = 'src'; rate = '{rate}'"))
            + &rule("name = 'others'; src = ['!0.0.0.0/24']; rate = '100pps'")
    };
    let mut rig = load(shaper::kernel::RigHook::Xdp, &limits("20pps"))?;
    for source in 1..=64 {
        assert_eq!(rig.admitted(&frame(source), 10)?, 10);
    }
    rig.change(&parse_limits(&limits("10packets/day"))?)?;
    for key in 0..3000 {
        rig.set_time(ms(20 * key));
        assert!(rig.passes(&frame(0x0a00_0000 + key as u32))?);
    }
    for source in 1..=64 {
        assert_eq!(rig.admitted(&frame(source), 10)?, 0, "source {source}");
    }
    Ok(())
}

#[test]
fn a_rule_that_stops_yielding_during_a_trial_goes_on_after_it() -> Result<()> {
    let Pair { client, server } = Pair::new()?;
    let attach = |flags: &str| server.shaper(&format!("attach --iface {IFACE} {flags}"));
    attach("--name high --dport 1 --rate unlimited")?;
    attach(
        "--name low --dport 9000 --rate 200pps --min-rate 1pps --yield-to high --yield-above 10pps",
    )?;
    let receiver = Receiver::bind(&server, 9000)?;
    let busy = Sender::new(&client, (SERVER, 1))?.start(1e6, ms(1000));
    let steady = Sender::new(&client, (SERVER, 9000))?.start(1e6, ms(7500));
    thread::sleep(ms(500));
    attach("--name other --dport 2 --rate 1pps --for 5s")?;
    join(busy)?;
    let sent = join(steady)?;

    let late = receiver.finish()?.between(sent.start + ms(4000), sent.start + ms(9000));
    assert!(
        late.packets() as f64 >= 0.9 * sent.packets as f64 * 3.5 / 7.5,
        "{} of {}",
        late.packets(),
        sent.packets
    );
    Ok(())
}
