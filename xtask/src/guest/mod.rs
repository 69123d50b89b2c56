//! Runs a command as root on one of Debian's kernels, under QEMU. The guest sees the host's files,
//! cannot change them, and has no network device.

mod kernel;
mod qemu;

use std::{
    env, fs,
    io::{BufRead, BufReader},
    os::unix::fs::symlink,
    path::Path,
    process::{ExitCode, Stdio},
};

use anyhow::{Context, Result};

use self::{kernel::Kernel, qemu::Qemu};
use crate::{debian, shell};

/// The oldest kernel that shaper supports, and a recent one.
pub const KERNELS: [&str; 2] = ["6.1", "6.12"];

#[derive(clap::Args)]
pub struct Options {
    /// The series of Debian's kernel to boot
    #[arg(long, default_value = KERNELS[1], value_parser = KERNELS)]
    kernel: String,
    /// Stop the guest after this many seconds
    #[arg(long, default_value_t = Guest::TIME_LIMIT, value_name = "SECONDS")]
    timeout: u32,
    /// The command and its arguments. It has no input, and its errors go to standard output
    #[arg(required = true, last = true)]
    command: Vec<String>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let mut guest = Guest::require(&options.kernel)?;
    guest.time_limit = options.timeout;
    Ok(guest.run(&options.command, &env::current_dir()?, |line| println!("{line}"))?.into())
}

pub struct Guest {
    kernel: Kernel,
    qemu: Qemu,
    time_limit: u32,
}

impl Guest {
    const TIME_LIMIT: u32 = 1800;

    /// None where apt offers no such kernel, or the host's programs would not run on it.
    pub fn prepare(series: &str) -> Result<Option<Self>> {
        if env::consts::ARCH != "x86_64" {
            return Ok(None);
        }
        debian::install(&[("depmod", "kmod")])?;
        let Some(kernel) = Kernel::fetch(series)? else { return Ok(None) };
        Ok(Some(Self { qemu: Qemu::prepare(&kernel)?, kernel, time_limit: Self::TIME_LIMIT }))
    }

    pub fn require(series: &str) -> Result<Self> {
        Self::prepare(series)?.with_context(|| Self::why_not(series))
    }

    pub fn why_not(series: &str) -> String {
        format!("the {series} guest needs an x86-64 host with Debian 12's packages on offer")
    }

    /// Boots, runs `command` in `folder`, hands over each line it prints, and returns its status.
    ///
    /// When it emulates two CPUs, QEMU can miss that the kernel has patched its own
    /// code, and the guest dies on the breakpoint that the patching uses. It is then started again.
    pub fn run(&self, command: &[String], folder: &Path, mut each: impl FnMut(&str)) -> Result<u8> {
        for _ in 0..4 {
            match self.run_once(command, folder, &mut each) {
                Err(error) if format!("{error:#}").contains("int3: 0000") => {
                    eprintln!("the emulator crashed the guest, which starts again");
                }
                result => return result,
            }
        }
        self.run_once(command, folder, each)
    }

    fn run_once(
        &self,
        command: &[String],
        folder: &Path,
        mut each: impl FnMut(&str),
    ) -> Result<u8> {
        let work = tempfile::tempdir()?;
        let work = work.path();
        let words: Vec<_> = command.iter().map(|word| quoted(word)).collect();
        let job = format!(
            "export HOME=/root LANG=C.UTF-8 PATH={}\ncd {} && exec {}\n",
            quoted(&shell::search_path()?),
            quoted(&folder.to_string_lossy()),
            words.join(" ")
        );
        fs::write(work.join("job"), job)?;
        symlink(self.kernel.modules(), work.join("modules"))?;

        let share = |tag: &str, path: &str| {
            format!("local,mount_tag={tag},security_model=none,path={path}")
        };
        let mut qemu = self
            .qemu
            .boot(&self.kernel, self.time_limit)
            .current_dir(work)
            .arg("-initrd")
            .arg(self.kernel.initramfs(work)?)
            .args(["-virtfs", &share("host", "/,readonly=on,multidevs=remap")])
            .args(["-virtfs", &share("job", "."), "-serial", "file:console"])
            .args(["-chardev", "stdio,id=output", "-device", "virtio-serial-pci"])
            .args(["-device", "virtserialport,chardev=output"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        for line in BufReader::new(qemu.stdout.take().context("QEMU's output")?).split(b'\n') {
            each(&String::from_utf8_lossy(&line?));
        }
        let ended = qemu.wait()?;
        let status = fs::read_to_string(work.join("status")).ok();
        status.and_then(|status| status.trim().parse().ok()).with_context(|| {
            let console = fs::read(work.join("console")).unwrap_or_default();
            let how = if ended.code() == Some(124) { "ran out of time" } else { "stopped early" };
            format!("the guest {how}; its console said:\n{}", String::from_utf8_lossy(&console))
        })
    }
}

/// One word for a POSIX shell.
fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use crate::shell::Run;

    #[test]
    fn an_argument_reaches_the_job_as_it_was_typed() {
        let word = "it's $HOME `id` \"a\\b\"\n*";
        let script = format!("printf %s {}", super::quoted(word));
        assert_eq!(Command::new("sh").args(["-c", &script]).read().unwrap(), word);
    }
}
