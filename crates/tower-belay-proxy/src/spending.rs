//! The overall budget, and each client's and run's within it.

use std::collections::HashMap;
use std::time::Duration;

use http::{HeaderMap, HeaderValue};
use tower_belay::budget::KeyedBudgets;
use tower_belay::{Budget, Failure, Kind, Run};
use tower_belay_fleet::Period;
use tower_belay_monitor::Monitor;

use crate::config::{self, Caps, Config, Money};
use crate::reload_state::ReloadState;

const RUN_HEADER: &str = "x-belay-run";
const MOST_RUNS: usize = 100_000;
const LONGEST_RUN_ID: usize = 128;
const DAY: Duration = Duration::from_hours(24);

pub(crate) fn budget_of(client: &str) -> String {
    format!("client/{client}")
}

pub(crate) struct Spending {
    /// By the name that they are shown and stored under.
    budgets: HashMap<String, Named>,
    /// By client. Callers with no name share the empty one.
    purses: HashMap<String, Purse>,
    pub(crate) needs_redis: bool,
}

struct Named {
    budget: Budget,
    terms: (Caps, Period),
}

/// What one client's requests are charged to.
struct Purse {
    /// Within its own budget and the overall one. In a backend's queue, each takes one turn.
    run: Run,
    runs: Option<KeyedBudgets>,
}

impl Spending {
    pub(crate) fn new(
        config: &Config,
        state: &ReloadState,
        earlier: Option<&Self>,
    ) -> anyhow::Result<Self> {
        let mut spending =
            Self { budgets: HashMap::new(), purses: HashMap::new(), needs_redis: false };
        let overall =
            spending.add_budget("overall".into(), config.budget.caps(), config, state, earlier)?;
        let clients = config.clients.iter().map(|(name, client)| (&**name, Some(client.caps())));
        for (name, caps) in clients.chain([("", None)]) {
            let own =
                caps.map(|caps| spending.add_budget(budget_of(name), caps, config, state, earlier));
            let run = own
                .transpose()?
                .iter()
                .fold(Run::builder().within(&overall), |it, own| it.within(own))
                .build()?;
            let runs = config.budget.run.as_ref().map(|run| {
                let Caps { calls, tokens, money } = run.caps();
                let limits = calls
                    .into_iter()
                    .fold(Budget::builder().money_unit(Money::UNIT), |it, most| it.max_calls(most));
                let limits = tokens.into_iter().fold(limits, |it, most| it.max_tokens(most));
                let limits = money.into_iter().fold(limits, |it, most| it.max_money(most));
                let lasts = run.lasts.map_or(DAY, |lasts| lasts.0);
                match earlier.and_then(|it| it.purses.get(name)?.runs.as_ref()) {
                    Some(runs) => runs.with_limits(limits, lasts),
                    None => KeyedBudgets::new(limits, lasts, MOST_RUNS),
                }
            });
            spending.purses.insert(name.into(), Purse { run, runs: runs.transpose()? });
        }
        Ok(spending)
    }

    fn add_budget(
        &mut self,
        name: String,
        caps: Caps,
        config: &Config,
        state: &ReloadState,
        earlier: Option<&Self>,
    ) -> anyhow::Result<Budget> {
        let period = match config.budget.period {
            config::Period::Day => Period::Day,
            config::Period::Month => Period::Month,
            config::Period::Forever => Period::Forever,
        };
        let fleet = state.fleet.as_ref().filter(|_| caps != Caps::default());
        let fails_open = config.redis.as_ref().is_some_and(|redis| redis.fail_open);
        self.needs_redis |= fleet.is_some() && !fails_open;
        // A fleet's budget would give its lease back, and have to ask for another.
        let budget = match earlier
            .and_then(|it| it.budgets.get(&name))
            .filter(|it| it.terms == (caps, period))
        {
            Some(same) => same.budget.clone(),
            None => {
                let limits = fleet.map_or_else(
                    || state.budgets.budget(&name, period),
                    |it| it.budget(&name, period),
                );
                let limits = limits.money_unit(Money::UNIT).replace_other_periods();
                let limits = caps.calls.into_iter().fold(limits, |it, most| it.max_calls(most));
                let limits = caps.tokens.into_iter().fold(limits, |it, most| it.max_tokens(most));
                let limits = caps.money.into_iter().fold(limits, |it, most| it.max_money(most));
                if fails_open { limits.fail_open() } else { limits }.build()?
            }
        };
        self.budgets.insert(name, Named { budget: budget.clone(), terms: (caps, period) });
        Ok(budget)
    }

    pub(crate) fn show(&self, monitor: &Monitor, earlier: Option<&Self>) {
        earlier.iter().flat_map(|it| it.budgets.keys()).for_each(|name| monitor.unwatch(name));
        self.budgets.iter().for_each(|(name, it)| monitor.watch(name, &it.budget));
    }

    /// The run that a request is charged to. With `is_fresh`, nothing else is charged to it.
    pub(crate) fn run_of(
        &self,
        client: &str,
        headers: &mut HeaderMap,
        is_fresh: bool,
    ) -> Result<Run, Failure> {
        let purse = &self.purses[client];
        let named = purse.runs.as_ref().zip(headers.get(RUN_HEADER)).map(|(runs, id)| {
            let id = id.to_str().ok().filter(|id| id.len() <= LONGEST_RUN_ID);
            let unusable = || {
                Failure::new(Kind::InvalidRequest)
                    .with_message("x-belay-run must be at most 128 ASCII characters")
            };
            runs.get(id.ok_or_else(unusable)?)
        });
        let named = named.transpose()?;
        // The header also decides turns in a queue, where two clients' runs must not be one.
        if let Some(id) = headers.get_mut(RUN_HEADER).filter(|_| !client.is_empty()) {
            *id = HeaderValue::try_from([client.as_bytes(), b"/", id.as_bytes()].concat())
                .expect("its parts are valid");
        }
        if named.is_none() && !is_fresh {
            return Ok(purse.run.clone());
        }
        let limits = named
            .iter()
            .fold(Run::builder().within(purse.run.budget()), |it, named| it.within(named));
        Ok(limits.build().expect("it has no limits of its own"))
    }
}
