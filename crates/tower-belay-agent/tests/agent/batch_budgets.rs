//! A batch under its own budget, and beside its backends' quotas.

use tower_belay::spend::OutputLimit;
use tower_belay::{Budget, BudgetLayer, FallbackLayer, Meter, SpendLayer, Stack, Usage};
use tower_belay_agent::Batch;
use tower_belay_agent::batch::Stopped;

use crate::batch::{down_during, numbers, statuses};
use crate::*;

/// The request is its own limit on output, and the response is the output.
pub(crate) fn limiting() -> Meter<Option<u64>, u64> {
    let used = |output: &u64| Some(Usage::new(0, *output));
    Meter::tokens(|_| Usage::new(0, 100), used)
        .limit_output(|it| Some(OutputLimit::new(*it)), |it, most| *it = Some(most))
}

#[tokio::test(start_paused = true)]
async fn a_backups_spent_quota_does_not_stop_a_batch_whose_primary_comes_back() {
    for (outage, least) in [(10..200, 2_000), (10..450, 1_000)] {
        let quota = Budget::builder().max_money(20).build().unwrap();
        let backup = SpendLayer::new(Meter::per_call(1).budget(&quota)).layer(down_during(0..0));
        let model = Stack::llm(Effect::Repeatable).named("model").layer(down_during(outage));
        let chain =
            FallbackLayer::new(Effect::Repeatable, "model").then("backup", backup).layer(model);
        let work = |number| chain.clone().oneshot(number);
        let report = Batch::new(Effect::Repeatable).run(numbers(2_000), work).await.unwrap();
        let answered = report.counts.succeeded + report.counts.degraded;
        assert!(report.stopped.is_none() && answered >= least, "{report}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_item_that_its_budget_has_cut_is_degraded_though_it_has_no_fallback() {
    let model = Script::from_fn(|most: &Option<u64>| Step::ok(most.unwrap_or(u64::MAX).min(3_000)));
    let model = SpendLayer::new(limiting()).layer(model).map_response(Outcome::from);
    let batch = Batch::new(Effect::Repeatable)
        .concurrency(1)
        .run(numbers(2), |_| model.clone().oneshot(None));
    let report = Run::builder().max_tokens(5_000).build().unwrap().scope(batch).await.unwrap();
    assert_eq!(statuses(&report), [Status::Succeeded, Status::Degraded]);
}

#[tokio::test(start_paused = true)]
async fn a_spent_quota_does_not_turn_bad_items_into_a_stop() {
    let picky = || {
        Script::from_fn(|number: &u64| match number {
            10..40 => Step::fail(Kind::ContextOverflow),
            _ => Step::ok(*number),
        })
    };
    for effect in [Effect::Repeatable, Effect::Once] {
        for (prices, backup, failed) in
            [([1, 0], picky(), 30), ([0, 1], Script::new([Step::ok(0)]), 25)]
        {
            let quota = Budget::builder().max_money(5).build().unwrap();
            let [first, second] =
                prices.map(|it| SpendLayer::new(Meter::per_call(it).budget(&quota)));
            let chain = FallbackLayer::new(effect.clone(), "model")
                .then("backup", second.layer(backup))
                .layer(first.layer(picky()));
            let work = |number| chain.clone().oneshot(number);
            let report = Batch::new(effect.clone()).run(numbers(100), work).await.unwrap();
            assert_eq!((report.counts.failed, report.counts.skipped), (failed, 0));
            // A rerun with a larger quota must not repeat the effects.
            assert_eq!(report.is_finished(), effect == Effect::Repeatable);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_runs_out_of_money_stops_though_a_free_backup_was_asked() {
    let model = SpendLayer::new(Meter::per_call(1)).layer(down_during(0..0));
    let backup = Script::new([Step::fail(Kind::Auth)]);
    let chain = FallbackLayer::new(Effect::Repeatable, "model").then("backup", backup).layer(model);
    let batch = Batch::new(Effect::Repeatable).run(numbers(40), |it| chain.clone().oneshot(it));
    let report = Run::builder().max_money(20).build().unwrap().scope(batch).await.unwrap();
    assert_eq!((report.counts.succeeded, report.counts.skipped), (20, 20));
    assert!(matches!(report.stopped, Some(Stopped::Limit(Limit::Money))));
}

#[tokio::test(start_paused = true)]
async fn an_item_is_degraded_by_a_cut_that_it_keeps_and_not_by_one_that_is_asked_for_again() {
    let metered = |length: u64| {
        let model = Script::from_fn(move |most: &Option<u64>| {
            Step::ok(most.unwrap_or(u64::MAX).min(length))
        });
        SpendLayer::new(limiting()).layer(model)
    };
    for (keeps_cut, status) in [(true, Status::Degraded), (false, Status::Succeeded)] {
        let (long, short) = (metered(30_000), metered(10));
        let refusing = long.clone().map_result(|_| Err::<u64, _>(Failure::new(Kind::Truncated)));
        let chain = FallbackLayer::new(Effect::Repeatable, "model")
            .then("backup", short.clone())
            .layer(refusing);
        let work = async |_| {
            let draft = match keeps_cut {
                true => long.clone().oneshot(None).await?,
                false => chain.clone().oneshot(None).await?.value,
            };
            short.clone().oneshot(Some(10)).await.map(|_| Outcome::from(draft))
        };
        let batch = Batch::new(Effect::Repeatable).run(numbers(1), work);
        let report = Run::builder().max_tokens(20_000).build().unwrap().scope(batch).await.unwrap();
        assert_eq!(statuses(&report), [status]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cut_answer_that_comes_from_the_checkpoint_degrades_the_work_around_it() {
    use tower_belay_agent::checkpoint::{Checkpoint, MemoryStore};

    let model = Script::from_fn(|most: &Option<u64>| Step::ok(most.unwrap_or(u64::MAX).min(3_000)));
    let (store, model) = (MemoryStore::new(), SpendLayer::new(limiting()).layer(model));
    for (tokens, status) in [(2_000, Status::Skipped), (100_000, Status::Degraded)] {
        let run = Run::builder().max_tokens(tokens).build().unwrap();
        let checkpoint = Checkpoint::open(store.clone(), "night", &run).await.unwrap();
        let ask = async || model.clone().oneshot(None).await.map(Outcome::from);
        let work = async |_| {
            let draft = checkpoint.step("draft", &(), Effect::Repeatable, ask()).await?;
            model.clone().oneshot(Some(500)).await.map(|_| Outcome::from(draft.value))
        };
        let batch = Batch::new(Effect::Repeatable).checkpoint(&checkpoint).run(numbers(1), work);
        assert_eq!(statuses(&run.scope(batch).await.unwrap()), [status]);

        let draft = tower::service_fn(async |()| {
            Ok::<_, Failure>(checkpoint.step("draft", &(), Effect::Repeatable, ask()).await?)
        });
        if status == Status::Skipped {
            let outcome =
                FallbackLayer::new(Effect::Repeatable, "writer").layer(draft).oneshot(()).await;
            assert_eq!(outcome.unwrap().provenance.quality(), tower_belay::Quality::Degraded);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_item_at_the_end_of_the_budget_does_not_keep_a_batch_from_finishing() {
    let work = async |number| match number {
        100 => Err(Kind::InvalidRequest.into()),
        _ => spend(10).await,
    };
    let batch = Batch::new(Effect::Once).concurrency(1).run(numbers(101), work);
    let report = Run::builder().max_tokens(1_050).build().unwrap().scope(batch).await.unwrap();
    assert_eq!((report.counts.failed, report.is_finished()), (1, true));
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_an_item_hides_behind_another_kind_leaves_a_batch_with_effects_unfinished() {
    let tokens = Budget::builder().max_tokens(2_000).build().unwrap();
    let model = Script::from_fn(|most: &Option<u64>| Step::ok(most.unwrap_or(u64::MAX).min(3_000)));
    let cut = Stack::llm(Effect::Repeatable)
        .meter(limiting().budget(&tokens))
        .named("model")
        .layer(model.clone());
    let money = Budget::builder().max_money(1).build().unwrap();
    let too_dear = SpendLayer::new(Meter::per_call(2).budget(&money)).layer(model.clone());
    let counted = BudgetLayer::new().layer(model);
    let half = Failure::new(Kind::Truncated).with_usage(Usage::new(0, 1_000));
    let rejected = SpendLayer::new(limiting()).layer(Script::new([Step::fail(half)]));
    for limit in ["cut", "rejected", "quota", "calls"] {
        let work = async |_| {
            match limit {
                "cut" => assert!(cut.clone().oneshot(None).await.unwrap() < 3_000),
                "rejected" => assert!(rejected.clone().oneshot(None).await.is_err()),
                "quota" => assert!(too_dear.clone().oneshot(None).await.is_err()),
                _ => while counted.clone().oneshot(None).await.is_ok() {},
            }
            Err(Kind::InvalidRequest.into())
        };
        let batch = Batch::<_, u64>::new(Effect::Once).run(numbers(1), work);
        let run =
            Run::builder().max_calls(9).max_tokens(if limit == "rejected" { 1_000 } else { 9_000 });
        let report = run.build().unwrap().scope(batch).await.unwrap();
        assert_eq!((report.counts.failed, report.is_finished()), (1, false), "{limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_stops_at_its_deadline_whatever_its_items_call_their_failures() {
    for kind in [Kind::Timeout, Kind::InvalidRequest] {
        let start = tokio::time::Instant::now();
        let work = async |number| match start.elapsed() < secs(6) {
            true => down_during(0..0).oneshot(number).await.map(Outcome::from),
            false => Err(kind.into()),
        };
        let batch = Batch::new(Effect::Repeatable).run(numbers(40), work);
        let report = Run::builder().max_time(secs(6)).build().unwrap().scope(batch).await.unwrap();
        assert_eq!(
            (report.counts.skipped, report.is_finished(), start.elapsed()),
            (16, false, secs(6))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_backups_verdict_on_an_item_counts_for_more_than_the_primarys_quota() {
    let (invalid, too_long) = (Kind::InvalidRequest, Kind::ContextOverflow);
    for (bad, kind, finished) in
        [(8..12, invalid, true), (8..13, invalid, false), (8..9, too_long, false)]
    {
        let quota = Budget::builder().max_money(5).build().unwrap();
        let model = SpendLayer::new(Meter::per_call(1).budget(&quota)).layer(down_during(0..0));
        let backup =
            Script::from_fn(
                move |it: &u64| if bad.contains(it) { Step::fail(kind) } else { Step::ok(*it) },
            );
        let chain =
            FallbackLayer::new(Effect::Repeatable, "model").then("backup", backup).layer(model);
        let batch = Batch::new(Effect::Once).run(numbers(20), |it| chain.clone().oneshot(it));
        assert_eq!(batch.await.unwrap().is_finished(), finished, "{kind}");
    }
}

#[tokio::test(start_paused = true)]
async fn what_a_dropped_batch_had_in_flight_counts_against_a_limit_that_is_set_later() {
    use tower_belay_agent::checkpoint::{Checkpoint, MemoryStore};

    for limits in [Run::builder().max_money(60), Run::builder().max_calls(20)] {
        let (store, backend) = (MemoryStore::new(), down_during(0..0));
        let model =
            BudgetLayer::new().layer(SpendLayer::new(Meter::per_call(3)).layer(backend.clone()));
        let model = model.map_response(Outcome::from);
        for (run, time) in [(unlimited(), secs(3) / 2), (limits.build().unwrap(), secs(999))] {
            let checkpoint = Checkpoint::open(store.clone(), "night", &run).await.unwrap();
            let batch = Batch::new(Effect::Repeatable).checkpoint(&checkpoint);
            let batch = run.scope(batch.run(numbers(50), |it| model.clone().oneshot(it)));
            _ = tokio::time::timeout(time, batch).await;
        }
        assert_eq!(backend.calls(), 20);
    }
}
