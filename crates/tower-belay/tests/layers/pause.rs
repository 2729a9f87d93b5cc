//! Rate limits: a hint binds its own call, and evidence pauses or paces the backend for every caller.

use futures_util::future::join_all;
use tokio::time::{Instant, advance};
use tower::Layer;
use tower_belay::breaker::State;
use tower_belay::stack::StackLayer;
use tower_belay::{Delivery, Effect, FallbackLayer, Run, Stack, Stop};

use crate::*;

/// A stack with one attempt, whose backend has just asked five calls for `wait` and is now healthy.
async fn paused_for(wait: Duration) -> (StackLayer<u32, u32>, Numbers) {
    let backend = failing(throttle(wait));
    let layer = Stack::new(Effect::Once).retry(RetryPolicy::never()).named("primary");
    for _ in 0..5 {
        assert_eq!(layer.breaker().retry_after(), None);
        failure_of(&layer.layer(backend.clone())).await;
    }
    backend.switch_to([Step::ok(1).after(secs(1))]);
    (layer, backend)
}

#[tokio::test(start_paused = true)]
async fn siblings_wait_without_using_an_attempt_and_do_not_wake_together() {
    let (layer, backend) = paused_for(secs(20)).await;
    let service = layer.layer(backend.clone());
    assert!(join_all((0..100).map(|_| call(&service))).await.iter().all(Result::is_ok));

    let mut times = backend.times().split_off(5);
    assert_eq!(times.len(), 100);
    assert!(times.iter().all(|time| (secs(20)..=secs(30)).contains(time)));
    times.dedup();
    assert!(times.len() > 50);
}

