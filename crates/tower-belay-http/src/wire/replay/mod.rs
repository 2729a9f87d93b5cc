//! Makes request bodies cloneable, so that they can be retried and sent to a backup.

mod layer;

use std::any::Any;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use tokio_util::sync::{CancellationToken, DropGuard};
use tower::BoxError;
use tower_belay::{Delivery, Failure, Kind};

pub(crate) use self::layer::Sends;
pub use self::layer::{ReplayLayer, Replaying};
use super::splice::{self, Edit};
use super::{Body, lock};

/// A request body that can be cloned.
///
/// Either it is held whole, and every clone sends the same bytes, or it was too large or too slow
/// to hold, and the first clone to be read sends it once, intact.
pub struct Replay(Source);

enum Source {
    Held { held: Arc<Held>, edited: Option<Arc<Edited>>, frames_sent: usize },
    Unheld { shared: Arc<Unheld>, taken: Option<(Body, DropGuard)> },
}

#[derive(Default)]
struct Held {
    data: Bytes,
    trailers: Option<HeaderMap>,
    /// What has been read out of `data`, so that every clone shares one reading.
    reading: OnceLock<Box<dyn Any + Send + Sync>>,
}

// The reading is set once and whole, so a panic cannot leave half of one.
impl RefUnwindSafe for Held {}

struct Edited {
    edits: Vec<Edit>,
    pieces: Vec<Bytes>,
    /// Made only if somebody asks for the bytes in one piece.
    joined: OnceLock<Bytes>,
}

struct Unheld {
    /// Until a clone takes it.
    body: Mutex<Option<Body>>,
    released: CancellationToken,
}

impl Replay {
    /// The bytes, if the body is held whole.
    pub fn bytes(&self) -> Option<&Bytes> {
        match &self.0 {
            Source::Held { edited: Some(edited), .. } => {
                Some(edited.joined.get_or_init(|| edited.pieces.concat().into()))
            }
            _ => self.original(),
        }
    }

    /// The bytes before any [edits](Self::edited), if the body is held whole.
    pub(crate) fn original(&self) -> Option<&Bytes> {
        self.held().map(|held| &held.data)
    }

    pub(crate) fn is_edited(&self) -> bool {
        matches!(self.0, Source::Held { edited: Some(_), .. })
    }

    /// What `read` makes of the [original](Self::original). It runs once for all clones.
    pub(crate) fn read_once<T: Any + Send + Sync>(&self, read: fn(&Bytes) -> T) -> Option<&T> {
        let held = self.held()?;
        held.reading.get_or_init(|| Box::new(read(&held.data))).downcast_ref()
    }

    /// With further `edits` to the [original](Self::original). The rest of it is shared.
    pub(crate) fn edited(self, mut edits: Vec<Edit>) -> Self {
        let Source::Held { held, edited, .. } = self.0 else { return self };
        edits.extend(edited.iter().flat_map(|it| it.edits.iter().cloned()));
        let pieces = splice::pieces(&held.data, &mut edits);
        let edited = Edited { edits, pieces, joined: OnceLock::new() };
        Self(Source::Held { held, edited: Some(Arc::new(edited)), frames_sent: 0 })
    }

    /// Whether this body has been read, and cannot be again.
    pub(crate) fn is_spent(&self) -> bool {
        matches!(&self.0, Source::Unheld { shared, .. } if lock(&shared.body).is_none())
    }

    /// Waits until whoever reads a body that is not held has finished with it.
    pub(crate) async fn released(&self) {
        if let Source::Unheld { shared, .. } = &self.0 {
            shared.released.cancelled().await;
        }
    }

    fn whole(data: Bytes, trailers: Option<HeaderMap>) -> Self {
        let held = Arc::new(Held { data, trailers, reading: OnceLock::new() });
        Self(Source::Held { held, edited: None, frames_sent: 0 })
    }

    fn once(body: Body) -> Self {
        let shared = Unheld { body: Mutex::new(Some(body)), released: CancellationToken::new() };
        Self(Source::Unheld { shared: Arc::new(shared), taken: None })
    }

    fn held(&self) -> Option<&Held> {
        match &self.0 {
            Source::Held { held, .. } => Some(held),
            Source::Unheld { .. } => None,
        }
    }

    /// What a held body has still to send.
    fn unsent(&self) -> Option<(&[Bytes], Option<&HeaderMap>)> {
        let Source::Held { held, edited, frames_sent } = &self.0 else { return None };
        let pieces = match edited {
            Some(edited) => &edited.pieces[..],
            None if held.data.is_empty() => &[],
            None => std::slice::from_ref(&held.data),
        };
        Some(pieces.get(*frames_sent..).map_or((&[], None), |rest| (rest, held.trailers.as_ref())))
    }
}

impl Default for Replay {
    fn default() -> Self {
        Bytes::new().into()
    }
}

impl<T: Into<Bytes>> From<T> for Replay {
    fn from(bytes: T) -> Self {
        Self::whole(bytes.into(), None)
    }
}

impl Clone for Replay {
    fn clone(&self) -> Self {
        Self(match &self.0 {
            Source::Held { held, edited, frames_sent } => Source::Held {
                held: held.clone(),
                edited: edited.clone(),
                frames_sent: *frames_sent,
            },
            Source::Unheld { shared, .. } => Source::Unheld { shared: shared.clone(), taken: None },
        })
    }
}

impl http_body::Body for Replay {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let next = self.unsent().and_then(|(pieces, trailers)| {
            pieces
                .first()
                .cloned()
                .map(Frame::data)
                .or_else(|| trailers.cloned().map(Frame::trailers))
        });
        let (shared, taken) = match &mut self.0 {
            Source::Held { frames_sent, .. } => {
                *frames_sent += usize::from(next.is_some());
                return Poll::Ready(next.map(Ok));
            }
            Source::Unheld { shared, taken } => (shared, taken),
        };
        if taken.is_none() {
            let body = lock(&shared.body).take();
            *taken = body.map(|body| (body, shared.released.clone().drop_guard()));
        }
        let Some((body, _)) = taken else {
            return Poll::Ready(Some(Err(unreadable("it has been sent already"))));
        };
        let frame = ready!(Pin::new(body).poll_frame(cx));
        if !matches!(&frame, Some(Ok(frame)) if frame.is_data()) {
            shared.released.cancel();
        }
        Poll::Ready(frame).map_err(unreadable)
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.unsent(), Some(([], None)))
    }

    fn size_hint(&self) -> SizeHint {
        match (&self.0, self.unsent()) {
            (Source::Unheld { taken: Some((body, _)), .. }, _) => body.size_hint(),
            (Source::Unheld { shared, .. }, _) => {
                lock(&shared.body).as_ref().map(Body::size_hint).unwrap_or_default()
            }
            (_, Some((pieces, None))) => {
                SizeHint::with_exact(pieces.iter().map(|piece| piece.len() as u64).sum())
            }
            // With a known length, HTTP/1.1 has nowhere to put trailers.
            _ => SizeHint::new(),
        }
    }
}

impl fmt::Debug for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay").field("held", &self.original().map(Bytes::len)).finish()
    }
}

/// The caller's own body failed, which says nothing against the backend.
fn unreadable(cause: impl Into<BoxError>) -> Failure {
    Failure::new(Kind::InvalidRequest)
        .with_message("the request's body could not be read")
        .with_source(cause)
        .with_delivery(Delivery::PossiblyExecuted)
}
