//! A message, as a chat completion's answer.

use std::time::UNIX_EPOCH;

use tower_belay::Failure;

use super::{Context, Direction, malformed, usage_in, write_event};
use crate::model::usage::Tokens;
use crate::translate::ModelApi;
use crate::translate::reasoning::{SIGNATURES, signature_line};
use crate::wire::json::{Array, Json, NULL, Object, Text, Write, object};

/// A reason that we do not know is passed on as it is.
fn finish_reason(stop_reason: &str, has_called: bool) -> &str {
    match stop_reason {
        "max_tokens" | "model_context_window_exceeded" => "length",
        "refusal" => "content_filter",
        "" | "end_turn" | "stop_sequence" | "tool_use" if has_called => "tool_calls",
        "" | "end_turn" | "stop_sequence" | "tool_use" => "stop",
        unknown => unknown,
    }
}

fn call(block: Json<'_>, arguments: impl Write, context: &Context) -> Object {
    let [id, name] = block.pick(["id", "name"]);
    let name = name.as_str().unwrap_or_default();
    let function = object! { "name": context.names.decode(&name), "arguments": arguments };
    object! { "id": id, "type": "function", "function": function }
}

fn arguments(block: Json<'_>) -> String {
    let input = block.get("input");
    String::from_utf8_lossy(if input.is_object() { input.text() } else { b"{}" }).into()
}

/// The fields that an answer, and each chunk of one, begins with.
#[derive(Default)]
struct Head {
    id: String,
    model: String,
    created: u64,
}

impl Head {
    fn of(message: Json<'_>) -> Self {
        let [id, model] =
            message.pick(["id", "model"]).map(|it| it.as_str().unwrap_or_default().into());
        Self { id, model, created: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() }
    }

    fn write(&self, kind: &str, choice: Option<Object>) -> Object {
        let choices = Array::default().with(choice.map(|it| it.with("index", 0u64)));
        object! { "id": &self.id, "object": kind, "created": self.created, "model": &self.model, "choices": choices }
    }
}

pub(super) fn whole(answer: Json<'_>, context: &Context) -> Result<Object, Failure> {
    let [content, stop_reason, usage] = answer.pick(["content", "stop_reason", "usage"]);
    if !content.is_array() {
        return Err(malformed("the answer is not a message"));
    }
    let (mut text, mut reasoning, mut signatures, mut calls) =
        (Text::default(), Text::default(), String::new(), Array::default());
    content.elements(|block| {
        let [kind, words, thinking, signature, data] =
            block.pick(["type", "text", "thinking", "signature", "data"]);
        let line = |length, it: Json<'_>| {
            signature_line(&context.tag, length, &it.as_str().unwrap_or_default())
        };
        match kind.word() {
            "text" => text.push("", words),
            "tool_use" => calls.push(call(block, arguments(block), context)),
            "thinking" => {
                reasoning.push("", thinking);
                signatures += &line(Some(thinking.as_str().unwrap_or_default().len()), signature);
            }
            "redacted_thinking" => signatures += &line(None, data),
            _ => {}
        }
    });
    let finish_reason = finish_reason(stop_reason.word(), !calls.is_empty());
    let mut message = object! { "role": "assistant", "reasoning_content": reasoning.non_empty() };
    message.set(SIGNATURES, Some(signatures).filter(|it| !it.is_empty()));
    match text.non_empty() {
        None if !calls.is_empty() => message.set("content", NULL),
        text => message.set("content", text.unwrap_or_default()),
    }
    let choice = object! { "message": message.with("tool_calls", calls.non_empty()), "finish_reason": finish_reason };
    let mut tokens = Tokens::default();
    tokens.absorb(usage);
    let usage = tokens.usage().map(|it| usage_in(ModelApi::Chat, it));
    Ok(Head::of(answer).write("chat.completion", Some(choice)).with("usage", usage))
}

pub(super) struct Chunks {
    context: Context,
    head: Option<Head>,
    tokens: Tokens,
    stop_reason: String,
    /// By the message's index, which counts blocks of every kind.
    open: Vec<(Option<u64>, Block)>,
    calls: usize,
    has_ended: bool,
}

enum Block {
    Thinking {
        length: usize,
        signature: String,
    },
    /// `unsent` is the input from the block's start, which stands unless deltas follow.
    Call {
        index: usize,
        unsent: Option<String>,
    },
}

/// Blocks should not overlap, but some servers' do.
const MOST_OPEN: usize = 256;
const LONGEST_SIGNATURE: usize = 8 << 20;

impl Chunks {
    pub(super) fn new(context: Context) -> Self {
        let (tokens, stop_reason, open) = Default::default();
        Self { context, head: None, tokens, stop_reason, open, calls: 0, has_ended: false }
    }

    fn chunk(&self, choice: Option<Object>) -> Object {
        self.head.as_ref().unwrap_or(&Head::default()).write("chat.completion.chunk", choice)
    }

