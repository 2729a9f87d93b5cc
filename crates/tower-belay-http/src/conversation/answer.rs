//! An answer, in no API's form: the events of a stream, or all of them folded together.

use std::time::UNIX_EPOCH;

use tower_belay::{Failure, Kind, Usage};

use super::ids::CallIds;
use super::request::{Call, Seal};
use super::responses::Echo;
use crate::wire::json::{Json, Text};

pub(crate) enum Event {
    Begin(Head),
    Text(Text),
    Refusal(Text),
    Thinking(Text),
    /// Ends a thought, which may have had no text.
    Sealed(Seal),
    /// Only a whole call is an event, so nobody is given half of one.
    Call(Call),
    End(Ending),
}

#[derive(Default)]
pub(crate) struct Head {
    pub(super) id: String,
    pub(super) model: String,
    pub(super) created: u64,
}

#[derive(Default)]
pub(crate) struct Ending {
    pub(super) stop: Stop,
    pub(super) usage: Option<Usage>,
}

#[derive(Clone, Default, PartialEq)]
pub(super) enum Stop {
    /// The model has finished, with or without calls.
    #[default]
    Done,
    Sequence(String),
    Length,
    Filtered,
    /// A reason that we do not know is passed on as it is.
    Other(String),
}

/// Reads one answer in a backend's API.
pub(crate) trait Listener: Send {
    fn whole(&mut self, answer: Json<'_>, events: &mut Vec<Event>) -> Result<(), Failure>;

    /// Reads an event of a stream, and says whether it was the last.
    fn hear(&mut self, event: Json<'_>, events: &mut Vec<Event>) -> Result<bool, Failure>;

    /// Gives what is left. It is called once, after an answer that has ended well.
    fn end(&mut self, events: &mut Vec<Event>) -> Result<(), Failure>;

    #[cfg(feature = "repair")]
    fn signs(&self) -> Signs;
}

/// What an answer has shown so far, beyond its events.
#[derive(Clone, Copy, Default)]
#[cfg_attr(not(feature = "repair"), allow(dead_code))]
pub(crate) struct Signs {
    pub(crate) has_begun_a_call: bool,
    pub(crate) has_stopped: bool,
    pub(crate) has_filled_context: bool,
    /// It says that it has stopped for its calls.
    pub(super) claims_calls: bool,
    /// It has output for which there is no event, such as a hosted tool's.
    pub(super) has_other_output: bool,
}

/// Writes one stream in a caller's API.
pub(crate) trait Speaker: Send {
    fn say(&mut self, event: Event, out: &mut Vec<u8>) -> Result<(), Failure>;
}

/// What writing an answer needs to know of its request.
#[derive(Default)]
pub(crate) struct Caller {
    /// Stands for the backend that answers.
    pub(crate) tag: String,
    pub(crate) ids: CallIds,
    pub(super) shows_usage: bool,
    /// A messages caller with neither tools nor thinking may well take the first block for the text, and
    /// a Responses caller expects a summary's events only if it asked for one.
    pub(super) shows_reasoning: bool,
    /// It gave a budget for thinking, so its own backend will expect some before a tool call.
    pub(super) must_think: bool,
    pub(super) echo: Echo,
}

#[derive(Default)]
pub(crate) struct Answer {
    pub(super) head: Head,
    pub(super) blocks: Vec<Block>,
    pub(super) ending: Ending,
}

pub(super) enum Block {
    Text(Text),
    Refusal(Text),
    Thought(Text, Option<Seal>),
    Call(Call),
}

impl FromIterator<Event> for Answer {
    fn from_iter<I: IntoIterator<Item = Event>>(events: I) -> Self {
        let mut answer = Self::default();
        for event in events {
            let block = match (event, answer.blocks.last_mut()) {
                (Event::Text(more), Some(Block::Text(text)))
                | (Event::Refusal(more), Some(Block::Refusal(text)))
                | (Event::Thinking(more), Some(Block::Thought(text, None))) => {
                    text.append("", &more);
                    continue;
                }
                (Event::Sealed(seal), Some(Block::Thought(_, open @ None))) => {
                    *open = Some(seal);
                    continue;
                }
                (Event::Begin(head), _) => {
                    answer.head = head;
                    continue;
                }
                (Event::End(ending), _) => {
                    answer.ending = ending;
                    continue;
                }
                (Event::Text(text), _) => Block::Text(text),
                (Event::Refusal(text), _) => Block::Refusal(text),
                (Event::Thinking(text), _) => Block::Thought(text, None),
                (Event::Sealed(seal), _) => Block::Thought(Text::default(), Some(seal)),
                (Event::Call(call), _) => Block::Call(call),
            };
            answer.blocks.push(block);
        }
        answer
    }
}

impl Stop {
    pub(super) fn is_cut(&self) -> bool {
        matches!(self, Self::Length | Self::Filtered)
    }
}

impl Head {
    pub(super) fn of(answer: Json<'_>) -> Self {
        let [id, model] =
            answer.pick(["id", "model"]).map(|it| it.as_str().unwrap_or_default().into());
        Self { id, model, created: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() }
    }
}

/// An event for `words`, unless there are none.
pub(super) fn said(event: fn(Text) -> Event, words: Json<'_>) -> Option<Event> {
    words.has_text().then(|| event(words.into()))
}

pub(crate) fn malformed(why: &'static str) -> Failure {
    Failure::new(Kind::Malformed).with_message(why).after_output()
}
