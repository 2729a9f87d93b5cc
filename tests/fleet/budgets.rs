use futures_util::future::join_all;
use tower::service_fn;
use tower_belay::{Budget, Failure, Kind, Limit, Meter, SpendLayer, Usage};
use tower_belay_fleet::Period;

use crate::*;

/// Reserves 15 tokens, and uses 10.
async fn spend(budget: &Budget) -> Result<(), Failure> {
    let meter = Meter::tokens(|()| Usage::new(15, 0), |()| Some(Usage::new(10, 0))).budget(budget);
    let model = service_fn(async |()| {
        sleep(ms(1)).await;
        Ok::<_, Failure>(())
    });
    timeout(ms(10_000), SpendLayer::new(meter).layer(model).oneshot(())).await.expect("a call hung")
}

/// Spends until the budget is gone, and counts the calls made and those refused for want of Redis.
async fn exhaust(budget: &Budget) -> (u64, u64) {
    let (mut calls, mut cut_off) = (0, 0);
    loop {
        match spend(budget).await {
            Ok(()) => calls += 1,
            Err(failure) => {
                assert_eq!(failure.kind(), Kind::BudgetExhausted);
                cut_off += u64::from(failure.to_string().contains("Redis is unavailable"));
                match failure.retry_after() {
                    Some(_) => sleep(ms(20)).await,
                    None => return (calls, cut_off),
                }
            }
        }
    }
}

async fn racer(orders: &Value) {
    let fleet = join(text(&orders["redis"])).await;
    let budget = fleet
        .budget("race", Period::Forever)
        .max_tokens(orders["limit"].as_u64().expect("a limit"));
    let budget = budget.build().expect("valid");
    say(&json!("ready"));
    listen().await;
    let counts = join_all((0..2).map(|_| exhaust(&budget))).await;
    fleet.shutdown().await;
    say(&json!([counts[0].0 + counts[1].0, counts[0].1 + counts[1].1]));
}

async fn racers(count: usize, redis: &Redis, limit: u64) -> Vec<Worker> {
    let mut workers: Vec<_> =
        (0..count).map(|_| Worker::start(&json!({ "redis": redis.url, "limit": limit }))).collect();
    for worker in &mut workers {
        worker.hear().await;
    }
    for worker in &mut workers {
        worker.tell("go").await;
    }
    workers
}

async fn totals(workers: &mut [Worker]) -> [u64; 2] {
    let results = join_all(workers.iter_mut().map(Worker::hear)).await;
    [0, 1].map(|at| results.iter().filter_map(|it| it[at].as_u64()).sum())
}

