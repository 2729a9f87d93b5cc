//! The shapes of a model's answer, whole or streamed. A provider may serve several, so each body
//! or event is matched to its shape by what it holds.

use tower_belay::Kind::{self, ContentFilter, Malformed, Refusal, ServerError, Truncated};

use super::json::Sign::{self, Filled, Is, Key};

pub(super) struct Api {
    pub(super) recognised_by: &'static [Sign],
    /// Text or a tool call.
    pub(super) content: &'static [Sign],
    /// Commits a stream, but is no answer by itself.
    pub(super) reasoning: &'static [Sign],
    pub(super) refusal: &'static [Sign],
    pub(super) blocked: &'static [Sign],
    /// Where the reason for stopping is. Once one is given, the answer is complete.
    pub(super) finish: &'static [&'static str],
    /// Reasons that are not fine.
    pub(super) reasons: &'static [(&'static str, Kind)],
    /// The last event of a stream.
    pub(super) terminal: &'static [Sign],
    /// An answer that is empty on purpose.
    pub(super) may_be_empty: &'static [Sign],
}

const NONE: Api = Api {
    recognised_by: &[],
    content: &[],
    reasoning: &[],
    refusal: &[],
    blocked: &[],
    finish: &[],
    reasons: &[],
    terminal: &[],
    may_be_empty: &[],
};

pub(super) const APIS: &[Api] = &[CHAT, RESPONSES, MESSAGES, GEMINI, CONVERSE, OLLAMA];

const CHAT: Api = Api {
    recognised_by: &[Key("choices")],
    content: &[
        Filled("choices/*/delta/content"),
        Filled("choices/*/delta/tool_calls"),
        Filled("choices/*/delta/function_call"),
        Filled("choices/*/delta/audio"),
        Filled("choices/*/message/content"),
        Filled("choices/*/message/tool_calls"),
        Filled("choices/*/message/function_call"),
        Filled("choices/*/message/audio"),
        Filled("choices/*/message/images"),
        Filled("choices/*/text"),
    ],
    reasoning: &[Filled("choices/*/delta/reasoning"), Filled("choices/*/delta/reasoning_content")],
    refusal: &[Filled("choices/*/message/refusal"), Filled("choices/*/delta/refusal")],
    finish: &["choices/*/finish_reason"],
    reasons: &[
        ("length", Truncated),
        ("model_length", Truncated),
        ("content_filter", ContentFilter),
        ("sensitive", ContentFilter),
        ("error", ServerError),
        ("network_error", ServerError),
    ],
    ..NONE
};

const RESPONSES: Api = Api {
    recognised_by: &[Is("object", &["response"]), Sign::Holds("type", "response.")],
    content: &[
        Filled("delta"),
        Filled("output/*/content/*/text"),
        Sign::Holds("output/*/type", "_call"),
        Sign::Holds("output/*/type", "mcp_"),
        Sign::Holds("item/type", "_call"),
    ],
    refusal: &[
        Is("output/*/content/*/type", &["refusal"]),
        Is("type", &["response.refusal.delta"]),
    ],
    finish: &["incomplete_details/reason"],
    reasons: &[("max_output_tokens", Truncated), ("content_filter", ContentFilter)],
    terminal: &[Is("type", &["response.completed", "response.incomplete"])],
    may_be_empty: &[Is("status", &["queued", "in_progress"])],
    ..NONE
};

const MESSAGES: Api = Api {
    recognised_by: &[Sign::Holds("type", "message"), Sign::Holds("type", "content_block")],
    content: &[
        Filled("content/*/text"),
        Filled("content/*/name"),
        Filled("content/*/tool_use_id"),
        Filled("content_block/text"),
        Filled("content_block/name"),
        Filled("delta/text"),
    ],
    reasoning: &[Filled("delta/thinking"), Filled("content_block/data")],
    finish: &["stop_reason", "delta/stop_reason"],
    reasons: &[
        ("max_tokens", Truncated),
        ("model_context_window_exceeded", Truncated),
        ("refusal", Refusal),
        ("schema_enforcement_failed", Malformed),
    ],
    terminal: &[Is("type", &["message_stop"])],
    may_be_empty: &[Is("stop_reason", &["pause_turn", "stop_sequence"])],
    ..NONE
};

