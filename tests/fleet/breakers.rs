use std::sync::{Arc, Mutex};

use tower_belay::breaker::State;
use tower_belay::{BreakerLayer, BreakerPolicy, Failure, Kind};
use tower_belay_http::{Body, ClientLayer, Dialect, Endpoint, Reqwest, Upstream};
use tower_belay_test::{Provider, Reply, Script, Step};

use crate::*;

const COOLDOWN: Duration = ms(3_000);

/// Calls the backend every 20 ms, and says whenever its breaker opens or closes.
async fn caller(orders: &Value) {
    let policy = BreakerPolicy::builder().cooldown(COOLDOWN).build().expect("valid");
    let upstream = Upstream::new("model", Dialect::http())
        .endpoint(Endpoint::new(text(&orders["url"])).expect("a URL"));
    let layer = ClientLayer::new(
        upstream.stack(|it| it.breaker(policy).retry(tower_belay::RetryPolicy::never())),
    );
    let (fleet, breaker) = (join(text(&orders["redis"])).await, layer.breakers()[0].clone());
    fleet.share(&breaker);

    let (client, mut was_closed) = (layer.layer(Reqwest::new().expect("a client")), false);
    loop {
        _ = client.send(http::Request::new(Body::default())).await;
        let closed = breaker.state() == State::Closed;
        if std::mem::replace(&mut was_closed, closed) != closed {
            say(&json!(closed));
        }
        sleep(ms(20)).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn two_reporters_stop_the_fleet_and_one_node_probes_at_a_time() {
    if let Some(orders) = orders() {
        return caller(&orders).await;
    }
    // The backend fails only the workers that are listed, so the others can only learn from advice.
    let (failing, calls) = (Arc::new(Mutex::new("")), Arc::new(Mutex::new(Vec::new())));
    let (fails, record) = (failing.clone(), calls.clone());
    let backend = Provider::from_fn(move |request| {
        record.lock().unwrap().push(Instant::now());
        Reply::status(if fails.lock().unwrap().contains(&request.uri().path()[1..]) {
            500
        } else {
            200
        })
    });
    let (redis, backend) = (Redis::start().await, backend.await.unwrap());
    let mut workers = ["/a", "/b", "/c", "/d", "/e"]
        .map(|it| Worker::start(&json!({ "redis": redis.url, "url": backend.url(it) })));
    for worker in &mut workers {
        assert_eq!(worker.hear().await, true);
    }

    *failing.lock().unwrap() = "a";
    assert_eq!(workers[0].hear().await, false);
    assert!(timeout(ms(1_000), workers[4].hear()).await.is_err(), "one reporter was believed");

    *failing.lock().unwrap() = "ab";
    assert_eq!(workers[1].hear().await, false);
    let tripped = Instant::now();
    for worker in &mut workers[2..] {
        assert_eq!(worker.hear().await, false);
    }
    println!("the others stopped {:?} after the second trip", tripped.elapsed());
    assert!(tripped.elapsed() < ms(2_000));

    *failing.lock().unwrap() = "abcde";
    calls.lock().unwrap().clear();
    eventually(async || calls.lock().unwrap().len() >= 3).await;
    let probes = calls.lock().unwrap().clone();
    assert!(probes.windows(2).all(|pair| pair[1] - pair[0] > COOLDOWN / 2), "{probes:?}");

    *failing.lock().unwrap() = "";
    for worker in &mut workers {
        assert_eq!(worker.hear().await, true);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_hint_pauses_the_same_key_on_other_nodes_and_fleets_keep_apart() {
    let redis = Redis::start().await;
    let stranger = Fleet::builder(&redis.url).prefix("other").connect().await.unwrap();
    let nodes = [join(&redis.url).await, join(&redis.url).await, stranger].map(|fleet| {
        let layer = BreakerLayer::new("web").keyed(10, |host: &&str| host.to_string());
        fleet.share(&layer.handle());
        (fleet, layer)
    });
    let throttled = Script::<_, ()>::new([Step::fail(
        Failure::new(Kind::RateLimited).with_retry_after(ms(60_000)),
    )]);
    nodes[0].1.layer(throttled).oneshot("a.example").await.unwrap_err();

    let pause = |node: usize, host| nodes[node].1.handle().key(host).retry_after();
    eventually(async || pause(1, "a.example").is_some_and(|wait| wait > ms(30_000))).await;
    assert_eq!((pause(1, "b.example"), pause(2, "a.example")), (None, None));
    assert!((1..=60).contains(&redis.ask::<i64>(&["TTL", "belay:v1:breaker:web"]).await.unwrap()));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn nodes_start_alone_without_redis_and_rejoin_by_themselves() {
    let mut redis = Redis::start().await;
    redis.kill();
    let (mut nodes, policy) =
        (Vec::new(), BreakerPolicy::builder().cooldown(ms(500)).build().unwrap());
    for _ in 0..2 {
        let fleet = Fleet::builder(&redis.url).reporters(1).connect().await.unwrap();
        let layer = BreakerLayer::<()>::new("model").policy(policy.clone());
        fleet.share(&layer.handle());
        assert!(!fleet.is_connected());
        nodes.push((fleet, layer));
    }
    let dead = nodes[0].1.layer(Script::<_, ()>::new([Step::fail(Kind::ServerError)]));
    eventually(async || dead.clone().oneshot(()).await.unwrap_err().kind() == Kind::CircuitOpen)
        .await;
    assert_eq!(nodes[1].1.handle().state(), State::Closed);

    redis.restart().await;
    eventually(async || {
        dead.clone().oneshot(()).await.is_err() && nodes[1].1.handle().state() == State::Open
    })
    .await;

    // Advice lapses when Redis has gone.
    redis.kill();
    let well = nodes[1].1.layer(Script::new([Step::ok(())]));
    eventually(async || well.clone().oneshot(()).await.is_ok()).await;
}
