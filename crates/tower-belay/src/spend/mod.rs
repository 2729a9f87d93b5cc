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
//! | may have run, with no report: a timeout, a cut stream, a caller who left | its reservation, marked as estimated |
//!
//! An attempt that would fit, but for what others have reserved, waits for them to settle: for up to
//! [`Meter::max_wait`], and half the time to its deadline. It does not wait for its own caller's
//! reservations, which are those of the layers around it and of the streams that its task holds.
//!
//! Tokens are paid for once. A token meter inside another takes over the outer one's budgets, and
//! its price if it has none. The outer one then pays only for reported tokens beyond the inner's.
//!
//! - **Readiness** is the inner service's.
//! - **Cloning** is needed of the service. The inner call waits for the first poll, where the run
//!   is visible.
//! - **Cancellation** before the first poll holds nothing. After it, see the table.
//! - **Cost** is a few atomic operations, and a clock read if the budget has a deadline.

mod admission;
mod future;
mod meter;
mod nesting;
mod reservation;

use std::sync::Arc;
use std::task::{Context, Poll};

use tower::{BoxError, Service};

pub use self::future::ResponseFuture;
pub use self::meter::Meter;
pub(crate) use self::meter::UsageFn;
pub(crate) use self::nesting::Outer;
pub use self::reservation::Charge;
use crate::sending::take_ready;
use crate::{Events, Failure};

/// Applies [`Spend`]. See the [module documentation](self).
pub struct SpendLayer<Req, Res> {
    config: Arc<Config<Req, Res>>,
}

struct Config<Req, Res> {
    meter: Meter<Req, Res>,
    /// Shared with reservations, which can outlive the request and response types in a stream.
    events: Arc<Events>,
    /// In the standard stack, a stream that has passed a breaker is a nested stack's.
    below_breaker: bool,
}

unbounded_impls! { SpendLayer<Req, Res> { config } }
unbounded_impls!(Config<Req, Res> { meter, events, below_breaker });

impl<Req, Res> SpendLayer<Req, Res> {
    /// Charges each attempt as `meter` measures it.
    pub fn new(meter: Meter<Req, Res>) -> Self {
        Self { config: Arc::new(Config { meter, events: Arc::default(), below_breaker: false }) }
    }

    pub(crate) fn in_standard_stack(mut self) -> Self {
        Arc::make_mut(&mut self.config).below_breaker = true;
        self
    }

    /// Says where to report.
    #[must_use]
    pub fn events(mut self, events: Events) -> Self {
        Arc::make_mut(&mut self.config).events = Arc::new(events);
        self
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
        self.inner.poll_ready(cx).map_err(Failure::unready)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        ResponseFuture::new(take_ready(&mut self.inner), request, self.layer.config.clone())
    }
}
