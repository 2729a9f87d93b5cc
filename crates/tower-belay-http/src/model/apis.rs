//! The shapes of a model's answer, whole or streamed. A provider may serve several, so each body
//! or event is matched to its shape by what it holds.

use tower_belay::Kind::{self, *};

use crate::dialect::Sign::{self, Both, Filled, Holds, Is, Key};

/// What a sign means.
#[derive(Clone, Copy)]
pub(super) enum Meaning {
    /// The body or event has this shape.
    Recognised,
    /// Text, a tool call or other output.
    Content,
    /// Commits a stream, but is no answer by itself.
    Reasoning,
    /// The model is reasoning without showing it. It may now be silent for minutes.
    Thinking,
    /// Some other step of an answer, as opposed to a keep-alive.
    Step,
    Refused,
    Blocked,
    /// The answer stopped early, whether or not it says why.
    Interrupted,
    /// The last event of a stream.
    Terminal,
    /// An answer that is empty on purpose.
    MayBeEmpty,
}

pub(super) struct Api {
    pub(super) signs: &'static [(Meaning, &'static [Sign])],
    /// Where the reason for stopping is. Once one is given, the answer is complete.
    pub(super) finish: &'static [&'static str],
}

use Meaning::*;

pub(super) const APIS: [Api; 7] = [CHAT, RESPONSES, MESSAGES, GEMINI, CONVERSE, OLLAMA, DASHSCOPE];

/// Lists of alternative answers, each with an `index` and its own reason for stopping.
pub(super) const CHOICES: &[&str] = &["choices/*", "candidates/*"];

/// Where an answer has what the model wrote, for when nobody has counted its tokens.
pub(super) const WRITTEN: &[&str] = &[
    "choices/*/text",
    "choices/*/delta/content",
    "choices/*/delta/refusal",
    "choices/*/delta/reasoning",
    "choices/*/delta/reasoning_content",
    "choices/*/delta/tool_calls/*/function/name",
    "choices/*/delta/tool_calls/*/function/arguments",
    "choices/*/message/content",
    "choices/*/message/reasoning_content",
    "choices/*/message/tool_calls/*/function/arguments",
    "delta",
    "delta/text",
    "delta/thinking",
    "delta/partial_json",
    "content/*/text",
    "content/*/thinking",
    "output/*/content/*/text",
    "output/*/arguments",
    "output/message/content/*/text",
    "candidates/*/content/parts/*/text",
    "response",
    "thinking",
    "message/content",
    "message/thinking",
];

const CHAT: Api = Api {
    signs: &[
        (Recognised, &[Key("choices")]),
        (
            Content,
            &[
                Filled("choices/*/delta/content"),
                Filled("choices/*/delta/tool_calls"),
                Filled("choices/*/delta/function_call"),
                Filled("choices/*/delta/audio"),
                Filled("choices/*/delta/images"),
                Filled("choices/*/message/content"),
                Filled("choices/*/message/tool_calls"),
                Filled("choices/*/message/function_call"),
                Filled("choices/*/message/audio"),
                Filled("choices/*/message/images"),
                Filled("choices/*/text"),
            ],
        ),
        (
            Reasoning,
            &[Filled("choices/*/delta/reasoning"), Filled("choices/*/delta/reasoning_content")],
        ),
        (
            Thinking,
            &[
                Filled("choices/*/delta/reasoning_details"),
                Filled("choices/*/delta/thinking_blocks"),
            ],
        ),
        (Refused, &[Filled("choices/*/message/refusal"), Filled("choices/*/delta/refusal")]),
    ],
    finish: &["choices/*/finish_reason"],
};

const RESPONSES: Api = Api {
    signs: &[
        (Recognised, &[Is("object", &["response"]), Holds("type", "response.")]),
        (
            Content,
            &[
                Filled("delta"),
                Filled("output/*/content/*/text"),
                Holds("output/*/type", "_call"),
                Holds("output/*/type", "mcp_"),
                Holds("item/type", "_call"),
                Is("output/*/type", &["compaction"]),
                Filled("item/content/*/text"),
                Both(
                    &Is("type", &["response.output_item.done"]),
                    &Is("item/type", &["compaction"]),
                ),
            ],
        ),
        (
            Thinking,
            &[
                Is("item/type", &["reasoning", "compaction"]),
                Holds("type", "response.compaction."),
                Holds("type", "_call.in_progress"),
                Holds("type", "_call.generating"),
            ],
        ),
        (Step, &[Key("output_index")]),
        (
            Refused,
            &[Is("output/*/content/*/type", &["refusal"]), Is("type", &["response.refusal.delta"])],
        ),
        (Interrupted, &[Is("status", &["incomplete", "cancelled"])]),
        (Terminal, &[Is("type", &["response.completed", "response.incomplete"])]),
        (MayBeEmpty, &[Is("status", &["queued", "in_progress"])]),
    ],
    finish: &["incomplete_details/reason"],
};

