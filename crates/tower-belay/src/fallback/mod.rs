//! Tries other backends, then a default, and labels the answer with where it came from.
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt, service_fn};
//! use tower_belay::{Backend, Effect, Failure, FallbackLayer, Kind, Quality};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Failure> {
//! let cache = service_fn(async |city: &str| Ok::<_, Failure>(format!("{city}: rain, at dawn")));
//!
//! let weather = ServiceBuilder::new()
//!     .layer(
//!         FallbackLayer::new(Effect::Repeatable, "live")
//!             .then(Backend::new("cache").quality(Quality::Degraded), cache)
//!             .or_default(|city, _failure| format!("{city}: no forecast")),
//!     )
//!     .service_fn(async |_: &str| Err::<String, _>(Failure::new(Kind::Overloaded)));
//!
//! let outcome = weather.oneshot("Bergen").await?;
//! assert_eq!(outcome.value, "Bergen: rain, at dawn");
//! assert_eq!(outcome.provenance.source(), "cache");
//! assert_eq!(outcome.provenance.passed_over()[0].kind(), Kind::Overloaded);
//! # Ok(()) }
//! ```
//!
//! A spent budget or deadline skips the backups and goes to the default, except that a backup is
//! still tried when money was short, as it may be cheaper. A failure that is
//! [in doubt](Failure::is_in_doubt) always goes to the caller. When every backend fails, the
//! caller gets the last failure, with the others in [`Failure::earlier`].
//!
//! A backend that was passed over only because a backup was waiting is asked again if the backups
//! fail. When several have no room, the call waits for whichever has some first.
//!
//! A repeatable request also goes to the next backup, and the first answer wins, when a
//! [breaker](crate::breaker#the-adaptive-breaker) finds its attempt overdue, or half the time to a
//! deadline has gone. A [timeout](crate::timeout) around this layer counts as a deadline.
//! [`FallbackLayer::hedge`] does the same sooner.
//!
//! - **Readiness** is always granted: a primary that is not ready is a reason to fall back, not to
//!   hold the caller. Each backend is polled ready in its turn, under its own timeout.
//! - **Cloning** is needed of the request and the services. Each backend gets the original request.
//! - **Cancellation** ends the turns in progress, and no other starts.
//! - **Cost** when the primary answers is one clone of each, with no allocation. A backup's future
//!   is boxed. A time limit allocates its timer.

mod backend;
mod chain;
mod future;
mod hedge;
mod layer;
mod memory;
mod outcome;
mod stopwatch;
mod walk;

use std::task::{Context, Poll};

use tower::{BoxError, Service};

pub use self::backend::Backend;
pub use self::future::ResponseFuture;
pub use self::hedge::Hedge;
pub use self::layer::FallbackLayer;
pub use self::memory::Memory;
pub use self::outcome::{Outcome, Provenance, Role};
pub use crate::call::Quality;
use crate::call::{Roles, declare_lazy};
use crate::failure::Failure;

/// Answers from the inner service, or else from its backups.
pub struct Fallback<S, Req, Res> {
    inner: S,
    layer: FallbackLayer<Req, Res>,
}

service_impls!(FallbackLayer => Fallback<S, Req, Res> {} where S: Service<Req>);

impl<S, Req, Res> Service<Req> for Fallback<S, Req, Res>
where
    S: Service<Req, Response = Res, Error: Into<BoxError>> + Clone,
    Req: Clone,
{
    type Response = Outcome<Res>;
    type Error = Failure;
    type Future = ResponseFuture<S, Req, Res, S::Future>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        declare_lazy::<Self>();
        Roles::REPEATER.poll_ready(|| Poll::Ready(Ok(()))).0
    }

    fn call(&mut self, request: Req) -> Self::Future {
        ResponseFuture::new(self.inner.clone(), request, self.layer.chain.clone())
    }
}
