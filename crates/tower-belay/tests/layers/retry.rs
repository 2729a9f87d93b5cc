use std::io;

use futures_util::future::join_all;
use tokio::time::{Instant, advance};
use tower::{Layer, ServiceBuilder};
use tower_belay::retry::Retry;
use tower_belay::{Attempt, Category, Delivery, Effect, RetryLayer, Run, Stack, Stop};

use crate::*;

fn retrying(backend: &Numbers, policy: RetryPolicyBuilder) -> Retry<Numbers, u32> {
    RetryLayer::new(Effect::Repeatable).policy(policy.build().unwrap()).layer(backend.clone())
}

#[tokio::test(start_paused = true)]
async fn only_transient_failures_are_retried() {
    for &kind in Kind::ALL {
        let backend = failing(kind);
        assert_eq!(failure_of(&retrying(&backend, steady())).await.kind(), kind);
        let times = if kind.category() == Category::Transient { &[0, 1, 3][..] } else { &[0] };
        assert_eq!(backend.times(), times.iter().copied().map(secs).collect::<Vec<_>>(), "{kind}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_kind_can_have_its_own_attempts_and_backoff() {
    let policy = steady()
        .attempts_for([Category::Unknown, Category::Local], 2)
        .attempts_for(Kind::Timeout, 1)
        .backoff_for(Kind::Unknown, Backoff::exponential(secs(9), secs(9)).jitter(Jitter::None));
    for (kind, times) in [
        (Kind::Unknown, vec![secs(0), secs(9)]),
        (Kind::CircuitOpen, vec![secs(0), secs(1)]),
        (Kind::Timeout, vec![secs(0)]),
    ] {
        let backend = failing(kind);
        failure_of(&retrying(&backend, policy.clone())).await;
        assert_eq!(backend.times(), times);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hint_is_a_floor_and_one_that_is_too_long_ends_retrying_at_once() {
    let backend = Script::new([Step::fail(throttle(secs(20))), Step::ok(1)]);
    call(&retrying(&backend, RetryPolicy::builder())).await.unwrap();
    assert!((secs(20)..=secs(25)).contains(&backend.times()[1]));

    for hint in [secs(61), Duration::MAX] {
        let start = Instant::now();
        let failure = failure_of(&retrying(&failing(throttle(hint)), steady())).await;
        assert_eq!((failure.stop(), start.elapsed()), (Some(Stop::WaitTooLong), Duration::ZERO));
        assert!(failure.to_string().contains("longer than allowed"));
    }
}

#[tokio::test(start_paused = true)]
async fn the_real_error_returns_as_soon_as_the_next_wait_would_pass_the_deadline() {
    let service = retrying(&failing(Kind::Overloaded), steady().attempts(10));
    let (run, start) = (Run::builder().max_time(secs(5)).build().unwrap(), Instant::now());
    let failure = run.scope(failure_of(&service)).await;
    assert_eq!((failure.kind(), failure.stop()), (Kind::Overloaded, Some(Stop::Deadline)));
    assert_eq!((failure.attempts(), start.elapsed()), (3, secs(3)));
}

#[tokio::test(start_paused = true)]
async fn the_longest_duration_is_harmless_in_every_setting() {
    let max = Duration::MAX;
    let retry = RetryPolicy::builder().backoff(Backoff::exponential(max, max)).max_wait(max);
    let breaker = tower_belay::BreakerPolicy::builder().cooldown(max).max_cooldown(max);
    let breaker = breaker.max_pause(max).probe_timeout(max).failures_in_a_row(1);
    let stack = Stack::new(Effect::Repeatable).timeout(max).retry(retry.build().unwrap());
    let stack = stack.breaker(breaker.build().unwrap());
    let primary = tower_belay::Backend::new("primary").time_limit(max);
    let fallback = tower_belay::FallbackLayer::new(Effect::Repeatable, primary);
    let run = Run::builder().max_time(max).build().unwrap();

    for failure in [throttle(max), throttle(secs(1)), Kind::ServerError.into()] {
        let backend: Numbers = Script::new([Step::fail(failure.clone()).after(secs(1))]);
        let service = fallback.layer(stack.named("primary").layer(backend));
        assert_eq!(run.scope(failure_of(&service)).await.kind(), failure.kind());
    }
}

#[tokio::test(start_paused = true)]
async fn a_thousand_clones_at_the_cap_do_not_return_together() {
    let backend = failing(Kind::Overloaded);
    let at_cap = Backoff::exponential(secs(30), secs(30));
    let policy = RetryPolicy::builder().attempts(2).backoff(at_cap).unlimited_allowance();
    let service = retrying(&backend, policy);
    join_all((0..1_000).map(|_| tokio::spawn(call(&service)))).await;

    let mut per_second = [0; 31];
    backend.times()[1_000..].iter().for_each(|time| per_second[time.as_secs() as usize] += 1);
    assert_eq!(per_second.iter().sum::<u32>(), 1_000);
    assert!(per_second.iter().all(|count| *count <= 100), "{per_second:?}");
}

#[tokio::test(start_paused = true)]
async fn an_outage_adds_about_a_fifth_to_traffic_and_a_quiet_tool_still_retries() {
    let backend = failing(Kind::Overloaded);
    let service = retrying(&backend, steady());
    let failures = join_all((0..1_000).map(|_| failure_of(&service))).await;
    assert!((1_190..=1_220).contains(&backend.calls()), "{}", backend.calls());
    assert!(failures.iter().any(|failure| failure.stop() == Some(Stop::AllowanceSpent)));

    for _ in 0..50 {
        advance(secs(5)).await;
        assert_eq!(failure_of(&service).await.attempts(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_side_effect_is_sent_again_only_on_first_hand_evidence() {
    use io::ErrorKind::{ConnectionRefused, ConnectionReset};
    let unsent = Failure::new(Kind::Unreachable).with_delivery(Delivery::NotSent);
    let guessed = |kind| Failure::from(io::Error::from(kind));
    for (failure, calls, in_doubt) in [
        (guessed(ConnectionReset), 1, true),
        (guessed(ConnectionRefused), 1, true),
        (unsent, 3, false),
    ] {
        let backend = failing(failure);
        let failure = failure_of(&RetryLayer::new(Effect::Once).layer(backend.clone())).await;
        assert_eq!((backend.calls(), failure.is_in_doubt()), (calls, in_doubt));
    }
}

#[tokio::test(start_paused = true)]
async fn a_keyed_request_keeps_its_key_and_possibly_executed_sticks() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let pay = ServiceBuilder::new()
        .layer(RetryLayer::new(|order: &u32| Effect::keyed(format!("order-{order}"))))
        .service_fn(|_| async {
            let attempt = Attempt::current();
            let key = attempt.idempotency_key().unwrap();
            seen.lock().unwrap().push(format!("{key} #{}", attempt.number()));
            Err::<(), _>(Failure::new(if attempt.number() == 1 {
                Kind::Timeout
            } else {
                Kind::Overloaded
            }))
        });

    let failure = pay.oneshot(7).await.unwrap_err();
    assert_eq!(*seen.lock().unwrap(), ["order-7 #1", "order-7 #2", "order-7 #3"]);
    assert_eq!((failure.delivery(), failure.is_in_doubt()), (Delivery::PossiblyExecuted, true));
}

#[tokio::test(start_paused = true)]
async fn when_the_breaker_opens_the_caller_gets_the_real_error() {
    let backend = failing(Kind::ServerError);
    let service = Stack::search(Effect::Repeatable).breaker(opens_after(3));
    let service = service.named("search").layer(backend.clone());
    for failure in join_all((0..3).map(|_| failure_of(&service))).await {
        assert_eq!((failure.kind(), failure.stop()), (Kind::ServerError, Some(Stop::CircuitOpen)));
        assert_eq!(failure.attempts(), 1);
    }
    assert_eq!(backend.calls(), 3);
}

#[tokio::test(start_paused = true)]
async fn earlier_failures_are_bounded_and_keep_the_first() {
    let backend = Script::new([Step::fail(Kind::Timeout), Step::fail(Kind::Overloaded)]);
    let failure =
        failure_of(&retrying(&backend, steady().attempts(50).unlimited_allowance())).await;
    assert_eq!((failure.attempts(), failure.earlier().len()), (50, 8));
    assert_eq!(failure.earlier()[0].kind(), Kind::Timeout);
}

#[test]
fn nonsense_settings_are_refused_by_name() {
    for (builder, setting) in [
        (steady().attempts(0), "attempts"),
        (steady().attempts_for(Kind::Auth, 0), "attempts"),
        (steady().backoff(Backoff::exponential(secs(2), secs(1))), "backoff"),
        (steady().allowance(20, 0), "allowance"),
    ] {
        assert_eq!(builder.build().unwrap_err().setting(), setting);
    }
}

#[tokio::test(start_paused = true)]
async fn a_seed_gives_the_same_waits_each_time() {
    let waits = async |seed| {
        let backend = failing(Kind::Overloaded);
        failure_of(&retrying(&backend, RetryPolicy::builder().attempts(6).seed(seed))).await;
        backend.times()
    };
    assert_eq!(waits(7).await, waits(7).await);
    assert_ne!(waits(7).await, waits(8).await);
}
