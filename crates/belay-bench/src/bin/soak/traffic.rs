//! Callers in all three APIs, of tools, and of the status pages. Some of them leave early.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::try_join_all;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use reqwest::{Client, RequestBuilder};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::proxy::token;

const CALLERS: u64 = 16;
const PAUSE: Duration = Duration::from_millis(300);

pub(crate) fn client() -> reqwest::Result<Client> {
    Client::builder().no_proxy().build()
}

/// How many requests got each status. `None` is for those that were left or cut.
pub(crate) async fn send_until(
    url: &str,
    end: Instant,
) -> anyhow::Result<BTreeMap<Option<u16>, u64>> {
    let caller = async |seed| {
        let (client, mut dice, mut statuses) =
            (client()?, SmallRng::seed_from_u64(seed), Vec::new());
        while Instant::now() < end {
            let request = draw(&client, url, &mut dice);
            let whole = async {
                let response = request.send().await?;
                let status = response.status().as_u16();
                response.bytes().await.map(|_| status)
            };
            statuses.push(whole.await.ok());
            sleep(PAUSE).await;
        }
        anyhow::Ok(statuses)
    };
    let mut counts = BTreeMap::new();
    for status in try_join_all((0..CALLERS).map(caller)).await?.concat() {
        *counts.entry(status).or_default() += 1;
    }
    Ok(counts)
}

fn draw(client: &Client, url: &str, dice: &mut SmallRng) -> RequestBuilder {
    let post = |path: &str, body: &Value| client.post(format!("{url}{path}")).json(body);
    let (roll, run) = (dice.random_range(0..100), dice.random_range(0..50));
    let (who, request) = match roll {
        0 => ("admin", client.get(format!("{url}/metrics"))),
        1 => ("admin", client.get(format!("{url}/status"))),
        2..10 => ("rough", post("/tools/tool/pay", &json!({ "order": dice.random::<u32>() }))),
        10..20 => {
            let call = crate::stdio::call(if roll < 15 { "read" } else { "write" }, dice.random());
            (
                "rough",
                post("/tools/shop", &call).header("accept", "application/json, text/event-stream"),
            )
        }
        20..55 => {
            let (path, body) = question("exact", dice);
            ("exact", post(path, &body))
        }
        _ => {
            let (path, body) =
                question(["live", "resumed", "whole"].choose(dice).expect("a route"), dice);
            let patience = if roll < 60 { dice.random_range(1..300) } else { 600_000 };
            ("rough", post(path, &body).timeout(Duration::from_millis(patience)))
        }
    };
    request.bearer_auth(token(who)).header("x-belay-run", run)
}

fn question(route: &str, dice: &mut SmallRng) -> (&'static str, Value) {
    let words =
        format!("What is the weather? {}", "Say more. ".repeat(dice.random_range(0..20) * 20));
    let (turns, schema) = (
        json!([{ "role": "user", "content": words }]),
        json!({ "type": "object", "properties": { "city": { "type": "string" } }, "required": ["city"] }),
    );
    let (path, mut body) = match dice.random_range(0..3) {
        0 => {
            let tool = json!({ "type": "function", "function": { "name": "weather", "parameters": schema } });
            ("/v1/chat/completions", json!({ "messages": turns, "tools": [tool] }))
        }
        1 => {
            let tool = json!({ "name": "weather", "input_schema": schema });
            ("/v1/messages", json!({ "messages": turns, "tools": [tool], "max_tokens": 500 }))
        }
        _ => {
            let tool = json!({ "type": "function", "name": "weather", "parameters": schema });
            ("/v1/responses", json!({ "input": turns, "tools": [tool], "store": false }))
        }
    };
    (body["model"], body["stream"]) = (route.into(), dice.random_bool(0.6).into());
    (path, body)
}
