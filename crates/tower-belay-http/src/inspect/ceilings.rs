//! Puts a budget's limit on output into a request, in a form that its model accepts.
//!
//! Lowering a request's own limit is always accepted. One that we add may have the wrong name for
//! the model, or be above its ceiling. The backend's refusal says which, and that is remembered.

use std::collections::HashMap;
use std::sync::Mutex;

use http::Request;
use http::header::CONTENT_LENGTH;
use tower_belay::{Failure, Kind};

use crate::dialect::{Dialect, Reply};
use crate::model::{Granted, Home, ModelRequest};
use crate::wire::{Replay, lock};

const MOST_MODELS: usize = 256;
/// A smaller number in a refusal is not a ceiling.
const LOWEST_CEILING: u64 = 1_000;

/// In a request's extensions, it is the most that its model writes, by a setting.
#[derive(Clone, Copy)]
pub(crate) struct Ceiling(pub(crate) u64);

/// What each of a backend's models has refused.
#[derive(Debug, Default)]
pub(super) struct Ceilings(Mutex<HashMap<String, Refused>>);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Refused {
    /// How many of the API's names for the limit.
    names: usize,
    /// The model writes no more than this, so it needs no limit that is as high.
    ceiling: Option<u64>,
    /// The account allows no higher limit for now, though the model could write more.
    allowed: Option<u64>,
}

/// One attempt's limit.
pub(super) struct Limiting {
    original: Request<Replay>,
    home: Home,
    tokens: u64,
    model: String,
    refused: Refused,
    /// The name that it has added.
    added: Option<&'static str>,
}

impl Ceilings {
    /// `None` unless a budget has lowered the request's limit.
    pub(super) fn limiting(&self, request: &Request<Replay>) -> Option<Limiting> {
        let (&Granted(tokens), path) = (request.extensions().get()?, request.uri().path());
        let (home, read) = (Home::of(path)?, ModelRequest::of(request.body())?);
        let model = format!("{path} {}", read.model.as_deref().unwrap_or_default());
        let mut refused = lock(&self.0).get(&model).copied().unwrap_or_default();
        refused.ceiling = refused.ceiling.or(request.extensions().get().map(|Ceiling(it)| *it));
        Some(Limiting { original: request.clone(), home, tokens, model, refused, added: None })
    }

    /// For a limit that the backend has accepted in the end.
    pub(super) fn remember(&self, limiting: Limiting) {
        let mut models = lock(&self.0);
        if models.len() == MOST_MODELS {
            models.clear();
        }
        // What an account allows changes with its credit and its tier.
        models.insert(limiting.model, Refused { allowed: None, ..limiting.refused });
    }
}

impl Limiting {
    /// The request to send, and its limit if that is ours.
    pub(super) fn apply(&mut self, dialect: &Dialect) -> (Request<Replay>, Option<u64>) {
        let mut request = self.original.clone();
        let read = ModelRequest::of(request.body()).expect("it has been read");
        let mut edits = read.output.lower(self.tokens);
        // OpenAI's newer models refuse `max_tokens`, and other servers may not know its successor.
        let first = usize::from(
            matches!(dialect.name(), "openai" | "azure") && self.home.names[0] == "max_tokens",
        );
        let names = self.home.names.iter().cycle().skip(first).take(self.home.names.len());
        let is_needed = !read.output.is_limited_at(self.home)
            && self.refused.ceiling.is_none_or(|it| self.tokens < it);
        let tokens =
            self.tokens.min(self.refused.allowed.filter(|_| is_needed).unwrap_or(u64::MAX));
        self.added = names.copied().nth(self.refused.names).filter(|_| is_needed);
        edits.extend(self.added.and_then(|name| read.add_limit((self.home, name), tokens)));
        if edits.is_empty() {
            return (request, None);
        }
        request.headers_mut().remove(CONTENT_LENGTH);
        (request.map(|body| body.edited(edits)), Some(tokens))
    }

    /// Whether `failure` may refuse the limit that we added, so that another form is worth sending.
    pub(super) fn learn(&mut self, failure: &Failure) -> bool {
        let Some((name, reply)) = self.added.zip(Reply::of(failure)) else { return false };
        let said = String::from_utf8_lossy(reply.body()).to_lowercase();
        let says = |words: &[&str]| words.iter().any(|it| said.contains(it));
        let is_for_the_account =
            says(&["tokens per min", "can only afford"]) && says(&["too large", "fewer"]);
        if !is_for_the_account
            && !matches!(failure.kind(), Kind::InvalidRequest | Kind::ContextOverflow)
        {
            return false;
        }
        let numbers = said.split(|it: char| !it.is_alphanumeric() && it != '-' && it != '_');
        let mut numbers = numbers.filter_map(|it| it.parse::<u64>().ok());
        let is_unknown = says(&[
            "unsupported parameter",
            "unsupported_parameter",
            "not supported",
            "unrecognized",
            "unknown",
            "not permitted",
            "unexpected",
        ]);
        if is_unknown && said.contains(&name.to_lowercase()) {
            self.refused.names += 1;
            return true;
        }
        let sent = self.tokens.min(self.refused.allowed.unwrap_or(u64::MAX));
        let named = numbers
            .find(|it| *it >= LOWEST_CEILING && *it != sent)
            .filter(|_| says(&["token", "context"]));
        let most = named.unwrap_or(sent / 4 * 3).min(sent);
        // The prompt counts against an account's limit too.
        let allowed = Some(most / 4 * 3).filter(|it| is_for_the_account && *it >= LOWEST_CEILING);
        self.refused =
            Refused { allowed, ceiling: allowed.is_none().then_some(most), ..self.refused };
        true
    }
}
