//! A complete tool-calling loop, against any OpenAI-compatible endpoint.

use std::process::Stdio;

use anyhow::Context;
use clap::Parser;
use rmcp::ServiceExt as _;
use rmcp::transport::TokioChildProcess;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tower::{Layer, ServiceExt, service_fn};
use tower_belay::{Effect, Failure, Kind, Run};
use tower_belay_agent::{Format, McpServer, StructuredLayer, Tool, ToolCall, Toolbox};
use tower_belay_http::{ClientLayer, Dialect, Endpoint, JsonClient, Reqwest, Upstream};
use tower_belay_test::{Provider, Reply};

#[derive(Parser)]
struct Args {
    #[arg(default_value = "Do I need an umbrella in Bergen?")]
    question: String,
    /// The endpoint's base URL; its key is in LLM_KEY. With none, a faulty model is simulated.
    #[arg(long)]
    url: Option<String>,
    #[arg(long, default_value = "local")]
    model: String,
    /// An MCP server to start and take tools from, with its arguments. This must come last.
    #[arg(long, num_args = 1.., allow_hyphen_values = true, value_name = "COMMAND")]
    mcp: Vec<String>,
}

#[derive(Clone, Deserialize, JsonSchema)]
struct Place {
    /// The name of a city.
    city: String,
}

#[derive(Deserialize, JsonSchema)]
struct Conclusion {
    answer: String,
    confident: bool,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (args, simulated) = (Args::parse(), simulated_model().await?);
    let mut endpoint =
        Endpoint::new(&args.url.unwrap_or_else(|| simulated.url("/v1")))?.model(args.model);
    if let Ok(key) = std::env::var("LLM_KEY") {
        endpoint = endpoint.bearer(&key)?;
    }
    let model = ClientLayer::new(Upstream::new("model", Dialect::compatible()).endpoint(endpoint));
    let model = model.layer(Reqwest::new()?).json("/chat/completions");

    let weather = Tool::from_fn("weather", "Today's weather in a city.", Effect::Repeatable, live);
    let mut toolbox = Toolbox::builder().tool(weather.then("almanac", service_fn(almanac)));
    let mut _running = None;
    if let [program, arguments @ ..] = &args.mcp[..] {
        let mut command = tokio::process::Command::new(program);
        command.args(arguments).stderr(Stdio::inherit());
        let running =
            ().serve(TokioChildProcess::new(command).context("cannot start the MCP server")?)
                .await?;
        toolbox = toolbox.mcp(McpServer::import("mcp", _running.insert(running).peer()).await?);
    }
    let (toolbox, run) = (toolbox.build()?, Run::agent().build()?);

    let mut messages = vec![json!({ "role": "user", "content": args.question })];
    let ending = run.scope(converse(&model, &toolbox, &mut messages)).await;
    println!("{}", json!(toolbox.snapshot(&run)));
    let Conclusion { answer, confident } =
        ending.with_context(|| format!("stopped after {} messages", messages.len()))?;
    println!("{answer}{}", if confident { "" } else { " (not confident)" });
    Ok(())
}

/// However it ends, `messages` holds the work so far.
async fn converse(
    model: &JsonClient,
    toolbox: &Toolbox,
    messages: &mut Vec<Value>,
) -> Result<Conclusion, Failure> {
    loop {
        let request = json!({ "messages": messages, "tools": toolbox.definitions(Format::OpenAi), "max_tokens": 400 });
        let message = model.post(&request).await?.value["choices"][0]["message"].clone();
        let calls = ToolCall::all_in(&message);
        messages.push(message);
        if calls.is_empty() {
            break;
        }
        let results = toolbox.turn(calls.clone()).await;
        for (call, result) in calls.iter().zip(&results) {
            println!("{:?} -> {}", call.name(), json!(result));
            messages.push(result.to_json(Format::OpenAi));
        }
        if let Some(failure) = results.iter().find_map(|it| it.limit().and(it.failure())) {
            return Err(failure.clone());
        }
    }
    let conclude = StructuredLayer::new().expect("the schema is valid");
    // Not every server enforces this, so the layer checks the answer all the same.
    let format = json!({ "type": "json_schema", "json_schema": { "name": "conclusion", "schema": conclude.schema() } });
    let request = json!({ "messages": messages, "response_format": format, "max_tokens": 400 });
    Ok(conclude.layer(model.clone()).oneshot(request).await?.value)
}

// Stand-ins for your own tools, and for the model.

async fn live(_: Place) -> Result<String, Failure> {
    Err(Failure::new(Kind::Auth).with_message("the simulated weather service has an expired key"))
}

async fn almanac(place: Place) -> Result<String, Failure> {
    Ok(format!("{}: it usually rains (simulated).", place.city))
}

async fn simulated_model() -> std::io::Result<Provider> {
    let uses = |name: &str, arguments: &str| {
        let call = json!({ "id": "1", "type": "function", "function": { "name": name, "arguments": arguments } });
        Reply::chat_message(&json!({ "role": "assistant", "tool_calls": [call] }), "tool_calls")
    };
    Provider::new([
        Reply::rate_limited(std::time::Duration::from_millis(200)),
        uses("forecast", "{}"),
        uses("weather", r#"{"town": "Bergen"}"#),
        Reply::hang_up(),
        uses("weather", r#"{"city": "Bergen"}"#),
        Reply::chat("Take one."),
        Reply::chat(r#"{"answer": "Take an umbrella."}"#),
        Reply::chat(
            "Of course:\n```json\n{\"answer\": \"Take an umbrella.\", \"confident\": false}\n```",
        ),
    ])
    .await
}
