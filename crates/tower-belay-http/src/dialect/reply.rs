use std::fmt;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, Response, StatusCode};
use tower_belay::{Category, Delivery, Failure, Kind};

use crate::wire::secrets::Secrets;

/// What the provider itself sent when it failed, kept as the source of a [`Failure`].
///
/// The body is decompressed and cut at [`max_error_body`](crate::InspectLayer::max_error_body), and
/// the request's credentials are blanked if the provider echoed them. For an error inside a stream,
/// the status is 200 and the body is the event's data.
///
/// ```
/// # fn report(failure: tower_belay::Failure) {
/// if let Some(reply) = tower_belay_http::Reply::of(&failure) {
///     eprintln!("{}: {:?}", reply.status(), reply.body());
/// }
/// # }
/// ```
#[derive(Clone, thiserror::Error)]
#[error("HTTP {}", status.as_u16())]
pub struct Reply {
    status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
    /// The body was too long, stalled or could not be read to its end.
    pub(crate) is_cut: bool,
}

impl Reply {
    pub(crate) fn new(
        status: StatusCode,
        mut headers: HeaderMap,
        body: Bytes,
        secrets: &Secrets,
    ) -> Self {
        // These describe the bytes on the wire, which cutting and blanking may have changed.
        headers.remove(CONTENT_LENGTH);
        headers.remove(TRANSFER_ENCODING);
        secrets.scrub_headers(&mut headers);
        Self { status, headers, body: secrets.scrub_body(body), is_cut: false }
    }

    /// The most telling reply behind `failure`, from any attempt on any backend.
    ///
    /// One that blames the request comes before one that blames a backend; otherwise the latest.
    /// But a call that ended in a rate limit gives only a rate limit's reply, as it may yet succeed.
    pub fn of(failure: &Failure) -> Option<&Reply> {
        Self::with_failure(failure).map(|(reply, _)| reply)
    }

    /// The reply that a caller of ours may be given in place of `failure`.
    pub(crate) fn to_pass_on(failure: &Failure) -> Option<&Reply> {
        // An earlier "rejected" must not stand in for a request that may have run since.
        if !failure.is_in_doubt() && failure.limit().is_none() {
            return Self::of(failure);
        }
        // Nor a later one, for a request that may have run before.
        let ran_before =
            failure.earlier().iter().any(|it| it.delivery() == Delivery::PossiblyExecuted);
        let reads_as_rejected = matches!(failure.kind(), Kind::RateLimited | Kind::Overloaded)
            || matches!(failure.category(), Category::Request | Category::Fatal);
        failure.find_source().filter(|_| !(ran_before && reads_as_rejected))
    }

    /// A tool's own answer, such as a 404, is not displaced by the failure of the backup that was asked next.
    pub(crate) fn to_pass_on_from_tool(failure: &Failure) -> Option<&Reply> {
        let is_settled = !failure.is_in_doubt() && failure.limit().is_none();
        let answer = Self::first_answer(failure).filter(|_| is_settled);
        answer.or_else(|| Self::to_pass_on(failure))
    }

    fn first_answer(failure: &Failure) -> Option<&Reply> {
        let is_answer = |it: &&Reply| {
            it.status.is_client_error() && !matches!(it.status.as_u16(), 401 | 408 | 429)
        };
        let earlier = failure.earlier().iter().find_map(Self::first_answer);
        earlier.or_else(|| failure.find_source().filter(is_answer))
    }

    /// What [`to_pass_on`](Self::to_pass_on) gives, unless it came under a 200: such an error needs a status of its own.
    pub(crate) fn error_to_pass_on(failure: &Failure) -> Option<&Reply> {
        Self::to_pass_on(failure).filter(|reply| !reply.status().is_success())
    }

    /// The failure, in `failure`'s history, that `reply` came with.
    pub(crate) fn failure_with<'a>(failure: &'a Failure, reply: &Reply) -> Option<&'a Failure> {
        let own = failure.find_source::<Reply>().is_some_and(|own| std::ptr::eq(own, reply));
        own.then_some(failure)
            .or_else(|| failure.earlier().iter().find_map(|it| Self::failure_with(it, reply)))
    }

    fn with_failure(failure: &Failure) -> Option<(&Reply, &Failure)> {
        let replies = failure.earlier().iter().filter_map(Self::with_failure);
        let own = failure.find_source().map(|reply| (reply, failure));
        let is_throttle = |failure: &Failure| failure.kind() == Kind::RateLimited;
        let replies = replies.chain(own).filter(|(_, it)| is_throttle(it) || !is_throttle(failure));
        replies.max_by_key(|(_, failure)| {
            matches!(failure.category(), Category::Request | Category::Business)
        })
    }

    /// The status.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The headers. For gRPC, the trailers too.
    pub fn headers(&self) -> &HeaderMap {
        &self.headers
    }

    /// The body.
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    pub(crate) fn to_response(&self) -> Response<Bytes> {
        let mut response = Response::new(self.body.clone());
        *response.status_mut() = self.status;
        *response.headers_mut() = self.headers.clone();
        response
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("status", &self.status).finish_non_exhaustive()
    }
}
