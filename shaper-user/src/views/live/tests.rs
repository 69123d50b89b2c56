use std::time::{Duration, Instant};

use ratatui::{
    Terminal, backend::TestBackend, buffer::Buffer, crossterm::event::KeyCode, style::Color,
};

use super::{
    draw,
    model::Model,
    scout::{Report, Scan},
};
use crate::{
    snapshot::Snapshot,
    views::{sample, text::is_command},
};

/// After ten seconds in which 12 Mbit/s was offered and 3 passed.
fn busy(name: &str, colour: bool) -> Model {
    let (mut model, start) = (Model::new(colour), Instant::now());
    for second in 0..10 {
        let mut snapshot = sample::snapshot(name);
        snapshot.interfaces[0].rules[0].traffic = sample::traffic(375 * second, 1125 * second);
        model.update(Ok(snapshot), start + Duration::from_secs(second));
    }
    let flows = [(1, 300, 0), (2, 75, 1125)].map(|(port, passed, dropped)| {
        (sample::flow(name, port, sample::traffic(passed, dropped)), Some(Default::default()))
    });
    let scan = Scan { flows: flows.into(), seconds: 1.0 };
    model.learn(Report::Flows(model.target().unwrap(), Ok(scan)));
    model.learn(Report::Reasons(name.into(), [(name.into(), "peak")].into()));
    model
}

fn drawn(model: &Model, width: u16, height: u16) -> Buffer {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| draw::screen(frame, model)).unwrap().buffer.clone()
}

fn screen(model: &Model) -> String {
    let buffer = drawn(model, 80, 24);
    let lines = buffer.content.chunks(80).map(|cells| cells.iter().map(|c| c.symbol()).collect());
    lines.collect::<Vec<String>>().join("\n")
}

#[test]
fn who_is_limited_by_what_and_why_fits_80_by_24() {
    let screen = screen(&busy("web", true));
    let words = screen.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in [
        "limit 3 Mbit/s/flow",
        "> web in 3 Mbit/s/flow drop: peak 12 Mbit/s 3 Mbit/s 75.0%",
        "udp 192.0.2.1:2 > 192.0.2.2:53 9.6 Mbit/s 600 kbit/s 93.8%",
    ] {
        assert!(words.contains(part), "no {part:?} in\n{screen}");
    }
}

#[test]
fn flows_follow_the_chosen_order() {
    let mut model = busy("web", true);
    let greedy_first = |model: &Model| screen(model).find(":2 >") < screen(model).find(":1 >");
    assert!(greedy_first(&model));
    model.press(KeyCode::Char('s'));
    assert!(greedy_first(&model) && screen(&model).contains("by dropped"));
    model.press(KeyCode::Char('s'));
    assert!(!greedy_first(&model) && screen(&model).contains("by passed"));
}

#[test]
fn every_size_draws() {
    let model = busy("web", true);
    for width in [0, 1, 39, 40, 41, 80, 300] {
        for height in [0, 1, 11, 12, 13, 24, 100] {
            assert_eq!(drawn(&model, width, height).content.len(), usize::from(width * height));
        }
    }
}

#[test]
fn no_colour_means_none() {
    let coloured = |colour| {
        drawn(&busy("web", colour), 80, 24).content.iter().any(|cell| cell.fg != Color::Reset)
    };
    assert!(coloured(true) && !coloured(false));
}

#[test]
fn names_stay_text() {
    let screen = screen(&busy(sample::HOSTILE, true));
    assert!(!screen.replace('\n', "").contains(is_command) && screen.contains(r"\u{1b}[2J"));
}

#[test]
fn an_interface_can_go_and_come_back() {
    let mut model = busy("eth0", true);
    model.update(Ok(Snapshot::default()), Instant::now());
    model.press(KeyCode::Down);
    assert!(screen(&model).contains("eth0 is gone") && screen(&model).contains("no limits are in"));
    model.update(Ok(sample::snapshot("eth0")), Instant::now());
    assert!(!screen(&model).contains("gone") && screen(&model).contains("> eth0"));
}

#[test]
fn counters_that_start_again_give_no_rate() {
    let mut model = busy("web", true);
    model.update(Ok(sample::snapshot("web")), Instant::now() + Duration::from_secs(10));
    assert_eq!(model.history(model.interface().unwrap(), model.rule()).pace(), None);
}
