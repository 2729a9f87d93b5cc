//! Asks for the rest of an answer.

use crate::translate::{ModelApi, Target};
use crate::wire::json::{Array, Cursor, Json, Write, object};

/// How a backend is asked to go on, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Method {
    /// It continues the assistant's turn.
    Prefill,
    /// It is shown that turn, and then the user's own words for "go on".
    Prompt,
    /// It gets the same request, and has to say the same again.
    Afresh,
}

impl Method {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Prompt => "prompt",
            Self::Afresh => "afresh",
        }
    }
}

/// The request whose stream was cut.
pub(crate) struct Asked<'a> {
    request: Json<'a>,
    has_tools: bool,
    thinks: bool,
    /// Its answer has to be one document, or it had a prefill of its own.
    needs_one_turn: bool,
}

impl<'a> Asked<'a> {
    /// `None` if it asks for several answers.
    pub(crate) fn read(api: ModelApi, body: &'a [u8]) -> Option<Self> {
        let request = Cursor::trusting_strings(body).value().ok()?;
        let [turns, tools, thinking, format, output, old_format, choices] = request.pick([
            "messages",
            "tools",
            "thinking",
            "response_format",
            "output_config",
            "output_format",
            "n",
        ]);
        let mut last = Json::NULL;
        turns.elements(|turn| last = turn);
        let is_structured = match api {
            ModelApi::Chat => !matches!(format.get("type").word(), "" | "text"),
            _ => output.get("format").is_object() || old_format.is_object(),
        };
        choices.as_f64().is_none_or(|it| it <= 1.0).then_some(Self {
            request,
            has_tools: tools.says_anything(),
            thinks: matches!(thinking.get("type").word(), "enabled" | "adaptive"),
            needs_one_turn: is_structured || last.get("role").word() == "assistant",
        })
    }

    pub(crate) fn method(&self, target: &Target, delivered: &str, has_prompt: bool) -> Method {
        let rules_out_prefill =
            self.thinks || (self.has_tools && target.quirks.refuses_prefill_with_tools);
        match () {
            () if delivered.trim().is_empty() || self.needs_one_turn => Method::Afresh,
            () if target.takes_prefill && !rules_out_prefill => Method::Prefill,
            () if has_prompt => Method::Prompt,
            () => Method::Afresh,
        }
    }

    /// The request, with the text that was `delivered` as a turn, and then any `prompt`.
    pub(crate) fn continued(
        &self,
        (delivered, tokens): (&str, u64),
        prompt: Option<&str>,
    ) -> Vec<u8> {
        const LIMITS: [&str; 2] = ["max_tokens", "max_completion_tokens"];
        let mut turns = Array::default();
        self.request.get("messages").elements(|turn| turns.push(turn));
        // Anthropic refuses whitespace at the end, and chat templates trim it.
        turns.push(object! { "role": "assistant", "content": delivered.trim_end() });
        turns.push(prompt.map(|prompt| object! { "role": "user", "content": prompt }));

        let mut request = self.request.without(&["messages", LIMITS[0], LIMITS[1]]);
        let least = self
            .request
            .find("thinking/budget_tokens", Json::as_u64)
            .unwrap_or(0)
            .saturating_add(1);
        for (name, limit) in LIMITS.into_iter().zip(self.request.pick(LIMITS)) {
            match limit.as_u64() {
                Some(limit) => request.set(name, limit.saturating_sub(tokens).max(least)),
                None => request.set(name, limit),
            }
        }
        request.with("messages", turns).to_json()
    }
}
