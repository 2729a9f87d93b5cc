use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, service_fn};
use tower_belay::admission::{AdmissionPolicyBuilder, Counted, RateLimit};
use tower_belay::breaker::State;
use tower_belay::{
    AdmissionLayer, AdmissionPolicy, Delivery, Effect, FallbackLayer, Meter, Run, Settlement,
    Stack, Usage,
};

use crate::*;

pub(crate) fn limited(
    limits: fn(AdmissionPolicyBuilder) -> AdmissionPolicyBuilder,
) -> Stack<u32, u32> {
    Stack::new(Effect::Repeatable).admission(limits(AdmissionPolicy::builder()).build().unwrap())
}

pub(crate) fn taking(seconds: u64, answer: u32) -> Numbers {
    Script::new([Step::ok(answer).after(secs(seconds))])
}

fn seconds(backend: &Numbers) -> Vec<u64> {
    backend.times().iter().map(Duration::as_secs).collect()
}

#[tokio::test(start_paused = true)]
async fn no_minute_holds_more_than_the_limit_and_little_of_it_is_wasted() {
    let backend = healthy();
    let service = limited(|it| it.requests_per_minute(450)).named("a").layer(backend.clone());
    assert!(join_all((0..850).map(|_| call(&service))).await.iter().all(Result::is_ok));
    let times = backend.times();
    assert!(times.windows(451).all(|window| window[450] - window[0] >= secs(60) - secs(1) / 5));
    assert_eq!(times[849].as_secs(), 113);
}

#[tokio::test(start_paused = true)]
async fn tokens_are_paced_by_their_estimate_until_their_usage_is_known() {
    let backend = taking(1, 0);
    let meter =
        Meter::tokens(|_| Usage::new(1_000, 5_000), |_| Some(Usage::new(1_000, 0))).optional();
    let service =
        limited(|it| it.tokens_per_minute(6_000)).meter(meter).named("a").layer(backend.clone());
    join_all((0..3).map(|_| call(&service))).await;
    assert_eq!(seconds(&backend), [0, 10, 20]);

    let unmetered = limited(|it| it.tokens_per_minute(6_000)).named("a").layer(healthy());
    assert!(failure_of(&unmetered).await.to_string().contains("`tokens_per_minute` needs a meter"));
}

