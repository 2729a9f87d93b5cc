//! An overdue attempt gets a rival and keeps running, and a slow backend loses its calls to others.

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower::util::BoxCloneSyncService;
use tower::{Layer, service_fn};
use tower_belay::{Attempt, BalanceLayer, FallbackLayer, Hedge, Limit, Meter, Outcome, Run, Usage};

use crate::*;

fn beside<S>(primary: S, backup: &Numbers) -> BoxCloneSyncService<u32, Outcome<u32>, Failure>
where
    S: Service<u32, Response = u32, Error = Failure, Future: Send> + Clone + Send + Sync + 'static,
{
    let chain = FallbackLayer::new(Effect::Repeatable, "primary");
    BoxCloneSyncService::new(
        chain.then("backup", llm().named("backup").layer(backup.clone())).layer(primary),
    )
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_takes_nine_minutes_arrives_from_one_request() {
    let backend: Numbers = Script::new([Step::ok(1).after(secs(540))]);
    let (took, answer) = timed(call(&llm().named("model").layer(backend.clone()))).await;
    assert_eq!((took, answer.unwrap(), backend.calls()), (540.0, 1, 1));
}

#[tokio::test(start_paused = true)]
async fn alone_a_rival_waits_for_a_newer_answer_or_for_ten_times_the_usual_time() {
    for (is_overtaken, seconds) in [(true, 5.2 + 4.0), (false, 40.0 + 4.0)] {
        let log = Log::default();
        let (model, backend) = taught(&llm().events(log.events()), 20).await;
        backend.switch_to([Step::hang(), usual()]);
        let newer = async { is_overtaken && call(&model).await.is_ok() };
        let ((took, answer), _) = tokio::join!(biased; timed(call(&model)), newer);
        assert_eq!((took, answer.unwrap(), backend.in_flight()), (seconds, 1, 0));
        assert_eq!((log.count(What::Hedged), log.count(What::AttemptCancelled)), (1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_attempt_keeps_running_and_a_call_has_two_rivals_at_most() {
    let (model, backend) = taught(&llm(), 20).await;
    backend.switch_to([Step::ok(2).after(secs(500)), Step::hang()]);
    assert_eq!((call(&model).await.unwrap(), backend.calls(), backend.in_flight()), (2, 20 + 3, 0));
}

#[tokio::test(start_paused = true)]
async fn there_is_no_rival_for_an_effect_or_a_tool_or_when_they_are_turned_off() {
    let tool = Stack::new(Effect::Repeatable).timeout(secs(600));
    let keyed = Stack::llm(Effect::keyed("k"));
    for (stack, rivals) in [
        (Stack::llm(Effect::Once), 0),
        (keyed, 0),
        (llm().rivals(false), 0),
        (tool.clone(), 0),
        (tool.rivals(true), 1),
    ] {
        let (model, backend) = taught(&stack, 20).await;
        backend.switch_to([Step::ok(1).after(secs(100)), usual()]);
        call(&model).await.unwrap();
        assert_eq!(backend.calls(), 21 + rivals);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rival_is_charged_and_is_not_sent_if_the_budget_cannot_pay_for_it() {
    for (limit, took, spent) in [(1_000, 44.0, 200), (150, 100.0, 100)] {
        let meter = Meter::tokens(|_| Usage::new(100, 0), |_| Some(Usage::new(100, 0))).optional();
        let (model, backend) = taught(&llm().meter(meter), 20).await;
        backend.switch_to([Step::ok(1).after(secs(100)), usual()]);
        let run = Run::builder().max_tokens(limit).build().unwrap();
        let (seconds, answer) = timed(run.scope(call(&model))).await;
        assert_eq!((seconds, answer.unwrap(), run.budget().spent(Limit::Tokens)), (took, 1, spent));
    }
}

#[tokio::test(start_paused = true)]
async fn beside_a_backup_an_attempt_is_overdue_a_little_past_the_slowest_usual_answer() {
    let quick = Step::ok(1).after(secs(1) / 100);
    for (answers, step, overdue) in [(19, usual(), 300.0), (20, usual(), 5.2), (20, quick, 0.5)] {
        let primary = Script::new(vec![step; answers].into_iter().chain([Step::hang()]));
        let chain = beside(llm().named("primary").layer(primary), &healthy());
        for _ in 0..answers {
            call(&chain).await.unwrap();
        }
        let (took, outcome) = timed(call(&chain)).await;
        assert_eq!((took, outcome.unwrap().provenance.source()), (overdue, "backup"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_shows_no_life_goes_to_the_backup_after_thirty_seconds() {
    let silent = service_fn(|_: u32| async {
        Attempt::current().expect_stream();
        std::future::pending::<Result<u32, Failure>>().await
    });
    let (took, outcome) =
        timed(call(&beside(llm().named("primary").layer(silent), &healthy()))).await;
    assert_eq!((took, outcome.unwrap().provenance.source()), (30.0, "backup"));
}

#[tokio::test(start_paused = true)]
async fn needless_rivals_are_about_one_in_a_hundred_and_useful_ones_one_in_ten() {
    for (long, rivals) in [(false, 300..360), (true, 25..45)] {
        let mut seen = std::collections::HashSet::new();
        let backend = Script::from_fn(move |number: &u32| {
            match (number % 7 == 6 && *number > 500, seen.insert(*number)) {
                (true, true) if !long => Step::hang(),
                (true, _) if long => Step::ok(1).after(secs(590)),
                _ => usual(),
            }
        });
        let log = Log::default();
        let model = llm().events(log.events()).named("model").layer(backend);
        assert_eq!(answered(&arriving(&model, 5, secs(600)).await), 3_000);
        assert!(rivals.contains(&log.count(What::Hedged)), "{}", log.count(What::Hedged));
    }
}

#[tokio::test(start_paused = true)]
async fn a_quiet_time_saves_up_rivals_for_a_burst_of_hangs() {
    for (answers, rivals) in [(20, 12), (2_500, 200)] {
        let log = Log::default();
        let (model, backend) = taught(&llm().events(log.events()), answers).await;
        backend.switch_to(vec![Step::hang(); 300].into_iter().chain([usual()]));
        let burst = tokio::time::timeout(secs(7), join_all((0..301).map(|_| call(&model))));
        burst.await.unwrap_err();
        assert_eq!(log.count(What::Hedged), rivals);
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_answers_of_a_crowd_do_not_make_the_rest_look_overdue() {
    let primary =
        Script::from_fn(|number: &u32| Step::ok(1).after(secs(5 + u64::from(*number) / 4)));
    let backup = healthy();
    let chain = beside(llm().named("primary").layer(primary), &backup);
    join_all((0..200).rev().map(|number| chain.clone().oneshot(number))).await;
    assert!(backup.calls() <= 4, "{}", backup.calls());
}

#[tokio::test(start_paused = true)]
async fn a_near_deadline_does_not_double_the_traffic_of_a_healthy_primary() {
    let backup: Numbers = Script::new([usual()]);
    let (primary, _) = taught(&llm(), 20).await;
    let chain = beside(primary, &backup);
    for _ in 0..500 {
        Run::builder().max_time(secs(6)).build().unwrap().scope(call(&chain)).await.unwrap();
    }
    assert!((7..=10).contains(&backup.calls()), "{}", backup.calls());
}

#[tokio::test(start_paused = true)]
async fn calls_leave_a_primary_that_hangs_never_wait_on_its_probes_and_come_back() {
    let (primary, backup) = (down_during(100..700, Step::hang(), usual()), Script::new([usual()]));
    let results =
        arriving(&beside(llm().named("primary").layer(primary.clone()), &backup), 5, secs(900))
            .await;
    let slowest = |from: usize| results[5 * from..].iter().map(|it| it.1).max().unwrap();
    assert!(slowest(0) < secs(14) && slowest(110) <= secs(4) + secs(1) / 100, "{:?}", slowest(0));
    let probes = primary.times().iter().filter(|it| (secs(110)..secs(700)).contains(it)).count();
    assert!((35..50).contains(&probes), "{probes}");
    assert!(
        results[5 * 800..].iter().all(|it| it.0.as_ref().unwrap().provenance.source() == "primary")
    );
}

#[tokio::test(start_paused = true)]
async fn a_primary_whose_requests_have_grown_longer_is_found_out_by_a_patient_probe() {
    let start = Instant::now();
    let after_a_change = |seconds| {
        Script::from_fn(move |_: &u32| {
            if start.elapsed() < secs(100) { usual() } else { Step::ok(1).after(secs(seconds)) }
        })
    };
    let chain = beside(llm().named("primary").layer(after_a_change(30)), &after_a_change(20));
    let results = arriving(&chain, 1, secs(1_000)).await;
    let from_primary = |span: std::ops::Range<usize>| {
        results[span]
            .iter()
            .filter(|it| it.0.as_ref().unwrap().provenance.source() == "primary")
            .count()
    };
    assert_eq!((from_primary(150..700), from_primary(900..1_000)), (0, 100));
}

#[tokio::test(start_paused = true)]
async fn a_pool_leaves_a_member_that_is_much_slower_than_the_rest() {
    for (seconds, share) in [(5, 900..1_001), (12, 0..150)] {
        let members = [4, 4, seconds].map(|it| Numbers::new([Step::ok(1).after(secs(it))]));
        let named =
            (0..).zip(members.clone()).map(|(number, it)| (llm().named(number.to_string()), it));
        let pool = llm().pool("pool", BalanceLayer::new(Effect::Repeatable)).layer(named);
        assert_eq!(answered(&arriving(&pool, 5, secs(600)).await), 3_000);
        sleep(secs(60)).await;
        assert!(share.contains(&members[2].calls()), "{}", members[2].calls());
    }
}

#[tokio::test(start_paused = true)]
async fn rivals_stay_within_the_attempts_that_were_set_even_under_a_fallback() {
    for (attempts, requests) in [(Some(1), 1), (Some(2), 2), (None, 3)] {
        let policy =
            attempts.into_iter().fold(RetryPolicy::builder(), |it, most| it.attempts(most));
        let (model, backend) = taught(&llm().retry(policy.build().unwrap()), 20).await;
        backend.switch_to([Step::ok(1).after(secs(500))]);
        call(&FallbackLayer::new(Effect::Repeatable, "model").layer(model)).await.unwrap();
        assert_eq!(backend.calls(), 20 + requests);
    }
}

#[tokio::test(start_paused = true)]
async fn a_few_answers_that_vary_widely_are_taken_to_have_a_long_tail() {
    for (answers, overdue) in [(200, 31.5), (400, 10.4)] {
        let times =
            (0..answers).map(|number| Step::ok(1).after(secs(if number % 5 == 4 { 8 } else { 2 })));
        let chain = beside(
            llm().named("primary").layer(Script::new(times.chain([Step::hang()]))),
            &healthy(),
        );
        for _ in 0..answers {
            call(&chain).await.unwrap();
        }
        assert_eq!(timed(call(&chain)).await.0, overdue);
    }
}

#[tokio::test(start_paused = true)]
async fn a_primary_keeps_its_calls_when_they_grow_longer_and_the_backup_does_no_better() {
    for backups_step in [Step::ok(1).after(secs(40)), Step::hang()] {
        let primary = down_during(100..400, Step::ok(1).after(secs(40)), usual());
        let backup = Script::new([backups_step]);
        let results =
            arriving(&beside(llm().named("primary").layer(primary.clone()), &backup), 3, secs(500))
                .await;
        assert!(results.iter().all(|(it, took)| it.is_ok() && *took <= secs(41)));
        assert_eq!((primary.calls(), backup.calls()), (1_500, 7));
    }
}

#[tokio::test(start_paused = true)]
async fn a_backup_that_is_asked_only_as_a_rival_is_used_again_once_its_key_is_good() {
    let backend: Numbers = Script::new([Step::fail(Kind::Auth), Step::ok(2)]);
    let backup = llm().dedicated().named("backup").layer(backend.clone());
    call(&backup).await.unwrap_err();
    let chain = FallbackLayer::new(Effect::Repeatable, "primary").then("backup", backup);
    let chain = chain.hedge(Hedge::After(secs(1))).layer(Script::new([Step::ok(1).after(secs(9))]));
    let mut answers = Vec::new();
    for _ in 0..4 {
        answers.push(call(&chain).await.unwrap().value);
    }
    assert_eq!(answers, [1, 1, 2, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_one_member_fails_is_not_left_with_a_member_that_hangs() {
    let mut sent = 0;
    let erratic = Script::from_fn(move |_: &u32| {
        sent += 1;
        if sent % 10 == 0 { Step::fail(Kind::ServerError) } else { usual() }
    });
    let members = [
        (llm().named("a"), erratic),
        (llm().named("b"), down_during(100..900, Step::hang(), usual())),
    ];
    let pool = llm().pool("pool", BalanceLayer::new(Effect::Repeatable)).layer(members);
    let results = arriving(&pool, 1, secs(600)).await;
    assert_eq!(lost_from(0, &results), [""; 0]);
    assert!(
        results.iter().all(|(_, took)| *took < secs(60)),
        "{:?}",
        results.iter().map(|it| it.1).max()
    );
}

#[tokio::test(start_paused = true)]
async fn needless_rivals_in_a_row_use_up_three_on_a_new_backend_and_ten_after_a_quiet_time() {
    for (answers, rivals) in [(30, 4), (3_000, 11)] {
        let (model, primary) = taught(&llm(), answers).await;
        let backup = Script::new([Step::hang()]);
        let chain = beside(model, &backup);
        // Only the first of each batch is long, so that the backend does not seem slow.
        for batch in 0..14 {
            primary.switch_to([Step::ok(1).after(secs(7).mul_f32(1.4f32.powi(batch))), usual()]);
            join_all((0..2).map(|_| call(&chain))).await;
        }
        assert_eq!(backup.calls(), rivals);
    }
}
