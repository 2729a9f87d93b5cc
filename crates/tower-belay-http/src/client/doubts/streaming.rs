//! A reply whose request is in doubt, unless it comes to its end.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use tower_belay::Failure;

use super::ledger::Sending;
use crate::wire::Body;

pub(super) struct Streaming {
    body: Body,
    until_its_end: Option<Sending>,
}

impl Streaming {
    pub(super) fn around(body: Body, mut sending: Sending) -> Body {
        sending.is_in_doubt = Some(true);
        Body::new(Self { body, until_its_end: Some(sending) })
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
