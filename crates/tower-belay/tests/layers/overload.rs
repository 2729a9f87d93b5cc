//! A backend that has too little room: a pace after 429s, and a window after overload.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::future::join_all;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, service_fn};
use tower_belay::{
    AdmissionPolicy, Attempt, BalanceLayer, FallbackLayer, Meter, Run, Settlement, Stop, Usage,
};

use crate::*;

/// Takes `rate` requests a second, and rejects the rest with no hint.
fn limited_to(rate: f64) -> Numbers {
    let (mut allowance, mut last) = (2.0, Instant::now());
    Script::from_fn(move |_| {
        allowance = f64::min(
            2.0,
            allowance + std::mem::replace(&mut last, Instant::now()).elapsed().as_secs_f64() * rate,
        );
        if allowance < 1.0 {
            return Step::fail(Kind::RateLimited).after(secs(1) / 20);
        }
        allowance -= 1.0;
        usual()
    })
}

#[tokio::test(start_paused = true)]
async fn a_batch_finds_a_limit_that_gives_no_hints_and_uses_nearly_all_of_it() {
    let backend = limited_to(5.0);
    let model = llm().named("model").layer(backend.clone());
    let worker = async |_| {
        for _ in 0..50 {
            call(&model).await.unwrap();
        }
    };
    let (took, _) = timed(join_all((0..60).map(worker))).await;
    assert!(took < 640.0 && backend.calls() < 3_300, "{took} s, {} requests", backend.calls());
}

#[tokio::test(start_paused = true)]
async fn one_hinted_throttle_holds_back_only_its_own_call() {
    let backend = Script::new([Step::fail(throttle(secs(20))), usual()]);
    let results = arriving(&llm().named("model").layer(backend), 5, secs(30)).await;
    assert!(results[0].1 >= secs(24) && results[1..].iter().all(|(_, took)| *took < secs(5)));
    assert_eq!(answered(&results), 150);
}

