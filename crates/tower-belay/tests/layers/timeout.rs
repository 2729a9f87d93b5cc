use tokio::time::Instant;
use tower::{Layer, ServiceBuilder};
use tower_belay::breaker::State;
use tower_belay::{BreakerPolicy, Delivery, Effect, FallbackLayer, Run, Stack, TimeoutLayer};

use crate::*;

#[tokio::test(start_paused = true)]
async fn a_hang_blames_the_backend_but_the_runs_deadline_does_not() {
    for (run_time, kind, took, state) in
        [(60, Kind::Timeout, 10, State::Open), (4, Kind::DeadlineExceeded, 4, State::Closed)]
    {
        let policy = BreakerPolicy::builder().failures_in_a_row(1).build().unwrap();
        let stack = Stack::search(Effect::Once).breaker(policy).named("tool");
        let backend: Numbers = Script::new([Step::hang()]);
        let (run, start) =
            (Run::builder().max_time(secs(run_time)).build().unwrap(), Instant::now());

        let failure = run.scope(failure_of(&stack.layer(backend.clone()))).await;
        assert_eq!(
            (failure.kind(), start.elapsed(), stack.breaker().state()),
            (kind, secs(took), state)
        );
        assert_eq!((failure.is_in_doubt(), backend.in_flight()), (true, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_never_ready_times_out_unsent_on_every_attempt() {
    let stack = Stack::search(Effect::Once).retry(steady().build().unwrap()).named("tool");
    let service = ServiceBuilder::new().layer(stack).concurrency_limit(0).service(healthy());
    let start = Instant::now();

    let failure = failure_of(&service).await;
    assert_eq!((failure.kind(), failure.delivery()), (Kind::Timeout, Delivery::NotSent));
    assert_eq!(start.elapsed(), secs(10 + 1 + 10 + 2 + 10));
}

#[tokio::test(start_paused = true)]
async fn in_a_fallback_the_wait_for_readiness_is_part_of_the_attempt() {
    let backend: Numbers = Script::new([Step::ok(1).after(secs(6)), Step::hang()]);
    let service = ServiceBuilder::new()
        .layer(FallbackLayer::new(Effect::Repeatable, "primary"))
        .layer(TimeoutLayer::new(secs(10)))
        .concurrency_limit(1)
        .service(backend);
    let start = Instant::now();

    let (first, second) = tokio::join!(call(&service), failure_of(&service));
    assert_eq!((first.is_ok(), second.kind(), start.elapsed()), (true, Kind::Timeout, secs(10)));
}

#[tokio::test(start_paused = true)]
async fn backpressure_still_reaches_a_load_shedder_above() {
    let stack = Stack::new(Effect::Repeatable).named("tool");
    let service =
        ServiceBuilder::new().load_shed().layer(stack).concurrency_limit(0).service(healthy());
    assert!(call(&service).await.unwrap_err().is::<tower::load_shed::error::Overloaded>());
}

#[tokio::test(start_paused = true)]
async fn an_exemption_covers_its_own_work_and_not_a_sibling() {
    use tokio::time::sleep;
    // Seconds of the sibling, of ordinary work afterwards, and of the whole call, and its result.
    for (sibling, afterwards, took, answers) in
        [(0, 0, 100, true), (5, 5, 105, true), (1_000, 0, 10, false), (0, 1_000, 110, false)]
    {
        let backend = tower::service_fn(move |_| async move {
            tokio::join!(tower_belay::timeout::exempt(sleep(secs(100))), sleep(secs(sibling)));
            sleep(secs(afterwards)).await;
            Ok::<_, Failure>(())
        });
        let (start, result) =
            (Instant::now(), call(&TimeoutLayer::new(secs(10)).layer(backend)).await);
        assert_eq!((result.is_ok(), start.elapsed()), (answers, secs(took)));
    }
}
