//! Takes over the terminal, and gives it back whatever happens.

use std::{
    io::{self, BufWriter, Stdout, Write, stdout},
    panic, process,
    sync::Once,
};

use ratatui::{
    Frame, Terminal,
    backend::CrosstermBackend,
    crossterm::{cursor, execute, terminal},
};

/// Unlike `ratatui::init`, this shows the cursor again after a panic on any thread, and does not
/// panic itself when the terminal has hung up.
pub(super) struct Screen(Terminal<CrosstermBackend<BufWriter<Stdout>>>);

impl Screen {
    pub fn enter() -> io::Result<Self> {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let report = panic::take_hook();
            panic::set_hook(Box::new(move |info| {
                restore();
                report(info);
                process::exit(101);
            }));
        });
        let screen = Self(Terminal::new(CrosstermBackend::new(BufWriter::new(stdout())))?);
        terminal::enable_raw_mode()?;
        execute!(
            stdout(),
            terminal::EnterAlternateScreen,
            terminal::Clear(terminal::ClearType::All)
        )?;
        Ok(screen)
    }

    pub fn draw(&mut self, paint: impl FnOnce(&mut Frame)) -> io::Result<()> {
        self.0.draw(paint).map(drop)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // On a terminal that has hung up, ratatui's own drop would fail and try to print why.
        if self.0.show_cursor().and_then(|()| self.0.backend_mut().flush()).is_err() {
            process::exit(1);
        }
        restore();
    }
}

/// Failures are left unsaid: they mean that there is no terminal left to say them on.
fn restore() {
    let _ = terminal::disable_raw_mode();
    let _ = execute!(stdout(), terminal::LeaveAlternateScreen, cursor::Show);
}

#[cfg(test)]
mod tests {
    use std::{env, process::Command, thread};

    use super::*;

    /// Runs itself again on a terminal that `script` makes, and panics there.
    #[test]
    fn a_panic_on_any_thread_is_reported_on_a_restored_terminal() {
        if env::var_os("ON_A_TERMINAL").is_some() {
            let _screen = Screen::enter().unwrap();
            thread::spawn(|| panic!("on purpose")).join().unwrap();
        }
        let output = Command::new("script")
            .args(["--quiet", "--command", r#""$TEST" --nocapture "$NAME"; stty -a"#, "/dev/null"])
            .env("TEST", env::current_exe().unwrap())
            .env("NAME", thread::current().name().unwrap())
            .envs([("ON_A_TERMINAL", "1"), ("SHELL", "/bin/sh")])
            .output()
            .unwrap();
        let shown = String::from_utf8_lossy(&output.stdout);
        let (_, after) = shown.split_once("\x1b[?1049l\x1b[?25h").expect(&shown);
        assert!(after.contains("on purpose") && after.contains(" icanon"), "{shown:?}");
    }
}
