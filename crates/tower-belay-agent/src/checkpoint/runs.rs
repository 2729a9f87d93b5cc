//! Looking after the runs in a store.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::Value;
use tower_belay::Failure;

use super::error::unsuitable;
use super::journal::visit_steps;
use super::record::{Header, Record, State};
use super::{CheckpointError, Key, Row, Store};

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

/// Like [`delete`], but it spares a run that has a step in doubt, or a keyed one that was cut off. It says whether the run is gone.
pub async fn delete_unless_in_doubt(
    store: &impl Store,
    run: &str,
) -> Result<bool, CheckpointError> {
    let _ownership = store.own(run).await?;
    check_is_known(store, run).await?;
    let mut may_have_run = false;
    let visit = |row: &Row, record: Record| {
        may_have_run |= (!row.leased && record.is_in_doubt()) || record.is_resendable();
    };
    visit_steps(store, run, visit).await?;
    if may_have_run {
        return Ok(false);
    }
    store.clear(run).await.map(|()| true)
}

/// One step of a run, as it was saved.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepInfo {
    /// Its name.
    pub name: String,
    /// Its answer, if it has one.
    pub result: Option<Value>,
    /// Its last failure, if that is how it ended.
    pub failure: Option<Failure>,
    /// It may have taken effect. While the run has an owner, it may also be still at work.
    pub in_doubt: bool,
    /// For a tool's effect, the first 500 bytes of the arguments that it was run with.
    pub arguments: Option<String>,
}

/// The steps of `run`. It changes nothing, even in a run that is finished or in use.
pub async fn inspect(store: &impl Store, run: &str) -> Result<Vec<StepInfo>, CheckpointError> {
    check_is_known(store, run).await?;
    let mut steps = Vec::new();
    visit_steps(store, run, |row, record| {
        let in_doubt = !row.leased && record.is_in_doubt();
        let name = if in_doubt { record.doubt_name(&row.step) } else { row.step.clone() };
        let arguments = record.origin.and_then(|it| Some(it.effect?.arguments));
        let (result, failure) = match record.state {
            State::Done { value, .. } => (serde_json::from_str(value.get()).ok(), None),
            State::Failed(failure) | State::InDoubt(failure) => (None, Some(failure)),
            State::Started { .. } | State::NotDone => (None, None),
        };
        steps.push(StepInfo { name, result, failure, in_doubt, arguments });
    })
    .await?;
    Ok(steps)
}

/// Fails if there is no such run, or if a later release has written it.
async fn check_is_known(store: &impl Store, run: &str) -> Result<(), CheckpointError> {
    let header = store.get(Key { run, step: "" }).await?;
    Header::read(&header.ok_or_else(|| unsuitable(format!("there is no run called {run:?}")))?)
        .map(drop)
}
