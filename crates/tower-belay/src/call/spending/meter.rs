use std::sync::Arc;
use std::time::Duration;

use crate::call::{Budget, Funding};
use crate::failure::{Price, Usage};

pub(crate) type UsageFn<Res> = Arc<dyn Fn(&Res) -> Option<Usage> + Send + Sync>;

/// How to measure one backend's attempts, what they cost, and who pays.
pub struct Meter<Req, Res> {
    pub(crate) estimate: Option<Arc<dyn Fn(&Req) -> Usage + Send + Sync>>,
    pub(crate) usage: Option<UsageFn<Res>>,
    pub(crate) price: Option<Price>,
    pub(crate) funding: Funding,
    pub(crate) max_wait: Duration,
}

unbounded_impls!(Meter<Req, Res> { estimate, usage, price, funding, max_wait });

impl<Req, Res> Meter<Req, Res> {
    /// Meters tokens.
    ///
    /// `estimate` is reserved before each attempt. If it is a true bound (the input's size plus the
    /// request's `max_tokens`), the budget is never overspent; otherwise each attempt in flight can
    /// overshoot by as much as it exceeds its estimate. `usage` reads what a response really used.
    pub fn tokens(
        estimate: impl Fn(&Req) -> Usage + Send + Sync + 'static,
        usage: impl Fn(&Res) -> Option<Usage> + Send + Sync + 'static,
    ) -> Self {
        let (estimate, usage) = (Some(Arc::new(estimate) as _), Some(Arc::new(usage) as _));
        Self { estimate, usage, funding: Funding::default(), ..Self::idle() }
    }

    /// Meters a backend that charges the same for every request.
    pub fn per_call(money: u64) -> Self {
        Self { price: Some(Price::per_call(money)), funding: Funding::default(), ..Self::idle() }
    }

    /// Says what the tokens cost. Under a money limit, a backend with no price is refused.
    #[must_use]
    pub fn price(self, price: Price) -> Self {
        Self { price: Some(price), ..self }
    }

    /// Charges `budget` as well as the current run. Calls then need no run.
    #[must_use]
    pub fn budget(mut self, budget: &Budget) -> Self {
        self.funding.budget = Some(budget.clone());
        self
    }

    /// How long an attempt waits for others to settle, when only their reservations keep it out of
    /// a budget. Zero refuses it at once. Default: 60 s.
    #[must_use]
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    /// Lets a call with no run through unmetered, instead of refusing it.
    #[must_use]
    pub fn optional(mut self) -> Self {
        self.funding.optional = true;
        self
    }

    /// Measures nothing.
    pub(crate) fn idle() -> Self {
        let funding = Funding { budget: None, optional: true };
        Self {
            estimate: None,
            usage: None,
            price: None,
            funding,
            max_wait: Duration::from_secs(60),
        }
    }
}
