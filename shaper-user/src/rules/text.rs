//! The text files that rules come from, and the names in them.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{Invalid, quoted};
use crate::refuse;

const MAX_FILE_BYTES: u64 = 256 << 20;

/// Where the paths in a rule start from.
#[derive(Clone, Copy, Debug)]
pub enum Files<'a> {
    Under(&'a Path),
    /// The rule may name no file to be read.
    Forbidden,
}

impl Files<'_> {
    /// Relative to the working directory.
    pub fn here() -> Self {
        Self::Under(Path::new(""))
    }

    pub(super) fn read(self, path: &str) -> Result<String, Invalid> {
        let Self::Under(folder) = self else { refuse!("no file can be named here") };
        read(&folder.join(path)).map_err(|error| Invalid(format!("{error:#}")))
    }

    /// A path that means the same to a process with another working directory.
    pub(super) fn absolute(self, path: &str) -> Result<PathBuf, Invalid> {
        let folder = match self {
            Self::Under(folder) => folder,
            Self::Forbidden => Path::new("/"),
        };
        match std::path::absolute(folder.join(path)) {
            Ok(whole)
                if !path.is_empty()
                    && whole.to_str().is_some_and(|text| !text.contains(is_command)) =>
            {
                Ok(whole)
            }
            _ => refuse!("{} is not a usable path", quoted(path)),
        }
    }
}

/// Reads a UTF-8 file, with or without a byte order mark.
pub(super) fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {path:?}"))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        refuse!("{path:?} is larger than {} MiB", MAX_FILE_BYTES >> 20);
    }
    match String::from_utf8(bytes) {
        Ok(text) if text.starts_with('\u{feff}') => Ok(text['\u{feff}'.len_utf8()..].to_owned()),
        Ok(text) => Ok(text),
        Err(error) => {
            let line = line_at(error.as_bytes(), error.utf8_error().valid_up_to());
            refuse!("{path:?} is not UTF-8 text (line {line}); save it as UTF-8")
        }
    }
}

/// The number of the line that holds a byte, where lines end in LF, CRLF or CR.
pub(super) fn line_at(text: &[u8], offset: usize) -> usize {
    let ends_line = |&at: &usize| match text[at] {
        b'\r' => text.get(at + 1) != Some(&b'\n'),
        byte => byte == b'\n',
    };
    1 + (0..offset.min(text.len())).filter(ends_line).count()
}

/// Whether a terminal would obey this character, or reorder the line for it, instead of showing it.
pub fn is_command(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Checks the name of a rule, a subscriber or a gauge.
pub(super) fn check_name(name: &str, most_bytes: usize) -> Result<(), Invalid> {
    if name.is_empty() {
        refuse!("the name is empty");
    } else if name.contains(is_command) {
        refuse!("the name {} holds a control character", quoted(name));
    } else if name.len() > most_bytes {
        refuse!("the name {} is longer than {most_bytes} bytes", quoted(name));
    }
    Ok(())
}
