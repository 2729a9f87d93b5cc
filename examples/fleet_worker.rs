//! One of any number of workers that share a batch, a breaker and a daily budget.
//!
//! Start several with the same run name, and kill one. `REDIS_URL` is needed. Checkpoints go to
//! `POSTGRES_URL` if it is set, and otherwise to Redis. The model is simulated.

use std::env;
use std::time::Duration;

use anyhow::Context;
use futures_util::stream;
use serde_json::json;
use tower::Layer;
use tower_belay::{Effect, Run};
use tower_belay_agent::Batch;
use tower_belay_agent::checkpoint::Checkpoint;
use tower_belay_fleet::{Fleet, Period, PostgresStore};
use tower_belay_http::{ClientLayer, Dialect, Endpoint, Reqwest, Upstream};
use tower_belay_test::{Faults, Provider, Reply};

const LEASE: Duration = Duration::from_secs(10);

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().init();
    let name = env::args().nth(1).context("usage: fleet_worker RUN_NAME")?;
    let faults = Faults::seeded(1).sometimes(0.05, Reply::status(503));
    let simulated =
        Provider::faulty(faults, |_| Reply::chat("Done.").after(Duration::from_millis(100)))
            .await?;
    let model =
        Upstream::new("model", Dialect::openai()).endpoint(Endpoint::new(&simulated.url("/v1"))?);
    let model = ClientLayer::new(model);

    // These lines are all that a single process would not have.
    let fleet = Fleet::builder(&env::var("REDIS_URL").context("set REDIS_URL")?).connect().await?;
    model.breakers().iter().for_each(|breaker| fleet.share(breaker));
    let today = fleet.budget("example", Period::Day).max_tokens(1_000_000).build()?;
    let checkpoint = match env::var("POSTGRES_URL") {
        Ok(url) => Checkpoint::join(PostgresStore::connect(&url).await?, &name, LEASE).await?,
        Err(_) => Checkpoint::join(fleet.store(), &name, LEASE).await?,
    };

    let model = model.layer(Reqwest::new()?).json("/chat/completions");
    let work = |task| {
        model.post(&json!({ "messages": [{ "role": "user", "content": task }], "max_tokens": 50 }))
    };
    let tasks = stream::iter((0..300).map(|number| (number, format!("Task {number}"))));
    let batch =
        Batch::new(Effect::Repeatable).checkpoint(&checkpoint).stop_on(tokio::signal::ctrl_c());
    println!("{}", Run::builder().within(&today).build()?.scope(batch.run(tasks, work)).await?);
    fleet.shutdown().await;
    Ok(())
}
