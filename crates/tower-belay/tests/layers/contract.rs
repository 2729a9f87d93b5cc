//! Tower's rules about readiness and cancellation.

use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tower::buffer::Buffer;
use tower::limit::ConcurrencyLimit;
use tower::util::BoxCloneService;
use tower::{BoxError, Layer, ServiceBuilder};
use tower_belay::{
    BreakerLayer, BudgetLayer, Classifier, ClassifyLayer, Delivery, Effect, FallbackLayer, Limit,
    Meter, RepairLayer, RetryLayer, Run, SpendLayer, Stack, TimeoutLayer,
};

use crate::*;

type Boxed = BoxCloneService<u32, u32, BoxError>;

fn boxed<S>(service: S) -> Boxed
where
    S: Service<u32, Response = u32, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
{
    service.map_err(Into::into).boxed_clone()
}

fn each_layer() -> [fn(Boxed) -> Boxed; 9] {
    [
        |inner| boxed(ClassifyLayer::new(Classifier::new()).layer(inner)),
        |inner| boxed(TimeoutLayer::new(secs(600)).layer(inner)),
        |inner| boxed(SpendLayer::new(Meter::per_call(1).optional()).layer(inner)),
        |inner| boxed(BreakerLayer::new("backend").layer(inner)),
        |inner| boxed(RetryLayer::new(Effect::Repeatable).layer(inner)),
        |inner| boxed(RepairLayer::new(|n, _| Some(*n)).layer(inner)),
        |inner| boxed(BudgetLayer::new().optional().layer(inner)),
        |inner| boxed(Stack::new(Effect::Repeatable).named("backend").layer(inner)),
        |inner| {
            let fallback = FallbackLayer::new(Effect::Repeatable, "backend").layer(inner);
            boxed(fallback.map_response(|outcome| outcome.value))
        },
    ]
}

#[tokio::test(start_paused = true)]
async fn each_layer_calls_the_instance_that_it_polled_ready() {
    let limits: [fn(Numbers) -> Boxed; 2] =
        [|it| boxed(ConcurrencyLimit::new(it, 1)), |it| boxed(Buffer::new(it, 1))];
    for (layer, limit) in each_layer().into_iter().flat_map(|layer| limits.map(|it| (layer, it))) {
        let mut steps = vec![Step::fail(Kind::Overloaded).after(secs(1)); 3];
        steps.push(Step::ok(1).after(secs(1)));
        let backend = Script::new(steps);
        // The backup shares the primary's limit, so a permit that is kept would be a deadlock.
        let limited = limit(backend.clone());
        let service = ServiceBuilder::new()
            .layer(
                FallbackLayer::new(Effect::Repeatable, "primary").then("backup", limited.clone()),
            )
            .layer(RetryLayer::new(Effect::Repeatable))
            .service(layer(limited));

        let outcome = timeout(secs(60), call(&service)).await.unwrap().unwrap();
        assert_eq!((outcome.provenance.source(), backend.calls()), ("backup", 4));
        let crowd = timeout(secs(60), join_all((0..5).map(|_| call(&service)))).await.unwrap();
        assert!(crowd.iter().all(Result::is_ok));
    }
}

#[tokio::test(start_paused = true)]
async fn an_open_breaker_over_a_service_that_is_never_ready_falls_back_at_once() {
    let stack = Stack::new(Effect::Once).named("primary");
    stack.breaker().force_open();
    let service = ServiceBuilder::new()
        .layer(FallbackLayer::new(Effect::Once, "primary").then("backup", healthy()))
        .layer(stack)
        .concurrency_limit(0)
        .service(healthy());
    assert_eq!(call(&service).now_or_never().unwrap().unwrap().provenance.source(), "backup");
}

#[tokio::test(start_paused = true)]
async fn a_buffer_in_the_middle_keeps_retries_budget_and_labels() {
    let (primary, run) = (failing(Kind::Overloaded), Run::builder().build().unwrap());
    let service = ServiceBuilder::new()
        .layer(FallbackLayer::new(Effect::Repeatable, "primary").then("backup", healthy()))
        .layer(RetryLayer::new(Effect::Repeatable))
        .buffer(4)
        .layer(BreakerLayer::new("primary"))
        .layer(SpendLayer::new(Meter::per_call(1)))
        .service(primary.clone());

    let outcome = run.scope(call(&service)).await.unwrap();
    assert_eq!(
        (primary.calls(), outcome.provenance.passed_over()[0].kind()),
        (3, Kind::Overloaded)
    );
}

#[derive(Clone)]
struct NeverConnects;

impl Service<u32> for NeverConnects {
    type Response = u32;
    type Error = std::io::Error;
    type Future = std::future::Pending<std::io::Result<u32>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        Poll::Ready(Err(std::io::ErrorKind::ConnectionReset.into()))
    }

    fn call(&mut self, _: u32) -> Self::Future {
        panic!("called after poll_ready failed")
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_from_poll_ready_is_an_unsent_attempt_that_the_breaker_counts() {
    let stack = Stack::search(Effect::Once).breaker(opens_after(3)).named("tool");
    let failure = failure_of(&stack.layer(NeverConnects)).await;
    assert_eq!((failure.attempts(), failure.delivery()), (3, Delivery::NotSent));
    assert_eq!(stack.breaker().state(), tower_belay::breaker::State::Open);
}

#[tokio::test(start_paused = true)]
async fn a_caller_who_leaves_during_an_attempt_or_a_backoff_stops_everything() {
    for step in [Step::hang(), Step::fail(Kind::Overloaded)] {
        let (primary, backup) = (Script::new([step, Step::ok(1)]), healthy());
        let run = Run::builder().max_money(100).build().unwrap();
        let stack = Stack::new(Effect::Repeatable).retry(steady().build().unwrap());
        let service = ServiceBuilder::new()
            .layer(FallbackLayer::new(Effect::Repeatable, "primary").then("backup", backup.clone()))
            .layer(stack.meter(Meter::per_call(1)).named("primary"))
            .concurrency_limit(1)
            .service(primary.clone());

        timeout(Duration::from_millis(500), run.scope(call(&service))).await.unwrap_err();
        sleep(secs(600)).await;
        assert_eq!((primary.calls(), primary.in_flight(), backup.calls()), (1, 0, 0));
        assert_eq!(run.budget().reserved(Limit::Money), 0);
        assert_eq!(run.scope(call(&service)).await.unwrap().provenance.source(), "primary");
    }
}

#[tokio::test(start_paused = true)]
async fn layers_in_the_wrong_order_say_so() {
    use tower_belay::{BreakerLayer, Classifier, ClassifyLayer, Effect, RetryLayer, TimeoutLayer};

    let (hangs, timeout) = (Script::<u32, u32>::new([Step::hang()]), TimeoutLayer::new(secs(1)));
    let outside = (&timeout, BreakerLayer::new("a")).layer(hangs.clone());
    assert!(call(&outside).await.unwrap_err().to_string().contains("inside `BreakerLayer`"));
    let both = (&timeout, BreakerLayer::new("a"), TimeoutLayer::new(secs(9))).layer(hangs);
    assert_eq!(call(&both).await.unwrap_err().to_string(), "timed out: no answer in 1s");

    let classify =
        ClassifyLayer::new(Classifier::new().error(|_: &std::fmt::Error| Some(Kind::Overloaded)));
    let fails = tower::service_fn(async |_: u32| Err::<u32, _>(std::fmt::Error));
    let late = (classify, RetryLayer::new(Effect::Repeatable)).layer(fails);
    assert!(call(&late).await.unwrap_err().to_string().contains("`ClassifyLayer` innermost"));
}
