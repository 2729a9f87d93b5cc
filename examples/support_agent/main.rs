//! A support agent that issues refunds. Its arguments are a checkpoint file and, for a real model, a
//! base URL. The bank is simulated, and so is the model if there is no URL.

mod agent;

use serde_json::json;
use tower::Layer;
use tower_belay_agent::checkpoint::SqliteStore;
use tower_belay_http::{ClientLayer, Dialect, Endpoint, Reqwest, Upstream};
use tower_belay_test::{Provider, Reply};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let store = SqliteStore::open(arguments.next().unwrap_or("support.db".into())).await?;
    let bank = Provider::new([Reply::status(200).body("paid")]).await?;
    let simulated = Provider::from_fn(|request| simulate(request.body())).await?;
    let endpoint = Endpoint::new(&arguments.next().unwrap_or(simulated.url("/v1")))?.model("local");
    let model = Upstream::new("model", Dialect::compatible()).endpoint(endpoint);
    let model = ClientLayer::new(model).layer(Reqwest::new()?);
    let app = agent::app(store, model, (reqwest::Client::new(), bank.url("/"))).await?;

    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    println!("curl -H 'x-tenant: acme' localhost:3000/tickets/1 -d 'Refund $250 for order A17.'");
    println!("curl localhost:3000/operator");
    println!("curl localhost:3000/operator/acme/1/approve -d 'Sorry for the wait.'");
    Ok(axum::serve(listener, app).await?)
}

fn simulate(request: &[u8]) -> Reply {
    if String::from_utf8_lossy(request).contains("tool_call_id") {
        return Reply::chat_stream().text("I have dealt with it (simulated).").finish("stop");
    }
    let refund = json!({ "order": "A17", "dollars": 250 });
    Reply::chat_stream().call("refund", &refund).finish("tool_calls")
}
