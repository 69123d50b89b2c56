//! What users install. `cargo xtask test` builds both into `target/package` before it runs these.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use shaper_tests::{
    Outcome, Pair, SERVER, built,
    udp::{Receiver, Sender},
};

use crate::install::Scripts;

fn packages() -> PathBuf {
    built("../package")
}

/// With nothing in its environment, and in a folder outside the checkout.
fn runs_the_main_job(Pair { client, server }: &Pair, binary: &Path) -> Result<()> {
    let shaper = |line: &str| {
        Outcome::of(server.command(binary).args(line.split(' ')).env_clear())?.success()
    };
    shaper("attach --iface eth0 --rate 3mbps --burst 24mbit")?;
    let receiver = Receiver::bind(server, 9000)?;
    let sent = Sender::new(client, (SERVER, 9000))?.burst(10_000)?;
    let bits = receiver.finish()?.bits();
    assert!((23.9e6..24.1e6 + 3e6 * sent.seconds()).contains(&bits), "{bits} in {sent:?}");
    assert!(shaper("stats")?.contains("3 Mbit/s"));
    Ok(())
}

#[test]
#[ignore = "needs a release build"]
fn the_deb_is_whole_and_runs_the_main_job() -> Result<()> {
    let pair = Pair::new()?;
    let server = &pair.server;
    let mut files = fs::read_dir(packages())?.flatten().map(|entry| entry.path());
    let deb = files.find(|path| path.extension().is_some_and(|e| e == "deb")).context("no .deb")?;
    fs::copy(deb, server.dir().join("shaper.deb"))?;

    let contents = server.run("dpkg-deb --contents shaper.deb")?;
    for path in [
        "etc/shaper/shaper.toml",
        "lib/systemd/system/shaper.service",
        "lib/systemd/system/run-shaper-bpf.mount",
        "usr/share/man/man1/shaper.1.gz",
        "usr/share/man/man1/shaper-attach.1.gz",
        "usr/share/bash-completion/completions/shaper",
        "usr/share/zsh/vendor-completions/_shaper",
        "usr/share/fish/vendor_completions.d/shaper.fish",
        "usr/share/shaper/grafana.json",
        "usr/share/doc/shaper/docs/recipes.md",
        "usr/share/doc/shaper/copyright",
    ] {
        let plain = |line: &str| line.starts_with("-rw-r--r-- root/root") && line.ends_with(path);
        assert!(contents.lines().any(plain), "no {path} in\n{contents}");
    }
    assert!(!contents.contains(".wants"), "the unit is enabled");
    assert!(server.run("dpkg-deb --field shaper.deb Depends")?.contains("libc6 (>= "));
    assert_eq!(server.run("dpkg-deb --info shaper.deb conffiles")?, "/etc/shaper/shaper.toml\n");

    server.run("dpkg-deb --raw-extract shaper.deb root")?;
    let (folder, binary) =
        (server.dir().join("root/DEBIAN"), server.dir().join("root/usr/bin/shaper"));
    let scripts = Scripts::new(server, &folder, &binary)?;
    scripts.install()?;
    runs_the_main_job(&pair, &binary)?;
    scripts.upgrade()?;
    assert!(server.stats("eth0")?.total.dropped.packets > 0);
    scripts.remove()?;
    assert!(server.stats("eth0").is_err());
    Ok(())
}

#[test]
#[ignore = "needs a release build"]
fn cargo_install_from_git_gives_a_binary_that_runs_the_main_job() -> Result<()> {
    let pair = Pair::new()?;
    let installed = packages().join("installed/bin/shaper");
    Outcome::of(pair.server.command("cp").arg(installed).arg("."))?.success()?;
    runs_the_main_job(&pair, &pair.server.dir().join("shaper"))
}
