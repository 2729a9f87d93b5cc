//! The agent and its routes. A ticket goes on by itself after a crash or an approval.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::{StatusCode, request::Parts};
use serde_json::{Value, json};
use tower_belay::{Budget, Effect, Run, budget::KeyedBudgets};
use tower_belay_agent::{Agent, Tool, Toolbox, Updates, checkpoint::Store};
use tower_belay_http::{Client, Error, ServerLayer};

#[derive(Clone, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
struct Refund {
    order: String,
    dollars: u32,
}

type Bank = (reqwest::Client, String);

pub(crate) async fn app(store: impl Store, model: Client, bank: Bank) -> anyhow::Result<Router> {
    let monitor = tower_belay_monitor::Monitor::builder().start()?;
    let pay = move |refund: Refund| {
        let request = bank.0.post(&bank.1).json(&refund);
        async move { anyhow::Ok(request.send().await?.error_for_status()?.text().await?) }
    };
    let refund = Tool::from_fn("refund", "Refunds an order.", Effect::Once, pay)
        .same_effect(|refund| refund.order.clone())
        .needs_approval(|refund| refund.dollars > 100);
    let toolbox = Toolbox::builder().tool(refund).events(monitor.events("tools")).build()?;
    let daily = Budget::builder().max_tokens(200_000);
    let tenants = KeyedBudgets::new(daily, Duration::from_hours(24), 100)?;
    let agent = Agent::new(model, toolbox).system("You help our customers.").store(store);
    let agent = agent.field("max_tokens", 200).tenants(tenants.clone());
    agent.recover().await?;

    Ok(Router::new()
        .route("/tickets/{id}", post(ticket))
        .route_layer(ServerLayer::new("support").run(Run::agent())?.tenants(tenants, tenant))
        .route("/operator", get(to_do))
        .route("/operator/{tenant}/{id}/{decision}", post(decide))
        .merge(monitor.router())
        .with_state(agent))
}

/// A real service would check a token here, and on the operator's routes.
fn tenant(request: &Parts) -> Option<String> {
    let name = request.headers.get("x-tenant")?.to_str().ok()?;
    ["acme", "globex"].contains(&name).then(|| name.into())
}

async fn ticket(agent: State<Agent>, id: Path<String>, text: String) -> Result<Updates, Error> {
    let run = Run::current().expect("the server layer has made one");
    let job = format!("{}/{}", run.tenant().unwrap_or_default(), *id);
    Ok(agent.start(&job, text, &run).await?)
}

async fn to_do(agent: State<Agent>) -> Result<Json<Value>, Error> {
    let jobs = agent.waiting().await?.into_iter().map(|it| {
        let calls = Vec::from_iter(it.approvals.iter().map(|it| &it.call));
        json!({ "job": it.job, "approve": calls, "check": it.doubts })
    });
    Ok(Json(jobs.collect()))
}

type Decision = Path<[String; 3]>;

async fn decide(agent: State<Agent>, path: Decision, note: String) -> Result<StatusCode, Error> {
    let (Path([tenant, id, decision]), waiting) = (path, agent.waiting().await?);
    let job = waiting.iter().find(|it| it.job == format!("{tenant}/{id}"));
    match (job.and_then(|it| it.approvals.first()), &*decision) {
        (Some(call), "approve") => agent.approve(call, &note).await?,
        (Some(call), "reject") => agent.reject(call, &note).await?,
        _ => return Ok(StatusCode::NOT_FOUND),
    }
    Ok(StatusCode::NO_CONTENT)
}
