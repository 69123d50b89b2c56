//! The live screen of `shaper stats`.
//!
//! The main thread reads the counters and draws. Keys, signals and the slower privileged reads
//! each come from a thread of their own, so that none of them can freeze the screen.

mod chart;
mod draw;
mod history;
mod model;
mod scout;
mod terminal;
#[cfg(test)]
mod tests;

use std::{
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP},
    iterator::Signals,
    low_level::emulate_default_handler,
};

use self::{model::Model, scout::Scout, terminal::Screen};
use crate::kernel;

enum Message {
    Input(Event),
    Signal(i32),
    Scouted(scout::Report),
}

/// Shows one interface or all until the user quits.
pub fn run(interface: Option<&str>, interval: Duration) -> Result<()> {
    let mut model = Model::new(std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()));
    model.update(Ok(kernel::snapshot(interface)?), Instant::now());

    let (sender, messages) = mpsc::channel();
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP])?;
    let mut screen = Screen::enter()?;
    let mut scout = Scout::start(interval, sender.clone());
    let keys = sender.clone();
    thread::spawn(move || signals.forever().try_for_each(|n| sender.send(Message::Signal(n))));
    thread::spawn(move || {
        while event::read().is_ok_and(|event| keys.send(Message::Input(event)).is_ok()) {}
    });

    let mut due = Instant::now() + interval;
    loop {
        if Instant::now() >= due {
            model.update(kernel::snapshot(interface), Instant::now());
            due = Instant::now() + interval;
        }
        scout.look_at(model.target());
        screen.draw(|frame| draw::screen(frame, &model))?;
        let signal = match messages.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Ok(Message::Signal(signal)) => signal,
            Ok(Message::Input(Event::Key(key))) if quits(key) => return Ok(()),
            Ok(Message::Input(Event::Key(key))) if is_control(key, 'z') => SIGTSTP,
            Ok(Message::Input(Event::Key(key))) => {
                model.press(key.code);
                continue;
            }
            Ok(Message::Scouted(report)) => {
                model.learn(report);
                continue;
            }
            Ok(Message::Input(_)) | Err(_) => continue,
        };
        drop(screen);
        // Only a stop comes back from this, when the job is continued.
        emulate_default_handler(signal)?;
        screen = Screen::enter()?;
    }
}

fn quits(key: KeyEvent) -> bool {
    matches!(key.code, KeyCode::Char('q' | 'Q') | KeyCode::Esc) || is_control(key, 'c')
}

fn is_control(key: KeyEvent, letter: char) -> bool {
    key.modifiers.contains(KeyModifiers::CONTROL) && key.code == KeyCode::Char(letter)
}
