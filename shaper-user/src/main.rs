use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::Parser;
use shaper::{cli::Cli, rules::Invalid};

fn main() -> ExitCode {
    let cli = Cli::parse();
    let filter = env_logger::Env::default().default_filter_or("warn,shaper::serve=info");
    env_logger::init_from_env(filter);
    match cli.run() {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has what it wanted, as with `shaper flows | head`.
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::from(if error.is::<Invalid>() { 2 } else { 1 })
        }
    }
}

/// Only a bare error is standard output's: one with context came from something else.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let outermost = error.chain().next().and_then(|error| error.downcast_ref::<io::Error>());
    outermost.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
