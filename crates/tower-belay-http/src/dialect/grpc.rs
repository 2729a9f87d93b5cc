//! Between gRPC statuses and failures.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic::{Code, Status};
use tonic_types::StatusExt;
use tower_belay::{Category, Delivery, Failure, Kind, Stop};

use super::error::{IN_DOUBT, in_doubt};
use super::{Error, Reply, shorten};
use crate::wire::secrets::Secrets;

const PUSHBACK: &str = "grpc-retry-pushback-ms";
const DETAILS: &str = "grpc-status-details-bin";

/// The status in headers or trailers. Details that tonic would panic on are removed from them.
pub(crate) fn read(headers: &mut HeaderMap) -> Option<Status> {
    let unreadable = |headers: &HeaderMap| {
        let metadata = MetadataMap::from_headers(headers.clone());
        metadata.get_bin(DETAILS).is_some_and(|details| details.to_bytes().is_err())
    };
    if headers.contains_key(DETAILS) && unreadable(headers) {
        headers.remove(DETAILS);
    }
    Status::from_header_map(headers)
}

/// The failure that a status other than `OK` reports.
pub(crate) fn judge(status: &Status, secrets: &Secrets) -> Failure {
    let kind = match status.code() {
        Code::Unavailable => Kind::Overloaded,
        // This is how the servers in Go, C and Java turn down a message that is too large.
        Code::ResourceExhausted
            if ["larger than max", "exceeds maximum size"]
                .iter()
                .any(|it| status.message().contains(it)) =>
        {
            Kind::InvalidRequest
        }
        Code::ResourceExhausted => Kind::RateLimited,
        Code::DeadlineExceeded => Kind::Timeout,
        // This is how tonic answers a request with the wrong schema.
        Code::Internal if status.message().starts_with("failed to decode Protobuf") => {
            Kind::InvalidRequest
        }
        Code::Internal | Code::DataLoss => Kind::ServerError,
        Code::Unauthenticated | Code::PermissionDenied => Kind::Auth,
        Code::NotFound | Code::Unimplemented => Kind::NotFound,
        Code::Ok | Code::Unknown => Kind::Unknown,
        // The call as it was made cannot succeed, and that says nothing against the server.
        Code::InvalidArgument
        | Code::FailedPrecondition
        | Code::OutOfRange
        | Code::AlreadyExists
        | Code::Aborted
        | Code::Cancelled => Kind::InvalidRequest,
    };
    let message = format!("{:?} {}", status.code(), secrets.scrub_text(status.message()));
    let mut failure = Failure::new(kind).with_message(shorten(message.trim_end().to_owned()));
    if matches!(status.code(), Code::PermissionDenied | Code::NotFound) {
        failure = failure.only_this_request();
    }
    if kind.category() == Category::Transient {
        // A negative or unreadable pushback forbids a retry.
        let pushback = (status.metadata().get(PUSHBACK))
            .map(|it| u64::try_from(it.to_str().ok()?.parse::<i32>().ok()?).ok());
        let retry_info = status.get_details_retry_info().and_then(|info| info.retry_delay);
        let wait = pushback.flatten().map(Duration::from_millis).max(retry_info);
        failure = wait.into_iter().fold(failure, Failure::with_retry_after);
        if pushback == Some(None) {
            failure = failure.with_stop(Stop::ServerDeclined);
        }
    }
    if status.metadata().contains_key(IN_DOUBT) {
        return in_doubt(failure);
    }
    let may_have_run = match status.code() {
        // This is also what a server says when it loses a call halfway through.
        Code::Unavailable => failure.retry_after().is_none(),
        // And this, when it runs out of room halfway through or the response is too large.
        Code::ResourceExhausted => failure.retry_after().is_none() && failure.stop().is_none(),
        code => code == Code::Cancelled,
    };
    if may_have_run { failure.with_delivery(Delivery::PossiblyExecuted) } else { failure }
}

/// What the caller of a failed call sees: the backend's own status, where there is one.
pub(crate) fn status_for(failure: Failure) -> Status {
    let reply = Reply::to_pass_on(&failure).cloned();
    let error = Error::from(failure).quote_backend();
    let Some(reply) = reply else { return error.into() };
    let status = read(&mut reply.headers().clone())
        .unwrap_or_else(|| Status::new(code_of_proxy(reply.status()), error.to_string()));
    let is_final = error.failure().stop().is_some() && error.is_final(true);
    label(status, &error, is_final.then_some(-1))
}

/// The protocol's reading of an HTTP error with no gRPC status.
fn code_of_proxy(status: StatusCode) -> Code {
    match status.as_u16() {
        400 => Code::Internal,
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        404 => Code::Unimplemented,
        429 | 502..=504 => Code::Unavailable,
        _ => Code::Unknown,
    }
}

fn label(mut status: Status, error: &Error, pushback: Option<i32>) -> Status {
    if let Some(pushback) = pushback {
        status.metadata_mut().insert(PUSHBACK, pushback.into());
    }
    if error.hides_doubt() {
        status.metadata_mut().insert(IN_DOUBT, MetadataValue::from_static("true"));
    }
    status.set_source(Arc::new(error.failure().clone()));
    status
}

/// The failure stays reachable as the status's `source`.
impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error.status().as_u16() {
            429 => Code::ResourceExhausted,
            503 => Code::Unavailable,
            504 => Code::DeadlineExceeded,
            400 | 413 => Code::InvalidArgument,
            422 => Code::FailedPrecondition,
            500 => Code::Unknown,
            _ => Code::Internal,
        };
        let millis = |wait: Duration| wait.as_nanos().div_ceil(1_000_000).try_into();
        let wait = error.retry_after().map(|wait| millis(wait).unwrap_or(i32::MAX));
        let pushback = if error.is_final(false) { Some(-1) } else { wait };
        label(Self::new(code, error.for_caller()), &error, pushback)
    }
}