#[tokio::test(start_paused = true)]
async fn a_pause_past_the_longest_wait_or_the_deadline_falls_back_at_once() {
    for (pause, time, stop) in [(61, 3_600, Stop::WaitTooLong), (20, 10, Stop::Deadline)] {
        let (layer, backend) = paused_for(secs(pause)).await;
        let fallback = FallbackLayer::new(Effect::Once, "primary").then("backup", healthy());
        let run = Run::builder().max_time(secs(time)).build().unwrap();
        let start = Instant::now();

        let outcome = run.scope(call(&fallback.layer(layer.layer(backend.clone())))).await.unwrap();
        let skipped = &outcome.provenance.passed_over()[0];
        assert_eq!((start.elapsed(), backend.calls()), (Duration::ZERO, 5));
        assert_eq!((skipped.kind(), skipped.stop()), (Kind::RateLimited, Some(stop)));
        assert_eq!((skipped.attempts(), skipped.delivery()), (0, Delivery::NotSent));
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_lasts_five_minutes_at_most_and_then_one_probe_goes_out() {
    let (layer, backend) = paused_for(Duration::MAX).await;
    assert_eq!(layer.breaker().retry_after(), Some(secs(300)));
    advance(secs(300)).await;

    backend.switch_to([Step::fail(throttle(Duration::MAX)).after(secs(1) / 20)]);
    let service = layer.layer(backend.clone());
    join_all((0..10).map(|_| call(&service))).await;
    assert_eq!(backend.calls(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_burst_throttled_together_pauses_the_backend_and_does_not_open_it() {
    let mut steps = vec![Step::fail(throttle(secs(2))).after(secs(1)); 50];
    steps.push(Step::ok(1));
    let log = Log::default();
    let layer = Stack::new(Effect::Repeatable).events(log.events()).named("model");
    let service = layer.layer(Script::new(steps));

    assert!(join_all((0..50).map(|_| call(&service))).await.iter().all(Result::is_ok));
    assert_eq!((layer.breaker().state(), log.count(What::Paused)), (State::Closed, 1));
}

/// Takes five requests a second, and answers each after 50 ms.
fn five_a_second() -> Script<u32, u32> {
    let (mut allowance, mut last) = (5.0, tokio::time::Instant::now());
    Script::from_fn(move |_| {
        allowance = f64::min(5.0, allowance + last.elapsed().as_secs_f64() * 5.0);
        last = tokio::time::Instant::now();
        let served = allowance >= 1.0;
        allowance -= f64::from(served);
        let throttled = Failure::new(Kind::RateLimited).with_retry_after(secs(1));
        if served { Step::ok(0) } else { Step::fail(throttled) }.after(secs(1) / 20)
    })
}

#[tokio::test(start_paused = true)]
async fn a_crowd_is_let_back_gently_and_losing_the_race_fails_nobody() {
    let backend = five_a_second();
    let stack = tower_belay::Stack::llm(tower_belay::Effect::Repeatable).named("model");
    let service = tower::Layer::layer(&stack, backend.clone());
    let agent = async |_| {
        for _ in 0..4 {
            call(&service).await.unwrap();
        }
    };
    futures_util::future::join_all((0..50).map(agent)).await;
    // The first 45 cannot be helped. After them, about one is refused for each pause.
    assert!(backend.calls() < 200 + 45 + 40, "{}", backend.calls());
}

/// Takes 80 requests a second, and says exactly when it will take the next, until `lifted`.
fn eighty_a_second(lifted: Duration) -> Numbers {
    let (mut allowance, start) = (80.0, Instant::now());
    let mut last = start;
    Script::from_fn(move |_| {
        allowance = f64::min(80.0, allowance + last.elapsed().as_secs_f64() * 80.0);
        last = Instant::now();
        if allowance < 1.0 && start.elapsed() < lifted {
            let hint = Duration::from_secs_f64((1.0 - allowance) / 80.0);
            return Step::fail(throttle(hint)).after(secs(1) / 20);
        }
        allowance -= 1.0;
        Step::ok(0).after(secs(2))
    })
}

#[tokio::test(start_paused = true)]
async fn under_a_lasting_limit_the_whole_capacity_is_used_and_the_surplus_is_not_sent() {
    let backend = eighty_a_second(Duration::MAX);
    let stack = Stack::llm(Effect::Repeatable).named("model").layer(backend.clone());
    // The callers' own timeout is one that the stack cannot see.
    let service =
        tower::ServiceBuilder::new().map_err(Failure::from).timeout(secs(10)).service(stack);
    let answered = answered(&arriving(&service, 100, secs(300)).await);
    assert!(answered > 23_400 && backend.calls() < 25_500, "{answered} of {}", backend.calls());
}

#[tokio::test(start_paused = true)]
async fn pacing_ends_soon_after_the_limit_does() {
    let stack = Stack::llm(Effect::Repeatable).named("model").layer(eighty_a_second(secs(20)));
    let results = arriving(&stack, 200, secs(70)).await;
    assert_eq!(answered(&results), results.len());
    assert!(results[200 * 60..].iter().all(|(_, took)| *took < secs(2) + secs(1) / 100));
}

#[tokio::test(start_paused = true)]
async fn stray_throttles_do_not_hold_a_backend_to_an_earlier_demand() {
    for one_in in [50, 200] {
        let mut attempts = 0;
        let backend: Numbers = Script::from_fn(move |_| {
            attempts += 1;
            match attempts % one_in {
                0 => Step::fail(throttle(secs(1) / 5)),
                _ => Step::ok(1),
            }
        });
        let service = Stack::llm(Effect::Repeatable).named("model").layer(backend);
        let mut calls = tokio::task::JoinSet::new();
        // Four minutes at two calls a second, and then two minutes at twenty.
        for gap in [500; 480].into_iter().chain([50; 2_400]) {
            let (service, began) = (service.clone(), Instant::now());
            calls.spawn(async move { call(&service).await.map(|_| began.elapsed()) });
            tokio::time::sleep(Duration::from_millis(gap)).await;
        }
        let longest = calls.join_all().await.into_iter().map(Result::unwrap).max().unwrap();
        assert!(longest < secs(25), "one in {one_in}: {longest:?}");
    }
}
