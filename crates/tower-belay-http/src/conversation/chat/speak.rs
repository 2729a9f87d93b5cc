//! Writes an answer.

use tower_belay::{Failure, Usage};

use crate::conversation::answer::{Answer, Block, Caller, Event, Head, Speaker, Stop};
use crate::conversation::ids;
use crate::conversation::request::Call;
use crate::conversation::seal::SIGNATURES;
use crate::model::items::new_id;
use crate::wire::framing::write_event;
use crate::wire::json::{Array, NULL, Object, OrNull, Text, object};

fn finish_reason(stop: &Stop, has_called: bool) -> &str {
    match stop {
        Stop::Done | Stop::Sequence(_) if has_called => "tool_calls",
        Stop::Done | Stop::Sequence(_) => "stop",
        Stop::Length => "length",
        Stop::Filtered => "content_filter",
        Stop::Other(reason) => reason,
    }
}

fn call(call: &Call) -> Object {
    let function = object! { "name": &call.name, "arguments": &call.arguments };
    let id = if call.id.is_empty() { ids::short(&new_id("call")) } else { call.id.clone() };
    object! { "id": id, "type": "function", "function": function }
}

fn envelope(head: &Head, kind: &str, choice: Option<Object>) -> Object {
    let choices = Array::from_iter(choice.map(|it| it.with("index", 0u64).with("logprobs", NULL)));
    object! { "id": &head.id, "object": kind, "created": head.created, "model": &head.model, "choices": choices }
}

fn length(thought: &Text) -> usize {
    thought.decoded().unwrap_or_default().len()
}

/// Cached tokens are counted within the prompt.
pub(in crate::conversation) fn write_usage(usage: Usage) -> Object {
    object! {
        "prompt_tokens": usage.input(),
        "completion_tokens": usage.output(),
        "total_tokens": usage.total(),
        "prompt_tokens_details": object! { "cached_tokens": usage.cache_read(), "cache_write_tokens": usage.cache_write() },
    }
}

pub(in crate::conversation) fn write_answer(answer: &Answer, caller: &Caller) -> Object {
    let [mut text, mut refusal, mut reasoning] = <[Text; 3]>::default();
    let (mut signatures, mut calls) = (String::new(), Array::default());
    for block in &answer.blocks {
        match block {
            Block::Text(words) => text.append("", words),
            Block::Refusal(words) => refusal.append("", words),
            Block::Thought(words, seal) => {
                reasoning.append("", words);
                signatures.extend(seal.as_ref().map(|it| it.line(&caller.tag, length(words))));
            }
            Block::Call(it) => calls.push(call(it)),
        }
    }
    let finish_reason = finish_reason(&answer.ending.stop, !calls.is_empty());
    let text = Some(text).filter(|it| !it.is_empty() || (calls.is_empty() && refusal.is_empty()));
    let message = object! {
        "role": "assistant",
        "content": OrNull(text),
        "refusal": OrNull(refusal.non_empty()),
        "reasoning_content": reasoning.non_empty(),
        "tool_calls": calls.non_empty(),
    };
    let message = message.with(SIGNATURES, Some(signatures).filter(|it| !it.is_empty()));
    let choice = object! { "message": message, "finish_reason": finish_reason };
    envelope(&answer.head, "chat.completion", Some(choice))
        .with("usage", answer.ending.usage.map(write_usage))
}

pub(in crate::conversation) struct Voice {
    caller: Caller,
    head: Head,
    /// The length of the thought in progress.
    thought: usize,
    calls: usize,
}

impl Voice {
    pub(in crate::conversation) fn new(caller: Caller) -> Self {
        Self { caller, head: Head::default(), thought: 0, calls: 0 }
    }

    fn chunk(&self, choice: Option<Object>) -> Object {
        envelope(&self.head, "chat.completion.chunk", choice)
    }
}

impl Speaker for Voice {
    fn say(&mut self, event: Event, out: &mut Vec<u8>) -> Result<(), Failure> {
        let delta = match event {
            Event::Begin(head) => {
                self.head = head;
                object! { "role": "assistant", "content": "" }
            }
            Event::Text(words) => object! { "content": words },
            Event::Refusal(words) => object! { "refusal": words },
            Event::Thinking(words) => {
                self.thought += length(&words);
                object! { "reasoning_content": words }
            }
            Event::Sealed(seal) => {
                let line = seal.line(&self.caller.tag, std::mem::take(&mut self.thought));
                Object::default().with(SIGNATURES, line)
            }
            Event::Call(it) => {
                self.calls += 1;
                object! { "tool_calls": Array::from_iter([call(&it).with("index", self.calls - 1)]) }
            }
            Event::End(ending) => {
                let reason = finish_reason(&ending.stop, self.calls > 0);
                let choice = object! { "delta": Object::default(), "finish_reason": reason };
                write_event(out, None, self.chunk(Some(choice)));
                if let Some(usage) = ending.usage.filter(|_| self.caller.shows_usage) {
                    write_event(out, None, self.chunk(None).with("usage", write_usage(usage)));
                }
                out.extend_from_slice(b"data: [DONE]\n\n");
                return Ok(());
            }
        };
        write_event(out, None, self.chunk(Some(object! { "delta": delta, "finish_reason": NULL })));
        Ok(())
    }
}
