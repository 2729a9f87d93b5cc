//! Reads what a run has saved and what it waits for, without owning it.

use serde::de::DeserializeOwned;

use super::error::unsuitable;
use super::journal::{persevere, visit_steps};
use super::record::{self, Record, State};
use super::{Approval, CheckpointError, Key, Row, Store};

/// What a person has to settle.
#[derive(Default)]
pub(crate) struct Waits {
    pub(crate) approvals: Vec<Approval>,
    pub(crate) doubts: Vec<String>,
}

impl Waits {
    /// The run must have no step at work.
    pub(crate) async fn of(store: &dyn Store, run: &str) -> Result<Self, CheckpointError> {
        let mut waits = Self::default();
        visit_steps(store, run, |row, record| waits.add(run, row, record)).await?;
        waits.approvals.sort_by_key(Approval::order);
        Ok(waits)
    }

    /// Those of `steps` that still wait.
    pub(crate) async fn among(
        store: &dyn Store,
        run: &str,
        steps: &[String],
    ) -> Result<Self, CheckpointError> {
        let mut waits = Self::default();
        for step in steps.iter().map(|it| record::step_of(it)) {
            if let Some(row) = persevere(|| store.get(Key { run, step })).await? {
                waits.add(run, &row, record::decode(&row)?);
            }
        }
        Ok(waits)
    }

    fn add(&mut self, run: &str, row: &Row, record: Record) {
        self.doubts.extend(record.is_in_doubt().then(|| record.doubt_name(&row.step)));
        self.approvals.extend(Approval::read(run, row, record));
    }

    pub(crate) fn steps(&self) -> Vec<String> {
        self.approvals.iter().map(|it| &it.step).chain(&self.doubts).cloned().collect()
    }
}

/// The result of a step that has one.
pub(crate) async fn result_of<T: DeserializeOwned>(
    store: &dyn Store,
    run: &str,
    step: &str,
) -> Result<Option<T>, CheckpointError> {
    let row = persevere(|| store.get(Key { run, step })).await?;
    let Some(Record { state: State::Done { value, .. }, .. }) = Record::read(row.as_ref())? else {
        return Ok(None);
    };
    serde_json::from_str(value.get())
        .map_err(|error| unsuitable(format!("{step:?} of {run:?} cannot be read: {error}")))
}

/// Every result, and the name of every step, in one pass.
pub(crate) async fn each_result(
    store: &dyn Store,
    run: &str,
    mut visit: impl FnMut(&str, Option<&str>),
) -> Result<(), CheckpointError> {
    let read = |row: &Row, record: Record| match &record.state {
        State::Done { value, .. } => visit(&row.step, Some(value.get())),
        _ => visit(&row.step, None),
    };
    visit_steps(store, run, read).await
}
