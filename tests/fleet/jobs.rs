//! Agents that share their jobs, and the ready classifiers against real servers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, stream};
use tower_belay::{Classifier, Effect, Kind, Run, Stack};
use tower_belay_agent::checkpoint::{Checkpoint, inspect};
use tower_belay_agent::{Agent, Tool, Toolbox};
use tower_belay_fleet::PostgresStore;
use tower_belay_http::{ClientLayer, Dialect, Endpoint, Reqwest, Upstream};
use tower_belay_test::{Provider, Reply};

use crate::*;

const JOBS: usize = 200;
const KILLS: usize = 20;

#[derive(Clone, serde::Deserialize, schemars::JsonSchema)]
struct Refund {
    order: usize,
}

async fn agent(orders: &Value) -> Agent {
    let http = reqwest::Client::builder().tls_certs_only([]).build().expect("a client");
    let endpoint = Endpoint::new(text(&orders["model"])).expect("a URL");
    let model = ClientLayer::new(Upstream::new("model", Dialect::openai()).endpoint(endpoint));
    let (model, bank) =
        (model.layer(Reqwest::from(http.clone())), text(&orders["bank"]).to_owned());
    let pay = move |it: Refund| {
        let request = http.post(&bank).body(it.order.to_string());
        async move { request.send().await?.text().await }
    };
    let refund = Tool::from_fn("refund", "", Effect::Once, pay)
        .needs_approval(|it| it.order.is_multiple_of(3));
    let store = PostgresStore::connect(text(&orders["url"])).await.expect("a store");
    Agent::new(model, Toolbox::builder().tool(refund).build().expect("a valid tool")).store(store)
}

