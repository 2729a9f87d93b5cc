//! The example's agent, killed at each write to its checkpoint.

#[path = "../../examples/support_agent/agent.rs"]
mod agent;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use axum::Router;
use serde_json::{Value, json};
use tower::ServiceExt;
use tower_belay_agent::checkpoint::{Key, Ownership, Pending, Row, SqliteStore, Store, Write};

use crate::*;

const ORDERS: &str = "BELAY_SUPPORT_ORDERS";
const KILLED: i32 = 9;

/// Ends the process just before or just after a write, without running any destructor.
#[derive(Clone)]
struct Doomed(SqliteStore, Arc<AtomicU64>);

impl Doomed {
    fn tick(&self) {
        if self.1.fetch_sub(1, SeqCst) == 0 {
            std::process::exit(KILLED);
        }
    }
}

impl Store for Doomed {
    fn put<'a>(&'a self, write: Write<'a>) -> Pending<'a, bool> {
        Box::pin(async move {
            self.tick();
            self.0.put(write).await.inspect(|_| self.tick())
        })
    }

    fn own<'a>(&'a self, run: &'a str) -> Pending<'a, Ownership> {
        self.0.own(run)
    }

    fn get<'a>(&'a self, key: Key<'a>) -> Pending<'a, Option<Row>> {
        self.0.get(key)
    }

    fn after<'a>(&'a self, key: Key<'a>) -> Pending<'a, Vec<Row>> {
        self.0.after(key)
    }

    fn runs(&self) -> Pending<'_, Vec<String>> {
        self.0.runs()
    }

    fn clear<'a>(&'a self, run: &'a str) -> Pending<'a, ()> {
        self.0.clear(run)
    }
}

async fn start(orders: &Value, lives: u64) -> Router {
    let field = |name: &str| orders[name].as_str().expect("a string");
    let store = SqliteStore::open(field("file")).await.expect("a store");
    let endpoint = Endpoint::new(field("model")).expect("a URL");
    // It starts much sooner without the system's certificates.
    let http = reqwest::Client::builder().tls_certs_only([]).build().expect("a client");
    let model = ClientLayer::new(Upstream::new("model", Dialect::openai()).endpoint(endpoint));
    let (store, model) =
        (Doomed(store, Arc::new(lives.into())), model.layer(Reqwest::from(http.clone())));
    agent::app(store, model, (http, field("bank").into())).await.expect("valid settings")
}

async fn send(app: &Router, method: &str, path: &str) -> (u16, String) {
    let request = Request::builder().method(method).uri(path).header("x-tenant", "acme");
    let request = request.body("Refund A17.".to_owned()).expect("a request");
    let Ok(response) = app.clone().oneshot(request).await;
    (response.status().as_u16(), text(response.map(Body::new)).await.expect("a body"))
}

/// Sees the ticket through, approving whatever waits. Gives the data of its last event.
async fn serve_ticket(app: &Router) -> Value {
    loop {
        let (status, events) = send(app, "POST", "/tickets/1").await;
        let end =
            events.split_once("event: end\ndata: ").unwrap_or_else(|| panic!("{status} {events}"));
        let end: Value = serde_json::from_str(end.1).expect("JSON");
        if end["status"] != "paused" {
            return end;
        }
        assert_eq!(send(app, "POST", "/operator/acme/1/approve").await.0, 204);
    }
}

/// Asks for the refund twice in its first turn and again in its second. Then it says what it was told.
fn insistent_model(request: &Request<bytes::Bytes>) -> Reply {
    let request: Value = serde_json::from_slice(request.body()).expect("JSON");
    let messages = request["messages"].as_array().expect("messages");
    let ask = |reply: Reply, index: usize| {
        let id = format!("{}-{index}", messages.len());
        let first = json!({ "index": index, "id": id, "function": { "name": "refund", "arguments": r#"{"order":"# } });
        let rest =
            json!({ "index": index, "function": { "arguments": r#""A17","dollars":250}"# } });
        reply.delta(&json!({ "tool_calls": [first] })).delta(&json!({ "tool_calls": [rest] }))
    };
    match messages.len() {
        2 => (0..2).fold(Reply::chat_stream(), ask).finish("tool_calls"),
        5 => ask(Reply::chat_stream(), 0).finish("tool_calls"),
        _ => Reply::chat_stream()
            .text(messages[6]["content"].as_str().expect("a result"))
            .finish("stop"),
    }
}

/// The test runs itself as the child.
#[tokio::test]
async fn killed_at_any_write_it_never_pays_twice_and_lists_each_doubt() {
    if let Ok(orders) = std::env::var(ORDERS) {
        let orders: Value = serde_json::from_str(&orders).unwrap();
        serve_ticket(&start(&orders, orders["lives"].as_u64().unwrap()).await).await;
        return;
    }
    let model = Provider::from_fn(insistent_model).await.unwrap();
    for loses_reply in [false, true] {
        let (mut lives, mut was_killed) = (0, true);
        while was_killed {
            let reply = if loses_reply { Reply::hang_up() } else { Reply::status(200) };
            let (folder, bank) = (tempfile::tempdir().unwrap(), provider([reply]).await);
            let file = folder.path().join("support.db");
            let orders = json!({ "file": file, "model": model.url("/v1"), "bank": bank.url("/"), "lives": lives });
            let mut child = tokio::process::Command::new(std::env::current_exe().unwrap());
            let name = std::thread::current().name().unwrap().to_owned();
            let ended = child
                .args(["--exact", &name])
                .env(ORDERS, orders.to_string())
                .output()
                .await
                .unwrap();
            was_killed = ended.status.code() == Some(KILLED);
            assert!(was_killed || ended.status.success(), "{ended:?}");

            let app = start(&orders, u64::MAX).await;
            let end = serve_ticket(&app).await;
            let to_do: Value =
                serde_json::from_str(&send(&app, "GET", "/operator").await.1).unwrap();
            let context = format!("killed at {lives}: {end} {to_do}");
            if end["status"] == "in_doubt" {
                assert!(bank.calls() <= 1, "{context}");
                assert_eq!(to_do[0]["check"], json!(["effect/refund/A17/0"]), "{context}");
            } else {
                let told: Value =
                    serde_json::from_str(end["text"].as_str().expect(&context)).unwrap();
                assert!(!loses_reply && told["already_done"] == true, "{context}");
                assert_eq!((bank.calls(), &to_do), (1, &json!([])), "{context}");
            }
            lives += 1;
        }
        assert!(lives > 20, "only {lives} places to be killed at");
    }
}
