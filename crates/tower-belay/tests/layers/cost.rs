//! What a successful call costs in memory.

use futures_util::FutureExt;
use tower::{Layer, ServiceBuilder, service_fn};
use tower_belay::{
    BudgetLayer, Classifier, Effect, FallbackLayer, Limit, Meter, Price, Run, Stack, Usage,
};

use crate::*;

fn whole_stack<S>(primary: S, backups: usize) -> impl Service<u32, Error = Failure> + Clone
where
    S: Service<u32, Response = u32, Error = Failure> + Clone,
{
    let meter = Meter::tokens(|_| Usage::new(5, 5), |_| Some(Usage::new(1, 1)));
    let stack = Stack::llm(Effect::Repeatable)
        .classify(Classifier::new().response(|n: &u32| (*n == 9).then_some(Kind::Empty)))
        .meter(meter.price(Price::per_million_tokens(1, 1)))
        .events(Events::new().listen(|event| assert!(event.failure().is_none())));
    let fallback = (0..backups)
        .fold(FallbackLayer::new(Effect::Repeatable, "primary"), |chain, n| {
            chain.then(n.to_string(), stack.named(n.to_string()).layer(healthy()))
        });
    ServiceBuilder::new()
        .layer(BudgetLayer::new())
        .layer(fallback.or_default(|_, _| 0))
        .layer(stack.named("primary"))
        .service(primary)
}

/// Pending on its first poll, so that the timeout arms its timer.
fn yields_once(n: u32) -> impl Future<Output = Result<u32, Failure>> {
    let mut polled = false;
    std::future::poll_fn(move |_| match std::mem::replace(&mut polled, true) {
        true => std::task::Poll::Ready(Ok(n)),
        false => std::task::Poll::Pending,
    })
}

#[tokio::test(start_paused = true)]
async fn success_allocates_nothing() {
    let ready = whole_stack(service_fn(|n| std::future::ready(Ok(n))), 2);
    let pending = whole_stack(service_fn(yields_once), 2);
    let run =
        Run::builder().max_calls(9_000).max_tokens(90_000).max_time(secs(60)).build().unwrap();
    let both = || {
        assert!(run.scope(call(&ready)).now_or_never().unwrap().is_ok());
        let mut future = std::pin::pin!(run.scope(call(&pending)));
        assert!(future.as_mut().now_or_never().is_none());
        assert!(future.now_or_never().unwrap().is_ok());
    };
    // The first call may set up thread-locals and tracing's call sites.
    both();

    assert_eq!(allocation_counter::measure(|| (0..1_000).for_each(|_| both())).count_total, 0);
    assert_eq!(run.budget().spent(Limit::Tokens), 2 * 2_002);
    assert_eq!(allocation_counter::measure(|| drop(Failure::new(Kind::Empty))).count_total, 1);
}

#[tokio::test(start_paused = true)]
async fn the_future_of_a_stack_with_three_backends_stays_small() {
    let mut service = whole_stack(service_fn(yields_once), 2);
    let size = size_of_val(&service.ready().await.unwrap().call(0));
    assert!(size <= 2_300, "{size} bytes");
}
