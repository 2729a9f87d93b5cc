use tower::{Layer, ServiceBuilder};
use tower_belay::{
    BreakerLayer, Classifier, Effect, FallbackLayer, RepairLayer, RetryLayer, RetryPolicy, Stack,
    Stop,
};

use crate::*;

type Model = Script<String, &'static str>;

fn stack(effect: Effect) -> Stack<String, &'static str> {
    let validator = Classifier::new().response(|reply: &&str| {
        (*reply != "good")
            .then(|| Failure::new(Kind::Malformed).with_message(format!("not {reply}")))
    });
    let rewrite = |prompt: &String, why: &Failure| Some(format!("{prompt}, {}", why.message()?));
    Stack::llm(effect).classify(validator).repair(RepairLayer::new(rewrite))
}

async fn ask(model: &Model, effect: Effect) -> Result<&'static str, Failure> {
    stack(effect).named("model").layer(model.clone()).oneshot("ask".to_owned()).await
}

#[tokio::test(start_paused = true)]
async fn each_round_is_the_original_plus_the_latest_complaint() {
    let model = Script::new(["bad", "worse", "good"].map(Step::ok));
    assert_eq!(ask(&model, Effect::Repeatable).await.unwrap(), "good");
    assert_eq!(model.requests(), ["ask", "ask, not bad", "ask, not worse"]);
}

#[tokio::test(start_paused = true)]
async fn rounds_share_one_allowance_of_retries() {
    let round = [Step::fail(Kind::Overloaded), Step::fail(Kind::Overloaded), Step::ok("bad")];
    let model = Script::new(round.iter().cycle().take(9).cloned());
    let failure = ask(&model, Effect::Repeatable).await.unwrap_err();
    assert_eq!((model.calls(), failure.attempts()), (4, 4));

    let model = Script::new(round);
    let failure = ask(&model, Effect::Repeatable).await.unwrap_err();
    assert_eq!(
        (model.calls(), failure.attempts(), failure.stop()),
        (5, 5, Some(Stop::RepairsUsed))
    );
}

#[tokio::test(start_paused = true)]
async fn a_side_effect_is_not_repeated_to_get_better_output() {
    let model = Script::new([Step::ok("bad")]);
    assert!(ask(&model, Effect::Once).await.unwrap_err().is_in_doubt());
    assert_eq!(model.calls(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_backup_sees_no_edit_by_repair_or_by_the_primarys_adapter() {
    let (primary, backup): (Model, Model) =
        (Script::new([Step::ok("bad")]), Script::new([Step::ok("good")]));
    let service = ServiceBuilder::new()
        .layer(FallbackLayer::new(Effect::Repeatable, "primary").then("backup", backup.clone()))
        .layer(stack(Effect::Repeatable).named("primary"))
        .map_request(|prompt: String| prompt + " with the primary's key")
        .service(primary.clone());

    service.oneshot("ask".to_owned()).await.unwrap();
    assert_eq!(primary.requests()[2], "ask, not bad with the primary's key");
    assert_eq!(backup.requests(), ["ask"]);
}

#[tokio::test(start_paused = true)]
async fn a_retry_counts_an_attempt_whose_repair_met_a_pause() {
    let breaker = BreakerLayer::new("model");
    let model: Model = Script::new([Step::fail(Kind::Malformed).after(secs(1)), Step::ok("good")]);
    let service = ServiceBuilder::new()
        .layer(
            RetryLayer::new(Effect::Repeatable)
                .policy(RetryPolicy::builder().attempts(1).build().unwrap()),
        )
        .layer(RepairLayer::new(|prompt: &String, _: &Failure| Some(prompt.clone())))
        .layer(breaker.clone())
        .service(model.clone());
    let throttled = breaker.layer(Model::new([Step::fail(throttle(secs(10)))]));
    let (result, _) = tokio::join!(service.oneshot("ask".into()), throttled.oneshot("ask".into()));
    assert_eq!((result.unwrap_err().kind(), model.calls()), (Kind::RateLimited, 1));
}