    fn emit(&self, delta: Option<Object>, out: &mut Vec<u8>) {
        if let Some(delta) = delta.and_then(Object::non_empty) {
            write_event(
                out,
                None,
                self.chunk(Some(object! { "delta": delta, "finish_reason": NULL })),
            );
        }
    }

    fn start(&mut self, at: Option<u64>, block: Json<'_>) -> Option<Object> {
        let [kind, words, thinking, signature, data] =
            block.pick(["type", "text", "thinking", "signature", "data"]);
        match kind.word() {
            "text" => Some(object! { "content": words }).filter(|_| words.has_text()),
            "tool_use" => {
                let index = self.calls;
                self.calls += 1;
                self.open.push((at, Block::Call { index, unsent: Some(arguments(block)) }));
                Some(piece_of_call(index, call(block, "", &self.context)))
            }
            "thinking" => {
                let [words, signature] =
                    [thinking, signature].map(|it| it.as_str().unwrap_or_default());
                self.open.push((
                    at,
                    Block::Thinking { length: words.len(), signature: signature.into() },
                ));
                Some(object! { "reasoning_content": thinking }).filter(|_| thinking.has_text())
            }
            "redacted_thinking" => Some(self.signed(None, &data.as_str()?)),
            _ => None,
        }
    }

    fn delta(&mut self, at: Option<u64>, delta: Json<'_>) -> Option<Object> {
        let [text, json, thinking, more] =
            delta.pick(["text", "partial_json", "thinking", "signature"]);
        match self.open.iter_mut().rfind(|(index, _)| *index == at) {
            Some((_, Block::Call { index, unsent })) if json.has_text() => {
                *unsent = None;
                Some(piece_of_call(*index, object! { "function": object! { "arguments": json } }))
            }
            Some((_, Block::Thinking { length, signature })) => {
                *length += thinking.as_str().unwrap_or_default().len();
                signature.extend(more.as_str().filter(|_| signature.len() < LONGEST_SIGNATURE));
                Some(object! { "reasoning_content": thinking }).filter(|_| thinking.has_text())
            }
            _ => Some(object! { "content": text }),
        }
    }

    fn stop(&self, block: Block) -> Option<Object> {
        match block {
            Block::Thinking { length, signature } => Some(self.signed(Some(length), &signature)),
            Block::Call { index, unsent } => {
                Some(piece_of_call(index, object! { "function": object! { "arguments": unsent? } }))
            }
        }
    }

    fn signed(&self, length: Option<usize>, signature: &str) -> Object {
        Object::default().with(SIGNATURES, signature_line(&self.context.tag, length, signature))
    }
}

fn piece_of_call(index: usize, piece: Object) -> Object {
    object! { "tool_calls": Array::default().with(piece.with("index", index)) }
}

impl Direction for Chunks {
    fn read(&mut self, event: Json<'_>, out: &mut Vec<u8>) -> Result<(), Failure> {
        let [kind, index, message, block, delta, usage] =
            event.pick(["type", "index", "message", "content_block", "delta", "usage"]);
        let said = match kind.word() {
            "message_start" => {
                self.head = Some(Head::of(message));
                self.tokens.absorb(message.get("usage"));
                Some(object! { "role": "assistant", "content": "" })
            }
            "content_block_start" if self.open.len() == MOST_OPEN => {
                return Err(malformed("over 256 blocks are open"));
            }
            "content_block_start" => self.start(index.as_u64(), block),
            "content_block_delta" => self.delta(index.as_u64(), delta),
            "content_block_stop" => {
                let block = self.open.extract_if(.., |(at, _)| *at == index.as_u64()).next();
                block.and_then(|(_, block)| self.stop(block))
            }
            "message_delta" => {
                self.tokens.absorb(usage);
                delta
                    .get("stop_reason")
                    .as_str()
                    .into_iter()
                    .for_each(|it| self.stop_reason = it.into());
                None
            }
            "message_stop" => return self.end(out),
            _ => None,
        };
        self.emit(said, out);
        Ok(())
    }

    fn end(&mut self, out: &mut Vec<u8>) -> Result<(), Failure> {
        if std::mem::replace(&mut self.has_ended, true) {
            return Ok(());
        }
        if self.head.is_none() {
            return Err(malformed("the stream is not a message"));
        }
        for (_, block) in std::mem::take(&mut self.open) {
            self.emit(self.stop(block), out);
        }
        let finish_reason = finish_reason(&self.stop_reason, self.calls > 0);
        write_event(
            out,
            None,
            self.chunk(Some(
                object! { "delta": Object::default(), "finish_reason": finish_reason },
            )),
        );
        if let Some(usage) = self.tokens.usage().filter(|_| self.context.shows_usage) {
            write_event(out, None, self.chunk(None).with("usage", usage_in(ModelApi::Chat, usage)));
        }
        out.extend_from_slice(b"data: [DONE]\n\n");
        Ok(())
    }
}
