//! What a row holds: a checksum, a space, and JSON. This is format version 1.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tower_belay::{Budget, Failure, Limit, Provenance};

use super::{CheckpointError, Row};
use crate::util::digest;

const VERSION: u64 = 1;

/// The run's own row.
#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    pub(super) version: u64,
    /// Seconds since the Unix epoch.
    pub(super) started: u64,
    pub(super) finished: bool,
}

impl Header {
    pub(super) fn new() -> Self {
        let started = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Self { version: VERSION, started, finished: false }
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
}

impl Record {
    pub(super) fn new(state: State, input: String, nonce: u64) -> Self {
        Self { state, input, key: None, nonce, spent: Spent::default(), share: Spent::default() }
    }

    pub(super) fn may_have_run(&self) -> bool {
        matches!(self.state, State::InDoubt(_) | State::Started { once: true })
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
    /// The user has said that a step in doubt did not take effect.
    NotDone,
}

/// Calls, tokens, money and reflections.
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
