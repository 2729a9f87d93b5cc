//! Keeps the owners of stored ids, and the requests in doubt, across restarts.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture, Shared};
use tokio::time::{Instant, sleep};
use tower::BoxError;
use tower_belay_fleet::Notes;

const BETWEEN_TRIES: Duration = Duration::from_millis(50);

/// It gives the lock too, which is held for as long as this is kept.
type Opening = Shared<BoxFuture<'static, Option<(Notes, Arc<File>)>>>;

/// With neither of these, everything is only in memory.
#[derive(Default)]
pub(crate) struct Records {
    /// Those on Redis, or beside a state file.
    pub(crate) with_spending: OnceLock<Notes>,
    alone: OnceLock<Opening>,
}

impl Records {
    /// The state file's lock covers this one too.
    pub(crate) fn keep_beside(&self, state_file: &Path) -> anyhow::Result<()> {
        let alone = self.alone.get().map(Shared::peek);
        let is_kept_alone = matches!(alone, Some(None | Some(Some(_))));
        if self.with_spending.get().is_none() && !is_kept_alone {
            let file = std::fs::canonicalize(state_file)?.with_added_extension("notes");
            let notes = Notes::open(&file).with_context(|| file.display().to_string())?;
            _ = self.with_spending.set(notes);
        }
        Ok(())
    }

    /// For a proxy that has asked for no file, and so must start even in a read-only folder.
    pub(crate) fn keep_alone(&self, file: PathBuf, patience: Duration) {
        if self.with_spending.get().is_some() {
            return;
        }
        let opening = async move {
            let warn = |why: &anyhow::Error| {
                let file = file.display();
                tracing::warn!(
                    "requests in doubt are kept only in memory, because {file} cannot be used: {why:#}; set budget.state_file or [redis]"
                );
            };
            open_when_free(&file, patience).await.inspect_err(warn).ok()
        };
        tokio::spawn(self.alone.get_or_init(|| opening.boxed().shared()).clone());
    }

    fn notes(&self) -> impl Future<Output = Option<Notes>> + use<> {
        let (with_spending, alone) = (self.with_spending.get().cloned(), self.alone.get().cloned());
        OptionFuture::from(alone).map(|it| it.flatten().map(|(notes, _)| notes).or(with_spending))
    }
}

/// The proxy that this one replaces may still be draining, and leaving requests in doubt.
async fn open_when_free(file: &Path, patience: Duration) -> anyhow::Result<(Notes, Arc<File>)> {
    let (lock, start) = (File::create(file.with_added_extension("lock"))?, Instant::now());
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok((Notes::open(file)?, lock.into())),
            Err(TryLockError::WouldBlock) if start.elapsed() < patience => {
                sleep(BETWEEN_TRIES).await
            }
            Err(why) => return Err(why).context("another process is using it"),
        }
    }
}

impl tower_belay_http::Records for Records {
    fn get(&self, keys: Vec<String>) -> BoxFuture<'static, Result<Vec<Option<String>>, BoxError>> {
        let notes = self.notes();
        Box::pin(async move {
            let Some(notes) = notes.await else { return Ok(Vec::new()) };
            Ok(notes.get(&keys).await?)
        })
    }

    fn set(
        &self,
        key: String,
        text: String,
        lasts: Duration,
    ) -> BoxFuture<'static, Result<(), BoxError>> {
        let notes = self.notes();
        Box::pin(async move {
            let Some(notes) = notes.await else { return Ok(()) };
            Ok(notes.set(&key, &text, lasts).await?)
        })
    }
}
