use std::fmt;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_util::Stream;
use http_body::{Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use tower::BoxError;
use tower_belay::Failure;

use super::{downcast, errors};

/// The body of a response. A stream that fails after it has committed ends in a [`Failure`].
#[derive(Default)]
pub struct Body {
    first: Bytes,
    // The lock is never taken. It makes the body `Sync`, which reqwest asks for.
    rest: Option<Mutex<UnsyncBoxBody<Bytes, Failure>>>,
    rest_length: Option<u64>,
}

impl Body {
    /// Wraps any body.
    pub fn new<B>(body: B) -> Self
    where
        B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        downcast(body).unwrap_or_else(|body: B| {
            let to_bytes = |mut data: B::Data| data.copy_to_bytes(data.remaining());
            let rest_length = body.size_hint().exact();
            let rest = (!body.is_end_stream()).then(|| {
                let body = body.map_frame(move |frame| frame.map_data(to_bytes));
                Mutex::new(body.map_err(errors::failure).boxed_unsync())
            });
            Self { first: Bytes::new(), rest, rest_length }
        })
    }

    /// Reads to the end.
    pub async fn bytes(self) -> Result<Bytes, Failure> {
        Ok(self.collect().await?.to_bytes())
    }

    pub(crate) fn from_frames(
        frames: impl Stream<Item = Result<Frame<Bytes>, Failure>> + Send + 'static,
    ) -> Self {
        let rest = Some(Mutex::new(StreamBody::new(frames).boxed_unsync()));
        Self { first: Bytes::new(), rest, rest_length: None }
    }

    /// Puts bytes that have been read back in front.
    pub(crate) fn after(mut self, first: Bytes) -> Self {
        if !self.first.is_empty() {
            let length = http_body::Body::size_hint(&self).exact();
            let rest = Some(Mutex::new(self.boxed_unsync()));
            self = Self { first: Bytes::new(), rest, rest_length: length };
        }
        Self { first, ..self }
    }

    /// Says how long the body is, so that a server need not chunk it.
    pub(crate) fn with_length(self, exact: Option<u64>) -> Self {
        Self { rest_length: exact.and_then(|it| it.checked_sub(self.first.len() as u64)), ..self }
    }

    /// Whether there is nothing more to come.
    pub(crate) fn is_whole(&self) -> bool {
        self.rest.is_none() || self.rest_length == Some(0)
    }

    /// The bytes at its start that need no waiting for.
    pub(crate) fn at_hand(&self) -> &Bytes {
        &self.first
    }

    /// Takes the bytes that are at hand, but for the last.
    pub(crate) fn split_to_last_byte(&mut self) -> Bytes {
        self.first.split_to(self.first.len().saturating_sub(1))
    }

    /// The bytes, if they are all here.
    pub(crate) fn into_whole(self) -> Result<Bytes, Self> {
        if self.rest.is_none() { Ok(self.first) } else { Err(self) }
    }

    /// Polls the body inside `run`.
    #[cfg(any(feature = "axum", feature = "tonic"))]
    pub(crate) fn in_run(mut self, run: tower_belay::Run) -> Self {
        if self.rest.is_none() {
            return self;
        }
        let length = http_body::Body::size_hint(&self).exact();
        let next = move |cx: &mut Context<'_>| std::pin::pin!(run.scope(self.frame())).poll(cx);
        Self::from_frames(futures_util::stream::poll_fn(next)).with_length(length)
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        if !self.first.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.first)))));
        }
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        let rest = rest.get_mut().unwrap_or_else(PoisonError::into_inner);
        let frame = ready!(Pin::new(rest).poll_frame(cx));
        match &frame {
            Some(Ok(frame)) => {
                let length = frame.data_ref().map_or(0, Bytes::len) as u64;
                self.rest_length = self.rest_length.map(|left| left.saturating_sub(length));
            }
            Some(Err(_)) => {}
            None => self.rest = None,
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_empty() && self.rest.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        let rest = if self.rest.is_some() { self.rest_length } else { Some(0) };
        let length = rest.map(|rest| rest.saturating_add(self.first.len() as u64));
        length.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

impl<T: Into<Bytes>> From<T> for Body {
    fn from(bytes: T) -> Self {
        Self { first: bytes.into(), ..Self::default() }
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}
