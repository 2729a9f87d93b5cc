//! Reads an error out of any provider's envelope, and gives it a kind.

use std::borrow::Cow;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use tower_belay::{Category, Delivery, Failure, Kind, Stop};

use super::error::{IN_DOUBT, in_doubt};
use super::providers::STATUSES;
use super::{Dialect, Scope, echo, hint};
use crate::wire::json::Json;
use crate::wire::secrets::Secrets;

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
/// An error is read many times over, so a large one is first cut down to its small fields.
pub(crate) const LARGEST_ERROR: usize = 64 << 10;

/// What was sent, and so must not come back in a failure's text.
#[derive(Clone, Default)]
pub(crate) struct Sent {
    pub(crate) secrets: Secrets,
    /// The body of a request to a model.
    pub(crate) prompt: Option<Bytes>,
}

/// Where an error was found.
#[derive(Clone, Copy)]
pub(crate) enum Found {
    UnderStatus(StatusCode),
    /// Under a 200, after the backend had begun to work. An event may name a status of its own.
    Late(Option<StatusCode>),
}

/// An error as the rules see it.
pub(super) struct Complaint<'a> {
    pub(super) status: Option<u16>,
    pub(super) headers: &'a HeaderMap,
    pub(super) json: Json<'a>,
    pub(super) codes: Vec<Cow<'a, str>>,
    pub(super) lowercase_message: String,
    message: Option<Cow<'a, str>>,
}

impl Dialect {
    /// The failure that `body` reports, and whom it concerns.
    pub(crate) fn judge_error(
        &self,
        found: Found,
        headers: &HeaderMap,
        body: &[u8],
        sent: &Sent,
    ) -> (Failure, Scope) {
        // DashScope keeps its stream framing even when the status is an error.
        let data = body.split(|byte| *byte == b'\n').find_map(|line| line.strip_prefix(b"data:"));
        let json = Json::parse(data.unwrap_or(body)).unwrap_or(Json::NULL);
        // Gemini may wrap its error in an array.
        let json = json.find("*", Some).unwrap_or(json);
        let small = (json.text().len() > LARGEST_ERROR).then(|| small_fields(json));
        let json = small.as_ref().map_or(json, |it| Json::parse(it).unwrap_or(Json::NULL));
        let text = String::from_utf8_lossy(&body[..body.len().min(LARGEST_ERROR)]);

        let (status, is_late) = match found {
            Found::UnderStatus(status) => (Some(status), false),
            Found::Late(status) => (status, true),
        };
        Complaint::read(self, status, headers, json, &text).judge(self, is_late, sent)
    }
}

impl<'a> Complaint<'a> {
    /// `json` is null if `text` is not JSON.
    fn read(
        dialect: &Dialect,
        status: Option<StatusCode>,
        headers: &'a HeaderMap,
        json: Json<'a>,
        text: &'a str,
    ) -> Self {
        let mut codes = texts(json, CODES);
        codes.extend(texts(json, &dialect.0.code_paths));
        let bedrock = headers.get("x-amzn-errortype").and_then(|name| name.to_str().ok());
        codes.extend(bedrock.and_then(|name| name.split(':').next()).map(Cow::Borrowed));

        let mut paths = dialect.0.message_paths.iter().chain(MESSAGES);
        let mut message = paths.find_map(|path| json.find(path, Json::as_str));
        if let (Some(message), Some(cause)) = (&mut message, json.find("error/metadata/raw", Some))
        {
            // OpenRouter's own message is generic; the upstream's is here.
            let cause = cause.as_str().unwrap_or_else(|| String::from_utf8_lossy(cause.text()));
            *message = format!("{message}: {cause}").into();
        }
        if json.is_null() {
            message = plain_message(text).map(Cow::Borrowed);
            // Slack's webhooks answer with one word, which is their code.
            codes.extend(message.clone());
        }

        let own_status = || {
            let statuses = texts(json, STATUS);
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

    fn judge(&self, dialect: &Dialect, is_late: bool, sent: &Sent) -> (Failure, Scope) {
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
        let delivery = rule.and_then(|rule| rule.delivery).or(match self.status {
            // Gateways also send a bare 503 when their upstream dies in the middle of a request.
            Some(503) if failure.retry_after().is_none() => Some(Delivery::PossiblyExecuted),
            Some(400..500) if !is_late && kind == Kind::ContentFilter => Some(Delivery::Rejected),
            _ => None,
        });
        failure = delivery.into_iter().fold(failure, Failure::with_delivery);
        // A relay leaves an SDK free to outlast an outage. It has done a stack's retrying, though.
        let attempts =
            self.headers.get("x-belay-attempts").and_then(|it| it.to_str().ok()?.parse().ok());
        let is_declined = should_retry == Some(false) || attempts > Some(1u32);
        if is_declined && !is_late && kind.category() == Category::Transient {
            failure = failure.with_stop(Stop::ServerDeclined);
        }
        if self.headers.contains_key(IN_DOUBT) {
            failure = in_doubt(failure);
        }

        let message = self.message.as_ref().or(self.codes.first());
        let message = message.map(|message| shorten(sent.secrets.scrub_text(message)));
        let without_echo =
            message.as_ref().zip(sent.prompt.as_ref()).map(|(it, prompt)| echo::remove(it, prompt));
        // The words that made it look fatal may be the caller's own.
        let is_put_in_its_mouth = without_echo.as_ref().is_some_and(|rest| {
            Some(rest) != message.as_ref()
                && rule.is_some_and(|it| it.lacks_phrase(&rest.to_lowercase()))
        });
        let scope = match dialect.0.is_model {
            true if is_put_in_its_mouth => Scope::Request,
            true => self.scope(kind),
            false
                if matches!((kind, self.status), (Kind::Auth, Some(403)) | (Kind::NotFound, _)) =>
            {
                Scope::Unclear
            }
            false => Scope::Backend,
        };
        let message =
            without_echo.or(message).or(self.status.map(|status| format!("HTTP {status}")));
        (message.into_iter().fold(failure, Failure::with_message), scope)
    }
}

/// Every string or number at any of `paths`, as text.
pub(super) fn texts<'a>(json: Json<'a>, paths: &[&str]) -> Vec<Cow<'a, str>> {
    let mut found = Vec::new();
    for path in paths {
        json.each(path, &mut |value| found.extend(value.as_text().filter(|it| !it.is_empty())));
    }
    found
}

/// An object with those of `json`'s fields that fit in [`LARGEST_ERROR`] bytes.
fn small_fields(json: Json<'_>) -> Vec<u8> {
    let mut object = b"{\"\":0".to_vec();
    json.fields(|key, value| {
        if object.len() + key.len() + value.text().len() < LARGEST_ERROR {
            let key = serde_json::to_vec(&String::from_utf8_lossy(key)).unwrap_or_default();
            object.extend([b",", &key[..], b":", value.text()].concat());
        }
    });
    object.push(b'}');
    object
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
