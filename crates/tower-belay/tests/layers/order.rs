//! Stacking by hand: a set-up that cannot work says so, once.

use std::io::{Read, Seek};

use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, service_fn};
use tower_belay::{
    BreakerLayer, BudgetLayer, Classifier, ClassifyLayer, Effect, FallbackLayer, Meter,
    RepairLayer, RetryLayer, Run, SpendLayer, Stack, TimeoutLayer, Usage,
};

use crate::*;

type Boxed = BoxCloneSyncService<u32, u32, BoxError>;

fn boxed<S>(service: S) -> Boxed
where
    S: Service<u32, Response = u32, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
{
    Boxed::new(service.map_err(Into::into))
}

/// The warnings that are logged while `service` is called three times in `run`.
async fn warnings(run: &Run, service: &Boxed) -> Vec<String> {
    let mut file = Arc::new(tempfile::tempfile().unwrap());
    // With a single subscriber, tracing asks whichever thread first meets a call site.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_writer(file.clone());
    let _default = tracing::subscriber::set_default(subscriber.finish());
    for number in 0..3 {
        _ = run.scope(service.clone().oneshot(number)).await;
    }
    let mut log = String::new();
    file.rewind().unwrap();
    file.read_to_string(&mut log).unwrap();
    log.lines().filter(|line| line.contains("tower_belay: warning")).map(Into::into).collect()
}

fn unlimited() -> Run {
    Run::builder().build().unwrap()
}

fn meter() -> Meter<u32, u32> {
    Meter::tokens(|_| Usage::new(1, 1), |_| None)
}

#[derive(Debug, thiserror::Error)]
#[error("busy")]
struct Busy;

fn busy_is_transient() -> Classifier<u32> {
    Classifier::new().error(|_: &Busy| Some(Kind::Overloaded))
}

fn wrap(inner: Boxed, layer: &str) -> Boxed {
    match layer {
        "classify" => boxed(ClassifyLayer::new(busy_is_transient()).layer(inner)),
        "retry" => boxed(RetryLayer::new(Effect::Repeatable).layer(inner)),
        "breaker" => boxed(BreakerLayer::new("a").layer(inner)),
        "budget" => boxed(BudgetLayer::new().layer(inner)),
        _ => boxed(
            FallbackLayer::new(Effect::Repeatable, "a").layer(inner).map_response(|it| it.value),
        ),
    }
}

fn orders(layers: &[&'static str]) -> Vec<Vec<&'static str>> {
    let Some((first, rest)) = layers.split_first() else { return vec![Vec::new()] };
    let with_first = |order: Vec<_>| {
        (0..=order.len()).map(move |at| [&order[..at], &[*first], &order[at..]].concat())
    };
    orders(rest).into_iter().flat_map(with_first).collect()
}

#[tokio::test(start_paused = true)]
async fn in_any_order_the_five_layers_retry_or_warn_once() {
    for order in orders(&["budget", "fallback", "retry", "breaker", "classify"]) {
        let tries = Arc::new(Mutex::new(Vec::new()));
        let record = tries.clone();
        let backend = service_fn(move |number: u32| {
            let mut tries = record.lock().unwrap();
            let is_first = !tries.contains(&number);
            tries.push(number);
            std::future::ready(if is_first { Err(Busy) } else { Ok(1) })
        });
        let service = order.iter().rev().copied().fold(boxed(backend), wrap);
        let warnings = warnings(&unlimited(), &service).await;
        let is_retried = tries.lock().unwrap().len() == 6;
        assert!(
            warnings.len() <= 1 && (is_retried || warnings.len() == 1),
            "{order:?}: {warnings:?}"
        );
        assert!(
            warnings
                .iter()
                .all(|it| it.contains("budget, fallback, retry, breaker, timeout, classify"))
        );
        assert!(order[4] != "classify" || (is_retried && warnings.is_empty()), "{order:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_meter_or_a_limit_outside_a_retry_and_a_timeout_outside_a_breaker_are_named() {
    let unpaid =
        boxed((SpendLayer::new(meter()), RetryLayer::new(Effect::Repeatable)).layer(healthy()));
    let limit = tower_belay::AdmissionLayer::new("a", Default::default());
    let unpaced = boxed((limit, RetryLayer::new(Effect::Repeatable)).layer(healthy()));
    let hangs: Numbers = Script::new([Step::hang()]);
    let unheard = boxed((TimeoutLayer::new(secs(1)), BreakerLayer::new("a")).layer(hangs));
    for (service, words) in
        [(unpaid, "not paid for"), (unpaced, "not paced"), (unheard, "never hears")]
    {
        let warnings = warnings(&unlimited(), &service).await;
        assert!(matches!(&warnings[..], [only] if only.contains(words)), "{warnings:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn stacks_around_stacks_and_a_validator_above_a_retry_draw_no_warning() {
    let stack = Stack::llm(Effect::Repeatable).classify(busy_is_transient()).meter(meter());
    let flaky = Script::new([Step::fail(Kind::Overloaded), Step::ok(1)]);
    let chain = wrap(boxed(stack.named("inner").layer(flaky)), "fallback");
    let validator =
        ClassifyLayer::new(Classifier::new().response(|n: &u32| (*n == 9).then_some(Kind::Empty)));
    let repaired = (RepairLayer::new(|n: &u32, _| Some(*n)), validator).layer(chain.clone());
    let run = Run::agent().build().unwrap();
    for service in [boxed(stack.named("outer").layer(chain)), wrap(boxed(repaired), "budget")] {
        assert_eq!(warnings(&run, &service).await, [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_limit_with_no_meter_under_it_is_named() {
    let model = boxed(Stack::llm(Effect::Repeatable).named("model").layer(healthy()));
    for service in [model, wrap(boxed(healthy()), "budget")] {
        assert_eq!(warnings(&unlimited(), &service).await, [""; 0]);
        let warnings = warnings(&Run::builder().max_tokens(100).build().unwrap(), &service).await;
        assert!(matches!(&warnings[..], [only] if only.contains("`Meter`")), "{warnings:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_model_that_is_used_both_inside_and_outside_runs_is_named() {
    let log = Log::default();
    let stack = Stack::llm(Effect::Repeatable).meter(meter().optional()).events(log.events());
    let model = stack.named("model").layer(healthy());
    for (is_inside, warned) in [(true, 0), (true, 0), (false, 1), (true, 1), (false, 1)] {
        match is_inside {
            true => unlimited().scope(call(&model)).await.unwrap(),
            false => call(&model).await.unwrap(),
        };
        assert_eq!(log.count(What::Warning), warned);
    }
}

#[tokio::test(start_paused = true)]
async fn a_tool_may_come_before_the_model_but_a_run_that_ends_unmetered_is_named() {
    let log = Log::default();
    let tool = BudgetLayer::new().events(log.events()).layer(healthy());
    let model = SpendLayer::new(meter()).layer(healthy());
    for (asks_model, warned) in [(true, 0), (false, 1), (false, 1)] {
        let run = Run::agent().build().unwrap();
        run.scope(call(&tool)).await.unwrap();
        if asks_model {
            run.scope(call(&model)).await.unwrap();
        }
        drop(run);
        assert_eq!(log.count(What::Warning), warned);
    }
}
