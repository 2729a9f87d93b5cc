//! How a failure looks to whoever called us over HTTP.

use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use serde_json::json;
use tower::BoxError;
use tower_belay::{Category, Delivery, Failure, Kind, Stop};

use super::Reply;

/// Says that a request may have taken effect, whatever its status suggests.
pub(crate) const IN_DOUBT: &str = "x-belay-in-doubt";

/// For a failure that came with that header. No layer sends its request again, to any backend.
pub(super) fn in_doubt(failure: Failure) -> Failure {
    failure.with_delivery(Delivery::PossiblyExecuted).with_stop(Stop::OutcomeUnknown)
}

/// For the response of a handler that has had a side effect. Clients take a 4xx for a refusal, and
/// send most such requests again or to a backup.
pub(crate) fn forbid_resending<B>(response: &mut Response<B>) {
    if response.status().is_client_error() && !matches!(response.status().as_u16(), 400 | 422) {
        response.headers_mut().insert(IN_DOUBT, HeaderValue::from_static("true"));
        response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
    }
}

/// A [`Failure`] that a handler can return, so that `?` works on a protected call.
///
/// It converts to an axum response and to a `tonic::Status`. The status describes *this* server: a
/// backend's 401 becomes a 502, as the caller's own key is not at fault. Once retries are spent the
/// response says so, and callers that use this library or an official SDK do not multiply them.
///
/// | Kind | HTTP | gRPC |
/// |---|---|---|
/// | `RateLimited`, `BudgetExhausted` | 429 | `ResourceExhausted` |
/// | `Unreachable`, `Overloaded`, `CircuitOpen` | 503 | `Unavailable` |
/// | `Timeout`, `DeadlineExceeded` | 504 | `DeadlineExceeded` |
/// | `InvalidRequest` | 400 | `InvalidArgument` |
/// | `ContextOverflow` | 413 | `InvalidArgument` |
/// | `ContentFilter`, `Refusal` | 422 | `FailedPrecondition` |
/// | `Unknown` | 500 | `Unknown` |
/// | the rest | 502 | `Internal` |
///
/// A failure that is [in doubt](Failure::is_in_doubt) is not given a status that says "rejected".
///
/// The caller reads the failure's one line, which names the backend. It leaves out what the backend
/// said, which can describe your account, unless you ask for that with
/// [`quote_backend`](Self::quote_backend).
#[derive(Clone, Debug)]
pub struct Error(Failure, Quoting);

/// Whether a backend's message reaches our callers.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Quoting {
    Yes,
    AsTheServerSays,
}

tokio::task_local! {
    /// Set by a server layer, for the handlers below it.
    pub(crate) static SERVER_QUOTES: bool;
}

impl Error {
    /// Lets the caller read the backend's own message.
    #[must_use]
    pub fn quote_backend(self) -> Self {
        Self(self.0, Quoting::Yes)
    }

    pub(crate) fn for_caller(&self) -> String {
        let failure = &self.0;
        let is_from_backend = failure.category() != Category::Local
            && (failure.backend().is_some() || failure.find_source::<Reply>().is_some());
        let may_quote = self.1 == Quoting::Yes || SERVER_QUOTES.try_with(|it| *it) == Ok(true);
        if is_from_backend && !may_quote && failure.message().is_some() {
            return failure.clone().with_message("details withheld").to_string();
        }
        failure.to_string()
    }

    /// The failure.
    pub fn failure(&self) -> &Failure {
        &self.0
    }

    pub(crate) fn status(&self) -> StatusCode {
        match self.0.kind() {
            Kind::Timeout | Kind::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            Kind::Unknown => StatusCode::INTERNAL_SERVER_ERROR,
            Kind::Unreachable => StatusCode::SERVICE_UNAVAILABLE,
            _ if self.0.is_in_doubt() => StatusCode::BAD_GATEWAY,
            Kind::RateLimited | Kind::BudgetExhausted => StatusCode::TOO_MANY_REQUESTS,
            Kind::Overloaded | Kind::CircuitOpen => StatusCode::SERVICE_UNAVAILABLE,
            Kind::InvalidRequest => StatusCode::BAD_REQUEST,
            Kind::ContextOverflow => StatusCode::PAYLOAD_TOO_LARGE,
            Kind::ContentFilter | Kind::Refusal => StatusCode::UNPROCESSABLE_ENTITY,
            _ => StatusCode::BAD_GATEWAY,
        }
    }

