//! Which run and which conversation a request belongs to. All processes agree on these numbers.

use std::hash::Hasher;

use http::Request;
use siphasher::sip::SipHasher13;

use super::ModelRequest;
use crate::wire::Replay;
use crate::wire::json::Cursor;

/// The hash of `x-belay-run`, which outlives that header in a request's extensions.
#[derive(Clone, Copy)]
pub(crate) struct NamedRun(pub(crate) u64);

pub(crate) fn remember_run<B>(request: &mut Request<B>) {
    run_of(request).map(|run| request.extensions_mut().insert(NamedRun(run)));
}

pub(crate) fn run_of<B>(request: &Request<B>) -> Option<u64> {
    let remembered = request.extensions().get().map(|NamedRun(run)| *run);
    let named = || Some(SipHasher13::new().hash(request.headers().get("x-belay-run")?.as_bytes()));
    remembered.or_else(named)
}

/// The same for every turn of a conversation: its run, or else its words up to the first user turn.
///
/// Only words count, because clients move cache markers about and rewrite strings as blocks.
pub(crate) fn conversation_of(request: &Request<Replay>) -> Option<u64> {
    run_of(request).or_else(|| {
        let (body, mut hasher) = (request.body(), SipHasher13::new());
        let turns = &body.original()?[ModelRequest::of(body)?.turns.clone()?];
        let turns = Cursor::trusting_strings(turns).value().ok()?;
        let mut has_met_user = turns.inside_quotes().map(|words| hasher.write(words)).is_some();
        turns.elements(|turn| {
            if !has_met_user {
                for path in ["content", "content/*/text", "parts/*/text"] {
                    turn.each(path, &mut |it| hasher.write(it.inside_quotes().unwrap_or_default()));
                }
                has_met_user = turn.find("role", |role| role.inside_quotes()) == Some(b"user");
            }
        });
        has_met_user.then(|| hasher.finish())
    })
}
