//! What a row holds: a checksum, a space, and JSON. This is format version 1.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tower_belay::{Budget, Delivery, Failure, Limit, Provenance, Role};

use super::{CheckpointError, Row};
use crate::util::digest;

const VERSION: u64 = 1;

/// How the names begin that a toolbox gives to its effects and its questions, and a runner to its turns.
pub(crate) const EFFECT: &str = "effect/";
pub(crate) const APPROVAL: &str = "approval/";
#[cfg(feature = "runner")]
pub(crate) const TURN: &str = "turn/";

/// The run's own row.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Header {
    pub(super) version: u64,
    /// Seconds since the Unix epoch.
    pub(super) started: u64,
    pub(super) finished: bool,
    /// Tells the run from an earlier or later one of the same name.
    #[serde(default)]
    pub(super) id: u32,
    /// How many owners the name has had, and the latest one's mark.
    #[serde(default)]
    pub(super) owner: (u64, u32),
    /// The store has lost writes of workers that share the run, and nobody can say which.
    #[serde(default)]
    pub(super) has_gaps: bool,
}

impl Header {
    pub(super) fn new() -> Self {
        let started = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Self {
            version: VERSION,
            started,
            finished: false,
            id: rand::random(),
            owner: (0, 0),
            has_gaps: false,
        }
    }

    pub(super) fn read(row: &Row) -> Result<Self, CheckpointError> {
        match decode::<serde_json::Value>(row)?["version"].as_u64() {
            Some(version) if version > VERSION => Err(CheckpointError::Newer(version)),
            _ => decode(row),
        }
    }
}

/// A step's row.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) state: State,
    /// The digest of the input.
    pub(super) input: String,
    pub(super) key: Option<Arc<str>>,
    /// Tells this writer's row from another's with the same content. Its upper half is the same
    /// in every row that one `Checkpoint` writes.
    pub(super) nonce: u64,
    /// What the step has cost, over all its tries.
    pub(super) spent: Spent,
    /// This row's share of what the whole run has cost, inside steps or between them. Unlike
    /// `spent`, these add up even when steps nest.
    pub(super) share: Spent,
    /// Whether doing the step again would repeat an effect. Rows from 0.2 do not say.
    #[serde(default)]
    pub(super) has_effect: Option<bool>,
    /// It is declared repeatable, and its work has had an effect through a stack.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) hides_effect: bool,
    /// A step inside it may have had an effect.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) encloses_effect: bool,
    /// It was resolved, or done again after it had let the work down, or a step inside it was.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_mended: bool,
    /// If an effect has followed its failure, how often the work had asked for it by then.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(super) premise_for: u32,
    /// The step or turn beside it in which that effect is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) followed_by: Option<String>,
    /// How long the work had run when it dropped it. A limit that it shared with other steps is no longer than that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) dropped_after: Option<Duration>,
    /// Somebody has called `redo`, so the effects inside it are to be had again too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_redo: bool,
    /// It has no effect, and cannot be worked out again. It is written durably, and put back if it is lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_precious: bool,
    /// How often somebody has found that a tool's effect did not happen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) times_undone: Option<u32>,
    /// The first turn that was given the result with which somebody resolved a tool's effect.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) told_in: Option<String>,
    /// Why the result, although the step is done, cannot be given back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) unreadable: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) progress: Option<Progress>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) origin: Option<Origin>,
}

/// What the run's limits on loops had seen when the row was written.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Progress {
    /// Its place among the run's rows that have one.
    pub(super) order: u64,
    pub(super) failures_in_a_row: u64,
    /// The fingerprints of the calls since the row before.
    pub(super) observed: Vec<u64>,
    /// Those of earlier rows no longer count.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) starts_afresh: bool,
}

/// The toolbox's turn that a row belongs to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub(crate) turn: String,
    /// The step that the turn was taken in, if any. Each, such as a batch's item, has its own conversation.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) within: String,
    /// The turn's place in the conversation, and the call's in the turn.
    pub(crate) order: (u64, usize),
    /// In the turn's own row, the digest of all its calls.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) calls: Option<String>,
    /// In the turn's own row, the digest of its calls as the model gave them, with their ids.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) reply: String,
    /// In the turn's own row, the steps that led up to it, each with the digest of its result.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) after: Vec<(String, String)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) effect: Option<EffectOrigin>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct EffectOrigin {
    /// The digest of the call that was run, and the start of its arguments.
    pub(crate) content: String,
    pub(crate) arguments: String,
    /// The effect that the turn asked for. It is another one, if a resumed model has reworded its call.
    pub(crate) asked_for: String,
    /// The content and the family of the call that an approver has had run in its place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) amended: Option<(String, String)>,
    /// A resumed model has taken another way, and has not asked for it again.
    pub(crate) is_forgotten: bool,
    /// Those of its words that the call which was taken for it has.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) shared_words: BTreeSet<String>,
    /// The later calls that were like it in another way, and so were held back once: each one's family and turn.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) held_back: Vec<(String, String)>,
    /// The earlier turns that asked for it in vain. It is their effect too, if they are taken again.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) first_asked_in: BTreeSet<String>,
}

fn is_zero(number: &u32) -> bool {
    *number == 0
}

const TRY: &str = "/try ";

