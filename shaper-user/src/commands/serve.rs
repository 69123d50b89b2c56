use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result};

use crate::serve::{DEFAULT_ADDRESS, Daemon};

/// Keep a rule file in force, drive gauges and serve /metrics
///
/// Limits need no daemon, and stay in force when this one ends. It applies the file at the start,
/// on SIGHUP and to each interface that appears, and reads gauges every 150 ms.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  sudo shaper serve --config /etc/shaper/shaper.toml\n  \
                        sudo shaper serve --listen 0.0.0.0:9742")]
pub struct Args {
    /// The rule file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[arg(long, value_name = "ADDR", value_parser = address)]
    #[arg(help = format!("The address and port of /metrics [default: {DEFAULT_ADDRESS}]"))]
    listen: Option<SocketAddr>,
    /// Open no port
    #[arg(long, conflicts_with = "listen")]
    no_metrics: bool,
}

/// A bare port stays on loopback, and a bare address gets the default port.
fn address(text: &str) -> Result<SocketAddr> {
    let port = text.strip_prefix("localhost:").unwrap_or(text).parse();
    (text.parse().ok())
        .or(port.ok().map(|port| (DEFAULT_ADDRESS.ip(), port).into()))
        .or(text.parse().ok().map(|ip| SocketAddr::new(ip, DEFAULT_ADDRESS.port())))
        .context("write an IP address and a port, such as 127.0.0.1:9742 or [::]:9742")
}

pub fn run(args: Args) -> Result<()> {
    let mut daemon = Daemon::default();
    if let Some(path) = args.config {
        daemon = daemon.config(path);
    }
    match args.listen {
        Some(address) => daemon.listen(address).run(),
        None if args.no_metrics => daemon.no_metrics().run(),
        None => daemon.run(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_that_says_so_leaves_loopback() {
        let parsed = ["9000", "localhost:9000", "[::]:9000", "192.0.2.1"]
            .map(|text| address(text).unwrap().to_string());
        assert_eq!(parsed, ["127.0.0.1:9000", "127.0.0.1:9000", "[::]:9000", "192.0.2.1:9742"]);
        assert!(address(":9000").is_err() && address("127.0.0.1:99999").is_err());
    }
}
