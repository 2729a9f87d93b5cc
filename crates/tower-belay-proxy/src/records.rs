//! Keeps the owners of stored ids, and the requests in doubt, wherever spending is kept, or else beside the configuration.

use std::fs::File;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::BoxFuture;
use tower::BoxError;
use tower_belay_fleet::Notes;

#[derive(Default)]
pub(crate) struct Records {
    /// Unset while everything is only in memory.
    pub(crate) notes: OnceLock<Notes>,
    lock: OnceLock<File>,
}

impl Records {
    /// The state file's lock covers this one too.
    pub(crate) fn keep_beside(&self, state_file: &Path) -> anyhow::Result<()> {
        if self.notes.get().is_none() {
            let file = std::fs::canonicalize(state_file)?.with_added_extension("notes");
            _ = self.notes.set(Notes::open(&file).with_context(|| file.display().to_string())?);
        }
        Ok(())
    }

    /// With no state file. Proxies that share a configuration cannot share this file.
    pub(crate) fn keep_alone(&self, file: &Path) -> anyhow::Result<()> {
        if self.notes.get().is_none() {
            let lock = File::create(file.with_added_extension("lock"))?;
            lock.try_lock().context("another process is using it")?;
            _ = (self.notes.set(Notes::open(file)?), self.lock.set(lock));
        }
        Ok(())
    }
}

impl tower_belay_http::Records for Records {
    fn get(&self, keys: Vec<String>) -> BoxFuture<'static, Result<Vec<Option<String>>, BoxError>> {
        let notes = self.notes.get().cloned();
        Box::pin(async move {
            let Some(notes) = notes else { return Ok(Vec::new()) };
            Ok(notes.get(&keys).await?)
        })
    }

    fn set(
        &self,
        key: String,
        text: String,
        lasts: Duration,
    ) -> BoxFuture<'static, Result<(), BoxError>> {
        let notes = self.notes.get().cloned();
        Box::pin(async move {
            let Some(notes) = notes else { return Ok(()) };
            Ok(notes.set(&key, &text, lasts).await?)
        })
    }
}
