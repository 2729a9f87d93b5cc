//! Reads a request's body into a [`Replay`].

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, BodyStream};
use tokio::time::{Instant, timeout, timeout_at};
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_belay::{Delivery, Failure, Kind};

use super::{Replay, unreadable};
use crate::wire::{Body, Buffer, BufferLimit, downcast, errors, media};

/// How long a request waits in all for room under a [`BufferLimit`].
const WAIT_FOR_ROOM: Duration = Duration::from_secs(2);
/// How long room is kept for the bytes that a body has announced. A slower one pays as it goes, so
/// that idle uploads cannot take up the limit.
const ROOM_IS_KEPT: Duration = Duration::from_secs(1);

/// Counts a call's requests across every backend. It travels in the request's extensions.
#[derive(Clone, Default)]
pub(crate) struct Sends(Arc<AtomicU32>);

impl Sends {
    pub(crate) fn count_one(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn so_far(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }
}

/// Turns any request body into a [`Replay`]. It goes above retry and fallback.
///
/// The service is always ready, and waits for the inner one once it has the body.
#[derive(Clone, Copy, Debug)]
pub struct ReplayLayer {
    limit: usize,
    patience: Option<Duration>,
}

impl Default for ReplayLayer {
    fn default() -> Self {
        Self { limit: 8 << 20, patience: None }
    }
}

impl ReplayLayer {
    /// Holds bodies of up to 8 MiB that arrive within 10 s.
    pub fn new() -> Self {
        Self::default()
    }

    /// The largest body to hold, in bytes. A larger one gets one intact attempt.
    #[must_use]
    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// How long to wait for a body's end. A slower one gets one intact attempt.
    ///
    /// For gRPC the default is zero, because a bidirectional stream may be waiting for a response.
    /// A tonic client's unary requests are ready at once; on a server they are not.
    #[must_use]
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..self }
    }

    async fn hold(self, request: Request<Body>) -> Result<Request<Replay>, Failure> {
        let (head, body) = request.into_parts();
        let is_grpc = media::is_grpc(&head.headers);
        let patience = self.patience.unwrap_or(Duration::from_secs(if is_grpc { 0 } else { 10 }));
        let length = body.size_hint().exact();
        let mut upload = Upload::new(body, head.extensions.get().cloned());
        let is_stream = |read: &[u8]| is_grpc && has_second_message(read);
        let body = match timeout(patience, upload.read(self.limit, is_stream)).await {
            Ok(Ok(Some(whole))) => whole,
            Ok(Err(failure)) => return Err(failure),
            Ok(Ok(None)) | Err(_) => Replay::once(upload.into_body().with_length(length)),
        };
        Ok(Request::from_parts(head, body))
    }
}

impl BufferLimit {
    /// Reads a whole request body of up to `largest` bytes, for a server that has to look at it
    /// before it chooses a client. A [`ReplayLayer`] takes the result as it is.
    ///
    /// It fails as `ContextOverflow` if the body is larger, and as `Overloaded` if there is no room.
    pub async fn read<B>(&self, body: B, largest: usize) -> Result<Replay, Failure>
    where
        B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        let mut upload = Upload::new(Body::new(body), Some(self.clone()));
        let failure = match upload.read(largest, |_| false).await {
            Ok(Some(whole)) => return Ok(whole),
            Ok(None) => Failure::new(Kind::ContextOverflow)
                .with_message(format!("the body is over {largest} bytes")),
            Err(failure) => failure,
        };
        if failure.kind() == Kind::Overloaded {
            // Most clients read no reply until they have sent everything.
            upload.discard(largest).await;
        }
        Err(failure.with_delivery(Delivery::NotSent))
    }
}

/// A body that is being read. Reading can be stopped at any moment, and loses nothing.
struct Upload {
    read: Buffer,
    /// A chunk that is waiting for room.
    next: Bytes,
    trailers: Option<HeaderMap>,
    rest: Body,
}

impl Upload {
    fn new(rest: Body, limit: Option<BufferLimit>) -> Self {
        Self { read: Buffer::new(limit), next: Bytes::new(), trailers: None, rest }
    }

