//! Makes request bodies cloneable, so that they can be retried and sent to a backup.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::future::BoxFuture;
use http::{HeaderMap, Request};
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_belay::{Delivery, Failure, Kind};

use crate::{Body, media};

/// A request body that can be cloned.
///
/// Either it is held whole, and every clone sends the same bytes, or it was too large or too slow
/// to hold, and the first clone to be read sends it once, intact.
#[derive(Default)]
pub struct Replay {
    data: Bytes,
    trailers: Option<HeaderMap>,
    shared: Option<Arc<Unheld>>,
    taken: Option<(Body, DropGuard)>,
}

struct Unheld {
    /// Until a clone takes it.
    body: Mutex<Option<Body>>,
    released: CancellationToken,
}

impl Replay {
    /// The bytes, if the body is held whole.
    pub fn bytes(&self) -> Option<&Bytes> {
        self.shared.is_none().then_some(&self.data)
    }

    /// Whether this body has been read, and cannot be again.
    pub(crate) fn is_spent(&self) -> bool {
        self.unread().is_some_and(|body| body.is_none())
    }

    /// Waits until whoever reads a body that is not held has finished with it.
    pub(crate) async fn released(&self) {
        if let Some(unheld) = &self.shared {
            unheld.released.cancelled().await;
        }
    }

    fn unread(&self) -> Option<MutexGuard<'_, Option<Body>>> {
        Some(self.shared.as_ref()?.body.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl<T: Into<Bytes>> From<T> for Replay {
    fn from(bytes: T) -> Self {
        Self { data: bytes.into(), ..Self::default() }
    }
}

impl Clone for Replay {
    fn clone(&self) -> Self {
        let Self { data, trailers, shared, .. } = self;
        Self { data: data.clone(), trailers: trailers.clone(), shared: shared.clone(), taken: None }
    }
}

impl http_body::Body for Replay {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        if self.shared.is_none() {
            let data = Some(std::mem::take(&mut self.data)).filter(|data| !data.is_empty());
            let frame = data.map(Frame::data).or_else(|| self.trailers.take().map(Frame::trailers));
            return Poll::Ready(frame.map(Ok));
        }
        if self.taken.is_none() {
            let body = self.unread().and_then(|mut body| body.take());
            self.taken = body.zip(self.shared.as_ref().map(|it| it.released.clone().drop_guard()));
        }
        match &mut self.taken {
            Some((body, _)) => {
                let frame = std::task::ready!(Pin::new(body).poll_frame(cx));
                if !matches!(&frame, Some(Ok(frame)) if frame.is_data()) {
                    self.shared.iter().for_each(|unheld| unheld.released.cancel());
                }
                Poll::Ready(frame).map_err(unreadable)
            }
            None => Poll::Ready(Some(Err(unreadable("it has been sent already")))),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.shared.is_none() && self.data.is_empty() && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match (&self.taken, self.unread()) {
            (Some((body, _)), _) => body.size_hint(),
            (None, Some(body)) => body.as_ref().map(Body::size_hint).unwrap_or_default(),
            // With a known length, HTTP/1.1 has nowhere to put trailers.
            (None, None) if self.trailers.is_some() => SizeHint::new(),
            (None, None) => SizeHint::with_exact(self.data.len() as u64),
        }
    }
}

impl fmt::Debug for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay").field("held", &self.bytes().map(Bytes::len)).finish()
    }
}

/// The caller's own body failed, which says nothing against the backend.
fn unreadable(cause: impl Into<BoxError>) -> Failure {
    Failure::new(Kind::InvalidRequest)
        .with_message("the request's body could not be read")
        .with_source(cause)
        .with_delivery(Delivery::PossiblyExecuted)
}

/// Counts a call's requests across every backend. It travels in the request's extensions.
#[derive(Clone, Default)]
pub(crate) struct Sends(Arc<AtomicU32>);

impl Sends {
    pub(crate) fn count_one(&self) -> u32 {
        self.0.fetch_add(1, Ordering::Relaxed).saturating_add(1)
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

    pub(crate) async fn hold(self, request: Request<Body>) -> Result<Request<Replay>, Failure> {
        let (mut head, mut body) = request.into_parts();
        head.extensions.insert(Sends::default());
        let is_grpc = media::is_grpc(&head.headers);
        let patience = self.patience.unwrap_or(Duration::from_secs(if is_grpc { 0 } else { 10 }));

        let length = body.size_hint().exact();
        let (mut data, mut trailers) = (BytesMut::new(), None);
        let read = async {
            while data.len() as u64 + body.size_hint().lower() <= self.limit as u64 {
                match body.frame().await.transpose()?.map(Frame::into_data) {
                    Some(Ok(chunk)) => data.extend_from_slice(&chunk),
                    Some(Err(frame)) => trailers = frame.into_trailers().ok(),
                    None => return Ok(true),
                }
                if is_grpc && has_second_message(&data) {
                    break;
                }
            }
            Ok::<_, Failure>(false)
        };
        let whole = timeout(patience, read).await.unwrap_or(Ok(false));
        let whole = whole.map_err(|cause| unreadable(cause).with_delivery(Delivery::NotSent))?;

        let data = data.freeze();
        if whole {
            return Ok(Request::from_parts(head, Replay { trailers, ..data.into() }));
        }
        let read = [(!data.is_empty()).then(|| Frame::data(data)), trailers.map(Frame::trailers)];
        let body = Body::after(read.into_iter().flatten().collect(), body).with_length(length);
        let shared = Some(Arc::new(Unheld {
            body: Mutex::new(Some(body)),
            released: CancellationToken::new(),
        }));
        Ok(Request::from_parts(head, Replay { shared, ..Replay::default() }))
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
        let inner = self.inner.clone().map_err(crate::transport::failure);
        let held = self.layer.hold(request.map(Body::new));
        Box::pin(async move { inner.oneshot(held.await?).await })
    }
}
