//! Asks a model one question, through async-openai or reqwest, with backups.

use std::io::{self, Write};

use async_openai::types::chat::CreateChatCompletionRequest;
use clap::Parser;
use futures_util::StreamExt;
use serde_json::{Value, json};
use tower::Layer;
use tower_belay::{Limit, Run};
use tower_belay_http::{
    Client, ClientLayer, Dialect, Endpoint, Hold, OpenAiService, Reqwest, Upstream,
};
use tower_belay_test::{Provider, Reply};

#[derive(Parser)]
struct Args {
    /// OpenAI-compatible base URLs, the primary first. With none, a faulty model is simulated.
    urls: Vec<String>,
    #[arg(long, default_value = "local")]
    model: String,
    #[arg(long, default_value = "What is the capital of Norway?")]
    question: String,
    #[arg(long)]
    stream: bool,
    /// Holds a stream to its end, so that a cut can be rescued too.
    #[arg(long)]
    whole: bool,
    /// Uses reqwest, and prints the raw reply.
    #[arg(long)]
    reqwest: bool,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let simulated = simulated_model(args.stream).await?;
    let primary = args.urls.first().cloned().unwrap_or_else(|| simulated.url("/v1"));

    let hold = if args.whole { Hold::Whole } else { Hold::Live };
    let upstream = |name: String, url: &str| {
        let upstream = Upstream::new(name, Dialect::compatible()).inspect(|it| it.hold(hold));
        anyhow::Ok(upstream.endpoint(Endpoint::new(url)?.model(&*args.model)))
    };
    let (mut layer, http) =
        (ClientLayer::new(upstream("primary".into(), &primary)?), Reqwest::new()?);
    for (number, url) in args.urls.iter().enumerate().skip(1) {
        layer = layer.then(upstream(format!("backup {number}"), url)?, http.clone());
    }
    let client = layer.layer(http);

    let messages = json!([{ "role": "user", "content": args.question }]);
    let mut body = json!({ "model": args.model, "messages": messages, "max_tokens": 300 });
    if args.stream {
        (body["stream"], body["stream_options"]) = (true.into(), json!({ "include_usage": true }));
    }
    let run = Run::builder().max_tokens(100_000).build()?;
    let result = match args.reqwest {
        true => run.scope(with_reqwest(client, &primary, body)).await,
        false => run.scope(with_async_openai(client, body)).await,
    };
    let budget = run.budget();
    eprintln!(
        "\n{} tokens, {} of them estimated",
        budget.spent(Limit::Tokens),
        budget.estimated_tokens()
    );
    result
}

async fn with_async_openai(client: Client, body: Value) -> anyhow::Result<()> {
    let openai = async_openai::Client::new().with_http_service(OpenAiService::new(client));
    let request: CreateChatCompletionRequest = serde_json::from_value(body)?;
    if request.stream != Some(true) {
        let choices = openai.chat().create(request).await?.choices;
        return show(choices.into_iter().filter_map(|it| it.message.content).collect::<String>());
    }
    let mut chunks = openai.chat().create_stream(request).await?;
    while let Some(chunk) = chunks.next().await {
        show(chunk?.choices.into_iter().filter_map(|it| it.delta.content).collect::<String>())?;
    }
    Ok(())
}

async fn with_reqwest(client: Client, base: &str, body: Value) -> anyhow::Result<()> {
    let url = format!("{}/chat/completions", base.trim_end_matches('/'));
    let mut response =
        client.execute(reqwest::Client::new().post(url).json(&body).build()?).await?;
    while let Some(chunk) = response.chunk().await? {
        show(chunk)?;
    }
    Ok(())
}

fn show(text: impl AsRef<[u8]>) -> anyhow::Result<()> {
    io::stdout().write_all(text.as_ref())?;
    Ok(io::stdout().flush()?)
}

async fn simulated_model(stream: bool) -> io::Result<Provider> {
    let streamed = Reply::chat_stream().text("Oslo").text(".").finish("stop");
    let answer = if stream { streamed } else { Reply::chat("Oslo.") };
    Provider::new([Reply::chat_stream().then_hang_up(), answer]).await
}
