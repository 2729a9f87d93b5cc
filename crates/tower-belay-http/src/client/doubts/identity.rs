//! What makes two requests the same, and what shows that one repeats another.

use http::{HeaderMap, Request};
use memchr::memmem;

use crate::model::records::digest;
use crate::model::{Owner, run_of};
use crate::wire::{Replay, idempotency, media};

const MOST_PARTS: usize = 10_000;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Identity {
    pub(super) owner: Option<Owner>,
    pub(super) digest: [u8; 16],
}

/// What a request's headers say of its past.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Try {
    /// An SDK's first try, which has no run or key to tie it to an earlier request.
    First,
    /// It has a run or a key, so it may repeat an earlier request with the same.
    Named,
    /// An SDK has had no good answer to it, and is sending it again.
    Again,
}

impl Try {
    /// `None` if nothing could tell a repeat from a new request.
    pub(super) fn of(request: &Request<Replay>) -> Option<Self> {
        let is_named = run_of(request).is_some() || idempotency::key(request.headers()).is_some();
        // OpenAI's and Anthropic's SDKs number their tries.
        match request.headers().get("x-stainless-retry-count") {
            Some(count) if count != "0" => Some(Self::Again),
            _ if is_named => Some(Self::Named),
            count => count.map(|_| Self::First),
        }
    }
}

impl Identity {
    /// `None` if its body is not held.
    pub(super) fn of(request: &Request<Replay>) -> Option<Self> {
        let key = || idempotency::key(request.headers()).map(|it| it.as_bytes().escape_ascii());
        let run = run_of(request).map(|it| it.to_string());
        let run = run.or_else(|| Some(format!("\"{}\"", key()?))).unwrap_or_default();
        let line = format!("{run} {} {}\n", request.method(), request.uri());
        let parts = parts_of(request.headers(), request.body().bytes()?);
        let digest = digest(&[&[line.as_bytes()], &*parts].concat());
        Some(Self { owner: request.extensions().get().cloned(), digest })
    }
}

/// The body without its multipart boundary, which a client draws afresh for each try.
fn parts_of<'a>(headers: &HeaderMap, body: &'a [u8]) -> Vec<&'a [u8]> {
    let Some(boundary) = media::boundary(headers) else { return vec![body] };
    let mut start = 0;
    let ends = memmem::find_iter(body, boundary).take(MOST_PARTS).chain([body.len()]);
    ends.map(|end| &body[std::mem::replace(&mut start, end + boundary.len())..end]).collect()
}
