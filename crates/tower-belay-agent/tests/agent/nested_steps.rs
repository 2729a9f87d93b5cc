//! The doubts, keys and turns of steps that are tried again or nested, and the size of their futures.

use tower_belay_agent::checkpoint::{Checkpoint, MemoryStore};
use tower_belay_agent::{Batch, Tool};

use crate::batch::numbers;
use crate::toolbox::Query;
use crate::*;

#[tokio::test(start_paused = true)]
async fn an_item_goes_on_once_the_doubt_of_a_step_inside_it_is_resolved() {
    let (store, mail) = (MemoryStore::new(), Script::<(), ()>::new([Step::ok(())]));
    for is_resolved in [false, true] {
        let checkpoint = Checkpoint::open(store.clone(), "night", &unlimited()).await.unwrap();
        let work = async |_| {
            let lost = async { Err::<Outcome<()>, _>(Kind::Timeout.into()) };
            let pay = async { Ok(checkpoint.step("pay", &(), Effect::Once, lost).await?) };
            checkpoint.step("stage", &(), Effect::Repeatable, pay).await?;
            let send = mail.clone().map_response(Outcome::from).oneshot(());
            Ok(checkpoint.step("mail", &(), Effect::Once, send).await?)
        };
        let batch = Batch::new(Effect::Repeatable).checkpoint(&checkpoint);
        let report = batch.run(numbers(1), work).await.unwrap();
        assert_eq!((report.is_finished(), mail.calls()), (is_resolved, is_resolved.into()));
        if !is_resolved {
            assert!(report.to_string().ends_with("took effect: \"pay\""), "{report}");
            assert_eq!(checkpoint.in_doubt().await.unwrap(), ["pay"]);
            checkpoint.resolve("pay", Some(())).await.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_keyed_step_whose_reply_was_lost_keeps_its_key_when_a_further_pass_changes_its_input() {
    let checkpoint = Checkpoint::open(MemoryStore::new(), "night", &unlimited()).await.unwrap();
    let (price, keys) =
        (Script::new([Step::ok(100), Step::ok(80)]), std::sync::Mutex::new(Vec::new()));
    let work = async |number: u64| {
        let price: u64 = price.clone().oneshot(number).await?;
        let charge = async {
            keys.lock().unwrap().push(Checkpoint::key().unwrap().to_string());
            if price == 100 { Err(Kind::Timeout.into()) } else { Ok(Outcome::from(())) }
        };
        Ok(checkpoint.step("charge", &price, Effect::keyed(price.to_string()), charge).await?)
    };
    Batch::new(Effect::Repeatable).checkpoint(&checkpoint).run(numbers(1), work).await.unwrap();
    assert_eq!(*keys.lock().unwrap(), ["100", "100"]);
}

#[tokio::test(start_paused = true)]
async fn a_plain_turn_whose_effect_is_saved_does_not_put_its_item_in_doubt() {
    let pay = Script::<Query, Value>::new([Step::ok(json!("paid"))]);
    let toolbox = Toolbox::builder().tool(Tool::new("pay", "Pays.", Effect::Once, pay.clone()));
    let (toolbox, store) = (toolbox.build().unwrap(), MemoryStore::new());
    for (ending, status) in [(Err(Kind::Auth), Status::Failed), (Ok(()), Status::Succeeded)] {
        let checkpoint = Checkpoint::open(store.clone(), "night", &unlimited()).await.unwrap();
        let work = async |_| {
            toolbox.turn([ToolCall::new("1", "pay", json!({ "text": "order" }))]).await;
            ending.map(Outcome::from).map_err(Failure::from)
        };
        let batch = Batch::new(Effect::Repeatable).checkpoint(&checkpoint);
        let report = batch.run(numbers(1), work).await.unwrap();
        assert_eq!((report.items[0].status(), pay.calls()), (status, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_further_pass_may_reword_a_turn_as_a_resumed_run_may() {
    let pay = Script::<Query, Value>::new([Step::ok(json!("paid"))]);
    let toolbox = Toolbox::builder().tool(Tool::new("pay", "Pays.", Effect::Once, pay.clone()));
    let (toolbox, model) =
        (toolbox.build().unwrap(), Script::new([Step::ok("Ann"), Step::ok("Anne")]));
    let checkpoint = Checkpoint::open(MemoryStore::new(), "night", &unlimited()).await.unwrap();
    let work = async |number: u64| {
        let name = model.clone().oneshot(number).await?;
        let calls = [ToolCall::new("1", "pay", json!({ "text": name }))];
        toolbox.turn_in(&checkpoint, "turn", calls).await?;
        if name == "Ann" { Err(Kind::Overloaded.into()) } else { Ok(Outcome::from(())) }
    };
    let batch = Batch::new(Effect::Repeatable).checkpoint(&checkpoint);
    let report = batch.run(numbers(1), work).await.unwrap();
    assert_eq!((report.counts.succeeded, pay.calls()), (1, 1), "{report}");
}

#[tokio::test(start_paused = true)]
async fn a_keyed_step_that_is_turned_down_after_a_lost_reply_is_in_doubt() {
    let checkpoint = Checkpoint::open(MemoryStore::new(), "night", &unlimited()).await.unwrap();
    for kind in [Kind::Timeout, Kind::Auth, Kind::Overloaded] {
        let charge = async { Err::<Outcome<()>, _>(kind.into()) };
        let error = checkpoint.step("card", &(), Effect::keyed("order"), charge).await.unwrap_err();
        let is_listed = checkpoint.in_doubt().await.unwrap() == ["card"];
        assert_eq!([Failure::from(error).is_in_doubt(), is_listed], [kind != Kind::Timeout; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_steps_future_does_not_grow_with_its_work() {
    let checkpoint = Checkpoint::open(MemoryStore::new(), "night", &unlimited()).await.unwrap();
    let ballast = [0_u8; 50_000];
    let work = async move { Ok(Outcome::from(std::hint::black_box(ballast).len())) };
    assert!(size_of_val(&checkpoint.step("large", &(), Effect::Repeatable, work)) < 10_000);
}
