//! `shaper serve` with one more gauge: the number of jobs waiting in a spool folder. A rule with
//! `gauge = "custom:backlog"` then lets in less work while the workers are behind.
//!
//! Usage: custom_gauge RULE_FILE SPOOL_FOLDER

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result};
use shaper::{gauge::Gauge, serve::Daemon};

struct Backlog {
    spool: PathBuf,
}

impl Gauge for Backlog {
    fn read(&mut self) -> Result<f64> {
        Ok(fs::read_dir(&self.spool)?.count() as f64)
    }
}

fn main() -> Result<()> {
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("shaper=info"));
    let mut paths = env::args_os().skip(1).map(PathBuf::from);
    let (rules, spool) =
        paths.next().zip(paths.next()).context("usage: custom_gauge RULE_FILE SPOOL_FOLDER")?;
    Daemon::default().config(rules).gauge("backlog", Backlog { spool }).run()
}