/// It posts its jobs once each, and does not wait for them.
async fn work(orders: &Value) {
    let agent = agent(orders).await;
    agent.recover().await.expect("a sound store");
    let post = async |job: &Value| {
        let run = Run::agent().build().expect("valid limits");
        drop(agent.start(&job.to_string(), job.to_string(), &run).await.expect("it is taken"));
    };
    stream::iter(orders["jobs"].as_array().expect("a list")).for_each_concurrent(5, post).await;
    say(&json!("posted"));
    listen().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn two_workers_that_keep_being_killed_finish_every_job_and_repeat_nothing() {
    if let Some(orders) = orders() {
        return work(&orders).await;
    }
    // For each job, how many of its replies are known to be saved.
    let (saved, rebought) =
        <(Arc<Mutex<HashMap<String, usize>>>, Arc<Mutex<Vec<String>>>)>::default();
    let (known, again, paid) = (saved.clone(), rebought.clone(), saved.clone());
    let model = Provider::from_fn(move |request| {
        let request: Value = serde_json::from_slice(request.body()).unwrap();
        let (job, replies) = (
            text(&request["messages"][0]["content"]),
            request["messages"].as_array().unwrap().len() / 2,
        );
        again
            .lock()
            .unwrap()
            .extend((known.lock().unwrap().get(job) > Some(&replies)).then(|| job.to_owned()));
        let reply = match replies {
            0 => Reply::chat_stream()
                .call("refund", &json!({ "order": job.parse::<usize>().unwrap() })),
            _ => Reply::chat_stream().text("It is settled."),
        };
        reply.finish("stop").after(ms(30))
    });
    let bank = Provider::from_fn(move |request| {
        paid.lock().unwrap().entry(String::from_utf8_lossy(request.body()).into()).or_insert(1);
        Reply::status(200).after(ms(30))
    });
    let (postgres, model, bank) = (Postgres::start(), model.await.unwrap(), bank.await.unwrap());
    let payments = |job: &str| bank.requests().iter().filter(|it| it.body() == job).count();
    let orders = |jobs: std::ops::Range<usize>| json!({ "url": postgres.url, "model": model.url("/v1"), "bank": bank.url("/"), "jobs": Vec::from_iter(jobs) });
    let (desk, store) =
        (agent(&orders(0..0)).await, PostgresStore::connect(&postgres.url).await.unwrap());

    let lives = async |worker: usize| {
        for life in 0..KILLS {
            let first = (2 * life + worker) * JOBS / (2 * KILLS);
            let mut worker = Worker::start(&orders(first..first + JOBS / (2 * KILLS)));
            worker.hear().await;
            sleep(ms(life as u64 * 37 % 200)).await;
        }
        Worker::start(&orders(0..0))
    };
    let finish = async {
        let _workers = tokio::join!(lives(0), lives(1));
        for job in (0..JOBS).map(|it| it.to_string()) {
            eventually(async || {
                format!("{:?}", inspect(&store, &job).await.unwrap()).contains("It is settled.")
            })
            .await;
            saved.lock().unwrap().insert(job, 2);
        }
    };
    // It only writes to the store, so that the workers have to notice.
    let mut doubts = 0;
    let operate = async {
        loop {
            let waiting = desk.waiting().await.unwrap();
            sleep(ms(300)).await;
            for waiting in waiting {
                saved.lock().unwrap().entry(waiting.job.clone()).or_insert(1);
                for call in waiting.approvals {
                    call.approve(&store, "").await.unwrap();
                }
                let run = Run::builder().build().unwrap();
                if let Some(step) = waiting.doubts.first()
                    && let Ok(checkpoint) =
                        Checkpoint::open(store.clone(), &waiting.job, &run).await
                {
                    checkpoint
                        .resolve(step, (payments(&waiting.job) > 0).then_some("paid"))
                        .await
                        .unwrap();
                    doubts += 1;
                }
            }
        }
    };
    tokio::select! { () = finish => {}, () = operate => {} }
    println!("{} requests to the model, {doubts} doubts", model.calls());
    assert!((0..JOBS).all(|job| payments(&job.to_string()) == 1));
    assert_eq!(*rebought.lock().unwrap(), [""; 0]);
    assert!(model.calls() > 2 * JOBS && desk.waiting().await.unwrap().is_empty());
}

#[tokio::test]
#[ignore = "needs redis-server and PostgreSQL"]
async fn a_deadlock_and_a_redis_that_refuses_writes_are_retried_and_a_duplicate_is_in_no_doubt() {
    let (postgres, redis) = (Postgres::start(), Redis::start().await);
    let classifier = Classifier::tokio_postgres().or(Classifier::redis());
    let stack = Stack::new(Effect::Once).classify(classifier).named("db");
    let (first, second) = (postgres.client().await, postgres.client().await);
    first
        .batch_execute(
            "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0), (2, 0)",
        )
        .await
        .unwrap();
    let add = |a, b| {
        format!(
            "UPDATE t SET n = n + 1 WHERE id = {a}; SELECT pg_sleep(0.5); UPDATE t SET n = n + 1 WHERE id = {b}"
        )
    };
    let (forwards, backwards) = (add(1, 2), add(2, 1));
    tokio::try_join!(
        stack.call(|| first.batch_execute(&forwards)),
        stack.call(|| second.batch_execute(&backwards))
    )
    .unwrap();
    assert_eq!(first.execute("SELECT FROM t WHERE n = 2", &[]).await.unwrap(), 2);
    let failure =
        stack.call(|| first.batch_execute("INSERT INTO t VALUES (1, 0)")).await.unwrap_err();
    assert_eq!((failure.kind(), failure.is_in_doubt()), (Kind::InvalidRequest, false));

    let client = redis::Client::open(&*redis.url).unwrap();
    let run = |words: &[&str]| {
        redis::cmd(words[0]).arg(&words[1..]).query::<redis::Value>(&mut client.get_connection()?)
    };
    run(&["CONFIG", "SET", "min-replicas-to-write", "1"]).unwrap();
    let count = async || {
        run(&["INCR", "n"])
            .inspect_err(|_| _ = run(&["CONFIG", "SET", "min-replicas-to-write", "0"]))
    };
    assert_eq!(stack.call(&count).await.unwrap(), redis::Value::Int(1));
}
