//! Writes an answer.

use std::mem::take;

use tower_belay::{Failure, Usage};

use super::echo::ToolKind;
use super::tools::INPUT;
use crate::conversation::answer::{
    Answer, Block, Caller, Ending, Event, Head, Speaker, Stop, malformed,
};
use crate::conversation::ids;
use crate::conversation::request::{Call, Seal};
use crate::model::items::new_id;
use crate::wire::framing::write_event;
use crate::wire::json::{Array, Json, Object, OrNull, Text, Verbatim, Write, object};

/// The last event repeats the whole answer, so a stream has to keep it.
const LARGEST_ANSWER: usize = 32 << 20;
const LONGEST_CALL_ID: usize = 64;

/// Cached tokens are counted within the input.
pub(in crate::conversation) fn write_usage(usage: Usage) -> Object {
    object! {
        "input_tokens": usage.input(),
        "output_tokens": usage.output(),
        "total_tokens": usage.total(),
        "input_tokens_details": object! { "cached_tokens": usage.cache_read(), "cache_write_tokens": usage.cache_write() },
        "output_tokens_details": object! { "reasoning_tokens": 0u64 },
    }
}

pub(crate) fn output_text(words: impl Write) -> Object {
    object! { "type": "output_text", "text": words, "annotations": Array::default(), "logprobs": Array::default() }
}

pub(in crate::conversation) fn write_answer(answer: Answer, caller: Caller) -> Object {
    let mut voice = Voice { head: answer.head, ..Voice::new(caller) };
    for block in answer.blocks {
        let (prose, text, seal) = match block {
            Block::Text(text) => (Prose::Text, text, None),
            Block::Refusal(text) => (Prose::Refusal, text, None),
            Block::Thought(text, seal) => (Prose::Thought, text, seal),
            Block::Call(call) => {
                let item = voice.call_item(&call).whole();
                voice.output.push(item);
                continue;
            }
        };
        let sealed = seal.unwrap_or_default().marked_with(&voice.caller.tag, &text);
        voice.output.push(Open { text, ..Open::new(prose) }.item("completed", Some(&sealed)));
    }
    voice.response(Some(&answer.ending))
}

/// The kinds of item whose text comes in pieces.
#[derive(Clone, Copy, PartialEq)]
enum Prose {
    Text,
    Refusal,
    Thought,
}

struct Open {
    prose: Prose,
    id: String,
    text: Text,
}

impl Open {
    fn new(prose: Prose) -> Self {
        Self {
            prose,
            id: new_id(if prose == Prose::Thought { "rs" } else { "msg" }),
            text: Text::default(),
        }
    }

    fn part(&self) -> Object {
        match self.prose {
            Prose::Text => output_text(&self.text),
            Prose::Refusal => object! { "type": "refusal", "refusal": &self.text },
            Prose::Thought => object! { "type": "summary_text", "text": &self.text },
        }
    }

    fn item(&self, status: &str, sealed: Option<&Text>) -> Object {
        let parts = Array::from_iter((!self.text.is_empty()).then(|| self.part()));
        match self.prose {
            Prose::Thought => {
                object! { "id": &self.id, "type": "reasoning", "summary": parts, "encrypted_content": sealed }
            }
            Prose::Text | Prose::Refusal => {
                object! { "id": &self.id, "type": "message", "status": status, "role": "assistant", "content": parts }
            }
        }
    }

    /// The names of the events about its part and about its text.
    fn events(&self) -> (&'static str, &'static str) {
        match self.prose {
            Prose::Text => ("content_part", "output_text"),
            Prose::Refusal => ("content_part", "refusal"),
            Prose::Thought => ("reasoning_summary_part", "reasoning_summary_text"),
        }
    }

    fn place(&self) -> Object {
        let index = if self.prose == Prose::Thought { "summary_index" } else { "content_index" };
        object! { "item_id": &self.id }.with(index, 0u64)
    }

    fn place_of_text(&self) -> Object {
        self.place().with("logprobs", (self.prose == Prose::Text).then(Array::default))
    }
}

