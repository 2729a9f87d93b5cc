//! Refuses a request that its caller has sent before, if that one may have had its effect.

mod identity;
mod ledger;
mod redirected;
mod streaming;

use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use http::{Request, Response};
use tower::{Layer, Service, ServiceExt};
use tower_belay::{Effect, EffectOf, Failure, Stop};

use self::identity::{Identity, Mark};
use self::ledger::{Ledger, Sending};
use self::redirected::Redirected;
use self::streaming::{Streaming, whole_if_short};
use crate::dialect::Dialect;
use crate::model::records::{Record, Records, digest};
use crate::model::{self, Owner, run_of};
use crate::wire::{Body, Replay};

/// Keeps a relay's callers from repeating a side effect that is in doubt. Clones share what they know.
///
/// A `Once` request is known by its [`Owner`], method, URL and body, and by its header `x-belay-run`
/// or its `Idempotency-Key`. For a day after it has ended in doubt, or its caller has left it in
/// flight, the same request is refused as in doubt. A run may send equal requests side by side.
/// A request is also in doubt if its run follows its redirect, and that fails.
///
/// A request that has a key, or that OpenAI's or Anthropic's SDK marks as a retry, is also
/// refused if the same one is under way or has succeeded in the last hour. An SDK's retry needs neither header.
#[derive(Clone)]
pub struct DoubtLayer {
    effect: EffectOf<Request<Replay>>,
    records: Option<Arc<dyn Records>>,
    /// Tells its requests from another layer's in the records.
    name: Arc<str>,
    ledger: Arc<Ledger>,
    redirected: Arc<Redirected>,
}

impl DoubtLayer {
    /// Each request's method and `Idempotency-Key` say whether it is `Once`.
    pub fn new() -> Self {
        Self::for_dialect(Dialect::http())
    }

    /// For requests to a model, whose bodies say whether they are `Once`, as that of a background job does.
    pub fn for_models() -> Self {
        Self::for_dialect(Dialect::compatible())
    }

    fn for_dialect(dialect: Dialect) -> Self {
        let effect = move |request: &Request<Replay>| model::effect(&dialect, request);
        Self {
            effect: effect.into(),
            records: None,
            name: Arc::default(),
            ledger: Arc::default(),
            redirected: Arc::default(),
        }
    }

    /// Says what every request's effect is, as [`Upstream::effect`](crate::Upstream::effect) does.
    #[must_use]
    pub fn effect(self, effect: Effect) -> Self {
        Self { effect: effect.into(), ..self }
    }

    /// Also writes each request to `records` before it is sent, so that its doubt outlasts the process.
    /// `name` tells its requests from those of other layers.
    #[must_use]
    pub fn kept_in(self, records: Arc<dyn Records>, name: &str) -> Self {
        Self { records: Some(records), name: name.into(), ..self }
    }

    /// `None` if `request` may be repeated, or nothing would show that it is.
    fn watch(&self, request: &Request<Replay>) -> Option<Watched> {
        let run = run_of(request);
        if let Some(earlier) = run.and_then(|run| self.redirected.take(request, run)) {
            let marks = vec![Mark::run(run?)];
            return Some(Watched { request: earlier, marks, run, has_run: true });
        }
        let marks = Vec::from_iter(Mark::all_of(request, run));
        (!marks.is_empty() && self.effect.get(request) == Effect::Once).then_some(())?;
        Some(Watched { request: Identity::of(request)?, marks, run, has_run: false })
    }

    async fn begin(&self, request: &Identity, marks: Vec<Mark>) -> Result<Sending, Failure> {
        let line = format!("{} {:?}\n", self.name, request.owner.as_ref().map(Owner::name));
        let entry = |mark| {
            let identity = request.with(&mark);
            let key = digest(&[line.as_bytes(), &identity.digest]);
            self.ledger.entry(identity, mark, Record::new(self.records.as_ref(), "doubt", key))
        };
        Sending::begin(marks.into_iter().map(entry).collect::<Result<_, _>>()?).await
    }

    async fn guard(self, watched: Watched, call: Answer) -> Result<Response<Body>, Failure> {
        let Watched { request, marks, run, has_run } = watched;
        let mut sending = match self.begin(&request, marks).await {
            Err(_) if has_run => return call.await,
            begun => begun?,
        };
        sending.is_in_doubt = has_run.then_some(true);
        let reply = match sending.attempts.run(call.and_then(whole_if_short)).await {
            Ok(reply) => reply,
            Err(failure) if has_run || failure.is_in_doubt() => {
                sending.is_in_doubt = Some(true);
                return Err(failure.with_stop(Stop::OutcomeUnknown));
            }
            Err(failure) => {
                sending.settle().await;
                return Err(failure);
            }
        };
        sending.note_success();
        if let Some(run) = run {
            self.redirected.note(request, run, &reply);
        }
        if Streaming::is_needed_for(reply.body()) {
            return Ok(reply.map(|body| Streaming::around(body, sending)));
        }
        sending.settle().await;
        Ok(reply)
    }
}

type Answer = BoxFuture<'static, Result<Response<Body>, Failure>>;

struct Watched {
    request: Identity,
    marks: Vec<Mark>,
    run: Option<u64>,
    /// The call only follows that request's redirect, but its caller will take any failure for that request's.
    has_run: bool,
}

impl Default for DoubtLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl std::fmt::Debug for DoubtLayer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DoubtLayer").field("name", &self.name).finish_non_exhaustive()
    }
}

impl<S> Layer<S> for DoubtLayer {
    type Service = Doubts<S>;

    fn layer(&self, inner: S) -> Doubts<S> {
        Doubts { inner, layer: self.clone() }
    }
}

/// The service of a [`DoubtLayer`]. It is always ready, and waits for the inner one in its future.
#[derive(Clone, Debug)]
pub struct Doubts<S> {
    inner: S,
    layer: DoubtLayer,
}

impl<S> Doubts<S> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }
}

impl<S> Service<Request<Replay>> for Doubts<S>
where
    S: Service<Request<Replay>, Response = Response<Body>, Error = Failure, Future: Send>
        + Clone
        + Send
        + 'static,
{
    type Response = S::Response;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<S::Response, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Replay>) -> Self::Future {
        let watched = self.layer.watch(&request);
        let call = self.inner.clone().oneshot(request).boxed();
        match watched {
            Some(watched) => self.layer.clone().guard(watched, call).boxed(),
            None => call,
        }
    }
}
