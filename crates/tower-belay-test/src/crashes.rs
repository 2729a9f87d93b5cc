//! Crashes an agent at each write to its store, and resumes it.

use std::collections::BTreeSet;
use std::future::pending;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tokio_util::sync::CancellationToken;
use tower::BoxError;
use tower_belay_agent::checkpoint::{Key, MemoryStore, Ownership, Pending, Row, Store, Write};

use crate::lock;

/// Where a test's tools say what they have done. Clones share the list.
#[derive(Clone, Debug, Default)]
pub struct Effects(Arc<Mutex<Vec<String>>>);

impl Effects {
    /// Notes one effect, under a name that tells it from others, such as `"refund A17"`.
    pub fn record(&self, effect: impl Into<String>) {
        lock(&self.0).push(effect.into());
    }

    /// Every effect so far, in order.
    pub fn all(&self) -> Vec<String> {
        lock(&self.0).clone()
    }
}

/// What [`crash_at_every_write`] has found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct CrashReport {
    /// At how many points the agent was crashed.
    pub crashes: u64,
    /// The effects that happened twice in some trial.
    pub repeated: BTreeSet<String>,
}

/// Runs `agent` until just before its first write, crashes it, and runs it again on the same store. The
/// next trial starts afresh, and crashes it just after that write, and so on until it ends with no crash.
///
/// `agent` should build everything anew, as a process does, and see its job through. Its error, if it
/// has not been crashed, ends the trials.
pub async fn crash_at_every_write(
    agent: impl AsyncFn(CrashingStore, Effects) -> Result<(), BoxError>,
) -> Result<CrashReport, BoxError> {
    let mut report = CrashReport::default();
    loop {
        let (rows, effects) = (MemoryStore::new(), Effects::default());
        let process = |lives: u64| {
            CrashingStore(Arc::new(Process {
                rows: rows.clone(),
                lives: lives.into(),
                ..Process::default()
            }))
        };
        let doomed = process(report.crashes);
        let ending =
            doomed.0.death.run_until_cancelled(agent(doomed.clone(), effects.clone())).await;
        let has_crashed = ending.transpose()?.is_none();
        if has_crashed {
            let resumed = agent(process(u64::MAX), effects.clone()).await;
            resumed.map_err(|error| format!("after crash {}: {error}", report.crashes))?;
        }
        let mut seen = BTreeSet::new();
        report.repeated.extend(effects.all().into_iter().filter(|it| !seen.insert(it.clone())));
        if !has_crashed {
            return Ok(report);
        }
        report.crashes += 1;
    }
}

/// A store in memory whose process can die. Its locks are then free, and nothing that it asks is answered.
#[derive(Clone)]
pub struct CrashingStore(Arc<Process>);

#[derive(Default)]
struct Process {
    rows: MemoryStore,
    lives: AtomicU64,
    death: CancellationToken,
    locks: Mutex<Vec<(String, Ownership)>>,
}

struct Lock(Arc<Process>, String);

impl Drop for Lock {
    fn drop(&mut self) {
        lock(&self.0.locks).retain(|it| it.0 != self.1);
    }
}

impl CrashingStore {
    fn lose_a_life(&self) {
        if self.0.lives.fetch_sub(1, Relaxed) == 0 {
            lock(&self.0.locks).clear();
            self.0.death.cancel();
        }
    }

    fn if_alive<'a, T: Send + 'a>(
        &'a self,
        operation: impl FnOnce() -> Pending<'a, T> + Send + 'a,
    ) -> Pending<'a, T> {
        Box::pin(async move {
            if !self.0.death.is_cancelled() {
                let result = operation().await;
                if !self.0.death.is_cancelled() {
                    return result;
                }
            }
            pending().await
        })
    }
}

impl Store for CrashingStore {
    fn own<'a>(&'a self, run: &'a str) -> Pending<'a, Ownership> {
        Box::pin(async move {
            let ownership = self.if_alive(|| self.0.rows.own(run)).await?;
            lock(&self.0.locks).push((run.into(), ownership));
            Ok(Box::new(Lock(self.0.clone(), run.into())) as Ownership)
        })
    }

    fn get<'a>(&'a self, key: Key<'a>) -> Pending<'a, Option<Row>> {
        self.if_alive(move || self.0.rows.get(key))
    }

    fn put<'a>(&'a self, write: Write<'a>) -> Pending<'a, bool> {
        self.lose_a_life();
        self.if_alive(move || {
            Box::pin(async move { self.0.rows.put(write).await.inspect(|_| self.lose_a_life()) })
        })
    }

    fn after<'a>(&'a self, key: Key<'a>) -> Pending<'a, Vec<Row>> {
        self.if_alive(move || self.0.rows.after(key))
    }

    fn runs(&self) -> Pending<'_, Vec<String>> {
        self.if_alive(|| self.0.rows.runs())
    }

    fn clear<'a>(&'a self, run: &'a str) -> Pending<'a, ()> {
        self.if_alive(move || self.0.rows.clear(run))
    }

    fn can_fail_over(&self) -> bool {
        false
    }
}

impl std::fmt::Debug for CrashingStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CrashingStore").finish_non_exhaustive()
    }
}
