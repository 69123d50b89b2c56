//! A real terminal: a shell in a tmux server of its own, on a private host.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::{Host, Outcome, daemon::Background, shaper_binary, wait_for};

pub struct Terminal {
    host: Host,
    socket: PathBuf,
    _server: Background,
}

impl Terminal {
    /// 80 by 24, with the binary under test in `$SHAPER`.
    pub fn open(host: &Host) -> Result<Self> {
        let socket = host.dir().join("tmux.socket");
        let mut server = host.command("tmux");
        server.args(["-D", "-u", "-f", "/dev/null", "-S"]).arg(&socket);
        server.env("SHAPER", shaper_binary()).env("LANG", "C.UTF-8").env_remove("NO_COLOR");
        let terminal =
            Self { host: host.clone(), socket, _server: Background::start(&mut server)? };
        // Unlike bash, this shell does not mend a terminal that a program leaves raw.
        let session = ["new-session", "-d", "-x80", "-y24", "env PS1=prompt: dash -i"];
        wait_for("tmux", || Ok(terminal.tmux(&session).is_ok()))?;
        terminal.wait_for("prompt:")?;
        Ok(terminal)
    }

    pub fn tmux(&self, arguments: &[&str]) -> Result<String> {
        let mut client = self.host.command("tmux");
        Outcome::of(client.args(["-N", "-u", "-S"]).arg(&self.socket).args(arguments))?.success()
    }

    pub fn type_line(&self, line: &str) -> Result<()> {
        self.tmux(&["send-keys", "-l", line])?;
        self.press("Enter")
    }

    /// Presses a key by tmux's name for it, such as `Down` or `C-c`.
    pub fn press(&self, key: &str) -> Result<()> {
        self.tmux(&["send-keys", key]).map(drop)
    }

    pub fn screen(&self) -> Result<String> {
        self.tmux(&["capture-pane", "-p"])
    }

    pub fn wait_until(&self, what: &str, holds: impl Fn(&str) -> bool) -> Result<()> {
        wait_for(what, || Ok(holds(&self.screen()?)))
            .with_context(|| self.screen().unwrap_or_default())
    }

    pub fn wait_for(&self, text: &str) -> Result<()> {
        self.wait_until(text, |screen| screen.contains(text))
    }

    /// The value of one of tmux's formats, such as `#{alternate_on}`.
    pub fn property(&self, format: &str) -> Result<String> {
        Ok(self.tmux(&["display-message", "-p", format])?.trim().to_owned())
    }

    /// The process that the shell is running.
    pub fn job(&self) -> Result<i32> {
        let shell = self.property("#{pane_pid}")?;
        let stat = fs::read_to_string(format!("/proc/{shell}/stat"))?;
        // The group in the foreground is the sixth field after the name.
        let group = stat.rsplit(')').next().and_then(|rest| rest.split_whitespace().nth(5));
        Ok(group.context("a short stat file")?.parse()?)
    }

    /// Whether it has its own screen, cursor and line editing back.
    pub fn is_restored(&self) -> Result<bool> {
        let modes = self.host.run(&format!("stty -a -F {}", self.property("#{pane_tty}")?))?;
        let cooked =
            ["icanon", "echo"].iter().all(|mode| modes.split_whitespace().any(|m| m == *mode));
        Ok(cooked && self.property("#{alternate_on}#{cursor_flag}")? == "01")
    }
}
