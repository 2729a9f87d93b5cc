//! Keeps the owners of stored ids, and the requests in doubt, wherever spending is kept.

use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::BoxFuture;
use tower::BoxError;
use tower_belay_fleet::Notes;

/// It has no notes while spending is only in memory.
#[derive(Default)]
pub(crate) struct Records(pub(crate) OnceLock<Notes>);

impl Records {
    /// The state file's lock covers this one too.
    pub(crate) fn keep_beside(&self, state_file: &Path) -> anyhow::Result<()> {
        if self.0.get().is_none() {
            let file = std::fs::canonicalize(state_file)?.with_added_extension("notes");
            _ = self.0.set(Notes::open(&file).with_context(|| file.display().to_string())?);
        }
        Ok(())
    }
}

impl tower_belay_http::Records for Records {
    fn get(&self, keys: Vec<String>) -> BoxFuture<'static, Result<Vec<Option<String>>, BoxError>> {
        let notes = self.0.get().cloned();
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
        let notes = self.0.get().cloned();
        Box::pin(async move {
            let Some(notes) = notes else { return Ok(()) };
            Ok(notes.set(&key, &text, lasts).await?)
        })
    }
}
