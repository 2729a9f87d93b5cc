//! The standard stack's breaker, on a backend that has no backup.

use tower::{Layer, ServiceBuilder, service_fn};
use tower_belay::breaker::State;
use tower_belay::{Effect, Settlement, Stack};

use crate::*;

fn alone(backend: &Numbers) -> tower_belay::stack::Protected<Numbers, u32, u32> {
    Stack::new(Effect::Repeatable).named("model").layer(backend.clone())
}

#[tokio::test(start_paused = true)]
async fn it_opens_after_five_calls_and_refuses_none_for_three_seconds() {
    let (layer, backend) = (Stack::new(Effect::Once).named("tool"), failing(Kind::ServerError));
    for _ in 0..5 {
        assert_eq!(layer.breaker().state(), State::Closed);
        failure_of(&layer.layer(backend.clone())).await;
    }
    assert_eq!(layer.breaker().state(), State::Open);
    arriving(&layer.layer(backend.clone()), 10, secs(6)).await;
    let sent_in = |span: std::ops::Range<u64>| {
        backend.times().iter().filter(|it| span.contains(&it.as_secs())).count()
    };
    assert_eq!((sent_in(0..3), sent_in(3..6)), (5 + 30, 3));
}

#[tokio::test(start_paused = true)]
async fn a_dead_backend_is_spared_its_callers_are_told_and_none_is_lost_once_it_is_back() {
    for (fault, answer) in [(Step::fail(Kind::Overloaded), 20), (Step::hang(), 1)] {
        let backend = down_during(10..610, fault, Step::ok(1).after(secs(answer)));
        let results = arriving(&alone(&backend), 20, secs(700)).await;

        let sent = backend.times().iter().filter(|it| (secs(10)..secs(610)).contains(it)).count();
        let told_soon = results[20 * 60..20 * 600].iter().filter(|(_, took)| *took <= secs(2));
        assert!(sent < 1_200, "{sent} of 12,000 calls");
        assert!(told_soon.count() > 20 * 540 * 9 / 10);
        assert_eq!(lost_from(20 * 612, &results), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hang_is_not_refused_while_finding_its_end_would_cost_more() {
    let backend = down_during(30..90, Step::hang(), Step::ok(1).after(secs(20)));
    let results = arriving(&alone(&backend), 10, secs(150)).await;
    assert_eq!(lost_from(10 * 90, &results), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_streams_lets_other_calls_in() {
    for stack in [Stack::llm(Effect::Once), Stack::llm(Effect::Once).breaker(opens_after(5))] {
        let script = down_during(0..5, Step::fail(Kind::ServerError), Step::ok(1));
        let streams = service_fn(move |number| {
            let head = script.clone().oneshot(number);
            async move { head.await.map(|_| Settlement::defer()) }
        });
        // The results keep every stream open.
        let results = arriving(&stack.named("model").layer(streams), 10, secs(40)).await;
        assert_eq!(lost_from(10 * 31, &results), [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_fails_in_a_tight_loop_does_not_shut_out_the_rest() {
    for kind in [Kind::ServerError, Kind::Auth] {
        let backend = Script::from_fn(move |number: &u32| match *number {
            u32::MAX => Step::fail(kind).after(secs(1) / 20),
            _ => Step::ok(1).after(secs(5)),
        });
        let service = Stack::llm(Effect::Once).dedicated().named("model").layer(backend);
        let bad_caller = service.clone();
        tokio::spawn(async move {
            loop {
                _ = bad_caller.clone().oneshot(u32::MAX).await;
                tokio::time::sleep(secs(1) / 10).await;
            }
        });
        let answered = answered(&arriving(&service, 1, secs(300)).await);
        assert!(answered >= 294, "{kind}: {answered}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_in_our_own_queue_is_not_blamed_on_the_backend() {
    for stack in [Stack::search(Effect::Once), Stack::search(Effect::Once).breaker(opens_after(3))]
    {
        let log = Log::default();
        let stack = stack.retry(RetryPolicy::never()).events(log.events()).named("tool");
        let backend: Numbers = Script::new([Step::ok(1).after(secs(4))]);
        let limited = ServiceBuilder::new().load_shed().concurrency_limit(1).service(backend);
        let results = arriving(&stack.layer(limited), 10, secs(40)).await;
        assert_eq!((answered(&results) >= 9, log.count(What::Opened)), (true, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_forced_breaker_refuses_at_once() {
    let (layer, backend) = (Stack::new(Effect::Repeatable).named("tool"), healthy());
    layer.breaker().force_open();
    let results = arriving(&layer.layer(backend.clone()), 10, secs(60)).await;
    assert!(results.iter().all(|(result, took)| result.is_err() && took.is_zero()));
    assert_eq!(backend.calls(), 0);
}
