//! Pays for each attempt in tokens and money: reserve before it, settle once after it.
//!
//! This layer goes below retry and repair, so that they pay too. A [`Meter`] says how to measure.
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_belay::{Failure, Limit, Meter, Run, SpendLayer, Usage};
//!
//! struct Reply { text: String, usage: Usage }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower::BoxError> {
//! let meter = Meter::tokens(
//!     |prompt: &String| Usage::new(prompt.len() as u64, 200), // a token is at least a byte
//!     |reply: &Reply| Some(reply.usage),
//! );
//! let model = ServiceBuilder::new().layer(SpendLayer::new(meter)).service_fn(async |_: String| {
//!     Ok::<_, Failure>(Reply { text: "Oslo".into(), usage: Usage::new(6, 2) })
//! });
//!
//! let run = Run::builder().max_tokens(1_000).build()?;
//! run.scope(model.oneshot("Norway's capital?".to_owned())).await?;
//! assert_eq!(run.budget().spent(Limit::Tokens), 8);
//! # Ok(()) }
//! ```
//!
//! | The attempt | Is charged |
//! |---|---|
//! | reported its usage, in a response or a failure | that usage |
//! | was not sent, or drew an error reply that reports no usage | nothing |
//! | is a stream that ended with no report | what it [delivered](crate::Settlement::delivered), marked as estimated |
//! | may have run, and said nothing: a timeout, a reset, a caller who left | its estimate, marked as that |
//!
//! An attempt that would fit, but for what others have reserved, waits for them to settle: for up to
//! [`Meter::max_wait`], and half the time to its deadline. It does not wait for its own caller's
//! reservations, which are those of the layers around it and of the streams that its task holds.
//!
//! With [`Meter::limit_output`], a request that allows more output than a budget can cover is given a
//! lower limit, and is neither refused nor left to overspend.
//!
//! Tokens are paid for once. A token meter inside another takes over the outer one's budgets, and
//! its price if it has none. The outer one then pays only for reported tokens beyond the inner's.
//!
//! - **Readiness** is the inner service's.
//! - **Cloning** is needed of the service. The inner call waits for the first poll, where the run
//!   is visible.
//! - **Cancellation** before the first poll holds nothing. After it, see the table.
//! - **Cost** is a few atomic operations, and a clock read if the budget has a deadline.

mod future;
mod waiting;

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::task::{Context, Poll};

use tower::{BoxError, Service};

pub use self::future::ResponseFuture;
pub use crate::call::{Charge, Meter, OutputLimit};
use crate::call::{Events, Roles, WarnOnce, take_ready};
use crate::failure::Failure;

const MISORDERED: &str = "`SpendLayer` is outside a layer that repeats calls, so repeats are not \
    paid for; put it inside retry, repair, fallback and the breaker, or use `Stack`";
const NO_METER: &str = "this run limits tokens or money, but this model's stack has no `Meter`, so \
    nothing is counted; give it one with `Stack::meter`";
const PARTLY_IN_RUNS: &str = "this metered client is used both inside and outside runs, and calls \
    outside count against no budget; if they are spawned, use `Run::carry`";

/// Applies [`Spend`]. See the [module documentation](self).
pub struct SpendLayer<Req, Res> {
    /// `None` in a standard stack that has nothing to pay for.
    config: Option<Arc<Config<Req, Res>>>,
}

struct Config<Req, Res> {
    /// `None` for a model that was given no meter.
    meter: Option<Meter<Req, Res>>,
    events: Events,
    /// One bit each for a call that was seen inside a run, and outside any.
    seen: Arc<AtomicU8>,
    of_order: WarnOnce,
    of_runs: WarnOnce,
}

unbounded_impls! { SpendLayer<Req, Res> { config } }
unbounded_impls!(Config<Req, Res> { meter, events, seen, of_order, of_runs });

impl<Req, Res> SpendLayer<Req, Res> {
    /// Charges each attempt as `meter` measures it.
    pub fn new(meter: Meter<Req, Res>) -> Self {
        Self::with(Some(meter))
    }

    /// Says where to report.
    #[must_use]
    pub fn events(mut self, events: Events) -> Self {
        if let Some(config) = &mut self.config {
            Arc::make_mut(config).events = events;
        }
        self
    }

    /// Charges nothing, at no cost.
    pub(crate) fn absent() -> Self {
        Self { config: None }
    }

    /// Charges nothing, and warns if a run's limit is left without a meter.
    pub(crate) fn missing() -> Self {
        Self::with(None)
    }

    fn with(meter: Option<Meter<Req, Res>>) -> Self {
        let (of_order, of_runs) = Default::default();
        let config =
            Config { meter, events: Events::new(), seen: Arc::default(), of_order, of_runs };
        Self { config: Some(Arc::new(config)) }
    }
}

impl<Req, Res> Config<Req, Res> {
    #[inline]
    fn note_run(&self, is_inside: bool) {
        let bit = 1 << u8::from(is_inside);
        if self.seen.load(Relaxed) & bit == 0 && self.seen.fetch_or(bit, Relaxed) != 0 {
            self.events.warn(&self.of_runs, PARTLY_IN_RUNS);
        }
    }
}

/// Charges each attempt to a budget.
pub struct Spend<S, Req, Res> {
    inner: S,
    layer: SpendLayer<Req, Res>,
}

service_impls!(SpendLayer => Spend<S, Req, Res> {});

impl<S, Req, Res> Service<Req> for Spend<S, Req, Res>
where
    S: Service<Req, Response = Res, Error: Into<BoxError>> + Clone,
{
    type Response = Res;
    type Error = Failure;
    type Future = ResponseFuture<S, Req, Res, S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        let Some(config) = self.layer.config.as_ref().filter(|it| it.meter.is_some()) else {
            return self.inner.poll_ready(cx).map_err(Failure::unready);
        };
        let (poll, outside, inside) = Roles::METER.poll_ready(|| self.inner.poll_ready(cx));
        if inside.has(Roles::REPEATER) && !inside.has(Roles::METER) && !outside.has(Roles::RETRY) {
            config.events.warn(&config.of_order, MISORDERED);
        }
        poll.map_err(Failure::unready)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        match &self.layer.config {
            Some(config) => {
                ResponseFuture::new(take_ready(&mut self.inner), request, config.clone())
            }
            None => ResponseFuture::passing(self.inner.call(request)),
        }
    }
}
