//! Stops calling a backend that keeps failing, and finds out when it is back.
//!
//! By default a breaker opens on 5 failures in a row, or 16 of the last 32. For 30 s calls then
//! fail at once with `CircuitOpen`. After that one probe goes out at a time, and 2 successes close
//! it. [`BreakerPolicy`] has the settings.
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_belay::breaker::State;
//! use tower_belay::{BreakerLayer, Failure, Kind};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! let breaker = BreakerLayer::new("ocr");
//! let handle = breaker.handle();
//! let ocr = ServiceBuilder::new()
//!     .layer(breaker)
//!     .service_fn(async |_page: u32| Err::<String, _>(Failure::new(Kind::ServerError)));
//!
//! for page in 0..5 {
//!     assert_eq!(ocr.clone().oneshot(page).await.unwrap_err().kind(), Kind::ServerError);
//! }
//! assert_eq!(handle.state(), State::Open);
//! assert_eq!(ocr.oneshot(5).await.unwrap_err().kind(), Kind::CircuitOpen);
//! # }
//! ```
//!
//! A rate limit that comes with a hint *pauses* the backend. Until the hint has passed, calls fail
//! as `RateLimited` without being sent, and a [retry](crate::retry) above waits for free. If
//! several were turned away, calls then start again one by one, over at most a few seconds.
//!
//! - **Readiness** is the inner service's, except that a breaker that would turn the call away is
//!   always ready. An error from the inner `poll_ready` counts as a failed attempt.
//! - **Cloning** is needed of neither the service nor the request.
//! - **Cancellation** says nothing about the backend, and frees a probe's slot.
//! - **Cost** on success, while closed, is a few atomic operations. A keyed breaker also builds the
//!   key and looks it up under a lock.

mod circuit;
mod future;
mod handle;
mod layer;
mod machine;
mod news;
mod pause;
mod permit;
mod policy;
#[cfg(test)]
mod tests;

use std::task::{Context, Poll};

use tower::{BoxError, Service};

pub use self::future::ResponseFuture;
pub use self::handle::{BreakerHandle, State};
pub use self::layer::BreakerLayer;
use self::machine::Refusal;
pub use self::news::News;
pub use self::policy::{BreakerPolicy, BreakerPolicyBuilder, Verdict};
use crate::sending::poll_ready_into;
use crate::{Failure, sync};

/// Guards the inner service with a circuit breaker.
pub struct Breaker<S, Req> {
    inner: S,
    layer: BreakerLayer<Req>,
    /// Set when `poll_ready` did not ask the inner service, so the next call must not reach it.
    refusal: Option<Refusal>,
    unready: Option<Failure>,
}

service_impls!(BreakerLayer => Breaker<S, Req> { refusal, unready });

impl<S, Req> Service<Req> for Breaker<S, Req>
where
    S: Service<Req, Error: Into<BoxError>>,
{
    type Response = S::Response;
    type Error = Failure;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        self.refusal = self.layer.handle.refusal();
        match self.refusal {
            Some(_) => Poll::Ready(Ok(())),
            None => poll_ready_into(&mut self.inner, &mut self.unready, cx),
        }
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let BreakerLayer { handle, key } = &self.layer;
        let permit = match (self.refusal.take(), key) {
            (Some(refusal), _) => Err(handle.turn_away(refusal)),
            (None, Some(key)) => handle.key(&key(&request)).admit(),
            (None, None) => handle.clone().admit(),
        };
        match (permit, self.unready.take()) {
            (Err(refused), _) => ResponseFuture::failed(refused),
            (Ok(permit), Some(failure)) => ResponseFuture::failed(permit.fail(failure)),
            (Ok(permit), None) => {
                ResponseFuture::admitted(permit.watch.enter(|| self.inner.call(request)), permit)
            }
        }
    }
}
