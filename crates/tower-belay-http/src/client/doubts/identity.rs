//! What makes two requests the same, and what shows that one repeats another.

use http::{HeaderMap, Request};
use memchr::memmem;

use crate::model::Owner;
use crate::model::records::digest;
use crate::wire::{Replay, idempotency, media};

const MOST_PARTS: usize = 10_000;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Identity {
    pub(super) owner: Option<Owner>,
    pub(super) digest: [u8; 16],
}

/// One way in which a request's headers tie it to earlier requests.
#[derive(Default)]
pub(super) struct Mark {
    /// Its run or its key. It is empty if only an SDK's count of retries shows a repeat.
    name: String,
    /// Its caller marks its retries, so a success must be remembered too.
    pub(super) marks_retries: bool,
    /// It repeats any equal request, even one that is under way or has succeeded.
    pub(super) is_retry: bool,
}

impl Mark {
    /// There is none if nothing could tell a repeat from a new request.
    pub(super) fn all_of(
        request: &Request<Replay>,
        run: Option<u64>,
    ) -> impl Iterator<Item = Self> + use<> {
        let by_key = idempotency::key(request.headers()).map(|key| Self {
            name: format!("\"{}\"", key.as_bytes().escape_ascii()),
            marks_retries: true,
            is_retry: true,
        });
        // OpenAI's and Anthropic's SDKs number their tries.
        let retries = request.headers().get("x-stainless-retry-count");
        let unnamed = retries.filter(|_| by_key.is_none()).map(|_| Self::default());
        let by_run = run.map(Self::run).or(unnamed).map(|mark| Self {
            marks_retries: retries.is_some(),
            is_retry: retries.is_some_and(|it| it != "0"),
            ..mark
        });
        by_run.into_iter().chain(by_key)
    }

    /// A run's name, with no other mark.
    pub(super) fn run(run: u64) -> Self {
        Self { name: run.to_string(), ..Self::default() }
    }

    pub(super) fn is_named(&self) -> bool {
        !self.name.is_empty()
    }

    pub(super) fn may_be_a_repeat(&self) -> bool {
        self.is_named() || self.is_retry
    }
}

impl Identity {
    /// `None` if its body is not held.
    pub(super) fn of(request: &Request<Replay>) -> Option<Self> {
        let line = format!("{} {}\n", request.method(), request.uri());
        let parts = parts_of(request.headers(), request.body().bytes()?);
        Some(Self::new(request.extensions().get(), &[&[line.as_bytes()], &*parts].concat()))
    }

    pub(super) fn new(owner: Option<&Owner>, parts: &[&[u8]]) -> Self {
        // A caller with no name is the same caller, whether or not others have names.
        Self { owner: owner.filter(|it| !it.name().is_empty()).cloned(), digest: digest(parts) }
    }

    pub(super) fn with(&self, mark: &Mark) -> Self {
        Self { owner: self.owner.clone(), digest: digest(&[&self.digest, mark.name.as_bytes()]) }
    }
}

/// The body without its multipart boundary, which a client draws afresh for each try.
fn parts_of<'a>(headers: &HeaderMap, body: &'a [u8]) -> Vec<&'a [u8]> {
    let Some(boundary) = media::boundary(headers) else { return vec![body] };
    let mut start = 0;
    let ends = memmem::find_iter(body, boundary).take(MOST_PARTS).chain([body.len()]);
    ends.map(|end| &body[std::mem::replace(&mut start, end + boundary.len())..end]).collect()
}
