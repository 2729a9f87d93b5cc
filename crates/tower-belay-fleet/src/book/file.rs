//! The state file: JSON with a version and a checksum, replaced whole at each write.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::files::{replace, through_links};

const VERSION: u64 = 1;

pub(super) type Budgets = BTreeMap<String, Saved>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Saved {
    /// When its period ends, in Unix seconds.
    pub(super) ends: Option<u64>,
    pub(super) calls: u64,
    pub(super) tokens: u64,
    pub(super) money: u64,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u64,
    checksum: String,
    budgets: Budgets,
}

pub(super) struct StateFile {
    path: PathBuf,
    written: Option<Budgets>,
    /// On a file of its own, as the state file is a new one after each write.
    _lock: File,
}

fn checksum(budgets: &Budgets) -> io::Result<String> {
    Ok(Sha256::digest(serde_json::to_vec(budgets)?)[..8]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect())
}

impl StateFile {
    pub(super) fn open(path: &Path) -> io::Result<(Self, Budgets)> {
        let path = &through_links(path)?;
        let lock = File::create(path.with_added_extension("lock"))?;
        lock.try_lock()
            .map_err(|_| io::Error::new(ErrorKind::ResourceBusy, "another process is using it"))?;
        let budgets = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Budgets::new(),
            bytes => read(&bytes?)?,
        };
        Ok((Self { path: path.into(), written: None, _lock: lock }, budgets))
    }

    pub(super) fn write(&mut self, budgets: &Budgets) -> io::Result<()> {
        self.written.take_if(|written| written != budgets);
        if self.written.is_some() {
            return Ok(());
        }
        let contents =
            Contents { version: VERSION, checksum: checksum(budgets)?, budgets: budgets.clone() };
        replace(&self.path, &serde_json::to_vec_pretty(&contents)?)?;
        self.written = Some(contents.budgets);
        Ok(())
    }
}

fn read(bytes: &[u8]) -> io::Result<Budgets> {
    let refuse = |why| Err(io::Error::new(ErrorKind::InvalidData, why));
    let value: serde_json::Value = serde_json::from_slice(bytes).unwrap_or_default();
    if value["version"].as_u64() > Some(VERSION) {
        return refuse("a newer version wrote it; use that version, or another file");
    }
    match Contents::deserialize(value) {
        Ok(contents) if contents.checksum == checksum(&contents.budgets)? => Ok(contents.budgets),
        _ => refuse("it is damaged; restore it, or move it away to start from nothing spent"),
    }
}
