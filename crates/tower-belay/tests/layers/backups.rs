//! The standard stack in a fallback chain.

use tokio::time::Instant;
use tower::util::BoxCloneSyncService;
use tower::{Layer, service_fn};
use tower_belay::breaker::{BreakerHandle, State};
use tower_belay::{
    Effect, FallbackLayer, Limit, Meter, Outcome, Price, Run, Stack, TimeoutLayer, Usage,
};

use crate::*;

type Chain = BoxCloneSyncService<u32, Outcome<u32>, Failure>;

fn chain(
    stack: &Stack<u32, u32>,
    effect: Effect,
    primary: &Numbers,
    backup: &Numbers,
) -> (Chain, BreakerHandle) {
    let first = stack.named("primary");
    let fallback = FallbackLayer::new(effect, "primary");
    let fallback = fallback.then("backup", stack.named("backup").layer(backup.clone()));
    (Chain::new(fallback.layer(first.layer(primary.clone()))), first.breaker())
}

fn models(primary: &Numbers, backup: &Numbers) -> (Chain, BreakerHandle) {
    chain(&llm(), Effect::Repeatable, primary, backup)
}

fn taking(seconds: u64) -> Numbers {
    Script::new([Step::ok(1).after(secs(seconds))])
}

#[tokio::test(start_paused = true)]
async fn the_presets_count_calls_and_their_cooldown_grows_with_the_outage() {
    for (stack, calls) in
        [(Stack::search(Effect::Repeatable), 3), (Stack::llm(Effect::Repeatable), 5)]
    {
        let primary = failing(Kind::ServerError);
        let (service, breaker) = chain(&stack, Effect::Repeatable, &primary, &healthy());
        for _ in 0..calls {
            assert_eq!(breaker.state(), State::Closed);
            call(&service).await.unwrap();
        }
        assert_eq!(breaker.state(), State::Open);
        let opened = Instant::now();
        for (age, gap) in [(18.0, 3.0), (60.0, 5.0), (200.0, 10.0), (900.0, 15.0)] {
            let sent = loop {
                let (before, _) = (primary.calls(), tokio::time::sleep(secs(1) / 10).await);
                let is_old_enough = opened.elapsed().as_secs_f32() >= age;
                call(&service).await.unwrap();
                if is_old_enough && primary.calls() > before {
                    break opened.elapsed();
                }
            };
            let cooldown = breaker.retry_after().unwrap().as_secs_f32();
            assert!((cooldown / gap - 1.0).abs() < 0.3, "{cooldown} s after {sent:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn when_the_backup_is_down_too_the_primary_is_treated_as_the_last() {
    let primary = down_during(0..120, Step::fail(Kind::Overloaded), Step::ok(1).after(secs(10)));
    let (service, _) = models(&primary, &failing(Kind::Unreachable));
    let results = arriving(&service, 20, secs(180)).await;
    assert_eq!(lost_from(20 * 123, &results), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_throttled_primary_keeps_a_call_for_three_seconds_at_most() {
    for hint in [1, 2, 20] {
        let (service, _) = models(&failing(throttle(secs(hint))), &taking(1));
        let results = arriving(&service, 5, secs(60)).await;
        assert!(
            results.iter().all(|(result, took)| result.is_ok() && *took <= secs(4) + secs(1) / 100)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_wait_beside_a_backup_is_a_setting_and_is_made_after_all_if_the_backup_fails() {
    let patient = RetryPolicy::builder().max_wait_with_backup(secs(60)).build().unwrap();
    for (policy, backup, backup_calls) in
        [(patient, healthy(), 0), (RetryPolicy::default(), failing(Kind::Auth), 1)]
    {
        let primary = Script::new([Step::fail(throttle(secs(20))), Step::ok(1)]);
        let stack = Stack::llm(Effect::Repeatable).retry(policy);
        let (service, _) = chain(&stack, Effect::Repeatable, &primary, &backup);
        assert_eq!(call(&service).await.unwrap().provenance.source(), "primary");
        assert_eq!((primary.times()[1] >= secs(20), backup.calls()), (true, backup_calls));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hung_primary_does_not_use_up_a_deadline_that_is_shorter_than_its_timeout() {
    let in_a_run = |chain: Chain| {
        Chain::new(service_fn(move |number| {
            let run = Run::builder().max_time(secs(30)).build().unwrap();
            run.scope(chain.clone().oneshot(number))
        }))
    };
    let in_a_timeout = |chain| Chain::new(TimeoutLayer::new(secs(30)).layer(chain));
    for bound in [&in_a_run as &dyn Fn(Chain) -> Chain, &in_a_timeout] {
        let primary = Script::new([Step::hang()]);
        let (service, breaker) = models(&primary, &taking(1));
        let results = arriving(&bound(service), 1, secs(100)).await;
        assert_eq!((answered(&results), primary.in_flight()), (100, 0));
        assert!(breaker.state() != State::Closed && primary.calls() < 50, "{}", primary.calls());
    }
}

#[tokio::test(start_paused = true)]
async fn a_primary_that_is_only_slow_is_not_cut_off_for_the_backups_sake() {
    let (backup, start) = (taking(25), Instant::now());
    let (service, _) = models(&taking(25), &backup);
    let run = Run::builder().max_time(secs(30)).build().unwrap();
    assert_eq!(run.scope(call(&service)).await.unwrap().provenance.source(), "primary");
    assert_eq!(
        (start.elapsed(), backup.times(), backup.in_flight()),
        (secs(25), vec![secs(72) / 5], 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_side_effect_is_never_raced_but_its_lost_deadlines_open_the_breaker() {
    let (primary, backup) = (Script::new([Step::hang()]), healthy());
    let (service, _) = chain(&Stack::llm(Effect::Once), Effect::Once, &primary, &backup);
    let in_a_run = || Run::builder().max_time(secs(5)).build().unwrap().scope(call(&service));
    for _ in 0..4 {
        assert!(in_a_run().await.unwrap_err().is_in_doubt());
    }
    for _ in 0..14 {
        assert_eq!(in_a_run().await.unwrap().provenance.source(), "backup");
        tokio::time::advance(secs(1)).await;
    }
    assert_eq!((primary.calls(), backup.calls()), (4, 14));
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_is_too_dear_gives_way_to_a_free_one() {
    let priced = |name, price| {
        let meter = Meter::tokens(|_| Usage::new(5, 5), |_| None).price(price);
        Stack::llm(Effect::Repeatable).meter(meter).named(name).layer(healthy())
    };
    let fallback = FallbackLayer::new(Effect::Repeatable, "paid");
    let service = fallback
        .then("free", priced("free", Price::FREE))
        .layer(priced("paid", Price::per_call(9)));

    let run = Run::builder().max_money(5).max_tokens(10).build().unwrap();
    assert_eq!(run.scope(call(&service)).await.unwrap().provenance.source(), "free");
    assert_eq!(run.scope(failure_of(&service)).await.limit(), Some(Limit::Tokens));
}

#[tokio::test(start_paused = true)]
async fn a_buffer_does_not_hide_the_backup_from_an_adaptive_breaker() {
    let policy = BreakerPolicy::builder().adaptive().build().unwrap();
    let (primary, breaker) =
        (failing(Kind::ServerError), tower_belay::BreakerLayer::new("a").policy(policy));
    let buffered = tower::buffer::Buffer::new(breaker.layer(primary.clone()), 8);
    let service = FallbackLayer::new(Effect::Repeatable, "a").then("b", healthy()).layer(buffered);
    for _ in 0..20 {
        call(&service).await.unwrap();
    }
    assert_eq!(primary.calls(), 5);
}
