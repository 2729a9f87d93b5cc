//! What a request to a model says about itself. It is read once, and travels with the body.

use std::ops::Range;

use bytes::Bytes;
use http::Request;
use tower_belay::{Delivery, Failure, Kind, Speed};

use super::output::{Home, Output};
use super::prompt::Prompt;
use super::references::{Need, References};
use super::usage::speed;
use crate::wire::Replay;
use crate::wire::json::{Cursor, Invalid, Json};
use crate::wire::splice::Edit;

/// The tools whose places are noted.
const MOST_PLACED: usize = 1_024;

/// The longest name or id that is kept.
const LONGEST_NAME: usize = 1_024;

/// The fields that matter here, from every API. One of an odd type does not hide the rest.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct ModelRequest {
    /// Each value of `model`, up to two. Servers disagree on which of two counts.
    models: Vec<Range<usize>>,
    pub(crate) model: Option<String>,
    pub(super) stream: bool,
    stream_options: Option<Range<usize>>,
    pub(crate) background: bool,
    pub(crate) is_in_thread: bool,
    /// It asks for its response not to be stored.
    pub(crate) is_unkept: bool,
    /// The provider itself may call MCP servers for it, or runs code that has a network or a container from before.
    pub(crate) has_hosted_tools: bool,
    pub(crate) output: Output,
    pub(super) speed: Speed,
    /// The bytes and the likely tokens of all but its media.
    pub(super) text: (u64, u64),
    pub(super) prompt: Prompt,
    /// Where the conversation is.
    pub(crate) turns: Option<Range<usize>>,
    /// Where it lists its tools, chooses among them, and gives its answer's format.
    pub(crate) tools: Option<Range<usize>>,
    pub(crate) each_tool: Vec<Range<usize>>,
    pub(crate) choice: Option<Range<usize>>,
    pub(crate) format: Option<Range<usize>>,
    /// The backend has a part of it, such as its earlier turns.
    pub(crate) is_continued: bool,
    /// The backend adds each answer to the conversation that it keeps.
    pub(crate) is_appended: bool,
    /// Just inside the opening brace.
    start: usize,
    has_fields: bool,
}

impl ModelRequest {
    /// `None` unless the body is held, and is a JSON object.
    pub(crate) fn of(body: &Replay) -> Option<&Self> {
        body.read_once(Self::read)?.as_ref().ok()
    }

    fn read(text: &Bytes) -> Result<Self, Invalid> {
        let start = text.len() - text.trim_ascii_start().len() + 1;
        let (mut request, mut cursor) =
            (Self { start, ..Self::default() }, Cursor::trusting_strings(text));
        cursor.object(|key, cursor| {
            let value = cursor.spanning(|cursor| request.prompt.read_field(key, cursor))?;
            request.take_field(key, value, text);
            Ok(())
        })?;
        cursor.end()?;
        request.text = request.prompt.text(text);
        Ok(request)
    }

