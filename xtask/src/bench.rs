//! Builds the benchmarks and runs each part where it belongs: on the host, or in a guest.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::{
    artifacts, debian, ebpf,
    guest::{Guest, KERNELS},
    shell::{Run, as_root_with_path, root},
    test::PROGRAMS,
};

/// Parts whose names start with this need queues that the host's kernel may lack.
const IN_GUEST: &str = "guest-";

#[derive(clap::Args)]
pub struct Options {
    /// Use the debug build, which compiles sooner. The cost of a packet is the same in it
    #[arg(long)]
    debug: bool,
    /// Fewer and shorter rounds: a rough figure, soon
    #[arg(long)]
    quick: bool,
    /// The part to run, such as `cpu`; all of them if left out
    part: Option<String>,
    /// Only the rows whose names contain one of these
    rows: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    debian::install(PROGRAMS)?;
    let bench = artifacts::build_driver("bench", if options.debug { "dev" } else { "release" })?;
    // The benchmark looks for these programs beside itself.
    std::fs::copy(ebpf::build("yardsticks", &[])?, bench.with_file_name("yardsticks.o"))?;

    let parts = Command::new(&bench).arg("--list").read()?;
    let parts: Vec<_> = parts.lines().collect();
    let chosen = options.part.as_deref().map_or_else(|| parts.clone(), |part| vec![part]);
    for part in chosen {
        ensure!(parts.contains(&part), "there is no part {part}; choose from {}", parts.join(", "));
        let mut command = vec![bench.to_string_lossy().into_owned(), part.to_owned()];
        command.extend(options.quick.then(|| "--quick".to_owned()));
        command.extend(options.rows.iter().cloned());
        if part.starts_with(IN_GUEST) {
            let status =
                Guest::require(KERNELS[1])?.run(&command, root(), |line| println!("{line}"))?;
            ensure!(status == 0, "{part} failed in the guest");
        } else {
            as_root_with_path(&command)?.current_dir(root()).run()?;
        }
    }
    Ok(())
}
