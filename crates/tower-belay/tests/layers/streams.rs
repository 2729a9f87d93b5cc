//! A response that settles the breaker and the budget after its future has gone.

use tower::util::BoxCloneService;
use tower::{Layer, ServiceBuilder, service_fn};
use tower_belay::breaker::{BreakerHandle, State};
use tower_belay::{
    BreakerPolicy, BudgetLayer, Effect, Limit, Meter, Run, Settlement, Stack, Usage,
};

use crate::*;

fn streaming() -> (BoxCloneService<u32, Settlement, Failure>, BreakerHandle) {
    let stack = Stack::llm(Effect::Repeatable)
        .breaker(BreakerPolicy::builder().failures_in_a_row(1).build().unwrap())
        .meter(Meter::tokens(|_| Usage::new(10, 90), |_| None))
        .named("model");
    let service = ServiceBuilder::new()
        .layer(BudgetLayer::new())
        .layer(&stack)
        .buffer(1)
        .service_fn(async |_: u32| Ok::<_, Failure>(Settlement::defer()));
    (service.boxed_clone(), stack.breaker())
}

#[tokio::test(start_paused = true)]
async fn the_end_of_the_stream_decides_even_outside_the_run() {
    let endings: [(fn(Settlement), _, _, _); 3] = [
        (|stream| stream.succeed(Some(Usage::new(10, 5))), State::Closed, (15, 0), 0),
        (|stream| stream.fail(&Kind::Unreachable.into()), State::Open, (100, 100), 1),
        (drop, State::Closed, (100, 100), 0),
    ];
    for (end, state, (spent, estimated), streak) in endings {
        let ((service, breaker), run) =
            (streaming(), Run::builder().max_tokens(500).build().unwrap());
        let stream = run.scope(call(&service)).await.unwrap();
        let budget = run.budget();
        assert_eq!((budget.spent(Limit::Tokens), budget.reserved(Limit::Tokens)), (0, 100));

        end(stream);
        assert_eq!((breaker.state(), budget.reserved(Limit::Tokens)), (state, 0));
        assert_eq!((budget.spent(Limit::Tokens), budget.estimated_tokens()), (spent, estimated));
        assert_eq!(budget.spent(Limit::FailuresInARow), streak);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_a_handler_reads_itself_is_not_the_outer_stacks_response() {
    let ((inner, _), log) = (streaming(), Log::default());
    let handler = service_fn(|n| {
        let inner = inner.clone();
        async move { inner.oneshot(n).await.map(|stream| stream.fail(&Kind::Unreachable.into())) }
    });
    let outer = Stack::new(Effect::Once).events(log.events()).named("outer").layer(handler);

    Run::builder().build().unwrap().scope(call(&outer)).await.unwrap();
    assert_eq!((log.count(What::AttemptSucceeded), log.count(What::AttemptFailed)), (1, 0));
}
