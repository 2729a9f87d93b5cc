//! One run's rows in a store, through the store's passing faults.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use super::record::{self, Header, Record};
use super::{CheckpointError, Key, NO_LEASE_AND_DURABLE, Pending, Row, Store, Write};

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

    pub(super) async fn record(&self, step: &str) -> Result<Option<Record>, CheckpointError> {
        Record::read(self.get(step).await?.as_ref())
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

    /// Reads the run's own row and its version, and writes `new` first if there is none.
    pub(super) async fn begin(&self, new: Header) -> Result<(u64, Header), CheckpointError> {
        loop {
            match self.get("").await? {
                Some(row) => return Ok((row.version, Header::read(&row)?)),
                None => self.put("", &mut 0, &new, NO_LEASE_AND_DURABLE).await?,
            };
        }
    }

    /// For the holder of the run's lock. Starts a finished run afresh, and leaves the owner's `mark`.
    pub(super) async fn take_over(&self, mark: u32) -> Result<Header, CheckpointError> {
        let mut new = Header::new();
        loop {
            let (mut version, header) = self.begin(new.clone()).await?;
            if header.finished && !self.has_unsettled_steps().await? {
                new.owner = (header.owner.0 + 1, mark);
                persevere(|| self.store.clear(&self.run)).await?;
                continue;
            }
            if !header.finished && !self.store.can_fail_over() {
                return Ok(header);
            }
            let header = Header { owner: (header.owner.0 + 1, mark), finished: false, ..header };
            if self.put("", &mut version, &header, NO_LEASE_AND_DURABLE).await? {
                return Ok(header);
            }
        }
    }

    async fn has_unsettled_steps(&self) -> Result<bool, CheckpointError> {
        let mut has_any = false;
        self.each(|_, record| has_any |= record.is_unsettled()).await?;
        Ok(has_any)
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
    visit: impl FnMut(&Row, Record),
) -> Result<(), CheckpointError> {
    visit_rows(store, run, visit).await
}

/// The same for rows that hold something else.
pub(super) async fn visit_rows<T: DeserializeOwned>(
    store: &dyn Store,
    run: &str,
    mut visit: impl FnMut(&Row, T),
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

pub(super) async fn persevere<'a, T>(
    operation: impl Fn() -> Pending<'a, T>,
) -> Result<T, CheckpointError> {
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
