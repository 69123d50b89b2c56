//! shaper's files under `/run`: locks, and what it publishes for users with no privilege.
//!
//! No limit depends on any of them. A name starts with the id of the program or map that the file
//! belongs to, so a file whose owner is gone can be told and removed.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rustix::mount::{MountFlags, mount};

use super::{maps::Map, sys};

const ROOT: &str = "/run/shaper";
const PINS: &str = "/run/shaper/bpf";
const GAUGES: &str = "/run/shaper/gauges";
const LOCK: &str = "/run/shaper/lock";
const BPF_FS_MAGIC: u32 = 0xcafe_4a11;

fn make_dir(path: &str) -> io::Result<()> {
    match DirBuilder::new().mode(0o755).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        // Whatever the umask is.
        result => result.and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755))),
    }
}

/// Only root can open it, so nobody else can hold a lock on it.
fn private_file(path: impl AsRef<Path>) -> Result<File> {
    let path = path.as_ref();
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).truncate(false).mode(0o600);
    make_dir(ROOT)
        .and_then(|()| options.open(path))
        .with_context(|| format!("cannot open {}", path.display()))
}

/// Held by the one command that may change rules.
pub struct Lock(File);

impl Lock {
    pub fn take() -> Result<Self> {
        let file = private_file(LOCK)?;
        file.lock().with_context(|| format!("cannot lock {LOCK}"))?;
        Ok(Self(file))
    }

    /// Changes the [`stamp`]. It is done before the rules change, as a command may be killed after.
    pub fn announce_change(&self) -> Result<()> {
        self.0
            .write_all_at(&super::host::now().to_ne_bytes(), 0)
            .with_context(|| format!("cannot write {LOCK}"))
    }
}

/// A number that changes whenever rules are about to change on any interface. It is cheap to read.
pub fn stamp() -> Result<u64> {
    let mut bytes = [0; 8];
    private_file(LOCK)?.read_at(&mut bytes, 0)?;
    Ok(u64::from_ne_bytes(bytes))
}

/// The file that the `serve` of this network namespace keeps locked.
pub fn serve_lock() -> Result<File> {
    let namespace = rustix::fs::stat("/proc/thread-self/ns/net")
        .context("cannot tell the network namespace")?;
    private_file(format!("{ROOT}/serve-{}.lock", namespace.st_ino))
}

pub fn pin_path(program: u32, map: &str) -> PathBuf {
    format!("{PINS}/{program}-{map}").into()
}

/// Lets any user read these frozen maps of a program.
pub fn publish(program: u32, maps: &[(&str, &Map)]) -> Result<()> {
    // Freezing stops system calls, but not a program that was given the map to read.
    let sysctl = fs::read_to_string("/proc/sys/kernel/unprivileged_bpf_disabled")?;
    ensure!(
        sysctl.trim() != "0",
        "any user may load BPF programs, and could write the maps with one"
    );
    make_dir(PINS)?;
    if rustix::fs::statfs(PINS)?.f_type as u32 != BPF_FS_MAGIC {
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        mount("shaper", PINS, "bpf", flags, c"mode=0755")
            .context("cannot mount a BPF file system")?;
    }
    for (name, map) in maps {
        let path = pin_path(program, name);
        map.pin(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o444))?;
    }
    Ok(())
}

pub fn gauge_path(counters: u32, slot: u32) -> PathBuf {
    format!("{GAUGES}/{counters}-{slot}").into()
}

pub fn create_gauge_file(path: &Path) -> io::Result<File> {
    make_dir(GAUGES)?;
    let file = OpenOptions::new().write(true).create(true).truncate(false).open(path)?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    Ok(file)
}

/// Removes the files of the programs in `retired`, and of all programs and maps that are gone.
pub fn sweep(retired: &[u32]) {
    let program_is_gone = |id| {
        retired.contains(&id)
            || sys::open_program(id).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    };
    remove_where(PINS, program_is_gone);
    remove_where(GAUGES, |id| Map::by_id(id).is_err());
}

fn remove_where(folder: &str, is_gone: impl Fn(u32) -> bool) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let owner =
            entry.file_name().to_str().and_then(|name| name.split_once('-')?.0.parse().ok());
        if owner.is_some_and(&is_gone)
            && let Err(error) = fs::remove_file(entry.path())
        {
            log::debug!("cannot remove {}: {error}", entry.path().display());
        }
    }
}
