//! The agent that owns the loop.

mod endings;
mod jobs;
mod settling;

use std::sync::{Arc, Mutex};

use http::{Request, Response};
use tower::service_fn;
use tower_belay_agent::checkpoint::MemoryStore;
use tower_belay_agent::{Agent, JobEnd, JobStatus, Tool, Update};
use tower_belay_http::{Body, Client, ClientLayer, Dialect, Endpoint, Replay, Upstream};

use crate::effects::{Refund, by_order, shop};
use crate::*;

type Requests = Arc<Mutex<Vec<Value>>>;

/// `reply` gives a delta for the request's messages. Each reply takes a second.
fn model(reply: impl Fn(&[Value]) -> Value + Clone + Send + Sync + 'static) -> (Client, Requests) {
    let requests = Requests::default();
    let seen = requests.clone();
    let transport = service_fn(move |request: Request<Replay>| {
        let bytes = request.body().bytes().expect("it is held");
        let body: Value = serde_json::from_slice(bytes).expect("JSON");
        let delta = match body["tool_choice"] == "none" {
            true => {
                json!({ "content": "So far.", "tokens": reply(&[json!({ "role": "user" })])["tokens"] })
            }
            false => reply(body["messages"].as_array().expect("messages")),
        };
        let wanted = delta["tokens"].as_u64().unwrap_or(20);
        let written = wanted.min(
            body["max_tokens"]
                .as_u64()
                .or(body["max_completion_tokens"].as_u64())
                .unwrap_or(u64::MAX),
        );
        let finish = if written < wanted { "length" } else { "stop" };
        seen.lock().expect("no panic").push(body);
        let usage = json!({ "prompt_tokens": bytes.len() / 4, "completion_tokens": written });
        let event = json!({ "choices": [{ "index": 0, "delta": delta, "finish_reason": finish }], "usage": usage });
        let response = match delta["status"].as_u64() {
            Some(status) => {
                Response::builder().status(status as u16).body(Body::from(delta.to_string()))
            }
            None => Response::builder()
                .header("content-type", "text/event-stream")
                .body(Body::from(format!("data: {event}\n\ndata: [DONE]\n\n"))),
        };
        async move {
            tokio::time::sleep(secs(1)).await;
            response
        }
    });
    let upstream = Upstream::new("model", Dialect::openai())
        .endpoint(Endpoint::new("http://model/v1").expect("a URL"));
    (ClientLayer::new(upstream).layer(transport), requests)
}

fn says(text: &str) -> Value {
    json!({ "content": text })
}

fn calls(tool: &str, arguments: &Value) -> Value {
    json!({ "tool_calls": [{ "index": 0, "id": "c", "function": { "name": tool, "arguments": arguments.to_string() } }] })
}

/// Refunds the order that the user names, and then says what it was told.
fn clerk(messages: &[Value]) -> Value {
    let last = messages.last().expect("a message");
    match last["role"] == "tool" {
        true => says(last["content"].as_str().expect("text")),
        false => calls("refund", &json!({ "order": last["content"], "dollars": 250 })),
    }
}

fn count(requests: &Requests) -> usize {
    requests.lock().expect("no panic").len()
}

async fn ask(agent: &Agent, text: &str, run: &Run) -> JobEnd {
    agent.start("job", text, run).await.expect("it is taken").end().await
}

/// The result that a [`clerk`] has repeated.
fn told(end: &JobEnd) -> Value {
    serde_json::from_str(end.text().unwrap_or_else(|| panic!("{:?}", end.status)))
        .expect("a result")
}