/// A call, as the caller declared its tool.
struct CallItem {
    id: String,
    head: Vec<u8>,
    /// The field that has its input, that input as JSON, and the name of the events that bring it.
    field: &'static str,
    input: Vec<u8>,
    events: Option<&'static str>,
}

impl CallItem {
    fn with(&self, status: &str, input: &[u8]) -> Object {
        Json::trusted(&self.head)
            .without(&[])
            .with("status", status)
            .with(self.field, Verbatim(input))
    }

    fn whole(&self) -> Object {
        self.with("completed", &self.input)
    }
}

pub(in crate::conversation) struct Voice {
    caller: Caller,
    id: String,
    head: Head,
    sequence: u64,
    open: Option<Open>,
    /// The items that are done, and how many those are.
    output: Array,
    index: usize,
}

impl Voice {
    pub(in crate::conversation) fn new(caller: Caller) -> Self {
        let (head, output) = Default::default();
        Self { caller, id: new_id("resp"), head, sequence: 0, open: None, output, index: 0 }
    }

    fn response(&self, ending: Option<&Ending>) -> Object {
        let reason = ending.and_then(|it| match &it.stop {
            Stop::Done | Stop::Sequence(_) => None,
            Stop::Length => Some("max_output_tokens"),
            Stop::Filtered => Some("content_filter"),
            Stop::Other(reason) => Some(&**reason),
        });
        let status = match (ending, reason) {
            (None, _) => "in_progress",
            (_, None) => "completed",
            (_, Some(_)) => "incomplete",
        };
        let response = object! {
            "id": &self.id,
            "object": "response",
            "created_at": self.head.created,
            "completed_at": OrNull((status == "completed").then_some(self.head.created)),
            "status": status,
            "incomplete_details": OrNull(reason.map(|it| object! { "reason": it })),
            "model": &self.head.model,
            "output": &self.output,
            "usage": OrNull(ending.and_then(|it| it.usage).map(write_usage)),
        };
        response.and(self.caller.echo.settings())
    }

    fn call_item(&mut self, call: &Call) -> CallItem {
        let call_id = Some(self.caller.ids.next(&call.id)).filter(|it| it.len() <= LONGEST_CALL_ID);
        let call_id = call_id.unwrap_or_else(|| ids::short(&call.id));
        let shape = self.caller.echo.shapes.get(&call.name);
        let named = |kind: &str| {
            let (name, namespace) =
                shape.map_or((&call.name, &None), |it| (&it.name, &it.namespace));
            object! { "type": kind, "name": name, "namespace": namespace }
        };
        let arguments = Json::trusted(call.arguments.as_bytes());
        let (prefix, head, field, input, events) = match shape
            .map_or(ToolKind::Function, |it| it.kind)
        {
            ToolKind::Function => (
                "fc",
                named("function_call"),
                "arguments",
                call.arguments.to_json(),
                Some("function_call_arguments"),
            ),
            ToolKind::Custom => {
                let input = free_text(arguments)
                    .map_or_else(|| call.arguments.to_json(), |it| it.to_json());
                ("ctc", named("custom_tool_call"), "input", input, Some("custom_tool_call_input"))
            }
            ToolKind::Search => (
                "tsc",
                object! { "type": "tool_search_call", "execution": "client" },
                "arguments",
                arguments.to_json(),
                None,
            ),
        };
        let id = new_id(prefix);
        CallItem {
            head: head.with("id", &id).with("call_id", call_id).to_json(),
            id,
            field,
            input,
            events,
        }
    }

    fn emit(&mut self, name: &str, fields: Object, out: &mut Vec<u8>) {
        let name = format!("response.{name}");
        write_event(
            out,
            Some(&name),
            object! { "type": &name, "sequence_number": self.sequence }.and(fields),
        );
        self.sequence += 1;
    }

    fn emit_inside(&mut self, (what, step): (&str, &str), fields: Object, out: &mut Vec<u8>) {
        self.emit(&format!("{what}.{step}"), fields.with("output_index", self.index), out);
    }

    fn add_item(&mut self, item: Object, out: &mut Vec<u8>) {
        self.emit_inside(("output_item", "added"), object! { "item": item }, out);
    }

    fn end_item(&mut self, item: Object, out: &mut Vec<u8>) {
        self.emit_inside(("output_item", "done"), object! { "item": &item }, out);
        self.output.push(item);
        self.index += 1;
    }

