//! Checks the jobs that 0.3.0 wrote to `jobs.db`, `redis.rdb` and `postgres.sql`.
//!
//! All are the tenant acme's. `answered` has had two messages, `paused` waits for approval, `doubted`
//! lost two replies, and the process died while `cut` waited for the model.

use std::sync::{Arc, Mutex};

use http::{Request, Response};
use serde_json::{Map, Value, json};
use tower::{BoxError, Layer, service_fn};
use tower_belay::{Effect, Failure, Limit, Run};
use tower_belay_agent::checkpoint::{Checkpoint, Store};
use tower_belay_agent::{Agent, Message, Tool, ToolContext, Toolbox};
use tower_belay_http::{Body, ClientLayer, Dialect, Endpoint, Replay, Upstream};

pub(crate) async fn open_whole(store: impl Store + Clone) -> Result<(), BoxError> {
    let run = Run::builder().build()?;
    drop(Checkpoint::open(store.clone(), "answered", &run).await?);
    assert_eq!(run.budget().spent(Limit::Tokens), 120);

    let paid = Arc::new(Mutex::new(Vec::new()));
    let agent = agent(paid.clone())?.store(store);
    let waiting = agent.waiting().await?;
    let [doubted, paused] = &waiting[..] else { return Err(format!("{waiting:?}").into()) };
    assert_eq!(doubted.doubts, ["effect/refund/D/0/try 2"]);

    let run = Run::agent().tenant("acme").build()?;
    let again = agent.start("answered", Message::new("A").id("1"), &run).await?.end().await;
    assert_eq!((again.text(), again.conversation.len()), (Some("Done then."), 4));
    assert_eq!(agent.follow("answered").await?.end().await.conversation.len(), 8);

    agent.recover().await?;
    agent.approve(&paused.approvals[0], "").await?;
    agent.resolve("doubted", &doubted.doubts[0], Some("found")).await?;
    for job in ["paused", "doubted", "cut"] {
        assert_eq!(agent.follow(job).await?.end().await.text(), Some("Done now."), "{job}");
    }
    assert_eq!(*paid.lock().expect("no panic"), [json!(["C", "acme", { "user": 7 }])]);
    Ok(())
}

fn agent(paid: Arc<Mutex<Vec<Value>>>) -> Result<Agent, BoxError> {
    let pay = move |refund: Map<String, Value>| {
        let context = ToolContext::current();
        let payment =
            json!([refund["order"], context.tenant.as_deref(), context.value::<Value>().ok()]);
        paid.lock().expect("no panic").push(payment);
        async { Ok::<_, Failure>("paid") }
    };
    let refund = Tool::from_fn("refund", "", Effect::Once, pay)
        .same_effect(|it| it["order"].as_str().unwrap_or_default().into());
    let model = service_fn(async |_: Request<Replay>| {
        let choice = json!({ "message": { "content": "Done now." }, "finish_reason": "stop" });
        let answer = Body::from(json!({ "choices": [choice] }).to_string());
        Response::builder().header("content-type", "application/json").body(answer)
    });
    let endpoint = Endpoint::new("http://model/v1")?;
    let model =
        ClientLayer::new(Upstream::new("model", Dialect::openai()).endpoint(endpoint)).layer(model);
    Ok(Agent::new(model, Toolbox::builder().tool(refund).build()?).field("stream", false))
}
