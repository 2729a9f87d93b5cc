use std::time::Duration;

use tower::{BoxError, Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_belay::breaker::{State, Verdict};
use tower_belay::retry::{Backoff, Jitter};
use tower_belay::{
    Backend, BreakerLayer, BreakerPolicy, Budget, BudgetLayer, Classifier, ClassifyLayer, Effect,
    Failure, FallbackLayer, Kind, Limit, Meter, Price, Quality, RepairLayer, RetryLayer,
    RetryPolicy, Role, Run, SpendLayer, Stack, TimeoutLayer, Usage,
};
use tower_belay_agent::{Format, LastGood, Status, StructuredLayer, Tool, ToolCall, Toolbox};
use tower_belay_monitor::{Cause, Monitor};
use tower_belay_test::{Script, Step};

#[tokio::test(start_paused = true)]
async fn every_layer_by_hand() -> Result<(), BoxError> {
    let second = Duration::from_secs(1);
    let backoff = Backoff::exponential(second, 8 * second).jitter(Jitter::Equal);
    let retry = RetryPolicy::builder().attempts(2).backoff(backoff).build()?;
    let policy =
        BreakerPolicy::builder().failures_in_a_row(2).verdict(Kind::Auth, Verdict::OpenNow);
    let breaker = BreakerLayer::new("main").policy(policy.build()?);
    let meter = Meter::tokens(|_: &u8| Usage::new(5, 5), |_: &u8| None).price(Price::per_call(3));
    let spare = Backend::new("spare").quality(Quality::Degraded).time_limit(second);
    let fallback =
        FallbackLayer::new(Effect::Repeatable, "main").then(spare, Script::new([Step::ok(7)]));

    let service = ServiceBuilder::new()
        .layer(BudgetLayer::new())
        .layer(fallback.or_default(|_, _| 0))
        .layer(RepairLayer::new(|request: &u8, _: &Failure| Some(*request)).rounds(1))
        .layer(RetryLayer::new(Effect::Repeatable).policy(retry))
        .layer(breaker.clone())
        .layer(SpendLayer::new(meter))
        .layer(TimeoutLayer::new(second))
        .layer(ClassifyLayer::new(
            Classifier::new().response(|n: &u8| (*n == 0).then_some(Kind::Empty)),
        ))
        .service(Script::new([Step::hang()]));

    let tenant = Budget::builder().max_money(100).every(3_600 * second).build()?;
    let run = Run::builder().max_calls(1).max_time(60 * second).within(&tenant).build()?;
    let outcome = run.scope(service.clone().oneshot(1)).await?;
    assert_eq!((outcome.value, outcome.provenance.role()), (7, Role::Backup));
    assert_eq!((tenant.spent(Limit::Money), breaker.handle().state()), (6, State::Open));
    assert_eq!(run.scope(service.oneshot(1)).await.unwrap_err().limit(), Some(Limit::Calls));
    Ok(())
}

#[derive(Clone, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
struct Place {
    city: String,
}

#[tokio::test(start_paused = true)]
async fn a_monitored_agent() -> Result<(), BoxError> {
    let monitor = Monitor::builder().prometheus().start()?;
    let weather = Tool::from_fn("weather", "Weather.", Effect::Repeatable, async |_: Place| {
        Err::<String, _>(Failure::new(Kind::QuotaExhausted))
    });
    let weather = weather
        .then("almanac", service_fn(async |it: Place| Ok::<_, Failure>(it.city)))
        .or_recall(LastGood::new(10, Duration::from_secs(60), |_| String::new()))
        .stack(Stack::dedicated);
    let toolbox = Toolbox::builder().events(monitor.events("agent")).tool(weather).build()?;

    let call = ToolCall::new("1", "weather", r#"{"city":"Oslo"}"#);
    let results = Run::agent().build()?.scope(toolbox.turn([call])).await;
    assert_eq!(results[0].status(), Status::Degraded);
    assert_eq!(results[0].to_json(Format::Anthropic)["is_error"], false);
    assert_eq!(monitor.status().incidents[0].cause, Cause::Fatal);
    let series = r#"belay_calls_total{tool="weather",outcome="fallback"} 1"#;
    assert!(monitor.metrics().is_some_and(|text| text.contains(series)));

    let model = Script::new([Step::ok(serde_json::json!({ "content": r#"{"city":"Oslo"}"# }))]);
    let ask = StructuredLayer::<Place>::new()?.layer(model);
    assert_eq!(ask.oneshot(serde_json::json!({ "messages": [] })).await?.value.city, "Oslo");
    Ok(())
}
