//! Refuses a request that its run has sent before, if that one may have had its effect.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use hashlink::LruCache;
use http::{HeaderMap, Request, Response};
use http_body::{Frame, SizeHint};
use memchr::memmem;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tower::{Layer, Service, ServiceExt};
use tower_belay::{Attempts, Delivery, Effect, Events, Failure, Kind, Stop};

use crate::dialect::Dialect;
use crate::model::records::{self, Records, in_background};
use crate::model::{self, Owner, run_of};
use crate::wire::{Body, Replay, lock, media};

const REMEMBERED_FOR: Duration = Duration::from_hours(24);
const MOST_FOR_AN_OWNER: usize = 100_000;
const MOST_PARTS: usize = 10_000;

/// Equal requests that are meant to run side by side arrive within this time.
const TOGETHER: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Doubt {
    /// When the request came to be in doubt. It is locked while its record is read or written.
    since: tokio::sync::Mutex<Option<Instant>>,
    /// When each of the equal requests that are under way began.
    under_way: watch::Sender<Vec<Instant>>,
}

/// The requests whose latest try succeeded. A reply can still be lost on its way to the caller.
struct Answered(Mutex<LruCache<(Option<Owner>, [u8; 16]), ()>>);

impl Default for Answered {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(10_000)))
    }
}

type Requests = HashMap<[u8; 16], Arc<Doubt>>;

/// Keeps a relay's callers from repeating a side effect that is in doubt. Clones share what they know.
///
/// A `Once` request that has the header `x-belay-run`, or else an `Idempotency-Key`, is known by that, its [`Owner`], method, URL and
/// body. For a day after it has ended in doubt, or its caller has left it under way, the same request
/// is refused as in doubt. While it is being sent, the same request waits a second at most, and then runs beside it.
/// An official SDK's own retry of a request that succeeded is refused too.
#[derive(Clone, Default)]
pub struct DoubtLayer {
    /// With the name that tells its requests from another layer's there.
    records: Option<(Arc<dyn Records>, Arc<str>)>,
    effect: Option<Effect>,
    model: Option<Dialect>,
    owners: Arc<Mutex<HashMap<Option<Owner>, Requests>>>,
    answered: Arc<Answered>,
}

impl DoubtLayer {
    /// Each request's method and `Idempotency-Key` say whether it is `Once`.
    pub fn new() -> Self {
        Self::default()
    }

    /// For requests to a model, whose bodies say whether they are `Once`, as that of a background job does.
    pub fn for_models() -> Self {
        Self { model: Some(Dialect::compatible()), ..Self::default() }
    }

    /// Says what every request's effect is, as [`Upstream::effect`](crate::Upstream::effect) does.
    #[must_use]
    pub fn effect(self, effect: Effect) -> Self {
        Self { effect: Some(effect), ..self }
    }

    /// Also writes each request to `records` before it is sent, so that its doubt outlasts the process.
    /// `name` tells its requests from those of other layers.
    #[must_use]
    pub fn kept_in(self, records: Arc<dyn Records>, name: &str) -> Self {
        Self { records: Some((records, name.into())), ..self }
    }

    fn entry(&self, request: &Request<Replay>) -> Result<Option<Entry>, Failure> {
        let effect = || match (&self.effect, &self.model) {
            (Some(effect), _) => effect.clone(),
            (None, Some(dialect)) => model::effect(dialect, request),
            (None, None) => Dialect::http().effect(request),
        };
        let by_key = || request.headers().get("idempotency-key").filter(|it| !it.is_empty());
        let run = run_of(request).map(|it| it.to_string());
        let run =
            run.or_else(|| Some(format!("{:?}", by_key()?))).filter(|_| effect() == Effect::Once);
        let Some((run, body)) = run.zip(request.body().bytes()) else { return Ok(None) };
        let line = format!("{run} {} {}\n", request.method(), request.uri());
        let key =
            records::digest(&[&[line.as_bytes()], &*parts_of(request.headers(), body)].concat());

        let (owner, mut owners) =
            (request.extensions().get::<Owner>().cloned(), lock(&self.owners));
        let requests = owners.entry(owner.clone()).or_default();
        if requests.len() >= MOST_FOR_AN_OWNER {
            requests.retain(|_, it| !is_idle(it, 1));
        }
        if requests.len() >= MOST_FOR_AN_OWNER {
            let full =
                Failure::new(Kind::Overloaded).with_message("too many requests are in doubt");
            return Err(full.with_delivery(Delivery::NotSent));
        }
        let doubt = requests.entry(key).or_default().clone();
        let is_retry = request.headers().get("x-stainless-retry-count").is_some_and(|it| it != "0");
        Ok(Some(Entry { layer: self.clone(), owner, key, doubt, is_retry }))
    }
}

impl std::fmt::Debug for DoubtLayer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DoubtLayer").field("effect", &self.effect).finish_non_exhaustive()
    }
}

/// The body without its multipart boundary, which a client draws afresh for each try.
fn parts_of<'a>(headers: &HeaderMap, body: &'a [u8]) -> Vec<&'a [u8]> {
    let Some(boundary) = media::boundary(headers) else { return vec![body] };
    let mut start = 0;
    let ends = memmem::find_iter(body, boundary).take(MOST_PARTS).chain([body.len()]);
    ends.map(|end| &body[std::mem::replace(&mut start, end + boundary.len())..end]).collect()
}

/// Whether there is nothing to remember, and nobody but so many `holders` is using it.
fn is_idle(doubt: &Arc<Doubt>, holders: usize) -> bool {
    Arc::strong_count(doubt) == holders
        && doubt.since.try_lock().is_ok_and(|since| !is_recent(*since))
}

