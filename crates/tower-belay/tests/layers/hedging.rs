use tokio::time::Instant;
use tower::Layer;
use tower_belay::breaker::State;
use tower_belay::{Effect, FallbackLayer, Hedge, Limit, Meter, Outcome, Run, Stack, Usage};

use crate::admission::{limited, taking};
use crate::*;

const AFTER_2_S: Hedge = Hedge::After(secs(2));

fn chain(
    effect: Effect,
    delay: Hedge,
    backends: &[&Numbers],
) -> impl Service<u32, Response = Outcome<u32>, Error = Failure, Future: Send> + Clone + Send + use<>
{
    let meter = Meter::tokens(|_| Usage::new(100, 0), |_| Some(Usage::new(10, 0))).optional();
    let stack = Stack::llm(effect.clone()).meter(meter);
    let backups = backends[1..].iter().map(|it| stack.named("b").layer((*it).clone()));
    let chain =
        backups.fold(FallbackLayer::new(effect, "a").hedge(delay), |chain, it| chain.then("b", it));
    chain.layer(stack.named("a").layer(backends[0].clone()))
}

async fn timed<S: Service<u32, Response = Outcome<u32>, Error = Failure> + Clone>(
    service: &S,
) -> (u32, u64) {
    let started = Instant::now();
    (call(service).await.unwrap().value, started.elapsed().as_secs())
}

#[tokio::test(start_paused = true)]
async fn the_first_answer_wins_and_the_loser_is_cancelled_and_charged_its_estimate() {
    for (primary_takes, expected) in [(60, (1, 4)), (3, (0, 3))] {
        let (primary, backup, run) =
            (taking(primary_takes, 0), taking(2, 1), Run::builder().build().unwrap());
        assert_eq!(
            run.scope(timed(&chain(Effect::Repeatable, AFTER_2_S, &[&primary, &backup]))).await,
            expected
        );
        assert_eq!((primary.in_flight(), backup.in_flight()), (0, 0));
        assert_eq!(
            (run.budget().spent(Limit::Tokens), run.budget().estimated_tokens()),
            (110, 100)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_never_wins() {
    let (slow, refusal) = (Step::ok(0).after(secs(5)), Step::fail(Kind::InvalidRequest));
    let backends = [&Script::new([slow.clone()]), &Script::new([refusal.clone()])];
    assert_eq!(timed(&chain(Effect::Repeatable, AFTER_2_S, &backends)).await, (0, 5));
    for (steps, seconds) in
        [([slow.clone(), refusal.clone()], 5), ([refusal.after(secs(3)), slow], 7)]
    {
        assert_eq!(
            timed(&chain(Effect::Repeatable, AFTER_2_S, &[&Script::new(steps)])).await,
            (0, seconds)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_is_alone_is_asked_again_once() {
    let backend = Script::new([Step::hang(), Step::ok(1).after(secs(9))]);
    assert_eq!(timed(&chain(Effect::Repeatable, AFTER_2_S, &[&backend])).await, (1, 11));
    assert_eq!((backend.calls(), backend.in_flight()), (2, 0));
}

#[tokio::test(start_paused = true)]
async fn only_a_repeatable_call_is_hedged() {
    for effect in [Effect::Once, Effect::keyed("key")] {
        let (primary, backup) = (taking(9, 0), healthy());
        timed(&chain(effect.clone(), AFTER_2_S, &[&primary, &backup])).await;
        timed(&chain(effect, AFTER_2_S, &[&primary])).await;
        assert_eq!((primary.calls(), backup.calls()), (2, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_is_always_slow_gets_a_tenth_more() {
    let backend = taking(5, 0);
    let results = arriving(&chain(Effect::Repeatable, AFTER_2_S, &[&backend]), 10, secs(100)).await;
    assert_eq!(answered(&results), 1_000);
    assert!((1_100..=1_110).contains(&backend.calls()), "{}", backend.calls());
}

#[tokio::test(start_paused = true)]
async fn a_learnt_delay_follows_the_backend_as_it_slows() {
    let (primary, backup) = (taking(1, 0), taking(3, 1));
    let service = chain(Effect::Repeatable, Hedge::Auto, &[&primary, &backup]);
    arriving(&service, 10, secs(30)).await;
    primary.switch_to([Step::hang()]);
    assert_eq!((timed(&service).await, backup.calls()), ((1, 4), 1));

    primary.switch_to([Step::ok(0).after(secs(3))]);
    arriving(&service, 10, secs(30)).await;
    let hedges = backup.calls();
    arriving(&service, 10, secs(30)).await;
    assert_eq!(backup.calls(), hedges);
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_keeps_losing_has_its_breaker_opened() {
    let primary = Stack::llm(Effect::Repeatable).named("a");
    let chain = FallbackLayer::new(Effect::Repeatable, "a").hedge(AFTER_2_S).then("b", healthy());
    let service = chain.layer(primary.layer(Script::new([Step::hang()])));
    for _ in 0..5 {
        timed(&service).await;
    }
    assert_eq!((primary.breaker().state(), timed(&service).await), (State::Open, (1, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_hedge_never_takes_a_place_in_a_queue() {
    let (backend, stack) = (taking(9, 0), limited(|it| it.max_concurrent(1)).named("a"));
    let service = FallbackLayer::new(Effect::Repeatable, "a")
        .hedge(AFTER_2_S)
        .layer(stack.layer(backend.clone()));
    assert_eq!(tokio::join!(timed(&service), timed(&service)), ((0, 9), (0, 18)));
    assert_eq!(backend.calls(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_slow_because_it_is_being_retried_gets_no_twin() {
    let backend = failing(Kind::ServerError);
    failure_of(&chain(Effect::Repeatable, Hedge::After(secs(1) / 1_000), &[&backend])).await;
    assert_eq!(backend.calls(), 3);
}