    /// Whether the caller should stand down: we have retried, or retrying cannot help.
    ///
    /// `passed_on` means that the caller gets the backend's own reply, and can judge it as well as we.
    pub(crate) fn is_final(&self, passed_on: bool) -> bool {
        let retried = self.0.attempts() > 1;
        match self.0.stop() {
            _ if self.is_own_refusal() => false,
            // The caller may have more patience than we do, or still have the body.
            Some(Stop::WaitTooLong | Stop::NotReplayable) => retried,
            Some(Stop::OutcomeUnknown) => retried || !passed_on || self.hides_doubt(),
            Some(_) => true,
            None => self.0.category() != Category::Transient && self.0.kind() != Kind::CircuitOpen,
        }
    }

    /// The same for a relay's caller, whose retries pass through the same breaker. In an outage, or
    /// under a rate limit, that keeps them from the backend.
    pub(crate) fn is_final_for_relay(&self) -> bool {
        let failure = &self.0;
        // A request that has timed out on every attempt may only need more time than it is given.
        let is_too_long =
            (failure.kind(), failure.stop()) == (Kind::Timeout, Some(Stop::AttemptsUsed));
        let is_held_off =
            (failure.is_outage() && !is_too_long) || failure.kind() == Kind::RateLimited;
        if failure.kind() == Kind::InvalidRequest && !failure.is_in_doubt() {
            // The caller knows as well as we whether its 409 is worth another try.
            return false;
        }
        let is_declined = matches!(failure.stop(), Some(Stop::ServerDeclined));
        failure.is_in_doubt()
            || is_declined
            || !self.may_pass()
            || (self.is_final(true) && !is_held_off)
    }

    fn may_pass(&self) -> bool {
        let cause = self.0.opened_by().unwrap_or(self.0.kind());
        cause.category() == Category::Transient || cause == Kind::CircuitOpen
    }

    /// No backend was asked, so asking again costs none of them anything.
    fn is_own_refusal(&self) -> bool {
        self.0.attempts() == 0 && !self.0.is_in_doubt() && self.may_pass()
    }

    /// Whether a request that may have run failed in a way that reads as "safe to send again", as
    /// when a handler acts and then meets an open breaker, or has an effect that its method denies.
    pub(crate) fn hides_doubt(&self) -> bool {
        let reads_as_safe = match self.0.kind() {
            // Nobody sends one of these again.
            Kind::InvalidRequest => false,
            // A bare 503 or `UNAVAILABLE` promises nothing.
            Kind::Overloaded => self.0.retry_after().is_some(),
            kind => Failure::new(kind).delivery() != Delivery::PossiblyExecuted,
        };
        (reads_as_safe || self.0.follows_effect()) && self.0.is_in_doubt()
    }

    /// Callers read a hint as "this was not executed", so a failure in doubt gets none.
    pub(crate) fn retry_after(&self) -> Option<Duration> {
        let is_refusal = self.0.kind() == Kind::CircuitOpen || self.is_own_refusal();
        self.0
            .retry_after()
            .or(is_refusal.then_some(Duration::from_secs(1)))
            .filter(|_| !self.0.is_in_doubt())
    }

    pub(crate) fn to_response(&self) -> Response<Bytes> {
        let failure = &self.0;
        let body = json!({ "error": {
            "type": failure.category().as_str(),
            "code": failure.kind().as_str(),
            "message": self.for_caller(),
        }});
        let mut response = Response::new(body.to_string().into());
        *response.status_mut() = self.status();
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        self.hint(response.headers_mut());
        self.label(response, false)
    }

    pub(crate) fn hint(&self, headers: &mut HeaderMap) {
        if let Some(wait) = self.retry_after() {
            let seconds = wait.as_secs().saturating_add(u64::from(wait.subsec_nanos() > 0));
            headers.entry(RETRY_AFTER).or_insert(seconds.into());
        }
    }

    /// Adds what both an outer layer in this process and a caller over the wire need to know.
    pub(crate) fn label(&self, mut response: Response<Bytes>, passed_on: bool) -> Response<Bytes> {
        if self.is_final(passed_on) {
            response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
        }
        if self.hides_doubt() {
            response.headers_mut().insert(IN_DOUBT, HeaderValue::from_static("true"));
        }
        response.extensions_mut().insert(self.0.clone());
        response
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source()
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self(failure, Quoting::AsTheServerSays)
    }
}

impl From<BoxError> for Error {
    fn from(error: BoxError) -> Self {
        crate::wire::errors::failure(error).into()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Failure::from(error).into()
    }
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Error {
    fn into_response(self) -> axum::response::Response {
        self.to_response().map(Into::into)
    }
}
