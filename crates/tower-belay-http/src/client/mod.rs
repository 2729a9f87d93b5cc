//! The client edge: endpoints, upstreams and the client layer.

pub(crate) mod addressed;
mod credential;
mod doubts;
mod endpoint;
mod flaws;
mod gemini;
mod holder;
mod json;
mod key_home;
pub(crate) mod known_keys;
pub(crate) mod location;
pub(crate) mod passed_headers;
mod pieces;
pub(crate) mod prepared;
#[cfg(feature = "translate")]
mod recall;
#[cfg(feature = "reqwest")]
pub(crate) mod reqwest;
#[cfg(feature = "repair")]
mod rescue;
mod result_home;
#[cfg(feature = "translate")]
mod resuming;
#[cfg(feature = "translate")]
mod roster;
pub(crate) mod slash;
#[cfg(feature = "translate")]
mod translating;
#[cfg(feature = "translate")]
mod unstored;
pub(crate) mod upstream;
mod url;

use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_belay::breaker::BreakerHandle;
use tower_belay::{Events, Failure, FallbackLayer, Kinds, Outcome, Quality};

pub use self::doubts::{DoubtLayer, Doubts};
pub use self::endpoint::Endpoint;
use self::flaws::Flaws;
use self::holder::Holders;
pub use self::json::JsonClient;
use self::key_home::KeyHomes;
pub use self::pieces::{Piece, Pieces};
use self::prepared::{Prepared, ServedBy};
#[cfg(feature = "reqwest")]
pub use self::reqwest::Reqwest;
use self::result_home::Backups;
#[cfg(feature = "translate")]
pub use self::translating::{Translate, TranslateLayer};
pub use self::upstream::{HttpStack, Upstream};
use crate::wire::{Body, BufferLimit, HttpService, Replay, ReplayLayer, Replaying};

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
/// let openai = Endpoint::new("https://api.openai.com/v1")?.model("gpt-5.4").key("sk-...")?;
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
    holders: Holders,
    key_homes: KeyHomes,
    backups: Backups,
    flaws: Flaws,
    buffer_limit: Option<BufferLimit>,
    is_for_model: bool,
    #[cfg(feature = "translate")]
    across: resuming::Settings,
    #[cfg(feature = "repair")]
    rescue: rescue::Rescue,
    #[cfg(feature = "repair")]
    first: tower_belay::Backend,
}

impl ClientLayer {
    /// Starts with the backend that the wrapped transport will serve. Its effect is the chain's.
    pub fn new(primary: Upstream) -> Self {
        let fallback = FallbackLayer::new(primary.effect.clone(), primary.backend.clone())
            .events(primary.events.clone());
        #[cfg(feature = "translate")]
        let across = resuming::Settings::new(&primary);
        #[cfg(feature = "repair")]
        let first = primary.backend.clone();
        let key_homes = KeyHomes::new(&primary);
        let (is_for_model, primary) = (primary.dialect.is_model(), primary.prepare());
        Self {
            is_for_model,
            #[cfg(feature = "translate")]
            across: across.with(&primary),
            #[cfg(feature = "repair")]
            rescue: rescue::Rescue::default(),
            #[cfg(feature = "repair")]
            first,
            replay: ReplayLayer::new(),
            fallback,
            breakers: primary.breakers().collect(),
            holders: Holders::default().with(&primary),
            key_homes: key_homes.with(&primary),
            backups: Backups::default(),
            flaws: Flaws::none(primary.name.clone()),
            buffer_limit: None,
            primary,
        }
    }

