//! The proxy's paths.

use std::borrow::Cow;

use http::Uri;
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
    /// With the model's name, if that is in the path and not in the body.
    ForAModel(Option<Cow<'a, str>>),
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
            _ if FOR_A_MODEL.contains(&path) => Self::ForAModel(None),
            _ if let Some(name) = gemini_model(path) => Self::ForAModel(Some(decoded(name))),
            _ if let Some(name) = path.strip_prefix("/v1/models/") => Self::Model(decoded(name)),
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

fn decoded(name: &str) -> Cow<'_, str> {
    percent_decode_str(name).decode_utf8_lossy()
}

fn gemini_model(path: &str) -> Option<&str> {
    let rest = ["/v1beta/models/", "/v1/models/", "/v1alpha/models/"]
        .iter()
        .find_map(|it| path.strip_prefix(it))?;
    let (model, method) = rest.rsplit_once(':')?;
    matches!(method, "generateContent" | "streamGenerateContent" | "countTokens").then_some(model)
}

/// Gives a request to one of Azure's paths OpenAI's path, and returns the deployment that it named.
/// Its `api-version` is dropped, as each backend's `url` has its own.
pub(crate) fn leave_azure(uri: &mut Uri) -> Option<String> {
    let rest = uri.path().strip_prefix("/openai/")?;
    let (deployment, rest) =
        match rest.strip_prefix("deployments/").and_then(|it| it.split_once('/')) {
            Some((name, rest)) => (Some(decoded(name).into_owned()), rest),
            None => (None, rest.strip_prefix("v1/").unwrap_or(rest)),
        };
    let pairs = uri.query().into_iter().flat_map(|it| it.split('&'));
    let query = Vec::from_iter(pairs.filter(|it| !it.starts_with("api-version="))).join("&");
    *uri = format!("/v1/{rest}{}{query}", if query.is_empty() { "" } else { "?" }).parse().ok()?;
    deployment
}

fn is_id(text: &str) -> bool {
    !text.contains('%') && !matches!(text, "compact" | "input_tokens" | "runs")
}

pub(crate) fn api_of(path: &str, headers: &http::HeaderMap) -> Api {
    match path {
        _ if path.starts_with("/tools/") => Api::Plain,
        _ if gemini_model(path).is_some() => Api::Gemini,
        _ if path.starts_with("/v1/messages") => Api::Anthropic,
        _ if path.starts_with("/v1/models") && headers.contains_key("anthropic-version") => {
            Api::Anthropic
        }
        _ => Api::OpenAi,
    }
}
