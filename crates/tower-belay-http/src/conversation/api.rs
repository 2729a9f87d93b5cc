//! The APIs, and the one place that finds each one's codec.

use tower_belay::Usage;

use super::answer::{Answer, Caller, Listener, Speaker};
use super::draft::Draft;
use super::request::{Conversation, Unsupported};
use super::{chat, messages, responses};
use crate::wire::json::{Json, Object};

/// An API for holding a conversation with a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelApi {
    /// OpenAI's chat completions, which most other providers speak too.
    Chat,
    /// Anthropic's messages.
    Messages,
    /// OpenAI's Responses.
    Responses,
    /// Gemini's own API. It is never translated.
    Gemini,
}

/// An API that can be translated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Codec {
    Chat,
    Messages,
    Responses,
}

impl Codec {
    /// In the order in which a backend that speaks several is asked.
    pub(crate) const ALL: [Self; 3] = [Self::Chat, Self::Messages, Self::Responses];

    /// The API in which a request to `path` asks for the next turn.
    pub(crate) fn of_turn(path: &str) -> Option<Self> {
        let is_it = |it: &Self| path.ends_with(&it.path()["/v1".len()..]);
        Self::ALL.into_iter().find(is_it).filter(|_| !path.contains("/threads/"))
    }

    pub(crate) fn api(self) -> ModelApi {
        match self {
            Self::Chat => ModelApi::Chat,
            Self::Messages => ModelApi::Messages,
            Self::Responses => ModelApi::Responses,
        }
    }

    pub(crate) fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Messages => "/v1/messages",
            Self::Responses => "/v1/responses",
        }
    }

    pub(crate) fn read(self, request: Json<'_>) -> Result<Conversation<'_>, Unsupported> {
        match self {
            Self::Chat => chat::read(request),
            Self::Messages => messages::read(request),
            Self::Responses => responses::read(request),
        }
    }

    pub(crate) fn write(self, asked: &Conversation, draft: &mut Draft) -> Result<(), Unsupported> {
        match self {
            Self::Chat => chat::write(asked, draft),
            Self::Messages => messages::write(asked, draft),
            Self::Responses => responses::write(asked, draft),
        }
    }

    pub(crate) fn listener(self) -> Box<dyn Listener> {
        match self {
            Self::Chat => Box::new(chat::Chunks::default()),
            Self::Messages => Box::new(messages::Blocks::default()),
            Self::Responses => Box::new(responses::Items::default()),
        }
    }

    pub(crate) fn speaker(self, caller: Caller) -> Box<dyn Speaker> {
        match self {
            Self::Chat => Box::new(chat::Voice::new(caller)),
            Self::Messages => Box::new(messages::Voice::new(caller)),
            Self::Responses => Box::new(responses::Voice::new(caller)),
        }
    }

    pub(crate) fn write_answer(self, answer: Answer, caller: Caller) -> Object {
        match self {
            Self::Chat => chat::write_answer(&answer, &caller),
            Self::Messages => messages::write_answer(answer, caller),
            Self::Responses => responses::write_answer(answer, caller),
        }
    }

    pub(crate) fn write_usage(self, usage: Usage) -> Object {
        match self {
            Self::Chat => chat::write_usage(usage),
            Self::Messages => messages::write_usage(usage),
            Self::Responses => responses::write_usage(usage),
        }
    }
}
