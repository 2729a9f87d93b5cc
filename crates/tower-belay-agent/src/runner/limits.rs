//! A job's limits: those that go with it to another process, and what is kept back for its last answer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tower_belay::budget::KeyedBudgets;
use tower_belay::{Budget, Failure, Limit, Limits, Run};

use super::refusal;

/// Errs on the side of more tokens.
const BYTES_PER_TOKEN: u64 = 3;
/// In tokens: what is kept back for the last answer, and the least with which a model is asked.
const LAST_ANSWER: u64 = 500;
const SHORTEST_REPLY: u64 = 100;
/// At least this share of a job's time is kept back.
const SHARE_OF_TIME: u64 = 10;
const ADDED_UP: [Limit; 5] =
    [Limit::Calls, Limit::Tokens, Limit::Money, Limit::Reflections, Limit::Time];
/// Even a job with no limits does not go round in circles.
const ON_LOOPS: [(Limit, u64); 2] = [(Limit::FailuresInARow, 5), (Limit::Repeats, 3)];

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Terms {
    pub(super) tenant: Option<Arc<str>>,
    limits: BTreeMap<Limit, u64>,
}

impl Terms {
    /// The limits of `run` itself.
    pub(super) fn of(run: &Run) -> Self {
        let own = |what| run.budget().limit(what);
        let limits = ADDED_UP.into_iter().filter_map(|what| Some((what, own(what)?)));
        let on_loops = ON_LOOPS.map(|(what, most)| (what, own(what).unwrap_or(most)));
        Self { tenant: run.tenant(), limits: limits.chain(on_loops).collect() }
    }

    /// Another process cannot reach the budgets around `run`, so the job may use only what they have left now.
    pub(super) fn capped_by(mut self, run: &Run, has_tenants: bool) -> Self {
        let is_reachable =
            |it: &&Budget| has_tenants && it.tenant().is_some_and(|it| Some(it) == self.tenant);
        let around = Vec::from_iter(run.budgets().filter(|it| !is_reachable(it)));
        for what in ADDED_UP {
            let left = around.iter().filter_map(|it| left_in(it, what)).min();
            self.limits.extend(left.map(|it| (what, it.saturating_add(run.budget().spent(what)))));
        }
        self
    }

    /// A run of the job's own, within `given`.
    pub(super) fn run(
        &self,
        given: Option<&Run>,
        tenants: Option<&KeyedBudgets>,
    ) -> Result<Run, Failure> {
        let tenants =
            self.tenant.as_ref().zip(tenants).map(|(name, all)| all.get(name)).transpose()?;
        let limits =
            self.limits.iter().fold(Run::builder(), |it, (what, most)| limited(it, *what, *most));
        let limits = self.tenant.iter().cloned().fold(limits, Limits::tenant);
        let around = tenants.iter().chain(given.into_iter().flat_map(Run::budgets));
        around.fold(limits, Limits::within).build().map_err(|it| refusal(it.to_string()))
    }
}

fn limited(limits: Limits<Run>, what: Limit, most: u64) -> Limits<Run> {
    match what {
        Limit::Calls => limits.max_calls(most.max(1)),
        Limit::Tokens => limits.max_tokens(most.max(1)),
        Limit::Money => limits.max_money(most),
        Limit::Reflections => limits.max_reflections(most),
        Limit::FailuresInARow => limits.max_failures_in_a_row(most.max(1)),
        Limit::Repeats => limits.max_repeats(most.max(1)),
        Limit::Time => limits.max_time(Duration::from_millis(most.max(1))),
        _ => limits,
    }
}

fn left_in(budget: &Budget, what: Limit) -> Option<u64> {
    Some(budget.limit(what)?.saturating_sub(budget.spent(what)))
}

/// What a job's run has left, as seen before a request.
pub(super) struct Room<'a> {
    pub(super) run: &'a Run,
    /// The longest that the model has taken to reply.
    pub(super) slowest: Duration,
}

impl Room<'_> {
    fn left(&self, what: Limit) -> Option<u64> {
        self.run.budgets().filter_map(|it| left_in(it, what)).min()
    }

    /// What `tokens` come to. Money goes by the job's price so far, doubled since output costs more.
    fn cost(&self, what: Limit, tokens: u64) -> u64 {
        let spent = |what| u128::from(self.run.budget().spent(what));
        let money = || 2 * u128::from(tokens) * spent(Limit::Money) / spent(Limit::Tokens).max(1);
        if what == Limit::Money { money().try_into().unwrap_or(u64::MAX) } else { tokens }
    }

    /// A run for a request of so many `bytes`, which leaves enough for a last one. Or else the limit that is too near.
    pub(super) fn for_a_turn(&self, bytes: usize) -> Result<Run, Limit> {
        let (input, mut limits) = (bytes as u64 / BYTES_PER_TOKEN, Run::builder());
        if self.time_for_tools() == Some(0) {
            return Err(Limit::Time);
        }
        for what in [Limit::Tokens, Limit::Money] {
            let Some(left) = self.left(what) else { continue };
            let spare = left.saturating_sub(self.cost(what, input + LAST_ANSWER));
            if spare < self.cost(what, input + SHORTEST_REPLY) {
                return Err(what);
            }
            limits = limited(limits, what, spare);
        }
        Ok(limits.build().expect("no limit is zero"))
    }

    /// A run for a turn's calls, which ends in time for a last answer.
    pub(super) fn for_tools(&self) -> Run {
        let limits = self
            .time_for_tools()
            .into_iter()
            .fold(Run::builder(), |it, time| limited(it, Limit::Time, time));
        limits.build().expect("no limit is zero")
    }

    fn time_for_tools(&self) -> Option<u64> {
        let share = self.run.budget().limit(Limit::Time)? / SHARE_OF_TIME;
        Some(self.left(Limit::Time)?.saturating_sub(share.max(2 * self.slowest.as_millis() as u64)))
    }

    pub(super) fn fits_a_last_answer(&self, bytes: usize) -> bool {
        let tokens = bytes as u64 / BYTES_PER_TOKEN + LAST_ANSWER / 2;
        [Limit::Tokens, Limit::Money]
            .into_iter()
            .all(|what| self.left(what).is_none_or(|it| it >= self.cost(what, tokens)))
    }
}
