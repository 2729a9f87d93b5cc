use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use serde_json::{Value, json};
use tower_belay::{Failure, Kind};

use crate::dialect::{Error, Reply};
use crate::wire::Body;

/// The API that a caller speaks, which decides how errors must look to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Api {
    /// OpenAI's chat completions, Responses and embeddings.
    OpenAi,
    /// Anthropic's messages.
    Anthropic,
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
        let error = json!({ "type": family, "code": code, "message": message });
        if self == Self::Anthropic {
            json!({ "type": "error", "error": error })
        } else {
            json!({ "error": error })
        }
    }

    fn is_own(self, body: &[u8]) -> bool {
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        body["error"]["message"].is_string() && (self != Self::Anthropic || body["type"] == "error")
    }

    /// The most telling reply as the backend wrote it, or else in this API's envelope.
    pub(super) fn explain(self, failure: &Failure) -> Response<Body> {
        let (error, reply) = (Error::from(failure.clone()), Reply::to_pass_on(failure));
        let telling =
            reply.and_then(|reply| Reply::failure_with(failure, reply)).unwrap_or(failure);
        // An error that came under a 200 needs a status of its own.
        let status = reply.map(Reply::status).filter(|status| status.as_u16() >= 400);
        let mut response = match (reply, status) {
            (Some(reply), Some(_)) if self == Self::Plain || self.is_own(reply.body()) => {
                reply.to_response().map(Into::into)
            }
            _ => {
                // No backend was asked, so it is the caller's own id that was not found.
                let is_unknown_id = (telling.kind(), telling.backend()) == (Kind::NotFound, None);
                let status = status.or(is_unknown_id.then_some(StatusCode::NOT_FOUND));
                let status = status.unwrap_or_else(|| Error::from(telling.clone()).status());
                let mut response =
                    self.error(status, telling.kind().as_str(), &telling.to_string());
                if let Some(reply) = reply.filter(|reply| self.is_own(reply.body())) {
                    *response.body_mut() = reply.body().clone().into();
                }
                response
            }
        };
        error.hint(response.headers_mut());
        response
    }

    /// An event that makes the official SDKs raise an error.
    pub(super) fn last_event(self, failure: &Failure) -> Option<String> {
        let (status, message) = (Error::from(failure.clone()).status(), failure.to_string());
        let mut data = self.envelope(status, failure.kind().as_str(), &message);
        match self {
            Self::Plain => None,
            Self::Anthropic => Some(format!("event: error\ndata: {data}\n\n")),
            Self::OpenAi => {
                // Chat completions nest the error, and Responses put it at the top.
                (data["type"], data["code"], data["message"]) =
                    ("error".into(), failure.kind().as_str().into(), message.into());
                Some(format!("event: error\ndata: {data}\n\n"))
            }
        }
    }
}
