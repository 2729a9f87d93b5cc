//! A reply whose request is in doubt, unless it comes to its end.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::Response;
use http_body::{Body as _, Frame, SizeHint};
use tower_belay::{Failure, Stop};

use super::ledger::Sending;
use crate::wire::Body;

/// A server and its socket take about this much at once, whether or not the caller reads it.
const WRITTEN_AT_ONCE: usize = 256 << 10;

const SHORT: u64 = 64 << 10;

/// A caller that wants only the status would otherwise leave before the reply's end.
pub(super) async fn whole_if_short(reply: Response<Body>) -> Result<Response<Body>, Failure> {
    let (head, mut body) = reply.into_parts();
    if !body.is_whole() && body.size_hint().exact().is_some_and(|it| it <= SHORT) {
        body = body.bytes().await.map_err(|cut| cut.with_stop(Stop::OutcomeUnknown))?.into();
    }
    Ok(Response::from_parts(head, body))
}

pub(super) struct Streaming {
    body: Body,
    until_its_end: Option<Sending>,
}

impl Streaming {
    pub(super) fn is_needed_for(body: &Body) -> bool {
        !body.is_whole() || body.at_hand().len() > WRITTEN_AT_ONCE
    }

    pub(super) fn around(mut body: Body, mut sending: Sending) -> Body {
        sending.is_in_doubt = Some(true);
        // A server asks for the last byte only when it has written most of the others.
        let most = if body.is_whole() { body.split_to_last_byte() } else { Bytes::new() };
        Body::new(Self { body, until_its_end: Some(sending) }).after(most)
    }
}

impl http_body::Body for Streaming {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let is_cut = matches!(frame, Some(Err(_)));
        let data = frame.as_ref().and_then(|it| it.as_ref().ok()?.data_ref());
        let is_done = data.is_some_and(|it| it.trim_ascii_end().ends_with(b"data: [DONE]"));
        // Callers stop reading at that event, and servers at the length that was promised.
        let is_over = is_cut || is_done || self.body.size_hint().exact() == Some(0);
        if let Some(sending) = &mut self.until_its_end.take_if(|_| is_over) {
            sending.is_in_doubt = Some(is_cut);
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
