//! A request's turns, as far as its calls and their results go. An edit leaves every other byte as it is.

use std::borrow::Cow;

use super::Codec;
use super::expected::Expected;
use crate::wire::json::{Array, Json, Object, Text, Write, object};
use crate::wire::splice::Edit;

/// No model's context holds so many.
const MOST_TURNS: usize = 100_000;

pub(crate) struct History<'a> {
    pub(crate) api: Codec,
    body: &'a [u8],
    list: Json<'a>,
    pub(crate) turns: Vec<Turn<'a>>,
}

#[derive(Default)]
pub(crate) struct Turn<'a> {
    pub(crate) json: Json<'a>,
    pub(crate) speaker: Speaker,
    pub(crate) calls: Vec<Call<'a>>,
    pub(crate) results: Vec<ToolResult<'a>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Speaker {
    /// It has the user's own words, after any results.
    User,
    Assistant,
    /// Only the backend knows what it holds.
    Stored,
    #[default]
    Other,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Call<'a> {
    pub(crate) id: Json<'a>,
    pub(crate) name: Json<'a>,
    pub(crate) arguments: Json<'a>,
    takes_text: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct ToolResult<'a> {
    pub(crate) id: Json<'a>,
    pub(crate) content: Json<'a>,
    /// Its turn, or its block.
    pub(crate) whole: Json<'a>,
}

impl<'a> Expected<'a> {
    pub(crate) fn history(self) -> Option<History<'a>> {
        let (list, mut turns) = (self.at(Some(self.request.turns.as_ref()?)), Vec::new());
        let read = list.try_elements(|json| {
            turns.push(match self.api {
                Codec::Chat => chat_turn(json),
                Codec::Messages => messages_turn(json),
                Codec::Responses => responses_turn(json),
            });
            (turns.len() <= MOST_TURNS).then_some(()).ok_or(())
        });
        read.ok().map(|()| History { api: self.api, body: self.body, list, turns })
    }
}

fn speaker(role: Json<'_>) -> Speaker {
    match role.word() {
        "user" => Speaker::User,
        "assistant" => Speaker::Assistant,
        _ => Speaker::Other,
    }
}

