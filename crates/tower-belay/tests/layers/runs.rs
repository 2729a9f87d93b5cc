//! Runs inside runs.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tokio::time::{Instant, sleep};
use tower::{Layer, service_fn};
use tower_belay::{
    Budget, BudgetLayer, Effect, FallbackLayer, Limit, Meter, RetryLayer, Run, Stack, Usage,
};

use crate::admission::taking;
use crate::*;

fn model(backend: Numbers) -> tower_belay::stack::Protected<Numbers, u32, u32> {
    let meter = Meter::tokens(|_| Usage::new(100, 0), |_| Some(Usage::new(100, 0)));
    Stack::llm(Effect::Repeatable).meter(meter).named("model").layer(backend)
}

#[tokio::test(start_paused = true)]
async fn an_inner_run_counts_against_the_outer_however_it_is_entered() {
    for is_spawned in [false, true] {
        let (model, tenant) = (model(healthy()), Run::builder().max_tokens(200).build().unwrap());
        let agent = Run::agent().build().unwrap();
        let handler = async {
            let work = agent.scope(async move { arriving_in_turn(&model).await });
            if is_spawned { tokio::spawn(work).await.unwrap() } else { work.await }
        };
        assert_eq!(tenant.scope(handler).await, 2);
        assert_eq!([&tenant, &agent].map(|run| run.budget().spent(Limit::Tokens)), [200, 200]);
    }
}

/// How many of six calls are answered.
async fn arriving_in_turn<S: Service<u32> + Clone>(model: &S) -> usize {
    let mut answered = 0;
    for _ in 0..6 {
        answered += usize::from(call(model).await.is_ok());
    }
    answered
}

#[tokio::test(start_paused = true)]
async fn a_run_that_is_entered_twice_or_is_within_the_outer_pays_once() {
    let outer = Run::builder().build().unwrap();
    let inner = Run::builder().within(outer.budget()).build().unwrap();
    outer.scope(inner.scope(outer.scope(inner.scope(call(&model(healthy())))))).await.unwrap();
    assert_eq!([&outer, &inner].map(|run| run.budget().spent(Limit::Tokens)), [100, 100]);
}

#[tokio::test(start_paused = true)]
async fn a_shared_run_counts_only_against_the_tenant_that_it_is_in_at_the_time() {
    let (shared, model) = (Run::builder().build().unwrap(), model(healthy()));
    let tenants = [(); 2].map(|()| Run::builder().build().unwrap());
    for tenant in &tenants {
        tenant.scope(shared.scope(call(&model))).await.unwrap();
    }
    assert_eq!(tenants.map(|run| run.budget().spent(Limit::Tokens)), [100, 100]);
}

#[tokio::test(start_paused = true)]
async fn the_outer_deadline_and_reflections_hold_unless_the_work_steps_outside() {
    let outer = Run::builder().max_time(secs(5)).max_reflections(1).build().unwrap();
    let (inner, model, start) =
        (Run::builder().build().unwrap(), model(taking(9, 1)), Instant::now());
    let reflect = || inner.budget().reflect().is_ok();
    assert_eq!(outer.scope(inner.scope(async { [reflect(), reflect()] })).await, [true, false]);

    let failure = outer.scope(inner.scope(failure_of(&model))).await;
    assert_eq!((failure.kind(), start.elapsed()), (Kind::DeadlineExceeded, secs(5)));
    outer.scope(Run::outside(async { inner.scope(call(&model)).await })).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_periodic_budget_shows_what_is_reserved() {
    let daily = Budget::builder().max_tokens(1_000).every(secs(86_400)).build().unwrap();
    let run = Run::builder().within(&daily).build().unwrap();
    let call = tokio::spawn(run.scope(call(&model(taking(9, 1)))));
    sleep(secs(1)).await;
    assert_eq!(daily.reserved(Limit::Tokens), 100);
    call.await.unwrap().unwrap();
    assert_eq!((daily.reserved(Limit::Tokens), daily.spent(Limit::Tokens)), (0, 100));
}

#[tokio::test(start_paused = true)]
async fn meters_charge_the_budgets_of_the_layers_around_them() {
    for (is_spawned, is_in_run) in [(false, false), (false, true), (true, false), (true, true)] {
        let [outer, inner] = [300, 900].map(|it| Budget::builder().max_tokens(it).build().unwrap());
        let model = model(healthy());
        let handler = service_fn(move |_: u32| {
            let model = model.clone();
            async move {
                let work = async move { call(&model).await };
                if is_spawned { tokio::spawn(Run::carry(work)).await.unwrap() } else { work.await }
            }
        });
        let service = BudgetLayer::new().budget(&inner).layer(handler);
        let service = BudgetLayer::new().budget(&outer).layer(service);
        let run = Run::builder().within(&inner).build().unwrap();
        let calls = arriving_in_turn(&service);
        assert_eq!(if is_in_run { run.scope(calls).await } else { calls.await }, 3);
        assert_eq!([&outer, &inner].map(|it| it.spent(Limit::Tokens)), [300, 300]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_budget_layer_cuts_off_at_the_deadline_what_has_no_timeout() {
    for (effect, is_in_doubt) in [(Effect::Repeatable, false), (Effect::Once, true)] {
        let hangs = service_fn(|_: u32| std::future::pending::<Result<u32, Failure>>());
        let service = BudgetLayer::new().layer(RetryLayer::new(effect).layer(hangs));
        let (run, start) = (Run::builder().max_time(secs(5)).build().unwrap(), Instant::now());
        let failure = run.scope(call(&service)).await.unwrap_err();
        assert_eq!((failure.limit(), failure.is_in_doubt()), (Some(Limit::Time), is_in_doubt));
        assert_eq!(start.elapsed().as_millis(), 5_010);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_call_reaches_neither_a_fallback_nor_a_layer_around_it() {
    let (calls, run) = (AtomicU32::new(0), Run::builder().max_calls(1).build().unwrap());
    let count = |request: u32| {
        calls.fetch_add(1, Relaxed);
        request
    };
    let chain = FallbackLayer::new(Effect::Repeatable, "primary");
    let direct = BudgetLayer::new().layer(chain.layer(healthy().map_request(count)));
    let wrapped = BudgetLayer::new().layer(chain.layer(healthy()).map_request(count));
    assert_eq!(run.scope(arriving_in_turn(&direct)).await, 1);
    assert_eq!(run.scope(arriving_in_turn(&wrapped)).await, 0);
    assert_eq!(calls.load(Relaxed), 1);
}
