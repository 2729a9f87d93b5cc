use tower_belay::fallback::Memory;
use tower_belay::{FallbackLayer, Quality};
use tower_belay_agent::{LastGood, Tool};

use crate::toolbox::Query;
use crate::*;

type Request = (&'static str, i32);

fn cache(capacity: u64) -> LastGood<Request, i32> {
    LastGood::new(capacity, secs(100), |(caller, _): &Request| caller.to_string())
}

#[tokio::test(start_paused = true)]
async fn an_earlier_answer_is_labelled_and_a_miss_keeps_the_real_failure() {
    let backend = Script::new([Step::ok(7), Step::fail(Kind::Overloaded)]);
    let service = FallbackLayer::new(Effect::Repeatable, "web").or_recall(cache(10)).layer(backend);
    service.clone().oneshot(("ann", 1)).await.unwrap();

    tokio::time::sleep(secs(60)).await;
    let Outcome { value, provenance, .. } = service.clone().oneshot(("ann", 1)).await.unwrap();
    assert_eq!(
        (value, provenance.quality(), provenance.age()),
        (7, Quality::Degraded, Some(secs(60)))
    );
    for other in [("ann", 2), ("bob", 1)] {
        assert_eq!(service.clone().oneshot(other).await.unwrap_err().kind(), Kind::Overloaded);
    }
    tokio::time::sleep(secs(60)).await;
    assert_eq!(service.oneshot(("ann", 1)).await.unwrap_err().kind(), Kind::Overloaded);
}

#[tokio::test(start_paused = true)]
async fn an_earlier_done_never_answers_for_a_side_effect() {
    let backend = Script::new([Step::ok(7), Step::fail(Kind::Overloaded)]);
    let service = FallbackLayer::new(Effect::Once, "pay").or_recall(cache(10)).layer(backend);
    service.clone().oneshot(("ann", 1)).await.unwrap();
    assert_eq!(service.oneshot(("ann", 1)).await.unwrap_err().kind(), Kind::Overloaded);
}

#[tokio::test(start_paused = true)]
async fn the_most_similar_request_of_the_same_caller_is_served() {
    let cache = cache(10).similar(-5.0, |a, b| -f64::from((a.1 - b.1).abs()));
    [("ann", 10), ("ann", 14), ("bob", 13)].iter().for_each(|it| cache.keep(it, &it.1));
    let recalled =
        [("ann", 13), ("ann", 20), ("eve", 13)].map(|it| cache.recall(&it).map(|it| it.0));
    assert_eq!(recalled, [Some(14), None, None]);
}

#[tokio::test(start_paused = true)]
async fn it_keeps_only_the_latest() {
    let cache = cache(100);
    (0..2_000).for_each(|number| cache.keep(&("ann", number), &number));
    let kept: Vec<_> =
        (0..2_000).filter(|number| cache.recall(&("ann", *number)).is_some()).collect();
    assert_eq!(kept, Vec::from_iter(1_900..2_000));
}

#[tokio::test(start_paused = true)]
async fn the_model_is_told_the_age() {
    let backend = Script::<Query, _>::new([Step::ok(7), Step::fail(Kind::Auth)]);
    let tool = Tool::new("search", "", Effect::Repeatable, backend);
    let toolbox = Toolbox::builder()
        .tool(tool.or_recall(LastGood::new(1, secs(99), |_| String::new())))
        .build()
        .unwrap();
    call(&toolbox, &unlimited(), "search", r#"{"text":"q"}"#).await;
    tokio::time::sleep(secs(42)).await;
    let result = seen(&call(&toolbox, &unlimited(), "search", r#"{"text":"q"}"#).await);
    assert_eq!(
        [&result["status"], &result["age_seconds"], &result["data"]],
        [&json!("degraded"), &json!(42), &json!(7)]
    );
}
