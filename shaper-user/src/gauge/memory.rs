//! Bytes of memory in use. Cache that the kernel can reclaim is left out: it fills all spare
//! memory on a healthy machine, and would hold the rate at its minimum for ever.

use std::{
    fs::File,
    io::{Read, Seek},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{Gauge, number_in, read_small};

pub(super) fn host() -> Result<f64> {
    let info = read_small(Path::new("/proc/meminfo"))?;
    Ok((field(&info, "MemTotal:")? - field(&info, "MemAvailable:")?) * 1024.0)
}

pub(super) fn cgroup(path: &Path) -> Result<f64> {
    let folder = find_cgroup(path, Path::new("/sys/fs/cgroup"))?;
    let stat = read_small(&folder.join("memory.stat"))?;
    // Shared memory counts as `file` and `cache` but cannot be dropped, so go by the LRU lists.
    let (usage, cache): (_, &[_]) = if folder.join("memory.current").exists() {
        ("memory.current", &["active_file", "inactive_file", "slab_reclaimable"])
    } else {
        ("memory.usage_in_bytes", &["total_active_file", "total_inactive_file"])
    };
    let cache: f64 = cache.iter().map(|name| field(&stat, name)).sum::<Result<_>>()?;
    Ok((number_in(&folder.join(usage))? - cache).max(0.0))
}

/// `path` is the cgroup's folder, or its name as `/proc/PID/cgroup` and systemd print it.
fn find_cgroup(path: &Path, mounts: &Path) -> Result<PathBuf> {
    let name = path.strip_prefix("/").unwrap_or(path);
    [path.into(), mounts.join(name), mounts.join("memory").join(name)]
        .into_iter()
        .find(|folder: &PathBuf| folder.join("memory.stat").exists())
        .with_context(|| format!("{} is not a cgroup with a memory controller", path.display()))
}

/// Keeps its file open, so that a later process with the same id is not mistaken for this one.
pub(super) struct Process {
    pid: u32,
    status: Option<File>,
}

impl Process {
    pub fn new(pid: u32) -> Self {
        Self { pid, status: None }
    }

    fn resident(&mut self) -> Result<f64> {
        let file = match &mut self.status {
            Some(file) => file,
            none => none.insert(File::open(format!("/proc/{}/status", self.pid))?),
        };
        file.rewind()?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        // The process's name is in there, and may have been cut in the middle of a character.
        let status = String::from_utf8_lossy(&bytes);
        Ok((field(&status, "RssAnon:")? + field(&status, "RssShmem:")?) * 1024.0)
    }
}

impl Gauge for Process {
    fn read(&mut self) -> Result<f64> {
        self.resident().with_context(|| format!("cannot read the memory of process {}", self.pid))
    }
}

/// The number after `name` on the line that starts with it.
fn field(text: &str, name: &str) -> Result<f64> {
    let value = text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&word| word == name)?;
        words.next()?.parse().ok()
    });
    value.with_context(|| format!("the kernel reports no {}", name.trim_end_matches(':')))
}

#[cfg(test)]
mod tests {
    use std::{fs, process::Command};

    use super::*;

    fn cgroup_of(files: [(&str, &str); 2]) -> f64 {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::write(folder.path().join(name), text).unwrap();
        }
        cgroup(folder.path()).unwrap()
    }

    #[test]
    fn both_cgroup_versions_leave_out_cache_and_keep_shared_memory() {
        let v2 = "anon 100\nfile 750\nshmem 50\ninactive_file 400\nactive_file 300\n\
                  slab_reclaimable 20\n";
        assert_eq!(cgroup_of([("memory.current", "870\n"), ("memory.stat", v2)]), 150.0);
        let v1 = "cache 1\nactive_file 1\ntotal_cache 750\ntotal_inactive_file 400\n\
                  total_active_file 300\n";
        assert_eq!(cgroup_of([("memory.usage_in_bytes", "850\n"), ("memory.stat", v1)]), 150.0);
    }

    #[test]
    fn a_cgroup_is_found_by_its_name() {
        let mounts = tempfile::tempdir().unwrap();
        for (name, folder) in [("/a.slice/new", "a.slice/new"), ("/old", "memory/old")] {
            let folder = mounts.path().join(folder);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("memory.stat"), "").unwrap();
            assert_eq!(find_cgroup(Path::new(name), mounts.path()).unwrap(), folder);
        }
        assert!(find_cgroup(Path::new("/none"), mounts.path()).is_err());
    }

    #[test]
    fn the_host_uses_more_than_this_process_and_less_than_it_has() {
        let own = Process::new(std::process::id()).read().unwrap();
        let total = rustix::system::sysinfo().totalram as f64;
        assert!(0.0 < own && (own..total).contains(&host().unwrap()));
    }

    #[test]
    fn a_process_that_has_ended_gives_no_reading() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let mut gauge = Process::new(child.id());
        let alive = gauge.read();
        child.kill().unwrap();
        child.wait().unwrap();
        assert!(alive.is_ok() && gauge.read().is_err());
    }
}
