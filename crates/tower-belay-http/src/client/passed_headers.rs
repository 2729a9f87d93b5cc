//! Which of a relayed request's headers reach a backend. Any other may be a login gateway's, or a user's address.

use std::sync::LazyLock;

use wildmatch::WildMatch;

/// In a request's extensions, it says that its headers are another program's.
#[derive(Clone, Copy)]
pub(crate) struct Relayed;

const TO_ANY: &[&str] = &[
    "accept",
    "accept-language",
    "content-*",
    "*idempoten*",
    "traceparent",
    "tracestate",
    "user-agent",
];
const TO_A_MODEL: &[&str] = &[
    "anthropic-beta",
    "anthropic-version",
    "http-referer",
    "openai-beta",
    "originator",
    "session-id",
    "session_id",
    "thread-id",
    "x-app",
    "x-claude-code-session-id",
    "x-client-request-id",
    "x-codex-*",
    "x-goog-api-client",
    "x-openai-internal-codex-*",
    "x-stainless-*",
    "x-title",
];
const TO_A_TOOL: &[&str] = &[
    "cache-control",
    "depth",
    "grpc-*",
    "if-*",
    "last-event-id",
    "mcp-*",
    "paypal-request-id",
    "prefer",
    "range",
    "repeatability-*",
    "soapaction",
    "x-http-method-override",
    "*-version",
];

pub(super) fn passes(name: &str, to_a_model: bool, named: &[WildMatch]) -> bool {
    static KNOWN: LazyLock<[Vec<WildMatch>; 2]> = LazyLock::new(|| {
        [TO_A_TOOL, TO_A_MODEL]
            .map(|own| TO_ANY.iter().chain(own).map(|it| WildMatch::new(it)).collect())
    });
    KNOWN[usize::from(to_a_model)].iter().chain(named).any(|it| it.matches(name))
}
