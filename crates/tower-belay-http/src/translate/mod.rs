//! Translates between chat completions and Anthropic's messages. There is no I/O here.
//!
//! What a turn becomes depends only on the turns before it, so that prompt caches survive.

pub(crate) mod answer;
mod ids;
mod quirks;
pub(crate) mod reasoning;
pub(crate) mod request;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

pub(crate) use self::ids::digest;
pub(crate) use self::quirks::Quirks;

/// An API for holding a conversation with a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelApi {
    /// OpenAI's chat completions, which most other providers speak too.
    Chat,
    /// Anthropic's messages.
    Messages,
    /// OpenAI's Responses. It is never translated.
    Responses,
}

impl ModelApi {
    /// The API in which a request to `path` asks for the next turn.
    pub(crate) fn of_turn(path: &str) -> Option<Self> {
        match path {
            _ if path.ends_with("/chat/completions") => Some(Self::Chat),
            _ if path.ends_with("/messages") && !path.contains("/threads/") => Some(Self::Messages),
            _ => None,
        }
    }

    pub(crate) fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Messages => "/v1/messages",
            Self::Responses => "/v1/responses",
        }
    }
}

/// What is known of the backend that a request is translated for.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Target {
    /// Empty if it is sent whatever comes.
    pub(crate) speaks: Vec<ModelApi>,
    pub(crate) quirks: Quirks,
    /// Stands for its URL and model. Reasoning goes back only to the backend that wrote it.
    pub(crate) tag: String,
    pub(crate) takes_prefill: bool,
    pub(crate) refuses: BTreeSet<String>,
    pub(crate) sets: BTreeMap<String, serde_json::Value>,
    pub(crate) max_tokens: Option<u64>,
    pub(crate) default_output_tokens: Option<u64>,
}

/// What in a request the backend cannot honour.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it cannot be sent {0}")]
pub(crate) struct Unsupported(Cow<'static, str>);

fn unsupported<T>(what: impl Into<Cow<'static, str>>) -> Result<T, Unsupported> {
    Err(Unsupported(what.into()))
}

impl Target {
    fn thinking_budget(&self) -> Option<u64> {
        self.sets.get("thinking")?["budget_tokens"].as_u64()
    }

    /// The API that a request to `path` has to be translated into, if any.
    pub(crate) fn needs(&self, path: &str) -> Result<Option<ModelApi>, Unsupported> {
        use ModelApi::{Chat, Messages, Responses};
        let speaks = |api| self.speaks.is_empty() || self.speaks.contains(&api);
        let has = |segment| path.split('/').any(|it| it == segment);
        match ModelApi::of_turn(path) {
            Some(api) if speaks(api) => Ok(None),
            Some(Chat) if speaks(Messages) => Ok(Some(Messages)),
            Some(Messages) if speaks(Chat) => Ok(Some(Chat)),
            Some(_) => unsupported("a request in an API that it does not speak"),
            None if has("responses") && !speaks(Responses) => unsupported("a Responses request"),
            None if path.contains("/messages/") && !speaks(Messages) => {
                unsupported("a request that only the messages API has")
            }
            None if (has("completions") || has("embeddings"))
                && !speaks(Chat)
                && !speaks(Responses) =>
            {
                unsupported("a request that only OpenAI's APIs have")
            }
            None => Ok(None),
        }
    }
}
