use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use http::Request;
use tower::Layer;
use tower_belay::classify::OrderCheck;
use tower_belay::{EffectOf, Kinds};

use super::Inspect;
use super::ceilings::Ceilings;
use super::denials::Denials;
use crate::dialect::Dialect;
use crate::model::{Background, Issued};
use crate::wire::Replay;

/// How much of a response is held back before the caller sees any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hold {
    /// A stream until its first content, and JSON to its end. A later failure reaches the caller as
    /// an error in the body.
    #[default]
    Live,
    /// Everything, to its end, so that a cut stream can be retried too.
    Whole,
}

/// In a request's extensions, it adds to the flaws that are [rejected](InspectLayer::reject).
#[derive(Clone, Copy, Default)]
pub(crate) struct AlsoRejected(pub(crate) Kinds);

/// The classify layer for HTTP and gRPC. It goes innermost, just above the transport.
///
/// It reads each response until it commits, and turns errors into failures, whether they come as a
/// status, under a 200 or in a stream. Successes get a [`Report`](crate::Report). It also writes into
/// the request any limit on output that a [`token_meter`](crate::token_meter) above has set.
///
/// - **Readiness** is the inner service's.
/// - **Cloning** is needed of the service, which is called at the first poll.
/// - **Cancellation**, or dropping the body, drops the connection.
/// - **Cost** is a boxed future, and for a dialect that reads successes, one pass over their JSON.
#[derive(Clone, Debug)]
pub struct InspectLayer {
    pub(super) dialect: Dialect,
    pub(super) hold: Hold,
    pub(super) rejected: Kinds,
    pub(super) first_token_timeout: Duration,
    /// The user has not chosen it, so it pauses while a handler's own calls keep their time.
    pub(super) first_token_is_default: bool,
    pub(super) idle_timeout: Duration,
    pub(super) content_timeout: Duration,
    pub(super) max_held: usize,
    pub(super) max_event: usize,
    pub(super) limit_names: [&'static str; 2],
    pub(super) max_error_body: usize,
    pub(super) own_handlers: bool,
    pub(super) order: OrderCheck,
    pub(super) denials: Arc<Denials>,
    pub(super) ceilings: Arc<Ceilings>,
    pub(super) background: Arc<Background>,
    pub(super) issued: Option<Arc<Issued>>,
    /// An upstream's, which overrules the dialect. It only reads a request.
    pub(crate) effect: Option<Arc<AssertUnwindSafe<EffectOf<Request<Replay>>>>>,
}

impl InspectLayer {
    /// Reads responses in `dialect`. gRPC requests are recognised whatever the dialect.
    pub fn new(dialect: Dialect) -> Self {
        Self {
            dialect,
            hold: Hold::Live,
            rejected: Kinds::default(),
            first_token_timeout: Duration::MAX,
            first_token_is_default: false,
            idle_timeout: Duration::from_secs(60),
            content_timeout: Duration::from_secs(5 * 60),
            max_held: 32 << 20,
            max_event: 8 << 20,
            limit_names: ["max_held", "max_event"],
            max_error_body: 64 << 10,
            own_handlers: false,
            order: OrderCheck::default(),
            denials: Arc::default(),
            ceilings: Arc::default(),
            background: Arc::default(),
            issued: None,
            effect: None,
        }
    }

    /// For a server's own handlers. A 4xx is an answer, nothing but gRPC is held back or
    /// decompressed, and a stream may be silent for as long as it likes.
    pub fn handlers() -> Self {
        Self { own_handlers: true, idle_timeout: Duration::MAX, ..Self::new(Dialect::http()) }
    }

    /// Chooses live or whole responses. Default: live.
    #[must_use]
    pub fn hold(self, hold: Hold) -> Self {
        Self { hold, ..self }
    }

    /// Makes failures of answers with these [flaws](crate::Report::flaw). Default: none.
    #[must_use]
    pub fn reject(self, flaws: impl Into<Kinds>) -> Self {
        Self { rejected: flaws.into(), ..self }
    }

    /// The time from sending a request to a stream's first content or sign of hidden reasoning, or
    /// to the first message of a gRPC call whose request is not a stream, or to a handler's
    /// response. Default: only the attempt's timeout applies.
    #[must_use]
    pub fn first_token_timeout(self, first_token_timeout: Duration) -> Self {
        Self { first_token_timeout, first_token_is_default: false, ..self }
    }

    #[cfg(any(feature = "axum", feature = "tonic"))]
    pub(crate) fn first_token_by_default(self, first_token_timeout: Duration) -> Self {
        Self { first_token_timeout, first_token_is_default: true, ..self }
    }

    /// The longest silence after a response has committed, unless the model has said that it is
    /// reasoning out of sight. Default: 60 s.
    #[must_use]
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        Self { idle_timeout, ..self }
    }

    /// The longest that a model's stream, once it has begun, may bring nothing but keep-alives.
    /// Default: 5 minutes.
    #[must_use]
    pub fn content_timeout(self, content_timeout: Duration) -> Self {
        Self { content_timeout, ..self }
    }

    /// Says where to keep the ids of what the backend stores.
    pub(crate) fn remembering(self, issued: Arc<Issued>) -> Self {
        Self { background: issued.ids.background.clone(), issued: Some(issued), ..self }
    }

    /// The most bytes to hold before committing, after decompression. A larger answer is passed on
    /// as it arrives. A stream with no content in that many bytes fails. Default: 32 MiB.
    #[must_use]
    pub fn max_held(self, max_held: usize) -> Self {
        Self { max_held, ..self }
    }

    /// The most bytes in one event of a stream, after decompression. Default: 8 MiB.
    #[must_use]
    pub fn max_event(self, max_event: usize) -> Self {
        Self { max_event, ..self }
    }

    /// What errors call those two limits, for a program whose users set them under other names.
    #[must_use]
    pub fn limit_names(self, max_held: &'static str, max_event: &'static str) -> Self {
        Self { limit_names: [max_held, max_event], ..self }
    }

    /// How many bytes of an error's body to read and keep, after decompression. Default: 64 KiB.
    #[must_use]
    pub fn max_error_body(self, max_error_body: usize) -> Self {
        Self { max_error_body, ..self }
    }
}

impl<S> Layer<S> for InspectLayer {
    type Service = Inspect<S>;

    fn layer(&self, inner: S) -> Inspect<S> {
        Inspect { inner, settings: Arc::new(self.clone()) }
    }
}
