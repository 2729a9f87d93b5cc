//! Shows a failure to a relay's caller, as a response or as the end of a stream.

use http::{Response, StatusCode};
use memchr::memmem;
use serde_json::{Map, Value, json};
use tower_belay::{Failure, Kind};

use crate::dialect::{Api, Error, Reply};
use crate::wire::Body;
use crate::wire::framing::{Event, Format};
use crate::wire::json::Json;

/// Of a response's settings, which its last event repeats.
const LONGEST_KEPT: usize = 256;

/// Cloudflare's status for a backend that ends the connection. `curl --retry` and service meshes
/// repeat a `POST` after a 502 or a 503, but not after this, or after the lost connection itself.
const ANSWER_LOST: StatusCode = match StatusCode::from_u16(520) {
    Ok(status) => status,
    Err(_) => unreachable!(),
};

/// The backend's reply that the caller is shown.
pub(super) fn telling_reply(api: Api, failure: &Failure) -> Option<&Reply> {
    match api {
        Api::Plain => Reply::to_pass_on_from_tool(failure),
        _ => Reply::to_pass_on(failure),
    }
}

/// The most telling reply as the backend wrote it, or else in `api`'s envelope.
pub(super) fn explain(api: Api, failure: &Failure) -> Response<Body> {
    let (error, reply) = (Error::from(failure.clone()), telling_reply(api, failure));
    let telling = reply.and_then(|reply| Reply::failure_with(failure, reply)).unwrap_or(failure);
    // An error that came under a 200 needs a status of its own.
    let status = reply.map(Reply::status).filter(|status| status.as_u16() >= 400);
    let own = reply.filter(|it| api.is_own(it.body()));
    let skipped = skipped(failure);
    let mut response = match (reply, status) {
        (Some(reply), Some(_)) if api == Api::Plain || own.is_some() => {
            reply.to_response().map(Into::into)
        }
        _ => {
            // No backend was asked, so it is the caller's own id or path that was not found.
            let is_unknown = telling.kind() == Kind::NotFound
                && (telling.backend().is_none() || telling.attempts() == 0);
            let status = status.or(is_unknown.then_some(StatusCode::NOT_FOUND));
            let status = status.unwrap_or_else(|| own_status(api, telling));
            api.error(status, telling.kind().as_str(), &format!("{telling}{skipped}"))
        }
    };
    match own {
        Some(reply) if skipped.is_empty() => *response.body_mut() = reply.body().clone().into(),
        Some(reply) => *response.body_mut() = with_note(reply.body(), &skipped).to_string().into(),
        None => {}
    }
    error.hint(response.headers_mut());
    response
}

fn own_status(api: Api, failure: &Failure) -> StatusCode {
    let status = Error::from(failure.clone()).status();
    let is_lost =
        api == Api::Plain && failure.is_in_doubt() && matches!(status.as_u16(), 502 | 503);
    if is_lost { ANSWER_LOST } else { status }
}

/// Words to add to a message, about each backend that could not be sent the request.
fn skipped(failure: &Failure) -> String {
    let unsent = failure.earlier().iter().filter(|it| {
        it.attempts() == 0 && matches!(it.kind(), Kind::InvalidRequest | Kind::NotFound)
    });
    unsent
        .filter_map(|it| Some(format!(" ({} was skipped: {})", it.backend()?, it.message()?)))
        .collect()
}

/// Words to add to a backend's own error in a stream, where it is too late for a header.
fn doubt(failure: &Failure) -> &'static str {
    match failure.is_in_doubt() {
        true => " (outcome unknown: check whether it took effect before repeating it)",
        false => "",
    }
}

/// Adds to the message of the error in `body`, in whichever of the APIs' places that is.
fn with_note(body: &[u8], note: &str) -> Value {
    let mut body: Value = serde_json::from_slice(body).unwrap_or_default();
    for place in ["/error/message", "/response/error/message", "/message"] {
        if let Some(Value::String(message)) = body.pointer_mut(place) {
            *message += note;
        }
    }
    body
}

/// Follows a stream as far as is needed to end it with an error.
pub(super) struct StreamEnd {
    api: Api,
    /// For the Responses API: the next sequence number, and the response as it began.
    response: Option<(u64, Map<String, Value>)>,
}

impl StreamEnd {
    pub(super) fn new(api: Api, is_response: bool) -> Self {
        Self { api, response: (is_response && api == Api::OpenAi).then(Default::default) }
    }