const MESSAGES: Api = Api {
    signs: &[
        (Recognised, &[Holds("type", "message"), Holds("type", "content_block")]),
        (
            Content,
            &[
                Filled("content/*/text"),
                Filled("content/*/name"),
                Filled("content/*/tool_use_id"),
                Filled("content_block/text"),
                Filled("content_block/name"),
                Filled("delta/text"),
            ],
        ),
        (Reasoning, &[Filled("delta/thinking"), Filled("content_block/data")]),
        (
            Thinking,
            &[
                Is("content_block/type", &["thinking", "redacted_thinking", "compaction"]),
                Is("delta/type", &["thinking_delta", "signature_delta"]),
            ],
        ),
        (Step, &[Key("content_block"), Filled("delta/partial_json"), Filled("delta/citation")]),
        (Terminal, &[Is("type", &["message_stop"])]),
        (MayBeEmpty, &[Is("stop_reason", &["pause_turn", "stop_sequence", "compaction"])]),
    ],
    finish: &["stop_reason", "delta/stop_reason"],
};

const GEMINI: Api = Api {
    signs: &[
        (Recognised, &[Key("candidates"), Key("promptFeedback")]),
        (
            Content,
            &[
                Filled("candidates/*/content/parts/*/text"),
                Filled("candidates/*/content/parts/*/functionCall"),
                Filled("candidates/*/content/parts/*/inlineData"),
                Filled("candidates/*/content/parts/*/executableCode"),
            ],
        ),
        (
            Thinking,
            &[
                Filled("candidates/*/content/parts/*/thought"),
                Filled("candidates/*/content/parts/*/thoughtSignature"),
            ],
        ),
        (Blocked, &[Filled("promptFeedback/blockReason")]),
    ],
    finish: &["candidates/*/finishReason", "promptFeedback/blockReason"],
};

const CONVERSE: Api = Api {
    signs: &[(Recognised, &[Key("stopReason")]), (Content, &[Filled("output/message/content")])],
    finish: &["stopReason"],
};

const OLLAMA: Api = Api {
    signs: &[
        (Recognised, &[Key("done_reason"), Both(&Key("done"), &Key("model"))]),
        (Content, &[Filled("response"), Filled("message/content"), Filled("message/tool_calls")]),
        (Reasoning, &[Filled("thinking"), Filled("message/thinking")]),
        (Terminal, &[Filled("done")]),
        (MayBeEmpty, &[Is("done_reason", &["load", "unload"])]),
    ],
    finish: &["done_reason"],
};

const DASHSCOPE: Api = Api {
    signs: &[
        (Recognised, &[Key("output/finish_reason"), Key("output/choices")]),
        (
            Content,
            &[
                Filled("output/text"),
                Filled("output/choices/*/message/content"),
                Filled("output/choices/*/message/tool_calls"),
            ],
        ),
        (Reasoning, &[Filled("output/choices/*/message/reasoning_content")]),
    ],
    finish: &["output/finish_reason", "output/choices/*/finish_reason"],
};

/// Reasons for stopping, from every API, because gateways pass one API's on in another.
const REASONS: &[(Option<Kind>, &[&str])] = &[
    (
        None,
        &[
            "stop",
            "end_turn",
            "stop_sequence",
            "tool_calls",
            "tool_call",
            "tool_use",
            "function_call",
            "pause_turn",
            "compaction",
            "eos",
            "eos_token",
            "end",
            "complete",
            "completed",
            "load",
            "unload",
        ],
    ),
    (
        Some(Truncated),
        &[
            "length",
            "model_length",
            "max_tokens",
            "max_output_tokens",
            "max_messages",
            "max_tool_calls",
            "model_context_window_exceeded",
            "too_many_tool_calls",
            "repetition",
            "server_timeout",
            "reasoning_deadline_exceeded",
        ],
    ),
    (
        Some(ContentFilter),
        &[
            "content_filter",
            "content_filtered",
            "sensitive",
            "guardrail_intervened",
            "safety",
            "recitation",
            "blocklist",
            "prohibited_content",
            "spii",
            "language",
            "model_armor",
            "image_safety",
            "image_prohibited_content",
            "image_recitation",
            "error_toxic",
        ],
    ),
    (Some(Refusal), &["refusal"]),
    (Some(Empty), &["no_image"]),
    (
        Some(Malformed),
        &[
            "malformed_function_call",
            "function_call_filter",
            "unexpected_tool_call",
            "malformed_response",
            "malformed_model_output",
            "malformed_tool_use",
            "schema_enforcement_failed",
        ],
    ),
    (Some(Overloaded), &["insufficient_system_resource"]),
    (Some(ServerError), &["error", "network_error", "abort", "aborted"]),
];

/// What is wrong with an answer that stopped for `reason`. One that we do not know is `Unknown`.
pub(super) fn meaning_of(reason: &[u8]) -> Option<Kind> {
    // Gemini's OpenAI-style endpoint adds its own reason after a colon.
    let reason = reason.split(|byte| *byte == b':').next().unwrap_or_default();
    let is_it = |name: &&str| name.as_bytes().eq_ignore_ascii_case(reason);
    REASONS
        .iter()
        .find(|(_, names)| names.iter().any(is_it))
        .map_or(Some(Unknown), |(kind, _)| *kind)
}
