//! One JSON-RPC message, kept as the text that it came in.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde_json::{Value, json};

use crate::wire::json::{Cursor, Json};

/// An id or a progress token, as JSON that has one spelling for each value.
pub(super) type Id = Arc<str>;

pub(super) const CALL: &str = "tools/call";
pub(super) const CANCELLED: &str = "notifications/cancelled";
pub(super) const INITIALIZE: &str = "initialize";
pub(super) const INITIALIZED: &str = "notifications/initialized";
pub(super) const LISTEN: &str = "subscriptions/listen";

/// A request, a notification or a response. Its `Debug` shows no payload.
#[derive(Clone)]
pub struct RpcMessage {
    text: Bytes,
    /// The same, with valid JSON in the place of any number that JSON lacks.
    readable: Bytes,
    id: Option<Id>,
    method: Option<Arc<str>>,
    /// Where its parameters, result or error are.
    body: Option<Range<usize>>,
    is_error: bool,
}

impl RpcMessage {
    /// `None` if `text` is not one JSON-RPC message.
    pub fn parse(text: impl Into<Bytes>) -> Option<Self> {
        let text: Bytes = text.into();
        let readable = if is_json(&text) { text.clone() } else { without_odd_numbers(&text) };
        let whole = Some(Json::trusted(&readable))
            .filter(|_| text.as_ptr() == readable.as_ptr() || is_json(&readable))?;
        let (mut id, mut method, mut body, mut is_error, mut is_marked) = Default::default();
        whole.fields(|key, value| match key {
            b"jsonrpc" => is_marked = true,
            b"id" => id = id_of(value),
            b"method" => method = value.as_str().map(Arc::from),
            b"error" if value.is_null() => {}
            b"result" if is_error => {}
            b"params" | b"result" | b"error" => {
                (body, is_error) = (Some(value.range_in(&readable)), key == b"error");
            }
            _ => {}
        });
        let message = Self { text, readable, id, method, body, is_error };
        (is_marked && (message.method.is_some() || message.body.is_some())).then_some(message)
    }

    /// Its JSON, byte for byte.
    pub fn text(&self) -> &Bytes {
        &self.text
    }

    /// The method, unless it is a response.
    pub fn method(&self) -> Option<&str> {
        self.method.as_deref()
    }

