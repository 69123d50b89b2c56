//! A private host: a network namespace with a `/run` and a `/sys` of its own.

use std::{
    env,
    ffi::{CString, OsStr},
    fs::{self, File, Permissions},
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::{ffi::OsStrExt, fs::PermissionsExt},
    },
    path::{Path, PathBuf},
    process::{self, Command},
    sync::Arc,
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, ensure};
use rustix::{
    mount::{self, MountFlags, MountPropagationFlags},
    process::{Gid, Signal, Uid},
    thread as task,
};
use shaper::snapshot::{InterfaceStats, Snapshot};
use tempfile::TempDir;

use crate::{join, sys};

const NOBODY: u32 = 65534;

/// The binary under test: `$SHAPER`, or the one that cargo built beside this program.
pub fn shaper_binary() -> PathBuf {
    if let Some(path) = env::var_os("SHAPER") {
        return path.into();
    }
    let program = env::current_exe().expect("the path of this program");
    let mut nearby = program.ancestors().skip(1).take(2).map(|folder| folder.join("shaper"));
    nearby.find(|path| path.is_file()).expect("shaper is not built; run `cargo xtask test`")
}

/// It has no name and no route out, and ends with its last clone, thread, socket or process. What
/// shaper pins or locks there is gone with it.
#[derive(Clone)]
pub struct Host(Arc<Inner>);

struct Inner {
    net: File,
    mounts: File,
    dir: TempDir,
    dir_name: CString,
}

/// How a command ended.
#[derive(Debug)]
pub struct Outcome {
    /// Absent if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Result<Self> {
        let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
        Ok(Self {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        })
    }

    /// The standard output of a command that succeeded.
    pub fn success(self) -> Result<String> {
        ensure!(
            self.code == Some(0),
            "exit status {:?}: {}{}",
            self.code,
            self.stdout,
            self.stderr
        );
        Ok(self.stdout)
    }
}

impl Host {
    /// A host whose only interface is loopback.
    pub fn new() -> Result<Self> {
        let (net, mounts) = join(thread::spawn(make_namespaces))
            .context("cannot make a network namespace, which needs root")?;
        let dir = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir()?;
        let dir_name = CString::new(dir.path().as_os_str().as_bytes())?;
        let host = Self(Arc::new(Inner { net, mounts, dir, dir_name }));
        host.run("ip link set lo up")?;
        Ok(host)
    }

    /// The working directory of its commands and threads. Any user may read it.
    pub fn dir(&self) -> &Path {
        self.0.dir.path()
    }

