use std::convert::Infallible;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{Request, Response};
use tower::{BoxError, Layer, Service};
use tower_belay::breaker::{BreakerHandle, Verdict};
use tower_belay::budget::KeyedBudgets;
use tower_belay::{
    Backend, BreakerPolicy, Effect, EffectOf, Events, Failure, InvalidSetting, Kind, Limits,
    RetryPolicy, Run,
};

use super::RespondLayer;
use super::respond::explain;
use crate::client::prepared::Prepared;
use crate::client::upstream::{HttpStack, KEYS, Upstream};
use crate::dialect::SERVER_QUOTES;
use crate::inspect::InspectLayer;
use crate::wire::{Body, BufferLimit, HttpService, Replay, ReplayLayer, media};

/// Protects an axum router or a tonic server.
///
/// Each request gets a [`Run`], bounded by its `grpc-timeout` if it has one, and each route or gRPC
/// method gets a breaker. A handler has 30 s to begin its response. One that fails transiently is
/// called again where its [`Effect`] allows; gRPC methods are `Once` unless you say otherwise. A 4xx
/// is an answer, and passes untouched. The layer's own failures are described under [`Error`](crate::Error).
///
/// ```
/// use axum::{Router, routing::get};
/// use tower_belay::Run;
/// use tower_belay_http::ServerLayer;
///
/// let app: Router = Router::new()
///     .route("/search", get(async || "found"))
///     .layer(ServerLayer::new("api").run(Run::builder().max_tokens(20_000))?);
/// # Ok::<(), tower_belay::InvalidSetting>(())
/// ```
#[derive(Clone, Debug)]
pub struct ServerLayer {
    upstream: Upstream,
    prepared: Prepared,
    limits: Limits<Run>,
    replay: ReplayLayer,
    buffer_limit: Option<BufferLimit>,
    tenants: Option<Tenants>,
    quotes_backends: bool,
}

#[derive(Clone)]
struct Tenants {
    of: Arc<dyn Fn(&Parts) -> Option<String> + Send + Sync>,
    budgets: KeyedBudgets,
}

/// Tenants take turns in the queue. Callers choose `x-belay-run`, so that cannot decide.
#[derive(Clone)]
struct Tenant(u64);

impl fmt::Debug for Tenants {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.budgets.fmt(f)
    }
}

impl ServerLayer {
    /// A layer whose breakers and events go by `name`.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        // A handler that throttles one caller has said nothing about the route, or anybody else.
        let retry =
            RetryPolicy::builder().attempts_for(Kind::RateLimited, 1).max_wait(Duration::ZERO);
        let breaker = BreakerPolicy::builder().verdict(Kind::RateLimited, Verdict::Neutral);
        // Whether to wait out an outage is for the caller to decide.
        let breaker = breaker.max_pause(Duration::ZERO).max_outage_wait(Duration::ZERO);
        let upstream = Upstream::streaming(Backend::new(name), InspectLayer::handlers(), breaker)
            .effect(by_method)
            .stack(|it| {
                it.retry(retry.build().unwrap_or_default())
                    .keyed(KEYS, route)
                    .fair_by(|it| it.extensions().get().map(|Tenant(key)| *key))
            });
        let prepared = upstream.clone().prepare();
        Self {
            upstream,
            prepared,
            limits: Run::builder(),
            replay: ReplayLayer::new(),
            buffer_limit: None,
            tenants: None,
            quotes_backends: false,
        }
    }

    /// Sets the limits of each request's run, which lasts until its response has been sent.
    /// Default: none.
    pub fn run(self, limits: Limits<Run>) -> Result<Self, InvalidSetting> {
        // The listeners must not hear of a run that was only a check.
        limits.clone().events(Events::new()).build()?;
        Ok(Self { limits, ..self })
    }

    /// Puts each request's run within its tenant's budget. `tenant` should read something that
    /// your authentication has checked. A request for which it gives `None` is refused with a 400.
    #[must_use]
    pub fn tenants(
        self,
        budgets: KeyedBudgets,
        tenant: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self { tenants: Some(Tenants { of: Arc::new(tenant), budgets }), ..self }
    }

    /// Lets callers read what a backend said, in every [`Error`](crate::Error) of these handlers.
    #[must_use]
    pub fn quote_backends(self) -> Self {
        Self { quotes_backends: true, ..self }
    }

    /// Says which requests may be handled twice, in place of their method.
    #[must_use]
    pub fn effect(self, effect: impl Into<EffectOf<Request<Replay>>>) -> Self {
        self.edit(|upstream| upstream.effect(effect))
    }

    /// Sets the time that a handler has to begin its response, once it has the whole request.
    /// Unlike the default of 30 s, it also runs during the protected calls that the handler makes.
    #[must_use]
    pub fn timeout(self, limit: Duration) -> Self {
        self.edit(|upstream| upstream.inspect(|inspect| inspect.first_token_timeout(limit)))
    }

    /// Changes the stack's settings: `.stack(|stack| stack.retry(policy))`.
    #[must_use]
    pub fn stack(self, change: impl FnOnce(HttpStack) -> HttpStack) -> Self {
        self.edit(|upstream| upstream.stack(change))
    }

    /// Says where to report.
    #[must_use]
    pub fn events(self, events: Events) -> Self {
        self.edit(|upstream| upstream.events(events))
    }

    /// Replaces the limits on holding request bodies.
    #[must_use]
    pub fn replay(self, replay: ReplayLayer) -> Self {
        Self { replay, ..self }
    }

    /// Counts the request bodies that it holds against `limit`. Default: no limit.
    #[must_use]
    pub fn buffer_limit(self, limit: &BufferLimit) -> Self {
        Self { buffer_limit: Some(limit.clone()), ..self }
    }

    /// The breaker, keyed by route, as in `GET /users/{id}`, or by gRPC path. Take it once the layer
    /// is configured.
    pub fn breaker(&self) -> BreakerHandle {
        self.upstream.breaker()
    }

    fn run_for(&self, request: &mut Parts) -> Result<Run, Failure> {
        let run = match &self.tenants {
            None => self.limits.build(),
            Some(Tenants { of, budgets }) => {
                let nameless =
                    || Failure::new(Kind::InvalidRequest).with_message("the request has no tenant");
                let tenant = of(request).ok_or_else(nameless)?;
                request
                    .extensions
                    .insert(Tenant(BuildHasherDefault::<DefaultHasher>::new().hash_one(&tenant)));
                let budget = budgets.get(&tenant)?;
                self.limits.clone().within(&budget).build()
            }
        };
        Ok(run.expect("`ServerLayer::run` has checked them"))
    }

    fn edit(self, change: impl FnOnce(Upstream) -> Upstream) -> Self {
        let upstream = change(self.upstream);
        Self { prepared: upstream.clone().prepare(), upstream, ..self }
    }
}

