//! The layer that translates for one backend.

mod response;

use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::{self, BoxFuture};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, Response, Uri};
use tower::{Layer, Service};
use tower_belay::{Delivery, Failure, Kind};

use super::endpoint::NeedsUsage;
use crate::dialect::Dialect;
use crate::inspect::Ceiling;
use crate::model::Dropped;
use crate::translate::request::{self, Translated};
use crate::translate::{ModelApi, Quirks, Target, Unsupported, digest, reasoning};
use crate::wire::json::Json;
use crate::wire::{Body, Buffer, BufferLimit, Replay};

/// Lets a backend that speaks chat completions serve Anthropic's messages, or the reverse.
///
/// [`Endpoint::speaks`](crate::Endpoint::speaks) puts it in an [`Upstream`](crate::Upstream). In a
/// stack of your own, it goes above the endpoint and the [`InspectLayer`](crate::InspectLayer), so
/// that a reply is judged in the backend's own format.
///
/// A hint that the backend has no place for is left out, and named in
/// [`Report::dropped`](crate::Report::dropped). A request that it cannot honour fails unsent, as
/// `InvalidRequest`. A [`ClientLayer`](crate::ClientLayer) skips the backend instead.
///
/// - **Readiness** is the inner service's.
/// - **Cloning** is not needed.
/// - **Cancellation** is the inner service's.
/// - **Cost** is a copy of the request. A stream holds only its unfinished tool calls.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TranslateLayer {
    pub(crate) target: Arc<Target>,
}

/// In a request's extensions, it says that its last turn is to be continued.
#[derive(Clone, Copy)]
pub(super) struct IsPrefill;

impl TranslateLayer {
    /// For a backend of this `dialect`. It translates nothing until it is told what that [speaks](Self::speaks).
    pub fn new(dialect: &Dialect) -> Self {
        Self::default().at(dialect, dialect.name())
    }

    /// Says which APIs the backend speaks. A request in one of them is not translated.
    #[must_use]
    pub fn speaks(self, apis: impl IntoIterator<Item = ModelApi>) -> Self {
        self.edit(|target| target.speaks = apis.into_iter().collect())
    }

    /// Says that the model can continue an assistant's turn.
    #[must_use]
    pub fn prefill(self) -> Self {
        self.edit(|target| target.takes_prefill = true)
    }

    /// Names a field that the model refuses, as its own API spells it, such as `temperature`.
    /// `tool_choice` stands for a forced choice, and `effort` and `strict` for those nested fields.
    #[must_use]
    pub fn refuses(self, field: impl Into<String>) -> Self {
        self.edit(|target| _ = target.refuses.insert(field.into()))
    }

    /// Sets a field in every translated request, such as `reasoning_effort` to `"none"`.
    #[must_use]
    pub fn sets(self, field: impl Into<String>, value: serde_json::Value) -> Self {
        self.edit(|target| _ = target.sets.insert(field.into(), value))
    }

    /// The model's ceiling, to which a higher `max_tokens` is lowered in translating. A budget adds no
    /// limit that is as high. Default: none.
    #[must_use]
    pub fn max_output_tokens(self, tokens: u64) -> Self {
        self.edit(|target| target.max_tokens = Some(tokens))
    }

    /// The `max_tokens` for a request that has none. Default: 4,096 for messages, which need one.
    #[must_use]
    pub fn default_output_tokens(self, tokens: u64) -> Self {
        self.edit(|target| target.default_output_tokens = Some(tokens))
    }

    pub(super) fn at(self, dialect: &Dialect, identity: &str) -> Self {
        let tag = format!("{:08x}", digest(identity) >> 32);
        self.edit(|target| (target.quirks, target.tag) = (Quirks::of(dialect), tag))
    }

    fn edit(mut self, change: impl FnOnce(&mut Target)) -> Self {
        change(Arc::make_mut(&mut self.target));
        self
    }

