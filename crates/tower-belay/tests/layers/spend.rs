//! What an attempt is charged, and when it waits for a budget.

use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use tokio::time::Instant;
use tower::{Layer, service_fn};
use tower_belay::event::What;
use tower_belay::spend::OutputLimit;
use tower_belay::{
    BreakerLayer, Budget, Events, FallbackLayer, Limit, Meter, Price, Run, Settlement, SpendLayer,
    Usage,
};

use crate::*;

/// Reserves 100 tokens. The response is the number that were used.
fn meter() -> Meter<u32, u32> {
    Meter::tokens(|_| Usage::new(100, 0), |used: &u32| Some(Usage::new((*used).into(), 0)))
}

/// The request is its own limit on output, and the response is the output.
fn limiting() -> Meter<Option<u64>, u64> {
    Meter::tokens(|_: &Option<u64>| Usage::new(0, 100), |output: &u64| Some(Usage::new(0, *output)))
        .limit_output(|most| Some(OutputLimit::new(*most)), |most, it| *most = Some(it))
}

fn tokens(limit: u64) -> Run {
    Run::builder().max_tokens(limit).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn an_error_reply_costs_nothing_and_silence_or_a_cut_is_an_estimate() {
    let cut = Failure::new(Kind::ServerError).after_output();
    for (failure, charged) in [
        (Kind::ServerError.into(), 0),
        (Kind::Timeout.into(), 100),
        (Kind::Unreachable.into(), 100),
        (cut, 100),
    ] {
        let (service, run) = (SpendLayer::new(meter()).layer(failing(failure)), tokens(100));
        run.scope(failure_of(&service)).await;
        assert_eq!(run.budget().spent(Limit::Tokens), charged);
    }
}

#[tokio::test(start_paused = true)]
async fn calls_wait_for_reservations_to_settle_and_only_what_cannot_fit_is_refused() {
    for (calls, answered) in [(50, 50), (200, 91)] {
        let service = SpendLayer::new(meter()).layer(Script::new([Step::ok(10).after(secs(1))]));
        let run = tokens(1_000);
        let results = run.scope(join_all((0..calls).map(|_| call(&service)))).await;
        assert_eq!(results.iter().filter(|it| it.is_ok()).count(), answered);
        assert_eq!(
            (run.budget().spent(Limit::Tokens), run.budget().reserved(Limit::Tokens)),
            (10 * answered as u64, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_wait_is_bounded_by_its_setting_and_the_deadline() {
    for (run_seconds, waits) in [(1_000, 60), (20, 10)] {
        let service = SpendLayer::new(meter()).layer(Script::new([Step::hang()]));
        let run = Run::builder().max_tokens(150).max_time(secs(run_seconds)).build().unwrap();
        let (_first, start) = (tokio::spawn(run.scope(call(&service))), Instant::now());
        tokio::task::yield_now().await;
        let refusal = run.scope(failure_of(&service)).await;
        assert_eq!((start.elapsed(), refusal.retry_after()), (secs(waits), Some(secs(1))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_never_waits_for_its_own_callers_reservation() {
    let (run, start) =
        (Run::builder().max_money(15).max_tokens(150).build().unwrap(), Instant::now());
    let priced = || SpendLayer::new(Meter::per_call(10));
    assert_eq!(
        run.scope(failure_of(&(priced(), priced()).layer(healthy()))).await.limit(),
        Some(Limit::Money)
    );

    let meter = Meter::tokens(|_| Usage::new(100, 0), |_| None).price(Price::FREE);
    let streams =
        SpendLayer::new(meter).layer(service_fn(async |_| Ok::<_, Failure>(Settlement::defer())));
    let _unread = run.scope(call(&streams)).await.unwrap();
    assert_eq!(run.scope(failure_of(&streams)).await.limit(), Some(Limit::Tokens));
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_meter_around_a_meter_pays_once_to_every_budget_at_the_price_that_is_known() {
    // What the outer meter sees beyond the inner one's 30 is its own to pay.
    for (beyond, charged) in [(0, 30), (5, 35)] {
        let tenant = Budget::builder().max_money(1_000).build().unwrap();
        let inner =
            SpendLayer::new(meter().optional()).layer(Script::new([Step::ok(30).after(secs(1))]));
        let outer = meter().price(Price::per_million_tokens(2_000_000, 0)).budget(&tenant);
        let service = SpendLayer::new(outer).layer(inner.map_response(move |used| used + beyond));

        let run = tokens(100);
        run.scope(call(&service)).await.unwrap();
        assert_eq!(
            (run.budget().spent(Limit::Tokens), tenant.spent(Limit::Money)),
            (charged, 2 * charged)
        );
        assert_eq!((run.budget().reserved(Limit::Tokens), tenant.reserved(Limit::Money)), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_tools_own_price_is_paid_as_well_as_the_tokens_that_it_uses() {
    let model =
        SpendLayer::new(meter().price(Price::per_call(1))).layer(Script::new([Step::ok(30)]));
    let run = tokens(100);
    run.scope(call(&SpendLayer::new(Meter::per_call(7)).layer(model))).await.unwrap();
    assert_eq!((run.budget().spent(Limit::Tokens), run.budget().spent(Limit::Money)), (30, 8));
}

#[tokio::test(start_paused = true)]
async fn a_run_within_two_budgets_charges_each_once_and_a_periodic_one_can_be_restored() {
    let all = Budget::builder().build().unwrap();
    let team = Budget::builder().within(&all).build().unwrap();
    let daily = Budget::builder().max_tokens(200).every(secs(60)).within(&all).build().unwrap();
    let run = Run::builder().within(&team).within(&daily).build().unwrap();
    let service = SpendLayer::new(meter()).layer(Script::new([Step::ok(30)]));

    daily.restore(Limit::Tokens, 90);
    run.scope(call(&service)).await.unwrap();
    assert_eq!([&all, &team, &daily].map(|it| it.spent(Limit::Tokens)), [30, 30, 120]);
    assert_eq!(run.scope(failure_of(&service)).await.limit(), Some(Limit::Tokens));
}

#[tokio::test(start_paused = true)]
async fn time_in_a_budgets_line_is_not_the_backends_and_money_is_named_in_its_currency() {
    let meter = limiting().price(Price::per_million_tokens(0, 30_000_000));
    let heard = Arc::new(Mutex::new(Vec::new()));
    let hear = heard.clone();
    let events = Events::new().listen(move |it| hear.lock().unwrap().push(it.what()));
    let model = service_fn(async |most: Option<u64>| {
        tokio::time::sleep(secs(200)).await;
        Ok::<_, Failure>(most.unwrap().min(16_000))
    });
    let model = tower_belay::Stack::llm(Effect::Repeatable)
        .meter(meter)
        .events(events)
        .named("m")
        .layer(model);
    let run = Run::builder().max_money(3_000_000).money_unit(1_000_000).build().unwrap();
    let calls = (0..8).map(|_| model.clone().oneshot(None));
    let results = run.scope(join_all(calls)).await;

    let refusal = results.iter().find_map(|it| it.as_ref().err()).unwrap();
    assert_eq!(refusal.message(), Some("money: 3.00 of 3.00 spent, and this needs 0.0077"));
    let count = |what| heard.lock().unwrap().iter().filter(|it| **it == what).count();
    assert_eq!([What::AttemptSucceeded, What::CutByBudget, What::Hedged].map(count), [7, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn money_that_is_only_reserved_is_waited_for_whatever_the_backup_is_like() {
    for trouble in [Step::fail(Kind::Unreachable), Step::hang(), Step::ok(10)] {
        let stack = |price| {
            let meter = meter().price(Price::per_million_tokens(price, 0));
            tower_belay::Stack::llm(Effect::Repeatable).meter(meter)
        };
        let backup = stack(1_000_000).named("backup").layer(Script::new([trouble]));
        let model = Script::new([Step::ok(10).after(secs(5))]);
        let chain = FallbackLayer::new(Effect::Repeatable, "model")
            .then("backup", backup)
            .layer(stack(2_000_000).named("model").layer(model));
        let run = Run::builder().max_money(2_100).build().unwrap();
        for outcome in run.scope(join_all((0..40).map(|_| call(&chain)))).await {
            assert_eq!(outcome.unwrap().provenance.source(), "model");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_classic_probe_that_waits_for_its_budget_keeps_no_other_call_out() {
    let breaker = BreakerLayer::new("model");
    let backend = Script::new([Step::fail(Kind::ServerError)]);
    let service = breaker.layer(SpendLayer::new(meter()).layer(backend.clone()));
    for _ in 0..5 {
        tokens(100).scope(failure_of(&service)).await;
    }
    backend.switch_to([Step::ok(10).after(secs(1))]);
    tokio::time::sleep(secs(40)).await;
    let (crowded, hung) =
        (tokens(150), SpendLayer::new(meter()).layer(Script::new([Step::hang()])));
    tokio::spawn(crowded.scope(call(&hung)));
    tokio::spawn(crowded.scope(call(&service)));
    tokio::time::sleep(secs(1)).await;

    let (probe, behind) =
        tokens(200).scope(async { tokio::join!(call(&service), call(&service)) }).await;
    assert_eq!((probe.unwrap(), behind.unwrap_err().kind()), (10, Kind::CircuitOpen));
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_short_of_time_take_less_room_once_answers_are_known_to_be_short() {
    let model = SpendLayer::new(limiting()).layer(service_fn(async |most: Option<u64>| {
        tokio::time::sleep(secs(10)).await;
        Ok::<_, Failure>(most.unwrap_or(u64::MAX).min(1_000))
    }));
    for limit in [120_000, 400_000] {
        let run = Run::builder().max_tokens(limit).max_time(secs(60)).build().unwrap();
        for answer in run.scope(join_all((0..40).map(|_| model.clone().oneshot(None)))).await {
            assert_eq!(answer.unwrap(), 1_000);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn calls_beyond_a_quota_go_to_the_backup_without_waiting_for_those_in_flight() {
    let quota = Budget::builder().max_money(20).build().unwrap();
    let slow = || Script::new([Step::ok(1).after(secs(35))]);
    let model = SpendLayer::new(Meter::per_call(1).budget(&quota)).layer(slow());
    let chain = FallbackLayer::new(Effect::Repeatable, "model").then("backup", slow()).layer(model);
    let run = Run::builder().max_time(secs(60)).build().unwrap();
    let results = run.scope(join_all((0..100).map(|_| call(&chain)))).await;
    let from_backup =
        results.iter().filter(|it| it.as_ref().unwrap().provenance.source() == "backup");
    assert_eq!(from_backup.count(), 80);
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_its_budget_has_cut_is_degraded() {
    use tower_belay::Quality::{Degraded, Full};

    let model =
        service_fn(async |most: Option<u64>| Ok::<_, Failure>(most.unwrap_or(u64::MAX).min(6_000)));
    let model =
        tower_belay::Stack::llm(Effect::Repeatable).meter(limiting()).named("model").layer(model);
    let chain = FallbackLayer::new(Effect::Repeatable, "model").layer(model);
    for (budget, own_limit, quality) in
        [(5_000, None, Degraded), (50_000, None, Full), (5_000, Some(900), Full)]
    {
        let outcome = tokens(budget).scope(chain.clone().oneshot(own_limit)).await.unwrap();
        let flaws =
            outcome.provenance.passed_over().iter().filter(|it| it.kind() == Kind::Truncated);
        assert_eq!(
            (outcome.provenance.quality(), flaws.count()),
            (quality, usize::from(quality == Degraded))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_backup_that_had_no_budget_as_a_rival_is_asked_once_the_hung_attempt_has_ended() {
    // The last backup is still writing when the hung attempt times out.
    for (budget, length, takes) in [(1_000, 300, 1), (100_000, 20_000, 1), (20_000, 3_000, 400)] {
        let stack = tower_belay::Stack::llm(Effect::Repeatable).meter(limiting());
        let backup = Script::from_fn(move |most: &Option<u64>| {
            Step::ok(most.unwrap_or(u64::MAX).min(length)).after(secs(takes))
        });
        let chain = FallbackLayer::new(Effect::Repeatable, "model")
            .then("backup", stack.named("backup").layer(backup))
            .layer(stack.named("model").layer(Script::new([Step::hang()])));
        assert_eq!(tokens(budget).scope(chain.oneshot(None)).await.unwrap().value, length);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rival_that_lacks_budget_does_not_end_a_backup_that_is_at_work() {
    let stack = tower_belay::Stack::llm(Effect::Repeatable).meter(limiting());
    let last = Script::from_fn(|most: &Option<u64>| Step::ok(most.unwrap_or(u64::MAX).min(3_000)));
    let chain = FallbackLayer::new(Effect::Repeatable, "model")
        .then("slow", stack.named("slow").layer(Script::new([Step::ok(1).after(secs(200))])))
        .then("last", stack.named("last").layer(last))
        .layer(stack.named("model").layer(Script::new([Step::fail(Kind::ServerError)])));
    let outcome = tokens(20_000).scope(chain.oneshot(None)).await.unwrap();
    assert_eq!(outcome.provenance.source(), "slow");
}
