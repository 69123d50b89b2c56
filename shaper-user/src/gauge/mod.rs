//! Readings that move a rule's rate. [`crate::serve`] takes them.

mod memory;

use std::{
    fs::OpenOptions,
    io::Read,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};

use crate::rules::GaugeSpec;

/// A source of the number that a rule compares with its `gauge-low` and `gauge-high`.
///
/// Give one to [`crate::serve::Daemon::gauge`] under a name, and rules can use it as
/// `gauge = "custom:NAME"`. A closure that returns a reading is a gauge too.
pub trait Gauge: Send {
    /// Takes one reading, about every 150 ms while a rule uses the gauge.
    ///
    /// It may block, which holds up no other gauge. After an error, a panic or a number that is
    /// not finite, the rule keeps its last rate.
    fn read(&mut self) -> Result<f64>;
}

impl<F: FnMut() -> Result<f64> + Send> Gauge for F {
    fn read(&mut self) -> Result<f64> {
        self()
    }
}

/// The gauge that `spec` names. A custom one, which shaper cannot supply, always fails.
pub fn built_in(spec: &GaugeSpec) -> Box<dyn Gauge> {
    match spec.clone() {
        GaugeSpec::HostMemory => Box::new(memory::host),
        GaugeSpec::CgroupMemory(path) => Box::new(move || memory::cgroup(&path)),
        GaugeSpec::ProcessMemory(pid) => Box::new(memory::Process::new(pid)),
        GaugeSpec::File(path) => Box::new(NumberInFile(path)),
        GaugeSpec::Custom(_) => Box::new(|| bail!("this program supplies no gauge of that name")),
    }
}

struct NumberInFile(PathBuf);

impl Gauge for NumberInFile {
    fn read(&mut self) -> Result<f64> {
        number_in(&self.0)
    }
}

fn number_in(path: &Path) -> Result<f64> {
    let text = read_small(path)?;
    // The message leaves the text out, since the log may have readers that the file has not.
    let number = text.trim_start_matches('\u{feff}').trim().parse().ok();
    number.filter(|number: &f64| number.is_finite()).with_context(|| {
        format!("{} must hold one number and nothing else, such as 42 or 0.75", path.display())
    })
}

/// Whoever may write a gauge's folder could put a pipe, a device or a huge file there.
fn read_small(path: &Path) -> Result<String> {
    const LARGEST: u64 = 64 * 1024;
    let read = || {
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = OpenOptions::new().read(true).custom_flags(flags).open(path)?;
        let text = std::io::read_to_string(file.take(LARGEST + 1))?;
        ensure!(text.len() as u64 <= LARGEST, "it is larger than 64 KiB");
        Ok(text)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn reading(text: &str) -> Result<f64> {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, text)?;
        built_in(&GaugeSpec::File(file.path().into())).read()
    }

    #[test]
    fn a_number_is_read_as_scripts_and_editors_save_it() {
        for text in ["1500", "1500\n", " 1500.0\r\n\r\n", "\u{feff}1500", "1.5e3", "+1500"] {
            assert_eq!(reading(text).unwrap(), 1500.0, "{text:?}");
        }
    }

    #[test]
    fn anything_else_is_no_reading() {
        for text in ["", "1,500", "1 2", "NaN", "inf", "12%"] {
            assert!(reading(text).unwrap_err().to_string().contains("one number"), "{text:?}");
        }
        assert!(format!("{:#}", reading(&"1".repeat(70_000)).unwrap_err()).contains("64 KiB"));
    }

    #[test]
    fn a_pipe_is_refused_without_waiting_for_a_writer() {
        let folder = tempfile::tempdir().unwrap();
        let pipe = folder.path().join("pipe");
        rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, 0o600.into()).unwrap();
        assert!(format!("{:#}", number_in(&pipe).unwrap_err()).contains("not a regular file"));
    }
}
