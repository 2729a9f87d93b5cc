#[cfg(feature = "async-openai")]
pub(crate) mod async_openai;
mod json;
#[cfg(feature = "reqwest")]
pub(crate) mod reqwest;

use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_belay::breaker::BreakerHandle;
use tower_belay::{Failure, FallbackLayer};

pub use self::json::JsonClient;
use crate::respond::sealed::Sealed;
use crate::upstream::{Prepared, Protected};
use crate::{Body, Replay, ReplayLayer, Replaying, Upstream};

/// A fallback chain, as it is typed between a [`ReplayLayer`] and an
/// [`InspectLayer`](crate::InspectLayer).
pub type HttpFallback = FallbackLayer<Request<Replay>, Response<Body>>;

/// Protects an HTTP client: replay, fallback, and the standard stack for each [`Upstream`].
///
/// It wraps any `Service<http::Request<Replay>>`, such as hyper-util's client or
/// [`Reqwest`](crate::Reqwest).
///
/// ```
/// use tower::Layer;
/// use tower_belay_http::{ClientLayer, Dialect, Endpoint, Reqwest, Upstream};
///
/// # fn main() -> Result<(), tower::BoxError> {
/// let openai = Endpoint::new("https://api.openai.com/v1")?.model("gpt-4o").bearer("sk-...")?;
/// let local = Endpoint::new("http://127.0.0.1:8081/v1")?.model("local");
///
/// let http = Reqwest::new()?;
/// let llm = ClientLayer::new(Upstream::new("openai", Dialect::openai()).endpoint(openai))
///     .then(Upstream::new("local", Dialect::llamacpp()).endpoint(local), http.clone())
///     .layer(http);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct ClientLayer {
    replay: ReplayLayer,
    fallback: HttpFallback,
    primary: Prepared,
    breakers: Vec<BreakerHandle>,
}

impl ClientLayer {
    /// Starts with the backend that the wrapped transport will serve. Its effect is the chain's.
    pub fn new(primary: Upstream) -> Self {
        let fallback = FallbackLayer::new(primary.effect.clone(), primary.backend.clone())
            .events(primary.events.clone());
        let primary = primary.prepare();
        Self {
            replay: ReplayLayer::new(),
            fallback,
            breakers: vec![primary.stack.breaker()],
            primary,
        }
    }

    /// Adds the next backend to try, and the transport that reaches it.
    #[must_use]
    pub fn then<S, B>(mut self, backup: Upstream, transport: S) -> Self
    where
        S: Service<Request<Replay>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + Sync + 'static,
        B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        let (backend, backup) = (backup.backend.clone(), backup.prepare());
        self.breakers.push(backup.stack.breaker());
        self.fallback(|chain| chain.then(backend, backup.over(transport)))
    }

    /// Changes the chain, to add a default or to fall back on more kinds.
    #[must_use]
    pub fn fallback(self, change: impl FnOnce(HttpFallback) -> HttpFallback) -> Self {
        Self { fallback: change(self.fallback), ..self }
    }

    /// Replaces the limits on holding request bodies.
    #[must_use]
    pub fn replay(self, replay: ReplayLayer) -> Self {
        Self { replay, ..self }
    }

    /// Each backend's breaker, in order.
    pub fn breakers(&self) -> &[BreakerHandle] {
        &self.breakers
    }
}

impl<S, B> Layer<S> for ClientLayer
where
    S: Service<Request<Replay>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
    B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
{
    type Service = Client;

    fn layer(&self, transport: S) -> Client {
        let chain = self.fallback.layer(self.primary.over(transport));
        Client(self.replay.layer(Protected::new(chain.map_response(Sealed::labelled))))
    }
}

/// A protected HTTP client. It is always ready, and clones share its breakers.
///
/// A response has its [`Provenance`](tower_belay::Provenance) and [`Report`](crate::Report) in its
/// extensions. An error status is a [`Failure`]; [`Reply::of`](crate::Reply::of) gives what the
/// provider sent, and a [`RespondLayer`](crate::RespondLayer) turns that back into a response.
#[derive(Clone, Debug)]
pub struct Client(Replaying<Protected>);

impl Client {
    /// Sends a request.
    pub fn send<B>(
        &self,
        request: Request<B>,
    ) -> BoxFuture<'static, Result<Response<Body>, Failure>>
    where
        B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        self.0.clone().call(request)
    }
}

impl<B> Service<Request<B>> for Client
where
    B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Response<Body>, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        self.send(request)
    }
}
