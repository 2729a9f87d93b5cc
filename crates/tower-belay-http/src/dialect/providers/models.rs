use tower_belay::Kind::*;

use super::Rule;
use super::Sign::{self, Both, Filled, Holds, Is, IsNot};

const fn overflow(phrases: &'static [&'static str]) -> Rule {
    Rule::new(ContextOverflow).status(&[400, 413, 422]).phrase(phrases)
}

/// How an error shows under a 200. The `error` of a job that the caller looks up is data.
pub(super) const FAILS: &[Sign] = &[
    Both(&Filled("error"), &Sign::Not(&Is("object", &["fine_tuning.job", "video", "eval.run"]))),
    Is("type", &["error"]),
    Is("object", &["error"]),
    Both(&Is("object", &["response"]), &Is("status", &["failed"])),
    // DashScope's native envelope.
    Both(&IsNot("code", "\"\""), &Filled("request_id")),
];

/// One request that is larger than a whole minute's allowance: waiting never helps.
const OVER_THE_ALLOWANCE: Rule = Rule::new(ContextOverflow)
    .status(&[413, 429])
    .code(&["rate_limit_exceeded"])
    .phrase(&["request too large"]);

/// Codes that mean the same wherever they appear, many of them copied from OpenAI and Anthropic.
pub(super) const COMMON: &[Rule] = &[
    Rule::new(QuotaExhausted).code(&[
        "insufficient_quota",
        "credit_balance_exhausted",
        "organization_spend_limit_exceeded",
        "project_spend_limit_exceeded",
        "api_key_spend_limit_exceeded",
        "billing_not_active",
        "billing_error",
    ]),
    Rule::new(ContextOverflow).code(&["context_length_exceeded", "exceed_context_size_error"]),
    Rule::new(ContentFilter).code(&["content_filter", "content_policy_violation"]),
    Rule::new(NotFound).code(&["model_not_found", "not_found_error"]),
    Rule::new(Auth).code(&["invalid_api_key", "authentication_error", "permission_error"]),
    Rule::new(Overloaded).code(&["overloaded_error", "server_is_overloaded"]),
    Rule::new(RateLimited).code(&["rate_limit_exceeded", "rate_limit_error", "slow_down"]),
    Rule::new(Timeout).code(&["timeout_error"]),
    // Providers put this on 401s, 402s and 429s too, so it decides only where no status does.
    Rule::new(InvalidRequest).status(&[400]).code(&["invalid_request_error", "invalid_prompt"]),
];

/// With the provider unknown, only wording that is safe under a 400.
pub(super) const COMPATIBLE: &[Rule] = &[
    OVER_THE_ALLOWANCE,
    overflow(&["maximum context length", "exceeds the context window"]),
    // Cohere. Under a 429 the same words are a throttle.
    Rule::new(ContextOverflow).status(&[400]).phrase(&["too many tokens"]),
    // xAI.
    Rule::new(Auth).status(&[400]).phrase(&["incorrect api key"]),
];

pub(super) const OPENAI: &[Rule] = &[
    OVER_THE_ALLOWANCE,
    overflow(&["maximum context length", "exceeds the context window"]),
    Rule::new(ContentFilter).code(&["invalid_prompt"]).phrase(&["usage policy"]),
    Rule::new(ContentFilter).code(&["bio_policy", "cyber_policy", "misalignment_policy_violation"]),
];

pub(super) const AZURE: &[Rule] = &[
    Rule::new(ContentFilter).code(&["ResponsibleAIPolicyViolation"]),
    Rule::new(NotFound).code(&["DeploymentNotFound"]),
    Rule::new(RateLimited).code(&["RateLimitReached"]),
];

pub(super) const ANTHROPIC: &[Rule] = &[
    Rule::new(QuotaExhausted).code(&["enforced_spend_limit_reached"]),
    Rule::new(QuotaExhausted)
        .status(&[400])
        .phrase(&["credit balance is too low", "api usage limits"]),
    overflow(&["prompt is too long"]),
    Rule::new(ContentFilter).status(&[400]).phrase(&["content filtering policy"]),
];

