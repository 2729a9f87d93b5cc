use std::collections::{BTreeMap, HashSet};
use std::future::ready;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use super::{CheckpointError, Key, Ownership, Pending, Row, Store, Write};
use crate::util::{lock, opaque_debug};

const PAGE: usize = 256;

/// Checkpoints that last only as long as the process. Clones share them.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<Runs>>);

opaque_debug!(MemoryStore);

#[derive(Default)]
struct Runs {
    rows: BTreeMap<String, BTreeMap<String, Kept>>,
    owned: HashSet<String>,
}

struct Kept {
    version: u64,
    data: String,
    leased_until: Option<Instant>,
}

struct Owner(MemoryStore, String);

impl Drop for Owner {
    fn drop(&mut self) {
        lock(&self.0.0).owned.remove(&self.1);
    }
}

impl MemoryStore {
    /// Starts empty.
    pub fn new() -> Self {
        Self::default()
    }

    fn with<T: Send + 'static>(&self, work: impl FnOnce(&mut Runs) -> T) -> Pending<'static, T> {
        Box::pin(ready(Ok(work(&mut lock(&self.0)))))
    }
}

impl Store for MemoryStore {
    fn own<'a>(&'a self, run: &'a str) -> Pending<'a, Ownership> {
        let is_ours = lock(&self.0).owned.insert(run.into());
        let owner = is_ours.then(|| Box::new(Owner(self.clone(), run.into())) as Ownership);
        Box::pin(ready(owner.ok_or_else(|| CheckpointError::Busy(run.into()))))
    }

    fn get<'a>(&'a self, key: Key<'a>) -> Pending<'a, Option<Row>> {
        self.with(|it| it.rows.get(key.run)?.get_key_value(key.step).map(row))
    }

    fn put<'a>(&'a self, write: Write<'a>) -> Pending<'a, bool> {
        self.with(|it| {
            let Key { run, step } = write.key;
            let version = it.rows.get(run).and_then(|it| it.get(step)).map_or(0, |it| it.version);
            if version == write.replaces {
                let leased_until = Instant::now().checked_add(write.lease);
                let kept = Kept { version: version + 1, data: write.data.into(), leased_until };
                it.rows.entry(run.into()).or_default().insert(step.into(), kept);
            }
            version == write.replaces
        })
    }

    fn after<'a>(&'a self, key: Key<'a>) -> Pending<'a, Vec<Row>> {
        self.with(|it| {
            let rows =
                it.rows.get(key.run).map(|it| it.range::<str, _>((Excluded(key.step), Unbounded)));
            rows.into_iter().flatten().take(PAGE).map(row).collect()
        })
    }

    fn runs(&self) -> Pending<'_, Vec<String>> {
        self.with(|it| it.rows.keys().cloned().collect())
    }

    fn clear<'a>(&'a self, run: &'a str) -> Pending<'a, ()> {
        self.with(|it| drop(it.rows.remove(run)))
    }

    fn can_fail_over(&self) -> bool {
        false
    }
}

fn row((step, kept): (&String, &Kept)) -> Row {
    let is_leased = kept.leased_until.is_none_or(|it| it > Instant::now());
    Row::new(step.clone(), kept.version, kept.data.clone(), is_leased)
}
