//! What an agent's turn costs as its job grows, and what looking for work costs as jobs pile up.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::ensure;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Request, Response};
use serde_json::{Map, Value, json};
use tokio::time::Instant;
use tower::{Layer, service_fn};
use tower_belay::{Effect, Failure, Run};
use tower_belay_agent::checkpoint::{Key, Ownership, Pending, Row, SqliteStore, Store, Write};
use tower_belay_agent::{Agent, Tool, Toolbox};
use tower_belay_http::{Body, ClientLayer, Dialect, Endpoint, Replay, Upstream};

const TURNS: usize = 2_000;
const WINDOW: usize = 20;
const LOOKS: u32 = 2_000;

/// Adds up the time that its store takes, and the bytes that are read and written.
#[derive(Clone)]
struct Metered(SqliteStore, Arc<Mutex<(Duration, usize)>>);

pub(crate) async fn turns(folder: &Path) -> anyhow::Result<()> {
    let store = Metered(SqliteStore::open(folder.join("turns.db")).await?, Arc::default());
    let (marks, totals) = (Arc::new(Mutex::new(Vec::new())), store.1.clone());
    let noted = marks.clone();
    let agent = agent(move || {
        let mut marks = noted.lock().expect("no panic");
        marks.push((Instant::now(), *totals.lock().expect("no panic")));
        let function =
            json!({ "name": "note", "arguments": json!({ "turn": marks.len() }).to_string() });
        let calls = (marks.len() <= TURNS).then(|| json!([{ "id": "1", "function": function }]));
        json!({ "content": "I will note that.", "tool_calls": calls })
    })?;
    let end = agent.store(store).start("job", "Go.", &Run::builder().build()?).await?.end().await;
    ensure!(end.conversation.len() == 2 * TURNS + 2, "{:?}", end.status);

    println!(
        "\n| The median turn | in the store | bytes to and from it | in all |\n|---|--:|--:|--:|"
    );
    for last in [WINDOW, 200, TURNS] {
        let marks = &marks.lock().expect("no panic")[last - WINDOW..=last];
        let median = |of: fn(Duration, Duration, usize) -> u128| {
            let turns = marks
                .windows(2)
                .map(|it| of(it[1].0 - it[0].0, it[1].1.0 - it[0].1.0, it[1].1.1 - it[0].1.1));
            *Vec::from_iter(turns).select_nth_unstable(WINDOW / 2).1
        };
        let (stored, bytes) = (median(|_, it, _| it.as_micros()), median(|_, _, it| it as u128));
        println!(
            "| near {last} | {stored} µs | {bytes} | {} µs |",
            median(|it, _, _| it.as_micros())
        );
    }
    Ok(())
}

pub(crate) async fn looking_for_work(folder: &Path) -> anyhow::Result<()> {
    let agent = agent(|| json!({ "content": "Done." }))?
        .store(SqliteStore::open(folder.join("jobs.db")).await?);
    let finish = async |job: u32| {
        let end = agent.start(&job.to_string(), "Go.", &Run::agent().build()?).await?.end().await;
        ensure!(end.text().is_some(), "{:?}", end.status);
        Ok(())
    };
    println!("\n| Finished jobs | Looking for work |\n|--:|--:|");
    for jobs in [0..100, 100..100_000] {
        stream::iter(jobs.clone()).map(Ok).try_for_each_concurrent(8, &finish).await?;
        let start = Instant::now();
        for _ in 0..LOOKS {
            agent.recover().await?;
        }
        println!("| {} | {} µs |", jobs.end, (start.elapsed() / LOOKS).as_micros());
    }
    Ok(())
}

/// Its model answers at once with what `message` gives, and its one tool has a side effect.
fn agent(message: impl Fn() -> Value + Clone + Send + Sync + 'static) -> anyhow::Result<Agent> {
    let transport = service_fn(move |_: Request<Replay>| {
        let answer = json!({ "choices": [{ "message": message(), "finish_reason": "stop" }] });
        std::future::ready(
            Response::builder()
                .header("content-type", "application/json")
                .body(Body::from(answer.to_string())),
        )
    });
    let upstream =
        Upstream::new("model", Dialect::openai()).endpoint(Endpoint::new("http://model/v1")?);
    let note = Tool::from_fn("note", "", Effect::Once, async |_: Map<String, Value>| {
        Ok::<_, Failure>("noted ".repeat(20))
    });
    let agent = Agent::new(
        ClientLayer::new(upstream).layer(transport),
        Toolbox::builder().tool(note).build()?,
    );
    Ok(agent.field("stream", false))
}

impl Metered {
    fn time<'a, T: 'a>(
        &'a self,
        operation: Pending<'a, T>,
        bytes: impl FnOnce(&T) -> usize + Send + 'a,
    ) -> Pending<'a, T> {
        Box::pin(async move {
            let (start, result) = (Instant::now(), operation.await?);
            let mut totals = self.1.lock().expect("no panic");
            *totals = (totals.0 + start.elapsed(), totals.1 + bytes(&result));
            Ok(result)
        })
    }
}

impl Store for Metered {
    fn own<'a>(&'a self, run: &'a str) -> Pending<'a, Ownership> {
        self.0.own(run)
    }

    // A row shows its content only in its `Debug` form.
    fn get<'a>(&'a self, key: Key<'a>) -> Pending<'a, Option<Row>> {
        self.time(self.0.get(key), |it| it.iter().map(|it| format!("{it:?}").len()).sum())
    }

    fn put<'a>(&'a self, write: Write<'a>) -> Pending<'a, bool> {
        self.time(self.0.put(write), move |_| write.data.len())
    }

    fn after<'a>(&'a self, key: Key<'a>) -> Pending<'a, Vec<Row>> {
        self.time(self.0.after(key), |it| format!("{it:?}").len())
    }

    fn runs(&self) -> Pending<'_, Vec<String>> {
        self.0.runs()
    }

    fn clear<'a>(&'a self, run: &'a str) -> Pending<'a, ()> {
        self.0.clear(run)
    }

    fn can_fail_over(&self) -> bool {
        self.0.can_fail_over()
    }
}
