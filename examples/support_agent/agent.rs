//! The agent. Posting a ticket again resumes it, after a crash or an approval.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::{HeaderMap, Request, StatusCode};
use serde_json::{Value, json};
use tower::BoxError;
use tower_belay::budget::KeyedBudgets;
use tower_belay::{Budget, Effect, Failure, Outcome, Run};
use tower_belay_agent::checkpoint::{self, Checkpoint, Store};
use tower_belay_agent::{Format, StreamedCalls, Tool, ToolCall, Toolbox, Turn};
use tower_belay_http::{Body, Client, Error, ServerLayer};
use tower_belay_monitor::Monitor;

#[derive(Clone, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
struct Refund {
    order: String,
    dollars: u32,
}

type Agent<S> = State<(S, Client, Toolbox)>;

pub(crate) fn app<S: Store + Clone>(
    store: S,
    model: Client,
    (http, bank): (reqwest::Client, String),
) -> Result<Router, BoxError> {
    let monitor = Monitor::builder().start()?;
    let pay = move |refund: Refund| {
        let request = http.post(&bank).json(&refund);
        async move { anyhow::Ok(request.send().await?.error_for_status()?.text().await?) }
    };
    let refund = Tool::from_fn("refund", "Refunds an order.", Effect::Once, pay)
        .same_effect(|refund| refund.order.clone())
        .needs_approval(|refund| refund.dollars > 100);
    let toolbox = Toolbox::builder().tool(refund).events(monitor.events("tools")).build()?;

    let tenants =
        KeyedBudgets::new(Budget::builder().max_tokens(200_000), Duration::from_hours(24), 100)?;
    let guard = ServerLayer::new("support").run(Run::agent())?.timeout(Duration::from_mins(5));
    Ok(Router::new()
        .route("/tickets/{id}", post(ticket))
        .route_layer(guard.tenants(tenants, |request| tenant(&request.headers)))
        .route("/operator", get(to_do))
        .route("/operator/{tenant}/{id}/{decision}", post(decide))
        .merge(monitor.router())
        .with_state((store, model, toolbox)))
}

/// A real service would check a token here, and on the operator's routes.
fn tenant(headers: &HeaderMap) -> Option<String> {
    ["acme", "globex"]
        .map(String::from)
        .into_iter()
        .find(|it| headers.get("x-tenant").is_some_and(|name| name == it))
}

async fn ticket<S: Store>(
    State((store, model, toolbox)): Agent<S>,
    Path(id): Path<String>,
    headers: HeaderMap,
    text: String,
) -> Result<(StatusCode, String), Error> {
    let name = format!("{}/{id}", tenant(&headers).unwrap_or_default());
    let run = Run::current().expect("the server layer has made one");
    let checkpoint = Checkpoint::open(store, &name, &run).await.map_err(BoxError::from)?;
    let mut messages = vec![json!({ "role": "user", "content": text })];
    loop {
        let (step, tools) = (messages.len(), toolbox.definitions(Format::OpenAi));
        let request =
            json!({ "messages": messages, "tools": tools, "stream": true, "max_tokens": 200 });
        let (name, asking) = (format!("model {step}"), ask(&model, &request));
        let reply = checkpoint.step(&name, &messages, Effect::Repeatable, asking).await;
        let (words, calls) = reply.map_err(BoxError::from)?.value;
        if calls.is_empty() {
            return Ok((StatusCode::OK, words));
        }
        let asked: Vec<_> = calls.iter().map(|call| call.to_json(Format::OpenAi)).collect();
        messages.push(json!({ "role": "assistant", "content": words, "tool_calls": asked }));
        let turn = toolbox.turn_in(&checkpoint, &format!("tools {step}"), calls).await;
        let Turn::Done(results) = turn.map_err(BoxError::from)? else {
            return Ok((StatusCode::ACCEPTED, "A colleague has to approve this.".into()));
        };
        if let Some(limit) = results.iter().find_map(|result| result.limit()) {
            return Err(limit.reached().into());
        }
        messages.extend(results.iter().map(|result| result.to_json(Format::OpenAi)));
    }
}

async fn ask(model: &Client, request: &Value) -> Result<Outcome<(String, Vec<ToolCall>)>, Failure> {
    let post = Request::post("/chat/completions").header("content-type", "application/json");
    let request = post.body(Body::from(request.to_string())).map_err(BoxError::from)?;
    let stream = model.send(request).await?.into_body().bytes().await?;
    let (mut words, mut calls) = (String::new(), StreamedCalls::new());
    for data in stream.split(|byte| *byte == b'\n').filter_map(|line| line.strip_prefix(b"data:")) {
        let event: Value = serde_json::from_slice(data).unwrap_or_default();
        words += event["choices"][0]["delta"]["content"].as_str().unwrap_or_default();
        calls.push(&event);
    }
    Ok((words, calls.finish()).into())
}

async fn to_do<S: Store>(State((store, ..)): Agent<S>) -> Result<Json<Value>, Error> {
    let (mut approve, mut check) = (Vec::new(), Vec::new());
    for waiting in checkpoint::awaiting_approval(&store).await.map_err(BoxError::from)? {
        approve.push(json!([waiting.run, waiting.call.to_json(Format::Mcp)]));
    }
    for run in checkpoint::list(&store).await.map_err(BoxError::from)? {
        let steps = checkpoint::inspect(&store, &run.name).await.map_err(BoxError::from)?;
        check.extend(steps.iter().filter(|it| it.in_doubt).map(|it| json!([run.name, it.name])));
    }
    Ok(Json(json!({ "approve": approve, "check": check })))
}

async fn decide<S: Store>(
    State((store, ..)): Agent<S>,
    Path([tenant, id, decision]): Path<[String; 3]>,
    note: String,
) -> Result<StatusCode, Error> {
    let waiting = checkpoint::awaiting_approval(&store).await.map_err(BoxError::from)?;
    let decided = match (waiting.iter().find(|it| it.run == format!("{tenant}/{id}")), &*decision) {
        (Some(call), "approve") => call.approve(&store, &note).await,
        (Some(call), "reject") => call.reject(&store, &note).await,
        _ => return Ok(StatusCode::NOT_FOUND),
    };
    Ok(decided.map(|()| StatusCode::NO_CONTENT).map_err(BoxError::from)?)
}
