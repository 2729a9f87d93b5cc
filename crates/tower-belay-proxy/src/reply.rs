//! What the proxy adds to each reply, and keeps until that has been sent.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use serde_json::json;
use tower_belay::Failure;
use tower_belay_http::{Api, Body, Reply};

use crate::access_log::Entry;
use crate::guard::{Place, Refusal};

/// What a request holds until its end.
pub(crate) struct Held {
    pub(crate) place: Option<Place>,
    pub(crate) entry: Option<Box<Entry>>,
}

pub(crate) fn new_id() -> HeaderValue {
    HeaderValue::try_from(format!("belay_{:024x}", rand::random::<u128>() >> 32))
        .expect("it is ASCII")
}

pub(crate) fn finish(
    mut response: Response<Body>,
    id: HeaderValue,
    mut held: Held,
) -> Response<Outgoing> {
    let failed = response.extensions().get().and_then(Reply::of).map(Reply::headers);
    // Anthropic's name for it is the second.
    let backends = [response.headers()]
        .into_iter()
        .chain(failed)
        .find_map(|it| it.get("x-request-id").or(it.get("request-id")))
        .cloned();
    held.entry.iter_mut().for_each(|entry| entry.responded(&response, backends.as_ref()));
    let (shown, headers) = (backends.unwrap_or_else(|| id.clone()), response.headers_mut());
    headers.insert("x-request-id", shown);
    headers.insert("x-belay-request-id", id);
    response.map(|body| Outgoing { body, held })
}

pub(crate) struct Outgoing {
    // First, so that a stream has been charged when its line is written.
    body: Body,
    held: Held,
}

impl http_body::Body for Outgoing {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let Self { body, held } = self.get_mut();
        let Some(entry) = &mut held.entry else { return Pin::new(body).poll_frame(cx) };
        // A stream's attempts end while it is read, and are found by their run.
        let frame = ready!(match &entry.run {
            Some(run) => pin!(run.scope(body.frame())).poll(cx),
            None => Pin::new(body).poll_frame(cx),
        });
        frame.iter().flatten().filter_map(Frame::data_ref).for_each(|data| entry.sent(data));
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

pub(crate) fn own(status: StatusCode, media_type: &'static str, body: String) -> Response<Body> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}

pub(crate) fn refuse(api: Api, (status, code, message): Refusal) -> Response<Body> {
    let mut response = api.error(status, code, &format!("belay: {message}"));
    let header = match status {
        StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Basic realm=\"belay\"")),
        StatusCode::SERVICE_UNAVAILABLE => Some((RETRY_AFTER, "1")),
        _ => None,
    };
    response
        .headers_mut()
        .extend(header.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// An MCP client shows only a JSON-RPC error. The request has not been read, so its id is not known.
pub(crate) fn refuse_for_mcp(refusal: Refusal) -> Response<Body> {
    let error = json!({ "code": -32600, "message": format!("belay: {}", refusal.2) });
    let body = json!({ "jsonrpc": "2.0", "id": null, "error": error }).to_string();
    refuse(Api::Plain, refusal).map(|_| body.into())
}