    pub(super) fn follow(&mut self, events: &[u8]) {
        const NUMBER: &[u8] = br#""sequence_number":"#;
        let Some((next, response)) = &mut self.response else { return };
        for at in memmem::find_iter(events, NUMBER) {
            let rest = events[at + NUMBER.len()..].trim_ascii_start();
            let digits = &rest[..rest.iter().take_while(|it| it.is_ascii_digit()).count()];
            let number = Json::parse(digits).ok().and_then(Json::as_u64);
            *next = number.map_or(*next, |it| it.saturating_add(1));
        }
        let Some(start) = response.is_empty().then(|| memmem::find(events, b"data:")).flatten()
        else {
            return;
        };
        let line = events[start..].split(|it| *it == b'\n').next().unwrap_or_default();
        let data = Event::parse(Format::ServerSent, line).data;
        let first = Json::parse(&data).ok().and_then(|it| it.find("response", Some));
        first.unwrap_or_default().fields(|key, value| {
            let short = (value.text().len() <= LONGEST_KEPT)
                .then(|| serde_json::from_slice(value.text()).ok());
            response
                .insert(String::from_utf8_lossy(key).into(), short.flatten().unwrap_or_default());
        });
    }

    /// The backend's own `response.failed`, or else events that make the official SDKs raise an error.
    pub(super) fn last_events(&mut self, failure: &Failure) -> Option<String> {
        let mut data = self.error(failure);
        let event = |name: &str, data: &Value| format!("event: {name}\ndata: {data}\n\n");
        match self.api {
            Api::Plain => return None,
            Api::Gemini => return Some(format!("data: {}\n\n", json!({ "error": data["error"] }))),
            Api::Anthropic => return Some(event("error", &data)),
            Api::OpenAi => {}
        }
        if let Some(theirs) = self.own_ending(failure) {
            return Some(event("response.failed", &theirs));
        }
        // Chat completions nest the error, and Responses put it at the top.
        for key in ["code", "message", "param"] {
            data[key] = data["error"][key].take();
            data["error"][key] = data[key].clone();
        }
        data["type"] = "error".into();
        let Some((next, response)) = self.response.take() else {
            return Some(event("error", &data));
        };

        let mut response = Value::from(response);
        let error = json!({ "code": response_code(failure, &data), "message": data["message"] });
        (response["object"], response["status"], response["error"]) =
            ("response".into(), "failed".into(), error);
        for (key, blank) in [("id", json!("")), ("output", json!([])), ("tools", json!([]))] {
            if response[key].is_null() {
                response[key] = blank;
            }
        }
        data["sequence_number"] = next.into();
        let failed = json!({ "type": "response.failed", "sequence_number": next.saturating_add(1), "response": response });
        Some(event("error", &data) + &event("response.failed", &failed))
    }

    /// It has the output and the usage so far, which ours could not.
    fn own_ending(&self, failure: &Failure) -> Option<Value> {
        let theirs = with_note(failure.find_source::<Reply>()?.body(), doubt(failure));
        let id = self.response.as_ref()?.1.get("id")?;
        (theirs["type"] == "response.failed" && theirs["response"]["id"] == *id).then_some(theirs)
    }

    /// The backend's own error with all its fields, if it wrote one in the caller's API.
    fn error(&self, failure: &Failure) -> Value {
        let (note, status) = (skipped(failure), Error::from(failure.clone()).status());
        let mut ours =
            self.api.envelope(status, failure.kind().as_str(), &format!("{failure}{note}"));
        let Some(body) = Reply::to_pass_on(failure).and(failure.find_source()).map(Reply::body)
        else {
            return ours;
        };
        let theirs = with_note(body, &(note + doubt(failure)));
        if self.api.is_own(body) {
            return theirs;
        }
        let flat = Some(&theirs).filter(|it| it["type"] == "error");
        match [Some(&theirs["response"]["error"]), flat]
            .into_iter()
            .flatten()
            .find(|it| it["message"].is_string())
        {
            Some(Value::Object(error)) if self.response.is_some() => {
                let fields =
                    error.iter().filter(|(key, _)| !matches!(&***key, "type" | "sequence_number"));
                fields.for_each(|(key, value)| ours["error"][key] = value.clone());
            }
            _ => {}
        }
        ours
    }
}

/// Codex decides by this whether to try again. A code that is not just our kind is the backend's own.
fn response_code<'a>(failure: &Failure, error: &'a Value) -> &'a str {
    let theirs = error["code"].as_str().filter(|it| *it != failure.kind().as_str());
    theirs.unwrap_or(match failure.kind() {
        Kind::BudgetExhausted | Kind::QuotaExhausted => "insufficient_quota",
        Kind::ContextOverflow => "context_length_exceeded",
        Kind::RateLimited => "rate_limit_exceeded",
        Kind::InvalidRequest | Kind::ContentFilter | Kind::Refusal => "invalid_prompt",
        _ => "server_error",
    })
}
