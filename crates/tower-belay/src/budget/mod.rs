//! Limits calls, failures in a row and time, as the caller sees them.
//!
//! [`BudgetLayer`] goes outermost, so that a call counts once however many attempts and backends it
//! takes. Tokens and money are paid for each attempt, by the [spend](crate::spend) layer. Both
//! charge the current [`Run`], and refuse a call that has no budget at all rather than
//! let it go unmetered. A call that is still running at the deadline is cut off.
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_belay::{BudgetLayer, Failure, Kind, Limit, Run};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower::BoxError> {
//! let tool = ServiceBuilder::new()
//!     .layer(BudgetLayer::new())
//!     .service_fn(async |()| Err::<(), _>(Failure::new(Kind::ServerError)));
//!
//! let run = Run::builder().max_failures_in_a_row(2).build()?;
//! for expected in [None, None, Some(Limit::FailuresInARow)] {
//!     assert_eq!(run.scope(tool.clone().oneshot(())).await.unwrap_err().limit(), expected);
//! }
//! # Ok(()) }
//! ```
//!
//! - **Readiness** is the inner service's.
//! - **Cloning** is needed of the service. The inner call waits for the first poll, because the run
//!   is not visible to `call` below a `Buffer` or in `run.scope(service.call(..))`.
//! - **Cancellation** before the first poll costs nothing. After it, the call is counted, as
//!   neither a success nor a failure.
//! - **Cost** is a few atomic operations, and a clock read and a timer if the budget has a deadline.

mod future;

use std::sync::Arc;
use std::task::{Context, Poll};

use tower::{BoxError, Service};

pub use self::future::ResponseFuture;
pub use crate::call::{Budget, BudgetStore, Claim, KeyedBudgets, Limits};
use crate::call::{Deferred, Events, Funding, Run, WarnOnce, is_lazy, take_ready};
use crate::failure::Failure;
pub use crate::failure::Limit;

/// Applies [`Budgeted`]. See the [module documentation](self).
#[derive(Clone, Debug, Default)]
pub struct BudgetLayer {
    /// `None` until something is set, so that the usual layer costs a call nothing to clone.
    config: Option<Arc<Config>>,
    of_meter: Arc<WarnOnce>,
}

#[derive(Clone, Debug, Default)]
struct Config {
    funding: Funding,
    only_sent: bool,
    groups_failures: bool,
    events: Events,
}

impl BudgetLayer {
    /// Counts calls against the current run.
    pub fn new() -> Self {
        Self::default()
    }

    /// Counts against `budget` too, and so does every [`Meter`](crate::Meter) inside this layer.
    /// Calls then need no run.
    #[must_use]
    pub fn budget(mut self, budget: &Budget) -> Self {
        Arc::make_mut(self.config.get_or_insert_default()).funding.budget = Some(budget.clone());
        self
    }

    /// Lets a call with no run through uncounted, instead of refusing it.
    #[must_use]
    pub fn optional(mut self) -> Self {
        Arc::make_mut(self.config.get_or_insert_default()).funding.optional = true;
        self
    }

    /// Does not count a call that fails without having been sent, as at an open breaker.
    ///
    /// That suits a quota on a backend's use. By default every call counts, which also stops an
    /// agent that keeps calling a dead tool.
    #[must_use]
    pub fn only_sent(mut self) -> Self {
        Arc::make_mut(self.config.get_or_insert_default()).only_sent = true;
        self
    }

    /// Leaves failures in a row to [`count_failure`](Self::count_failure). It is for calls that are
    /// made together, as in a model's turn, whose order of ending says nothing.
    #[must_use]
    pub fn group_failures(mut self) -> Self {
        Arc::make_mut(self.config.get_or_insert_default()).groups_failures = true;
        self
    }

    /// Counts one more failure in a row, for a [group](Self::group_failures) of calls that all failed.
    pub fn count_failure(&self) {
        self.end_call(false);
    }

    /// Ends the row of failures, for a call that has turned out to be a success after all.
    pub fn count_success(&self) {
        self.end_call(true);
    }

    fn end_call(&self, succeeded: bool) {
        let funding = self.config.as_ref().map(|it| it.funding.clone()).unwrap_or_default();
        funding.payers_of_calls().iter().for_each(|payers| payers.end_call(succeeded));
    }

    /// Says where to report.
    #[must_use]
    pub fn events(mut self, events: Events) -> Self {
        Arc::make_mut(self.config.get_or_insert_default()).events = events;
        self
    }
}

/// Counts each call against a budget.
pub struct Budgeted<S> {
    inner: S,
    layer: BudgetLayer,
}

service_impls!(BudgetLayer => Budgeted<S> {});

impl<S, Req> Service<Req> for Budgeted<S>
where
    S: Service<Req, Error: Into<BoxError>> + Clone,
{
    type Response = S::Response;
    type Error = Failure;
    type Future = ResponseFuture<S, Req, S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        self.inner.poll_ready(cx).map_err(Failure::unready)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let BudgetLayer { config, of_meter } = &self.layer;
        let may_warn = of_meter.is_due() && (config.is_some() || Run::may_await_meter());
        let (config, of_meter) = (config.clone(), may_warn.then(|| of_meter.clone()));
        if is_lazy::<S>() {
            let call = || Deferred::Started { future: self.inner.call(request) };
            return ResponseFuture::new(call, config, of_meter);
        }
        ResponseFuture::new(
            || Deferred::new(take_ready(&mut self.inner), request),
            config,
            of_meter,
        )
    }
}
