//! A run's ownership, as a file lock. The system releases it the moment that its process dies.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::util::digest;

pub(super) struct Owner {
    folder: PathBuf,
    path: PathBuf,
    _locked: File,
}

impl Owner {
    /// `None` if the run has an owner.
    pub(super) fn take(folder: &Path, run: &str) -> io::Result<Option<Self>> {
        fs::create_dir_all(folder)?;
        let (_gate, path) = (gate(folder)?, folder.join(digest(run)));
        let file = File::create(&path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { folder: folder.into(), path, _locked: file })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

/// Held for an instant, so that nobody locks a file that is being removed.
fn gate(folder: &Path) -> io::Result<File> {
    let gate = File::create(folder.join("gate"))?;
    gate.lock()?;
    Ok(gate)
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Ok(_gate) = gate(&self.folder) {
            _ = fs::remove_file(&self.path);
        }
    }
}