#[tokio::test(start_paused = true)]
async fn a_learnt_limit_paces_and_one_that_is_far_off_does_not() {
    for (remaining, full_in, expected) in [(0, 60, [0, 10, 20]), (5, 0, [0, 0, 0])] {
        let (backend, told) =
            (healthy(), RateLimit::new(Counted::Requests, 6, remaining, Some(secs(full_in))));
        let layer = AdmissionLayer::new("a", AdmissionPolicy::default());
        let service =
            layer.learn_limits(move |_| told.into_iter().collect()).layer(backend.clone());
        for _ in 0..3 {
            call(&service).await.unwrap();
        }
        assert_eq!(seconds(&backend), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_learnt_token_limit_does_not_count_what_the_cache_serves() {
    let usage = Usage::new(100_000, 0).with_cache(99_900, 0);
    let meter = Meter::tokens(|_| Usage::new(100_000, 32_000), move |_| Some(usage)).optional();
    let told = RateLimit::new(Counted::InputTokens, 50_000, 49_900, Some(secs(1)));
    let (backend, stack) = (taking(1, 0), Stack::new(Effect::Repeatable).meter(meter));
    let service =
        stack.learn_limits(move |_| told.into_iter().collect()).named("a").layer(backend.clone());
    call(&service).await.unwrap();
    join_all((0..20).map(|_| call(&service))).await;
    assert_eq!(seconds(&backend)[20], 1);
}

#[tokio::test(start_paused = true)]
async fn a_stream_keeps_its_place_until_it_ends_or_is_dropped() {
    let layer =
        AdmissionLayer::new("a", AdmissionPolicy::builder().max_concurrent(1).build().unwrap());
    let service = layer.layer(service_fn(|_: u32| async { Ok::<_, Failure>(Settlement::defer()) }));
    for end in [|stream: Settlement| stream.succeed(None), drop] {
        let stream = call(&service).await.unwrap();
        timeout(secs(5), call(&service)).await.unwrap_err();
        end(stream);
        assert_eq!((layer.handle().in_flight(), layer.handle().queued()), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_wait_in_our_queue_is_not_a_timeout_and_a_refusal_blames_nobody() {
    let (log, backend) = (Log::default(), taking(20, 0));
    let stack = limited(|it| it.max_concurrent(1).max_queue(5)).breaker(opens_after(1));
    let layer = stack.events(log.events()).named("a");
    let results = join_all((0..50).map(|_| call(&layer.layer(backend.clone())))).await;
    assert_eq!(seconds(&backend), [0, 20, 40, 60, 80, 100]);
    for refusal in results[6..].iter().map(|it| it.as_ref().unwrap_err()) {
        assert_eq!(
            (refusal.kind(), refusal.delivery(), refusal.attempts()),
            (Kind::Overloaded, Delivery::NotSent, 0)
        );
        assert!(
            refusal.retry_after().is_some() && refusal.to_string().contains("the queue is full")
        );
    }
    assert_eq!(layer.breaker().state(), State::Closed);
    assert_eq!([What::Queued, What::LeftQueue, What::HeldBack].map(|it| log.count(it)), [5, 5, 44]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_cannot_meet_its_deadline_is_refused_at_once() {
    let (service, started) =
        (limited(|it| it.requests_per_minute(6)).named("a").layer(healthy()), Instant::now());
    call(&service).await.unwrap();
    let refusal =
        Run::builder().max_time(secs(5)).build().unwrap().scope(failure_of(&service)).await;
    assert_eq!((refusal.kind(), started.elapsed()), (Kind::RateLimited, Duration::ZERO));
    assert_eq!(refusal.retry_after().unwrap().as_secs(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_fills_the_queue_neither_delays_nor_shuts_out_another_run() {
    let service = limited(|it| it.max_concurrent(1).max_queue(20)).named("a").layer(taking(1, 0));
    let batch = Run::builder().build().unwrap();
    // Items in runs of their own are still one job.
    let item = |_| Run::builder().within(batch.budget()).build().unwrap().scope(call(&service));
    let person = Run::builder().build().unwrap().scope(async {
        sleep(secs(1) / 2).await;
        timeout(secs(3), call(&service)).await
    });
    let (items, person) = tokio::join!(join_all((0..40).map(item)), person);
    assert_eq!((person.unwrap().unwrap(), items.iter().flatten().count()), (0, 20));
}

#[tokio::test(start_paused = true)]
async fn the_overflow_goes_to_a_backup_with_room_and_the_rest_takes_the_first_free_place() {
    let (stack, primary, backup) = (limited(|it| it.max_concurrent(2)), taking(5, 0), taking(5, 1));
    let chain = FallbackLayer::new(Effect::Repeatable, "a")
        .then("b", stack.named("b").layer(backup.clone()));
    let service = chain.layer(stack.named("a").layer(primary.clone()));
    assert!(join_all((0..7).map(|_| call(&service))).await.iter().all(Result::is_ok));
    assert_eq!((seconds(&primary), seconds(&backup)), (vec![0, 0, 5, 5], vec![0, 0, 5]));
}

#[tokio::test(start_paused = true)]
async fn a_call_does_not_queue_for_an_open_breaker() {
    let layer = limited(|it| it.max_concurrent(1)).named("a");
    let service = layer.layer(taking(20, 0));
    let _running = tokio::spawn(call(&service));
    sleep(secs(1)).await;
    layer.breaker().force_open();
    assert_eq!(timeout(secs(1), failure_of(&service)).await.unwrap().kind(), Kind::CircuitOpen);
}

#[tokio::test(start_paused = true)]
async fn an_effect_that_is_cancelled_in_the_queue_is_not_in_doubt() {
    let log = Log::default();
    let stack = limited(|it| it.requests_per_minute(1)).effect(Effect::Once).events(log.events());
    let service = stack.named("a").layer(healthy());
    call(&service).await.unwrap();
    timeout(secs(1), call(&service)).await.unwrap_err();
    assert_eq!((log.count(What::LeftQueue), log.count(What::InDoubt)), (1, 0));
}

#[test]
fn a_limit_of_zero_is_refused_by_name() {
    let builder = AdmissionPolicy::builder;
    let refused = [
        builder().max_concurrent(0),
        builder().requests_per_minute(0),
        builder().tokens_per_minute(0),
    ];
    let names = refused.map(|it| it.build().unwrap_err().setting().to_owned());
    assert_eq!(names, ["max_concurrent", "requests_per_minute", "tokens_per_minute"]);
}

#[tokio::test(start_paused = true)]
async fn a_remainder_that_is_rounded_down_does_not_raise_a_learnt_rate() {
    let (started, bucket) =
        (Instant::now(), std::sync::Arc::new(std::sync::Mutex::new((5.0, 0.0, 0))));
    let backend = service_fn(async |_: u32| {
        let now = started.elapsed().as_secs_f64();
        let told = {
            let (level, at, rejected) = &mut *bucket.lock().unwrap();
            (*level, *at) = (f64::min(5.0, *level + (now - *at) * 5.0), now);
            if *level < 1.0 {
                *rejected += 1
            } else {
                *level -= 1.0
            }
            RateLimit::new(
                Counted::Requests,
                5,
                *level as u64,
                Some(Duration::from_secs_f64(1.0 - *level / 5.0)),
            )
        };
        sleep(Duration::from_millis(500 + (now * 7_919.0) as u64 % 1_000)).await;
        Ok::<_, Failure>(told)
    });
    let layer = AdmissionLayer::new("a", AdmissionPolicy::default());
    let service = layer
        .learn_limits(|told: &Option<RateLimit>| told.iter().copied().collect())
        .layer(backend);
    service.clone().oneshot(0).await.unwrap();
    join_all((0..200).map(|_| service.clone().oneshot(0))).await;
    assert_eq!((bucket.lock().unwrap().2, started.elapsed().as_secs() < 45), (0, true));
}

#[tokio::test(start_paused = true)]
async fn a_pause_that_ends_on_the_way_to_the_breaker_lets_nobody_past_the_limit() {
    let (backend, breaker) = (taking(10, 0), tower_belay::BreakerLayer::new("a"));
    let guarded = breaker.layer(backend.clone());
    let slow_way = service_fn(move |number| {
        let call = guarded.clone().oneshot(number);
        async { (sleep(secs(2)).await, call.await).1 }
    });
    let limits = AdmissionPolicy::builder().max_concurrent(1).build().unwrap();
    let service = AdmissionLayer::new("a", limits).breaker(breaker.handle()).layer(slow_way);
    tokio::spawn(call(&service));
    sleep(secs(3)).await;

    breaker.handle().pause_for(secs(1));
    assert_eq!(failure_of(&service).await.kind(), Kind::RateLimited);
    sleep(secs(1)).await;
    call(&service).await.unwrap();
    assert_eq!(seconds(&backend), [2, 14]);
}

#[tokio::test(start_paused = true)]
async fn a_large_request_is_not_refused_for_the_small_ones_ahead_of_it() {
    let meter = Meter::tokens(|tokens: &u32| Usage::new((*tokens).into(), 0), |_| None).optional();
    let stack = limited(|it| it.tokens_per_minute(60_000)).meter(meter);
    let service = stack.named("a").layer(healthy());
    let sizes = [100; 200].into_iter().chain([20_000]);
    assert!(join_all(sizes.map(|it| service.clone().oneshot(it))).await.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn reads_from_the_cache_can_be_left_out_of_the_rate_of_tokens() {
    for (counts, expected) in [(true, [0, 10, 20]), (false, [0, 0, 0])] {
        let (backend, used) = (taking(1, 0), Usage::new(1_000, 0).with_cache(990, 0));
        let meter = Meter::tokens(move |_| used, move |_| Some(used)).optional();
        let limits = AdmissionPolicy::builder().tokens_per_minute(6_000).count_cache_reads(counts);
        let stack = Stack::new(Effect::Repeatable).admission(limits.build().unwrap());
        let service = stack.meter(meter).named("a").layer(backend.clone());
        join_all((0..3).map(|_| call(&service))).await;
        assert_eq!(seconds(&backend), expected);
    }
}
