//! A job's limits as they go with it to another process.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tower_belay::budget::KeyedBudgets;
use tower_belay::{Budget, Failure, Limit, Limits, Run};

use super::refusal;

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

    /// A run of the job's own, within the budgets `around` it.
    pub(super) fn run(
        &self,
        around: &[Budget],
        tenants: Option<&KeyedBudgets>,
    ) -> Result<Run, Failure> {
        let tenants =
            self.tenant.as_ref().zip(tenants).map(|(name, all)| all.get(name)).transpose()?;
        let limits =
            self.limits.iter().fold(Run::builder(), |it, (what, most)| limited(it, *what, *most));
        let limits = self.tenant.iter().cloned().fold(limits, Limits::tenant);
        let around = tenants.iter().chain(around);
        around.fold(limits, Limits::within).build().map_err(|it| refusal(it.to_string()))
    }
}

pub(super) fn limited(limits: Limits<Run>, what: Limit, most: u64) -> Limits<Run> {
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

pub(super) fn left_in(budget: &Budget, what: Limit) -> Option<u64> {
    Some(budget.limit(what)?.saturating_sub(budget.spent(what)))
}
