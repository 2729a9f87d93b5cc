//! Translates answers, whole or as streams.

mod calls;
mod to_chat;
mod to_messages;

use tower_belay::{Failure, Kind, Usage};

use super::ModelApi;
use super::ids::{CallIds, ToolNames};
use crate::wire::framing::{Event, Format, server_sent};
use crate::wire::json::{Json, Object, Write, object};

/// What translating an answer needs to know of its request.
#[derive(Default)]
pub(crate) struct Context {
    pub(super) tag: String,
    pub(super) names: ToolNames,
    pub(super) ids: CallIds,
    pub(super) shows_usage: bool,
    /// A caller with neither tools nor thinking may well take the first block for the text.
    pub(super) shows_reasoning: bool,
    /// The caller gave a budget for thinking, so its own backend will expect some before a tool call.
    pub(super) must_think: bool,
}

impl Context {
    pub(super) fn new(tag: &str) -> Self {
        Self { tag: tag.into(), ..Self::default() }
    }

    /// A whole answer, in the caller's API.
    pub(crate) fn whole(self, to: ModelApi, answer: &[u8]) -> Result<Vec<u8>, Failure> {
        let answer = Json::parse(answer).map_err(|_| malformed("the answer is not JSON"))?;
        let translated = match to {
            ModelApi::Chat => to_chat::whole(answer, &self)?,
            _ => to_messages::whole(answer, self)?,
        };
        Ok(translated.to_json())
    }

    pub(crate) fn stream(self, to: ModelApi) -> Stream {
        Stream(match to {
            ModelApi::Chat => Box::new(to_chat::Chunks::new(self)),
            _ => Box::new(to_messages::Events::new(self)),
        })
    }
}

/// Translates one stream.
pub(crate) struct Stream(Box<dyn Direction>);

trait Direction: Send {
    fn read(&mut self, event: Json<'_>, out: &mut Vec<u8>) -> Result<(), Failure>;

    /// Writes the ending, unless that has been done.
    fn end(&mut self, out: &mut Vec<u8>) -> Result<(), Failure>;
}

impl Stream {
    /// What whole `events` become.
    pub(crate) fn push(&mut self, events: &[u8]) -> Result<Vec<u8>, Failure> {
        let mut out = Vec::new();
        for event in server_sent(events) {
            match &*Event::parse(Format::ServerSent, event).data {
                b"[DONE]" => self.0.end(&mut out)?,
                data => {
                    Json::parse(data).into_iter().try_for_each(|it| self.0.read(it, &mut out))?
                }
            }
        }
        Ok(out)
    }

    /// What is left when the backend's stream has ended well.
    pub(crate) fn end(&mut self) -> Result<Vec<u8>, Failure> {
        let mut out = Vec::new();
        self.0.end(&mut out).map(|()| out)
    }
}

fn malformed(why: &'static str) -> Failure {
    Failure::new(Kind::Malformed).with_message(why).after_output()
}

/// Writes one event. The messages API names each, and chat does not.
pub(crate) fn write_event(out: &mut Vec<u8>, name: Option<&str>, data: impl Write) {
    name.into_iter().for_each(|name| out.extend_from_slice(format!("event: {name}\n").as_bytes()));
    out.extend_from_slice(b"data: ");
    let start = out.len();
    data.write(out);
    // Pieces of a backend's JSON may have line breaks between their tokens.
    out[start..]
        .iter_mut()
        .filter(|byte| matches!(byte, b'\n' | b'\r'))
        .for_each(|byte| *byte = b' ');
    out.extend_from_slice(b"\n\n");
}

/// Chat counts cached tokens within the prompt, and messages counts them beside it.
pub(crate) fn usage_in(api: ModelApi, usage: Usage) -> Object {
    let (read, written) = (usage.cache_read(), usage.cache_write());
    match api {
        ModelApi::Chat => object! {
            "prompt_tokens": usage.input(),
            "completion_tokens": usage.output(),
            "total_tokens": usage.total(),
            "prompt_tokens_details": object! { "cached_tokens": read, "cache_write_tokens": written },
        },
        _ => object! {
            "input_tokens": usage.input().saturating_sub(read).saturating_sub(written),
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "output_tokens": usage.output(),
        },
    }
}
