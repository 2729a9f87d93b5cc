//! Joins a stream that was cut to its continuation, so that the caller sees one. There is no I/O here.

mod chat;
mod messages;
mod request;
mod responses;
mod seam;
#[cfg(test)]
mod tests;

use serde_json::Value;
use tower_belay::Usage;

pub(crate) use self::request::{Asked, Method};
pub(crate) use self::seam::Diverged;
use self::seam::Seam;
use crate::conversation::Codec;
use crate::model::text;
use crate::model::usage::Tokens;
use crate::wire::framing::{Event, Format, server_sent};
use crate::wire::json::{Cursor, Json, Write};

/// Past any of these, a stream passes as it is, and cannot be resumed.
const LONGEST_TEXT: usize = 1 << 20;
const LARGEST_EVENT: usize = 1 << 20;
const MOST_HELD: usize = 8 << 20;

/// Follows a stream to the caller, and rewrites the streams that continue it.
pub(crate) struct Joiner {
    protocol: Box<dyn Protocol>,
    flow: Flow,
}

trait Protocol: Send {
    /// Writes `event` to `flow`: as it is in the first stream, and rewritten in a continuation.
    fn read(&mut self, event: Value, raw: &[u8], flow: &mut Flow) -> Result<(), Diverged>;

    /// Goes back to what the caller has seen.
    fn forget_held(&mut self);
}

/// What every protocol keeps.
struct Flow {
    api: Codec,
    out: Vec<u8>,
    /// Everything since the first tool call began.
    held: Option<Vec<u8>>,
    /// The arguments of the calls that are held, one after another.
    arguments: String,
    can_resume: bool,
    /// The answer is whole, and the protocol's last event has not come.
    owes_ending: bool,
    /// The text that the caller has, and its tokens.
    text: String,
    text_tokens: u64,
    /// Set in a continuation.
    seam: Option<Seam>,
    attempt: Spent,
    earlier: Vec<Spent>,
}

/// What one attempt has used.
#[derive(Default)]
struct Spent {
    reported: Tokens,
    /// An estimate of all that it wrote.
    output: u64,
}

impl Joiner {
    pub(crate) fn new(api: Codec) -> Self {
        let protocol: Box<dyn Protocol> = match api {
            Codec::Chat => Box::new(chat::Chat::default()),
            Codec::Messages => Box::new(messages::Messages::default()),
            Codec::Responses => Box::new(responses::Responses::default()),
        };
        let (out, text, attempt, earlier) = Default::default();
        let flow = Flow {
            api,
            out,
            held: None,
            arguments: String::new(),
            can_resume: true,
            owes_ending: false,
            text,
            text_tokens: 0,
            seam: None,
            attempt,
            earlier,
        };
        Self { protocol, flow }
    }

    /// Takes in whole events, and gives what the caller may have now.
    pub(crate) fn push(&mut self, events: &[u8]) -> Result<Vec<u8>, Diverged> {
        for raw in server_sent(events) {
            let data = Event::parse(Format::ServerSent, raw).data;
            match (data.len() <= LARGEST_EVENT).then(|| serde_json::from_slice::<Value>(&data)) {
                Some(Ok(event)) if event.is_object() => {
                    self.protocol.read(event, raw, &mut self.flow)?
                }
                _ if data.is_empty() => self.flow.out.extend_from_slice(raw),
                _ if *data == *b"[DONE]" => self.flow.write_ending(raw),
                _ if self.flow.is_joined() => return Err(Diverged),
                _ => {
                    self.flow.give_up();
                    self.flow.write(raw);
                }
            }
        }
        Ok(std::mem::take(&mut self.flow.out))
    }

    /// What is left when a backend's stream has ended. `None` if that was inside a tool call.
    pub(crate) fn end(&mut self) -> Option<Vec<u8>> {
        if self.flow.holds_half_a_call() {
            return None;
        }
        self.flow.give_up();
        if self.flow.owes_ending {
            self.flow.write_ending(match self.flow.api {
                Codec::Chat => b"data: [DONE]\n\n",
                Codec::Messages => b"event: message_stop\ndata: {\"type\":\"message_stop\"}\n\n",
                // Its reason for stopping comes only in its last event.
                Codec::Responses => b"",
            });
        }
        Some(std::mem::take(&mut self.flow.out))
    }

