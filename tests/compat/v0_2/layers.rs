use std::time::Duration;

use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_belay::admission::{Counted, RateLimit};
use tower_belay::{
    AdmissionLayer, AdmissionPolicy, BalanceLayer, BreakerPolicy, Effect, Failure, FallbackLayer,
    Hedge, Kind, Meter, RetryPolicy, Stack, Usage, deduplicated,
};
use tower_belay_test::{Script, Step};

#[tokio::test(start_paused = true)]
async fn a_plain_function() -> Result<(), BoxError> {
    let stack = Stack::new(Effect::Repeatable)
        .retry(RetryPolicy::builder().max_wait_with_backup(Duration::from_secs(1)).build()?)
        .breaker(BreakerPolicy::builder().adaptive().failures_in_a_row(8).build()?)
        .named("wiki");
    let mut endings = vec![Ok(7), Err(anyhow::Error::from(Failure::new(Kind::Overloaded)))];
    let answer = stack.call(|| std::future::ready(endings.pop().unwrap_or(Ok(0)))).await?;
    assert_eq!(deduplicated(async { Ok(answer) }).await?, 7);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_paced_backend() -> Result<(), BoxError> {
    let limits = AdmissionPolicy::builder()
        .max_concurrent(2)
        .requests_per_minute(600)
        .tokens_per_minute(90_000)
        .max_queue(10)
        .max_queue_wait(Duration::from_secs(5))
        .build()?;
    let meter = Meter::tokens(|_: &u64| Usage::new(10, 20), |_: &&str| None);
    let layer = AdmissionLayer::new("model", limits)
        .meter(meter)
        .fair_by(|user: &u64| Some(*user))
        .learn_limits(|_: &&str| {
            RateLimit::new(Counted::Requests, 9, 8, None).into_iter().collect()
        });
    assert_eq!(layer.layer(Script::new([Step::ok("paced")])).oneshot(1).await?, "paced");
    let handle = layer.handle();
    assert_eq!((handle.name(), handle.in_flight(), handle.queued()), ("model", 0, 0));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_hedged_pool() -> Result<(), BoxError> {
    let stack = Stack::llm(Effect::Repeatable).admission(AdmissionPolicy::default());
    let balance = BalanceLayer::new(Effect::Repeatable).affinity(|chat: &u64| Some(*chat));
    let members = ["east", "west"].map(|name| (stack.named(name), Script::new([Step::hang()])));
    let spare = service_fn(async |_: u64| Ok::<_, Failure>("spare's"));
    let model = FallbackLayer::new(Effect::Repeatable, "pool")
        .then("spare", spare)
        .hedge(Hedge::After(Duration::from_secs(2)))
        .layer(stack.pool("pool", balance).layer(members));
    assert_eq!(model.oneshot(7).await?.value, "spare's");
    Ok(())
}
