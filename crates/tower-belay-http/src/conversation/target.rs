//! What is known of the backend that a request is written for.

use std::collections::{BTreeMap, BTreeSet};

use super::request::{Unsupported, unsupported};
use super::{Codec, ModelApi, Quirks};
use crate::model::path;

/// Among what a backend refuses, it stands for a system turn that is not the first.
pub(crate) const LATER_SYSTEM: &str = "later_system";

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

impl Target {
    pub(super) fn thinking_budget(&self) -> Option<u64> {
        self.sets.get("thinking")?["budget_tokens"].as_u64()
    }

    /// The API that a request to `path` has to be translated into, if any.
    pub(crate) fn needs(&self, path: &str) -> Result<Option<Codec>, Unsupported> {
        use ModelApi::{Chat, Gemini, Messages, Responses};
        if path::gemini_model(path).is_some() {
            return match self.speaks.contains(&Gemini) || !self.quirks.lacks_gemini {
                true => Ok(None),
                false => unsupported("a request in Gemini's own API"),
            };
        }
        if self.speaks.is_empty() {
            return Ok(None);
        }
        let speaks = |api| self.speaks.contains(&api);
        let has = |segment| path.split('/').any(|it| it == segment);
        match Codec::of_turn(path) {
            Some(asked) if speaks(asked.api()) => Ok(None),
            Some(_) => match Codec::ALL.into_iter().find(|it| speaks(it.api())) {
                None => unsupported("a request in an API that it does not speak"),
                codec => Ok(codec),
            },
            None if has("responses") && !speaks(Responses) => {
                unsupported("a request that only the Responses API has")
            }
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
