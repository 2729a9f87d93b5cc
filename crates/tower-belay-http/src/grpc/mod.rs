//! The edge for a tonic channel.

use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use tonic::Status;
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_belay::breaker::BreakerHandle;

use crate::client::{Client, ClientLayer, HttpFallback, Upstream};
use crate::dialect::grpc::status_for;
use crate::wire::grpc_timeout::bounded_run;
use crate::wire::{Body, Replay, ReplayLayer};

/// Protects a tonic channel. Each [`Upstream`] comes from [`Upstream::grpc`].
///
/// Unary calls are retried and fall back. So do server streams, until their first message. Client
/// and bidirectional streams are never buffered, and get only the breaker and the deadline. A
/// request's own timeout covers all its attempts together.
///
/// A call fails with the server's own `Status` where there is one, and otherwise with the code that
/// [`Error`](crate::Error) lists. Either way its `source` is the [`Failure`](tower_belay::Failure).
///
/// ```
/// # fn build(primary: tonic::transport::Channel, spare: tonic::transport::Channel) {
/// use tower::Layer;
/// use tower_belay::Effect;
/// use tower_belay_http::{GrpcLayer, Upstream};
///
/// let channel = GrpcLayer::new(Upstream::grpc("primary", Effect::Repeatable))
///     .then(Upstream::grpc("spare", Effect::Repeatable), spare)
///     .layer(primary);
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct GrpcLayer(ClientLayer);

impl GrpcLayer {
    /// Starts with the backend that the wrapped channel reaches. Its effect is the chain's.
    pub fn new(primary: Upstream) -> Self {
        Self(ClientLayer::new(primary))
    }

    /// Adds the next backend to try, and the channel that reaches it.
    #[must_use]
    pub fn then<S, B>(self, backup: Upstream, channel: S) -> Self
    where
        S: Service<Request<tonic::body::Body>, Response = Response<B>>,
        S: Service<Request<tonic::body::Body>, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + Sync + 'static,
        B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        Self(self.0.then(backup, channel.map_request(for_tonic)))
    }

    /// Changes the chain, to fall back on more or fewer kinds.
    #[must_use]
    pub fn fallback(self, change: impl FnOnce(HttpFallback) -> HttpFallback) -> Self {
        Self(self.0.fallback(change))
    }

    /// Replaces the limits on holding request bodies.
    #[must_use]
    pub fn replay(self, replay: ReplayLayer) -> Self {
        Self(self.0.replay(replay))
    }

    /// Each backend's breaker, in order.
    pub fn breakers(&self) -> &[BreakerHandle] {
        self.0.breakers()
    }
}

fn for_tonic(request: Request<Replay>) -> Request<tonic::body::Body> {
    request.map(tonic::body::Body::new)
}

impl<S, B> Layer<S> for GrpcLayer
where
    S: Service<Request<tonic::body::Body>, Response = Response<B>>,
    S: Service<Request<tonic::body::Body>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
    B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
{
    type Service = Grpc;

    fn layer(&self, channel: S) -> Grpc {
        Grpc(self.0.layer(channel.map_request(for_tonic)))
    }
}

/// A protected channel, for any generated client. It is always ready, and clones share breakers.
///
/// A response's extensions hold its [`Provenance`](tower_belay::Provenance).
#[derive(Clone, Debug)]
pub struct Grpc(Client);

impl Service<Request<tonic::body::Body>> for Grpc {
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<tonic::body::Body>) -> Self::Future {
        let client = self.0.clone();
        Box::pin(async move {
            let response = match bounded_run(request.headers()) {
                Some(run) => run.scope(client.send(request)).await,
                None => client.send(request).await,
            };
            response.map_err(status_for)
        })
    }
}
