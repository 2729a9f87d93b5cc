use http::{Method, Request, Response};
use tower_belay::{Meter, Usage};

use super::path::{is_free, manages_state};
use super::{ModelRequest, Report, StoredTokens, estimate};
use crate::wire::{Body, Replay, media};

/// What a chat template may add to the text that it is given.
const TEMPLATE_TOKENS: u64 = 64;

/// Meters a model's tokens, for a stack above an [`InspectLayer`](crate::InspectLayer).
///
/// Each attempt reserves an estimate of its input, plus the request's own limit on output. A
/// request with no such limit reserves `assumed_output`.
///
/// | Input | Reserved |
/// |---|---|
/// | text | a token for each 3.5 bytes |
/// | an image | 4,784 tokens |
/// | a sound | a token for each 64 bytes, or 500 of WAV |
/// | a file | a token for each 25 bytes, and 3,000 at least |
/// | a stored conversation | what its last response used, if a [`Client`](crate::Client) saw that |
/// | any other stored or linked input | 10,000 tokens |
///
/// Each attempt in flight can overshoot a budget by as much as it exceeds its reservation. Unusual
/// text can take 3.5 times its estimate: see [`strict_token_meter`].
///
/// Only a `POST` reserves, and not one to files, jobs, threads or conversations. Those are charged
/// only what their response reports, so they too can overshoot. Counting tokens, and looking up or
/// cancelling a stored response, cost no tokens.
pub fn token_meter(assumed_output: u64) -> Meter<Request<Replay>, Response<Body>> {
    meter(assumed_output, estimate::text)
}

/// Like [`token_meter`], but it reserves a token for each byte of text, which is a true bound.
pub fn strict_token_meter(assumed_output: u64) -> Meter<Request<Replay>, Response<Body>> {
    meter(assumed_output, std::convert::identity)
}

fn meter(assumed_output: u64, text: fn(u64) -> u64) -> Meter<Request<Replay>, Response<Body>> {
    let estimate = move |request: &Request<Replay>| {
        let path = request.uri().path();
        if request.method() != Method::POST || manages_state(path) || is_free(path) {
            return Usage::default();
        }
        let bytes = http_body::Body::size_hint(request.body()).lower();
        let Some(read) = ModelRequest::of(request.body()) else {
            let is_upload = media::is(request.headers(), "multipart/form-data");
            let input = if is_upload { estimate::unread(bytes) } else { text(bytes) };
            return Usage::new(input.saturating_add(TEMPLATE_TOKENS), assumed_output);
        };
        let stored = read.continues.as_ref().map_or(0, |_| {
            request.extensions().get().map_or(estimate::UNSEEN, |StoredTokens(tokens)| *tokens)
        });
        let words = text(bytes.saturating_sub(read.prompt.media_bytes));
        let input = [words, read.prompt.media_tokens, stored, TEMPLATE_TOKENS];
        let output = read.max_output.unwrap_or(if path.ends_with("/embeddings") {
            0
        } else {
            assumed_output
        });
        Usage::new(
            input.into_iter().fold(0, u64::saturating_add),
            output.saturating_mul(read.choices.unwrap_or(1).max(1)),
        )
    };
    Meter::tokens(estimate, |response: &Response<Body>| {
        response.extensions().get::<Report>()?.usage()
    })
}
