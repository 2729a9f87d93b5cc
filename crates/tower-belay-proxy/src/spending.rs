//! The overall budget, and each run's within it.

use std::time::Duration;

use http::HeaderMap;
use tower_belay::budget::KeyedBudgets;
use tower_belay::{Budget, Failure, Kind, Limits, Run};
use tower_belay_fleet::Fleet;

use crate::config::{Config, Money, Period};

const RUN_HEADER: &str = "x-belay-run";
const MOST_RUNS: usize = 100_000;
const LONGEST_RUN_ID: usize = 128;
const DAY: Duration = Duration::from_hours(24);

pub(crate) struct Spending {
    pub(crate) overall: Budget,
    runs: Option<KeyedBudgets>,
}

/// Calls, tokens and money.
type Amounts = (Option<std::num::NonZeroU64>, Option<std::num::NonZeroU64>, Option<Money>);

impl Spending {
    pub(crate) fn new(config: &Config, fleet: Option<&Fleet>) -> anyhow::Result<Self> {
        let budget = &config.budget;
        let amounts = (budget.max_calls, budget.max_tokens, budget.max_money);
        let overall =
            match (fleet.filter(|_| !matches!(amounts, (None, None, None))), budget.period) {
                (Some(fleet), _) => shared(config, fleet, amounts)?,
                (None, Period::Day) => local(amounts).every(DAY).build()?,
                (None, Period::Month) => local(amounts).every(30 * DAY).build()?,
                (None, Period::Forever) => local(amounts).build()?,
            };
        let runs = budget.run.as_ref().map(|run| {
            let limits = local((run.max_calls, run.max_tokens, run.max_money)).within(&overall);
            KeyedBudgets::new(limits, run.lasts.map_or(DAY, |lasts| lasts.0), MOST_RUNS)
        });
        Ok(Self { runs: runs.transpose()?, overall })
    }

    pub(crate) fn run_of(&self, headers: &HeaderMap) -> Result<Run, Failure> {
        let (Some(runs), Some(id)) = (&self.runs, headers.get(RUN_HEADER)) else {
            return Ok(self.overall.clone().into());
        };
        let unusable = || {
            Failure::new(Kind::InvalidRequest)
                .with_message("x-belay-run must be at most 128 ASCII characters")
        };
        runs.get(id.to_str().ok().filter(|id| id.len() <= LONGEST_RUN_ID).ok_or_else(unusable)?)
            .map(Run::from)
    }
}

fn local((calls, tokens, money): Amounts) -> Limits<Budget> {
    let limits = calls.iter().fold(Budget::builder(), |it, calls| it.max_calls(calls.get()));
    let limits = tokens.iter().fold(limits, |it, tokens| it.max_tokens(tokens.get()));
    money.iter().fold(limits, |it, money| it.max_money(money.0))
}

fn shared(
    config: &Config,
    fleet: &Fleet,
    (calls, tokens, money): Amounts,
) -> anyhow::Result<Budget> {
    let period = match config.budget.period {
        Period::Day => tower_belay_fleet::Period::Day,
        Period::Month => tower_belay_fleet::Period::Month,
        Period::Forever => tower_belay_fleet::Period::Forever,
    };
    let limits =
        calls.iter().fold(fleet.budget("overall", period), |it, calls| it.max_calls(calls.get()));
    let limits = tokens.iter().fold(limits, |it, tokens| it.max_tokens(tokens.get()));
    let limits = money.iter().fold(limits, |it, money| it.max_money(money.0));
    let fails_open = config.redis.as_ref().is_some_and(|redis| redis.fail_open);
    Ok(if fails_open { limits.fail_open() } else { limits }.build()?)
}
