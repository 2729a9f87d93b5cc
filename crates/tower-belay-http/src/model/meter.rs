use http::header::AUTHORIZATION;
use http::{Method, Request, Response};
use tower_belay::spend::OutputLimit;
use tower_belay::{Meter, Usage};

use super::path::{is_free, manages_state};
use super::{Home, ModelRequest, Report, StoredTokens, estimate};
use crate::wire::{Body, Replay, media};

/// What a chat template may add to the text that it is given.
const TEMPLATE_TOKENS: u64 = 64;

/// In a request's extensions, it is the most output that a budget can cover for each answer.
#[derive(Clone, Copy)]
pub(crate) struct Granted(pub(crate) u64);

/// Meters a model's tokens, for a stack above an [`InspectLayer`](crate::InspectLayer).
///
/// Each attempt reserves an estimate of its input, and all the output that it allows. Where a budget
/// cannot cover that, the request's limit on output is [lowered or added](Meter::limit_output).
/// `assumed_output` is what a request with no limit is expected to write.
///
/// | Input | Reserved |
/// |---|---|
/// | text | about a token for each word, digit and mark, judged from a sample of 4 KiB |
/// | an image | 4,784 tokens |
/// | a sound | a token for each 64 bytes, or 500 of WAV |
/// | a file | a token for each 25 bytes, and 3,000 at least |
/// | a stored conversation | what its last response used, if a [`Client`](crate::Client) saw that |
/// | any other stored or linked input | 10,000 tokens |
///
/// A request that is signed for AWS, or is too large to hold, cannot be changed. It reserves its own
/// limit, or else `assumed_output`.
///
/// Only a `POST` reserves, and not one to files, jobs, threads or conversations. Those are charged
/// only what their response reports. Counting tokens, and looking up or cancelling a stored
/// response, cost no tokens.
pub fn token_meter(assumed_output: u64) -> Meter<Request<Replay>, Response<Body>> {
    meter(assumed_output, false)
}

/// Like [`token_meter`], but it reserves a token for each byte of text, which no tokenizer exceeds,
/// and never counts on the provider's cache.
pub fn strict_token_meter(assumed_output: u64) -> Meter<Request<Replay>, Response<Body>> {
    meter(assumed_output, true).distrust_cache()
}

fn meter(assumed_output: u64, is_strict: bool) -> Meter<Request<Replay>, Response<Body>> {
    let usage = |response: &Response<Body>| response.extensions().get::<Report>()?.billed();
    Meter::tokens(move |request| estimate(request, assumed_output, is_strict), usage)
        .except(|request| is_free(request.uri().path()))
        .limit_output(output_limit, |request, tokens| {
            _ = request.extensions_mut().insert(Granted(tokens))
        })
}

fn estimate(request: &Request<Replay>, assumed_output: u64, is_strict: bool) -> Usage {
    let path = request.uri().path();
    if request.method() != Method::POST || manages_state(path) {
        return Usage::default();
    }
    let Some(read) = ModelRequest::of(request.body()) else {
        let bytes = http_body::Body::size_hint(request.body()).lower();
        let input = match media::is(request.headers(), "multipart/form-data") {
            true => estimate::unread(bytes),
            false if is_strict => bytes,
            false => estimate::unread_text(bytes),
        };
        return Usage::new(input.saturating_add(TEMPLATE_TOKENS), assumed_output);
    };
    let stored = read.references().continued().next().map_or(0, |_| {
        request.extensions().get().map_or(estimate::UNSEEN, |StoredTokens(tokens)| *tokens)
    });
    let text = if is_strict { read.text.0 } else { read.text.1 };
    let input = [text, read.prompt.media_tokens, stored, TEMPLATE_TOKENS];
    let input = input.into_iter().fold(0, u64::saturating_add);
    let assumed = if path.ends_with("/embeddings") { 0 } else { assumed_output };
    let output = read.output.largest().unwrap_or(assumed).saturating_mul(read.output.answers());
    let for_an_hour = if read.prompt.caches_for_an_hour { input } else { 0 };
    Usage::new(input, output)
        .with_cache(0, for_an_hour)
        .with_hour_cache(for_an_hour)
        .at_speed(read.speed)
}

fn output_limit(request: &Request<Replay>) -> Option<OutputLimit> {
    let signature =
        request.headers().get(AUTHORIZATION).filter(|it| it.as_bytes().starts_with(b"AWS4-"));
    let home = Home::of(request.uri().path())
        .filter(|_| request.method() == Method::POST && signature.is_none())?;
    let read = ModelRequest::of(request.body())?;
    read.output.limit(home).map(|it| if read.background { it.outliving_caller() } else { it })
}
