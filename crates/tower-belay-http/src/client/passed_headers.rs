//! Which of a relayed request's headers reach a backend. Any other may be a login gateway's, or a user's address.

/// In a request's extensions, it says that its headers are another program's.
#[derive(Clone, Copy)]
pub(crate) struct Relayed;

/// A `*` at either end stands for any text.
const TO_ANY: &[&str] = &[
    "accept",
    "accept-language",
    "content-*",
    "idempotency-key",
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
    "prefer",
    "range",
    "soapaction",
    "x-http-method-override",
    "*-version",
];

pub(super) fn passes(name: &str, to_a_model: bool, named: &[String]) -> bool {
    let known = TO_ANY.iter().chain(if to_a_model { TO_A_MODEL } else { TO_A_TOOL }).copied();
    known.chain(named.iter().map(String::as_str)).any(|it| {
        match (it.strip_prefix('*'), it.strip_suffix('*')) {
            (Some(end), _) => name.ends_with(end),
            (_, Some(start)) => name.starts_with(start),
            _ => name == it,
        }
    })
}
