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
#[derive(Clone, Copy)]
pub(super) struct Marks {
    /// It has a run or a key, so it may repeat an earlier request with the same.
    pub(super) is_named: bool,
    /// Its caller marks its retries, so a success must be remembered too.
    pub(super) marks_retries: bool,
    /// It repeats any equal request, even one that is under way or has succeeded.
    pub(super) is_retry: bool,
}

impl Marks {
    /// `None` if nothing could tell a repeat from a new request.
    pub(super) fn of(request: &Request<Replay>) -> Option<Self> {
        let has_run = run_of(request).is_some();
        let is_known_by_key = !has_run && idempotency::key(request.headers()).is_some();
        // OpenAI's and Anthropic's SDKs number their tries.
        let retries = request.headers().get("x-stainless-retry-count");
        let marks = Self {
            is_named: has_run || is_known_by_key,
            marks_retries: is_known_by_key || retries.is_some(),
            is_retry: is_known_by_key || retries.is_some_and(|it| it != "0"),
        };
        (marks.is_named || marks.marks_retries).then_some(marks)
    }

    pub(super) fn may_be_a_repeat(self) -> bool {
        self.is_named || self.is_retry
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
        // A caller with no name is the same caller, whether or not others have names.
        let owner = request.extensions().get::<Owner>().filter(|it| !it.name().is_empty());
        Some(Self { owner: owner.cloned(), digest })
    }
}

/// The body without its multipart boundary, which a client draws afresh for each try.
fn parts_of<'a>(headers: &HeaderMap, body: &'a [u8]) -> Vec<&'a [u8]> {
    let Some(boundary) = media::boundary(headers) else { return vec![body] };
    let mut start = 0;
    let ends = memmem::find_iter(body, boundary).take(MOST_PARTS).chain([body.len()]);
    ends.map(|end| &body[std::mem::replace(&mut start, end + boundary.len())..end]).collect()
}
