//! Calls wait out a short outage in a line, while one probes.

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_belay::{BalanceLayer, FallbackLayer, Run, Stop};

use crate::*;

fn down() -> Step<u32> {
    Step::fail(Kind::ServerError).after(secs(1) / 20)
}

#[tokio::test(start_paused = true)]
async fn no_call_is_lost_to_a_short_outage_and_the_backend_gets_only_probes() {
    let backend = down_during(30..85, down(), usual());
    let results = arriving(&llm().named("model").layer(backend.clone()), 20, secs(120)).await;
    assert_eq!(answered(&results), results.len());
    let sent_in =
        |from, to| backend.times().iter().filter(|it| (secs(from)..secs(to)).contains(it)).count();
    assert!(
        (9..14).contains(&sent_in(31, 34)) && sent_in(65, 85) == 8,
        "{} {}",
        sent_in(31, 34),
        sent_in(65, 85)
    );
    assert!(results.iter().all(|(_, took)| *took < secs(55 + 5 + 4 + 1)));
}

#[tokio::test(start_paused = true)]
async fn how_long_a_call_waits_depends_on_the_preset_its_deadline_and_the_settings() {
    let patience =
        |wait| BreakerPolicy::builder().adaptive().max_outage_wait(secs(wait)).build().unwrap();
    let attempts = RetryPolicy::builder().attempts(3).build().unwrap();
    for (stack, deadline, seconds) in [
        (llm(), None, 60.0..72.0),
        (llm(), Some(1_000), 300.0..312.0),
        (llm(), Some(100), 90.0..97.0),
        (Stack::new(Effect::Repeatable), None, 5.0..12.0),
        (llm().breaker(patience(20)), Some(1_000), 20.0..32.0),
        (llm().retry(attempts), None, 0.0..20.0),
    ] {
        let (model, backend) = taught(&stack, 1).await;
        backend.switch_to([down()]);
        let run = deadline
            .into_iter()
            .fold(Run::builder(), |run, it| run.max_time(secs(it)))
            .build()
            .unwrap();
        let (took, failures) = timed(run.scope(join_all((0..8).map(|_| failure_of(&model))))).await;
        assert!(seconds.contains(&took), "{took} s, not {seconds:?}");
        assert!(failures.iter().all(|it| it.kind() == Kind::ServerError), "{failures:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_agent_rides_out_an_outage_too() {
    let (model, backend) = taught(&llm(), 1).await;
    backend.switch_to([down()]);
    let back = async { (sleep(secs(45)).await, backend.switch_to([usual()])) };
    let ((took, answer), _) = tokio::join!(timed(call(&model)), back);
    assert!(
        answer.is_ok() && took <= 45.0 + 5.0 + 4.1 && backend.calls() < 28,
        "{took} {}",
        backend.calls()
    );
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_has_never_answered_or_is_long_dead_fails_at_once() {
    let (unknown, backend) = taught(&llm(), 0).await;
    backend.switch_to([down()]);
    let (took, failure) = timed(failure_of(&unknown)).await;
    assert!(took < 3.2 && failure.stop() == Some(Stop::AttemptsUsed) && failure.is_outage());

    for (rate, probes) in [(1, 9..12), (100, 95..102)] {
        let backend = down_during(10..5_000, down(), usual());
        let results = arriving(&llm().named("model").layer(backend.clone()), rate, secs(560)).await;
        assert!(
            results[rate as usize * 75..]
                .iter()
                .all(|(result, took)| result.is_err() && *took < secs(3))
        );
        let sent = backend.times().iter().filter(|it| (secs(460)..secs(560)).contains(it)).count();
        assert!(probes.contains(&sent), "{sent}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_default_answer_is_somewhere_else_to_go() {
    let (model, backend) = taught(&llm(), 1).await;
    backend.switch_to([down()]);
    let chain = FallbackLayer::new(Effect::Repeatable, "model").or_default(|_, _| 0).layer(model);
    let results = arriving(&chain, 2, secs(30)).await;
    assert!(results.iter().all(|(result, took)| result.is_ok() && *took < secs(4)));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_always_fails_beside_others_gets_five_attempts_and_holds_nobody() {
    let backend = Script::from_fn(|number: &u32| if *number == 50 { down() } else { usual() });
    let results = arriving(&llm().named("model").layer(backend), 10, secs(30)).await;
    assert_eq!((answered(&results), results[50].0.as_ref().unwrap_err().attempts()), (299, 5));
    assert!(
        results.iter().all(|(result, took)| result.is_err() || *took < secs(4) + secs(1) / 100)
    );
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_often_fails_needs_a_longer_streak() {
    for (one_in, failures) in [(1_000, 5), (4, 7), (2, 13)] {
        let (layer, backend) = (Stack::new(Effect::Once).named("tool"), healthy());
        let tool = layer.layer(backend.clone());
        for number in 1..=600 {
            backend.switch_to([if number % one_in == 1 { down() } else { Step::ok(1) }]);
            _ = call(&tool).await;
        }
        backend.switch_to([down()]);
        while layer.breaker().retry_after().is_none() {
            failure_of(&tool).await;
        }
        assert_eq!(backend.calls() - 600, failures, "one in {one_in}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_second_bad_key_within_ten_minutes_counts_like_any_failure() {
    for (minutes, opens) in [(9, false), (11, true)] {
        let (layer, backend) = (llm().dedicated().named("model"), failing(Kind::Auth));
        let model = layer.layer(backend.clone());
        failure_of(&model).await;
        sleep(secs(60 * minutes)).await;
        backend.switch_to([Step::ok(1), Step::ok(1), Step::fail(Kind::Auth)]);
        for _ in 0..3 {
            _ = call(&model).await;
        }
        assert_eq!(layer.breaker().retry_after().is_some(), opens);
    }
}

#[tokio::test(start_paused = true)]
async fn another_nodes_advice_never_refuses_a_call_that_has_nowhere_else_to_go() {
    let (layer, backend) = (llm().named("model"), healthy());
    let model = layer.layer(backend.clone());
    let chain = FallbackLayer::new(Effect::Repeatable, "model")
        .then("backup", healthy())
        .layer(model.clone());
    layer.breaker().open_for(secs(12));
    assert_eq!(call(&chain).await.unwrap().provenance.source(), "backup");
    assert_eq!((timed(call(&model)).await.0, backend.calls()), (0.0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_waits_for_one_member_of_a_pool_is_not_woken_for_a_dead_one() {
    let start = Instant::now();
    let throttled = Script::from_fn(move |_: &u32| match start.elapsed().as_secs() {
        10..50 => Step::fail(throttle(secs(50).saturating_sub(start.elapsed()))),
        _ => Step::ok(1),
    });
    let members = [("dead", down_during(5..500, down(), Step::ok(1))), ("busy", throttled)];
    let log = Log::default();
    let stack = llm().events(log.events());
    let pool = stack
        .pool("pool", BalanceLayer::new(Effect::Repeatable))
        .layer(members.map(|(name, it)| (stack.named(name), it)));
    assert_eq!(answered(&arriving(&pool, 2, secs(60)).await), 120);
    assert!(log.count(What::Spilled) < 1_000, "{}", log.count(What::Spilled));
}

#[tokio::test(start_paused = true)]
async fn a_backup_that_fails_refuses_or_hangs_does_not_make_a_short_outage_fatal() {
    let unreachable = Failure::new(Kind::Unreachable).with_delivery(tower_belay::Delivery::NotSent);
    let kinds = [Kind::Auth, Kind::InvalidRequest, Kind::ContextOverflow].map(Failure::from);
    let failing = kinds.into_iter().chain([unreachable]).map(|it| (Step::fail(it), 6.0..20.0));
    for (step, seconds) in failing.chain([(Step::hang(), 34.0..38.0)]) {
        let (model, backend) = taught(&llm(), 1).await;
        backend.switch_to([down()]);
        let backup = llm().named("backup").layer(Numbers::new([step]));
        let chain =
            FallbackLayer::new(Effect::Repeatable, "model").then("backup", backup).layer(model);
        let back = async { (sleep(secs(6)).await, backend.switch_to([usual()])) };
        let ((took, outcome), _) = tokio::join!(timed(call(&chain)), back);
        assert_eq!(outcome.unwrap().provenance.source(), "model");
        assert!(seconds.contains(&took), "{took}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedged_call_also_leaves_a_silent_backup_for_the_primary() {
    for hedge in [tower_belay::Hedge::Auto, tower_belay::Hedge::After(secs(10))] {
        let (model, backend) = taught(&llm(), 1).await;
        backend.switch_to([down()]);
        let backup = llm().named("backup").layer(Numbers::new([Step::hang()]));
        let chain = FallbackLayer::new(Effect::Repeatable, "model").then("backup", backup);
        let chain = chain.hedge(hedge).layer(model);
        let back = async { (sleep(secs(6)).await, backend.switch_to([usual()])) };
        let ((took, outcome), _) = tokio::join!(timed(call(&chain)), back);
        assert_eq!(outcome.unwrap().provenance.source(), "model");
        assert!((34.0..38.0).contains(&took), "{took} with {hedge:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn silent_backups_do_not_keep_calls_from_a_primary_that_is_back_after_a_long_outage() {
    for (hedge, backups) in [(None, 1), (Some(tower_belay::Hedge::Auto), 2)] {
        let model = llm().named("model").layer(down_during(200..400, down(), usual()));
        let silent = |name: String| llm().named(name).layer(Numbers::new([Step::hang()]));
        let chain = (0..backups).fold(FallbackLayer::new(Effect::Repeatable, "model"), |it, at| {
            it.then(format!("backup {at}"), silent(format!("backup {at}")))
        });
        let chain = hedge.into_iter().fold(chain, FallbackLayer::hedge).layer(model);
        let results = arriving(&chain, 1, secs(500)).await;
        assert_eq!(answered(&results), 500, "{hedge:?}");
        let longest = results[400..].iter().map(|(_, took)| *took).max().unwrap();
        assert!(longest < secs(70), "{longest:?} with {hedge:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_come_back_too_late_for_their_deadlines_do_not_keep_a_primary_shut() {
    let slow = Step::ok(1).after(secs(12));
    let model = llm().named("model").layer(down_during(60..120, Step::hang(), slow));
    let backup = llm().named("backup").layer(Numbers::new([Step::hang()]));
    let chain = FallbackLayer::new(Effect::Repeatable, "model").then("backup", backup).layer(model);
    let with_a_deadline = tower::service_fn(move |number: u32| {
        let (run, chain) =
            (tower_belay::Run::builder().max_time(secs(20)).build().unwrap(), chain.clone());
        async move { run.scope(chain.oneshot(number)).await }
    });
    let results = arriving(&with_a_deadline, 1, secs(400)).await;
    assert_eq!(answered(&results[200..]), 200);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_waits_for_its_budget_keeps_no_other_from_the_backend() {
    use tower_belay::{Meter, Run, Usage};

    // Quick failures leave a probe's slot to wait in, and slow ones a narrow window.
    let slow = Step::fail(Kind::ServerError).after(secs(20));
    for (outage, failure, well_by) in [(0..150, down(), 170), (60..180, slow, 300)] {
        let meter =
            Meter::tokens(|_: &u32| Usage::new(500, 500), |_: &u32| Some(Usage::new(500, 500)));
        let stack = llm().meter(meter);
        let backup = stack.named("backup").layer(Numbers::new([Step::hang()]));
        let model = stack.named("model").layer(down_during(outage, failure, usual()));
        let chain =
            FallbackLayer::new(Effect::Repeatable, "model").then("backup", backup).layer(model);
        let in_its_own_run = tower::service_fn(move |number: u32| {
            let run = Run::builder().max_tokens(1_500).max_time(secs(120)).build().unwrap();
            let call = chain.clone().oneshot(number);
            async move { run.scope(call).await }
        });
        let results = arriving(&in_its_own_run, 1, secs(600)).await;
        assert_eq!(answered(&results[well_by..]), 600 - well_by);
    }
}

#[tokio::test(start_paused = true)]
async fn a_crowd_of_requests_that_always_fail_does_not_keep_a_good_one_waiting() {
    let backend = Script::from_fn(|number: &u32| if *number == 0 { usual() } else { down() });
    let model = llm().named("model").layer(backend);
    call(&model).await.unwrap();
    for number in 1..=20 {
        tokio::spawn(model.clone().oneshot(number));
    }
    sleep(secs(15)).await;
    assert_eq!(timed(call(&model)).await.0, 4.0);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_outlasts_its_timeout_is_sent_three_times() {
    let (model, backend) = taught(&llm().timeout(secs(5)), 1).await;
    backend.switch_to([Step::ok(1).after(secs(6))]);
    for calls in 1..3 {
        assert_eq!(
            (failure_of(&model).await.kind(), backend.calls()),
            (Kind::Timeout, 1 + 3 * calls)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_crowd_that_comes_after_an_outage_is_not_given_defaults() {
    for quiet in [20, 600] {
        let (model, backend) = taught(&llm(), 1).await;
        let chain =
            FallbackLayer::new(Effect::Repeatable, "model").or_default(|_, _| 0).layer(model);
        for (step, value) in [(down(), 0), (usual(), 1)] {
            backend.switch_to([step]);
            let outcomes = join_all((0..20).map(|_| call(&chain))).await;
            assert!(outcomes.into_iter().all(|it| it.unwrap().value == value));
            sleep(secs(quiet)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn requests_that_keep_opening_the_breaker_among_good_ones_run_out_of_attempts() {
    for stack in [llm(), Stack::new(Effect::Repeatable)] {
        let backend =
            Script::from_fn(|number: &u32| if *number < 1_000 { usual() } else { down() });
        let model = stack.named("model").layer(backend.clone());
        let bad = async {
            sleep(secs(30)).await;
            timed(join_all((1_000..1_020).map(|number| model.clone().oneshot(number)))).await.0
        };
        let (good, took) = tokio::join!(arriving(&model, 1, secs(200)), bad);
        assert_eq!(answered(&good), 200);
        assert!(took < 30.0 && backend.calls() < 200 + 20 * 7, "{took} s, {}", backend.calls());
    }
}

#[tokio::test(start_paused = true)]
async fn the_stray_failures_of_a_burst_are_all_retried() {
    let mut sent = 0;
    let backend = Script::from_fn(move |_: &u32| {
        sent += 1;
        if sent % 7 == 0 { down() } else { usual() }
    });
    let model = llm().named("model").layer(backend);
    assert!(join_all((0..300).map(|_| call(&model))).await.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn the_timeouts_of_a_hang_that_is_over_do_not_use_the_retry_allowance() {
    let backend = down_during(60..80, Step::hang(), Step::ok(1).after(secs(1)));
    let tool = Stack::new(Effect::Repeatable).named("tool").layer(backend);
    assert_eq!(lost_from(0, &arriving(&tool, 5, secs(120)).await), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn short_outages_that_come_sooner_than_a_slow_answer_are_each_waited_out() {
    let start = Instant::now();
    let backend = Script::from_fn(move |_: &u32| match start.elapsed().as_secs() {
        time if time > 100 && time % 60 >= 50 => down(),
        _ => Step::ok(1).after(secs(90)),
    });
    let results = arriving(&llm().named("model").layer(backend), 1, secs(600)).await;
    assert_eq!(lost_from(0, &results), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn the_bad_requests_of_a_burst_are_not_taken_for_an_outage_of_a_pool() {
    let slowly = Step::fail(Kind::ServerError).after(secs(1) / 5);
    let backend =
        Script::from_fn(move |it: &u32| if it % 20 == 7 { slowly.clone() } else { usual() });
    let members = ["a", "b"].map(|name| (llm().named(name), backend.clone()));
    let pool = llm().pool("pool", BalanceLayer::new(Effect::Repeatable)).layer(members);
    join_all([call(&pool), call(&pool)]).await;
    join_all((0..40).map(|number| pool.clone().oneshot(number))).await;
    assert!(backend.calls() <= 2 + 38 + 2 * 10, "{}", backend.calls());
}

#[tokio::test(start_paused = true)]
async fn a_lost_connection_to_a_model_that_answers_others_is_retried_at_once() {
    let mut sent = 0;
    let backend = Script::from_fn(move |_: &u32| {
        sent += 1;
        if sent % 10 == 0 { Step::fail(Kind::Unreachable) } else { Step::ok(1) }
    });
    let results = arriving(&llm().named("model").layer(backend), 1, secs(100)).await;
    assert!(results.iter().all(|(result, took)| result.is_ok() && *took <= secs(1) / 45));
}
