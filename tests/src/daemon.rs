//! A running `shaper serve`, watched as systemd and Prometheus would watch it.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::unix::net::UnixDatagram,
    process::{Child, Command},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use shaper::serve::DEFAULT_ADDRESS;
use tempfile::{NamedTempFile, TempDir};

use crate::{Host, PATIENCE, wait_for};

/// A process in the background, which is killed when this is dropped.
pub struct Background {
    child: Child,
    output: NamedTempFile,
}

impl Background {
    pub fn start(command: &mut Command) -> Result<Self> {
        let output = NamedTempFile::new()?;
        command.stdout(output.as_file().try_clone()?).stderr(output.as_file().try_clone()?);
        let child = command.spawn().with_context(|| format!("cannot run {command:?}"))?;
        Ok(Self { child, output })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Its standard output and error so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.output).unwrap_or_default()).into_owned()
    }

    pub fn wait_for_output(&self, text: &str) -> Result<()> {
        wait_for(text, || Ok(self.output().contains(text))).with_context(|| self.output())
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Sends `signal`, and returns the exit status unless the signal itself ended the process.
    pub fn stop(&mut self, signal: Signal) -> Result<Option<i32>> {
        self.signal(signal)?;
        wait_for("the process to end", || Ok(self.child.try_wait()?.is_some()))?;
        Ok(self.child.wait()?.code())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub struct Daemon {
    pub process: Background,
    host: Host,
    notices: UnixDatagram,
    _socket_dir: TempDir,
}

impl Daemon {
    /// Starts `shaper serve` with these arguments, and waits until it is ready.
    pub fn serve(host: &Host, arguments: &str) -> Result<Self> {
        Self::start(host, host.shaper_command(&format!("serve {arguments}")))
    }

    /// The same, for any command that turns into the daemon.
    pub fn start(host: &Host, mut command: Command) -> Result<Self> {
        let dir = tempfile::tempdir()?;
        let path = dir.path().join("notify");
        let notices = UnixDatagram::bind(&path)?;
        notices.set_read_timeout(Some(Duration::from_millis(50)))?;
        let process = Background::start(command.env("NOTIFY_SOCKET", path))?;
        let mut daemon = Self { process, host: host.clone(), notices, _socket_dir: dir };
        daemon.wait_for_notice("READY=1")?;
        Ok(daemon)
    }

    /// Waits until it tells systemd this.
    pub fn wait_for_notice(&mut self, notice: &str) -> Result<()> {
        wait_for(notice, || {
            let (ended, mut buffer) = (self.process.child.try_wait()?, [0; 4096]);
            match (self.notices.recv(&mut buffer), ended) {
                (Ok(length), _) => {
                    Ok(str::from_utf8(&buffer[..length])?.lines().any(|l| l == notice))
                }
                (Err(_), Some(status)) => {
                    bail!("serve ended ({status}): {}", self.process.output())
                }
                (Err(_), None) => Ok(false),
            }
        })
    }

    /// Sends SIGHUP, and waits until the reload has succeeded or failed.
    pub fn reload(&mut self) -> Result<()> {
        self.process.signal(Signal::HUP)?;
        self.wait_for_notice("RELOADING=1")?;
        self.wait_for_notice("READY=1")
    }

    pub fn connect(&self) -> Result<TcpStream> {
        let stream = self.host.enter(|| TcpStream::connect(DEFAULT_ADDRESS))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(stream)
    }

    /// Sends a request, and returns all of the answer.
    pub fn ask(&self, request: &str) -> Result<String> {
        let (mut stream, mut answer) = (self.connect()?, String::new());
        stream.write_all(request.as_bytes())?;
        match stream.read_to_string(&mut answer) {
            // An answer to a request that was not read to its end is followed by a reset.
            Err(error) if answer.is_empty() => Err(error.into()),
            _ => Ok(answer),
        }
    }

    pub fn metrics(&self) -> Result<String> {
        let answer = self.ask("GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")?;
        ensure!(answer.starts_with("HTTP/1.1 200"), "{answer}");
        Ok(answer.split_once("\r\n\r\n").context("no body")?.1.to_owned())
    }

    /// The value of the first sample whose name and labels start with `series`.
    pub fn metric(&self, series: &str) -> Result<f64> {
        let metrics = self.metrics()?;
        let line = metrics.lines().find(|line| line.starts_with(series));
        let line = line.with_context(|| format!("no {series} in\n{metrics}"))?;
        Ok(line.rsplit(' ').next().unwrap_or_default().parse()?)
    }
}
