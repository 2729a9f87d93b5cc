//! Gateways relay other providers' errors, and many servers copy OpenAI's or Anthropic's. So any
//! wording that can mean only one thing is in [`COMMON`], and a provider's own table has the rest.

use tower_belay::Kind::{self, *};

use super::Rule;
use super::Sign::{self, Both, Filled, Holds, Is, IsNot, Unless};

/// What a provider may say under a status that would otherwise blame the request.
const fn worded(kind: Kind, phrases: &'static [&'static str]) -> Rule {
    Rule::new(kind).status(&[400, 413, 422]).phrase(phrases)
}

/// How an error shows under a 200. The `error` of a job that the caller looks up is data.
pub(super) const FAILS: &[Sign] = &[
    Unless(&Filled("error"), &Is("object", &["fine_tuning.job", "video", "eval.run"])),
    Is("type", &["error"]),
    Is("object", &["error"]),
    Both(&Is("status", &["failed"]), &Is("object", &["response"])),
    // DashScope's native envelope.
    Both(&IsNot("code", "\"\""), &Filled("request_id")),
];

const OVERFLOW: &[&str] = &[
    "maximum context length",
    "maximum model length",
    "maximum prompt length",
    "exceeds the context window",
    "exceeds model context window",
    "context window exceeds limit",
    "context window exceeded",
    "context length exceeded",
    "exceed context limit",
    "exceeds the context length",
    "exceeds the available context size",
    "longer than the model's context length",
    "greater than the context length",
    "loaded with context length of only",
    "model's context length is only",
    "exceeds the maximum number of tokens",
    "exceeds the maximum allowed input length",
    "exceeded model token limit",
    "exceeded max context length",
    "input tokens exceed",
    "prompt token count of",
    "range of input length",
    "reduce the length of the messages",
    "too large for model",
    "input is too long",
    "prompt is too long",
    "prompt too long",
    "prompt exceeds max length",
    "`inputs` tokens + `max_new_tokens` must be",
    "`inputs` must have less than",
];

const NO_SUCH_MODEL: &[&str] = &[
    "has been decommissioned",
    "model has been deprecated",
    "model is deprecated",
    "model has been retired",
    "model is no longer",
    "reached the end of its life",
    "not a valid model id",
    "supported api model names are",
    "model identifier is invalid",
    "invalid model:",
    "invalid model id",
    "invalid model name",
    "model not exist",
    "model not found",
    "model does not exist",
    "unknown model",
    "on-demand throughput isn",
];

const SHUT_OUT: &[&str] = &[
    "incorrect api key",
    "api key not valid",
    "api key expired",
    "pass a valid api key",
    "missing or invalid authorization header",
    "invalid auth key",
    "organization has been disabled",
    "organization has been restricted",
    "organization has been deactivated",
    "account has been disabled",
    "account has been deactivated",
    "account has been suspended",
    "location is not supported",
    "not available in your country",
    "region, or territory not supported",
    "from unsupported countries",
];

const OUT_OF_CREDIT: &[&str] = &[
    "credit balance is too low",
    "api usage limits",
    "billing hard limit",
    "insufficient balance",
    "monthly spending limit",
    "budget has been exceeded",
];