fn is_recent(since: Option<Instant>) -> bool {
    since.is_some_and(|it| it.elapsed() < REMEMBERED_FOR)
}

struct Entry {
    layer: DoubtLayer,
    owner: Option<Owner>,
    key: [u8; 16],
    doubt: Arc<Doubt>,
    /// An official SDK says that it has had no answer to this request.
    is_retry: bool,
}

impl Entry {
    async fn begin(self) -> Result<Sending, Failure> {
        let (doubt, record) = (self.doubt.clone(), self.record());
        // A caller's retry can arrive before the news that it has hung up on its first try.
        let age = doubt.under_way.borrow().first().map(Instant::elapsed).unwrap_or_default();
        _ = timeout(age.min(TOGETHER), doubt.under_way.subscribe().wait_for(Vec::is_empty)).await;

        let since = doubt.since.lock().await;
        let anothers = record.as_ref().filter(|_| doubt.under_way.borrow().is_empty());
        if is_recent(*since)
            || self.repeats_a_success()
            || OptionFuture::from(anothers.map(Record::exists)).await == Some(true)
        {
            let why = "this run has sent the same request before, and it may have had its effect, so it was not sent again";
            return Err(Failure::new(Kind::Unknown)
                .with_message(why)
                .with_stop(Stop::OutcomeUnknown));
        }
        doubt.under_way.send_modify(|it| it.push(Instant::now()));
        let attempts = Attempts::new(Effect::Repeatable, &Events::new());
        let sending = Sending { attempts, entry: Some(self), is_in_doubt: None };
        OptionFuture::from(record.map(|it| it.keep_for(REMEMBERED_FOR))).await;
        Ok(sending)
    }

    fn repeats_a_success(&self) -> bool {
        let (mut answered, key) = (lock(&self.layer.answered.0), (self.owner.clone(), self.key));
        if !self.is_retry {
            answered.remove(&key);
        }
        answered.contains_key(&key)
    }

    fn note_success(&self) {
        lock(&self.layer.answered.0).insert((self.owner.clone(), self.key), ());
    }

    async fn end(self, is_in_doubt: bool) {
        let mut since = self.doubt.since.lock().await;
        self.doubt.under_way.send_modify(|it| _ = it.pop());
        if is_in_doubt {
            *since = Some(Instant::now());
        }
        let is_settled = !is_recent(*since) && self.doubt.under_way.borrow().is_empty();
        let record = self.record().filter(|_| is_settled);
        OptionFuture::from(record.map(|it| it.keep_for(Duration::ZERO))).await;
    }

    fn record(&self) -> Option<Record> {
        let (records, name) = self.layer.records.clone()?;
        let line = format!("{name} {:?}\n", self.owner.as_ref().map(Owner::name));
        Some(Record {
            records,
            key: records::key("doubt", records::digest(&[line.as_bytes(), &self.key])),
        })
    }
}

/// A request's place in the records. While those cannot be reached, only memory guards it.
struct Record {
    records: Arc<dyn Records>,
    key: String,
}

impl Record {
    async fn exists(&self) -> bool {
        self.records
            .get(vec![self.key.clone()])
            .await
            .is_ok_and(|it| it.iter().any(Option::is_some))
    }

    fn keep_for(&self, time: Duration) -> BoxFuture<'static, ()> {
        self.records.set(self.key.clone(), String::new(), time).map(drop).boxed()
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let mut owners = lock(&self.layer.owners);
        owners
            .get_mut(&self.owner)
            .filter(|_| is_idle(&self.doubt, 2))
            .map(|it| it.remove(&self.key));
    }
}

/// A request that is being sent. If it is dropped so, its attempts say whether it may have run.
struct Sending {
    attempts: Attempts,
    entry: Option<Entry>,
    is_in_doubt: Option<bool>,
}

impl Drop for Sending {
    fn drop(&mut self) {
        let is_in_doubt = self.is_in_doubt.unwrap_or(!self.attempts.may_repeat());
        self.entry.take().into_iter().for_each(|it| in_background(it.end(is_in_doubt).boxed()));
    }
}

/// A reply whose request is in doubt, unless it comes to its end.
struct Streaming {
    body: Body,
    until_its_end: Option<Sending>,
}

impl http_body::Body for Streaming {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let is_cut = matches!(frame, Some(Err(_)));
        let data = frame.as_ref().and_then(|it| it.as_ref().ok()?.data_ref());
        let is_done = data.is_some_and(|it| it.trim_ascii_end().ends_with(b"data: [DONE]"));
        // Callers stop reading at that event, and servers at the length that was promised.
        let is_over = is_cut || is_done || self.body.size_hint().exact() == Some(0);
        if let Some(sending) = &mut self.until_its_end.take_if(|_| is_over) {
            sending.is_in_doubt = Some(is_cut);
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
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
        let (entry, call) = (self.layer.entry(&request), self.inner.clone().oneshot(request));
        Box::pin(async move {
            let Some(entry) = entry? else { return call.await };
            let mut sending = entry.begin().await?;
            let result = sending.attempts.run(call).await;
            sending.entry.iter().filter(|_| result.is_ok()).for_each(Entry::note_success);
            let is_streaming = result.as_ref().is_ok_and(|it| !it.body().is_whole());
            sending.is_in_doubt =
                Some(is_streaming || result.as_ref().is_err_and(Failure::is_in_doubt));
            if let Some(entry) = sending.entry.take_if(|_| sending.is_in_doubt == Some(false)) {
                entry.end(false).await;
            }
            Ok(result?.map(|body| match is_streaming {
                true => Body::new(Streaming { body, until_its_end: Some(sending) }),
                false => body,
            }))
        })
    }
}
