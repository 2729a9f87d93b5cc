use std::time::Duration;

use axum::Router;
use axum::routing::get;
use serde_json::json;
use tower::{BoxError, Layer, ServiceExt};
use tower_belay::budget::KeyedBudgets;
use tower_belay::{Budget, Hedge};
use tower_belay_agent::{Format, StreamedCalls};
use tower_belay_http::{
    BufferLimit, ClientLayer, Dialect, Endpoint, ModelApi, Reqwest, ServerLayer, Upstream,
    strict_token_meter,
};
use tower_belay_test::{Provider, Reply};

#[tokio::test]
async fn a_messages_caller_falls_back_to_a_pool_that_speaks_chat() -> Result<(), BoxError> {
    let claude = Provider::new([Reply::status(401)]).await?;
    let gpt = Provider::new([Reply::chat("Oslo.")]).await?;
    let endpoint = Endpoint::new(&gpt.url("/v1"))?
        .model("gpt")
        .plain_header("openai-project", "night")?
        .speaks([ModelApi::Chat])
        .prefill()
        .translate(|it| {
            it.refuses("top_p")
                .sets("seed", json!(1))
                .max_output_tokens(99)
                .default_output_tokens(9)
        });
    let members = ["first", "second"].map(|name| {
        Upstream::new(name, Dialect::openai())
            .endpoint(endpoint.clone())
            .learn_limits()
            .stack(|it| it.meter(strict_token_meter(1_024)))
            .inspect(|it| it.content_timeout(Duration::from_secs(600)))
    });
    let primary = Endpoint::new(&claude.url("/v1"))?;
    let model = ClientLayer::new(Upstream::new("claude", Dialect::anthropic()).endpoint(primary))
        .then(Upstream::pool("gpt", members)?, Reqwest::new()?)
        .fallback(|chain| chain.hedge(Hedge::Auto))
        .buffer_limit(&BufferLimit::new(1 << 20))
        .resume()
        .resume_prompt("Go on.")
        .layer(Reqwest::new()?)
        .json("/messages");

    let turns = json!([{"role": "user", "content": "Norway?"}]);
    let request = json!({"model": "claude", "max_tokens": 500, "messages": turns});
    let run = tower_belay::Run::builder().build()?;
    assert_eq!(run.scope(model.post(&request)).await?.value["content"][0]["text"], "Oslo.");
    Ok(())
}

#[tokio::test]
async fn a_server_with_tenants() -> Result<(), BoxError> {
    let budgets = KeyedBudgets::new(Budget::builder().max_calls(9), Duration::from_hours(24), 10)?;
    let guard = ServerLayer::new("api")
        .quote_backends()
        .buffer_limit(&BufferLimit::new(1 << 20))
        .tenants(budgets, |request| request.uri.query().map(str::to_owned));
    let app = Router::new().route("/", get(async || "hello")).layer(guard);
    for (uri, status) in [("/?acme", 200), ("/", 400)] {
        let request = http::Request::get(uri).body(String::new())?;
        assert_eq!(app.clone().oneshot(request).await?.status(), status);
    }
    Ok(())
}

#[test]
fn streamed_tool_calls() {
    let function = json!({"name": "stock", "arguments": "{}"});
    let delta = json!({"tool_calls": [{"index": 0, "id": "1", "function": function}]});
    let mut calls = StreamedCalls::new();
    calls.push(&json!({"choices": [{"index": 0, "delta": delta, "finish_reason": "tool_calls"}]}));
    let calls = calls.finish();
    assert_eq!((calls[0].id(), &calls[0].to_json(Format::OpenAi)["function"]), ("1", &function));
}
