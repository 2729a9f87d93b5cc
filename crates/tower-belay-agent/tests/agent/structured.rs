use schemars::JsonSchema;
use serde::Deserialize;
use tower_belay::{Meter, Stack, Stop, Usage};
use tower_belay_agent::StructuredLayer;

use crate::*;

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
struct Capital {
    city: String,
}

fn layer() -> StructuredLayer<Capital> {
    StructuredLayer::new().expect("a valid schema")
}

fn answer(text: &str, reason: &str) -> Step<Value> {
    Step::ok(json!({ "choices": [{ "message": { "content": text }, "finish_reason": reason }] }))
}

fn question() -> Value {
    json!({ "messages": [{ "role": "user", "content": "Norway?" }] })
}

#[test]
fn local_fixes_lose_nothing() {
    for wrapping in [
        "@",
        "```json\n@\n```",
        "As [1] says:\n```json\n@\n```\nSee [2].",
        "```\r\n@\r\n```\n",
        "Sure [see below] {really}:\n```json\n@\n```\nAnything else?",
        "<think>maybe {\"city\": \"Bergen\"}</think> @",
        "maybe {\"city\": \"Bergen\"}\n</think>\n\n@",
    ] {
        let text = wrapping.replace('@', r#"{"city": "Oslo ``` {[\""}"#);
        assert_eq!(layer().parse(&text).unwrap().city, "Oslo ``` {[\"", "{text}");
    }
}

#[test]
fn nothing_is_guessed() {
    for (text, kind) in [
        (r#"{"city": "Os"#, Kind::Truncated),
        (r#"{"near": {"city": "Bergen"}, "city": "Oslo""#, Kind::Truncated),
        (r#"[{"city": "Oslo"}, "#, Kind::Truncated),
        (r#"{near: {"city": "Bergen"}}"#, Kind::Malformed),
        (r#"{"city": "Oslo"} or {"city": "Bergen"}"#, Kind::Malformed),
        (r#"{"city": "Oslo",}"#, Kind::Malformed),
        (r#"{"city": 7}"#, Kind::Malformed),
        (r#"<think>{"city": "Bergen"}"#, Kind::Empty),
        ("Oslo", Kind::Malformed),
    ] {
        assert_eq!(layer().parse(text).unwrap_err().kind(), kind, "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn it_asks_again_with_the_complaint_and_pays_for_both() {
    let model =
        Script::new([answer(r#"{"city": 7}"#, "stop"), answer(r#"{"city": "Oslo"}"#, "stop")]);
    let meter = Meter::tokens(|_| Usage::new(100, 0), |_| Some(Usage::new(40, 0)));
    let stack = Stack::llm(Effect::Repeatable).meter(meter).named("model").layer(model.clone());
    let (run, mut request) = (unlimited(), question());
    request["temperature"] = json!(0.8);

    assert_eq!(run.scope(layer().layer(stack).oneshot(request)).await.unwrap().value.city, "Oslo");
    let again = &model.requests()[1];
    assert!(again["messages"][0]["content"].as_str().unwrap().contains(r#""required":["city"]"#));
    assert_eq!(again["messages"][1], json!({ "role": "assistant", "content": r#"{"city": 7}"# }));
    assert!(again["messages"][2]["content"].as_str().unwrap().contains("at /city"));
    assert_eq!((&again["temperature"], run.budget().spent(Limit::Tokens)), (&json!(0.4), 80));
}

#[tokio::test(start_paused = true)]
async fn rounds_are_bounded_and_add_no_temperature_or_payload() {
    let model = Script::new([
        answer(r#"{"city": "Oslo"}"#, "length"),
        answer(r#"{"city": ["secret"]}"#, "stop"),
    ]);
    let failure = layer().layer(model.clone()).oneshot(question()).await.unwrap_err();
    assert_eq!(
        (failure.stop(), failure.earlier()[0].kind()),
        (Some(Stop::RepairsUsed), Kind::Truncated)
    );
    assert!(
        model.calls() == 3 && model.requests().iter().all(|it| it.get("temperature").is_none())
    );
    assert!(!format!("{failure:#} {failure:?}").contains("secret"));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_not_repaired() {
    let model = Script::new([Step::ok(json!({ "content": [], "stop_reason": "refusal" }))]);
    let failure = layer().layer(model.clone()).oneshot(question()).await.unwrap_err();
    assert_eq!((failure.kind(), model.calls()), (Kind::Refusal, 1));
}

#[test]
fn a_whole_float_is_an_integer_and_a_quoted_closing_tag_is_text() {
    #[derive(Deserialize, JsonSchema)]
    struct Person {
        age: u8,
    }
    let people = StructuredLayer::<Vec<Person>>::new().unwrap();
    assert_eq!(people.parse(r#"[{"age": 20.0}]"#).unwrap()[0].age, 20);
    assert!(people.parse(r#"[{"age": 20.5}]"#).is_err());
    assert_eq!(layer().parse(r#"{"city": "</think>"}"#).unwrap().city, "</think>");
}

#[tokio::test(start_paused = true)]
async fn rounds_over_a_client_with_backups_share_their_retries() {
    let mut steps =
        [Step::fail(Kind::Overloaded), Step::fail(Kind::Overloaded), answer("no", "stop")]
            .into_iter()
            .cycle();
    let primary = Script::from_fn(move |_| steps.next().unwrap());
    let (backup, stack) = (Script::new([answer("no", "stop")]), Stack::llm(Effect::Repeatable));
    let chain = tower_belay::FallbackLayer::new(Effect::Repeatable, "primary")
        .then("backup", stack.named("backup").layer(backup.clone()))
        .layer(stack.named("primary").layer(primary.clone()));
    layer().layer(chain).oneshot(question()).await.unwrap_err();
    assert_eq!((primary.calls(), backup.calls()), (3 + 1 + 1, 2));
}
