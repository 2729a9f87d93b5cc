use std::task::{Poll, Waker};

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::advance;
use tower::{Layer, ServiceBuilder};
use tower_belay::budget::{BudgetStore, Claim, KeyedBudgets};
use tower_belay::{
    Budget, BudgetLayer, Classifier, Effect, FallbackLayer, Limit, Meter, Price, RepairLayer, Role,
    Run, SpendLayer, Stack, Usage,
};

use crate::*;

/// Reserves `estimate` tokens; a response is its own token count.
fn meter(estimate: u64) -> Meter<u32, u32> {
    Meter::tokens(
        move |_| Usage::new(0, estimate),
        |used: &u32| Some(Usage::new(0, (*used).into())),
    )
}

fn tokens(limit: u64) -> Run {
    Run::builder().max_tokens(limit).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn fifty_calls_reserving_ten_of_a_hundred_send_ten() {
    let (backend, run) = (Script::new([Step::ok(10).after(secs(1))]), tokens(100));
    let service = SpendLayer::new(meter(10)).layer(backend.clone());
    let results = run.scope(join_all((0..50).map(|_| call(&service)))).await;

    assert_eq!((backend.calls(), run.budget().spent(Limit::Tokens)), (10, 100));
    assert_eq!(
        results[49].as_ref().unwrap_err().to_string(),
        "refused by the budget: tokens: 100 of 100 spent, and this needs 10"
    );
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_is_cut_off_is_not_waited_for() {
    struct CutOff;
    impl BudgetStore for CutOff {
        fn limit(&self, what: Limit) -> Option<u64> {
            (what == Limit::Tokens).then_some(100)
        }
        fn spent(&self, _: Limit) -> u64 {
            0
        }
        fn reserve(&self, claim: Claim, _: &Waker) -> Poll<Result<(), Failure>> {
            Poll::Ready(Err(claim.what.reached().with_retry_after(secs(1))))
        }
        fn settle(&self, _: Claim, _: u64) {}
    }
    let run = Run::builder().store(std::sync::Arc::new(CutOff)).build().unwrap();
    let service = SpendLayer::new(meter(10)).layer(Script::new([Step::ok(10)]));
    let refusal = run.scope(call(&service)).now_or_never().expect("at once").unwrap_err();
    assert_eq!(refusal.retry_after(), Some(secs(1)));
}

#[tokio::test(start_paused = true)]
async fn a_call_dropped_before_sending_holds_nothing_and_one_dropped_after_is_an_estimate() {
    let (backend, run): (Numbers, _) = (Script::new([Step::hang()]), tokens(100));
    let mut service = SpendLayer::new(meter(10)).layer(backend.clone());
    let budget = run.budget();

    run.scope(async { drop(service.ready().await.unwrap().call(0)) }).await;
    assert_eq!(
        (backend.calls(), budget.spent(Limit::Tokens), budget.reserved(Limit::Tokens)),
        (0, 0, 0)
    );

    assert!(run.scope(call(&service)).now_or_never().is_none());
    assert_eq!((budget.spent(Limit::Tokens), budget.estimated_tokens()), (10, 10));
    assert_eq!(budget.reserved(Limit::Tokens), 0);
}

#[tokio::test(start_paused = true)]
async fn a_spawned_call_is_refused_unless_it_carries_the_run() {
    let (backend, run) = (healthy(), tokens(100));
    let spend = SpendLayer::new(meter(10)).layer(backend.clone()).boxed_clone();
    for service in [spend, BudgetLayer::new().layer(backend.clone()).boxed_clone()] {
        let before = backend.calls();
        run.scope(async {
            let refused = tokio::spawn(call(&service)).await.unwrap().unwrap_err();
            assert!(refused.to_string().contains("Run::carry"));
            assert_eq!(backend.calls(), before);
            tokio::spawn(Run::carry(call(&service))).await.unwrap().unwrap();
        })
        .await;
    }
    assert_eq!((run.budget().spent(Limit::Tokens), run.budget().spent(Limit::Calls)), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn the_run_is_found_below_a_buffer_and_when_the_call_was_made_outside_it() {
    let run = tokens(100);
    let metered = ServiceBuilder::new().layer(BudgetLayer::new()).layer(SpendLayer::new(meter(10)));
    let mut plain = metered.service(healthy());
    let buffered = tower::buffer::Buffer::new(plain.clone(), 1);

    run.scope(plain.ready().await.unwrap().call(0)).await.unwrap();
    run.scope(call(&buffered)).await.unwrap();
    assert_eq!((run.budget().spent(Limit::Calls), run.budget().spent(Limit::Tokens)), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn rejected_output_and_timeouts_pay_but_a_rejected_request_does_not() {
    let steps = [Step::fail(Kind::Overloaded), Step::ok(30), Step::hang(), Step::ok(50)];
    let stack = Stack::llm(Effect::Repeatable)
        .meter(meter(100).price(Price::per_million_tokens(0, 2_000_000)))
        .classify(Classifier::new().response(|used: &u32| (*used == 30).then_some(Kind::Malformed)))
        .repair(RepairLayer::new(|request, _| Some(*request)));
    let service = BudgetLayer::new().layer(stack.named("model").layer(Script::new(steps)));

    let run = tokens(1_000);
    run.scope(call(&service)).await.unwrap();
    let spent = [Limit::Calls, Limit::Tokens, Limit::Money].map(|what| run.budget().spent(what));
    assert_eq!((spent, run.budget().estimated_tokens()), ([1, 30 + 100 + 50, 360], 100));
}

#[tokio::test(start_paused = true)]
async fn a_money_limit_refuses_a_backend_with_no_price_and_spares_a_free_one() {
    let run = Run::builder().max_money(5).max_tokens(100).build().unwrap();
    let with = |meter| run.scope(call(&SpendLayer::new(meter).layer(healthy())));

    assert!(with(meter(10)).await.unwrap_err().to_string().contains("no price"));
    with(Meter::per_call(5)).await.unwrap();
    let paid = meter(10).price(Price::per_million_tokens(1, 1));
    assert_eq!(with(paid).await.unwrap_err().limit(), Some(Limit::Money));
    with(meter(10).price(Price::FREE)).await.unwrap();
    assert_eq!((run.budget().spent(Limit::Money), run.budget().reserved(Limit::Tokens)), (5, 0));
}

#[test]
fn cached_tokens_have_their_own_price_and_costs_round_up() {
    let price = Price::per_million_tokens(1_000_000, 5_000_000).with_cache(100_000, 2_000_000);
    assert_eq!(price.cost(Usage::new(100, 2).with_cache(55, 10)), 35 + 6 + 20 + 10);
    assert_eq!(price.cost(Usage::new(u64::MAX, u64::MAX)), u64::MAX);
}

#[tokio::test(start_paused = true)]
async fn a_default_is_not_a_success() {
    let backend = failing(Kind::ServerError);
    let service = ServiceBuilder::new()
        .layer(BudgetLayer::new())
        .layer(FallbackLayer::new(Effect::Repeatable, "primary").or_default(|_, _| 0))
        .service(backend.clone());
    let run = Run::builder().max_failures_in_a_row(2).build().unwrap();

    for (step, streak) in
        [(Step::fail(Kind::Unknown), 1), (Step::ok(1), 0), (Step::fail(Kind::Unknown), 1)]
    {
        backend.switch_to([step]);
        run.scope(call(&service)).await.unwrap();
        assert_eq!(run.budget().spent(Limit::FailuresInARow), streak);
    }
    assert_eq!(run.scope(call(&service)).await.unwrap().provenance.role(), Role::Default);
    assert_eq!(run.scope(failure_of(&service)).await.limit(), Some(Limit::FailuresInARow));
}

#[tokio::test(start_paused = true)]
async fn runs_share_their_tenants_limit_and_pay_it_once() {
    let tenant = Budget::builder().max_tokens(25).max_reflections(1).build().unwrap();
    let service = SpendLayer::new(meter(10).budget(&tenant)).layer(Script::new([Step::ok(10)]));
    let run = || Run::builder().max_tokens(100).within(&tenant).build().unwrap();

    run().scope(call(&service)).await.unwrap();
    call(&service).await.unwrap();
    assert_eq!(run().scope(failure_of(&service)).await.limit(), Some(Limit::Tokens));
    assert_eq!(tenant.spent(Limit::Tokens), 20);

    run().budget().reflect().unwrap();
    assert_eq!(run().budget().reflect().unwrap_err().limit(), Some(Limit::Reflections));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_sent_after_the_deadline() {
    let tenant = Budget::builder().max_time(secs(5)).build().unwrap();
    let (run, backend) = (Run::builder().within(&tenant).build().unwrap(), healthy());
    let service = Stack::new(Effect::Once).named("tool").layer(backend.clone());
    advance(secs(5)).await;

    let failure = run.scope(failure_of(&service)).await;
    assert_eq!(
        (failure.kind(), failure.is_in_doubt(), backend.calls()),
        (Kind::DeadlineExceeded, false, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_spent_budget_survives_a_flood_of_keys_until_its_period_ends() {
    let tenants = KeyedBudgets::new(Budget::builder().max_reflections(1), secs(60), 1_000).unwrap();
    tenants.get("spent").unwrap().reflect().unwrap();

    assert!((0..100_000).all(|key| tenants.get(&format!("idle-{key}")).is_ok()));
    let spend = |key: &u32| tenants.get(&format!("busy-{key}")).and_then(|it| it.reflect()).is_ok();
    assert_eq!((0..100_000).filter(spend).count(), 999);
    assert!(tenants.get("spent").unwrap().reflect().is_err());

    advance(secs(60)).await;
    tenants.get("spent").unwrap().reflect().unwrap();
}

#[test]
fn a_limit_of_zero_is_refused_by_name() {
    assert_eq!(Run::builder().max_tokens(0).build().unwrap_err().setting(), "max_tokens");
    assert_eq!(Run::builder().max_time(Duration::ZERO).build().unwrap_err().setting(), "max_time");
}

#[tokio::test(start_paused = true)]
async fn a_periodic_limit_starts_again_and_still_counts_calls_in_flight() {
    let budget = tower_belay::Budget::builder().max_tokens(20).every(secs(60)).build().unwrap();
    let meter = tower_belay::Meter::tokens(|_| tower_belay::Usage::new(10, 0), |_| None)
        .budget(&budget)
        .max_wait(Duration::ZERO);
    let backend = Script::new([Step::ok(0), Step::ok(0).after(secs(90)), Step::ok(0)]);
    let service = tower::Layer::layer(&tower_belay::SpendLayer::new(meter), backend);
    let across_periods = async {
        tokio::time::sleep(secs(1)).await;
        let refused = call(&service).await.is_err();
        tokio::time::sleep(secs(60)).await;
        [refused, call(&service).await.is_err(), call(&service).await.is_err()]
    };
    call(&service).await.unwrap();
    assert_eq!(tokio::join!(call(&service), across_periods).1, [true, false, true]);
    assert_eq!(budget.spent(Limit::Tokens), 20);
}

#[tokio::test(start_paused = true)]
async fn a_full_table_of_keys_makes_room_as_soon_as_one_expires() {
    let tenants = tower_belay::budget::KeyedBudgets::new(Budget::builder(), secs(60), 800).unwrap();
    let spend = |key: u32| tenants.get(&key.to_string()).map(|it| it.restore(Limit::Calls, 1));
    spend(0).unwrap();
    tokio::time::advance(secs(30)).await;
    (1..800).try_for_each(spend).unwrap();
    assert!(spend(800).is_err());

    tokio::time::advance(secs(30)).await;
    assert_eq!((spend(801).is_ok(), spend(802).is_ok()), (true, false));
    assert_eq!(tenants.get("1").unwrap().spent(Limit::Calls), 1);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_was_never_sent_counts_unless_only_sent_ones_do() {
    for (layer, counted) in [(BudgetLayer::new(), 3), (BudgetLayer::new().only_sent(), 2)] {
        let steps = [Step::fail(Kind::CircuitOpen), Step::fail(Kind::ServerError), Step::ok(1)];
        let service = tower::Layer::layer(&layer, Numbers::new(steps));
        let run = Run::builder().max_calls(3).build().unwrap();
        for _ in 0..3 {
            _ = run.scope(call(&service)).await;
        }
        assert_eq!(
            (run.budget().spent(Limit::Calls), run.budget().reserved(Limit::Calls)),
            (counted, 0)
        );
    }
}
