//! Tool calls that wait for a person. Each is a finished step whose result holds the decision.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::to_raw_value;
use tower_belay::Outcome;

use super::journal::visit_steps;
use super::record::{self, Record, State};
use super::step::unsuitable;
use super::{Checkpoint, CheckpointError, Key, NO_LEASE_AND_DURABLE, Store, Write};
use super::{fingerprint, list};
use crate::ToolCall;

const PREFIX: &str = "approval/";

#[derive(Serialize, Deserialize)]
struct Question {
    call: ToolCall,
    decision: Option<Decision>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Decision {
    pub(crate) approved: bool,
    pub(crate) note: String,
}

impl Question {
    fn record(&self) -> Record {
        let value = to_raw_value(self).expect("a call is JSON");
        let state = State::Done { value, provenance: Outcome::from(()).provenance };
        Record::new(state, String::new(), rand::random())
    }

    fn read(record: &Record) -> Option<Self> {
        let State::Done { value, .. } = &record.state else { return None };
        serde_json::from_str(value.get()).ok()
    }
}

impl Checkpoint {
    /// The decision on `call`. The first time, the question is saved.
    pub(crate) async fn ask(
        &self,
        place: &str,
        call: &ToolCall,
    ) -> Result<Option<Decision>, CheckpointError> {
        // With the digest in its name, an approval never covers other arguments.
        let step = format!("{PREFIX}{place}/{}", fingerprint(call)?);
        if let Some(row) = self.0.journal.get(&step).await? {
            return Ok(Question::read(&record::decode(&row)?).and_then(|it| it.decision));
        }
        let question = Question { call: call.clone(), decision: None }.record();
        self.0.journal.put(&step, &mut 0, &question, NO_LEASE_AND_DURABLE).await.map(|_| None)
    }
}

/// A tool call that waits to be approved or rejected.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Approval {
    /// The run that is paused.
    pub run: String,
    /// Tells it from the run's other approvals.
    pub step: String,
    /// What the model has asked for.
    pub call: ToolCall,
    version: u64,
}

/// Every call that waits for a decision, in any unfinished run. It needs no run's ownership.
pub async fn awaiting_approval(store: &impl Store) -> Result<Vec<Approval>, CheckpointError> {
    let mut waiting = Vec::new();
    for run in list(store).await?.into_iter().filter(|run| !run.finished) {
        visit_steps(store, &run.name, |row, record| {
            let question = row.step.starts_with(PREFIX).then(|| Question::read(&record)).flatten();
            if let Some(Question { call, decision: None }) = question {
                let (run, step) = (run.name.clone(), row.step.clone());
                waiting.push(Approval { run, step, call, version: row.version });
            }
        })
        .await?;
    }
    Ok(waiting)
}

impl Approval {
    /// Lets the call run when its turn is next taken. The model reads `note` with the result.
    pub async fn approve(&self, store: &impl Store, note: &str) -> Result<(), CheckpointError> {
        self.decide(store, Decision { approved: true, note: note.into() }).await
    }

    /// Refuses the call. The model reads `note` in place of a result.
    pub async fn reject(&self, store: &impl Store, note: &str) -> Result<(), CheckpointError> {
        self.decide(store, Decision { approved: false, note: note.into() }).await
    }

    async fn decide(&self, store: &impl Store, decision: Decision) -> Result<(), CheckpointError> {
        let answer = Question { call: self.call.clone(), decision: Some(decision) }.record();
        let (key, data) =
            (Key { run: &self.run, step: &self.step }, record::encode(&self.step, &answer));
        let write = Write {
            key,
            replaces: self.version,
            data: &data,
            lease: Duration::ZERO,
            durable: true,
        };
        let decided = || unsuitable("somebody has already decided on this call".into());
        store.put(write).await?.then_some(()).ok_or_else(decided)
    }
}
