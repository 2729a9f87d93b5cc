//! How providers differ, whatever the model. What differs by model is a setting.

use crate::dialect::Dialect;
use crate::wire::json::{Array, Json, Object, Write, object};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Quirks {
    /// OpenAI's newer models refuse `max_tokens`, and other servers may not know its successor.
    pub(crate) takes_max_completion_tokens: bool,
    pub(crate) ids: Ids,
    /// Every turn with tool calls must have a `reasoning_content` that is not empty.
    pub(crate) needs_reasoning: bool,
    /// Every turn with tool calls must have a thought signature.
    pub(crate) needs_signature: bool,
    pub(crate) refuses_user_after_tool: bool,
    pub(crate) refuses_prefill_with_tools: bool,
    /// It is a model's backend, and not Google's.
    pub(crate) lacks_gemini: bool,
    prefill: Prefill,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Ids {
    #[default]
    Any,
    AtMost40Bytes,
    NineAlphanumerics,
}

/// How to say that the last turn is to be continued.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Prefill {
    #[default]
    Implied,
    OnTheTurn(&'static str),
    OnTheRequest,
}

impl Quirks {
    pub(crate) fn of(dialect: &Dialect) -> Self {
        let none = Self { lacks_gemini: dialect.is_model(), ..Self::default() };
        let (prefix, partial) = (Prefill::OnTheTurn("prefix"), Prefill::OnTheTurn("partial"));
        match dialect.name() {
            "openai" | "azure" => {
                Self { takes_max_completion_tokens: true, ids: Ids::AtMost40Bytes, ..none }
            }
            "gemini" | "vertex" => Self { needs_signature: true, lacks_gemini: false, ..none },
            "deepseek" => Self {
                needs_reasoning: true,
                refuses_prefill_with_tools: true,
                prefill: prefix,
                ..none
            },
            "mistral" => Self {
                ids: Ids::NineAlphanumerics,
                refuses_user_after_tool: true,
                refuses_prefill_with_tools: true,
                prefill: prefix,
                ..none
            },
            "moonshot" => Self { needs_reasoning: true, prefill: partial, ..none },
            "dashscope" => Self { prefill: partial, ..none },
            "vllm" => Self { prefill: Prefill::OnTheRequest, ..none },
            _ => none,
        }
    }

    /// A chat request, changed to say that its last turn is to be continued.
    pub(crate) fn ask_to_continue(self, request: Json<'_>) -> Vec<u8> {
        match self.prefill {
            Prefill::Implied => request.to_json(),
            Prefill::OnTheRequest => {
                let request = request.without(&["continue_final_message", "add_generation_prompt"]);
                request
                    .with("continue_final_message", true)
                    .with("add_generation_prompt", false)
                    .to_json()
            }
            Prefill::OnTheTurn(flag) => {
                let (mut turns, mut last) = (Array::default(), Json::NULL);
                request
                    .get("messages")
                    .elements(|turn| turns.push(std::mem::replace(&mut last, turn)));
                turns.push(last.without(&[flag]).with(flag, true));
                request.without(&["messages"]).with("messages", turns).to_json()
            }
        }
    }

    /// What Google documents for a tool call that another model made.
    pub(crate) fn stand_in_signature(self) -> Option<Object> {
        let signature = || object! { "thought_signature": "skip_thought_signature_validator" };
        self.needs_signature.then(|| object! { "google": signature() })
    }
}
