//! The optional daemon: keeps a rule file in force, drives gauges and answers `/metrics`.
//!
//! Each of the three jobs is a task that hands whatever may block to another thread, so that none
//! can hold up the others. None holds a [`crate::kernel::Session`] while it waits.

mod http;
mod keeper;
mod sampler;

use std::{collections::HashMap, convert::Infallible, net::SocketAddr, path::PathBuf};

use anyhow::Result;
use sd_notify::NotifyState;
use tokio::{
    io::unix::AsyncFd,
    signal::unix::{SignalKind, signal},
    sync::watch,
};

pub use self::http::DEFAULT_ADDRESS;
use self::{http::Endpoint, sampler::Sampler};
use crate::{gauge::Gauge, kernel::Serving, net::LinkWatch, rules::GaugeSpec};

/// What `shaper serve` runs. A program builds its own to supply gauges of its own:
///
/// ```no_run
/// # fn jobs_waiting() -> anyhow::Result<f64> { Ok(0.0) }
/// shaper::serve::Daemon::default()
///     .config("/etc/shaper/shaper.toml")
///     .gauge("backlog", jobs_waiting)
///     .run()?;
/// # anyhow::Ok(())
/// ```
#[derive(Default)]
pub struct Daemon {
    config: Option<PathBuf>,
    endpoint: Endpoint,
    gauges: HashMap<GaugeSpec, Box<dyn Gauge>>,
}

impl Daemon {
    /// Applies this rule file at the start, on SIGHUP, and to each interface that appears.
    pub fn config(self, path: impl Into<PathBuf>) -> Self {
        Self { config: Some(path.into()), ..self }
    }

    /// Serves `/metrics` here instead of on [`DEFAULT_ADDRESS`].
    pub fn listen(self, address: SocketAddr) -> Self {
        Self { endpoint: Endpoint::At(address), ..self }
    }

    /// Opens no port.
    pub fn no_metrics(self) -> Self {
        Self { endpoint: Endpoint::Off, ..self }
    }

    /// Supplies the gauge that rules call `custom:NAME`.
    pub fn gauge(mut self, name: &str, gauge: impl Gauge + 'static) -> Self {
        self.gauges.insert(GaugeSpec::Custom(name.into()), Box::new(gauge));
        self
    }

    /// Runs until SIGTERM or SIGINT, and leaves the limits in force.
    pub fn run(self) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(self.until_stopped());
        // A stuck gauge may never return, and a change that is cut short is still atomic.
        runtime.shutdown_background();
        result
    }

    async fn until_stopped(self) -> Result<()> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        tokio::select! {
            Err(error) = self.serve() => return Err(error),
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tell_systemd(&[NotifyState::Stopping]);
        log::info!("stopping; the limits stay in force");
        Ok(())
    }

    /// [`Self::run`] for a program that has a tokio runtime already. Dropping the future stops it.
    pub async fn serve(self) -> Result<Infallible> {
        let mut hangups = signal(SignalKind::hangup())?;
        let _serving = Serving::claim()?;
        // Before the first apply: a bad address then changes nothing, and no interface is missed.
        let listener = self.endpoint.open().await?;
        let links = open_links()?;
        let (changed, changes) = watch::channel(());
        let (report, health) = watch::channel(None);

        let rules = async {
            let Some(path) = self.config else {
                ready();
                loop {
                    hangups.recv().await;
                    log::warn!("there is nothing to reload: serve was started without --config");
                }
            };
            keeper::keep(path, report, hangups, changes.clone()).await
        };
        tokio::select! {
            failed = rules => failed,
            failed = watch_links(links, changed) => failed,
            never = Sampler::new(self.gauges).run(changes.clone()) => match never {},
            never = listener.run(health) => match never {},
        }
    }
}

fn open_links() -> Result<AsyncFd<LinkWatch>> {
    let links = LinkWatch::open()?;
    // SAFETY: a `LinkWatch` owns one socket for all of its life, and the `AsyncFd` takes it over.
    Ok(unsafe { AsyncFd::register(links) }.map_err(std::io::Error::from)?)
}

async fn watch_links(links: AsyncFd<LinkWatch>, changed: watch::Sender<()>) -> Result<Infallible> {
    loop {
        let mut readable = links.readable().await?;
        if readable.get_inner().drain()? {
            changed.send_replace(());
        }
        readable.clear_ready();
    }
}

fn ready() {
    tell_systemd(&[NotifyState::Ready]);
    log::info!("ready");
}

fn tell_systemd(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        log::warn!("cannot notify systemd: {error}");
    }
}

/// Runs `work` on another thread. Its panic becomes the caller's.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) => std::panic::resume_unwind(error.into_panic()),
    }
}
