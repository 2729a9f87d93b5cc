//! What each provider's errors mean. In a table, the first rule that matches decides.

mod models;
mod tools;

use tower_belay::Kind::*;

use super::Sign;
use super::{Dialect, Rule};

/// Every dialect's last resort. Any other 4xx is an invalid request, and any 5xx a server error.
pub(super) const STATUSES: &[Rule] = &[
    Rule::new(Auth).status(&[401, 403, 407]),
    Rule::new(QuotaExhausted).status(&[402]),
    // A model's API never redirects, so the URL is wrong. For tools, a 3xx is not an error.
    Rule::new(NotFound).status(&[301, 302, 303, 307, 308, 404, 410]),
    Rule::new(Timeout).status(&[408, 504, 522, 524]),
    Rule::new(ContextOverflow).status(&[413]),
    Rule::new(RateLimited).status(&[429]),
    Rule::new(InvalidRequest).status(&[501, 505]),
    Rule::new(Overloaded).status(&[503, 529]),
];

/// Whether a server that fails with `status` may have acted first, whatever its error's words say.
pub(crate) fn may_follow_an_effect(status: u16) -> bool {
    // A 302 or a 303 is how a server that has acted points to the result, and a 499 is a cancellation.
    matches!(status, 302 | 303 | 499..) && !matches!(status, 503 | 529)
}

/// Gives each provider a constructor and a name, from one list.
macro_rules! dialects {
    ($($(#[$doc:meta])* $name:ident $(| $alias:literal)* => $build:expr;)*) => {
        impl Dialect {
            /// The name of every built-in dialect.
            pub const NAMES: &[&str] = &[$(stringify!($name)),*];

            $($(#[$doc])* pub fn $name() -> Self {
                $build.named_as(stringify!($name))
            })*

            /// The built-in dialect called `name`.
            pub fn named(name: &str) -> Option<Self> {
                match name {
                    $(stringify!($name) $(| $alias)* => Some(Self::$name()),)*
                    _ => None,
                }
            }
        }
    };
}

dialects! {
    /// Any OpenAI-compatible server that has no dialect of its own.
    compatible => model(&[]);
    /// OpenAI: chat completions and Responses.
    openai => model(&[]);
    /// Azure OpenAI.
    azure => model(models::AZURE).edit(|table| table.key_header = Some("api-key"));
    /// Anthropic.
    anthropic => model(&[]).edit(|it| (it.key_header, it.counts_cache_reads) = (Some("x-api-key"), false));
    /// Gemini.
    gemini => model(models::VERTEX).before(models::GEMINI);
    /// Vertex AI.
    vertex => model(models::VERTEX);
    /// Amazon Bedrock. Its binary event streams pass through unread.
    bedrock => model(models::BEDROCK);
    /// DeepSeek.
    deepseek => model(&[]);
    /// OpenRouter.
    openrouter => model(models::OPENROUTER);
    /// Groq.
    groq => model(models::GROQ);
    /// Mistral.
    mistral => model(&[]).edit(|table| table.takes_stream_options = false);
    /// Alibaba's DashScope, in native and compatible mode.
    dashscope => model(models::DASHSCOPE);
    /// Moonshot.
    moonshot => model(models::MOONSHOT);
    /// Zhipu.
    zhipu => model(models::ZHIPU);
    /// Ollama, native and under `/v1`.
    ollama => model(models::OLLAMA);
    /// vLLM.
    vllm => model(&[]);
    /// llama.cpp.
    llamacpp => model(models::LLAMACPP);
    /// Plain HTTP, including the error pages of proxies such as nginx and Cloudflare.
    http | "nginx" | "cloudflare" => tool(&[], &[]);
    /// GitHub, REST and GraphQL.
    github => tool(tools::GITHUB, tools::GITHUB_FAILS);
    /// Slack, webhooks and the Web API.
    slack => tool(tools::SLACK, &[Sign::IsNot("ok", "true")]);
    /// Feishu's custom bots.
    feishu => tool(tools::FEISHU, &[Sign::IsNot("code", "0")]);
    /// WeCom's group bots.
    wecom => tool(tools::WECOM, &[Sign::IsNot("errcode", "0")]);
    /// JSON-RPC.
    jsonrpc => tool(tools::JSON_RPC, &[Sign::Filled("error")]);
    /// JSON-RPC, as MCP uses it. A tool result with `isError` is a result.
    mcp => tool(tools::JSON_RPC, &[Sign::Filled("error")]);
}

fn model(rules: &[Rule]) -> Dialect {
    Dialect::blank(true, models::FAILS).before(models::COMMON).before(rules)
}

fn tool(rules: &[Rule], fails_when: &[Sign]) -> Dialect {
    Dialect::blank(false, fails_when).before(rules)
}
