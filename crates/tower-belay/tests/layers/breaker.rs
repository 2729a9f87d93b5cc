use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::{advance, sleep};
use tower::Layer;
use tower_belay::breaker::{Breaker, BreakerHandle, BreakerPolicyBuilder, State, Verdict};
use tower_belay::{BreakerLayer, BreakerPolicy, Effect, Stack};

use crate::*;

fn guard(
    backend: &Numbers,
    policy: BreakerPolicyBuilder,
) -> (Breaker<Numbers, u32>, BreakerHandle) {
    let layer = BreakerLayer::new("backend").policy(policy.build().unwrap());
    (layer.layer(backend.clone()), layer.handle())
}

/// A breaker that has tripped and cooled down, over a backend that will now follow `steps`.
async fn due_for_a_probe(
    steps: impl IntoIterator<Item = Step<u32>>,
) -> (Breaker<Numbers, u32>, BreakerHandle, Numbers) {
    let backend = failing(Kind::ServerError);
    let (service, handle) = guard(&backend, BreakerPolicy::builder().failures_in_a_row(1));
    failure_of(&service).await;
    advance(secs(30)).await;
    backend.switch_to(steps);
    (service, handle, backend)
}

async fn calls_until_open(service: &Breaker<Numbers, u32>, handle: &BreakerHandle) -> Option<u32> {
    for calls in 1..=10_000 {
        _ = call(service).await;
        if handle.state() == State::Open {
            return Some(calls);
        }
    }
    None
}

fn cycle(steps: Vec<Step<u32>>) -> Numbers {
    let mut steps = steps.into_iter().cycle();
    Script::from_fn(move |_| steps.next().unwrap())
}

#[tokio::test(start_paused = true)]
async fn of_a_hundred_calls_at_half_open_one_is_sent() {
    let (service, _, backend) = due_for_a_probe([Step::ok(1).after(secs(1))]).await;
    let results = join_all((0..100).map(|_| call(&service))).await;
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 1);
    assert_eq!(backend.calls(), 2);
}

