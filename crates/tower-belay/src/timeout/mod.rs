//! Bounds one attempt.
//!
//! The bound shrinks to fit the [`Run`](crate::Run)'s deadline. Running out of the run's time is
//! `DeadlineExceeded`, and anything else is `Timeout`, which blames the backend. Put this
//! layer inside the breaker, or a hang looks like a cancellation and never trips it.
//!
//! ```
//! use std::time::Duration;
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_belay::{Failure, Kind, TimeoutLayer};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() {
//! let silent = ServiceBuilder::new()
//!     .layer(TimeoutLayer::new(Duration::from_secs(10)))
//!     .service_fn(|()| std::future::pending::<Result<(), Failure>>());
//!
//! assert_eq!(silent.oneshot(()).await.unwrap_err().kind(), Kind::Timeout);
//! # }
//! ```
//!
//! - **Readiness** is the inner service's, but the wait is bounded too: past the limit, the next
//!   call fails as not sent. In a retry or a fallback, the wait counts towards the attempt's time.
//! - **Cloning** is needed of neither the service nor the request.
//! - **Cancellation**, like expiry, drops the inner future.
//! - **Cost** is nothing until the call is pending; then one clock read and one timer. A wait for
//!   readiness allocates its timer.

mod future;
mod timer;

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tower::{BoxError, Service};

pub use self::future::ResponseFuture;
use self::timer::Timer;
use crate::call::Terms;
pub use crate::call::{OwnTime, exempt, expiring_at};
use crate::failure::{Delivery, Failure, Kind};

/// Applies [`Timeout`]. See the [module documentation](self).
#[derive(Clone, Debug)]
pub struct TimeoutLayer {
    limit: Duration,
    pauses: bool,
}

impl TimeoutLayer {
    /// Gives each attempt `limit`. With `Duration::MAX`, only the deadline applies.
    pub fn new(limit: Duration) -> Self {
        Self { limit, pauses: false }
    }

    /// Stops the clock while a stack inside the backend keeps its own time: during that stack's
    /// attempts, backoffs and queues. A [`Stack`](crate::Stack)'s default timeout does this, so that
    /// a tool's 30 s do not cut off the model call inside it.
    #[must_use]
    pub fn pause_for_inner(self) -> Self {
        Self { pauses: true, ..self }
    }

    /// Bounds a future that comes from no service.
    pub fn bound<F>(&self, future: F) -> ResponseFuture<F> {
        ResponseFuture::running(future, self, None)
    }
}

/// Fails an attempt that takes too long.
pub struct Timeout<S> {
    inner: S,
    layer: TimeoutLayer,
    readiness: Readiness,
}

service_impls!(TimeoutLayer => Timeout<S> { readiness });

#[derive(Default)]
enum Readiness {
    #[default]
    Immediate,
    Waiting(Pin<Box<Timer>>),
    After(Duration),
    Expired(Failure),
}

impl<S, Req> Service<Req> for Timeout<S>
where
    S: Service<Req, Error: Into<BoxError>>,
{
    type Response = S::Response;
    type Error = Failure;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        if let Poll::Ready(result) = self.inner.poll_ready(cx) {
            match &self.readiness {
                Readiness::Immediate | Readiness::After(_) => {}
                // Any other caller may have given up and come back, so its wait says nothing.
                Readiness::Waiting(timer) if Terms::are_set() => {
                    self.readiness = Readiness::After(timer.elapsed());
                }
                _ => self.readiness = Readiness::Immediate,
            }
            return Poll::Ready(result.map_err(Failure::unready));
        }
        if matches!(self.readiness, Readiness::Immediate | Readiness::After(_)) {
            let timer = Timer::start(self.layer.limit);
            self.readiness = Readiness::Waiting(Box::pin(timer));
        }
        if let Readiness::Waiting(timer) = &mut self.readiness {
            ready!(timer.as_mut().poll(cx));
            let failure = timer
                .failure(self.layer.limit, Duration::ZERO)
                .with_message("the service never became ready")
                .with_delivery(Delivery::NotSent);
            self.readiness = Readiness::Expired(failure);
        }
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let waited = match std::mem::take(&mut self.readiness) {
            Readiness::Expired(failure) => return ResponseFuture::expired(failure),
            Readiness::After(waited) => Some(waited),
            Readiness::Immediate | Readiness::Waiting(_) => None,
        };
        if self.layer.limit.is_zero() {
            return ResponseFuture::expired(no_time());
        }
        ResponseFuture::running(self.inner.call(request), &self.layer, waited)
    }
}

#[cold]
fn no_time() -> Failure {
    let why = "the timeout is zero, so nothing was sent; for no limit, use `Duration::MAX`";
    Failure::new(Kind::InvalidRequest).with_message(why).with_delivery(Delivery::NotSent).edit(
        |facts| {
            (facts.misconfigured, facts.attempts) = (true, 0);
        },
    )
}