/// Any caller can send an `Idempotency-Key`, which says nothing about whether the handler reads it.
fn by_method(request: &Request<Replay>) -> Effect {
    if request.method().is_idempotent() { Effect::Repeatable } else { Effect::Once }
}

/// The route's pattern, never the path itself, which callers choose and which may hold secrets.
fn route(request: &Request<Replay>) -> String {
    #[cfg(feature = "axum")]
    if let Some(route) = request.extensions().get::<axum::extract::MatchedPath>() {
        return format!("{} {}", request.method(), route.as_str());
    }
    if media::is_grpc(request.headers()) { request.uri().path() } else { "unmatched" }.to_owned()
}

impl<S, B> Layer<S> for ServerLayer
where
    S: Service<Request<Replay>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
    B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
{
    type Service = Server;

    fn layer(&self, handlers: S) -> Server {
        let settings = Arc::new(self.clone());
        Server { inner: self.prepared.over(handlers), settings }
    }
}

/// The service of a [`ServerLayer`]. It is always ready.
#[derive(Clone, Debug)]
pub struct Server {
    inner: HttpService,
    settings: Arc<ServerLayer>,
}

impl<B> Service<Request<B>> for Server
where
    B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let ServerLayer { upstream, replay, buffer_limit, quotes_backends, .. } = &*self.settings;
        let (mut head, body) = request.into_parts();
        let is_grpc = media::is_grpc(&head.headers);
        let run = match self.settings.run_for(&mut head) {
            Ok(run) => run,
            Err(failure) => return Box::pin(std::future::ready(Ok(explain(failure, is_grpc)))),
        };
        if let Some(limit) = buffer_limit {
            head.extensions.insert(limit.clone());
        }
        let bodiless = Request::from_parts(head, Replay::default());
        let replay = match upstream.effect.get(&bodiless) {
            _ if !is_grpc => *replay,
            Effect::Once => replay.limit(0),
            // Only a method declared safe to repeat is known not to be a stream, and worth a wait.
            _ => replay.patience(Duration::from_secs(10)),
        };
        #[cfg(feature = "tonic")]
        let bounded = crate::wire::grpc_timeout::bounded_run(bodiless.headers());
        #[cfg(not(feature = "tonic"))]
        let bounded: Option<Run> = None;

        let mut service = RespondLayer::new().layer(replay.layer(self.inner.clone()));
        // A handler that streams its answer makes its calls while the body is polled.
        let in_run = |response: Response<Body>| {
            response.map(|body| Run::current().into_iter().fold(body, Body::in_run))
        };
        let response = service.call(bodiless.map(|_| body)).map_ok(in_run);
        let response = SERVER_QUOTES.scope(*quotes_backends, response);
        match bounded {
            Some(bounded) => Box::pin(run.scope(bounded.scope(response))),
            None => Box::pin(run.scope(response)),
        }
    }
}
