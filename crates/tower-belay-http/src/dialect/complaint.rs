//! Reads an error out of any provider's envelope, and gives it a kind.

use http::{HeaderMap, StatusCode};
use serde_json::Value;
use tower_belay::{Category, Delivery, Failure, Kind, Stop};

use super::providers::STATUSES;
use super::{Dialect, Scope, hint, json};
use crate::error::IN_DOUBT;
use crate::secrets::Secrets;

/// No two envelopes use one of these paths for different things, so one list serves them all.
const CODES: &[&str] = &[
    "error/code",
    "error/type",
    "error/status",
    "error/innererror/code",
    "error/details/error_code",
    "error/details/*/reason",
    "error/metadata/error_type",
    "error/metadata/limit_source",
    "error",
    "errors/*/type",
    "errcode",
    "code",
    "type",
];
const MESSAGES: &[&str] =
    &["error/message", "error", "message", "detail", "errors/*/message", "errmsg", "msg"];
/// Where an error that comes under a 200 names the status that it would have had.
const STATUS: &[&str] = &["error/status_code", "status_code", "error/code", "code"];

const LONGEST_MESSAGE: usize = 500;

/// An error as the rules see it.
pub(super) struct Complaint<'a> {
    pub(super) status: Option<u16>,
    pub(super) headers: &'a HeaderMap,
    pub(super) json: &'a Value,
    pub(super) codes: Vec<String>,
    pub(super) lowercase_message: String,
    message: Option<String>,
}

impl<'a> Complaint<'a> {
    /// `json` is null if `text` is not JSON. `status` is `None` for an error under a 200.
    pub(super) fn read(
        dialect: &Dialect,
        status: Option<StatusCode>,
        headers: &'a HeaderMap,
        json: &'a Value,
        text: &str,
    ) -> Self {
        // Gemini may wrap its error in an array.
        let json = json.get(0).unwrap_or(json);
        let mut codes = json::texts(json, CODES);
        codes.extend(json::texts(json, &dialect.0.code_paths));
        let bedrock = headers.get("x-amzn-errortype").and_then(|name| name.to_str().ok());
        codes.extend(bedrock.and_then(|name| name.split(':').next()).map(str::to_owned));

        let mut message = [&dialect.0.message_paths[..], MESSAGES]
            .iter()
            .find_map(|paths| json::first(json, paths, Value::as_str))
            .map(str::to_owned);
        if let (Some(message), Some(cause)) = (&mut message, json.pointer("/error/metadata/raw")) {
            // OpenRouter's own message is generic; the upstream's is here.
            *message +=
                &format!(": {}", cause.as_str().map_or_else(|| cause.to_string(), Into::into));
        }
        if json.is_null() {
            message = plain_message(text).map(str::to_owned);
            // Slack's webhooks answer with one word, which is their code.
            codes.extend(message.clone());
        }

        let own_status = || {
            let statuses = json::texts(json, STATUS);
            statuses.iter().filter_map(|it| it.parse().ok()).find(|it| (400..600).contains(it))
        };
        Self {
            status: status.map(|status| status.as_u16()).or_else(own_status),
            lowercase_message: message.as_deref().unwrap_or_default().to_lowercase(),
            headers,
            json,
            codes,
            message,
        }
    }

    /// `late` means that the error came under a 200, after the backend had begun to work.
    pub(super) fn judge(&self, dialect: &Dialect, late: bool, secrets: &Secrets) -> Failure {
        match self.judge_with_scope(dialect, late, secrets) {
            (failure, Scope::Backend) => failure,
            (failure, _) => failure.only_this_request(),
        }
    }

    pub(super) fn judge_with_scope(
        &self,
        dialect: &Dialect,
        late: bool,
        secrets: &Secrets,
    ) -> (Failure, Scope) {
        let known = dialect.0.rules.iter().find(|rule| rule.matches(self));
        let rule = known.or_else(|| STATUSES.iter().find(|rule| rule.matches(self)));
        let should_retry = self.headers.get("x-should-retry").map(|it| it == "true");
        let kind = match (rule.map(|rule| rule.kind), self.status) {
            // The official SDKs let this header overrule the status.
            (None, _) if should_retry == Some(true) => Kind::ServerError,
            (Some(kind), _) => kind,
            (None, Some(400..500)) => Kind::InvalidRequest,
            (None, None) if !dialect.0.is_model => Kind::Unknown,
            (None, _) => Kind::ServerError,
        };

        let mut failure = Failure::new(kind);
        if kind.category() == Category::Transient {
            let wait = hint::find(self, kind).or(rule.and_then(|rule| rule.wait));
            failure = wait.into_iter().fold(failure, Failure::with_retry_after);
        }
        let doubted = self.headers.contains_key(IN_DOUBT).then_some(Delivery::PossiblyExecuted);
        let delivery = doubted.or(rule.and_then(|rule| rule.delivery)).or(match self.status {
            // Gateways also send a bare 503 when their upstream dies in the middle of a request.
            Some(503) if !dialect.0.is_model && failure.retry_after().is_none() => {
                Some(Delivery::PossiblyExecuted)
            }
            Some(400..500) if !late && kind == Kind::ContentFilter => Some(Delivery::Rejected),
            _ => None,
        });
        failure = delivery.into_iter().fold(failure, Failure::with_delivery);
        if should_retry == Some(false) && !late && kind.category() == Category::Transient {
            failure = failure.with_stop(Stop::ServerDeclined);
        }

        let message = self.message.as_deref().or(self.codes.first().map(String::as_str));
        let failure = match (message.map(|message| secrets.scrub_text(message)), self.status) {
            (Some(message), _) => failure.with_message(shorten(message)),
            (None, Some(status)) => failure.with_message(format!("HTTP {status}")),
            (None, None) => failure,
        };
        (failure, if dialect.0.is_model { self.scope(kind) } else { Scope::Backend })
    }
}

/// The title of a proxy's HTML page, or else the whole text.
fn plain_message(text: &str) -> Option<&str> {
    let text = text.trim();
    let message = match text.starts_with('<') {
        true => text.split_once("<title>")?.1.split_once("</title>")?.0.trim(),
        false => text,
    };
    (!message.is_empty()).then_some(message)
}

pub(crate) fn shorten(mut message: String) -> String {
    if message.len() > LONGEST_MESSAGE {
        message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
        message.push('…');
    }
    message
}