    /// The whole body, or `None` if it is over `largest` or `is_stream`.
    async fn read(
        &mut self,
        largest: usize,
        is_stream: impl Fn(&[u8]) -> bool,
    ) -> Result<Option<Replay>, Failure> {
        let (length, mut patience) = (self.rest.size_hint().exact(), WAIT_FOR_ROOM);
        if length.is_some_and(|length| length > largest as u64) {
            return Ok(None);
        }
        self.read.expect(length);
        let mut room_ends = None;
        loop {
            let frame = match room_ends.filter(|_| !self.rest.is_end_stream()) {
                Some(end) => match timeout_at(end, self.rest.frame()).await {
                    Ok(frame) => frame,
                    Err(_) => {
                        self.read.stop_expecting();
                        room_ends = None;
                        continue;
                    }
                },
                None => self.rest.frame().await,
            };
            let unsent = |cause| unreadable(cause).with_delivery(Delivery::NotSent);
            match frame.transpose().map_err(unsent)?.map(Frame::into_data) {
                Some(Ok(chunk)) => self.next = chunk,
                Some(Err(frame)) => self.trailers = frame.into_trailers().ok(),
                None => return Ok(Some(Replay::whole(self.read.take(), self.trailers.take()))),
            }
            if self.read.len() + self.next.len() > largest {
                return Ok(None);
            }
            let is_first = self.read.is_empty();
            if is_first
                && length == Some(self.next.len() as u64)
                && !is_stream(&self.next)
                && let Some(whole) = self.read.try_adopt(&self.next)
            {
                return Ok(Some(whole.into()));
            }
            if !self.read.extend_within(&self.next, &mut patience).await {
                return Err(BufferLimit::exhausted());
            }
            self.next = Bytes::new();
            if is_stream(self.read.as_slice()) {
                return Ok(None);
            }
            if is_first && length.is_some_and(|length| length > self.read.len() as u64) {
                room_ends = Some(Instant::now() + ROOM_IS_KEPT);
            }
        }
    }

    fn into_body(mut self) -> Body {
        let trailers = stream::iter(self.trailers.map(|it| Ok(Frame::trailers(it))));
        let rest = Body::from_frames(trailers.chain(BodyStream::new(self.rest)));
        rest.after(self.next).after(self.read.take())
    }

    async fn discard(self, mut most: usize) {
        let Self { mut rest, read, next, .. } = self;
        drop((read, next));
        while let Some(Ok(frame)) = rest.frame().await
            && let Some(left) = most.checked_sub(frame.data_ref().map_or(0, Bytes::len))
        {
            most = left;
        }
    }
}

/// A gRPC message is a flag, four bytes of length, and then that many bytes.
fn has_second_message(data: &[u8]) -> bool {
    let Some(([_, length @ ..], rest)) = data.split_first_chunk::<5>() else { return false };
    rest.len() as u64 > u64::from(u32::from_be_bytes(*length))
}

impl<S> Layer<S> for ReplayLayer {
    type Service = Replaying<S>;

    fn layer(&self, inner: S) -> Replaying<S> {
        Replaying { inner, layer: *self }
    }
}

/// The service of a [`ReplayLayer`].
#[derive(Clone, Debug)]
pub struct Replaying<S> {
    inner: S,
    layer: ReplayLayer,
}

impl<S> Replaying<S> {
    /// Like `call`, for a service that need not be kept.
    pub(crate) fn send<B>(
        self,
        request: Request<B>,
    ) -> BoxFuture<'static, Result<S::Response, Failure>>
    where
        S: Service<Request<Replay>, Error: Into<BoxError>, Future: Send> + Send + 'static,
        B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        let (inner, (mut head, body)) = (self.inner.map_err(errors::failure), request.into_parts());
        head.extensions.insert(Sends::default());
        let body = match downcast::<Replay, _>(body) {
            Ok(body) if body.original().is_some() => {
                return Box::pin(inner.oneshot(Request::from_parts(head, body)));
            }
            Ok(unheld) => Body::new(unheld),
            Err(other) => Body::new(other),
        };
        let held = self.layer.hold(Request::from_parts(head, body));
        Box::pin(async move { inner.oneshot(held.await?).await })
    }
}

impl<S, B> Service<Request<B>> for Replaying<S>
where
    S: Service<Request<Replay>, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
{
    type Response = S::Response;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<S::Response, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        self.clone().send(request)
    }
}
