use std::fmt;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use futures_util::{Stream, StreamExt, stream};
use http_body::{Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use tower::BoxError;
use tower_belay::Failure;

use crate::transport;

/// The body of a response. A stream that fails after it has committed ends in a [`Failure`].
// The lock is never contended. It makes the body `Sync`, which reqwest asks for.
pub struct Body(Mutex<UnsyncBoxBody<Bytes, Failure>>);

impl Body {
    /// Wraps any body.
    pub fn new<B>(body: B) -> Self
    where
        B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        let to_bytes = |mut data: B::Data| data.copy_to_bytes(data.remaining());
        let (exact, ended) = (body.size_hint().exact(), body.is_end_stream());
        let body = body.map_frame(move |frame| frame.map_data(to_bytes));
        let body = Sized { body: body.map_err(transport::failure).boxed_unsync(), exact, ended };
        Self(Mutex::new(body.boxed_unsync()))
    }

    /// Reads to the end.
    pub async fn bytes(self) -> Result<Bytes, Failure> {
        Ok(self.collect().await?.to_bytes())
    }

    pub(crate) fn from_frames(
        frames: impl Stream<Item = Result<Frame<Bytes>, Failure>> + Send + 'static,
    ) -> Self {
        Self::new(StreamBody::new(frames.fuse()))
    }

    /// Puts frames that have been read back in front of the rest.
    pub(crate) fn after(frames: Vec<Frame<Bytes>>, rest: Self) -> Self {
        Self::from_frames(stream::iter(frames).map(Ok).chain(BodyStream::new(rest)))
    }

    /// Says how long the body is, so that a server need not chunk it.
    pub(crate) fn with_length(self, exact: Option<u64>) -> Self {
        let body = self.0.into_inner().unwrap_or_else(PoisonError::into_inner);
        Self(Mutex::new(Sized { body, exact, ended: false }.boxed_unsync()))
    }

    /// Polls the body inside `run`.
    #[cfg(any(feature = "axum", feature = "tonic"))]
    pub(crate) fn in_run(mut self, run: tower_belay::Run) -> Self {
        use http_body::Body as _;
        let (exact, ended) = (self.size_hint().exact(), self.is_end_stream());
        let frames = stream::poll_fn(move |cx| std::pin::pin!(run.scope(self.frame())).poll(cx));
        let body = StreamBody::new(frames).boxed_unsync();
        Self(Mutex::new(Sized { body, exact, ended }.boxed_unsync()))
    }

    fn peek<T>(&self, look: impl FnOnce(&UnsyncBoxBody<Bytes, Failure>) -> T) -> T {
        look(&self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        Pin::new(self.get_mut().0.get_mut().unwrap_or_else(PoisonError::into_inner)).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.peek(http_body::Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.peek(http_body::Body::size_hint)
    }
}

/// Restores the size that adapters lose.
struct Sized {
    body: UnsyncBoxBody<Bytes, Failure>,
    exact: Option<u64>,
    ended: bool,
}

impl http_body::Body for Sized {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        Pin::new(&mut self.body).poll_frame(cx).map_ok(|frame| {
            self.exact = self.exact.map(|left| left.saturating_sub(data_length(&frame) as u64));
            frame
        })
    }

    fn is_end_stream(&self) -> bool {
        self.ended
    }

    fn size_hint(&self) -> SizeHint {
        self.exact.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

pub(crate) fn data_length(frame: &Frame<Bytes>) -> usize {
    frame.data_ref().map_or(0, Bytes::len)
}

impl<T: Into<Bytes>> From<T> for Body {
    fn from(bytes: T) -> Self {
        Self::new(Full::new(bytes.into()))
    }
}

impl Default for Body {
    fn default() -> Self {
        Bytes::new().into()
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}
