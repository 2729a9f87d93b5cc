//! Reads a response's body, and passes on all that comes before the answer.

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderMap, HeaderValue};
use http_body_util::BodyExt;
use tower_belay::Failure;

use super::blanking::Blanking;
use crate::mcp::exchange::{Exchange, Frame};
use crate::mcp::gather::{self, Gather, Gathered};
use crate::mcp::message::{LISTEN, RpcMessage};
use crate::model::records::in_background;
use crate::wire::Body;
use crate::wire::framing::{Event, Format, Framer};

/// A connection can be used again only if its body has been read to the end.
const TIME_TO_END: Duration = Duration::from_secs(1);

/// Where a stream can be resumed, and how soon.
#[derive(Default)]
pub(super) struct Place {
    pub(super) last_event: Option<HeaderValue>,
    pub(super) retry: Option<Duration>,
}

/// `None` if the stream has ended with no answer.
pub(super) type Ending = Result<Option<Frame>, Failure>;

pub(super) async fn read(
    exchange: &Exchange,
    headers: &HeaderMap,
    body: Body,
    blanking: &Blanking,
    place: &mut Place,
) -> Ending {
    let (request, limit) = (exchange.message(), exchange.caller.session.max_message);
    // Some servers label a stream of notifications as JSON.
    let lines = request.is_none_or(|it| it.is(LISTEN)).then_some(Format::JsonLines);
    let format = Format::of(headers).or(lines);
    let (framer, gather) = (format.map(Framer::new), Gather::new(limit));
    let mut pieces = Pieces { body, unread: Bytes::new(), framer, gather };
    let answers = |it: &RpcMessage| {
        it.is_response() && request.is_some_and(|asked| it.id().is_none() || it.id() == asked.id())
    };
    while let Some((piece, is_whole)) = pieces.next().await? {
        let piece = match piece {
            Gathered::Whole(raw) => Gathered::Whole(blanking.apply(raw, format)),
            too_long => too_long,
        };
        let frame = match (piece, format) {
            (Gathered::TooLong(it), _) if format.is_none() || it.as_ref().is_some_and(answers) => {
                return Err(gather::too_long(limit));
            }
            (Gathered::TooLong(_), _) => {
                tracing::warn!("the MCP server sent a message of more than {limit} bytes");
                continue;
            }
            (Gathered::Whole(raw), Some(Format::ServerSent)) => {
                let message =
                    RpcMessage::parse(Event::parse(Format::ServerSent, &raw).data.into_owned());
                if !is_whole && !message.as_ref().is_some_and(answers) {
                    break;
                }
                place.follow(&raw);
                Frame {
                    message,
                    event: Some(if is_whole { raw } else { Bytes::new() }),
                    pause: None,
                }
            }
            (Gathered::Whole(raw), Some(Format::JsonLines)) => {
                let Some(message) = RpcMessage::parse(gather::trim(&raw)) else { continue };
                message.into()
            }
            (Gathered::Whole(raw), None) => {
                let message = RpcMessage::parse(gather::trim(&raw)).filter(RpcMessage::is_response);
                return Ok(Some(message.ok_or_else(gather::unreadable)?.into()));
            }
        };
        if frame.message.as_ref().is_some_and(answers) {
            let rest = async move { while let Some(Ok(_)) = pieces.body.frame().await {} };
            in_background(tokio::time::timeout(TIME_TO_END, rest).boxed());
            return Ok(Some(frame));
        }
        exchange.pass(frame).await;
    }
    Ok(None)
}

impl Place {
    fn follow(&mut self, event: &[u8]) {
        for line in event.split(|byte| matches!(byte, b'\n' | b'\r')) {
            if let Some(id) = line.strip_prefix(b"id:").map(<[u8]>::trim_ascii) {
                self.last_event = HeaderValue::from_bytes(id).ok().filter(|it| !it.is_empty());
            } else if let Some(millis) = line.strip_prefix(b"retry:") {
                let millis = String::from_utf8_lossy(millis).trim().parse();
                self.retry = millis.ok().map(Duration::from_millis).or(self.retry);
            }
        }
    }
}

/// A body's events or lines. With no framer, all of it is one piece.
struct Pieces {
    body: Body,
    unread: Bytes,
    framer: Option<Framer>,
    gather: Gather,
}

impl Pieces {
    /// Also says whether the piece had its terminator.
    async fn next(&mut self) -> Result<Option<(Gathered, bool)>, Failure> {
        loop {
            let end = self.framer.as_mut().and_then(|it| it.read_event(&self.unread));
            self.gather.push(&self.unread.split_to(end.unwrap_or(self.unread.len())));
            if end.is_some() {
                return Ok(Some((self.gather.take(), true)));
            }
            match self.body.frame().await.transpose()? {
                Some(frame) => self.unread = frame.into_data().unwrap_or_default(),
                None => return Ok((!self.gather.is_empty()).then(|| (self.gather.take(), false))),
            }
        }
    }
}
