//! A batch under its own budget, and beside its backends' quotas.

use tower_belay::{Budget, FallbackLayer, Meter, SpendLayer, Stack, Usage};
use tower_belay_agent::Batch;
use tower_belay_agent::batch::Stopped;

use crate::batch::{down_during, numbers, statuses};
use crate::*;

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
    let meter =
        Meter::tokens(|_: &Option<u64>| Usage::new(0, 100), |it: &u64| Some(Usage::new(0, *it)))
            .limit_output(
                |most| Some(tower_belay::spend::OutputLimit::new(*most)),
                |most, it| *most = Some(it),
            );
    let model = Script::from_fn(|most: &Option<u64>| Step::ok(most.unwrap_or(u64::MAX).min(3_000)));
    let model = SpendLayer::new(meter).layer(model).map_response(Outcome::from);
    let batch = Batch::new(Effect::Repeatable)
        .concurrency(1)
        .run(numbers(2), |_| model.clone().oneshot(None));
    let report = Run::builder().max_tokens(5_000).build().unwrap().scope(batch).await.unwrap();
    assert_eq!(statuses(&report), [Status::Succeeded, Status::Degraded]);
}

#[tokio::test(start_paused = true)]
async fn a_spent_quota_does_not_turn_bad_items_into_a_stop() {
    for has_quota in [[true, false], [false, true]] {
        let quota = Budget::builder().max_money(5).build().unwrap();
        let [model, backup] = has_quota.map(|has_quota| {
            let backend = Script::from_fn(|number: &u64| match number {
                10..40 => Step::fail(Kind::ContextOverflow),
                _ => Step::ok(*number),
            });
            let meter = Meter::per_call(has_quota.into()).budget(&quota);
            SpendLayer::new(meter).layer(backend)
        });
        let chain =
            FallbackLayer::new(Effect::Repeatable, "model").then("backup", backup).layer(model);
        let work = |number| chain.clone().oneshot(number);
        let report = Batch::new(Effect::Repeatable).run(numbers(100), work).await.unwrap();
        assert_eq!(
            (report.counts.failed, report.counts.skipped, report.is_finished()),
            (30, 0, true)
        );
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
