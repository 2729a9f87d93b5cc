//! What the layer asks of a server, and what it gets back.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{Extensions, HeaderMap, HeaderValue, StatusCode};
use tokio::sync::{mpsc, oneshot};
use tower_belay::Effect;

use super::hint::Hint;
use super::message::RpcMessage;
use super::session::{Flight, Session};
use super::tools::Mirrored;

/// How long a server may be wholly silent over a list, or over a read that nobody waits for any more.
pub(super) const PATIENCE_FOR_A_READ: Duration = Duration::from_mins(1);

/// One message for a server, with the way back to its client.
#[derive(Clone)]
pub struct Exchange {
    pub(super) intent: Intent,
    pub(super) caller: Caller,
    /// The replica that it is being sent to.
    pub(super) server: Arc<str>,
    pub(super) flight: Option<Arc<Flight>>,
    pub(super) effect: Effect,
    pub(super) hint: Option<Arc<Hint>>,
    /// The tool's own, if it has one.
    pub(super) timeout: Option<Duration>,
    pub(super) max_time: Duration,
    /// How long a server may be wholly silent over it before it is taken to hang. `None` for ever.
    pub(super) patience: Option<Duration>,
    pub(super) mirrored: Arc<[Mirrored]>,
    /// We have written the message, and the client has not.
    pub(super) is_own: bool,
}

#[derive(Clone)]
pub(super) enum Intent {
    Send(RpcMessage),
    /// Opens the legacy era's standing stream.
    Listen,
    Close,
}

#[derive(Clone)]
pub(super) struct Caller {
    pub(super) session: Arc<Session>,
    pub(super) sink: mpsc::Sender<Frame>,
    /// Its HTTP request's, if it has made one.
    pub(super) head: Option<Arc<Parts>>,
}

/// Something for the client. With nothing in it, it says that a standing stream has opened.
#[derive(Default)]
pub(super) struct Frame {
    pub(super) message: Option<RpcMessage>,
    /// The server-sent event that it came as.
    pub(super) event: Option<Bytes>,
    /// The server has ended the stream, for the client to resume it after this event and this wait.
    pub(super) pause: Option<(HeaderValue, Duration)>,
}

impl From<RpcMessage> for Frame {
    fn from(message: RpcMessage) -> Self {
        Self { message: Some(message), ..Self::default() }
    }
}

impl Exchange {
    pub(super) fn new(intent: Intent, caller: &Caller) -> Self {
        Self {
            intent,
            caller: caller.clone(),
            server: Arc::default(),
            flight: None,
            effect: Effect::Repeatable,
            hint: None,
            timeout: None,
            max_time: Duration::MAX,
            patience: None,
            mirrored: Arc::default(),
            is_own: false,
        }
    }

    /// A message of ours, to the same server for the same client.
    pub(super) fn beside(&self, message: RpcMessage) -> Self {
        let blank = Self::new(Intent::Send(message), &self.caller);
        Self { server: self.server.clone(), is_own: true, ..blank }
    }

    /// The client's message. There is none where a session opens its standing stream or ends, and a
    /// server that has no use for those can give an empty [`Response`].
    pub fn message(&self) -> Option<&RpcMessage> {
        match &self.intent {
            Intent::Send(message) => Some(message),
            Intent::Listen | Intent::Close => None,
        }
    }

    /// Sends the client a notification or a request, ahead of the response. It waits for room.
    pub async fn tell(&self, message: RpcMessage) {
        self.pass(message.into()).await;
    }

    pub(super) async fn pass(&self, Frame { message, event, pause }: Frame) {
        let Caller { session, sink, .. } = &self.caller;
        let mut frame = Frame { message: None, event: event.filter(|_| !self.is_own), pause };
        if let Some(message) = message {
            let Some(heard) = session.hear(&self.server, message.clone()) else { return };
            frame.event.take_if(|_| heard.text() != message.text());
            frame.message = Some(heard);
        }
        if frame.message.is_some() || !self.is_own {
            _ = sink.send(frame).await;
        }
    }

    /// Tells the client that the server's questions need no answer any more.
    pub(super) async fn abandon_questions(&self) {
        for cancellation in self.caller.session.abandon_questions(&self.server) {
            _ = self.caller.sink.send(cancellation.into()).await;
        }
    }

    pub(super) fn set_may_have_run(&self, may_have_run: bool) {
        self.flight.iter().for_each(|it| it.set_may_have_run(may_have_run));
    }
}

impl std::fmt::Debug for Exchange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Exchange").field("message", &self.message()).finish_non_exhaustive()
    }
}

/// How a server ends an [`Exchange`]. Make it from a request's response, or else leave it empty.
#[derive(Default)]
pub struct Response {
    pub(super) frame: Frame,
    pub(super) status: Option<StatusCode>,
    pub(super) headers: HeaderMap,
    /// Its provenance or its failure.
    pub(super) labels: Extensions,
    /// A child's next message waits until this is dropped, which keeps their order and bounds memory.
    pub(super) _turn: Option<oneshot::Sender<()>>,
}

impl Response {
    /// The response to a request.
    pub fn message(&self) -> Option<&RpcMessage> {
        self.frame.message.as_ref()
    }

    pub(super) fn with_status(self, status: StatusCode) -> Self {
        Self { status: Some(status), ..self }
    }
}

impl From<RpcMessage> for Response {
    fn from(message: RpcMessage) -> Self {
        Self { frame: message.into(), ..Self::default() }
    }
}

impl std::fmt::Debug for Response {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Response").field("message", &self.message()).finish_non_exhaustive()
    }
}
