//! Asks for the rest of an answer.

use crate::conversation::responses::LEAST_LIMIT;
use crate::conversation::{Codec, Target};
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
    api: Codec,
    request: Json<'a>,
    has_tools: bool,
    thinks: bool,
    /// Its answer has to be one document, or it had a prefill of its own.
    needs_one_turn: bool,
}

impl<'a> Asked<'a> {
    /// `None` if it asks for several answers.
    pub(crate) fn read(api: Codec, body: &'a [u8]) -> Option<Self> {
        let request = Cursor::trusting_strings(body).value().ok()?;
        let [turns, tools, thinking, choices, format, output, old_format, text] = request.pick([
            turns_in(api),
            "tools",
            "thinking",
            "n",
            "response_format",
            "output_config",
            "output_format",
            "text",
        ]);
        let mut last = Json::NULL;
        turns.elements(|turn| last = turn);
        let is_structured = match api {
            Codec::Chat => !matches!(format.get("type").word(), "" | "text"),
            Codec::Messages => output.get("format").is_object() || old_format.is_object(),
            Codec::Responses => !matches!(text.get("format").get("type").word(), "" | "text"),
        };
        let compacts = last.get("type").word() == "compaction_trigger";
        choices.as_f64().is_none_or(|it| it <= 1.0).then_some(Self {
            api,
            request,
            has_tools: tools.says_anything(),
            thinks: matches!(thinking.get("type").word(), "enabled" | "adaptive"),
            needs_one_turn: is_structured || compacts || last.get("role").word() == "assistant",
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
        const LIMITS: [&str; 3] = ["max_tokens", "max_completion_tokens", "max_output_tokens"];
        let key = turns_in(self.api);
        let earlier = self.request.get(key);
        let mut turns = Array::from_iter(
            earlier.is_string().then(|| object! { "role": "user", "content": earlier }),
        );
        earlier.elements(|turn| turns.push(turn));
        // Anthropic refuses whitespace at the end, and chat templates trim it.
        turns.push(object! { "role": "assistant", "content": delivered.trim_end() });
        turns.push(prompt.map(|prompt| object! { "role": "user", "content": prompt }));

        let mut request = self.request.without(&[&[key][..], &LIMITS].concat());
        let thinking = self.request.find("thinking/budget_tokens", Json::as_u64).unwrap_or(0);
        let least =
            if self.api == Codec::Responses { LEAST_LIMIT } else { thinking.saturating_add(1) };
        for (name, limit) in LIMITS.into_iter().zip(self.request.pick(LIMITS)) {
            match limit.as_u64() {
                Some(limit) => request.set(name, limit.saturating_sub(tokens).max(least)),
                None => request.set(name, limit),
            }
        }
        request.with(key, turns).to_json()
    }
}

fn turns_in(api: Codec) -> &'static str {
    match api {
        Codec::Chat | Codec::Messages => "messages",
        Codec::Responses => "input",
    }
}
