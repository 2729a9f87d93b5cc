//! Reads an answer.

use std::ops::RangeFrom;

use tower_belay::Failure;

use crate::conversation::answer::{Ending, Event, Head, Listener, Signs, Stop, malformed, said};
use crate::conversation::calls::{OpenCalls, Piece};
use crate::conversation::request::Seal;
use crate::model::usage::Tokens;
use crate::wire::json::Json;

#[derive(Default)]
pub(in crate::conversation) struct Chunks {
    has_begun: bool,
    is_thinking: bool,
    calls: OpenCalls,
    stop: Stop,
    tokens: Tokens,
    signs: Signs,
}

impl Chunks {
    /// `field` is where a choice has its message, or a piece of it.
    fn read(&mut self, answer: Json, field: &str, events: &mut Vec<Event>) -> Result<(), Failure> {
        let [choices, usage, groq] = answer.pick(["choices", "usage", "x_groq"]);
        [usage, groq.get("usage")].into_iter().for_each(|it| self.tokens.absorb(it));
        // We ask for one choice, but some gateways give the text and each call a choice of its own.
        let mut position = 0..;
        choices.try_elements(|choice| {
            // Azure's first chunk has no id, and no choices.
            if !std::mem::replace(&mut self.has_begun, true) {
                events.push(Event::Begin(Head::of(answer)));
            }
            self.read_choice(choice, field, &mut position, events)
        })
    }

    fn read_choice(
        &mut self,
        choice: Json,
        field: &str,
        position: &mut RangeFrom<u64>,
        events: &mut Vec<Event>,
    ) -> Result<(), Failure> {
        let [message, finish, sequence, usage] =
            choice.pick([field, "finish_reason", "stop_reason", "usage"]);
        self.tokens.absorb(usage);
        if finish.has_text() {
            self.stop = stop(finish.word(), sequence);
            (self.signs.has_stopped, self.signs.claims_calls) =
                (true, finish.word() == "tool_calls");
        }

        let [content, refusal, thought, other_thought, calls, others @ ..] = message.pick([
            "content",
            "refusal",
            "reasoning_content",
            "reasoning",
            "tool_calls",
            "function_call",
            "audio",
            "images",
        ]);
        self.signs.has_other_output |= others.into_iter().any(Json::says_anything);
        self.signs.has_begun_a_call |= calls.says_anything();
        let thought =
            said(Event::Thinking, thought).or_else(|| said(Event::Thinking, other_thought));
        self.is_thinking |= thought.is_some();
        events.extend(thought);
        let mut words = Vec::from_iter(said(Event::Text, content));
        content.each("*/text", &mut |part| words.extend(said(Event::Text, part)));
        words.extend(said(Event::Refusal, refusal));
        if !words.is_empty() || calls.says_anything() {
            self.end_thought(events);
        }
        events.append(&mut words);

        calls.try_elements(|call| {
            let [index, id, function, extra, custom] =
                call.pick(["index", "id", "function", "extra_content", "custom"]);
            if custom.says_anything() {
                self.signs.has_other_output = true;
                return Ok(());
            }
            let [name, arguments] = function.pick(["name", "arguments"]);
            let index = if field == "message" { position.next() } else { index.as_u64() };
            self.calls
                .push(&Piece { index, id, name, arguments, extra, ..Piece::default() }, events)
        })
    }

    fn end_thought(&mut self, events: &mut Vec<Event>) {
        events
            .extend(std::mem::take(&mut self.is_thinking).then(|| Event::Sealed(Seal::default())));
    }
}

/// vLLM says which stop `sequence` it met.
fn stop(reason: &str, sequence: Json<'_>) -> Stop {
    match reason {
        "length" | "model_length" | "max_tokens" => Stop::Length,
        "content_filter" => Stop::Filtered,
        "stop" | "eos" | "end_turn" | "tool_calls" => {
            sequence.as_str().map_or(Stop::Done, |it| Stop::Sequence(it.into()))
        }
        unknown => Stop::Other(unknown.into()),
    }
}

impl Listener for Chunks {
    fn whole(&mut self, answer: Json<'_>, events: &mut Vec<Event>) -> Result<(), Failure> {
        self.read(answer, "message", events)
    }

    /// The ending waits for `[DONE]`, because usage comes after the finish reason.
    fn hear(&mut self, chunk: Json<'_>, events: &mut Vec<Event>) -> Result<bool, Failure> {
        self.read(chunk, "delta", events).map(|()| false)
    }

    fn end(&mut self, events: &mut Vec<Event>) -> Result<(), Failure> {
        if !self.has_begun {
            return Err(malformed("the answer is not a chat completion"));
        }
        self.end_thought(events);
        let before = events.len();
        self.calls.give_all(self.stop.is_cut(), events)?;
        // Some servers still give this old reason for tool calls.
        if events.len() > before && self.stop == Stop::Other("function_call".into()) {
            self.stop = Stop::Done;
        }
        events.push(Event::End(Ending { stop: self.stop.clone(), usage: self.tokens.usage() }));
        Ok(())
    }

    #[cfg(feature = "repair")]
    fn signs(&self) -> Signs {
        self.signs
    }
}
