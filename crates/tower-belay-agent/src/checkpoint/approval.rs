//! Tool calls that wait for a person. Each is a finished step whose result holds the decision.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::to_raw_value;
use tower_belay::Outcome;

use super::error::unsuitable;
use super::journal::visit_steps;
use super::list;
use super::record::{self, APPROVAL, Origin, Record, State};
use super::{Checkpoint, CheckpointError, Key, NO_LEASE_AND_DURABLE, Row, Store, Write};
use crate::ToolCall;

/// The note of a decision that nobody has made.
pub(crate) const EXPIRED: &str = "The time for this approval has run out.";

#[derive(Serialize, Deserialize)]
pub(super) struct Question {
    pub(super) call: ToolCall,
    pub(super) decision: Option<Decision>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    expiry: Option<Expiry>,
    /// Its call has ended with no effect, and the decision is not to be used again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_spent: bool,
}

/// The time starts when the question is asked, and again when it is approved.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Expiry {
    since: SystemTime,
    lasts: Duration,
}

impl Expiry {
    fn after(lasts: Duration) -> Self {
        Self { since: SystemTime::now(), lasts }
    }

    fn has_passed(self) -> bool {
        self.since.elapsed().is_ok_and(|it| it >= self.lasts)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Decision {
    pub(crate) approved: bool,
    pub(crate) note: String,
    /// What the approver has put in place of the model's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) arguments: Option<Value>,
}

impl Question {
    fn record(&self, origin: Option<Origin>) -> Record {
        let value = to_raw_value(self).expect("a call is JSON");
        let state = State::Done { value, provenance: Outcome::from(()).provenance };
        Record { origin, ..Record::new(state, String::new(), rand::random()) }
    }

    pub(super) fn read(step: &str, record: &Record) -> Option<Self> {
        match &record.state {
            State::Done { value, .. } if step.starts_with(APPROVAL) => {
                serde_json::from_str(value.get()).ok()
            }
            _ => None,
        }
    }
}

/// Where a call's approval stands.
pub(crate) enum Verdict {
    NotAsked,
    Pending,
    Decided(Decision),
    /// It has to be asked for again.
    Spent,
}

/// With the digest of its `content` in its name, an approval never covers other arguments.
pub(crate) fn question_name(scope: &str, content: &str) -> String {
    format!("{APPROVAL}{scope}/{content}")
}

impl Checkpoint {
    pub(crate) async fn verdict(&self, step: &str) -> Result<Verdict, CheckpointError> {
        let record = self.0.journal.record(step).await?;
        Ok(match record.and_then(|it| Question::read(step, &it)) {
            Some(Question { is_spent: true, .. }) => Verdict::Spent,
            Some(Question { decision, .. }) => decision.map_or(Verdict::Pending, Verdict::Decided),
            None => Verdict::NotAsked,
        })
    }

    /// Rejects a question whose time has run out, even if it has been approved.
    pub(crate) async fn expire(&self, step: &str) -> Result<(), CheckpointError> {
        let expire = |_: &_, record: &mut Record| {
            let is_due = |it: &Question| it.expiry.is_some_and(Expiry::has_passed);
            let Some(question) = Question::read(step, record).filter(is_due) else { return false };
            let decision =
                Some(Decision { approved: false, note: EXPIRED.into(), arguments: None });
            *record = Question { decision, expiry: None, ..question }.record(record.origin.take());
            true
        };
        self.edit(step, expire).await.map(drop)
    }

    pub(crate) async fn spend_approval(&self, step: &str) -> Result<(), CheckpointError> {
        let spend = |_: &_, record: &mut Record| {
            let Some(question) = Question::read(step, record) else { return false };
            *record =
                Question { is_spent: true, expiry: None, ..question }.record(record.origin.take());
            true
        };
        self.edit(step, spend).await.map(drop)
    }

    /// Takes a question back, unless it has been rejected.
    pub(crate) async fn withdraw(&self, step: &str) -> Result<(), CheckpointError> {
        let withdraw = |_: &_, record: &mut Record| {
            let question = Question::read(step, record);
            record.state = State::NotDone;
            question.is_some_and(|it| it.decision.is_none_or(|it| it.approved))
        };
        self.edit(step, withdraw).await.map(drop)
    }

    /// Saves the question, unless somebody else just has.
    pub(crate) async fn ask(
        &self,
        step: &str,
        call: &ToolCall,
        origin: Origin,
        lasts: Option<Duration>,
    ) -> Result<(), CheckpointError> {
        let row = self.0.journal.get(step).await?;
        if Record::read(row.as_ref())?
            .is_some_and(|it| Question::read(step, &it).is_some_and(|it| !it.is_spent))
        {
            return Ok(());
        }
        let question = Question {
            call: call.clone(),
            decision: None,
            expiry: lasts.map(Expiry::after),
            is_spent: false,
        }
        .record(Some(origin));
        self.0
            .put(step, &mut row.map_or(0, |it| it.version), &question, NO_LEASE_AND_DURABLE)
            .await
            .map(drop)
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
    nonce: u64,
    origin: Option<Origin>,
    expiry: Option<Expiry>,
}

/// Every call that waits for a decision, in any unfinished run, in the order that its model gave.
/// It needs no run's ownership.
pub async fn awaiting_approval(store: &impl Store) -> Result<Vec<Approval>, CheckpointError> {
    let mut waiting = Vec::new();
    for run in list(store).await?.into_iter().filter(|run| !run.finished) {
        visit_steps(store, &run.name, |row, record| {
            waiting.extend(Approval::read(&run.name, row, record))
        })
        .await?;
    }
    waiting.sort_by_key(|it| (it.run.clone(), it.order()));
    Ok(waiting)
}

impl Approval {
    /// `None` unless the row is a question that can still be decided.
    pub(super) fn read(run: &str, row: &Row, record: Record) -> Option<Self> {
        let Question { call, decision, expiry, .. } = Question::read(&row.step, &record)?;
        let (run, step, version, origin) =
            (run.into(), row.step.clone(), row.version, record.origin);
        (decision.is_none() && !expiry.is_some_and(Expiry::has_passed)).then_some(Self {
            run,
            step,
            call,
            version,
            nonce: record.nonce,
            origin,
            expiry,
        })
    }

    pub(super) fn order(&self) -> Option<(u64, usize)> {
        self.origin.as_ref().map(|it| it.order)
    }

    /// Lets the call run when its turn is next taken. The model reads `note` with the result.
    pub async fn approve(&self, store: &impl Store, note: &str) -> Result<(), CheckpointError> {
        self.decide(store, Decision { approved: true, note: note.into(), arguments: None }).await
    }

    /// Lets the call run with other `arguments`, which the model is told of. They must be for the same
    /// effect, if the tool names its effects. Otherwise the call fails, and is not run.
    pub async fn approve_with(
        &self,
        store: &impl Store,
        arguments: Value,
        note: &str,
    ) -> Result<(), CheckpointError> {
        if !arguments.is_object() {
            return Err(unsuitable("a call's arguments must be a JSON object".into()));
        }
        self.decide(
            store,
            Decision { approved: true, note: note.into(), arguments: Some(arguments) },
        )
        .await
    }

    /// Refuses the call. The model reads `note` in place of a result.
    pub async fn reject(&self, store: &impl Store, note: &str) -> Result<(), CheckpointError> {
        self.decide(store, Decision { approved: false, note: note.into(), arguments: None }).await
    }

    async fn decide(&self, store: &impl Store, decision: Decision) -> Result<(), CheckpointError> {
        if self.expiry.is_some_and(Expiry::has_passed) {
            return Err(unsuitable("the time to decide on this call has run out".into()));
        }
        let expiry = self.expiry.filter(|_| decision.approved).map(|it| Expiry::after(it.lasts));
        let answer =
            Question { call: self.call.clone(), decision: Some(decision), expiry, is_spent: false }
                .record(self.origin.clone());
        let (key, data) =
            (Key { run: &self.run, step: &self.step }, record::encode(&self.step, &answer));
        let write = Write {
            key,
            replaces: self.version,
            data: &data,
            lease: Duration::ZERO,
            durable: true,
        };
        let decided = || unsuitable("this call has already been decided on, or reworded".into());
        // A run that has been deleted and begun again may have the same question at the same version.
        let found = Record::read(store.get(key).await?.as_ref())?;
        found.filter(|it| it.nonce == self.nonce).ok_or_else(decided)?;
        store.put(write).await?.then_some(()).ok_or_else(decided)
    }
}
