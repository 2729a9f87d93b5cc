//! How everything stands at one moment, as data and as a page.

mod gauges;
mod page;

use std::time::SystemTime;

use serde::Serialize;
use tokio::time::Instant;
use tower_belay::Limit;
use tower_belay::breaker::State;

use crate::board::{Board, SPENDABLE};
pub use crate::doubts::Doubt;
use crate::health::Health;
pub use crate::traffic::CallCounts;
use crate::{Incident, time, traffic};

/// A snapshot. It serialises to the JSON of `/status.json`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MonitorStatus {
    /// When it was taken.
    #[serde(serialize_with = "time::rfc3339")]
    pub time: SystemTime,
    /// What is wrong.
    pub incidents: Vec<Incident>,
    /// The latest 100 side effects that were in doubt, newest first.
    pub in_doubt: Vec<Doubt>,
    /// Every tool that has been called.
    pub tools: Vec<ToolStatus>,
    /// Every watched budget.
    pub budgets: Vec<BudgetStatus>,
    /// Alerts that were dropped from a full queue, or could not be delivered.
    pub notices_lost: u64,
    #[serde(skip)]
    money_unit: u64,
    /// It says nothing of tools and incidents, which is not to say that there are none.
    #[serde(skip)]
    is_partial: bool,
}

/// One tool in a [`MonitorStatus`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ToolStatus {
    /// Its name.
    pub name: String,
    /// Each backend that has been tried.
    pub backends: Vec<BackendStatus>,
    /// The share of first tries that failed, in the last 15 minutes.
    pub failure_rate_unprotected: Option<f64>,
    /// The share of calls that failed or got a default, in the same time.
    pub failure_rate: Option<f64>,
    /// Those 15 minutes, in periods of 15 s, oldest first.
    pub traffic: Vec<CallCounts>,
}

/// One backend in a [`ToolStatus`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BackendStatus {
    /// Its name.
    pub name: String,
    /// Its breaker's state. For a keyed breaker, that of its worst key.
    pub state: State,
    /// How long until a call will be let through as a probe.
    pub next_probe_seconds: Option<u64>,
    /// The keys that are not closed.
    pub open_keys: Vec<String>,
    /// Its latest failure, however long ago.
    pub last_error: Option<String>,
    /// The median time of its latest 100 answers. A stream's time runs to its end.
    pub median_ms: Option<u64>,
    /// The time that 95% of those kept within.
    pub p95_ms: Option<u64>,
    /// The calls that are waiting for room at it.
    pub queued: u64,
    /// The attempts that it has had no room for, since the start.
    pub held_back: u64,
    /// The hedges that it has been sent.
    pub hedges: u64,
    /// The calls that have passed it over for another member of its pool.
    pub spills: u64,
    /// The tokens that it has been charged for, since the start.
    pub tokens: u64,
    /// What those cost.
    pub money: u64,
}

/// One resource of a watched budget.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BudgetStatus {
    /// The budget's name.
    pub name: String,
    /// Calls, tokens or money.
    pub resource: Limit,
    /// How much has been used.
    pub spent: u64,
    /// The limit, if there is one.
    pub limit: Option<u64>,
}

impl MonitorStatus {
    /// Only the budget called `name`, for somebody who may not see the others or any error.
    #[must_use]
    pub fn only_budget(mut self, name: &str) -> Self {
        self.budgets.retain(|it| it.name == name);
        Self {
            incidents: Vec::new(),
            in_doubt: Vec::new(),
            tools: Vec::new(),
            notices_lost: 0,
            is_partial: true,
            ..self
        }
    }

    pub(crate) fn of(board: &mut Board, notices_lost: u64, now: Instant) -> Self {
        let called = board.tools.iter_mut().map(|(name, tool)| {
            let traffic = tool.traffic.periods(now);
            let (failure_rate_unprotected, failure_rate) = traffic::failure_rates(&traffic);
            let backends = tool
                .backends
                .iter()
                .map(|(name, (health, _))| backend(name, health, now))
                .collect();
            ToolStatus {
                name: name.clone(),
                backends,
                failure_rate_unprotected,
                failure_rate,
                traffic,
            }
        });
        // A name that only a run or a budget has reported under is no tool.
        let tools = called
            .filter(|tool| !tool.backends.is_empty() || tool.failure_rate.is_some())
            .collect();
        let budgets = board.budgets.iter().flat_map(|(name, budget)| {
            SPENDABLE.map(|resource| BudgetStatus {
                name: name.clone(),
                resource,
                spent: budget.spent(resource),
                limit: budget.limit(resource),
            })
        });
        let budgets = budgets.filter(|spend| spend.spent > 0 || spend.limit.is_some()).collect();
        Self {
            time: SystemTime::now(),
            incidents: board.incidents.list(now),
            in_doubt: board.doubts.listed.iter().cloned().collect(),
            tools,
            budgets,
            notices_lost,
            money_unit: board.money_unit,
            is_partial: false,
        }
    }
}

fn backend(name: &str, health: &Health, now: Instant) -> BackendStatus {
    let next_probe = health.circuits.values().filter_map(|circuit| circuit.next_probe).min();
    BackendStatus {
        name: name.into(),
        state: health.state(),
        next_probe_seconds: next_probe.map(|time| (time - now).as_secs_f64().ceil() as u64),
        open_keys: health.circuits.keys().flatten().cloned().collect(),
        last_error: health.last_error.clone(),
        median_ms: health.answer_time(50).map(|it| it.as_millis() as u64),
        p95_ms: health.answer_time(95).map(|it| it.as_millis() as u64),
        queued: health.queued,
        held_back: health.held_back,
        hedges: health.hedges,
        spills: health.spills,
        tokens: health.tokens,
        money: health.money,
    }
}
