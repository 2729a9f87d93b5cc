//! Writes an answer.

use tower_belay::{Failure, Usage};

use crate::conversation::answer::{Answer, Block, Caller, Event, Head, Speaker, Stop};
use crate::conversation::request::{Call, Seal};
use crate::wire::framing::write_event;
use crate::wire::json::{Array, NULL, Object, OrNull, Verbatim, Write, object};

/// Cached tokens are counted beside the input.
pub(in crate::conversation) fn write_usage(usage: Usage) -> Object {
    let (read, written) = (usage.cache_read(), usage.cache_write());
    let counts = object! {
        "input_tokens": usage.input().saturating_sub(read).saturating_sub(written),
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "output_tokens": usage.output(),
    };
    counts.with_nulls(&["output_tokens_details", "server_tool_use"])
}

fn message(head: &Head, content: Array, usage: Usage, ending: Object) -> Object {
    let usage = write_usage(usage).with_nulls(&["cache_creation", "inference_geo", "service_tier"]);
    let message = ending.with("id", &head.id).with("type", "message").with("role", "assistant");
    message.with("model", &head.model).with("content", content).with("usage", usage)
}

fn ending(reason: Option<&str>, sequence: Option<&String>) -> Object {
    object! { "stop_reason": OrNull(reason), "stop_sequence": OrNull(sequence), "stop_details": NULL, "container": NULL }
}

fn text(words: impl Write) -> Object {
    object! { "type": "text", "text": words, "citations": NULL }
}

fn thinking(words: impl Write, signature: &str) -> Object {
    object! { "type": "thinking", "thinking": words, "signature": signature }
}

pub(in crate::conversation) fn write_answer(answer: Answer, caller: Caller) -> Object {
    let (mut voice, mut content) = (Voice::new(caller), Array::default());
    for block in answer.blocks {
        voice.has_refused |= matches!(block, Block::Refusal(_));
        match block {
            Block::Text(words) | Block::Refusal(words) => content.push(text(words)),
            Block::Thought(words, seal) => {
                let signature = voice.sign(&seal.unwrap_or_default());
                content.push(signature.map(|it| thinking(words, &it)));
            }
            Block::Call(call) => {
                content.push(voice.stand_in().map(|it| thinking("", &it)));
                content.push(voice.tool_use(&call, call.arguments.as_bytes()));
            }
        }
    }
    message(
        &answer.head,
        content,
        answer.ending.usage.unwrap_or_default(),
        voice.ending(&answer.ending.stop),
    )
}

pub(in crate::conversation) struct Voice {
    caller: Caller,
    open: Option<Open>,
    /// How many blocks have been closed.
    index: usize,
    has_thought: bool,
    has_called: bool,
    has_refused: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Open {
    Thinking,
    Text,
}

fn emit(out: &mut Vec<u8>, name: &str, fields: Object) {
    write_event(out, Some(name), fields.with("type", name));
}

impl Voice {
    pub(in crate::conversation) fn new(caller: Caller) -> Self {
        Self {
            caller,
            open: None,
            index: 0,
            has_thought: false,
            has_called: false,
            has_refused: false,
        }
    }

    /// `None` if the caller is not shown thoughts.
    fn sign(&mut self, seal: &Seal) -> Option<String> {
        self.has_thought = true;
        self.caller.shows_reasoning.then(|| seal.marked(&self.caller.tag))
    }

    /// The signature of an empty thought, if one has to come before a call.
    fn stand_in(&mut self) -> Option<String> {
        (self.caller.must_think && !self.has_thought).then(|| self.sign(&Seal::default()))?
    }

    fn tool_use(&mut self, call: &Call, input: &[u8]) -> Object {
        self.has_called = true;
        let (id, caller) = (self.caller.ids.next(&call.id), object! { "type": "direct" });
        object! { "type": "tool_use", "id": id, "name": &call.name, "input": Verbatim(input), "caller": caller }
    }

    fn ending(&self, stop: &Stop) -> Object {
        let (reason, sequence) = match stop {
            Stop::Done | Stop::Sequence(_) if self.has_called => ("tool_use", None),
            Stop::Done | Stop::Sequence(_) if self.has_refused => ("refusal", None),
            Stop::Done => ("end_turn", None),
            Stop::Sequence(sequence) => ("stop_sequence", Some(sequence)),
            Stop::Length => ("max_tokens", None),
            Stop::Filtered => ("refusal", None),
            Stop::Other(reason) => (&**reason, None),
        };
        ending(Some(reason), sequence)
    }

    fn start(&self, block: Object, out: &mut Vec<u8>) {
        emit(out, "content_block_start", object! { "index": self.index, "content_block": block });
    }

    fn delta(&self, delta: Object, out: &mut Vec<u8>) {
        emit(out, "content_block_delta", object! { "index": self.index, "delta": delta });
    }

    fn stop(&mut self, out: &mut Vec<u8>) {
        emit(out, "content_block_stop", object! { "index": self.index });
        (self.index, self.open) = (self.index + 1, None);
    }

    fn switch_to(&mut self, block: Option<Open>, out: &mut Vec<u8>) {
        match self.open {
            open if open == block => return,
            Some(Open::Thinking) => {
                let signature = self.sign(&Seal::default());
                self.end_thought(signature, out);
            }
            Some(Open::Text) => self.stop(out),
            None => {}
        }
        match block {
            Some(Open::Thinking) => self.start(thinking("", ""), out),
            Some(Open::Text) => self.start(text(""), out),
            None => {}
        }
        self.open = block;
    }

    fn end_thought(&mut self, signature: Option<String>, out: &mut Vec<u8>) {
        if let Some(signature) = signature {
            self.switch_to(Some(Open::Thinking), out);
            self.delta(object! { "type": "signature_delta", "signature": signature }, out);
            self.stop(out);
        }
    }
}

impl Speaker for Voice {
    fn say(&mut self, event: Event, out: &mut Vec<u8>) -> Result<(), Failure> {
        self.has_refused |= matches!(event, Event::Refusal(_));
        match event {
            Event::Begin(head) => {
                let message =
                    message(&head, Array::default(), Usage::default(), ending(None, None));
                emit(out, "message_start", object! { "message": message });
            }
            Event::Text(words) | Event::Refusal(words) => {
                self.switch_to(Some(Open::Text), out);
                self.delta(object! { "type": "text_delta", "text": words }, out);
            }
            Event::Thinking(_) if !self.caller.shows_reasoning => {}
            Event::Thinking(words) => {
                self.switch_to(Some(Open::Thinking), out);
                self.delta(object! { "type": "thinking_delta", "thinking": words }, out);
            }
            Event::Sealed(seal) => {
                let signature = self.sign(&seal);
                self.end_thought(signature, out);
            }
            Event::Call(call) => {
                self.switch_to(None, out);
                let signature = self.stand_in();
                self.end_thought(signature, out);
                let block = self.tool_use(&call, b"{}");
                self.start(block, out);
                self.delta(
                    object! { "type": "input_json_delta", "partial_json": call.arguments },
                    out,
                );
                self.stop(out);
            }
            Event::End(ending) => {
                self.switch_to(None, out);
                let usage = write_usage(ending.usage.unwrap_or_default());
                emit(
                    out,
                    "message_delta",
                    object! { "delta": self.ending(&ending.stop), "usage": usage },
                );
                emit(out, "message_stop", Object::default());
            }
        }
        Ok(())
    }
}