const GEMINI: Api = Api {
    recognised_by: &[Key("candidates"), Key("promptFeedback")],
    content: &[
        Filled("candidates/*/content/parts/*/text"),
        Filled("candidates/*/content/parts/*/functionCall"),
        Filled("candidates/*/content/parts/*/inlineData"),
        Filled("candidates/*/content/parts/*/executableCode"),
    ],
    blocked: &[Filled("promptFeedback/blockReason")],
    finish: &["candidates/*/finishReason", "promptFeedback/blockReason"],
    reasons: &[
        ("MAX_TOKENS", Truncated),
        ("SAFETY", ContentFilter),
        ("RECITATION", ContentFilter),
        ("BLOCKLIST", ContentFilter),
        ("PROHIBITED_CONTENT", ContentFilter),
        ("SPII", ContentFilter),
        ("IMAGE_SAFETY", ContentFilter),
        ("MODEL_ARMOR", ContentFilter),
        ("MALFORMED_FUNCTION_CALL", Malformed),
        ("UNEXPECTED_TOOL_CALL", Malformed),
        ("MALFORMED_RESPONSE", Malformed),
    ],
    ..NONE
};

const CONVERSE: Api = Api {
    recognised_by: &[Key("stopReason")],
    content: &[Filled("output/message/content")],
    finish: &["stopReason"],
    reasons: &[
        ("max_tokens", Truncated),
        ("model_context_window_exceeded", Truncated),
        ("guardrail_intervened", ContentFilter),
        ("content_filtered", ContentFilter),
        ("malformed_model_output", Malformed),
        ("malformed_tool_use", Malformed),
    ],
    ..NONE
};

const OLLAMA: Api = Api {
    recognised_by: &[Key("done_reason"), Sign::Both(&Key("done"), &Key("model"))],
    content: &[Filled("response"), Filled("message/content"), Filled("message/tool_calls")],
    reasoning: &[Filled("thinking"), Filled("message/thinking")],
    finish: &["done_reason"],
    reasons: &[("length", Truncated)],
    terminal: &[Filled("done")],
    may_be_empty: &[Is("done_reason", &["load", "unload"])],
    ..NONE
};

/// Where one API reports its tokens.
pub(super) struct UsageFields {
    /// The object that holds the fields below.
    pub(super) at: &'static [&'static str],
    /// Fields that add up to the input, cached tokens included.
    pub(super) input: &'static [&'static str],
    pub(super) output: &'static [&'static str],
    /// Alternative names for one count.
    pub(super) cache_read: &'static [&'static str],
    pub(super) cache_write: &'static [&'static str],
}

pub(super) const USAGE: &[UsageFields] = &[
    // Chat completions, with Groq's and Moonshot's places for it in a stream.
    UsageFields {
        at: &["usage", "x_groq/usage", "choices/*/usage"],
        input: &["prompt_tokens"],
        output: &["completion_tokens"],
        cache_read: &["prompt_tokens_details/cached_tokens", "prompt_cache_hit_tokens"],
        cache_write: &["prompt_tokens_details/cache_write_tokens"],
    },
    // Responses, and Anthropic, whose cache counts are extra to its input count.
    UsageFields {
        at: &["usage", "message/usage"],
        input: &["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"],
        output: &["output_tokens"],
        cache_read: &["input_tokens_details/cached_tokens", "cache_read_input_tokens"],
        cache_write: &["cache_creation_input_tokens"],
    },
    UsageFields {
        at: &["usageMetadata"],
        input: &["promptTokenCount", "toolUsePromptTokenCount"],
        output: &["candidatesTokenCount", "thoughtsTokenCount"],
        cache_read: &["cachedContentTokenCount"],
        cache_write: &[],
    },
    // Bedrock.
    UsageFields {
        at: &["usage"],
        input: &["inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens"],
        output: &["outputTokens"],
        cache_read: &["cacheReadInputTokens"],
        cache_write: &["cacheWriteInputTokens"],
    },
    // Ollama.
    UsageFields {
        at: &[""],
        input: &["prompt_eval_count"],
        output: &["eval_count"],
        cache_read: &[],
        cache_write: &[],
    },
];
