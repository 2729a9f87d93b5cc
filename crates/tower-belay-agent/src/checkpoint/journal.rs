//! One run's rows in a store, through the store's passing faults.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::record::{self, Record};
use super::{CheckpointError, Key, Pending, Row, Store, Write};

/// Long enough for a database to restart.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) struct Journal {
    pub(super) store: Arc<dyn Store>,
    pub(super) run: String,
}

impl Journal {
    pub(super) fn new(store: impl Store, run: &str) -> Result<Self, CheckpointError> {
        check_name(run)?;
        Ok(Self { store: Arc::new(store), run: run.into() })
    }

    fn key<'a>(&'a self, step: &'a str) -> Key<'a> {
        Key { run: &self.run, step }
    }

    pub(super) async fn get(&self, step: &str) -> Result<Option<Row>, CheckpointError> {
        persevere(|| self.store.get(self.key(step))).await
    }

    /// Moves `version` on, or says that somebody else has.
    pub(super) async fn put(
        &self,
        step: &str,
        version: &mut u64,
        content: &impl Serialize,
        (lease, durable): (Duration, bool),
    ) -> Result<bool, CheckpointError> {
        let data = record::encode(step, content);
        let write = Write { key: self.key(step), replaces: *version, data: &data, lease, durable };
        // A try whose reply was lost may be what the next one conflicts with.
        let written = persevere(|| self.store.put(write)).await?
            || self
                .get(step)
                .await?
                .is_some_and(|row| row.version == *version + 1 && row.data == data);
        *version += u64::from(written);
        Ok(written)
    }

    pub(super) async fn each(
        &self,
        visit: impl FnMut(&Row, Record),
    ) -> Result<(), CheckpointError> {
        visit_steps(&*self.store, &self.run, visit).await
    }
}

/// Visits every step of `run`, a page at a time.
pub(super) async fn visit_steps(
    store: &dyn Store,
    run: &str,
    mut visit: impl FnMut(&Row, Record),
) -> Result<(), CheckpointError> {
    let mut last = String::new();
    loop {
        let mut page = persevere(|| store.after(Key { run, step: &last })).await?;
        for row in &page {
            visit(row, record::decode(row)?);
        }
        let Some(row) = page.pop() else { return Ok(()) };
        last = row.step;
    }
}

pub(super) fn check_name(name: &str) -> Result<(), CheckpointError> {
    match name.is_empty() || name.contains('\0') {
        true => {
            Err(CheckpointError::Unsuitable(format!("the name {name:?} is empty or holds a NUL")))
        }
        false => Ok(()),
    }
}

async fn persevere<'a, T>(operation: impl Fn() -> Pending<'a, T>) -> Result<T, CheckpointError> {
    let started = Instant::now();
    loop {
        match operation().await {
            Err(CheckpointError::Unavailable(_)) if started.elapsed() < PATIENCE => {
                sleep(Duration::from_millis(rand::random_range(100..500))).await;
            }
            result => return result,
        }
    }
}