    fn take_field(&mut self, key: &[u8], value: Json<'_>, text: &[u8]) {
        self.has_fields = true;
        self.locate(key, value, text);
        match key {
            b"model" => {
                self.models.truncate(1);
                self.models.push(value.range_in(text));
                self.model = name(value);
            }
            b"stream" => self.stream = value.is_true(),
            b"stream_options" => self.stream_options = Some(value.range_in(text)),
            b"store" => self.is_unkept = value.text() == b"false",
            b"background" => self.background = value.is_true(),
            b"mcp_servers" => value.elements(|_| self.has_hosted_tools = true),
            b"tools" => value.elements(|tool| {
                self.each_tool
                    .extend((self.each_tool.len() < MOST_PLACED).then(|| tool.range_in(text)));
                #[cfg(feature = "translate")]
                if tool.first("type").word() == "function" {
                    return;
                }
                self.has_hosted_tools |= may_act(tool);
                for place in [
                    "container",
                    "vector_store_ids/*",
                    "environment/container_id",
                    "environment/file_ids/*",
                ] {
                    tool.each(place, &mut |it| self.prompt.references.add(it, Need::Mention));
                }
            }),
            b"messages" | b"contents" => self.turns = Some(value.range_in(text)),
            b"input" => {
                self.turns = Some(value.range_in(text));
                // In a string, the quotes would be escaped.
                let has =
                    |word: &str| memchr::memmem::find(value.text(), word.as_bytes()).is_some();
                // The tool that it approves may be in an earlier request.
                self.has_hosted_tools |= has(r#""mcp_approval_response""#);
                if has(r#""tools""#) {
                    value.each("*/tools/*", &mut |tool| self.has_hosted_tools |= may_act(tool));
                }
            }
            // A stored prompt has tools of its own, which cannot be seen from here.
            b"prompt" if value.find("id", Json::as_str).is_some() => self.has_hosted_tools = true,
            b"speed" | b"service_tier" => self.speed = speed(value).unwrap_or(self.speed),
            b"previous_response_id" | b"conversation" | b"cachedContent" => {
                self.prompt.references.add(value, Need::Continues);
            }
            b"thread" => {
                self.is_in_thread = value.is_object();
                value.each("previous_message_id", &mut |it| {
                    self.prompt.references.add(it, Need::Continues)
                });
            }
            b"input_file_id" => self.prompt.references.add(value, Need::Attachment),
            b"container" => {
                let id = value.find("id", Some).unwrap_or(value);
                self.has_hosted_tools |= id.as_str().is_some();
                self.prompt.references.add(value, Need::Attachment);
            }
            _ => self.output.read(key, value, text),
        }
    }

    fn locate(&mut self, key: &[u8], value: Json<'_>, text: &[u8]) {
        let place = |it: Json<'_>| (!it.is_null()).then(|| it.range_in(text));
        match key {
            b"tools" => self.tools = place(value),
            b"tool_choice" => self.choice = place(value),
            b"response_format" | b"output_format" => {
                self.format = place(value).or(self.format.take())
            }
            b"text" | b"output_config" => {
                self.format = value.find("format", place).or(self.format.take())
            }
            b"conversation" | b"thread" | b"previous_response_id" | b"prompt"
                if !value.is_null() =>
            {
                self.is_continued = true;
                self.is_appended |= matches!(key, b"conversation" | b"thread");
            }
            _ => {}
        }
    }

    /// The edit that gives it a limit on output called `name`. An object with no fields is no request.
    pub(crate) fn add_limit(&self, field: (Home, &str), tokens: u64) -> Option<Edit> {
        self.has_fields.then(|| self.output.add(field, tokens, self.start))
    }

    /// The ids of what it needs from a backend's store.
    pub(crate) fn references(&self) -> &References {
        &self.prompt.references
    }

    /// Sets `model` to `value`, which is JSON text.
    pub(crate) fn set_model(&self, value: &Bytes, edits: &mut Vec<Edit>) {
        let replace = |range: &Range<usize>| Edit { range: range.clone(), text: value.clone() };
        match &self.models[..] {
            [] => edits.push(self.insertion("model", value)),
            models => edits.extend(models.iter().map(replace)),
        }
    }

    /// The edit that asks a streamed chat completion for its usage, unless the caller has asked.
    pub(crate) fn ask_for_usage(&self, text: &[u8]) -> Option<Edit> {
        const ASK: &[u8] = br#"{"include_usage":true}"#;
        if !self.stream {
            return None;
        }
        let Some(range) = self.stream_options.clone() else {
            return Some(self.insertion("stream_options", ASK));
        };
        let (options, mut has_fields) = (Json::parse(&text[range.clone()]).ok()?, false);
        options.fields(|_, _| has_fields = true);
        let (range, text) = match options.find("include_usage", Some) {
            Some(asked) if asked.is_true() => return None,
            Some(other) => (other.range_in(text), &b"true"[..]),
            None if has_fields => {
                (range.start + 1..range.start + 1, &br#""include_usage":true,"#[..])
            }
            None => (options.is_null() || options.is_object()).then_some((range, ASK))?,
        };
        Some(Edit { range, text: Bytes::from_static(text) })
    }

    fn insertion(&self, key: &str, value: &[u8]) -> Edit {
        let comma: &[u8] = if self.has_fields { b"," } else { b"" };
        let text = [b"\"", key.as_bytes(), b"\":", value, comma].concat();
        Edit { range: self.start..self.start, text: text.into() }
    }
}

/// Whether the provider itself runs `tool`, and that can change something that outlasts the request.
fn may_act(tool: Json<'_>) -> bool {
    let is = |place, word| tool.find(place, Json::as_str).is_some_and(|it| it == word);
    // Gemini's two APIs say `mcpServers` and `mcp_server`, and Mistral says `connector`.
    matches!(tool.find("type", Json::as_str).as_deref(), Some("mcp" | "mcp_server" | "connector"))
        || ["mcpServers/*", "mcp_servers/*"].iter().any(|it| tool.find(it, Some).is_some())
        || is("container/network_policy/type", "allowlist")
        || is("environment/network_policy/type", "allowlist")
        || tool.find("container", Json::as_str).is_some()
        || tool.find("environment/container_id", Some).is_some()
}

pub(super) fn name(value: Json<'_>) -> Option<String> {
    (value.text().len() <= LONGEST_NAME).then(|| value.as_str())?.map(Into::into)
}

/// Servers also take `100.0` and `"100"`. A negative limit means none, to llama.cpp and Ollama.
pub(super) fn count(value: Json<'_>) -> Option<u64> {
    let number: f64 =
        (value.text().len() <= LONGEST_NAME).then(|| value.as_text())??.parse().ok()?;
    (number >= 0.0).then_some(number.ceil() as u64)
}

impl Replay {
    /// The `model` that the caller named in a JSON body, for a server that routes by it.
    ///
    /// The body is read once, for this and for every layer that it then passes through.
    pub fn model(&self) -> Result<&str, Failure> {
        let why = match self.read_once(ModelRequest::read) {
            Some(Ok(ModelRequest { model: Some(model), models, .. })) if models.len() == 1 => {
                return Ok(model);
            }
            Some(Ok(_)) => "it must be there once, as a string".to_owned(),
            Some(Err(invalid)) => invalid.to_string(),
            None => "the body is too large to hold".to_owned(),
        };
        let message = format!("expected a JSON object with a `model`: {why}");
        Err(Failure::new(Kind::InvalidRequest)
            .with_message(message)
            .with_delivery(Delivery::NotSent))
    }

    /// A copy that names `model`, for a server that is told the model in the path. A body that is not a JSON object stays as it is.
    #[must_use]
    pub fn with_model(&self, model: &str) -> Self {
        let Some(read) = ModelRequest::of(self).filter(|_| self.model().ok() != Some(model)) else {
            return self.clone();
        };
        let mut edits = Vec::new();
        read.set_model(&serde_json::Value::from(model).to_string().into(), &mut edits);
        self.clone().edited(edits).bytes().cloned().unwrap_or_default().into()
    }
}

pub(crate) fn asks_for_stream(request: &Request<Replay>) -> bool {
    request.uri().path().ends_with(":streamGenerateContent")
        || ModelRequest::of(request.body()).is_some_and(|it| it.stream)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::{any_json, seeded};

    const KEYS: &[&str] = &[
        "model",
        "stream",
        "stream_options",
        "include_usage",
        "max_tokens",
        "messages",
        "source",
        "data",
    ];

    proptest! {
        #![proptest_config(seeded(2_000))]

        #[test]
        fn a_request_is_read_and_edited_as_serde_json_would(mut value in any_json(KEYS), streams: bool, pretty: bool) {
            if streams && value.is_object() {
                value["stream"] = true.into();
            }
            let body = Replay::from(if pretty { format!(" {value:#}\n") } else { value.to_string() });
            let read = ModelRequest::of(&body);
            prop_assert_eq!(read.is_some(), value.is_object());
            let Some(read) = read else { return Ok(()) };
            prop_assert_eq!(body.model().ok(), value["model"].as_str());
            let limit = value["max_tokens"].as_f64().filter(|it| *it >= 0.0);
            prop_assert_eq!((read.stream, read.output.largest()), (value["stream"] == true, limit.map(|it| it.ceil() as u64)));

            let mut edits = Vec::from_iter(read.ask_for_usage(body.original().unwrap()));
            read.set_model(&r#""other""#.into(), &mut edits);
            value["model"] = json!("other");
            if read.stream && (value["stream_options"].is_object() || value["stream_options"].is_null()) {
                value["stream_options"]["include_usage"] = true.into();
            }
            let edited = body.clone().edited(edits);
            prop_assert_eq!(serde_json::from_slice::<Value>(edited.bytes().unwrap()).unwrap(), value);
        }
    }
}
