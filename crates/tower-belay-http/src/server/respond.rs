//! Turns an outcome or a failure back into a plain response.

use std::convert::Infallible;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderValue, Request, Response};
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_belay::{Failure, Outcome, Quality};

use self::sealed::Sealed;
use crate::dialect::{Error, Reply};
use crate::wire::{Body, errors, media};

/// Makes a stack infallible, as axum and tonic want it. It goes outermost.
///
/// An [`Outcome`]'s provenance moves into the response's extensions, and a quality that is less than
/// full into the header `x-belay-quality`. A failure becomes the
/// backend's own [`Reply`] where there is one, and otherwise the response of an [`Error`]; the
/// [`Failure`] is in the extensions. A gRPC request gets a gRPC status.
///
/// The service is always ready, and waits for the inner one in its future.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct RespondLayer;

impl RespondLayer {
    /// It has no settings.
    pub fn new() -> Self {
        Self
    }
}

impl<S> Layer<S> for RespondLayer {
    type Service = Respond<S>;

    fn layer(&self, inner: S) -> Respond<S> {
        Respond { inner }
    }
}

/// The service of a [`RespondLayer`].
#[derive(Clone, Debug)]
pub struct Respond<S> {
    inner: S,
}

/// What a stack can answer with: a response, or an [`Outcome`] of one.
pub trait Respondable: Sealed + Send + 'static {}

impl Respondable for Response<Body> {}
impl Respondable for Outcome<Response<Body>> {}

mod sealed {
    #[expect(unnameable_types, reason = "that is what seals the trait")]
    pub trait Sealed {
        /// The response, with any provenance in its extensions.
        fn labelled(self) -> http::Response<crate::wire::Body>;
    }
}

impl Sealed for Response<Body> {
    fn labelled(self) -> Response<Body> {
        self
    }
}

impl Sealed for Outcome<Response<Body>> {
    fn labelled(self) -> Response<Body> {
        let quality = self.provenance.quality();
        let mut response = crate::client::labelled(self);
        if quality != Quality::Full {
            response
                .headers_mut()
                .insert("x-belay-quality", HeaderValue::from_static(quality.as_str()));
        }
        response
    }
}

impl<S, B> Service<Request<B>> for Respond<S>
where
    S: Service<Request<B>, Response: Respondable, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let is_grpc = media::is_grpc(request.headers());
        Box::pin(self.inner.clone().oneshot(request).map(move |result| {
            Ok(match result {
                Ok(answer) => answer.labelled(),
                Err(error) => explain(errors::failure(error), is_grpc),
            })
        }))
    }
}

pub(super) fn explain(failure: Failure, is_grpc: bool) -> Response<Body> {
    if is_grpc {
        #[cfg(feature = "tonic")]
        return crate::dialect::grpc::status_for(failure).into_http();
    }
    let reply = Reply::error_to_pass_on(&failure);
    let (reply, error) = (reply.map(Reply::to_response), Error::from(failure));
    reply.map_or_else(|| error.to_response(), |reply| error.label(reply, true)).map(Body::from)
}
