//! A rig agent whose model is retried, and has a backup. Run it with `--features rig`.

use rig_agent::AgentBuilder;
use rig_agent::core::providers::openai::OpenAIConfig;
use tower::{BoxError, Layer};
use tower_belay_http::{ClientLayer, Dialect, Endpoint, Reqwest, Upstream};
use tower_belay_test::{Provider, Reply};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    // Stand-ins for two providers. The first has run out of credit.
    let first = Provider::new([Reply::chat_error(429, "insufficient_quota", "No credit.")]).await?;
    let second = Provider::new([Reply::status(503), Reply::chat("Oslo.")]).await?;

    let model = |name: &str, url: &str| {
        let endpoint = Endpoint::new(url)?.model(name).bearer("its key")?;
        Ok::<_, BoxError>(Upstream::new(name, Dialect::openai()).endpoint(endpoint))
    };
    let protected = ClientLayer::new(model("first", &first.url("/v1"))?)
        .then(model("second", &second.url("/v1"))?, Reqwest::new()?)
        .layer(Reqwest::new()?);

    // Each endpoint replaces the URL, model and key that rig is given.
    let openai = OpenAIConfig::new("unused").connect(protected);
    let agent = AgentBuilder::new(openai.chat("any")).preamble("Answer in one word.").build();
    println!("{}", agent.prompt("What is the capital of Norway?").await?.output());
    Ok(())
}
