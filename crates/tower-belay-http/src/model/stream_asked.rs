//! Tells a layer that does not read a request's body whether that asks for a stream.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::Request;

use super::asks_for_stream;
use crate::wire::Replay;

/// Set by the client, which reads the body, for the relay above it, which does not.
#[derive(Clone, Default)]
pub(crate) struct StreamAsked(pub(crate) Arc<AtomicBool>);

pub(crate) fn listen_for_stream<B>(request: &mut Request<B>) -> StreamAsked {
    request.extensions_mut().get_or_insert_default::<StreamAsked>().clone()
}

pub(crate) fn note_stream(request: &Request<Replay>) {
    if let Some(StreamAsked(asked)) = request.extensions().get() {
        asked.store(asks_for_stream(request), Relaxed);
    }
}
