//! Finds QEMU, and the fastest way in which it works here.

use std::{env, fs, path::PathBuf, process::Command};

use anyhow::Result;

use super::kernel::Kernel;
use crate::{
    debian,
    shell::{find, target_dir},
};

const PROGRAM: &str = "qemu-system-x86_64";
/// A working KVM boots in a second or two. A nested one may open and then never get there.
const KVM_PROBE_SECONDS: u32 = 6;
/// On a busy host the kernel would distrust the TSC, and fall back to a far slower clock.
const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 quiet panic=-1 tsc=reliable no_timer_check mitigations=off";

pub struct Qemu {
    /// Where Debian's packages are unpacked, on a machine with no QEMU of its own. Installing
    /// them could make apt remove QEMU's tools of another release.
    unpacked: Option<PathBuf>,
    kvm: bool,
}

impl Qemu {
    pub fn prepare(kernel: &Kernel) -> Result<Self> {
        let unpack = || debian::unpack_with_dependencies("qemu-system-x86");
        let unpacked = find(PROGRAM).is_none().then(unpack).transpose()?;
        let with_kvm = Self { unpacked, kvm: true };
        Ok(Self { kvm: with_kvm.works(kernel)?, ..with_kvm })
    }

    /// A command that boots `kernel` with no devices, and ends after `seconds` at the latest.
    pub fn boot(&self, kernel: &Kernel, seconds: u32) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--foreground", &seconds.to_string()]);
        if let Some(files) = &self.unpacked {
            let libraries = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"];
            let path = env::join_paths(libraries.map(|folder| files.join(folder)));
            command.arg(files.join("usr/bin").join(PROGRAM));
            command.env("LD_LIBRARY_PATH", path.unwrap_or_default());
            for firmware in ["usr/share/qemu", "usr/share/seabios"] {
                command.arg("-L").arg(files.join(firmware)).arg("-L").arg(format!("/{firmware}"));
            }
        } else {
            command.arg(PROGRAM);
        }
        let (accelerator, cpu) =
            if self.kvm { ("kvm", "host") } else { ("tcg,thread=multi", "qemu64") };
        command
            .args(["-accel", accelerator, "-cpu", cpu, "-smp", "2", "-m", "3G"])
            .args(["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"])
            .args(["-append", KERNEL_ARGUMENTS, "-kernel"])
            .arg(kernel.image());
        command
    }

    /// Tries to boot with KVM, once for each boot of the host.
    fn works(&self, kernel: &Kernel) -> Result<bool> {
        if fs::File::options().read(true).write(true).open("/dev/kvm").is_err() {
            return Ok(false);
        }
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let note = target_dir().join("kvm-probe");
        if let Some(answer) = fs::read_to_string(&note).unwrap_or_default().strip_prefix(&boot) {
            return Ok(answer == "true");
        }
        // With no root to mount, a kernel that gets that far panics, and QEMU exits.
        let probe = self.boot(kernel, KVM_PROBE_SECONDS).args(["-serial", "stdio"]).output()?;
        let works = String::from_utf8_lossy(&probe.stdout).contains("Unable to mount root");
        if !works {
            eprintln!("KVM does not boot a kernel here, so guests are emulated");
        }
        fs::write(note, format!("{boot}{works}"))?;
        Ok(works)
    }
}
