//! Stacks whose backends call other stacks.

use tower::{Layer, service_fn};
use tower_belay::breaker::State;
use tower_belay::{Attempt, Effect, FallbackLayer, RetryLayer, Run, Stack};

use crate::*;

/// Calls `inner` from an async function that boxes its error, as a handler would.
fn handler<S>(inner: S) -> tower::util::BoxCloneService<u32, u32, tower::BoxError>
where
    S: Service<u32, Response = u32, Error = Failure, Future: Send> + Clone + Send + 'static,
{
    service_fn(move |n| {
        let inner = inner.clone();
        async move { Ok(inner.oneshot(n).await?) }
    })
    .boxed_clone()
}

#[tokio::test(start_paused = true)]
async fn three_nested_stacks_make_three_requests_not_27() {
    let (backend, stack) = (failing(Kind::Overloaded), Stack::new(Effect::Repeatable));
    let inner = stack.named("inner").layer(backend.clone());
    let middle = stack.named("middle").layer(handler(inner));
    let failure = failure_of(&stack.named("outer").layer(handler(middle))).await;
    assert_eq!((backend.calls(), failure.attempts(), failure.backend()), (3, 3, Some("inner")));
}

#[tokio::test(start_paused = true)]
async fn a_retry_around_a_fallback_does_not_rerun_a_backend_that_has_retried() {
    let primary = failing(Kind::Overloaded);
    let chain = FallbackLayer::new(Effect::Repeatable, "primary")
        .then("bare backup", failing(Kind::Overloaded))
        .layer(RetryLayer::new(Effect::Repeatable).layer(primary.clone()));
    let failure = failure_of(&RetryLayer::new(Effect::Repeatable).layer(chain)).await;
    assert_eq!((primary.calls(), failure.attempts()), (3, 4));
}

#[tokio::test(start_paused = true)]
async fn a_nested_stack_inherits_the_deadline_and_nothing_about_the_outer_attempt() {
    let run = Run::builder().max_time(secs(600)).build().unwrap();
    let (seen, deadline) = (Arc::new(Mutex::new(Vec::new())), run.budget().deadline());
    let record = seen.clone();
    let backend = service_fn(move |_: u32| {
        let attempt = Attempt::current();
        assert_eq!((attempt.idempotency_key(), attempt.deadline()), (None, deadline));
        record.lock().unwrap().push(attempt.number());
        std::future::ready(Err::<u32, _>(Failure::new(Kind::Timeout)))
    });
    let inner = Stack::new(Effect::Repeatable).named("inner").layer(backend);
    // The outer stack reaches the inner one on its own second attempt.
    let first_fails = Script::new([Step::fail(Kind::Overloaded), Step::ok(0)]);
    let tool = first_fails.and_then(move |n| inner.clone().oneshot(n));
    let outer = Stack::new(Effect::keyed("outer")).named("outer").layer(tool);
    let chain = FallbackLayer::new(Effect::Once, "outer").then("backup", healthy()).layer(outer);

    run.scope(failure_of(&chain)).await;
    assert_eq!(*seen.lock().unwrap(), [1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_nested_failure_is_an_ordinary_one_to_the_outer_breaker() {
    for failure in [Kind::Auth.into(), throttle(secs(100))] {
        let stack = Stack::new(Effect::Repeatable).breaker(opens_after(5)).dedicated();
        let outer = stack.named("outer");
        let service = outer.layer(handler(stack.named("inner").layer(failing(failure.clone()))));

        for _ in 0..4 {
            failure_of(&service).await;
            assert_eq!(
                (outer.breaker().state(), outer.breaker().retry_after()),
                (State::Closed, None)
            );
        }
        failure_of(&service).await;
        assert_eq!(outer.breaker().state() == State::Open, failure.kind() == Kind::Auth);
    }
}