/// Codes and wording that mean the same wherever they appear.
pub(super) const COMMON: &[Rule] = &[
    // One request that is larger than a whole minute's allowance: waiting never helps.
    Rule::new(ContextOverflow)
        .status(&[413, 429])
        .code(&["rate_limit_exceeded"])
        .phrase(&["request too large"]),
    Rule::new(QuotaExhausted).code(&[
        "insufficient_quota",
        "credit_balance_exhausted",
        "organization_spend_limit_exceeded",
        "project_spend_limit_exceeded",
        "api_key_spend_limit_exceeded",
        "enforced_spend_limit_reached",
        "billing_not_active",
        "billing_hard_limit_reached",
        "billing_error",
        "blocked_api_access",
        "budget_exceeded",
        "exceeded_current_quota_error",
        "Arrearage",
        "BILLING_DISABLED",
    ]),
    // Gemini still suggests a wait of under a minute for these two, which does not help.
    Rule::new(QuotaExhausted)
        .status(&[429])
        .sign(Holds("error/details/*/violations/*/quotaId", "PerDay")),
    Rule::new(QuotaExhausted).status(&[429]).code(&["RESOURCE_EXHAUSTED"]).phrase(&["limit: 0"]),
    Rule::new(ContextOverflow).code(&[
        "context_length_exceeded",
        "context_window_exceeded",
        "exceed_context_size_error",
        "model_max_prompt_tokens_exceeded",
    ]),
    Rule::new(ContentFilter).code(&[
        "content_filter",
        "content_policy_violation",
        "image_content_policy_violation",
        "moderation_blocked",
        "bio_policy",
        "cyber_policy",
        "misalignment_policy_violation",
        "ResponsibleAIPolicyViolation",
        "data_inspection_failed",
        "DataInspectionFailed",
    ]),
    Rule::new(ContentFilter).code(&["invalid_prompt"]).phrase(&["usage policy"]),
    Rule::new(Malformed).code(&["tool_use_failed", "json_validate_failed", "output_parse_failed"]),
    Rule::new(NotFound).code(&[
        "model_not_found",
        "not_found_error",
        "model_decommissioned",
        "model_deprecated",
        "ModelDeprecated",
        "model_not_available",
        "model_not_supported",
        "invalid_model",
        "unknown_model",
        "unavailable_model",
        "DeploymentNotFound",
    ]),
    Rule::new(Auth).code(&[
        "invalid_api_key",
        "InvalidApiKey",
        "API_KEY_INVALID",
        "API_KEY_EXPIRED",
        "authentication_error",
        "permission_error",
        "organization_restricted",
        "account_deactivated",
        "access_terminated",
        "model_terms_required",
        "unsupported_country_region_territory",
    ]),
    Rule::new(Overloaded).code(&["overloaded_error", "server_is_overloaded", "capacity_exceeded"]),
    Rule::new(RateLimited).code(&["rate_limit_exceeded", "rate_limit_error", "slow_down"]),
    Rule::new(Timeout).code(&["timeout_error", "vector_store_timeout"]),
    worded(ContextOverflow, OVERFLOW),
    // Cohere. Under a 429 the same words are a throttle.
    Rule::new(ContextOverflow).status(&[400]).phrase(&["too many tokens"]),
    worded(QuotaExhausted, OUT_OF_CREDIT),
    Rule::new(QuotaExhausted).status(&[403, 429]).phrase(&["used all available credits"]),
    worded(Auth, SHUT_OUT),
    worded(NotFound, NO_SUCH_MODEL),
    worded(ContentFilter, &["content filtering policy", "content exists risk"]),
    // Older vLLM gives any exception in a stream the code 400.
    worded(ServerError, &["enginecore encountered an issue", "background loop has errored"]),
    // Providers put these on 401s, 402s and 429s too, so they decide only where no status does.
    Rule::new(InvalidRequest).status(&[400]).code(&[
        "invalid_request_error",
        "invalid_prompt",
        "invalid_image",
        "invalid_image_format",
        "invalid_base64_image",
        "invalid_image_url",
        "invalid_image_mode",
        "image_too_large",
        "image_too_small",
        "image_parse_error",
        "image_file_too_large",
        "unsupported_image_media_type",
        "empty_image_file",
        "failed_to_download_image",
        "image_file_not_found",
    ]),
];

pub(super) const AZURE: &[Rule] = &[Rule::new(RateLimited).code(&["RateLimitReached"])];

/// Unlike Vertex, it gives this status only for a region or a plan that it does not serve.
pub(super) const GEMINI: &[Rule] = &[Rule::new(Auth).status(&[400]).code(&["FAILED_PRECONDITION"])];

pub(super) const VERTEX: &[Rule] =
    &[Rule::new(QuotaExhausted).status(&[429]).phrase(&["limit: 0", "spending cap"])];

pub(super) const BEDROCK: &[Rule] = &[
    Rule::new(RateLimited).code(&["ThrottlingException"]),
    Rule::new(Overloaded).code(&["ModelNotReadyException"]),
    Rule::new(QuotaExhausted).code(&["ServiceQuotaExceededException"]),
    Rule::new(ServerError).status(&[424]),
];

pub(super) const OPENROUTER: &[Rule] = &[
    Rule::new(RateLimited).code(&["openrouter_in_flight_budget"]),
    Rule::new(ContentFilter).status(&[403]).sign(Filled("error/metadata/reasons")),
    Rule::new(ContentFilter).status(&[403]).sign(Filled("error/metadata/flagged_input")),
    Rule::new(QuotaExhausted).status(&[403]).phrase(&["key limit exceeded"]),
];

pub(super) const GROQ: &[Rule] = &[Rule::new(Overloaded).status(&[498])];

pub(super) const DASHSCOPE: &[Rule] = &[
    Rule::new(QuotaExhausted).code(&[
        "AllocationQuota.FreeTierOnly",
        "PrepaidBillOverdue",
        "PostpaidBillOverdue",
    ]),
    // Here `insufficient_quota` is normally a limit on tokens per minute.
    Rule::new(RateLimited).code(&["insufficient_quota", "Throttling.AllocationQuota"]),
];

pub(super) const MOONSHOT: &[Rule] =
    &[Rule::new(Overloaded).status(&[429]).phrase(&["overloaded"])];

pub(super) const ZHIPU: &[Rule] = &[
    Rule::new(Auth).code(&["1110", "1111", "1112", "1121", "1220", "1311"]),
    Rule::new(QuotaExhausted).code(&["1113", "1304", "1308", "1309", "1310"]),
    Rule::new(NotFound).code(&["1211", "1221", "1222"]),
    Rule::new(ContextOverflow).code(&["1261"]),
    Rule::new(ContentFilter).code(&["1301"]),
    Rule::new(RateLimited).code(&["1302", "1303"]),
    Rule::new(Overloaded).code(&["1305", "1312"]),
];

pub(super) const OLLAMA: &[Rule] = &[
    // First, because this message quotes the model's output.
    Rule::new(Malformed).status(&[500]).phrase(&["error parsing tool call"]),
    Rule::new(ContextOverflow).status(&[500]).phrase(OVERFLOW),
];

pub(super) const LLAMACPP: &[Rule] = &[
    Rule::new(Overloaded).code(&["unavailable_error"]),
    Rule::new(InvalidRequest).code(&["not_supported_error"]),
];
