use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::periodic::Periodic;
use super::{Budget, BudgetStore};
use crate::call::Events;
use crate::failure::Limit;
use crate::setting::{InvalidSetting, require};

/// Builds a [`Budget`] or a [`Run`](crate::Run). What is not limited is still counted.
#[derive(Clone)]
#[must_use]
pub struct Limits<T> {
    pub(super) values: Values,
    builds: PhantomData<fn() -> T>,
}

opaque_debug!(Limits<T>);

#[derive(Clone, Default)]
pub(super) struct Values {
    pub(super) calls: Option<u64>,
    pub(super) tokens: Option<u64>,
    pub(super) money: Option<u64>,
    pub(super) money_unit: Option<u64>,
    pub(super) reflections: Option<u64>,
    pub(super) failures_in_a_row: Option<u64>,
    pub(super) repeats: Option<u64>,
    pub(super) time: Option<Duration>,
    pub(super) events: Option<Events>,
    pub(super) period: Option<Duration>,
    pub(super) store: Option<Arc<dyn BudgetStore>>,
    pub(super) parents: Vec<Budget>,
    pub(super) ignores_deadlines: bool,
    pub(super) tenant: Option<Arc<str>>,
}

impl<T: From<Budget>> Limits<T> {
    pub(crate) fn none() -> Self {
        Self { values: Values::default(), builds: PhantomData }
    }

    /// Limits calls, as the caller sees them: retries and fallbacks are part of one call.
    ///
    /// Only calls through a [`BudgetLayer`](crate::BudgetLayer) count.
    pub fn max_calls(mut self, calls: u64) -> Self {
        self.values.calls = Some(calls);
        self
    }

    /// Limits tokens. Every attempt pays, including retries and repairs.
    ///
    /// Only backends with a [`Meter`](crate::Meter) count.
    pub fn max_tokens(mut self, tokens: u64) -> Self {
        self.values.tokens = Some(tokens);
        self
    }

    /// Limits money. Every metered backend then needs a [`Price`](crate::Price).
    pub fn max_money(mut self, money: u64) -> Self {
        self.values.money = Some(money);
        self
    }

    /// Says how many units of money make one of your currency, so that messages give sums in that.
    pub fn money_unit(mut self, units: u64) -> Self {
        self.values.money_unit = Some(units);
        self
    }

    /// Limits calls to [`Budget::reflect`].
    pub fn max_reflections(mut self, reflections: u64) -> Self {
        self.values.reflections = Some(reflections);
        self
    }

    /// Refuses further calls once this many in a row have failed. Leave it unset for a batch,
    /// whose items do not depend on each other.
    pub fn max_failures_in_a_row(mut self, failures: u64) -> Self {
        self.values.failures_in_a_row = Some(failures);
        self
    }

    /// Refuses further calls once the same call has given the same result this many more times,
    /// among the last 64.
    pub fn max_repeats(mut self, repeats: u64) -> Self {
        self.values.repeats = Some(repeats);
        self
    }

    /// Sets a deadline, counted from [`build`](Self::build).
    pub fn max_time(mut self, time: Duration) -> Self {
        self.values.time = Some(time);
        self
    }

    /// Also counts against `parent` and obeys its limits, as a run does within a tenant's day.
    /// Call it again to count against several.
    pub fn within(mut self, parent: &Budget) -> Self {
        self.values.parents.push(parent.clone());
        self
    }

    /// Says whose work it is: see [`Run::tenant`](crate::Run::tenant).
    pub fn tenant(mut self, tenant: impl Into<Arc<str>>) -> Self {
        self.values.tenant = Some(tenant.into());
        self
    }

    /// Makes the limits on calls, tokens and money start again each `period`, counted from
    /// [`build`](Self::build).
    pub fn every(mut self, period: Duration) -> Self {
        self.values.period = Some(period);
        self
    }

    /// Also draws on `store`, which is how a fleet shares a budget.
    pub fn store(mut self, store: Arc<dyn BudgetStore>) -> Self {
        self.values.store = Some(store);
        self
    }

    /// Says where to report what was spent in all, once the last handle is dropped.
    pub fn events(mut self, events: Events) -> Self {
        self.values.events = Some(events);
        self
    }

    /// Checks the settings, and starts the clock. Each call makes a fresh budget.
    pub fn build(&self) -> Result<T, InvalidSetting> {
        const WHY: &str = "must be more than zero; leave it unset for no limit";
        let values = &self.values;
        require(values.calls != Some(0), "max_calls", WHY)?;
        require(values.tokens != Some(0), "max_tokens", WHY)?;
        require(values.failures_in_a_row != Some(0), "max_failures_in_a_row", WHY)?;
        require(values.repeats != Some(0), "max_repeats", WHY)?;
        require(values.time != Some(Duration::ZERO), "max_time", WHY)?;
        require(values.money_unit != Some(0), "money_unit", "must be at least 1")?;
        require(values.period != Some(Duration::ZERO), "every", "must be longer than zero")?;
        require(
            values.period.is_none() || values.store.is_none(),
            "every",
            "cannot be used with a store",
        )?;
        let budget = values.start();
        values.tenant.iter().for_each(|it| budget.set_tenant(it));
        Ok(budget.into())
    }
}

impl Values {
    pub(super) fn start(&self) -> Budget {
        let Some(period) = self.period else { return Budget::start(self) };
        let limits =
            [(Limit::Calls, self.calls), (Limit::Tokens, self.tokens), (Limit::Money, self.money)];
        let store = Some(Arc::new(Periodic::new(limits, period)) as _);
        Budget::start(&Self { calls: None, tokens: None, money: None, store, ..self.clone() })
    }
}
