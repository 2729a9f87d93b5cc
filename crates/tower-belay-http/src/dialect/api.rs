//! The form in which each API's callers expect an error.

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use serde_json::{Value, json};

use crate::wire::Body;

/// The API that a caller speaks, which decides how errors must look to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Api {
    /// OpenAI's chat completions, Responses and embeddings.
    OpenAi,
    /// Anthropic's messages.
    Anthropic,
    /// Gemini's own API.
    Gemini,
    /// Any other. A backend's error passes as it is, and a stream that fails is cut.
    Plain,
}

impl Api {
    /// An error of your own, in this API's envelope.
    pub fn error(self, status: StatusCode, code: &str, message: &str) -> Response<Body> {
        let mut response = Response::new(self.envelope(status, code, message).to_string().into());
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response
    }

    pub(crate) fn envelope(self, status: StatusCode, code: &str, message: &str) -> Value {
        let family = match status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            429 => "rate_limit_error",
            400..500 => "invalid_request_error",
            503 | 529 => "overloaded_error",
            504 => "timeout_error",
            _ => "api_error",
        };
        let error = |family| json!({ "type": family, "code": code, "message": message });
        match self {
            Self::Anthropic => json!({ "type": "error", "error": error(family) }),
            Self::Gemini => {
                json!({ "error": { "code": status.as_u16(), "message": message, "status": google_status(status) } })
            }
            // Codex shows any other 429 as a rate limit that it has retried too often.
            Self::OpenAi if matches!(code, "budget_exhausted" | "insufficient_quota") => {
                json!({ "error": error("insufficient_quota") })
            }
            Self::OpenAi | Self::Plain => json!({ "error": error(family) }),
        }
    }

    pub(crate) fn is_own(self, body: &[u8]) -> bool {
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        body["error"]["message"].is_string() && (self != Self::Anthropic || body["type"] == "error")
    }
}

fn google_status(status: StatusCode) -> &'static str {
    match status.as_u16() {
        401 => "UNAUTHENTICATED",
        403 => "PERMISSION_DENIED",
        404 => "NOT_FOUND",
        429 => "RESOURCE_EXHAUSTED",
        400..500 => "INVALID_ARGUMENT",
        503 | 529 => "UNAVAILABLE",
        504 => "DEADLINE_EXCEEDED",
        _ => "INTERNAL",
    }
}