pub(super) const GEMINI: &[Rule] = &[
    Rule::new(Auth).code(&["API_KEY_INVALID"]),
    // Both of these still suggest a wait of under a minute, which does not help.
    Rule::new(QuotaExhausted)
        .status(&[429])
        .sign(Holds("error/details/*/violations/*/quotaId", "PerDay")),
    Rule::new(QuotaExhausted).status(&[429]).phrase(&["limit: 0"]),
    overflow(&["exceeds the maximum number of tokens"]),
];

pub(super) const BEDROCK: &[Rule] = &[
    Rule::new(RateLimited).code(&["ThrottlingException"]),
    Rule::new(Overloaded).code(&["ModelNotReadyException"]),
    Rule::new(QuotaExhausted).code(&["ServiceQuotaExceededException"]),
    Rule::new(ServerError).status(&[424]),
    overflow(&["input tokens exceeded", "input is too long", "prompt is too long"]),
    Rule::new(NotFound).status(&[400]).phrase(&["model identifier is invalid"]),
];

pub(super) const DEEPSEEK: &[Rule] = &[
    overflow(&["maximum context length"]),
    Rule::new(NotFound).status(&[400]).phrase(&["model not exist"]),
    Rule::new(ContentFilter).status(&[400]).phrase(&["content exists risk"]),
];

pub(super) const OPENROUTER: &[Rule] = &[
    Rule::new(RateLimited).code(&["openrouter_in_flight_budget"]),
    Rule::new(ContentFilter).status(&[403]).sign(Filled("error/metadata/reasons")),
    Rule::new(ContentFilter).status(&[403]).sign(Filled("error/metadata/flagged_input")),
    // It relays the wording of whichever provider it chose.
    overflow(&[
        "maximum context length",
        "exceeds the context window",
        "prompt is too long",
        "exceeds the maximum number of tokens",
    ]),
];

pub(super) const GROQ: &[Rule] = &[
    Rule::new(Malformed).code(&["tool_use_failed"]),
    OVER_THE_ALLOWANCE,
    overflow(&["reduce the length of the messages"]),
];

pub(super) const MISTRAL: &[Rule] = &[overflow(&["too large for model", "maximum context length"])];

pub(super) const DASHSCOPE: &[Rule] = &[
    Rule::new(QuotaExhausted).code(&["Arrearage"]),
    Rule::new(ContentFilter).code(&["data_inspection_failed", "DataInspectionFailed"]),
    // Here `insufficient_quota` is normally a limit on tokens per minute.
    Rule::new(RateLimited).code(&["insufficient_quota", "Throttling.AllocationQuota"]),
    overflow(&["range of input length"]),
];

pub(super) const MOONSHOT: &[Rule] = &[
    Rule::new(QuotaExhausted).code(&["exceeded_current_quota_error"]),
    Rule::new(Overloaded).status(&[429]).phrase(&["overloaded"]),
    overflow(&["exceeded model token limit"]),
];

pub(super) const ZHIPU: &[Rule] = &[
    Rule::new(QuotaExhausted).code(&["1113"]),
    Rule::new(ContextOverflow).code(&["1261"]),
    Rule::new(ContentFilter).code(&["1301"]),
    Rule::new(RateLimited).code(&["1302"]),
];

pub(super) const OLLAMA: &[Rule] = &[
    // First, because this message quotes the model's output.
    Rule::new(Malformed).status(&[500]).phrase(&["error parsing tool call"]),
    Rule::new(ContextOverflow)
        .status(&[400, 500])
        .phrase(&["exceeds the context length", "prompt too long"]),
];

pub(super) const VLLM: &[Rule] = &[overflow(&["maximum context length"])];

pub(super) const LLAMACPP: &[Rule] = &[
    Rule::new(Overloaded).code(&["unavailable_error"]),
    Rule::new(InvalidRequest).code(&["not_supported_error"]),
    overflow(&["exceeds the available context size"]),
];
