//! Tries again after a transient failure, with jitter, where that is safe and can help.
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_belay::{Effect, Failure, Kind, RetryLayer, Stop};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() {
//! let search = ServiceBuilder::new()
//!     .layer(RetryLayer::new(Effect::Repeatable))
//!     .service_fn(async |_query: &str| Err::<(), _>(Failure::new(Kind::Overloaded)));
//!
//! let failure = search.oneshot("tower").await.unwrap_err();
//! assert_eq!((failure.attempts(), failure.stop()), (3, Some(Stop::AttemptsUsed)));
//! # }
//! ```
//!
//! A server's hint is a floor for the wait. A hint that is too long, or a wait that would pass the
//! deadline, ends retrying at once with the real error. A failure that this layer gives up on
//! carries a [`Stop`](crate::Stop), and outer retry layers then stand down, so nested stacks do not
//! multiply. Above a [breaker](crate::breaker), it waits for a backend that is down or has no room,
//! without using an attempt, and starts up to two rivals for an attempt that the breaker finds
//! overdue. Below a [fallback](crate::fallback) that has another backend to try, it waits 3 s in all
//! at most. [`RetryPolicy`] has the settings.
//!
//! - **Readiness** is the inner service's. An error from it counts as a first attempt, not sent.
//! - **Cloning** is needed of the request and the service. Each attempt gets the original request
//!   and an instance that was polled ready; none is held ready during a wait.
//! - **Cancellation** ends the attempt or the wait, and nothing more is sent.
//! - **Cost** on success is one clone of each, with no allocation, lock or clock read.

mod allowance;
mod backoff;
mod future;
mod layer;
mod policy;
mod progress;
mod rivals;

use std::task::{Context, Poll};

use tower::{BoxError, Service};

pub use self::backoff::{Backoff, Jitter};
pub use self::future::ResponseFuture;
pub use self::layer::RetryLayer;
pub use self::policy::{RetryPolicy, RetryPolicyBuilder};
use crate::call::{Readiness, Roles, take_ready};
use crate::failure::Failure;

/// Retries the inner service.
pub struct Retry<S, Req> {
    inner: S,
    layer: RetryLayer<Req>,
    readiness: Readiness,
}

service_impls!(RetryLayer => Retry<S, Req> { readiness } where S: Service<Req>);

impl<S, Req> Service<Req> for Retry<S, Req>
where
    S: Service<Req, Error: Into<BoxError>> + Clone,
    Req: Clone,
{
    type Response = S::Response;
    type Error = Failure;
    type Future = ResponseFuture<S, Req, S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        let poll_ready = || self.readiness.refresh(&mut self.inner, cx);
        (Roles::REPEATER | Roles::RETRY).poll_ready(poll_ready).0.map(Ok)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let (service, readiness) =
            (take_ready(&mut self.inner), std::mem::take(&mut self.readiness));
        ResponseFuture::new(service, request, readiness, self.layer.config.clone())
    }
}
