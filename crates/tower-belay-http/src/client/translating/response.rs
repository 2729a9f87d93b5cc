//! Gives a backend's answer or error to a caller that speaks the other API.

use bytes::Bytes;
use futures_util::stream;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, Response, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, Limited};
use tower_belay::{Failure, Kind};

use crate::client::Api;
use crate::dialect::{Error, Reply};
use crate::model::{Dropped, Report};
use crate::translate::ModelApi;
use crate::translate::answer::{Context, Stream};
use crate::wire::Body;
use crate::wire::framing::Format;
use crate::wire::secrets::Secrets;

const LARGEST_ANSWER: usize = 32 << 20;

pub(super) struct Plan {
    pub(super) dropped: Dropped,
    /// The caller's API, if it is not the backend's.
    pub(super) translation: Option<(ModelApi, Context)>,
}

impl Plan {
    pub(super) fn is_empty(&self) -> bool {
        self.translation.is_none() && self.dropped == Dropped::default()
    }

    pub(super) async fn apply(
        self,
        result: Result<Response<Body>, Failure>,
    ) -> Result<Response<Body>, Failure> {
        let result = result.map(|mut response| {
            response.extensions_mut().get_or_insert_default::<Report>().dropped = self.dropped;
            response
        });
        let Some((api, context)) = self.translation else { return result };
        let (mut head, body) = result.map_err(|failure| reword(failure, api))?.into_parts();
        head.headers.remove(CONTENT_LENGTH);
        let usage = head.extensions.get::<Report>().and_then(|report| report.billed());
        let billed = |failure| usage.into_iter().fold(failure, Failure::with_usage);
        let body = match (Format::of(&head.headers), body.into_whole()) {
            (Some(Format::ServerSent), Ok(events)) => {
                let mut stream = context.stream(api);
                [stream.push(&events).map_err(billed)?, stream.end().map_err(billed)?]
                    .concat()
                    .into()
            }
            (Some(Format::ServerSent), Err(body)) => live(body, context.stream(api), api),
            (_, Ok(answer)) => context.whole(api, &answer).map_err(billed)?.into(),
            (_, Err(body)) => {
                let answer =
                    Limited::new(body, LARGEST_ANSWER).collect().await.map_err(Failure::from)?;
                context.whole(api, &answer.to_bytes())?.into()
            }
        };
        Ok(Response::from_parts(head, body))
    }
}

fn live(body: Body, stream: Stream, api: ModelApi) -> Body {
    Body::from_frames(stream::try_unfold(Some((body, stream)), move |state| async move {
        let Some((mut body, mut stream)) = state else { return Ok(None) };
        let Some(frame) = body.frame().await else {
            return Ok(Some((Frame::data(stream.end()?.into()), None)));
        };
        let events = frame.map_err(|failure| reword(failure, api))?.into_data().unwrap_or_default();
        let translated = match stream.push(&events)? {
            // The backend is at work, and the caller's own idle timeout should know.
            nothing if nothing.is_empty() => Bytes::from_static(b":\n\n"),
            events => events.into(),
        };
        Ok(Some((Frame::data(translated), Some((body, stream)))))
    }))
}

/// Puts the backend's own error in the caller's envelope, with the words that the caller's agent acts on.
fn reword(failure: Failure, api: ModelApi) -> Failure {
    let Some(reply) = failure.find_source::<Reply>() else { return failure };
    let (kind, said) = (failure.kind(), failure.message().unwrap_or(failure.kind().as_str()));
    let status = match reply.status().as_u16() {
        529 if api == ModelApi::Chat => StatusCode::SERVICE_UNAVAILABLE,
        _ => reply.status(),
    };
    let meaning = if status.is_success() { Error::from(failure.clone()).status() } else { status };
    let body = match (api, kind) {
        (ModelApi::Chat, Kind::ContextOverflow) => {
            Api::OpenAi.envelope(meaning, "context_length_exceeded", said)
        }
        (ModelApi::Chat, Kind::QuotaExhausted) => {
            Api::OpenAi.envelope(meaning, "insufficient_quota", said)
        }
        (ModelApi::Chat, _) => Api::OpenAi.envelope(meaning, kind.as_str(), said),
        (_, Kind::ContextOverflow) => {
            Api::Anthropic.envelope(meaning, kind.as_str(), &format!("prompt is too long: {said}"))
        }
        _ => Api::Anthropic.envelope(meaning, kind.as_str(), said),
    };
    let mut headers = reply.headers().clone();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    let reply = Reply::new(status, headers, body.to_string().into(), &Secrets::default());
    failure.with_source(reply)
}