#[tokio::test(start_paused = true)]
async fn the_rejections_of_large_requests_say_nothing_of_the_small_ones() {
    for (tokens, is_paused) in [(600, false), (300, true)] {
        let meter =
            Meter::tokens(|tokens: &u32| Usage::new((*tokens).into(), 0), |_| None).optional();
        let layer = llm().meter(meter).retry(RetryPolicy::never()).named("model");
        let model = layer.layer(Script::from_fn(|tokens: &u32| match tokens {
            100 => Step::ok(1),
            _ => Step::fail(throttle(secs(30))),
        }));
        for request in [100, tokens, tokens, tokens, tokens, tokens] {
            _ = model.clone().oneshot(request).await;
        }
        assert_eq!(layer.breaker().retry_after().is_some(), is_paused, "{tokens}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_two_minutes_for_room_and_ten_if_its_deadline_allows() {
    for (deadline, seconds) in [(None, 120.0..135.0), (Some(5_000), 600.0..625.0)] {
        let model = llm().named("model").layer(limited_to(1.0));
        let run = deadline
            .into_iter()
            .fold(Run::builder(), |run, it| run.max_time(secs(it)))
            .build()
            .unwrap();
        let (took, results) = timed(run.scope(join_all((0..900).map(|_| call(&model))))).await;
        let refusals = Vec::from_iter(results.iter().filter_map(|it| it.as_ref().err()));
        assert!(seconds.contains(&took) && refusals.len() > 200, "{took} s, {}", refusals.len());
        for refusal in refusals {
            assert_eq!(
                (refusal.kind(), refusal.stop()),
                (Kind::RateLimited, Some(Stop::WaitTooLong))
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn what_does_not_fit_goes_to_the_backup_without_waiting() {
    let (primary, backup) = (limited_to(5.0), Numbers::new([usual()]));
    let chain = FallbackLayer::new(Effect::Repeatable, "a").then("b", backup.clone());
    let results =
        arriving(&chain.layer(llm().named("a").layer(primary.clone())), 10, secs(300)).await;
    let mut times = Vec::from_iter(results.iter().map(|it| it.1));
    times.sort();
    assert!(
        backup.calls() < 1_650 && primary.calls() < 1_700,
        "{} {}",
        backup.calls(),
        primary.calls()
    );
    assert!((4_150..4_300).contains(&times[2_700].as_millis()), "{:?}", times[2_700]);
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_not_started_so_late_that_its_deadline_would_cut_it() {
    let backend = limited_to(1.0);
    let streams = service_fn(move |number| {
        let head = backend.clone().oneshot(number);
        async { head.await.map(|_| Settlement::defer()) }
    });
    let model = Stack::llm(Effect::Repeatable).named("model").layer(streams);
    let reader = service_fn(move |number| {
        let (head, run) =
            (model.clone().oneshot(number), Run::builder().max_time(secs(40)).build().unwrap());
        let read = async move {
            let stream = run.scope(head).await?;
            sleep(secs(10)).await;
            stream.succeed(None);
            Ok(())
        };
        async move { timeout(secs(40), read).await.unwrap_or_else(|_| Err(Failure::new(Kind::Timeout))) }
    });
    let answered = answered(&arriving(&reader, 2, secs(300)).await);
    assert!(answered > 285, "{answered}");
}

#[tokio::test(start_paused = true)]
async fn a_window_forms_on_overload_and_hung_attempts_do_not_keep_it_full() {
    let (busy, sent, start) =
        (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)), Instant::now());
    let requests = sent.clone();
    let backend = service_fn(move |_: u32| {
        let (busy, _) = (busy.clone(), sent.fetch_add(1, Relaxed));
        async move {
            if (100..110).contains(&start.elapsed().as_secs()) {
                std::future::pending().await
            } else if busy.load(Relaxed) >= 20 {
                return Err(Failure::new(Kind::Overloaded));
            }
            busy.fetch_add(1, Relaxed);
            sleep(secs(4)).await;
            Ok(busy.fetch_sub(1, Relaxed) as u32)
        }
    });
    let results = arriving(&llm().rivals(false).named("model").layer(backend), 6, secs(200)).await;
    assert_eq!(lost_from(0, &results), [""; 0]);
    assert!(requests.load(Relaxed) < 1_350, "{}", requests.load(Relaxed));
}

/// Works on 64 at once, five times as slowly for two minutes. After a minute a gateway fails a
/// request, which is still worked on.
#[tokio::test(start_paused = true)]
async fn an_overload_is_not_kept_going_by_retries() {
    let (slots, start) = (Arc::new(Semaphore::new(64)), Instant::now());
    let backend = service_fn(move |_: u32| {
        let slots = slots.clone();
        let work = tokio::spawn(async move {
            let _slot = slots.acquire().await;
            sleep(secs(if (100..220).contains(&start.elapsed().as_secs()) { 20 } else { 4 })).await;
        });
        async {
            timeout(secs(60), work).await.map(|_| 1).map_err(|_| Failure::new(Kind::ServerError))
        }
    });
    let results = arriving(&llm().named("model").layer(backend), 14, secs(700)).await;
    assert_eq!(answered(&results[14 * 350..]), 14 * 350);
}

#[tokio::test(start_paused = true)]
async fn requests_that_fail_late_again_and_again_are_seldom_repeated() {
    let backend = Script::from_fn(|number: &u32| match number % 50 {
        49 if *number > 500 => Step::fail(Kind::ServerError).after(secs(60)),
        _ => usual(),
    });
    arriving(&llm().rivals(false).named("model").layer(backend.clone()), 1, secs(5_000)).await;
    assert!((5_008..5_016).contains(&backend.calls()), "{}", backend.calls());
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_stops_polling_does_not_hold_up_the_line() {
    let (layer, backend) = (llm().named("model"), healthy());
    let model = layer.layer(backend);
    layer.breaker().pause_for(secs(2));
    let mut stalled = std::pin::pin!(call(&model));
    assert!(timeout(secs(19) / 10, &mut stalled).await.is_err());
    let (took, answer) = timed(call(&model)).await;
    assert!(answer.is_ok() && (0.6..1.2).contains(&took), "{took}");
}

#[tokio::test(start_paused = true)]
async fn a_slow_pace_ends_within_two_minutes_of_its_limit_and_loses_no_call_unsent() {
    let (start, limited) = (Instant::now(), limited_to(0.3));
    let backend = service_fn(move |number| match start.elapsed().as_secs() {
        100..220 => limited.clone().oneshot(number),
        _ => Numbers::new([usual()]).oneshot(number),
    });
    let model = llm().named("model").layer(backend);
    let in_a_run = service_fn(move |number| {
        Run::builder().max_time(secs(30)).build().unwrap().scope(model.clone().oneshot(number))
    });
    let results = arriving(&in_a_run, 4, secs(400)).await;
    assert_eq!(lost_from(4 * 220, &results), [""; 0]);
    assert!(results[4 * 300..].iter().all(|(_, took)| *took < secs(5)));
}

#[tokio::test(start_paused = true)]
async fn a_pool_of_slow_models_recovers_from_a_moment_of_overload() {
    let member = |name| {
        let answer = Step::ok(1).after(secs(60));
        (llm().named(name), down_during(200..215, Step::fail(Kind::Overloaded), answer))
    };
    let pool =
        llm().pool("pool", BalanceLayer::new(Effect::Repeatable)).layer(["a", "b"].map(member));
    let results = arriving(&pool, 1, secs(600)).await;
    assert_eq!(lost_from(0, &results), [""; 0]);
    assert!(results[450..].iter().all(|(_, took)| *took < secs(61)));
}

#[tokio::test(start_paused = true)]
async fn new_calls_probe_a_pause_ever_more_seldom_and_end_it_if_they_are_accepted() {
    let is_bad = |number: &u32| (100..108).contains(number);
    let some = Script::from_fn(
        move |it| if is_bad(it) { Step::fail(throttle(secs(60))) } else { usual() },
    );
    let results = arriving(&llm().named("model").layer(some), 5, secs(60)).await;
    assert!(
        (0..)
            .zip(results)
            .all(|(number, (it, took))| is_bad(&number) || (it.is_ok() && took < secs(25)))
    );

    let start = Instant::now();
    let all = Script::from_fn(move |_: &u32| match secs(60).checked_sub(start.elapsed()) {
        Some(left) => Step::fail(throttle(left)),
        None => usual(),
    });
    assert_eq!(
        answered(&arriving(&llm().named("model").layer(all.clone()), 5, secs(60)).await),
        300
    );
    assert_eq!(all.times().iter().filter(|it| **it < secs(60)).count(), 5 + 6);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_never_fits_waits_ever_longer_and_gives_up_within_two_minutes() {
    let backend = Script::from_fn(
        |it: &u32| if *it == 999 { Step::fail(Kind::RateLimited) } else { usual() },
    );
    let backoff = Backoff::exponential(secs(1), secs(1)).jitter(Jitter::None);
    let model = llm()
        .retry(RetryPolicy::builder().backoff(backoff).build().unwrap())
        .named("model")
        .layer(backend);
    call(&model).await.unwrap();
    let (_, (took, failure)) =
        tokio::join!(arriving(&model, 3, secs(200)), timed(model.clone().oneshot(999)));
    assert_eq!(
        (took, failure.unwrap_err().attempts()),
        (1.0 + 1.0 + 1.0 + 2.0 + 4.0 + 8.0 + 16.0 + 32.0, 9)
    );
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_one_second_for_its_turn_before_it_goes_to_the_backup() {
    for (a_minute, spilled) in [(67, 0), (55, 1)] {
        let paced = AdmissionPolicy::builder().requests_per_minute(a_minute).build().unwrap();
        let (primary, backup) =
            (llm().admission(paced).named("primary").layer(healthy()), healthy());
        let chain = FallbackLayer::new(Effect::Repeatable, "primary")
            .then("backup", backup.clone())
            .layer(primary);
        join_all([call(&chain), call(&chain)]).await;
        assert_eq!(backup.calls(), spilled);
    }
}

#[tokio::test(start_paused = true)]
async fn attempts_that_hang_after_an_overload_do_not_keep_its_window_shut() {
    let start = Instant::now();
    let backend = Script::from_fn(move |_: &u32| match start.elapsed().as_secs() {
        100..140 => Step::fail(Kind::ServerError).after(secs(20)),
        140..175 => Step::hang(),
        _ => usual(),
    });
    let results = arriving(&llm().rivals(false).named("model").layer(backend), 1, secs(500)).await;
    assert_eq!(lost_from(250, &results), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn late_failures_go_on_being_retried_while_most_retries_are_answered() {
    let backend = Script::from_fn(|number: &u32| {
        let attempt = Attempt::current().number();
        let fails =
            (attempt == 1 && number.is_multiple_of(10)) || (attempt == 2 && number % 50 == 40);
        if fails { Step::fail(Kind::ServerError).after(secs(60)) } else { usual() }
    });
    let results = arriving(&llm().rivals(false).named("model").layer(backend), 1, secs(900)).await;
    assert_eq!(lost_from(0, &results), [""; 0]);
}
