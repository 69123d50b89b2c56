//! Debian's kernels, unpacked under the target directory, and the initramfs that boots them.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    debian,
    shell::{Run, find},
};

/// What it takes to reach the host's files. Other modules are loaded from there, on demand.
const BOOT_MODULES: [&str; 5] = ["virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay"];

pub struct Kernel {
    files: PathBuf,
    release: String,
}

impl Kernel {
    /// The newest kernel of a series such as `6.1`; none where apt offers none.
    pub fn fetch(series: &str) -> Result<Option<Self>> {
        let files = debian::unpacked_at(&format!("linux-{series}"));
        if !files.exists() {
            let offered = debian::offered(&format!("linux-image-{series}."))?;
            let Some(package) = newest_plain(&offered) else { return Ok(None) };
            debian::unpack_to(&[package], &files, index_modules)?;
        }
        Ok(Some(Self { release: release_in(&files)?, files }))
    }

    pub fn image(&self) -> PathBuf {
        self.files.join(format!("boot/vmlinuz-{}", self.release))
    }

    pub fn modules(&self) -> PathBuf {
        self.files.join("lib/modules")
    }

    /// Builds the initramfs in `work`, and returns its path.
    pub fn initramfs(&self, work: &Path) -> Result<PathBuf> {
        let tree = work.join("initramfs");
        fs::create_dir_all(tree.join("modules"))?;
        let package = debian::unpack("busybox-static")?;
        let busybox = tree.join("busybox");
        fs::copy(package.join("bin/busybox"), &busybox)
            .or_else(|_| fs::copy(package.join("usr/bin/busybox"), &busybox))?;
        fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/src/guest/init.sh"), tree.join("init"))?;

        let plan = kmod("modprobe")?
            .args(["--config=/dev/null", "--show-depends", "--all", "--set-version", &self.release])
            .arg("--dirname")
            .arg(&self.files)
            .args(BOOT_MODULES)
            .read()?;
        let mut copied = Vec::new();
        for module in plan.lines().filter_map(|line| line.trim().strip_prefix("insmod ")) {
            if !copied.contains(&module) {
                let name = Path::new(module).file_name().unwrap_or_default().display();
                fs::copy(module, tree.join(format!("modules/{:02}-{name}", copied.len())))?;
                copied.push(module);
            }
        }
        let pack = "./busybox find . | ./busybox cpio -o -H newc >../initramfs.cpio 2>/dev/null";
        Command::new("sh").args(["-c", pack]).current_dir(&tree).run()?;
        Ok(work.join("initramfs.cpio"))
    }
}

fn kmod(program: &str) -> Result<Command> {
    Ok(Command::new(find(program).with_context(|| format!("{program} is not installed"))?))
}

/// Leaves out the cloud, real-time, unsigned and debug packages.
fn newest_plain(packages: &[String]) -> Option<&String> {
    let plain = |name: &&String| {
        name.strip_suffix("-amd64").is_some_and(|rest| rest.ends_with(|c: char| c.is_ascii_digit()))
    };
    let numbers = |name: &&String| -> Vec<u32> {
        name.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
    };
    packages.iter().filter(plain).max_by_key(numbers)
}

fn release_in(files: &Path) -> Result<String> {
    let folder =
        fs::read_dir(files.join("lib/modules"))?.next().context("a kernel has no modules")?;
    Ok(folder?.file_name().to_string_lossy().into_owned())
}

fn index_modules(files: &Path) -> Result<()> {
    if !files.join("lib").exists() {
        std::os::unix::fs::symlink("usr/lib", files.join("lib"))?;
    }
    kmod("depmod")?.arg("--basedir").arg(files).arg(release_in(files)?).run()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_newest_plain_kernel_is_chosen_by_number() {
        let offered = ["9-amd64", "10-amd64", "11-cloud-amd64", "11-rt-amd64", "11-amd64-dbg"]
            .map(|end| format!("linux-image-6.1.0-{end}"));
        assert_eq!(super::newest_plain(&offered), Some(&offered[1]));
    }
}
