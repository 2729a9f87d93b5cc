//! Gives a backend's answer or error to a caller that speaks another API.

use bytes::Bytes;
use futures_util::stream;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, Response, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, Limited};
use tower_belay::{Failure, Kind};

use crate::conversation::Codec;
use crate::dialect::{Api, Error, Reply};
use crate::inspect::CUT_BY_BUDGET;
use crate::model::{Dropped, Report};
use crate::translate::{Stream, WayBack};
use crate::wire::Body;
use crate::wire::framing::Format;
use crate::wire::secrets::Secrets;

const LARGEST_ANSWER: usize = 32 << 20;

#[derive(Default)]
pub(super) struct Plan {
    pub(super) dropped: Dropped,
    /// Set if the caller's API is not the backend's.
    pub(super) way_back: Option<WayBack>,
}

impl Plan {
    pub(super) fn is_empty(&self) -> bool {
        self.way_back.is_none() && self.dropped == Dropped::default()
    }

    pub(super) async fn apply(
        self,
        result: Result<Response<Body>, Failure>,
    ) -> Result<Response<Body>, Failure> {
        let result = result.map(|mut response| {
            response.extensions_mut().get_or_insert_default::<Report>().dropped = self.dropped;
            response
        });
        let Some(way_back) = self.way_back else { return result };
        let api = way_back.api;
        let (mut head, body) = result.map_err(|failure| reword(failure, api))?.into_parts();
        head.headers.remove(CONTENT_LENGTH);
        let usage = head.extensions.get::<Report>().and_then(|report| report.billed());
        let billed = |failure| usage.into_iter().fold(failure, Failure::with_usage);
        let body = match (Format::of(&head.headers), body.into_whole()) {
            (Some(Format::ServerSent), Ok(events)) => {
                let mut stream = way_back.stream();
                [stream.push(&events).map_err(billed)?, stream.end().map_err(billed)?]
                    .concat()
                    .into()
            }
            (Some(Format::ServerSent), Err(body)) => live(body, way_back.stream(), api),
            (_, Ok(answer)) => way_back.whole(&answer).map_err(billed)?.into(),
            (_, Err(body)) => {
                let answer =
                    Limited::new(body, LARGEST_ANSWER).collect().await.map_err(Failure::from)?;
                way_back.whole(&answer.to_bytes())?.into()
            }
        };
        Ok(Response::from_parts(head, body))
    }
}

fn live(body: Body, stream: Stream, api: Codec) -> Body {
    Body::from_frames(stream::try_unfold(Some((body, stream)), move |state| async move {
        let Some((mut body, mut stream)) = state else { return Ok(None) };
        let Some(frame) = body.frame().await else {
            return Ok(Some((Frame::data(stream.end()?.into()), None)));
        };
        let events = frame.map_err(|failure| reword(failure, api))?.into_data().unwrap_or_default();
        let cut = if events.starts_with(CUT_BY_BUDGET) { CUT_BY_BUDGET } else { b"" };
        let translated = match [cut, &stream.push(&events)?].concat() {
            // The backend is at work, and the caller's own idle timeout should know.
            nothing if nothing.is_empty() => Bytes::from_static(b":\n\n"),
            events => events.into(),
        };
        Ok(Some((Frame::data(translated), Some((body, stream)))))
    }))
}

/// Puts the backend's own error in the caller's envelope, with the words that the caller's agent acts on.
fn reword(failure: Failure, api: Codec) -> Failure {
    let Some(reply) = failure.find_source::<Reply>() else { return failure };
    let (kind, said) = (failure.kind(), failure.message().unwrap_or(failure.kind().as_str()));
    let form = match api {
        Codec::Chat | Codec::Responses => Api::OpenAi,
        Codec::Messages => Api::Anthropic,
    };
    let status = match reply.status().as_u16() {
        529 if form == Api::OpenAi => StatusCode::SERVICE_UNAVAILABLE,
        _ => reply.status(),
    };
    let meaning = if status.is_success() { Error::from(failure.clone()).status() } else { status };
    let (code, start) = match (form, kind) {
        (Api::OpenAi, Kind::ContextOverflow) => ("context_length_exceeded", ""),
        (Api::OpenAi, Kind::QuotaExhausted) => ("insufficient_quota", ""),
        (Api::Anthropic, Kind::ContextOverflow) => (kind.as_str(), "prompt is too long: "),
        _ => (kind.as_str(), ""),
    };
    let body = form.envelope(meaning, code, &format!("{start}{said}"));
    let mut headers = reply.headers().clone();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    let reply = Reply::new(status, headers, body.to_string().into(), &Secrets::default());
    failure.with_source(reply)
}