async fn recorded(redis: &Redis) -> u64 {
    let total = redis.ask::<Option<u64>>(&["HGET", "belay:v1:budget:tokens:forever:race", "total"]);
    total.await.expect("Redis is up").unwrap_or(0)
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn eight_workers_race_for_one_budget() {
    if let Some(orders) = orders() {
        return racer(&orders).await;
    }
    let redis = Redis::start().await;
    let [calls, _] = totals(&mut racers(8, &redis, 100_000).await).await;

    let statistics: String = redis.ask(&["INFO", "commandstats"]).await.unwrap();
    let scripts =
        statistics.split_once("cmdstat_evalsha:calls=").unwrap().1.split(',').next().unwrap();
    let round_trips: u64 = scripts.parse().unwrap();
    println!(
        "{} of 100000 tokens spent, in {calls} calls and {round_trips} round trips",
        calls * 10
    );
    assert!((95_000..=100_000).contains(&(calls * 10)) && round_trips * 20 < calls);
    assert_eq!(recorded(&redis).await, calls * 10, "unspent leases were not given back");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis_is_killed_and_restarted_under_load() {
    if let Some(orders) = orders() {
        return racer(&orders).await;
    }
    let mut redis = Redis::start().await;
    let mut workers = racers(4, &redis, 200_000).await;
    eventually(async || recorded(&redis).await > 30_000).await;
    redis.kill();
    sleep(ms(3_000)).await;
    redis.restart().await;

    // Redis has lost everything, and the workers tell it again what they have spent.
    let [calls, cut_off] = totals(&mut workers).await;
    assert!((190_000..=200_000).contains(&(calls * 10)) && cut_off > 0, "{calls} {cut_off}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn with_redis_frozen_a_node_spends_its_lease_and_then_refuses_unless_it_fails_open() {
    let redis = Redis::start().await;
    let fleet = join(&redis.url).await;
    let closed = fleet.budget("closed", Period::Day).max_tokens(10_000).build().unwrap();
    let open =
        fleet.budget("race", Period::Forever).max_tokens(10_000).fail_open().build().unwrap();
    spend(&closed).await.unwrap();
    redis.signal("STOP");

    let mut calls = 1;
    let refusal = loop {
        match spend(&closed).await {
            Ok(()) => calls += 1,
            Err(refusal) => break refusal,
        }
    };
    assert!(
        calls == 49 && refusal.to_string().contains("Redis is unavailable"),
        "{calls} {refusal}"
    );
    for _ in 0..100 {
        spend(&open).await.unwrap();
    }
    assert!(!fleet.is_connected());

    redis.signal("CONT");
    eventually(async || spend(&closed).await.is_ok() && recorded(&redis).await >= 1_000).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_budget_starts_again_each_period() {
    let redis = Redis::start().await;
    let fleet = join(&redis.url).await;
    let budget = fleet.budget("brief", Period::Every(ms(2_000))).max_tokens(55).build().unwrap();
    exhaust(&budget).await;
    eventually(async || spend(&budget).await.is_ok()).await;
    assert_eq!((exhaust(&budget).await.0, budget.spent(Limit::Tokens)), (4, 50));

    for (period, key, date) in
        [(Period::Day, "86400000", "T00:00:00Z"), (Period::Month, "month", "-01T00:00:00Z")]
    {
        spend(&fleet.budget("long", period).max_tokens(99).build().unwrap()).await.unwrap();
        let key = format!("belay:v1:budget:tokens:{key}:long");
        let ends = std::time::UNIX_EPOCH + ms(redis.ask(&["HGET", &key, "ends"]).await.unwrap());
        assert!(humantime::format_rfc3339(ends).to_string().ends_with(date));
    }
    drop(budget);
    let brief = ["EXISTS", "belay:v1:budget:tokens:2000:brief"];
    eventually(async || redis.ask::<u8>(&brief).await.unwrap() == 0).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_lease_script_ignores_a_repeated_or_late_request() {
    let redis = Redis::start().await;
    let script = concat!(
        include_str!("../../crates/tower-belay-fleet/src/leases/ledger.lua"),
        include_str!("../../crates/tower-belay-fleet/src/leases/lease.lua")
    );
    redis.ask::<u8>(&["HSET", "ledger", "id", "1"]).await.unwrap();
    let ask = async |sequence: u8, need: u8| {
        let ask = json!({ "holder": "node", "sequence": sequence, "need": need, "period": 0, "keep": 0, "want": 0, "spent": 0, "likely": 0, "epoch": 0 });
        let words = [
            "EVAL",
            script,
            "4",
            "ledger",
            "ends",
            "key",
            "live",
            "forever",
            "100",
            &ask.to_string(),
        ];
        redis.ask::<[u64; 8]>(&words).await.unwrap()[3]
    };
    assert_eq!(
        [ask(2, 30).await, ask(2, 30).await, ask(1, 0).await, ask(3, 0).await],
        [30, 30, 30, 0]
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_user_with_too_few_rights_is_told_at_the_start() {
    let redis = servers::Redis::start().await;
    let connect = async |rights: &str| {
        let words = format!("ACL SETUSER app reset on >secret {rights}");
        redis.ask::<()>(&words.split(' ').collect::<Vec<_>>()).await.unwrap();
        let url = redis.url.replace(&format!(":{}@", servers::PASSWORD), "app:secret@");
        tower_belay_fleet::Fleet::builder(&url).connect().await
    };
    for (rights, missing) in [
        ("~belay:* +@read +@write +@scripting +@connection", "TIME"),
        ("~belay:* +@read +@scripting +@connection +time", "HSET"),
        ("~other:* +@all", "this prefix"),
    ] {
        let error = connect(rights).await.unwrap_err().to_string();
        assert!(error.contains(missing), "{error}");
    }
    let fleet = connect("~belay:* +@read +@write +@scripting +@connection +time").await.unwrap();
    let budget = fleet.budget("acme", tower_belay_fleet::Period::Day).max_calls(5).build().unwrap();
    let tool = tower_belay::BudgetLayer::new().budget(&budget);
    let tool =
        tower::Layer::layer(&tool, tower::service_fn(async |()| Ok::<_, tower_belay::Failure>(())));
    tower::ServiceExt::oneshot(tool, ()).await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn each_tenant_has_one_budget_across_the_fleet() {
    let redis = Redis::start().await;
    for (tenant, calls) in [("acme", 99), ("acme", 0), ("globex", 99)] {
        let fleet = join(&redis.url).await;
        let tenants = fleet.budget("tenants", Period::Forever).max_tokens(1_000).keyed(10).unwrap();
        assert_eq!(exhaust(&tenants.get(tenant).unwrap()).await.0, calls, "{tenant}");
        fleet.shutdown().await;
    }
}

fn tokens(fleet: &Fleet, period: Period, limit: u64) -> Budget {
    fleet.budget("acme", period).max_tokens(limit).replace_other_periods().build().expect("valid")
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_spent_budget_does_not_refill_when_redis_loses_it() {
    let mut redis = Redis::start().await;
    let (stopped, idle) = (join(&redis.url).await, join(&redis.url).await);
    assert_eq!(exhaust(&tokens(&stopped, Period::Day, 505)).await.0, 50);
    stopped.shutdown().await;
    assert_eq!(exhaust(&tokens(&idle, Period::Day, 805)).await.0, 30);
    let raised = tokens(&idle, Period::Day, 1_005);
    assert_eq!(exhaust(&raised).await.0, 20);

    for loss in ["restart", "FLUSHALL", "DEL belay:v1:budget:tokens:86400000:acme"] {
        if loss == "restart" {
            redis.kill();
            redis.restart().await;
        } else {
            redis.ask::<()>(&Vec::from_iter(loss.split(' '))).await.unwrap();
        }
        let newcomer = join(&redis.url).await;
        assert_eq!(exhaust(&tokens(&newcomer, Period::Day, 1_005)).await.0, 0, "{loss}");
        newcomer.shutdown().await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn spending_outlasts_a_change_of_period_and_a_volatile_eviction_policy() {
    let redis = Redis::start().await;
    for (period, limit, calls) in [
        (Period::Day, 305, 30),
        (Period::Month, 505, 20),
        (Period::Day, 605, 10),
        (Period::Forever, 605, 0),
    ] {
        let fleet = join(&redis.url).await;
        assert_eq!(exhaust(&tokens(&fleet, period, limit)).await.0, calls, "{period:?}");
        fleet.shutdown().await;
    }
    for key in redis.ask::<Vec<String>>(&["KEYS", "belay:v1:budget:*"]).await.unwrap() {
        assert_eq!(redis.ask::<i64>(&["TTL", &key]).await.unwrap(), -1);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_busy_node_gives_back_what_it_has_not_spent() {
    let redis = Redis::start().await;
    let call = async |budget: &Budget| {
        let meter = Meter::tokens(|()| Usage::new(600_000, 0), |()| Some(Usage::new(10, 0)));
        let model = service_fn(async |()| {
            sleep(ms(20)).await;
            Ok::<_, Failure>(())
        });
        SpendLayer::new(meter.budget(budget)).layer(model).oneshot(()).await
    };
    let fleets = [join(&redis.url).await, join(&redis.url).await];
    let [busy, other] = fleets.each_ref().map(|it| tokens(it, Period::Day, 1_000_000));
    call(&busy).await.unwrap();
    tokio::select! {
        refusal = async { loop { if let Err(it) = call(&busy).await { break it } } } => panic!("{refusal}"),
        () = async { for _ in 0..5 { call(&other).await.unwrap() } } => {}
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_redis_that_takes_no_writes_is_trouble_for_as_long_as_that_lasts() {
    let redis = Redis::start().await;
    let fleet = join(&redis.url).await;
    fleet.share(&tower_belay::BreakerLayer::<()>::new("model").handle());
    let _budget = tokens(&fleet, Period::Day, 100);
    for (cause, cure, trouble) in [
        ("REPLICAOF 127.0.0.1 1", "REPLICAOF NO ONE", "it is read-only"),
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0", "it is full"),
    ] {
        redis.ask::<()>(&Vec::from_iter(cause.split(' '))).await.unwrap();
        eventually(async || fleet.trouble().is_some_and(|it| it == trouble)).await;
        for _ in 0..20 {
            sleep(ms(40)).await;
            assert!(!fleet.is_connected());
        }
        redis.ask::<()>(&Vec::from_iter(cure.split(' '))).await.unwrap();
        eventually(async || fleet.is_connected()).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_node_that_dies_with_a_call_in_flight_loses_only_what_that_was_likely_to_use() {
    if let Some(orders) = orders() {
        let budget = tokens(&join(text(&orders["redis"])).await, Period::Day, 100_000);
        let meter = Meter::tokens(|()| Usage::new(0, 1_000), |()| None).budget(&budget);
        let meter =
            meter.limit_output(|()| Some(tower_belay::spend::OutputLimit::new(None)), |(), _| {});
        let model = service_fn(async |()| {
            say(&json!("sent"));
            std::future::pending::<Result<(), Failure>>().await
        });
        return SpendLayer::new(meter).layer(model).oneshot(()).await.unwrap();
    }
    let redis = Redis::start().await;
    let mut worker = Worker::start(&json!({ "redis": redis.url }));
    worker.hear().await;
    worker.signal("KILL").await;
    let fleet = join(&redis.url).await;
    eventually(async || {
        let budget = tokens(&fleet, Period::Day, 100_000);
        spend(&budget).await.is_ok() && (5_000..10_000).contains(&budget.spent(Limit::Tokens))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn notes_are_shared_and_can_be_forgotten() {
    let redis = Redis::start().await;
    let ([first, second], keys) =
        ([join(&redis.url).await.notes(), join(&redis.url).await.notes()], ["a".to_owned()]);
    for (lasts, found) in [(60_000, Some("text".to_owned())), (0, None)] {
        first.set("a", "text", ms(lasts)).await.unwrap();
        assert_eq!(second.get(&keys).await.unwrap(), [found]);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_sentinel_is_named_as_one() {
    let (folder, port) = (tempfile::tempdir().unwrap(), servers::free_port());
    std::fs::write(folder.path().join("sentinel.conf"), format!("bind 127.0.0.1\nport {port}\n"))
        .unwrap();
    let mut sentinel = tokio::process::Command::new("redis-server");
    sentinel
        .args(["sentinel.conf", "--sentinel"])
        .current_dir(&folder)
        .stdout(std::process::Stdio::null());
    let _sentinel = sentinel.kill_on_drop(true).spawn().unwrap();
    let url = format!("redis://127.0.0.1:{port}");
    eventually(async || {
        Fleet::builder(&url)
            .connect()
            .await
            .is_err_and(|it| it.to_string().contains("a Redis Sentinel"))
    })
    .await;
}
