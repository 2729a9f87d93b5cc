use std::collections::BTreeMap;

use serde::Serialize;
use tower_belay::breaker::{BreakerHandle, State};
use tower_belay::{Limit, Run};

use super::Toolbox;

/// A run's counters and a toolbox's breakers, at one moment.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// Everything that the run counts.
    pub counters: BTreeMap<Limit, Counter>,
    /// By tool, and then by backend.
    pub breakers: BTreeMap<String, BTreeMap<String, State>>,
}

/// One line of a [`Snapshot`].
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Counter {
    /// How much has been used.
    pub spent: u64,
    /// The run's limit, if it has one.
    pub limit: Option<u64>,
}

impl Toolbox {
    /// Every backend's breaker, to force, reset or share with a fleet.
    pub fn breakers(&self) -> impl Iterator<Item = &BreakerHandle> {
        self.0.sources.iter().flat_map(|source| source.breakers())
    }

    /// Where `run` stands, and the state of every backend's breaker.
    pub fn snapshot(&self, run: &Run) -> Snapshot {
        let budget = run.budget();
        let counter =
            |&what| (what, Counter { spent: budget.spent(what), limit: budget.limit(what) });
        let tools = self.0.tools();
        let breakers = tools.iter().map(|tool| {
            (
                tool.name.clone(),
                tool.breakers.iter().map(|it| (it.name().into(), it.state())).collect(),
            )
        });
        Snapshot {
            counters: Limit::ALL.iter().map(counter).collect(),
            breakers: breakers.collect(),
        }
    }
}
