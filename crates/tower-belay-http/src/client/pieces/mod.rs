//! A model's streamed reply as typed pieces, for a program that keeps its own conversation.

mod joining;

use std::collections::VecDeque;

use futures_util::stream::{self, BoxStream};
use http::Response;
use http_body_util::BodyExt;
use serde_json::Value;
use tower_belay::{Failure, Kind};

use self::joining::Joining;
use crate::wire::Body;
use crate::wire::framing::{Event, Format, server_sent};

/// What [`JsonClient::stream`](crate::JsonClient::stream) gives. It ends after [`Piece::End`] or a failure.
pub type Pieces = BoxStream<'static, Result<Piece, Failure>>;

/// A part of a model's reply, in chat completions, messages or Responses.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Piece {
    /// More of its text.
    Text(String),
    /// More of its reasoning.
    Reasoning(String),
    /// A whole tool call. The calls come last, and only if the model has finished.
    Call {
        /// The id that its result must have.
        id: String,
        /// The tool's name.
        name: String,
        /// As the model wrote them, which may not be JSON.
        arguments: String,
    },
    /// The reply is complete.
    End {
        /// What to append to the conversation, in the request's API, with any signatures.
        messages: Vec<Value>,
        /// Whether it was truncated, refused or filtered.
        flaw: Option<Kind>,
    },
}

pub(super) fn of(response: Response<Body>) -> Pieces {
    let is_stream = Format::of(response.headers()) == Some(Format::ServerSent);
    let state = (Some((response.into_body(), Joining::default())), VecDeque::new());
    Box::pin(stream::try_unfold(state, move |(mut source, mut ready)| async move {
        while ready.is_empty()
            && let Some((mut body, mut joining)) = source.take()
        {
            if !is_stream {
                joining.whole(
                    &serde_json::from_slice(&body.bytes().await?).unwrap_or_default(),
                    &mut ready,
                );
            } else if let Some(frame) = body.frame().await {
                for event in server_sent(&frame?.into_data().unwrap_or_default()) {
                    let data = Event::parse(Format::ServerSent, event).data;
                    joining.event(&serde_json::from_slice(&data).unwrap_or_default(), &mut ready);
                }
                source = Some((body, joining));
                continue;
            }
            joining.end(&mut ready)?;
        }
        Ok(ready.pop_front().map(|piece| (piece, (source, ready))))
    }))
}