    /// Takes the item in progress if it is of this kind, and otherwise begins one.
    fn take_open(&mut self, prose: Prose, out: &mut Vec<u8>) -> Open {
        self.open.take_if(|it| it.prose == prose).unwrap_or_else(|| {
            self.close(&Seal::default(), out);
            let open = Open::new(prose);
            self.add_item(open.item("in_progress", None), out);
            open
        })
    }

    /// A caller that has not asked for a summary may not know its events, and gets it with its item.
    fn streams(&self, prose: Prose) -> bool {
        prose != Prose::Thought || self.caller.shows_reasoning
    }

    fn write_piece(&mut self, prose: Prose, words: &Text, out: &mut Vec<u8>) {
        let mut open = self.take_open(prose, out);
        let (part, text) = open.events();
        if open.text.is_empty() && self.streams(prose) {
            self.emit_inside((part, "added"), open.place().with("part", open.part()), out);
        }
        if self.streams(prose) {
            self.emit_inside((text, "delta"), open.place_of_text().with("delta", words), out);
        }
        open.text.append("", words);
        self.open = Some(open);
    }

    fn close(&mut self, seal: &Seal, out: &mut Vec<u8>) {
        let Some(open) = take(&mut self.open) else { return };
        let (part, text) = open.events();
        if !open.text.is_empty() && self.streams(open.prose) {
            let field = if open.prose == Prose::Refusal { "refusal" } else { "text" };
            self.emit_inside((text, "done"), open.place_of_text().with(field, &open.text), out);
            self.emit_inside((part, "done"), open.place().with("part", open.part()), out);
        }
        self.end_item(
            open.item("completed", Some(&seal.marked_with(&self.caller.tag, &open.text))),
            out,
        );
    }

    fn write_call(&mut self, call: &Call, out: &mut Vec<u8>) {
        self.close(&Seal::default(), out);
        let item = self.call_item(call);
        self.add_item(item.with("in_progress", item.events.map_or(&item.input, |_| br#""""#)), out);
        if let Some(events) = item.events {
            let with = |field| object! { "item_id": &item.id }.with(field, Verbatim(&item.input));
            self.emit_inside((events, "delta"), with("delta"), out);
            let name = Json::trusted(&item.head).get("name");
            self.emit_inside((events, "done"), with(item.field).with("name", name), out);
        }
        self.end_item(item.whole(), out);
    }
}

/// A model may give its one argument a name of its own.
fn free_text(arguments: Json<'_>) -> Option<Json<'_>> {
    let (mut only, mut count) = (Json::NULL, 0);
    arguments.fields(|_, value| (only, count) = (value, count + 1));
    Some(if count == 1 { only } else { arguments.get(INPUT) }).filter(|it| it.is_string())
}

impl Speaker for Voice {
    fn say(&mut self, event: Event, out: &mut Vec<u8>) -> Result<(), Failure> {
        match event {
            Event::Begin(head) => {
                self.head = head;
                for name in ["created", "in_progress"] {
                    self.emit(name, object! { "response": self.response(None) }, out);
                }
            }
            Event::Text(words) => self.write_piece(Prose::Text, &words, out),
            Event::Refusal(words) => self.write_piece(Prose::Refusal, &words, out),
            Event::Thinking(words) => self.write_piece(Prose::Thought, &words, out),
            Event::Sealed(seal) => {
                self.open = Some(self.take_open(Prose::Thought, out));
                self.close(&seal, out);
            }
            Event::Call(call) => self.write_call(&call, out),
            Event::End(ending) => {
                self.close(&Seal::default(), out);
                let is_whole = matches!(ending.stop, Stop::Done | Stop::Sequence(_));
                let response = object! { "response": self.response(Some(&ending)) };
                self.emit(if is_whole { "completed" } else { "incomplete" }, response, out);
            }
        }
        match self.output.bytes() + self.open.as_ref().map_or(0, |it| it.text.bytes())
            <= LARGEST_ANSWER
        {
            true => Ok(()),
            false => Err(malformed("the answer is over 32 MiB")),
        }
    }
}
