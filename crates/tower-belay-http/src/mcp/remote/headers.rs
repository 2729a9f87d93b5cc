//! Writes the HTTP request for an exchange.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request};

use crate::mcp::exchange::Exchange;
use crate::mcp::message::RpcMessage;
use crate::mcp::session::Opened;
use crate::wire::json::Json;
use crate::wire::{Replay, lock};

pub(in crate::mcp) const SESSION: &str = "mcp-session-id";
const VERSION: &str = "mcp-protocol-version";
const LAST_EVENT: &str = "last-event-id";

/// A client's own HTTP request keeps its headers, even wrong ones, which are for the server to judge.
pub(super) fn request(
    exchange: &Exchange,
    opened: &Opened,
    method: Method,
    last_event: Option<HeaderValue>,
) -> Request<Replay> {
    let (theirs, blank) = (exchange.caller.head.as_deref(), || Request::new(()).into_parts().0);
    let mut head = theirs.cloned().unwrap_or_else(blank);
    let message = exchange.message().filter(|_| method == Method::POST);
    let headers = &mut head.headers;
    if theirs.is_none() || exchange.is_own || head.method != method {
        let is_stale = |name: &&HeaderName| name.as_str().starts_with("mcp-") && *name != VERSION;
        let stale = Vec::from_iter(headers.keys().filter(is_stale).cloned());
        stale.into_iter().for_each(|name| _ = headers.remove(name));
        headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        opened.version.clone().map(|it| headers.insert(VERSION, it));
        if let Some(message) = message {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            mirror(exchange, message, headers);
        }
    }
    headers.remove(CONTENT_LENGTH);
    for (name, value) in [(SESSION, opened.id.clone()), (LAST_EVENT, last_event)] {
        _ = match value {
            Some(value) => headers.insert(name, value),
            None => headers.remove(name),
        };
    }
    head.method = method;
    Request::from_parts(head, message.map(|it| it.text().clone()).unwrap_or_default().into())
}

pub(super) fn where_to_listen_from(exchange: &Exchange, opened: &Opened) -> Option<HeaderValue> {
    let head = exchange.caller.head.as_ref().filter(|_| !opened.is_replayed);
    let asked_for = head.and_then(|it| it.headers.get(LAST_EVENT).cloned());
    asked_for.or_else(|| lock(&opened.last_event).clone().filter(|_| head.is_none()))
}

/// The modern era repeats parts of the body in headers.
fn mirror(exchange: &Exchange, message: &RpcMessage, headers: &mut HeaderMap) {
    let Some(version) = message.modern_version() else { return };
    let mut set = |name: &str, text: &str| {
        if let (Ok(name), Some(value)) = (HeaderName::try_from(name), encode(text)) {
            headers.insert(name, value);
        }
    };
    let method = message.method().unwrap_or_default();
    set(VERSION, &version);
    set("mcp-method", method);
    let named_by = match method {
        "tools/call" | "prompts/get" => "name",
        "resources/read" => "uri",
        "tasks/get" | "tasks/update" | "tasks/cancel" => "taskId",
        _ => return,
    };
    message.get(named_by).as_str().inspect(|name| set("mcp-name", name));
    for mirrored in exchange.mirrored.iter() {
        let value = mirrored.path.iter().fold(message.get("arguments"), |it, key| it.get(key));
        let flag = |it: Json<'_>| (it.is_true() || it.is_false()).then(|| it.is_true().to_string());
        let text = value.as_text().map(Into::into).or_else(|| flag(value));
        text.inspect(|text| set(&format!("mcp-param-{}", mirrored.header), text));
    }
}

fn encode(text: &str) -> Option<HeaderValue> {
    let looks_encoded = text.starts_with("=?base64?") && text.ends_with("?=");
    let is_plain = text.trim() == text && text.bytes().all(|it| matches!(it, b' '..=b'~'));
    match is_plain && !looks_encoded {
        true => text.try_into().ok(),
        false => format!("=?base64?{}?=", BASE64_STANDARD.encode(text)).try_into().ok(),
    }
}
