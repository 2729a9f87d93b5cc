use std::sync::Arc;
use std::time::Duration;

use super::experience::Experience;
use super::output::OutputLimit;
use crate::call::{Budget, Funding};
use crate::failure::{Price, Usage};

pub(crate) type UsageFn<Res> = Arc<dyn Fn(&Res) -> Option<Usage> + Send + Sync>;

/// How to measure one backend's attempts, what they cost, and who pays.
pub struct Meter<Req, Res> {
    pub(crate) estimate: Option<Arc<dyn Fn(&Req) -> Usage + Send + Sync>>,
    pub(crate) usage: Option<UsageFn<Res>>,
    pub(crate) price: Option<Price>,
    pub(crate) funding: Funding,
    pub(crate) max_wait: Option<Duration>,
    pub(crate) output: Option<Arc<OutputAccess<Req>>>,
    pub(crate) experience: Option<Arc<Experience>>,
    pub(crate) trusts_cache: bool,
    pub(crate) is_free: Option<fn(&Req) -> bool>,
}

pub(crate) struct OutputAccess<Req> {
    pub(crate) read: Box<dyn Fn(&Req) -> Option<OutputLimit> + Send + Sync>,
    pub(crate) set: Box<dyn Fn(&mut Req, u64) + Send + Sync>,
}

unbounded_impls!(Meter<Req, Res> { estimate, usage, price, funding, max_wait, output, experience, trusts_cache, is_free });

impl<Req, Res> Meter<Req, Res> {
    /// Meters tokens.
    ///
    /// `estimate` is reserved before each attempt, so its output should be the most that the request
    /// allows, unless you call [`limit_output`](Self::limit_output). `usage` reads what a response used.
    pub fn tokens(
        estimate: impl Fn(&Req) -> Usage + Send + Sync + 'static,
        usage: impl Fn(&Res) -> Option<Usage> + Send + Sync + 'static,
    ) -> Self {
        let (estimate, usage) = (Some(Arc::new(estimate) as _), Some(Arc::new(usage) as _));
        let experience = Some(Arc::default());
        Self { estimate, usage, experience, funding: Funding::default(), ..Self::idle() }
    }

    /// Lets a budget lower or add a request's limit on output, where it cannot cover more.
    ///
    /// `read` gives the request's own limit, or `None` if it cannot be given one. `set` is called
    /// only to lower it. The output in the meter's estimate is then only what is expected.
    ///
    /// ```
    /// use tower_belay::spend::OutputLimit;
    /// use tower_belay::{Meter, Usage};
    ///
    /// struct Prompt { text: String, max_tokens: Option<u64> }
    ///
    /// let meter = Meter::tokens(
    ///     |prompt: &Prompt| Usage::new(prompt.text.len() as u64, 500),
    ///     |usage: &Usage| Some(*usage),
    /// )
    /// .limit_output(
    ///     |prompt| Some(OutputLimit::new(prompt.max_tokens)),
    ///     |prompt, tokens| prompt.max_tokens = Some(tokens),
    /// );
    /// ```
    #[must_use]
    pub fn limit_output(
        self,
        read: impl Fn(&Req) -> Option<OutputLimit> + Send + Sync + 'static,
        set: impl Fn(&mut Req, u64) + Send + Sync + 'static,
    ) -> Self {
        let output = OutputAccess { read: Box::new(read), set: Box::new(set) };
        Self { output: Some(Arc::new(output)), ..self }
    }

    /// Reserves the full price of the input even with the last of the money. Otherwise a request
    /// whose output can be limited then counts on the cache as much as the latest answer used it.
    #[must_use]
    pub fn distrust_cache(self) -> Self {
        Self { trusts_cache: false, ..self }
    }

    /// Meters a backend that charges the same for every request.
    pub fn per_call(money: u64) -> Self {
        Self { price: Some(Price::per_call(money)), funding: Funding::default(), ..Self::idle() }
    }

    /// Says what the tokens cost. Under a money limit, a backend with no price is refused.
    #[must_use]
    pub fn price(self, price: Price) -> Self {
        // Another price is for another backend.
        let experience = self.experience.as_ref().map(|_| Arc::default());
        Self { price: Some(price), experience, ..self }
    }

    /// Charges `budget` as well as the current run. Calls then need no run.
    #[must_use]
    pub fn budget(mut self, budget: &Budget) -> Self {
        self.funding.budget = Some(budget.clone());
        self
    }

    /// How long an attempt waits for others to settle, when only their reservations keep it out of
    /// a budget. Zero refuses it at once. Default: 60 s or, for a request whose output can be
    /// limited, until ten minutes pass with nothing settled.
    #[must_use]
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait: Some(max_wait), ..self }
    }

    /// Lets a call with no run through unmetered, instead of refusing it.
    #[must_use]
    pub fn optional(mut self) -> Self {
        self.funding.optional = true;
        self
    }

    /// Measures nothing.
    /// Names the requests that cost nothing, such as one that fetches an answer which has been paid for.
    /// They are sent even if the budget's tokens and money are used up.
    #[must_use]
    pub fn except(self, is_free: fn(&Req) -> bool) -> Self {
        Self { is_free: Some(is_free), ..self }
    }

    pub(crate) fn idle() -> Self {
        let funding = Funding { budget: None, optional: true };
        Self {
            estimate: None,
            usage: None,
            price: None,
            funding,
            max_wait: None,
            output: None,
            experience: None,
            trusts_cache: true,
            is_free: None,
        }
    }
}
