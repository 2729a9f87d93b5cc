//! `belay check --probe`: one tiny request to each backend, with each of its keys.

use std::time::Duration;

use futures_util::future::join_all;
use http::header::CONTENT_TYPE;
use http::{Method, Request};
use serde_json::json;
use tower::Layer;
use tower_belay::{Failure, Kind, RetryPolicy, Run};
use tower_belay_http::{Body, ClientLayer, Dialect, ModelApi, Reply};

use crate::config::{Backend, Config};
use crate::{backends, transport};

const PATIENCE: Duration = Duration::from_secs(30);

/// A line for each, and whether all is well.
pub(crate) async fn probe(config: &Config) -> anyhow::Result<(String, bool)> {
    let (transport, once, mut probes) =
        (transport::new()?, RetryPolicy::builder().attempts(1).build()?, Vec::new());
    for (name, backend) in &config.backends {
        let is_in = |chain: &[String]| chain.iter().any(|it| config.members(it).contains(name));
        let routes: Vec<_> = config
            .routes
            .iter()
            .filter(|(_, it)| is_in(&it.backends))
            .map(|(name, _)| name)
            .collect();
        let is_tool = routes.is_empty() && config.tools.values().any(|it| is_in(&it.backends));
        let model = backend.model.as_ref().or(routes.into_iter().find(|it| !it.contains('*')));
        for (member, key) in backend.keys(name) {
            let usual = if is_tool { Dialect::http() } else { Dialect::compatible() };
            let timeout = backend
                .settings(&config.defaults)
                .timeout
                .map_or(PATIENCE, |it| it.0.min(PATIENCE));
            let endpoint = backends::endpoint(config, name, key)?;
            let upstream = backends::upstream(config, name, (&member, endpoint), usual)?;
            let client =
                ClientLayer::new(upstream.stack(|it| it.retry(once.clone()).timeout(timeout)))
                    .layer(transport.clone());
            let request = match model {
                // Either era answers it or refuses it as a bad request, and it begins no session.
                _ if backend.is_mcp() => Request::post("/")
                    .header(CONTENT_TYPE, "application/json")
                    .header("accept", "application/json, text/event-stream")
                    .body(r#"{"jsonrpc": "2.0", "id": 1, "method": "ping"}"#.into())?,
                _ if is_tool => Request::builder().method(Method::HEAD).body(Body::default())?,
                Some(model) => question(backend, model)?,
                None => Request::get("/v1/models")
                    .header("anthropic-version", "2023-06-01")
                    .body(Body::default())?,
            };
            let run = Run::builder().build()?;
            probes.push(async move {
                (
                    member,
                    run.scope(client.send(request))
                        .await
                        .err()
                        .and_then(|it| diagnose(&it, is_tool)),
                )
            });
        }
    }
    let results = join_all(probes).await;
    let lines = results
        .iter()
        .map(|(member, trouble)| format!("{member}: {}\n", trouble.as_deref().unwrap_or("ok")));
    Ok((lines.collect(), results.iter().all(|(_, trouble)| trouble.is_none())))
}

fn question(backend: &Backend, model: &str) -> http::Result<Request<Body>> {
    let dialect = backend.dialect.as_ref().map_or("", Dialect::name);
    let usual = if dialect == "anthropic" { ModelApi::Messages } else { ModelApi::Chat };
    let turns = json!([{ "role": "user", "content": "Hi." }]);
    let (path, mut body) = match backend.speaks.first().copied().unwrap_or(usual) {
        _ if model.contains("embed") => ("/v1/embeddings", json!({ "input": "Hi." })),
        ModelApi::Messages => ("/v1/messages", json!({ "messages": turns, "max_tokens": 1 })),
        ModelApi::Gemini => {
            let body = json!({ "contents": [{ "parts": [{ "text": "Hi." }] }], "generationConfig": { "maxOutputTokens": 1 } });
            let request = Request::post(format!("/v1beta/models/{model}:generateContent"));
            return request.header(CONTENT_TYPE, "application/json").body(body.to_string().into());
        }
        ModelApi::Responses => {
            ("/v1/responses", json!({ "input": "Hi.", "max_output_tokens": 16, "store": false }))
        }
        _ if matches!(dialect, "openai" | "azure") => {
            ("/v1/chat/completions", json!({ "messages": turns, "max_completion_tokens": 16 }))
        }
        _ => ("/v1/chat/completions", json!({ "messages": turns, "max_tokens": 1 })),
    };
    body["model"] = model.into();
    let request = Request::post(path).header(CONTENT_TYPE, "application/json");
    request.header("anthropic-version", "2023-06-01").body(body.to_string().into())
}

/// `None` if nothing is wrong. A tool need not serve its base URL.
fn diagnose(failure: &Failure, is_tool: bool) -> Option<String> {
    let names_model = failure.message().is_some_and(|it| it.to_lowercase().contains("model"));
    let advice = match failure.kind() {
        Kind::NotFound | Kind::InvalidRequest if is_tool && Reply::of(failure).is_some() => {
            return None;
        }
        Kind::Auth => {
            "the key was refused; check api_key_env or api_key_file, and that dialect or api_key_header suits the provider"
        }
        Kind::QuotaExhausted => "the key has no credit left",
        Kind::NotFound if names_model => "the model was not found; check model",
        Kind::NotFound | Kind::Malformed => {
            "no such API is at this URL; check url, dialect and speaks"
        }
        Kind::Unreachable => "it could not be reached; check url",
        Kind::Timeout => "it did not answer in time",
        Kind::RateLimited | Kind::Overloaded => "it is busy; try again later",
        _ => "it failed",
    };
    Some(format!("{advice} ({failure:#})"))
}
