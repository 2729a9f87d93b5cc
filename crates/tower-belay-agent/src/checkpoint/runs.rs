//! Looking after the runs in a store.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::record::Header;
use super::{CheckpointError, Key, Store};

/// One run in a store.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunInfo {
    /// Its name.
    pub name: String,
    /// When it first began.
    pub started: SystemTime,
    /// Whether it will start afresh when it is next opened.
    pub finished: bool,
}

/// Every run in `store`, by name.
pub async fn list(store: &impl Store) -> Result<Vec<RunInfo>, CheckpointError> {
    let mut runs = Vec::new();
    for name in store.runs().await? {
        if let Some(row) = store.get(Key { run: &name, step: "" }).await? {
            let Header { started, finished, .. } = Header::read(&row)?;
            let started =
                UNIX_EPOCH.checked_add(Duration::from_secs(started)).unwrap_or(UNIX_EPOCH);
            runs.push(RunInfo { name, started, finished });
        }
    }
    runs.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(runs)
}

/// Forgets a run, unless it has an owner. Workers that have only joined it are not noticed.
pub async fn delete(store: &impl Store, run: &str) -> Result<(), CheckpointError> {
    let _ownership = store.own(run).await?;
    store.clear(run).await
}
