use tokio::time::Instant;
use tower::{Layer, ServiceBuilder};
use tower_belay::breaker::State;
use tower_belay::{BreakerPolicy, Delivery, Effect, FallbackLayer, Run, Stack, TimeoutLayer};

use crate::admission::{limited, taking};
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

#[tokio::test(start_paused = true)]
async fn an_exemption_works_in_a_join_of_any_size() {
    for size in [1, 30, 31, 200] {
        let backend = tower::service_fn(move |_| async move {
            let work = |_| tower_belay::timeout::exempt(tokio::time::sleep(secs(100)));
            Ok::<_, Failure>(futures_util::future::join_all((0..size).map(work)).await.len())
        });
        assert_eq!(call(&TimeoutLayer::new(secs(10)).layer(backend)).await.unwrap(), size);
    }
}

#[tokio::test(start_paused = true)]
async fn a_default_timeout_waits_for_an_inner_stack_and_a_chosen_one_does_not() {
    let tool = Stack::new(Effect::Repeatable);
    for (tool, answers, calls) in [(tool.clone(), true, 1), (tool.timeout(secs(30)), false, 3)] {
        let (backend, backup) = (taking(45, 1), healthy());
        let model = Stack::llm(Effect::Repeatable).named("model").layer(backend.clone());
        let model = FallbackLayer::new(Effect::Repeatable, "model")
            .then("backup", backup.clone())
            .layer(model);
        let model = if answers {
            model
        } else {
            FallbackLayer::new(Effect::Repeatable, "model").layer(model.into_inner())
        };
        assert_eq!(tool.named("tool").call(|| call(&model)).await.is_ok(), answers);
        assert_eq!((backend.calls(), backup.calls()), (calls, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_default_timeout_waits_through_queues_and_backoffs_in_any_task() {
    let backend = Script::new([Step::fail(throttle(secs(50))), Step::ok(1).after(secs(20))]);
    let model = limited(|it| it.max_concurrent(20)).named("model").layer(backend);
    let ask = |_| tokio::spawn(Run::carry(call(&model)));
    let tool = || async { futures_util::future::try_join_all((0..40).map(ask)).await };
    let answers = Stack::search(Effect::Once).named("tool").call(tool).await.unwrap();
    assert!(answers.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn a_default_timeout_counts_the_backends_own_time_and_never_moves_the_deadline() {
    for (deadline, kind, took) in [(600, Kind::Timeout, 75), (40, Kind::DeadlineExceeded, 40)] {
        let model = Stack::llm(Effect::Repeatable).named("model").layer(taking(45, 1));
        let handler = || async {
            tokio::time::sleep(secs(20)).await;
            call(&model).await?;
            std::future::pending::<Result<(), Failure>>().await
        };
        let (run, start) =
            (Run::builder().max_time(secs(deadline)).build().unwrap(), Instant::now());
        let failure =
            run.scope(Stack::new(Effect::Once).named("tool").call(handler)).await.unwrap_err();
        assert_eq!((failure.kind(), start.elapsed()), (kind, secs(took)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_kept_but_not_polled_pauses_a_default_timeout_only_for_its_own_limit() {
    let (model, start) =
        (Stack::llm(Effect::Repeatable).named("model").layer(taking(45, 1)), Instant::now());
    let handler = || async {
        let mut kept = std::pin::pin!(call(&model));
        assert!(futures_util::FutureExt::now_or_never(&mut kept).is_none());
        std::future::pending::<Result<(), Failure>>().await
    };
    Stack::new(Effect::Once).named("tool").call(handler).await.unwrap_err();
    assert_eq!(start.elapsed(), secs(600 + 30));
}