fn chat_turn(json: Json<'_>) -> Turn<'_> {
    let [role, content, calls, id] = json.pick(["role", "content", "tool_calls", "tool_call_id"]);
    let mut turn = Turn { json, speaker: speaker(role), ..Turn::default() };
    turn.results.extend((role.word() == "tool").then_some(ToolResult { id, content, whole: json }));
    calls.elements(|call| {
        let [id, function, custom] = call.pick(["id", "function", "custom"]);
        let [name, arguments] = match function.is_object() {
            true => function.pick(["name", "arguments"]),
            false => custom.pick(["name", "input"]),
        };
        turn.calls.push(Call { id, name, arguments, takes_text: false });
    });
    turn
}

fn messages_turn(json: Json<'_>) -> Turn<'_> {
    let [role, blocks] = json.pick(["role", "content"]);
    let (mut turn, mut has_words) =
        (Turn { json, speaker: speaker(role), ..Turn::default() }, false);
    blocks.elements(|whole| {
        let [kind, id, name, arguments, answers, content, text] =
            whole.pick(["type", "id", "name", "input", "tool_use_id", "content", "text"]);
        match kind.word() {
            "tool_use" => turn.calls.push(Call { id, name, arguments, takes_text: false }),
            "tool_result" => turn.results.push(ToolResult { id: answers, content, whole }),
            // Claude Code adds these to a turn of results by itself.
            _ => has_words |= text.has_text() && !text.word().starts_with("<system-reminder>"),
        }
    });
    if !turn.results.is_empty() && !has_words {
        turn.speaker = Speaker::Other;
    }
    turn
}

fn responses_turn(json: Json<'_>) -> Turn<'_> {
    let [kind, role, id, name, arguments, input, content] =
        json.pick(["type", "role", "call_id", "name", "arguments", "input", "output"]);
    let mut turn = Turn { json, speaker: speaker(role), ..Turn::default() };
    match kind.word() {
        "function_call" => turn.calls.push(Call { id, name, arguments, takes_text: false }),
        "custom_tool_call" => {
            turn.calls.push(Call { id, name, arguments: input, takes_text: true })
        }
        "function_call_output" | "custom_tool_call_output" => {
            turn.results.push(ToolResult { id, content, whole: json });
        }
        "item_reference" | "" if role.is_null() => turn.speaker = Speaker::Stored,
        _ => {}
    }
    turn
}

impl<'a> Call<'a> {
    /// One that only the backend has stored.
    pub(crate) fn stored(id: Json<'a>) -> Self {
        Self { id, ..Self::default() }
    }
}

impl ToolResult<'_> {
    /// What the model reads, without the marks for caching that clients move about.
    pub(crate) fn words(&self) -> Cow<'_, [u8]> {
        if !self.content.is_array() {
            return self.content.inside_quotes().unwrap_or(self.content.text()).into();
        }
        let mut words = Vec::new();
        self.content.elements(|part| match part.get("text").inside_quotes() {
            Some(text) => words.extend_from_slice(text),
            None => part.without(&["cache_control", "prompt_cache_breakpoint"]).write(&mut words),
        });
        words.into()
    }

    /// Whether it is what makes a tool available, so that it cannot be done without.
    pub(crate) fn loads_tools(&self) -> bool {
        self.content.find("*/tool_name", Some).is_some()
    }
}

impl History<'_> {
    pub(crate) fn results(&self) -> impl DoubleEndedIterator<Item = &ToolResult<'_>> {
        self.turns.iter().flat_map(|turn| &turn.results)
    }

    pub(crate) fn replace(&self, old: Json<'_>, new: impl Write) -> Edit {
        Edit::new(old.range_in(self.body), new.to_json())
    }

    pub(crate) fn replace_turns(&self, turns: Array) -> Edit {
        self.replace(self.list, turns)
    }

    /// The user's turn, if a request to Responses gives just its words.
    pub(crate) fn opening(&self) -> Option<Object> {
        self.list.is_string().then(|| object! { "role": "user", "content": self.list })
    }

    /// Puts `text` after the `content` of a turn or a result, which is a string or a list of parts.
    pub(crate) fn append(&self, content: Json<'_>, text: &str) -> Option<Edit> {
        if content.is_string() {
            let mut longer = Text::from(content);
            longer.append(r"\n\n", &text.into());
            return Some(self.replace(content, longer));
        }
        let kind = if self.api == Codec::Responses { "input_text" } else { "text" };
        let mut parts = Array::default();
        content.elements(|part| parts.push(part));
        parts.push(object! { "type": kind, "text": text });
        content.is_array().then(|| self.replace(content, parts))
    }

    /// Has the user say `text`, after any `answer` of the assistant's. Some models insist that roles alternate.
    pub(crate) fn say(&self, answer: Option<&str>, text: &str) -> Option<Edit> {
        let last = self.turns.last().map_or(Json::NULL, |it| it.json);
        if answer.is_none() && last.get("role").word() == "user" {
            return self.append(last.get("content"), text);
        }
        let turn = |role, content| object! { "role": role, "content": content };
        let mut turns = Array::from_iter(self.opening());
        self.turns.iter().for_each(|it| turns.push(it.json));
        turns.push(answer.map(|it| turn("assistant", it)));
        turns.push(turn("user", text));
        Some(self.replace_turns(turns))
    }

    /// A result that says that `call` has failed. For messages it is a block, and otherwise a turn.
    pub(crate) fn failed(&self, call: &Call<'_>, text: &str) -> Object {
        match self.api {
            Codec::Chat => object! { "role": "tool", "tool_call_id": call.id, "content": text },
            Codec::Messages => {
                object! { "type": "tool_result", "tool_use_id": call.id, "content": text, "is_error": true }
            }
            Codec::Responses => {
                let kind = if call.takes_text {
                    "custom_tool_call_output"
                } else {
                    "function_call_output"
                };
                object! { "type": kind, "call_id": call.id, "output": text }
            }
        }
    }
}
