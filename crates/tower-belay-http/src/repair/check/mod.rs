//! Checks each answer against its own request.

mod flagging;
mod rejecting;
mod verdict;

use std::sync::Arc;

use tower::Layer;
use tower_belay::{Backend, Events};

pub(crate) use self::rejecting::{Withheld, ask_again};
use self::verdict::Schemas;
pub(super) use self::verdict::fits_as_text;
use super::{Inspected, around};
use crate::wire::HttpService;

/// Checks an answer in chat completions, messages or Responses against its request.
///
/// A call's arguments must fit its tool's schema, a forced tool must be called, structured output must
/// fit its schema, and the reason for stopping must match the content. An answer that fails is passed on
/// with a [flaw](crate::Report::flaw), which a live stream gives in the comment `: x-belay-flaw:`.
/// A [`ClientLayer`](crate::ClientLayer) for a model has this layer already.
///
/// In a stack of your own, put [`repairing`](Self::repairing) around each backend, and the plain layer
/// around the fallback. If no backend does better, the plain one passes on the first flawed answer.
///
/// - **Readiness**: it is always ready, and waits for the inner service in its future.
/// - **Cloning** is needed of the service. Clones share the schemas that have been compiled.
/// - **Cancellation** is the inner service's.
/// - **Cost** is a second pass over the answer, if the request has tools or a format.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CheckLayer {
    schemas: Arc<Schemas>,
    events: Events,
    /// The backend that is asked again.
    backend: Option<Arc<Backend>>,
}

impl CheckLayer {
    /// Flags a flawed answer, and passes it on.
    pub fn new() -> Self {
        Self::default()
    }

    /// Asks `backend` again with the complaint, twice at most, and then fails, so that a backup is tried.
    ///
    /// An empty answer is asked for again too, and so is one that is cut far short of its limit. A live
    /// stream is held until it has text or reasoning, and again from its first tool call. Use it only for
    /// requests that may be repeated.
    pub fn repairing(self, backend: impl Into<Backend>) -> Self {
        Self { backend: Some(Arc::new(backend.into())), ..self }
    }

    /// Says where to report.
    pub fn events(self, events: Events) -> Self {
        Self { events, ..self }
    }
}

impl<S: Inspected> Layer<S> for CheckLayer {
    type Service = HttpService;

    fn layer(&self, inner: S) -> HttpService {
        match self.backend {
            Some(_) => around(self, inner, rejecting::repair),
            None => around(self, inner, flagging::flag),
        }
    }
}