    /// Writes a file into [`Self::dir`].
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.dir().join(name);
        fs::write(&path, contents)?;
        Ok(path)
    }

    /// What `ip link set DEVICE netns` takes to move a device here.
    pub fn netns(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.net.as_raw_fd())
    }

    fn move_in(&self) -> io::Result<()> {
        sys::unshare_directories()?;
        task::move_into_link_name_space(self.0.net.as_fd(), None)?;
        task::move_into_link_name_space(self.0.mounts.as_fd(), None)?;
        Ok(rustix::process::chdir(&*self.0.dir_name)?)
    }

    /// Runs `work` inside and waits for it. A socket made there stays there, whoever uses it.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            self.move_in().expect("entering a namespace");
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Opens a socket on a port that an earlier one may still hold: a process that another test is
    /// starting has a copy of every descriptor until its `exec`.
    pub fn bind<T: Send>(&self, bind: impl Fn() -> std::io::Result<T> + Sync) -> Result<T> {
        let mut socket = None;
        crate::wait_for("the port", || match self.enter(&bind) {
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => Ok(false),
            result => {
                socket = Some(result?);
                Ok(true)
            }
        })?;
        socket.context("no socket")
    }

    /// Starts a thread inside.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> JoinHandle<T> {
        let host = self.clone();
        thread::spawn(move || {
            host.move_in().expect("entering a namespace");
            work()
        })
    }

    /// A command that runs inside. It is killed when the thread that started it ends, so that a
    /// failed test leaves no process behind.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let (host, mut command) = (self.clone(), Command::new(program));
        command.env_remove("RUST_LOG").env_remove("RUST_BACKTRACE");
        sys::before_exec(&mut command, move || {
            host.move_in()?;
            Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
        });
        command
    }

    /// Runs a line that is split at spaces, with no shell. Returns its output, if it succeeds.
    pub fn run(&self, line: &str) -> Result<String> {
        let mut words = line.split_whitespace();
        let program = words.next().context("an empty command")?;
        Outcome::of(self.command(program).args(words))?.success().context(line.to_owned())
    }

    /// Sets a kernel parameter such as `net/ipv4/ip_forward`.
    pub fn sysctl(&self, name: &str, value: &str) -> Result<()> {
        ensure!(name.starts_with("net/"), "{name} is not a setting of one namespace");
        self.enter(|| fs::write(Path::new("/proc/sys").join(name), value)).context(name.to_owned())
    }

    /// `shaper` with these arguments, split at spaces, not yet started.
    pub fn shaper_command(&self, arguments: &str) -> Command {
        let mut command = self.command(shaper_binary());
        command.args(arguments.split_whitespace());
        command
    }

    /// Runs `shaper`, and returns its output if it succeeds.
    pub fn shaper(&self, arguments: &str) -> Result<String> {
        self.try_shaper(arguments)?.success().with_context(|| format!("shaper {arguments}"))
    }

    /// Runs `shaper` where it may fail.
    pub fn try_shaper(&self, arguments: &str) -> Result<Outcome> {
        Outcome::of(&mut self.shaper_command(arguments))
    }

    /// Runs `shaper` as a user with no privilege.
    pub fn shaper_as_nobody(&self, arguments: &str) -> Result<Outcome> {
        // By descriptor, as the checkout may lie in a home that others cannot enter.
        let binary = File::open(shaper_binary())?;
        let mut command = self.command_as_nobody(format!("/proc/self/fd/{}", binary.as_raw_fd()));
        Outcome::of(command.args(arguments.split_whitespace()))
    }

    /// A command that runs inside as a user with no privilege.
    pub fn command_as_nobody(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.command(program);
        sys::before_exec(&mut command, || {
            task::set_thread_groups(&[])?;
            task::set_thread_gid(Gid::from_raw(NOBODY))?;
            Ok(task::set_thread_uid(Uid::from_raw(NOBODY))?)
        });
        command
    }

    /// What `shaper stats --json` says of one interface.
    pub fn stats(&self, interface: &str) -> Result<InterfaceStats> {
        let json = self.shaper(&format!("stats --json --iface {interface}"))?;
        let mut snapshot: Snapshot = serde_json::from_str(&json)?;
        snapshot.interfaces.pop().with_context(|| format!("no rules on {interface}"))
    }

    /// One of the kernel's own counters of an interface, such as `tx_packets`.
    pub fn link_counter(&self, interface: &str, counter: &str) -> Result<u64> {
        let path = format!("/sys/class/net/{interface}/statistics/{counter}");
        Ok(self.enter(|| fs::read_to_string(path))?.trim().parse()?)
    }
}

fn make_namespaces() -> Result<(File, File)> {
    sys::unshare_host()?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount::mount("tmpfs", "/run", "tmpfs", MountFlags::empty(), c"mode=755")?;
    // sysfs shows the interfaces of the namespace that mounted it. Gauges read the cgroups below.
    let (cgroups, aside) = ("/sys/fs/cgroup", "/run/cgroup");
    fs::create_dir(aside)?;
    mount::mount_bind_recursive(cgroups, aside)?;
    mount::mount("sysfs", "/sys", "sysfs", MountFlags::empty(), None)?;
    mount::mount_move(aside, cgroups)?;
    fs::remove_dir(aside)?;
    Ok((File::open("/proc/thread-self/ns/net")?, File::open("/proc/thread-self/ns/mnt")?))
}