    /// The text that the caller has, and about how many tokens that is, if the stream can go on.
    pub(crate) fn delivered(&self) -> Option<(&str, u64)> {
        let Flow { can_resume, text, text_tokens, .. } = &self.flow;
        can_resume.then(|| (&**text, text::in_answer(text.as_bytes()).max(*text_tokens)))
    }

    /// What follows is a continuation, which was asked for by `method`.
    pub(crate) fn join(&mut self, method: Method) {
        if self.flow.held.take().is_some() {
            self.protocol.forget_held();
        }
        self.flow.arguments.clear();
        self.flow.seam = Some(Seam::new(&self.flow.text, method));
        self.flow.earlier.push(std::mem::take(&mut self.flow.attempt));
    }
}

impl Flow {
    fn is_joined(&self) -> bool {
        self.seam.is_some()
    }

    fn write(&mut self, bytes: &[u8]) {
        self.held.as_mut().unwrap_or(&mut self.out).extend_from_slice(bytes);
        if self.held.as_ref().is_some_and(|held| held.len() > MOST_HELD) {
            self.give_up();
        }
    }

    fn hold(&mut self) {
        if self.can_resume {
            self.held.get_or_insert_default();
        }
    }

    fn release(&mut self) {
        self.out.extend(self.held.take().unwrap_or_default());
        self.arguments = String::new();
    }

    /// From here on, a cut is the end.
    fn give_up(&mut self) {
        self.can_resume = false;
        self.release();
    }

    fn note_arguments(&mut self, piece: &Value) {
        self.arguments.extend(piece.as_str().filter(|_| self.held.is_some()));
    }

    fn holds_half_a_call(&self) -> bool {
        let mut cursor = Cursor::new(self.arguments.as_bytes());
        while cursor.end().is_err() {
            if cursor.value().is_err() {
                return true;
            }
        }
        false
    }

    /// A gateway may write the last event although its own backend was cut.
    fn write_ending(&mut self, event: &[u8]) {
        if !self.holds_half_a_call() {
            self.give_up();
            self.owes_ending = false;
            self.write(event);
        }
    }

    /// Counts something that the model wrote.
    fn count(&mut self, piece: &Value) {
        if let Some(piece) = piece.as_str().filter(|it| !it.is_empty()) {
            self.attempt.output += text::in_answer(piece.as_bytes());
        }
    }

    /// The part of `piece` that is news to the caller. `is_last` says that no more text follows.
    fn news(&mut self, piece: &str, is_last: bool) -> Result<String, Diverged> {
        let news = self.seam.as_mut().map_or(Ok(piece.into()), |seam| seam.push(piece, is_last))?;
        if self.can_resume && self.held.is_none() && !news.is_empty() {
            self.text += &news;
            self.text_tokens += 1;
            self.can_resume = self.text.len() <= LONGEST_TEXT;
        }
        Ok(news)
    }

    /// Takes in an attempt's `usage`, and replaces it with the sum over all attempts.
    ///
    /// A stream that was cut seldom reports. Its output is estimated, and its input taken to be this one's.
    fn sum(&mut self, usage: &mut Value) {
        if !usage.is_object() {
            return;
        }
        Json::parse(&usage.to_json()).into_iter().for_each(|it| self.attempt.reported.absorb(it));
        let own = self.attempt.reported.usage().unwrap_or_default();
        let sum = self.earlier.iter().fold(own, |sum, cut| {
            let known = cut.reported.usage().unwrap_or_default();
            let prompt = if known.input() > 0 { known } else { own };
            let add = |part: fn(Usage) -> u64| part(sum).saturating_add(part(prompt));
            let output = sum.output().saturating_add(known.output().max(cut.output));
            Usage::new(add(Usage::input), output)
                .with_cache(add(Usage::cache_read), add(Usage::cache_write))
        });
        *usage = serde_json::from_slice(&self.api.write_usage(sum).to_json()).expect("we wrote it");
    }
}
