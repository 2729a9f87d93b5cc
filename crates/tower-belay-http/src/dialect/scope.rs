//! Whether a model's error is about the backend, or only about the request that drew it.

use tower_belay::{Failure, Kind};

use super::complaint::Complaint;

/// Whom an error concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Backend,
    Request,
    /// The request, unless different ones keep drawing it.
    Unclear,
}

impl Scope {
    /// Labels `failure`, where nothing is known of other requests.
    pub(crate) fn mark(self, failure: Failure) -> Failure {
        if self == Self::Backend { failure } else { failure.only_this_request() }
    }
}

const OTHER_API: &[&str] = &["in v1/", "in the v1/", "generate embeddings", "missing scopes"];
const FETCHING: &[&str] = &["download", "fetch", "retriev", "cannot identify", "access the"];
const FETCHED: &[&str] = &["image", "url", "file", "media"];
const TOO_DEAR: &[&str] = &["max_tokens", "can only afford", "this request", "prompt tokens limit"];
const OWNERS: &[&str] =
    &["key", "account", "organization", "organisation", "project", "region", "country"];
const STATES: &[&str] = &[
    "invalid",
    "not valid",
    "expired",
    "revoked",
    "disabled",
    "deactivated",
    "suspended",
    "leaked",
    "switched off",
    "restricted",
    "unsupported",
    "not supported",
];

impl Complaint<'_> {
    pub(super) fn scope(&self, kind: Kind) -> Scope {
        let codes = self.codes.join(" ").to_lowercase();
        let mentions = |words: &[&str]| {
            words.iter().any(|word| codes.contains(word) || self.lowercase_message.contains(word))
        };
        match (kind, self.status) {
            (Kind::RateLimited | Kind::Overloaded, _) | (_, Some(401)) if !mentions(OTHER_API) => {
                Scope::Backend
            }
            _ if mentions(FETCHING) && mentions(FETCHED) => Scope::Request,
            (Kind::Auth | Kind::NotFound, _) if mentions(OTHER_API) => Scope::Request,
            (Kind::QuotaExhausted, Some(402)) if mentions(TOO_DEAR) => Scope::Request,
            (Kind::NotFound, Some(404)) if !mentions(&["model", "deployment"]) => Scope::Unclear,
            (Kind::Auth, Some(403)) if !(mentions(OWNERS) && mentions(STATES)) => Scope::Unclear,
            _ => Scope::Backend,
        }
    }
}
