//! The one command that runs every check: lints, unit tests, and the kernel tests on the host and
//! in guests.

mod lints;
mod tally;

use std::process::{Command, ExitCode};

use anyhow::Result;

use self::{lints::LINTS, tally::Tally};
use crate::{
    artifacts::{self, Executable, HOST_PACKAGES},
    debian::{self, Need},
    guest::{Guest, KERNELS},
    shell::{Run, as_root_with_path, cargo, find},
};

/// What the tests and benchmarks run.
pub const PROGRAMS: &[Need] = &[
    ("ip", "iproute2"),
    ("ethtool", "ethtool"),
    ("ping", "iputils-ping"),
    ("iperf3", "iperf3"),
    ("wg", "wireguard-tools"),
    ("nft", "nftables"),
    ("iptables", "iptables"),
    ("bpftool", "bpftool"),
    ("setpriv", "util-linux"),
    ("strace", "strace"),
    ("tmux", "tmux"),
    ("curl", "curl"),
    ("git", "git"),
    ("man", "man-db"),
    ("systemd-analyze", "systemd"),
    ("g++", "g++"),
];

/// The binary of the tests that need root.
const KERNEL_TESTS: &str = "it";
/// The guests run the tests whose names start with these, and each test that the host skips.
const IN_GUESTS: &[&str] =
    &["bucket::", "parsing::", "protected::", "verifier::", "attachment::a_limit_outlasts"];
/// These are marked as ignored for the release build that they take, not for the kernel.
const SLOW: &str = "package::";

#[derive(clap::Args)]
pub struct Options {
    /// Leave out the guests, the package and the slower lints
    #[arg(long)]
    quick: bool,
    /// Run only the kernel tests, in this guest
    #[arg(long, value_parser = KERNELS, conflicts_with = "quick")]
    kernel: Option<String>,
    /// Run only the tests whose names contain one of these, and no lint
    filters: Vec<String>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    debian::install(PROGRAMS)?;
    if find("promtool").is_none() {
        // Installing this package would start a server.
        debian::unpack("prometheus")?;
    }
    let built = artifacts::build(&["--all-targets"])?;
    let tests = built.iter().filter(|executable| executable.is_test);
    let (kernel_tests, unit_tests): (Vec<_>, Vec<_>) = tests.partition(|t| t.name == KERNEL_TESTS);

    let mut tally = Tally::default();
    if options.kernel.is_none() {
        if options.filters.is_empty() {
            run_lints(options, &mut tally);
        }
        for test in unit_tests {
            let mut command = Command::new(&test.path);
            tally.command(&test.name, command.args(&options.filters).current_dir(&test.folder));
        }
    }
    for test in kernel_tests {
        run_kernel_tests(options, test, &mut tally)?;
    }
    println!("{tally}");
    Ok(if tally.is_success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run_lints(options: &Options, tally: &mut Tally) {
    for lint in LINTS {
        if lint.quick || !options.quick {
            tally.check(lint.name, (lint.run)());
        } else {
            tally.skip(lint.name, "left out by --quick");
        }
    }
    tally.command("doc", cargo().args(["test", "--doc"]).args(HOST_PACKAGES));
}

fn run_kernel_tests(options: &Options, binary: &Executable, tally: &mut Tally) -> Result<()> {
    let list = |flags: &[&str]| -> Result<Vec<String>> {
        let list =
            Command::new(&binary.path).arg("--list").args(flags).args(&options.filters).read()?;
        Ok(list.lines().filter_map(|line| line.strip_suffix(": test")).map(str::to_owned).collect())
    };
    let (all, ignored) = (list(&[])?, list(&["--ignored"])?);
    // The command that runs just these tests; none for none, as no name would mean all.
    let only = |flags: &[&str], keep: &dyn Fn(&String) -> bool| {
        let names: Vec<_> = all.iter().filter(|name| keep(name)).cloned().collect();
        let start = [&*binary.path.to_string_lossy(), "--exact"].map(str::to_owned);
        let flags: Vec<_> = flags.iter().map(|&flag| flag.to_owned()).collect();
        (!names.is_empty()).then(|| [&start[..], &flags, &names].concat())
    };

    if options.kernel.is_none() {
        let slow = |name: &String| !options.quick && name.starts_with(SLOW);
        if all.iter().any(slow) {
            tally.check("package", crate::package::build_for_tests());
        }
        let runs = [only(&[], &|name| !slow(name)), only(&["--include-ignored"], &slow)];
        for command in runs.into_iter().flatten() {
            tally.command("host", as_root_with_path(&command)?.current_dir(&binary.folder));
        }
    }

    let by_name = options.kernel.is_some() && !options.filters.is_empty();
    let in_guest = |name: &String| {
        let listed = IN_GUESTS.iter().any(|module| name.starts_with(module));
        by_name || listed || (ignored.contains(name) && !name.starts_with(SLOW))
    };
    let Some(command) = only(&["--include-ignored"], &in_guest) else {
        return Ok(());
    };
    for series in KERNELS {
        let place = format!("Linux {series}");
        if options.kernel.as_ref().is_some_and(|chosen| chosen != series) {
            continue;
        } else if options.quick {
            tally.skip(&place, "left out by --quick");
        } else if let Some(guest) = Guest::prepare(series)? {
            tally.suite(&place, |each| Ok(guest.run(&command, &binary.folder, each)? == 0));
        } else {
            tally.skip(&place, &Guest::why_not(series));
        }
    }
    Ok(())
}
