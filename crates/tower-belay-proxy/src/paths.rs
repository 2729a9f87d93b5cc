//! The proxy's paths.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use tower_belay_http::Api;

/// Each is a POST whose body names a model.
const FOR_A_MODEL: &[&str] = &[
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/responses",
    "/v1/responses/compact",
    "/v1/responses/input_tokens",
];

pub(crate) enum Path<'a> {
    Health,
    Ready,
    Models,
    Model(Cow<'a, str>),
    ForAModel,
    StoredResponse(&'a str),
    Tool(&'a str),
    /// The monitor's, or nobody's.
    Other,
}

impl<'a> Path<'a> {
    pub(crate) fn of(path: &'a str) -> Self {
        let first_of = |rest: &'a str| rest.split('/').next().filter(|it| !it.is_empty());
        match path {
            "/healthz" => Self::Health,
            "/readyz" => Self::Ready,
            "/v1/models" => Self::Models,
            _ if FOR_A_MODEL.contains(&path) => Self::ForAModel,
            _ if let Some(name) = path.strip_prefix("/v1/models/") => {
                Self::Model(percent_decode_str(name).decode_utf8_lossy())
            }
            _ if let Some(name) = path.strip_prefix("/tools/").and_then(first_of) => {
                Self::Tool(name)
            }
            // An id in any other spelling could be one that its owner is not checked for.
            _ if let Some(id) =
                path.strip_prefix("/v1/responses/").and_then(first_of).filter(|it| is_id(it)) =>
            {
                Self::StoredResponse(id)
            }
            _ => Self::Other,
        }
    }

    /// Whether it is for operators and their probes, and so stays out of the access log.
    pub(crate) fn is_monitoring(path: &str) -> bool {
        matches!(path, "/healthz" | "/readyz" | "/metrics" | "/status" | "/status.json")
    }
}

fn is_id(text: &str) -> bool {
    !text.contains('%') && !matches!(text, "compact" | "input_tokens" | "runs")
}

pub(crate) fn api_of(path: &str, headers: &http::HeaderMap) -> Api {
    match path {
        _ if path.starts_with("/tools/") => Api::Plain,
        _ if path.starts_with("/v1/messages") => Api::Anthropic,
        _ if path.starts_with("/v1/models") && headers.contains_key("anthropic-version") => {
            Api::Anthropic
        }
        _ => Api::OpenAi,
    }
}
