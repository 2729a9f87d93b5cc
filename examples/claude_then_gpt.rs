//! Asks Claude, and GPT if Claude fails. The caller speaks Anthropic's messages to both.
//!
//! Set `ANTHROPIC_API_KEY` and `OPENAI_API_KEY`. To try other servers, also set `ANTHROPIC_BASE_URL`
//! and `OPENAI_BASE_URL`.

use std::env::var;

use serde_json::json;
use tower::{BoxError, Layer};
use tower_belay_http::{ClientLayer, Dialect, Endpoint, ModelApi, Reqwest, Upstream};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let key = |name| var(name).map_err(|_| format!("{name} is not set"));
    let base = |name, usual: &str| Endpoint::new(&var(name).unwrap_or(usual.into()));

    let claude = base("ANTHROPIC_BASE_URL", "https://api.anthropic.com")?.model("claude-haiku-4-5");
    let claude = claude.key(&key("ANTHROPIC_API_KEY")?)?;
    let claude = claude.plain_header("anthropic-version", "2023-06-01")?;
    let gpt = base("OPENAI_BASE_URL", "https://api.openai.com/v1")?.model("gpt-5.4");
    let gpt = gpt.key(&key("OPENAI_API_KEY")?)?.speaks([ModelApi::Chat]);
    let llm = ClientLayer::new(Upstream::new("claude", Dialect::anthropic()).endpoint(claude))
        .then(Upstream::new("gpt", Dialect::openai()).endpoint(gpt), Reqwest::new()?)
        .layer(Reqwest::new()?);

    let question = json!({ "role": "user", "content": "What is the capital of Norway?" });
    let request = json!({ "max_tokens": 50, "messages": [question] });
    let answer = llm.json("/v1/messages").post(&request).await?;
    println!("{} (from {})", answer.value["content"][0]["text"], answer.provenance.source());
    Ok(())
}
