use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;

use futures_util::future::join_all;
use futures_util::stream;
use tower_belay::Effect;
use tower_belay_agent::Batch;
use tower_belay_agent::checkpoint::{Checkpoint, CheckpointError, Store, conformance};
use tower_belay_fleet::PostgresStore;

use crate::servers::PASSWORD;
use crate::*;

const ITEMS: u32 = 2_000;
const LEASE: Duration = ms(2_000);

#[tokio::test]
#[ignore = "needs redis-server and PostgreSQL"]
async fn both_stores_conform_over_tls() {
    if let Some(orders) = orders() {
        match text(&orders["url"]) {
            url if url.starts_with("redis") => conformance(join(url).await.store()).await.unwrap(),
            url => conformance(PostgresStore::connect(url).await.unwrap()).await.unwrap(),
        }
        return say(&json!("conforms"));
    }
    let (redis, postgres) = (Redis::start().await, Postgres::start());
    for (url, folder) in [
        (redis.tls_url.clone(), &redis.folder),
        (postgres.url.replace("disable", "verify-full"), &postgres.folder),
    ] {
        let mut worker =
            Worker::start(&json!({ "url": url, "authority": folder.path().join("server.crt") }));
        assert_eq!(worker.hear().await, "conforms");
    }
}

#[tokio::test]
#[ignore = "needs redis-server and PostgreSQL"]
async fn a_bad_url_password_or_certificate_is_explained_without_the_password() {
    let (redis, postgres) = (Redis::start().await, Postgres::start());
    let wrong = |url: &str| url.replace(PASSWORD, &format!("{PASSWORD}-2"));
    for (url, words) in [
        (wrong(&redis.url), "password"),
        (redis.url.replace(&format!(":{PASSWORD}@"), ""), "password"),
        (redis.tls_url.clone(), "certificate"),
        (redis.url.replace("redis:", "redis;"), "must look like"),
        (wrong(&postgres.url), "password authentication failed"),
        (postgres.url.replace("disable", "require"), "SSL_CERT_FILE"),
        (postgres.url.replace("://", ":/"), "must look like"),
    ] {
        let error = match url.starts_with("redis") {
            true => anyhow::Error::from(Fleet::builder(&url).connect().await.unwrap_err()),
            false => PostgresStore::connect(&url).await.unwrap_err().into(),
        };
        let said = format!("{error:#} {error:#?}");
        assert!(said.contains(words) && !said.contains(PASSWORD), "{said}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn many_can_create_the_schema_together_and_a_newer_one_is_refused() {
    let postgres = Postgres::start();
    for store in join_all((0..16).map(|_| PostgresStore::connect(&postgres.url))).await {
        assert!(store.unwrap().runs().await.unwrap().is_empty());
    }
    assert_eq!(
        postgres.client().await.execute("UPDATE belay_version SET version = 2", &[]).await.unwrap(),
        1
    );
    assert!(matches!(PostgresStore::connect(&postgres.url).await, Err(CheckpointError::Newer(2))));
}

#[tokio::test]
#[ignore = "needs redis-server and PostgreSQL"]
async fn a_killed_owners_run_is_free_at_once() {
    let own = async |url: &str| match url.starts_with("redis") {
        true => join(url).await.store().own("night").await,
        false => PostgresStore::connect(url).await?.own("night").await,
    };
    if let Some(orders) = orders() {
        let _ownership = own(text(&orders["url"])).await.unwrap();
        say(&json!("owning"));
        return drop(listen().await);
    }
    let (redis, postgres) = (Redis::start().await, Postgres::start());
    for url in [&redis.url, &postgres.url] {
        let mut owner = Worker::start(&json!({ "url": url }));
        owner.hear().await;
        assert!(matches!(own(url).await, Err(CheckpointError::Busy(_))));
        owner.child.kill().await.unwrap();
        own(url).await.unwrap();
    }
}

fn effect(item: &u32) -> Effect {
    if item.is_multiple_of(2) { Effect::Once } else { Effect::Repeatable }
}

/// Each item appends a line to a file, and its result is the name of the worker.
async fn batch_worker(orders: &Value) {
    let store = PostgresStore::connect(text(&orders["url"])).await.expect("it is up");
    let checkpoint = Checkpoint::join(store, "night", LEASE).await.expect("a run");
    let (name, effects) = (
        text(&orders["name"]),
        File::options().append(true).open(text(&orders["effects"])).expect("a file"),
    );
    let work = async |item: u32| {
        (&effects).write_all(format!("{item} {name}\n").as_bytes())?;
        sleep(ms(40)).await;
        Ok(name.to_owned().into())
    };
    let inputs = stream::iter((0..ITEMS).map(|item| (item, item)));
    let report = Batch::new(effect)
        .concurrency(8)
        .checkpoint(&checkpoint)
        .run(inputs, work)
        .await
        .expect("valid");
    assert_eq!(report.stopped, None);
    say(&report.items.iter().map(|item| json!([item.status(), item.value()])).collect());
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn four_workers_share_a_batch_through_a_kill_a_pause_and_a_restart() {
    if let Some(orders) = orders() {
        return batch_worker(&orders).await;
    }
    let (postgres, effects) = (Postgres::start(), tempfile::NamedTempFile::new().unwrap());
    let start = |name| {
        Worker::start(&json!({ "url": postgres.url, "name": name, "effects": effects.path() }))
    };
    let [mut killed, mut paused, mut third, mut fourth] =
        ["killed", "paused", "third", "fourth"].map(start);
    let lines = || fs::read_to_string(effects.path()).unwrap();
    let has_done =
        async |name, count| eventually(async || lines().matches(name).count() >= count).await;

    has_done("killed", 40).await;
    killed.child.kill().await.unwrap();
    has_done("paused", 80).await;
    paused.signal("STOP").await;
    sleep(LEASE + ms(1_000)).await;
    paused.signal("CONT").await;
    assert!(lines().lines().count() < ITEMS as usize, "the batch ended before the restart");
    postgres.control("restart");

    let reports = [paused.hear().await, third.hear().await, fourth.hear().await];
    assert!(
        reports[0] == reports[1] && reports[1] == reports[2],
        "the workers disagree on a result"
    );
    let (lines, mut done_by) = (lines(), BTreeMap::<u32, Vec<_>>::new());
    for (item, name) in lines.lines().filter_map(|line| line.split_once(' ')) {
        done_by.entry(item.parse().unwrap()).or_default().push(name);
    }
    let mut in_doubt = 0;
    for item in 0..ITEMS {
        let (result, workers) =
            (&reports[0][item as usize], done_by.get(&item).cloned().unwrap_or_default());
        assert!(effect(&item) != Effect::Once || workers.len() <= 1, "{item} ran twice");
        match text(&result[0]) {
            "in_doubt" if effect(&item) == Effect::Once => in_doubt += 1,
            status => assert!(
                status == "succeeded" && workers.contains(&text(&result[1])),
                "{item}: {result}"
            ),
        }
    }
    let taken_over = done_by.values().filter(|workers| workers.len() > 1).count();
    println!("{in_doubt} once items in doubt, {taken_over} repeatable items taken over");
    assert!((1..=32).contains(&(in_doubt + taken_over)));
    let rows = postgres
        .client()
        .await
        .query_one("SELECT count(*) FROM belay_steps WHERE step <> ''", &[])
        .await;
    assert_eq!(rows.unwrap().get::<_, i64>(0), i64::from(ITEMS));
}

/// The rows are those that 0.1.0 wrote to SQLite, put in the keys and the table of format version 1.
#[tokio::test]
#[ignore = "needs redis-server and PostgreSQL"]
async fn checkpoints_of_the_first_release_open_whole() {
    use tower_belay::{Limit, Run};
    use tower_belay_agent::checkpoint::inspect;

    let (redis, postgres) = (Redis::start().await, Postgres::start());
    let (on_redis, on_postgres) =
        (join(&redis.url).await.store(), PostgresStore::connect(&postgres.url).await.unwrap());
    let file = redis.folder.path().join("copy.db");
    fs::write(&file, include_bytes!("../compat/v0_1/checkpoint.db")).unwrap();
    let (sqlite, client) = (rusqlite::Connection::open(&file).unwrap(), postgres.client().await);
    let mut select =
        sqlite.prepare("SELECT step, version, data FROM steps WHERE run = 'night'").unwrap();
    for row in select.query_map([], |row| <(String, i64, String)>::try_from(row)).unwrap() {
        let (step, version, data) = row.unwrap();
        redis
            .ask::<()>(&["HSET", "belay:v1:rows:night", &step, &format!("{version} 0 {data}")])
            .await
            .unwrap();
        redis.ask::<()>(&["ZADD", "belay:v1:steps:night", "0", &step]).await.unwrap();
        let hash = "CASE $1 WHEN '' THEN ''::bytea ELSE sha256(convert_to($1, 'UTF8')) END";
        let insert =
            format!("INSERT INTO belay_steps VALUES ('night', {hash}, $1, $2, '-infinity', $3)");
        client.execute(&insert, &[&step, &version, &data]).await.unwrap();
    }

    async fn check(store: impl Store) {
        let steps = inspect(&store, "night").await.unwrap();
        assert!(steps.len() == 8 && steps.iter().any(|it| it.result == Some(json!("blåbær"))));
        let run = Run::builder().build().unwrap();
        let checkpoint = Checkpoint::open(store, "night", &run).await.unwrap();
        assert_eq!([Limit::Tokens, Limit::Money].map(|what| run.budget().spent(what)), [30, 7]);
        assert_eq!(checkpoint.in_doubt().await.unwrap().len(), 2);
    }
    check(on_redis).await;
    check(on_postgres).await;
}

#[tokio::test]
#[ignore = "needs redis-server and PostgreSQL"]
async fn what_the_second_release_stored_opens_whole() {
    let (redis, postgres) = restored(
        include_bytes!("../compat/v0_2/redis.rdb"),
        include_str!("../compat/v0_2/postgres.sql"),
    )
    .await;
    ticket::opens_whole(join(&redis.url).await.store()).await.unwrap();
    ticket::opens_whole(PostgresStore::connect(&postgres.url).await.unwrap()).await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server and PostgreSQL"]
async fn what_the_third_release_stored_opens_whole() {
    let (redis, postgres) = restored(
        include_bytes!("../compat/v0_3/redis.rdb"),
        include_str!("../compat/v0_3/postgres.sql"),
    )
    .await;
    stored_jobs::open_whole(join(&redis.url).await.store()).await.unwrap();
    stored_jobs::open_whole(PostgresStore::connect(&postgres.url).await.unwrap()).await.unwrap();
}

async fn restored(dump: &[u8], sql: &str) -> (Redis, Postgres) {
    let (mut redis, postgres) = (Redis::start().await, Postgres::start());
    redis.kill();
    fs::write(redis.folder.path().join("dump.rdb"), dump).expect("a folder");
    redis.restart().await;
    postgres.client().await.batch_execute(sql).await.expect("a sound dump");
    (redis, postgres)
}
