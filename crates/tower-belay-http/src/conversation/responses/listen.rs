//! Reads an answer.

use std::collections::HashMap;

use tower_belay::Failure;

use crate::conversation::answer::{Ending, Event, Head, Listener, Signs, Stop, malformed, said};
use crate::conversation::calls::{OpenCalls, Piece};
use crate::conversation::request::Seal;
use crate::model::usage::Tokens;
use crate::wire::json::{Json, Text, Write};

const MOST_BYTES: usize = 32 << 20;

/// Closing events repeat what came before them, and some servers send only those.
#[derive(Default)]
pub(in crate::conversation) struct Items {
    has_begun: bool,
    /// How many items are done.
    done: usize,
    /// Whether pieces have come of a message or of reasoning that is not done.
    has_spoken: bool,
    is_thinking: bool,
    has_message: bool,
    /// The arguments of calls that are not done, by their items' ids, and the bytes of all so far.
    pieces: HashMap<String, Text>,
    bytes: usize,
    calls: OpenCalls,
    stop: Stop,
    tokens: Tokens,
    signs: Signs,
}

impl Items {
    fn begin(&mut self, response: Json<'_>, events: &mut Vec<Event>) {
        if !std::mem::replace(&mut self.has_begun, true) {
            events.push(Event::Begin(Head::of(response)));
        }
    }

    fn finish(&mut self, item: Json<'_>, events: &mut Vec<Event>) -> Result<(), Failure> {
        let [kind, content, summary, sealed, id, name, arguments] = item.pick([
            "type",
            "content",
            "summary",
            "encrypted_content",
            "call_id",
            "name",
            "arguments",
        ]);
        self.done += 1;
        self.signs.has_other_output |= match kind.word() {
            // An earlier message is commentary, and is not the answer.
            "message" => std::mem::replace(&mut self.has_message, true),
            kind => !matches!(kind, "reasoning" | "function_call"),
        };
        match kind.word() {
            "message" if !std::mem::take(&mut self.has_spoken) => content.elements(|part| {
                let [text, refusal] = part.pick(["text", "refusal"]);
                events.extend(said(Event::Text, text).or_else(|| said(Event::Refusal, refusal)));
            }),
            "reasoning" => {
                if !std::mem::take(&mut self.is_thinking) {
                    let mut think = |it| events.extend(said(Event::Thinking, it));
                    [summary, content].into_iter().for_each(|it| it.each("*/text", &mut think));
                }
                events.push(Event::Sealed(Seal::new(sealed, false)));
            }
            "function_call" => {
                let pieces =
                    self.pieces.remove(item.first("id").word()).unwrap_or_default().to_json();
                let arguments =
                    if arguments.says_anything() { arguments } else { Json::trusted(&pieces) };
                let index = Some(self.done as u64);
                self.calls
                    .push(&Piece { index, id, name, arguments, ..Piece::default() }, events)?;
                self.calls.give_whole(events)?;
            }
            _ => {}
        }
        Ok(())
    }
}

impl Listener for Items {
    fn whole(&mut self, response: Json<'_>, events: &mut Vec<Event>) -> Result<(), Failure> {
        let [output, status, details, usage] =
            response.pick(["output", "status", "incomplete_details", "usage"]);
        if output.is_array() {
            self.begin(response, events);
        }
        self.tokens.absorb(usage);
        self.stop = match (status.word(), details.get("reason").word()) {
            ("" | "completed", _) => Stop::Done,
            (_, "content_filter") => Stop::Filtered,
            ("incomplete", _) => Stop::Length,
            (unknown, _) => Stop::Other(unknown.into()),
        };
        let (known, mut position) = (self.done, 0..);
        output.try_elements(|item| match position.next() >= Some(known) {
            true => self.finish(item, events),
            false => Ok(()),
        })
    }

    fn hear(&mut self, event: Json<'_>, events: &mut Vec<Event>) -> Result<bool, Failure> {
        let [kind, response, item, delta] = event.pick(["type", "response", "item", "delta"]);
        let Some(kind) = kind.word().strip_prefix("response.") else { return Ok(false) };
        self.begin(response, events);
        self.signs.has_begun_a_call |= item.first("type").word() == "function_call";
        self.signs.has_stopped |= matches!(kind, "completed" | "incomplete");
        match kind {
            "output_text.delta" | "refusal.delta" => {
                self.has_spoken = true;
                events.extend(said(
                    if kind == "refusal.delta" { Event::Refusal } else { Event::Text },
                    delta,
                ));
            }
            "reasoning_summary_text.delta" | "reasoning_text.delta" | "reasoning.delta" => {
                self.is_thinking = true;
                events.extend(said(Event::Thinking, delta));
            }
            "function_call_arguments.delta" => {
                let id = event.first("item_id").word();
                self.bytes += id.len() + delta.text().len();
                if self.bytes > MOST_BYTES {
                    return Err(malformed("the tool calls are over 32 MiB"));
                }
                self.pieces.entry(id.into()).or_default().push("", delta);
            }
            "output_item.done" => self.finish(item, events)?,
            "completed" | "incomplete" => return self.whole(response, events).map(|()| true),
            _ => {}
        }
        Ok(false)
    }

    fn end(&mut self, events: &mut Vec<Event>) -> Result<(), Failure> {
        if !self.has_begun {
            return Err(malformed("the answer is not a response"));
        }
        self.calls.give_all(self.stop.is_cut(), events)?;
        events.push(Event::End(Ending { stop: self.stop.clone(), usage: self.tokens.usage() }));
        Ok(())
    }

    #[cfg(feature = "repair")]
    fn signs(&self) -> Signs {
        self.signs
    }
}
