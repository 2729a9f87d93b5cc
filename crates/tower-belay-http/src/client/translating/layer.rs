//! The layer that translates for one backend.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::{self, BoxFuture};
use http::{Request, Response};
use tower::{Layer, Service};
use tower_belay::Failure;

use crate::conversation::ids::digest;
use crate::conversation::{ModelApi, Quirks, Target};
use crate::dialect::Dialect;
use crate::wire::{Body, Replay};

/// Lets a backend that speaks one of chat completions, Anthropic's messages and OpenAI's Responses
/// serve callers that speak another.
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
/// - **Cost** is a copy of the request. A stream holds its unfinished tool calls, and for a
///   Responses caller the whole answer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TranslateLayer {
    pub(crate) target: Arc<Target>,
    /// Its backend's name in a chain.
    pub(in crate::client) member: Option<Arc<str>>,
}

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
    /// It also takes `xhigh` and `max` for those efforts, `image` and `file` for those parts, and
    /// `later_system` for a system turn that is not the first.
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

    /// The `max_tokens` for a request that has none. Messages need one, and get 4,096 by default,
    /// or 32,000 for a Responses caller.
    #[must_use]
    pub fn default_output_tokens(self, tokens: u64) -> Self {
        self.edit(|target| target.default_output_tokens = Some(tokens))
    }

    pub(in crate::client) fn at(self, dialect: &Dialect, identity: &str) -> Self {
        let tag = format!("{:08x}", digest(identity) >> 32);
        self.edit(|target| (target.quirks, target.tag) = (Quirks::of(dialect), tag))
    }

    fn edit(mut self, change: impl FnOnce(&mut Target)) -> Self {
        change(Arc::make_mut(&mut self.target));
        self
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
