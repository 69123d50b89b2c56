//! Writes a file whole or not at all.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tempfile::TempPath;

/// A file that takes the place of the old one only once it is finished.
pub struct Replacement {
    file: File,
    path: PathBuf,
    /// Absent for a pipe or a device, which is written to as it is.
    draft: Option<TempPath>,
}

impl Replacement {
    pub fn begin(path: &Path) -> Result<Self> {
        let open = || -> io::Result<Self> {
            let old = fs::metadata(path).ok();
            if old.as_ref().is_some_and(|old| !old.is_file()) {
                return Ok(Self { file: File::create(path)?, path: path.into(), draft: None });
            }
            // A symbolic link stays one, and the file keeps its mode. A new one holds addresses.
            let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
            let mode = old.map_or(Permissions::from_mode(0o600), |old| old.permissions());
            let (file, draft) = tempfile::Builder::new()
                .prefix(".shaper")
                .permissions(mode)
                .tempfile_in(path.parent().unwrap_or(&path))?
                .into_parts();
            Ok(Self { file, path, draft: Some(draft) })
        };
        open().with_context(|| format!("cannot write {path:?}"))
    }

    pub fn finish(self) -> Result<()> {
        let Some(draft) = self.draft else { return Ok(()) };
        draft.persist(&self.path).with_context(|| format!("cannot write {:?}", self.path))
    }
}

impl Write for Replacement {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
