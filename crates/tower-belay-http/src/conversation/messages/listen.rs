//! Reads an answer.

use tower_belay::Failure;

use crate::conversation::answer::{Ending, Event, Head, Listener, Signs, Stop, malformed, said};
use crate::conversation::calls::{OpenCalls, Piece};
use crate::conversation::request::Seal;
use crate::model::usage::Tokens;
use crate::wire::json::Json;

const LONGEST_SIGNATURE: usize = 8 << 20;

#[derive(Default)]
pub(in crate::conversation) struct Blocks {
    has_begun: bool,
    /// The index and the signature of the thought in progress.
    thought: Option<(Option<u64>, Seal)>,
    calls: OpenCalls,
    stop: Stop,
    tokens: Tokens,
    signs: Signs,
}

impl Blocks {
    fn begin(&mut self, message: Json<'_>, events: &mut Vec<Event>) {
        self.has_begun = true;
        self.tokens.absorb(message.get("usage"));
        events.push(Event::Begin(Head::of(message)));
    }

    fn start(
        &mut self,
        index: Option<u64>,
        block: Json,
        events: &mut Vec<Event>,
    ) -> Result<(), Failure> {
        let [kind, words, thinking, signature, data, id, name, stated] =
            block.pick(["type", "text", "thinking", "signature", "data", "id", "name", "input"]);
        self.end_thought(events);
        self.calls.give_whole(events)?;
        match kind.word() {
            "text" => events.extend(said(Event::Text, words)),
            "tool_use" => {
                self.signs.has_begun_a_call = true;
                self.calls.push(&Piece { index, id, name, stated, ..Piece::default() }, events)?
            }
            "thinking" => {
                events.extend(said(Event::Thinking, thinking));
                self.thought = Some((index, Seal::new(signature, false)));
            }
            "redacted_thinking" => events.push(Event::Sealed(Seal::new(data, true))),
            _ => self.signs.has_other_output = true,
        }
        Ok(())
    }

    fn delta(
        &mut self,
        index: Option<u64>,
        delta: Json,
        events: &mut Vec<Event>,
    ) -> Result<(), Failure> {
        let [text, arguments, thinking, signature] =
            delta.pick(["text", "partial_json", "thinking", "signature"]);
        events.extend(said(Event::Text, text));
        if let Some((_, seal)) = &mut self.thought {
            events.extend(said(Event::Thinking, thinking));
            seal.data.extend(signature.as_str().filter(|_| seal.data.len() < LONGEST_SIGNATURE));
        }
        match self.calls.has(index) {
            true => self.calls.push(&Piece { index, arguments, ..Piece::default() }, events),
            false => Ok(()),
        }
    }

    fn end_thought(&mut self, events: &mut Vec<Event>) {
        events.extend(self.thought.take().map(|(_, seal)| Event::Sealed(seal)));
    }

    fn stopped(&mut self, ending: Json<'_>) {
        let [reason, sequence] = ending.pick(["stop_reason", "stop_sequence"]);
        self.stop = match reason.word() {
            "" => return,
            "max_tokens" | "model_context_window_exceeded" => Stop::Length,
            "refusal" => Stop::Filtered,
            "end_turn" | "tool_use" => Stop::Done,
            "stop_sequence" => Stop::Sequence(sequence.as_str().unwrap_or_default().into()),
            unknown => Stop::Other(unknown.into()),
        };
        (self.signs.has_stopped, self.signs.claims_calls) = (true, reason.word() == "tool_use");
        self.signs.has_filled_context = reason.word() == "model_context_window_exceeded";
    }
}

impl Listener for Blocks {
    fn whole(&mut self, answer: Json<'_>, events: &mut Vec<Event>) -> Result<(), Failure> {
        let (content, mut index) = (answer.get("content"), 0..);
        if content.is_array() {
            self.begin(answer, events);
        }
        self.stopped(answer);
        content.try_elements(|block| {
            // No more of an earlier call can come.
            self.calls.give_all(false, events)?;
            self.start(index.next(), block, events)
        })
    }

    fn hear(&mut self, event: Json<'_>, events: &mut Vec<Event>) -> Result<bool, Failure> {
        let [kind, index, message, block, delta, usage] =
            event.pick(["type", "index", "message", "content_block", "delta", "usage"]);
        match kind.word() {
            "message_start" => self.begin(message, events),
            "content_block_start" => self.start(index.as_u64(), block, events)?,
            "content_block_delta" => self.delta(index.as_u64(), delta, events)?,
            "content_block_stop" => {
                if self.thought.as_ref().is_some_and(|(at, _)| *at == index.as_u64()) {
                    self.end_thought(events);
                }
                self.calls.give_whole(events)?;
            }
            "message_delta" => {
                self.tokens.absorb(usage);
                self.stopped(delta);
            }
            _ => {}
        }
        Ok(kind.word() == "message_stop")
    }

    fn end(&mut self, events: &mut Vec<Event>) -> Result<(), Failure> {
        if !self.has_begun {
            return Err(malformed("the answer is not a message"));
        }
        self.end_thought(events);
        self.calls.give_all(self.stop.is_cut(), events)?;
        events.push(Event::End(Ending { stop: self.stop.clone(), usage: self.tokens.usage() }));
        Ok(())
    }

    #[cfg(feature = "repair")]
    fn signs(&self) -> Signs {
        self.signs
    }
}
