//! Keeps a caller listening while its stream is held.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderValue, Response};
use http_body::Frame;
use http_body_util::BodyStream;
use tokio::time::timeout;
use tower_belay::{Failure, Kind, Run};

use super::{RelayLayer, headers};
use crate::model::StreamAsked;
use crate::wire::Body;
use crate::wire::framing::Format;

const COMMENT: &[u8] = b": keep-alive\n\n";

impl RelayLayer {
    pub(super) async fn reply_or_keep_alive(
        self,
        mut call: BoxFuture<'static, Result<Response<Body>, Failure>>,
        StreamAsked(asked): StreamAsked,
        interval: Duration,
    ) -> Response<Body> {
        loop {
            match timeout(interval, &mut call).await {
                Ok(result) => return self.reply(result),
                Err(_) if asked.load(Relaxed) => break,
                Err(_) => {}
            }
        }
        // The body is polled outside the run that the call belongs to.
        let waiting = Some((Box::pin(Run::carry(call)), self));
        let bodies = stream::unfold(waiting, move |waiting| async move {
            let (mut call, layer) = waiting?;
            Some(match timeout(interval, &mut call).await {
                Ok(result) => (layer.late_reply(result), None),
                Err(_) => (Body::from(COMMENT), Some((call, layer))),
            })
        });
        let first = stream::iter([Ok(Frame::data(Bytes::from_static(COMMENT)))]);
        let mut response =
            Response::new(Body::from_frames(first.chain(bodies.flat_map(BodyStream::new))));
        headers::coming_down(response.headers_mut());
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        response
    }

    /// The rest of a response whose 200 has been sent.
    fn late_reply(&self, result: Result<Response<Body>, Failure>) -> Body {
        let failure = match result {
            Ok(response) if Format::of(response.headers()) == Some(Format::ServerSent) => {
                let (head, body) = self.reply(Ok(response)).into_parts();
                let labels =
                    head.headers.iter().filter(|(name, _)| name.as_str().starts_with("x-belay-"));
                let comments = labels.map(|(name, value)| {
                    [b": ", name.as_str().as_bytes(), b": ", value.as_bytes(), b"\n"].concat()
                });
                return body.after(comments.chain([b"\n".to_vec()]).flatten().collect());
            }
            Ok(_) => {
                Failure::new(Kind::Malformed).with_message("the answer is not a stream of events")
            }
            Err(failure) => failure,
        };
        self.pass(Body::from_frames(stream::iter([Err(failure)])), self.api)
    }
}