    /// Adds the next backend to try, and the transport that reaches it. Its answers are labelled
    /// degraded, unless it has a [quality](Upstream::quality) of its own.
    #[must_use]
    pub fn then<S, B>(mut self, backup: Upstream, transport: S) -> Self
    where
        S: Service<Request<Replay>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + Sync + 'static,
        B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        let (backend, backup) =
            (backup.backend.clone().quality_or(Quality::Degraded), backup.prepare());
        self.flaws.last = backup.name.clone();
        self.breakers.extend(backup.breakers());
        self.holders = self.holders.with(&backup);
        self.key_homes = self.key_homes.with(&backup);
        if !self.is_for_model {
            self.backups = self.backups.with(&backup);
        }
        #[cfg(feature = "translate")]
        {
            self.across = self.across.with(&backup);
        }
        let backup = backup.over(transport);
        #[cfg(feature = "repair")]
        let backup =
            if self.is_for_model { rescue::around_backend(&backend, backup) } else { backup };
        self.fallback(|chain| chain.then(backend, backup))
    }

    /// Also falls back on `kinds`, even from a 200 that has one of them as its [flaw](crate::Report::flaw).
    /// The last backend's flawed answer is passed on, as that is better than none.
    #[must_use]
    pub fn also_on(mut self, kinds: impl Into<Kinds>) -> Self {
        let kinds = kinds.into();
        self.flaws.add(kinds);
        self.fallback(|chain| chain.also_on(kinds))
    }

    /// Changes the chain, to add a default or to fall back on more kinds.
    #[must_use]
    pub fn fallback(self, change: impl FnOnce(HttpFallback) -> HttpFallback) -> Self {
        Self { fallback: change(self.fallback), ..self }
    }

    /// Says where the chain reports. Default: where its primary does.
    #[must_use]
    pub fn events(self, events: Events) -> Self {
        let events = if self.is_for_model { events.for_model() } else { events };
        Self {
            #[cfg(feature = "translate")]
            across: resuming::Settings { events: events.clone(), ..self.across },
            fallback: self.fallback.events(events),
            ..self
        }
    }

    /// Finishes a live stream of chat, messages or Responses that is cut or stalls, from the same or the next backend.
    ///
    /// A backend with [`prefill`](Endpoint::prefill) continues the text. Any other is asked afresh,
    /// and is used only if it repeats what was delivered. Tool calls are held until the answer's end.
    /// A stream is joined twice at most, and every attempt is charged.
    #[cfg(feature = "translate")]
    #[must_use]
    pub fn resume(mut self) -> Self {
        self.across.resumes = true;
        self
    }

    /// Like [`resume`](Self::resume), but a backend with no prefill is shown the partial answer, and
    /// then `prompt` as the user's turn. What it repeats is trimmed.
    #[cfg(feature = "translate")]
    #[must_use]
    pub fn resume_prompt(mut self, prompt: impl Into<Arc<str>>) -> Self {
        self.across.prompt = Some(prompt.into());
        self.resume()
    }

    /// Tells this client's idempotency keys from those of others that share its
    /// [`StoredIds`](crate::StoredIds), whatever becomes of its backends. Default: its primary's name.
    #[must_use]
    pub fn keys_under(mut self, name: impl Into<Arc<str>>) -> Self {
        self.key_homes.scope = name.into();
        self
    }

    /// Replaces the limits on holding request bodies.
    #[must_use]
    pub fn replay(self, replay: ReplayLayer) -> Self {
        Self { replay, ..self }
    }

    /// Counts the request and response bodies that it holds against `limit`, or against one in a
    /// request's extensions. Default: no limit.
    #[must_use]
    pub fn buffer_limit(self, limit: &BufferLimit) -> Self {
        Self { buffer_limit: Some(limit.clone()), ..self }
    }

    /// Each backend's breaker, in order. A pool has one for each member.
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
        let holders = Arc::new(self.holders.clone());
        let chain = self.fallback.clone().skip(holder::skip);
        #[cfg(feature = "translate")]
        let chain = chain.skip(roster::skip).skip_when_due(roster::skip_when_due);
        let primary = self.primary.over(transport);
        #[cfg(feature = "repair")]
        let (chain, primary) = match self.is_for_model && self.rescue.has_last_word() {
            true => (
                chain.events(
                    self.across.events.clone().except(tower_belay::event::What::Unanswered),
                ),
                rescue::around_backend(&self.first, primary),
            ),
            false => (chain, primary),
        };
        let chain = chain.layer(primary);
        let locate = {
            let (holders, flaws) = (holders.clone(), self.flaws.clone());
            #[cfg(feature = "translate")]
            let roster = self.across.roster.clone();
            move |mut request| {
                flaws.label(&mut request);
                crate::model::note_stream(&request);
                #[cfg(feature = "translate")]
                roster.screen(&mut request);
                holders.clone().locate(request)
            }
        };
        let chain = self.backups.around(HttpService::new(chain.map_response(labelled)));
        let chain = self.key_homes.around(chain);
        let chain = HttpService::new(chain.filter_async(locate).map_err(Failure::from));
        #[cfg(feature = "translate")]
        let chain = self.across.resuming(chain);
        #[cfg(feature = "repair")]
        let chain = match self.is_for_model {
            true => self.rescue.around(chain, &self.across.effect, &self.across.events),
            false => chain,
        };
        #[cfg(feature = "translate")]
        let chain = self.across.recalling(chain);
        Client {
            inner: self.replay.layer(chain),
            holders,
            buffer_limit: self.buffer_limit.clone(),
            #[cfg(feature = "repair")]
            is_rescued: self.rescue.mends(),
        }
    }
}

/// Moves an answer's provenance into its extensions.
pub(crate) fn labelled(mut outcome: Outcome<Response<Body>>) -> Response<Body> {
    if let Some(ServedBy(member)) = outcome.value.extensions_mut().remove() {
        outcome.provenance = outcome.provenance.with_source(member);
    }
    outcome.value.extensions_mut().insert(outcome.provenance);
    outcome.value
}

/// A protected HTTP client. It is always ready, and clones share its breakers.
///
/// A response has its [`Provenance`](tower_belay::Provenance) and [`Report`](crate::Report) in its
/// extensions. An error status is a [`Failure`]; [`Reply::of`](crate::Reply::of) gives what the
/// provider sent, and a [`RespondLayer`](crate::RespondLayer) turns that back into a response.
#[derive(Clone, Debug)]
pub struct Client {
    inner: Replaying<HttpService>,
    holders: Arc<Holders>,
    buffer_limit: Option<BufferLimit>,
    #[cfg(feature = "repair")]
    is_rescued: bool,
}

impl Client {
    /// Whether one of its backends is remembered to have stored the response, conversation or file `id`.
    pub fn has_stored(&self, id: &str) -> bool {
        self.holders.has(id)
    }

    /// Sends a request.
    pub fn send<B>(
        &self,
        mut request: Request<B>,
    ) -> BoxFuture<'static, Result<Response<Body>, Failure>>
    where
        B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        if let Some(limit) = &self.buffer_limit {
            request.extensions_mut().get_or_insert_with(|| limit.clone());
        }
        self.inner.clone().send(request)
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
