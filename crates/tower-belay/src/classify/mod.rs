//! Gives errors a [`Kind`](crate::Kind), and catches successes that are really failures.
//!
//! Every other layer decides from the kind. Without this layer, I/O, timeout and reqwest errors are
//! still recognised, and the rest are `Unknown`: not retried, but passed to a fallback. It goes
//! innermost, and logs one warning if it finds a retry, a breaker or a fallback inside it instead.
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_belay::{Classifier, ClassifyLayer, Kind};
//!
//! #[derive(Debug, thiserror::Error)]
//! #[error("the index is busy")]
//! struct Busy;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! let classifier = Classifier::new()
//!     .error(|_: &Busy| Some(Kind::Overloaded))
//!     .response(|page: &String| page.is_empty().then_some(Kind::Empty));
//!
//! let read = ServiceBuilder::new()
//!     .layer(ClassifyLayer::new(classifier))
//!     .service_fn(async |_page: u32| Ok::<_, Busy>(String::new()));
//!
//! assert_eq!(read.oneshot(7).await.unwrap_err().kind(), Kind::Empty);
//! # }
//! ```
//!
//! - **Readiness** is the inner service's. Its errors are classified too.
//! - **Cloning** is needed of neither the service nor the request.
//! - **Cancellation** drops the inner future.
//! - **Cost** on success is one call to each response rule.

mod classifier;
mod order;
mod ready;

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

pub use self::classifier::Classifier;
pub use self::order::OrderCheck;
use crate::call::Meter;
use crate::failure::{Delivery, Failure};

/// Applies [`Classify`]. See the [module documentation](self).
pub struct ClassifyLayer<Res> {
    classifier: Classifier<Res>,
}

unbounded_impls!(ClassifyLayer<Res> { classifier });

impl<Res> ClassifyLayer<Res> {
    /// Classifies with `classifier`, and with the built-in rules where it abstains.
    pub fn new(classifier: impl Into<Classifier<Res>>) -> Self {
        Self { classifier: classifier.into() }
    }

    /// Reads the usage of a response that a rule rejects, which goes no further, so that a
    /// [`SpendLayer`](crate::SpendLayer) charges what it used and not its estimate.
    #[must_use]
    pub fn meter<Req>(self, meter: &Meter<Req, Res>) -> Self {
        Self { classifier: self.classifier.reading_usage(meter.usage.clone()) }
    }
}

/// Turns the inner service's errors and bad responses into [`Failure`]s.
pub struct Classify<S, Res> {
    inner: S,
    layer: ClassifyLayer<Res>,
}

service_impls!(ClassifyLayer => Classify<S, Res> {});

impl<S, Req, Res> Service<Req> for Classify<S, Res>
where
    S: Service<Req, Response = Res, Error: Into<BoxError>>,
{
    type Response = Res;
    type Error = Failure;
    type Future = ResponseFuture<S::Future, Res>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        let classifier = &self.layer.classifier;
        let unready = |error| classifier.judge_error(error).with_delivery(Delivery::NotSent);
        classifier.check_order(|| self.inner.poll_ready(cx)).map_err(unready)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let classifier = self.layer.classifier.clone();
        ResponseFuture { future: self.inner.call(request), classifier }
    }
}

pin_project! {
    /// The future of [`Classify`].
    pub struct ResponseFuture<F, Res> {
        #[pin]
        future: F,
        classifier: Classifier<Res>,
    }
}

opaque_debug!(ResponseFuture<F, Res>);

impl<F, Res, E> Future for ResponseFuture<F, Res>
where
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError>,
{
    type Output = Result<Res, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        Poll::Ready(match ready!(this.future.poll(cx)) {
            Ok(response) => this.classifier.judge_response(&response).map_or(Ok(response), Err),
            Err(error) => Err(this.classifier.judge_error(error)),
        })
    }
}