#[tokio::test(start_paused = true)]
async fn the_slot_comes_back_from_a_probe_that_is_dropped_panics_or_gets_a_400() {
    for probe in [Step::hang(), Step::panic(), Step::fail(Kind::InvalidRequest)] {
        let (service, handle, _) = due_for_a_probe([probe, Step::ok(1)]).await;
        let probing = tokio::spawn(call(&service));
        sleep(secs(1)).await;
        probing.abort();
        assert!(!matches!(probing.await, Ok(Ok(_))));

        call(&service).await.unwrap();
        assert_eq!(handle.state(), State::HalfOpen);
        call(&service).await.unwrap();
        assert_eq!(handle.state(), State::Closed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_hangs_for_ever_holds_the_slot_for_one_cooldown() {
    let (service, handle, _) = due_for_a_probe([Step::hang(), Step::ok(1)]).await;
    let _hung = tokio::spawn(call(&service));
    sleep(secs(29)).await;
    assert_eq!(failure_of(&service).await.kind(), Kind::CircuitOpen);
    sleep(secs(1)).await;
    call(&service).await.unwrap();
    call(&service).await.unwrap();
    assert_eq!(handle.state(), State::Closed);
}

#[tokio::test(start_paused = true)]
async fn results_from_before_the_trip_change_nothing() {
    let mut steps = vec![Step::fail(Kind::ServerError).after(secs(1)); 4];
    steps.extend([Step::ok(1).after(secs(35)), Step::hang()]);
    let log = Log::default();
    let policy = BreakerPolicy::builder().failures_in_a_row(2).successes_to_close(1);
    let layer = BreakerLayer::new("backend").policy(policy.build().unwrap()).events(log.events());
    let service = layer.layer(Script::new(steps));

    let old_calls = tokio::spawn(join_all((0..5).map(|_| call(&service))));
    sleep(secs(32)).await;
    let _probe = tokio::spawn(call(&service));
    assert!(old_calls.await.unwrap()[4].is_ok());

    assert_eq!(layer.handle().state(), State::HalfOpen);
    assert_eq!((log.count(What::Opened), log.count(What::Closed)), (1, 0));
    assert_eq!(failure_of(&service).await.kind(), Kind::CircuitOpen);
}

#[tokio::test(start_paused = true)]
async fn a_long_healthy_past_does_not_slow_a_trip() {
    let half_failing = [Step::fail(Kind::ServerError), Step::ok(1)].into_iter().cycle().take(64);
    for (outage, expected) in
        [(vec![Step::fail(Kind::ServerError)], 5), (half_failing.collect(), 31)]
    {
        for successes in [0, 100_000] {
            let backend = healthy();
            let (service, handle) = guard(&backend, BreakerPolicy::builder());
            for _ in 0..successes {
                call(&service).now_or_never().unwrap().unwrap();
            }
            backend.switch_to(outage.clone());
            assert_eq!(calls_until_open(&service, &handle).await, Some(expected));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn scattered_errors_never_trip_it_but_alternating_400_and_503_do() {
    let mut one_percent = vec![Step::ok(1); 99];
    one_percent.push(Step::fail(Kind::ServerError));
    let alternating = vec![Step::fail(Kind::InvalidRequest), Step::fail(Kind::Overloaded)];

    for (steps, expected) in [(one_percent, None), (alternating, Some(10))] {
        let (service, handle) = guard(&cycle(steps), BreakerPolicy::builder());
        assert_eq!(calls_until_open(&service, &handle).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn each_kind_counts_as_the_table_says() {
    use Kind::*;
    for &kind in Kind::ALL {
        let expected = match kind {
            Unreachable | Overloaded | ServerError | Timeout | Unknown => Some(5),
            RateLimited => Some(16),
            _ => None,
        };
        let (service, handle) = guard(&failing(kind), BreakerPolicy::builder());
        assert_eq!(calls_until_open(&service, &handle).await, expected, "{kind}");
    }
    let lenient = BreakerPolicy::builder().verdict(Timeout, Verdict::Neutral);
    let (service, handle) = guard(&failing(Timeout), lenient);
    assert_eq!(calls_until_open(&service, &handle).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_bad_key_opens_only_a_dedicated_backend() {
    let shared = Stack::new(Effect::Repeatable);
    for (stack, expected) in [(shared.clone(), State::Closed), (shared.dedicated(), State::Open)] {
        let layer = stack.named("model");
        assert_eq!(failure_of(&layer.layer(failing(Kind::Auth))).await.attempts(), 1);
        assert_eq!(layer.breaker().state(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn quick_failures_among_slow_answers_are_no_streak() {
    let mut steps = vec![Step::ok(1).after(secs(10)); 19];
    steps.push(Step::fail(Kind::ServerError));
    let (service, _) = guard(&cycle(steps), BreakerPolicy::builder());
    let results = arriving(&service, 100, secs(30)).await;
    assert_eq!(answered(&results), 2_850);
}

#[tokio::test(start_paused = true)]
async fn the_cooldown_grows_with_each_failed_probe_up_to_its_cap() {
    let policy = BreakerPolicy::builder().failures_in_a_row(1).max_cooldown(secs(100));
    let (service, handle) = guard(&failing(Kind::ServerError), policy);
    for cooldown in [30, 60, 100, 100].map(secs) {
        assert_eq!(failure_of(&service).await.kind(), Kind::ServerError);
        assert_eq!(handle.retry_after(), Some(cooldown));
        assert_eq!(failure_of(&service).await.retry_after(), Some(cooldown));
        advance(cooldown).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_forced_breaker_sends_nothing_until_it_is_reset() {
    let plain = BreakerLayer::new("backend");
    for layer in [plain, BreakerLayer::new("hosts").keyed(10, u32::to_string)] {
        let backend = healthy();
        let service = layer.layer(backend.clone());
        layer.handle().force_open();
        advance(secs(3_600)).await;
        assert_eq!(failure_of(&service).await.kind(), Kind::CircuitOpen);
        layer.handle().reset();
        call(&service).await.unwrap();
        assert_eq!(backend.calls(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn one_dead_host_among_200_takes_neither_calls_nor_retries_from_the_others() {
    let mut seen = std::collections::HashSet::new();
    let hosts = Script::from_fn(move |host: &u32| match *host == 0 || seen.insert(*host) {
        true => Step::fail(Kind::Unreachable),
        false => Step::ok(*host),
    });
    let fetch =
        Stack::new(Effect::Repeatable).keyed(1_000, u32::to_string).named("web").layer(hosts);

    let requests = std::iter::repeat_n(0, 50).chain(1..200);
    let results = join_all(requests.map(|host| fetch.clone().oneshot(host))).await;
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 199);
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_keys_is_bounded_and_an_open_breaker_survives_it() {
    // The flood is healthy, or has some history, or opens every breaker that it touches.
    for flood in [Step::ok(1), Step::fail(Kind::RateLimited), Step::fail(Kind::ServerError)] {
        let policy = BreakerPolicy::builder().failures_in_a_row(1).build().unwrap();
        let layer = BreakerLayer::new("web").policy(policy).keyed(1_000, u32::to_string);
        let backend: Numbers = Script::new([Step::fail(Kind::ServerError), flood]);
        let service = layer.layer(backend.clone());

        for key in 0..=100_000 {
            _ = service.clone().oneshot(key).now_or_never().unwrap();
        }
        assert_eq!(backend.calls(), 100_001);
        assert!(layer.handle().keys().len() <= 1_000);
        assert_eq!(failure_of(&service).await.kind(), Kind::CircuitOpen);
    }
}

#[test]
fn nonsense_settings_are_refused_by_name() {
    let builder = BreakerPolicy::builder;
    for (builder, setting) in [
        (builder().failures_in_a_row(0), "failures_in_a_row"),
        (builder().failure_rate(0, 10), "failure_rate"),
        (builder().failure_rate(11, 10), "failure_rate"),
        (builder().failure_rate(10, 129), "failure_rate"),
        (builder().cooldown(Duration::ZERO), "cooldown"),
        (builder().max_cooldown(secs(1)), "max_cooldown"),
        (builder().successes_to_close(0), "successes_to_close"),
        (builder().probe_timeout(Duration::ZERO), "probe_timeout"),
    ] {
        assert_eq!(builder.build().unwrap_err().setting(), setting);
    }
}