/// The step of a [doubt](Record::doubt_name).
pub(super) fn step_of(doubt: &str) -> &str {
    let split =
        doubt.rsplit_once(TRY).filter(|(step, number)| is_effect(step) && !number.contains('/'));
    split.map_or(doubt, |(step, _)| step)
}

/// Whether a toolbox has named the step.
pub(crate) fn is_effect(step: &str) -> bool {
    step.starts_with(EFFECT)
}

impl Record {
    /// What a step's row holds, if there is one.
    pub(super) fn read(row: Option<&Row>) -> Result<Option<Self>, CheckpointError> {
        row.map(decode).transpose()
    }

    pub(super) fn new(state: State, input: String, nonce: u64) -> Self {
        let (spent, share) = Default::default();
        let (key, unreadable, progress, origin) = Default::default();
        Self {
            state,
            input,
            key,
            nonce,
            spent,
            share,
            has_effect: Some(false),
            hides_effect: false,
            encloses_effect: false,
            is_mended: false,
            premise_for: 0,
            followed_by: None,
            dropped_after: None,
            is_redo: false,
            is_precious: false,
            times_undone: None,
            told_in: None,
            unreadable,
            progress,
            origin,
        }
    }

    /// What its doubt is called. A second one has another name, so that a late finding about the first cannot settle it.
    pub(super) fn doubt_name(&self, step: &str) -> String {
        self.times_undone.map_or_else(|| step.into(), |it| format!("{step}{TRY}{}", it + 1))
    }

    /// It may have run, and somebody has to find out.
    pub(super) fn is_in_doubt(&self) -> bool {
        let effect = self.origin.as_ref().and_then(|it| it.effect.as_ref());
        match &self.state {
            State::Failed(failure) => failure.is_in_doubt(),
            State::InDoubt(_) | State::Started { once: true } => true,
            // No turn is going to send it again.
            _ => self.is_resendable() && effect.is_some_and(|it| it.is_forgotten),
        }
    }

    /// It may have run, and sending it again with its key will tell.
    pub(super) fn is_resendable(&self) -> bool {
        self.key.is_some()
            && match &self.state {
                State::Failed(failure) => failure.is_in_doubt(),
                state => matches!(state, State::Started { once: false }),
            }
    }

    pub(super) fn is_unsettled(&self) -> bool {
        self.is_in_doubt() || self.is_resendable()
    }

    /// The failure that it ended with, or took a default for.
    pub(super) fn failure(&self) -> Option<&Failure> {
        match &self.state {
            State::Failed(failure) => Some(failure),
            State::Done { provenance, .. } if provenance.role() == Role::Default => {
                provenance.passed_over().last()
            }
            _ => None,
        }
    }

    /// The work around it may have gone on with no answer from it, or with one that has been forgotten.
    pub(super) fn was_let_down(&self) -> bool {
        self.failure().is_some() || matches!(self.state, State::NotDone)
    }

    /// It is keyed, and has failed in a way that may hide its effect.
    pub(super) fn has_lost_reply(&self) -> bool {
        self.key.is_some()
            && matches!(&self.state, State::Failed(it) if it.delivery() == Delivery::PossiblyExecuted)
    }

    pub(super) fn may_have_run(&self) -> bool {
        self.is_unsettled() || matches!(self.state, State::Done { .. })
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum State {
    Started {
        once: bool,
    },
    Done {
        value: Box<RawValue>,
        provenance: Provenance,
    },
    Failed(Failure),
    InDoubt(Failure),
    /// It is to be done again, as when the user has said that a step in doubt did not take effect.
    NotDone,
}

/// Calls, tokens, money and reflections, and in a share, milliseconds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Spent(pub(crate) BTreeMap<Limit, u64>);

impl Spent {
    pub(crate) fn of(budget: &Budget) -> Self {
        let counted = [Limit::Calls, Limit::Tokens, Limit::Money, Limit::Reflections];
        let amounts = counted.into_iter().map(|what| (what, budget.spent(what)));
        Self(amounts.filter(|(_, amount)| *amount > 0).collect())
    }

    pub(crate) fn get(&self, what: Limit) -> u64 {
        self.0.get(&what).copied().unwrap_or(0)
    }

    pub(super) fn add(&mut self, other: &Self) {
        for (&what, &amount) in &other.0 {
            self.0.insert(what, self.get(what).saturating_add(amount));
        }
    }

    pub(super) fn since(&self, earlier: &Self) -> Self {
        Self(
            self.0
                .iter()
                .map(|(&what, now)| (what, now.saturating_sub(earlier.get(what))))
                .collect(),
        )
    }
}

pub(super) fn encode(step: &str, content: &impl Serialize) -> String {
    let json = serde_json::to_string(content).expect("rows have only string keys");
    format!("{} {json}", checksum(step, &json))
}

pub(super) fn decode<T: DeserializeOwned>(row: &Row) -> Result<T, CheckpointError> {
    let damaged = |why: &str| CheckpointError::Damaged(format!("step {:?}: {why}", row.step));
    let intact = row.data.split_once(' ').filter(|(sum, json)| *sum == checksum(&row.step, json));
    let (_, json) = intact.ok_or_else(|| damaged("wrong checksum"))?;
    serde_json::from_str(json).map_err(|error| damaged(&error.to_string()))
}

fn checksum(step: &str, json: &str) -> String {
    digest(&format!("{step}\0{json}"))
}
