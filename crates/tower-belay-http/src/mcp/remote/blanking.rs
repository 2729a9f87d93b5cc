//! Keeps an endpoint's secrets from the model, as a tool may echo its request's headers or URL.

use bytes::Bytes;

use crate::client::Endpoint;
use crate::client::known_keys::KnownKeys;
use crate::mcp::gather;
use crate::mcp::message::RpcMessage;
use crate::wire::framing::{Event, Format};

#[derive(Clone, Debug)]
pub(super) struct Blanking {
    everywhere: KnownKeys,
    in_errors: KnownKeys,
}

impl Blanking {
    pub(super) fn new(endpoint: &Endpoint) -> Self {
        let everywhere = KnownKeys::default().with(endpoint);
        Self { everywhere, in_errors: KnownKeys::in_errors_of(endpoint) }
    }

    /// `piece` is one event or line of a stream, or a whole body.
    pub(super) fn apply(&self, piece: Bytes, format: Option<Format>) -> Bytes {
        let (piece, in_errors) =
            (self.everywhere.redactor().blank(piece), self.in_errors.redactor());
        match in_errors.appear_in(&piece) && is_error(&piece, format) {
            true => in_errors.blank(piece),
            false => piece,
        }
    }
}

fn is_error(piece: &Bytes, format: Option<Format>) -> bool {
    let text = match format {
        Some(Format::ServerSent) => {
            Event::parse(Format::ServerSent, piece).data.into_owned().into()
        }
        _ => gather::trim(piece),
    };
    RpcMessage::parse(text).is_some_and(|it| it.is_error() || it.get("isError").is_true())
}
