//! Stops calling a backend that keeps failing, and finds out when it is back.
//!
//! # The classic breaker
//!
//! A [`BreakerLayer`] alone opens on 5 failed attempts in a row, or 16 of the last 32, counted in
//! the order in which they started. For 30 s calls then fail at once with `CircuitOpen`. After that
//! one probe goes out at a time, and 2 successes close it. Once a probe's stream has content, other
//! calls go too. [`BreakerPolicy`] has the settings.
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
//! # The adaptive breaker
//!
//! The [standard stack](crate::stack) has one. It learns how long the backend's answers take, counts
//! calls and not their retries, and asks whether a call has somewhere else to go.
//!
//! | It finds | from | With somewhere else to go | Alone |
//! |---|---|---|---|
//! | an attempt overdue | 1.3 times the 99th percentile | a rival starts there | a rival starts once a newer attempt has been answered |
//! | the backend slow | many attempts that are all late | calls go there | calls wait, with no rivals |
//! | it down | 5 failed calls in a row | calls go there | calls wait in a line while one probes |
//! | a rate limit | 5 of 16 calls rejected | what does not fit goes there | calls are paced |
//! | overload | the same, or late failures | what does not fit goes there | fewer calls run at once |
//!
//! The breaker only refuses a call or asks for a rival. The [retry](crate::retry) or
//! [fallback](crate::fallback) above it does the waiting and the sending. A call that has neither is
//! never paced, and is sent throughout an outage's first 3 s.
//!
//! # Rate limits
//!
//! A classic breaker *pauses* the backend for as long as a 429's hint asks. An adaptive one does so
//! once five in a row have been rejected. During a pause, calls fail as `RateLimited` without being
//! sent, and a retry above holds them in the line. They then go at a pace that rises until the backend
//! rejects one again. If the line is so long that calls give up, the newest go first. If the backend
//! rejects some calls however slowly they come, the pacing ends.
//!
//! - **Readiness** is the inner service's, except that a breaker that is open, probing or paused is
//!   always ready. An error from the inner `poll_ready` counts as a failed attempt.
//! - **Cloning** is needed of the service. The decision waits for the first poll, where the caller's
//!   backup is visible even below a `Buffer`.
//! - **Cancellation** frees a probe's slot.
//! - **Cost** on success, while closed, is a few atomic operations, and for an adaptive breaker two
//!   short locks, and a timer if it starts rivals. A keyed breaker also builds the key and looks it up under a lock.

mod future;
mod layer;

use std::task::{Context, Poll};

use tower::{BoxError, Service};

pub use self::future::ResponseFuture;
pub use self::layer::BreakerLayer;
use crate::call::{Readiness, Roles, Terms, take_ready};
use crate::failure::Failure;
pub use crate::health::{
    BreakerChanges, BreakerHandle, BreakerPolicy, BreakerPolicyBuilder, State, Verdict,
};

/// Guards the inner service with a circuit breaker.
pub struct Breaker<S, Req> {
    inner: S,
    layer: BreakerLayer<Req>,
    readiness: Readiness,
}

service_impls!(BreakerLayer => Breaker<S, Req> { readiness });

impl<S, Req> Service<Req> for Breaker<S, Req>
where
    S: Service<Req, Error: Into<BoxError>> + Clone,
{
    type Response = S::Response;
    type Error = Failure;
    type Future = ResponseFuture<S, Req, S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        let poll_ready = || match self.layer.handle.admits_freely() {
            true => self.readiness.refresh(&mut self.inner, cx),
            // The call may well be turned away, so its future waits only if it is not.
            false => Poll::Ready(()),
        };
        Roles::BREAKER.poll_ready(poll_ready).0.map(Ok)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let BreakerLayer { handle, key } = &self.layer;
        let breaker = key.as_ref().map_or_else(|| handle.clone(), |key| handle.key(&key(&request)));
        let readiness = std::mem::take(&mut self.readiness);
        // With nothing to decide and the caller's context in sight, the service need not be cloned.
        let is_plain = matches!(readiness, Readiness::Ready) && Terms::are_set();
        match is_plain.then(|| breaker.free_ticket()).flatten() {
            Some(ticket) => {
                ResponseFuture::admitted(breaker.permit(ticket), || self.inner.call(request))
            }
            None => ResponseFuture::new(take_ready(&mut self.inner), request, breaker, readiness),
        }
    }
}