    /// `request` in the API that the backend speaks, if that is another.
    pub(super) fn translate(
        &self,
        request: &Request<Replay>,
    ) -> Result<Option<(ModelApi, Translated)>, Failure> {
        let unsent = |why: String| {
            Failure::new(Kind::InvalidRequest).with_message(why).with_delivery(Delivery::NotSent)
        };
        let refused = |why: Unsupported| unsent(why.to_string());
        let Some(to) = self.target.needs(request.uri().path()).map_err(refused)? else {
            return Ok(None);
        };
        let body = request.body().bytes().filter(|_| request.method() == Method::POST);
        let body = body.ok_or_else(|| {
            unsent("only a POST that is small enough to hold is translated".into())
        })?;
        Ok(Some((to, request::translate(body, to, &self.target).map_err(refused)?)))
    }

    /// Changes `request`, and says what to do with its answer.
    fn prepare(&self, request: &mut Request<Replay>) -> Result<response::Plan, Failure> {
        self.target.max_tokens.map(|most| request.extensions_mut().insert(Ceiling(most)));
        let mut plan = response::Plan { dropped: Dropped::default(), translation: None };
        let (asked_in, held) = (ModelApi::of_turn(request.uri().path()), request.body().bytes());
        let mut is_prefill = request.extensions().get::<IsPrefill>().is_some();
        let (api, mut body) = match (self.translate(request)?, asked_in.zip(held)) {
            (_, None) => return Ok(plan),
            (Some((to, translated)), Some((from, _))) => {
                (plan.dropped, plan.translation) =
                    (translated.dropped, Some((from, translated.context)));
                is_prefill = translated.is_prefill;
                readdress(request, to);
                (to, translated.body)
            }
            (None, Some((api, body))) => match reasoning::remove_foreign(api, body, &self.target) {
                Some((body, dropped)) => {
                    plan.dropped = dropped;
                    (api, body)
                }
                None if is_prefill => (api, body.to_vec()),
                None => return Ok(plan),
            },
        };
        if let Some(Ok(chat)) = (is_prefill && api == ModelApi::Chat).then(|| Json::parse(&body)) {
            body = self.target.quirks.ask_to_continue(chat);
        }
        let mut counted = Buffer::new(request.extensions().get().cloned());
        counted.try_extend(&body).then_some(()).ok_or_else(BufferLimit::exhausted)?;
        request.headers_mut().remove(CONTENT_LENGTH);
        *request.body_mut() = counted.take().into();
        Ok(plan)
    }
}

fn readdress(request: &mut Request<Replay>, to: ModelApi) {
    let mut uri = request.uri().clone().into_parts();
    uri.path_and_query = to.path().parse().ok();
    *request.uri_mut() = Uri::from_parts(uri).expect("only the path has changed");
    request.extensions_mut().insert(NeedsUsage);
    let headers = request.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.remove("anthropic-beta");
    headers.remove("anthropic-version");
    if to == ModelApi::Messages {
        headers.insert("anthropic-version", HeaderValue::from_static("2023-06-01"));
    }
}

impl<S> Layer<S> for TranslateLayer {
    type Service = Translate<S>;

    fn layer(&self, inner: S) -> Translate<S> {
        Translate { inner, layer: self.clone() }
    }
}

/// The service of a [`TranslateLayer`].
#[derive(Clone, Debug)]
pub struct Translate<S> {
    inner: S,
    layer: TranslateLayer,
}

impl<S> Service<Request<Replay>> for Translate<S>
where
    S: Service<Request<Replay>, Response = Response<Body>, Error = Failure, Future: Send + 'static>,
{
    type Response = Response<Body>;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Response<Body>, Failure>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<Replay>) -> Self::Future {
        match self.layer.prepare(&mut request) {
            Err(failure) => future::err(failure).boxed(),
            Ok(plan) if plan.is_empty() => self.inner.call(request).boxed(),
            Ok(plan) => self.inner.call(request).then(|result| plan.apply(result)).boxed(),
        }
    }
}