    /// The name of the tool, if it is a call to one.
    pub fn tool(&self) -> Option<Cow<'_, str>> {
        self.is(CALL).then(|| self.get("name").as_str())?
    }

    /// The response that gives this request `result`.
    pub fn result(&self, result: &Value) -> Self {
        Self::respond(self.id.as_ref(), "result", result)
    }

    /// The response that gives this request an error.
    pub fn error(&self, code: i64, message: &str) -> Self {
        Self::error_for(self.id.as_ref(), code, message)
    }

    pub(super) fn error_for(id: Option<&Id>, code: i64, message: &str) -> Self {
        Self::respond(id, "error", &json!({ "code": code, "message": message }))
    }

    fn respond(id: Option<&Id>, key: &str, value: &Value) -> Self {
        let id = id.map_or("null", |it| it);
        Self::own(format!(r#"{{"jsonrpc":"2.0","id":{id},"{key}":{value}}}"#))
    }

    pub(super) fn request(method: &str, params: &Value) -> Self {
        let id = own_id();
        Self::own(format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"{method}","params":{params}}}"#))
    }

    pub(super) fn cancellation(id: &Id, reason: &str) -> Self {
        let params = format!(r#"{{"requestId":{id},"reason":{}}}"#, Value::from(reason));
        Self::own(format!(r#"{{"jsonrpc":"2.0","method":"{CANCELLED}","params":{params}}}"#))
    }

    /// The responses to a batch, as one.
    pub(super) fn batch(responses: &[Self]) -> Self {
        let texts = Vec::from_iter(responses.iter().map(|it| &it.text[..]));
        let text = [b"[", &texts.join(&b',')[..], b"]"].concat().into();
        Self { text, readable: Bytes::new(), id: None, method: None, body: None, is_error: false }
    }

    fn own(text: impl Into<Bytes>) -> Self {
        Self::parse(text).expect("it is made of valid pieces")
    }

    pub(super) fn id(&self) -> Option<&Id> {
        self.id.as_ref()
    }

    pub(super) fn is(&self, method: &str) -> bool {
        self.method() == Some(method)
    }

    pub(super) fn is_request(&self) -> bool {
        self.method.is_some() && self.id.is_some()
    }

    pub(super) fn is_response(&self) -> bool {
        self.method.is_none()
    }

    pub(super) fn is_error(&self) -> bool {
        self.is_error
    }

    /// Its parameters, result or error.
    pub(super) fn body(&self) -> Json<'_> {
        self.body.clone().map_or(Json::NULL, |at| Json::trusted(&self.readable[at]))
    }

    pub(super) fn get(&self, key: &str) -> Json<'_> {
        self.body().get(key)
    }

    /// Only the modern era gives its version in each request.
    pub(super) fn modern_version(&self) -> Option<Cow<'_, str>> {
        self.get("_meta").get("io.modelcontextprotocol/protocolVersion").as_str()
    }

    pub(super) fn with_id(&self, id: &Id) -> Self {
        let mut old = None;
        Json::trusted(&self.readable)
            .fields(|key, value| old = (key == b"id").then_some(value).or(old));
        match old {
            Some(old) => self.replacing(old, id),
            None => {
                let rest = &self.text.trim_ascii_start()[1..];
                Self::own([format!(r#"{{"id":{id},"#).as_bytes(), rest].concat())
            }
        }
    }

    /// The request that this cancellation is of.
    pub(super) fn cancels(&self) -> Option<Id> {
        self.is(CANCELLED).then(|| id_of(self.get("requestId")))?
    }

    /// For a message that [`cancels`](Self::cancels) something.
    pub(super) fn cancelling(&self, id: &Id) -> Self {
        self.replacing(self.get("requestId"), id)
    }

    fn replacing(&self, old: Json<'_>, new: &str) -> Self {
        let Range { start, end } = old.range_in(&self.readable);
        Self::own([&self.text[..start], new.as_bytes(), &self.text[end..]].concat())
    }

    /// Line breaks in JSON can only be between its tokens.
    pub(super) fn write_line(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend_from_slice(&self.text);
        if memchr::memchr2(b'\n', b'\r', &self.text).is_some() {
            out[start..].iter_mut().filter(|it| b"\n\r".contains(it)).for_each(|it| *it = b' ');
        }
        out.push(b'\n');
    }
}

impl fmt::Debug for RpcMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut message = f.debug_struct("RpcMessage");
        message.field("id", &self.id).field("method", &self.method).finish_non_exhaustive()
    }
}

/// Strings are not checked: a server in JavaScript may cut one between two surrogates.
fn read(text: &[u8]) -> Option<Json<'_>> {
    let mut cursor = Cursor::trusting_strings(text);
    cursor.value().ok().filter(|_| cursor.end().is_ok())
}

/// Python writes and reads these, and so they have to pass.
fn without_odd_numbers(text: &[u8]) -> Bytes {
    let mut copy = text.to_vec();
    for word in ["NaN", "Infinity"] {
        memchr::memmem::find_iter(text, word).for_each(|at| copy[at..at + word.len()].fill(b'1'));
    }
    copy.into()
}

pub(super) fn is_json(text: &[u8]) -> bool {
    read(text).is_some()
}

/// The members of a batch, if `text` is one.
pub(super) fn members(text: &Bytes) -> Option<Vec<Bytes>> {
    let mut members = Vec::new();
    let batch = text.starts_with(b"[").then(|| read(text))??;
    batch.elements(|it| members.push(text.slice_ref(it.text())));
    Some(members)
}

pub(super) fn id_of(value: Json<'_>) -> Option<Id> {
    match value.as_str() {
        Some(text) => Some(Value::from(text).to_string().into()),
        // JavaScript answers `1.0` as `1`.
        None => value.as_text().map(|number| number.trim_end_matches(".0").into()),
    }
}

/// No client chooses such an id, even if it is another proxy of ours.
pub(super) fn own_id() -> Id {
    format!("\"belay-{:016x}\"", rand::random::<u64>()).into()
}
