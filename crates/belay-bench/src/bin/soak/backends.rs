//! Faulty models that count what they bill, a tool, an MCP server, and somewhere for alerts and traces.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tokio::time::Instant;
use tower_belay_test::{Faults, Provider, Reply};

use crate::tls::Tls;

/// What each of the mock's answers reports.
pub(crate) const TOKENS: u64 = 30;

pub(crate) struct Backends {
    /// Its faults leave no doubt of what it has billed.
    pub(crate) exact: Model,
    /// It also hangs and cuts streams, which the proxy has to estimate.
    pub(crate) rough: Model,
    pub(crate) tools_url: String,
    pub(crate) sink: Provider,
    pub(crate) certificate: String,
    _tools: Provider,
}

pub(crate) struct Model {
    pub(crate) server: Provider,
    pub(crate) url: String,
    pub(crate) billed: Arc<AtomicU64>,
}

impl Backends {
    pub(crate) async fn start() -> anyhow::Result<Self> {
        let faults = Faults::seeded(1)
            .sometimes(0.03, Reply::status(503))
            .sometimes(0.02, Reply::hang_up())
            .sometimes(0.01, Reply::hang());
        let (tls, tools) = (Tls::new()?, Provider::faulty(faults, tool).await?);
        Ok(Self {
            exact: Model::start(&tls, false).await?,
            rough: Model::start(&tls, true).await?,
            tools_url: tls.before(&tools).await?,
            sink: Provider::new([Reply::status(200)]).await?,
            certificate: tls.certificate,
            _tools: tools,
        })
    }
}

impl Model {
    async fn start(tls: &Tls, is_rough: bool) -> anyhow::Result<Self> {
        let (billed, began) = (Arc::<AtomicU64>::default(), Instant::now());
        let (bill, mut dice) = (billed.clone(), SmallRng::seed_from_u64(is_rough.into()));
        let server = Provider::from_fn(move |request| {
            let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
            // Each two minutes, the first backend is down for a while, and then the second is too.
            let outage =
                if request.uri().path().starts_with("/first") { 90..110 } else { 105..110 };
            let roll = dice.random_range(0..100);
            let refusal = match outage.contains(&(began.elapsed().as_secs() % 120)) {
                true => Some(Reply::status(503)),
                false => refusal(roll).or_else(|| loss(roll, &body).filter(|_| is_rough)),
            };
            refusal.unwrap_or_else(|| {
                bill.fetch_add(TOKENS, Relaxed);
                answer(roll, &body).after(Duration::from_millis(dice.random_range(5..50)))
            })
        })
        .await?;
        Ok(Self { url: tls.before(&server).await?, server, billed })
    }
}

fn refusal(roll: u32) -> Option<Reply> {
    Some(match roll {
        0..3 => Reply::rate_limited(Duration::from_millis(100)),
        3..6 => Reply::chat_error(500, "server_error", "Something went wrong."),
        6 => Reply::chat_error(529, "overloaded", "Overloaded."),
        7 => Reply::chat_error(400, "context_length_exceeded", "The context is too long."),
        _ => return None,
    })
}

fn loss(roll: u32, request: &Value) -> Option<Reply> {
    Some(match roll {
        10..12 => Reply::hang(),
        12..14 => Reply::hang_up(),
        14..18 if request["stream"] == true => Reply::chat_stream().text("Os").then_hang_up(),
        18..20 if request["stream"] == true => Reply::chat_stream().text("Os").then_hang(),
        _ => return None,
    })
}

/// A few are empty, or have a call that does not fit its tool.
fn answer(roll: u32, request: &Value) -> Reply {
    let text = if roll == 20 { "" } else { "Oslo is the capital." };
    let arguments = if roll < 24 { json!({ "city": 7 }) } else { json!({ "city": "Oslo" }) };
    match (request["stream"] == true, (21..50).contains(&roll)) {
        (true, true) => Reply::chat_stream().call("weather", &arguments).finish("tool_calls"),
        (true, false) => Reply::chat_stream().text(text).finish("stop"),
        (false, true) => Reply::chat_call("weather", &arguments),
        (false, false) => Reply::chat(text),
    }
}

fn tool(request: &Request<Bytes>) -> Reply {
    Reply::json(
        200,
        &crate::stdio::response(&serde_json::from_slice(request.body()).unwrap_or_default()),
    )
}
