//! Programs and kernels from Debian's packages.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Once,
};

use anyhow::{Result, ensure};

use crate::shell::{Run, as_root, find, target_dir};

/// A program, and the package that has it.
pub type Need = (&'static str, &'static str);

/// Installs the packages of the programs that are missing.
pub fn install(needs: &[Need]) -> Result<()> {
    let missing = needs.iter().filter(|(program, _)| find(program).is_none());
    let packages: Vec<_> = missing.map(|(_, package)| *package).collect();
    if packages.is_empty() {
        return Ok(());
    }
    let list = packages.join(" ");
    ensure!(has_apt(), "install what Debian calls {list}, and try again");
    update();
    eprintln!("installing with apt-get: {list}");
    as_root("env")
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qq", "--yes"])
        .args(["--no-install-recommends", "--no-remove"])
        .args(packages)
        .read()
        .map(drop)
}

fn has_apt() -> bool {
    find("apt-get").is_some()
}

fn update() {
    static UPDATE: Once = Once::new();
    UPDATE.call_once(|| {
        eprintln!("updating apt's list of packages");
        // One broken source fails this, while the lists that matter may be fine.
        if let Err(error) = as_root("apt-get").args(["update", "-qq"]).run() {
            eprintln!("warning: {error:#}");
        }
    });
}

/// The packages on offer whose names start with `prefix`.
pub fn offered(prefix: &str) -> Result<Vec<String>> {
    if !has_apt() {
        return Ok(Vec::new());
    }
    update();
    let names = Command::new("apt-cache").args(["pkgnames", prefix]).read()?;
    Ok(names.lines().map(str::to_owned).collect())
}

/// Where a package is unpacked under `name`, if it has been.
pub fn unpacked_at(name: &str) -> PathBuf {
    target_dir().join("debian-packages").join(name)
}

/// The files of a package, which is not installed: no service starts, and no boot menu changes.
pub fn unpack(package: &str) -> Result<PathBuf> {
    let folder = unpacked_at(package);
    if !folder.exists() {
        unpack_to(&[package], &folder, |_| Ok(()))?;
    }
    Ok(folder)
}

/// The same, together with all that it depends on and the machine lacks.
pub fn unpack_with_dependencies(package: &str) -> Result<PathBuf> {
    let folder = unpacked_at(package);
    if !folder.exists() {
        ensure!(has_apt(), "install what Debian calls {package}, and try again");
        update();
        let plan = Command::new("apt-get")
            .args(["install", "--simulate", "--no-install-recommends", package])
            .read()?;
        let wanted = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        let others = wanted.filter(|name| *name != package);
        unpack_to(&[package].into_iter().chain(others).collect::<Vec<_>>(), &folder, |_| Ok(()))?;
    }
    Ok(folder)
}

/// Unpacks packages and lets `finish` work on their files. `folder` appears whole or not at all.
pub fn unpack_to(
    packages: &[&str],
    folder: &Path,
    finish: impl Fn(&Path) -> Result<()>,
) -> Result<()> {
    let list = packages.join(" ");
    ensure!(has_apt(), "fetching Debian's {list} needs apt-get");
    let parent = folder.with_file_name("");
    fs::create_dir_all(&parent)?;
    let (archives, files) = (tempfile::tempdir_in(&parent)?, tempfile::tempdir_in(&parent)?);
    eprintln!("unpacking Debian's {list} into {}", folder.display());
    let mut download = Command::new("apt-get");
    download.args(["download", "-qq", "-oAPT::Sandbox::User=root"]).args(packages);
    if !download.current_dir(&archives).stderr(Stdio::null()).status()?.success() {
        update();
        download.run()?;
    }
    for archive in fs::read_dir(&archives)? {
        Command::new("dpkg-deb").arg("--extract").arg(archive?.path()).arg(files.path()).run()?;
    }
    finish(files.path())?;
    Ok(fs::rename(files.keep(), folder)?)
}
