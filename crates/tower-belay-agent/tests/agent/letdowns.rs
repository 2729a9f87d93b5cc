//! The failed calls and degraded answers that a failed step works out again on its next try.

use tower_belay::FallbackLayer;
use tower_belay_agent::checkpoint::{Checkpoint, MemoryStore};
use tower_belay_agent::{Batch, Tool, Turn};

use crate::batch::numbers;
use crate::toolbox::Query;
use crate::*;

pub(crate) fn mailer() -> (Script<Query, Value>, impl Fn() -> Toolbox) {
    let mail = Script::new([Step::fail(Kind::Auth), Step::ok(json!("sent"))]);
    let tool = mail.clone();
    let tool = move || Tool::new("mail", "Mails.", Effect::Once, tool.clone());
    (mail, move || Toolbox::builder().tool(tool()).build().expect("a valid tool"))
}

async fn send(toolbox: &Toolbox, checkpoint: &Checkpoint) -> Status {
    let calls = [ToolCall::new("1", "mail", json!({ "text": "hello" }))];
    let Turn::Done(results) =
        toolbox.turn_in(checkpoint, "turn", calls).await.expect("a sound store")
    else {
        panic!("it has paused")
    };
    results[0].status()
}

#[tokio::test(start_paused = true)]
async fn a_call_that_let_an_item_down_is_made_again_even_if_the_item_was_first_cut_off() {
    for ways in [&["fails", "fails"][..], &["hangs", "fails", "fails"]] {
        let (store, (mail, toolbox), mut seen) = (MemoryStore::new(), mailer(), Vec::new());
        for way in ways {
            let checkpoint = Checkpoint::open(store.clone(), "night", &unlimited()).await.unwrap();
            let (toolbox, effect) = (toolbox(), async { Ok(Outcome::from(())) });
            checkpoint.step("earlier", &(), Effect::Once, effect).await.unwrap();
            let work = async |_| match send(&toolbox, &checkpoint).await {
                Status::Succeeded => Ok(Outcome::from(())),
                _ if *way == "hangs" => std::future::pending().await,
                _ => Err(Kind::InvalidRequest.into()),
            };
            let batch = Batch::new(Effect::Repeatable).checkpoint(&checkpoint);
            let batch = batch.run(numbers(1), work);
            let report = tokio::time::timeout(secs(60), batch).await;
            seen.extend(report.map(|it| it.unwrap().is_finished()));
        }
        assert_eq!((seen, mail.calls()), (vec![false, true], 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_call_is_replayed_if_the_work_went_on_and_met_an_outage() {
    let (store, (mail, toolbox)) = (MemoryStore::new(), mailer());
    for _ in 0..2 {
        let checkpoint = Checkpoint::open(store.clone(), "night", &unlimited()).await.unwrap();
        let work = async {
            assert_eq!(send(&toolbox(), &checkpoint).await, Status::Failed);
            let reply = async { Err::<Outcome<()>, _>(Kind::Overloaded.into()) };
            Ok(checkpoint.step("reply", &(), Effect::Repeatable, reply).await?)
        };
        checkpoint.step("item", &(), Effect::Repeatable, work).await.unwrap_err();
    }
    assert_eq!(mail.calls(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_degraded_answer_that_a_step_turns_down_is_asked_for_again_unless_it_was_acted_on() {
    for (acts, second) in [(false, 1), (true, 0)] {
        let model = Script::<(), u64>::new([Step::fail(Kind::Overloaded), Step::ok(1)]);
        let chain = FallbackLayer::new(Effect::Repeatable, "model")
            .then("backup", Script::new([Step::ok(0)]))
            .layer(model);
        let (store, mut answers) = (MemoryStore::new(), Vec::new());
        for _ in 0..2 {
            let checkpoint = Checkpoint::open(store.clone(), "night", &unlimited()).await.unwrap();
            let work = async {
                let ask = chain.clone().oneshot(());
                let draft = checkpoint.step("draft", &(), Effect::Repeatable, ask).await?;
                answers.push(draft.value);
                if acts {
                    let send = async { Ok(Outcome::from(())) };
                    checkpoint.step("send", &draft.value, Effect::Once, send).await.unwrap();
                }
                Err::<Outcome<()>, _>(Kind::InvalidRequest.into())
            };
            checkpoint.step("item", &(), Effect::Repeatable, work).await.unwrap_err();
        }
        assert_eq!(answers, [0, second]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_call_that_an_effect_has_followed_is_kept_unless_the_work_fails_for_it() {
    for (is_nested, kind, calls) in
        [(false, Kind::Overloaded, 1), (true, Kind::Overloaded, 1), (true, Kind::Unknown, 2)]
    {
        let (store, (mail, toolbox)) = (MemoryStore::new(), mailer());
        for _ in 0..3 {
            let checkpoint = Checkpoint::open(store.clone(), "night", &unlimited()).await.unwrap();
            let work = async {
                let status = send(&toolbox(), &checkpoint).await;
                let pay = async {
                    let paid = async { Ok(Outcome::from(())) };
                    Ok(checkpoint.step("pay", &status, Effect::keyed("order"), paid).await?)
                };
                match is_nested {
                    true => checkpoint.step("stage", &status, Effect::Repeatable, pay).await?,
                    false => pay.await?,
                };
                Err::<Outcome<()>, _>(kind.into())
            };
            checkpoint.step("item", &(), Effect::Repeatable, work).await.unwrap_err();
        }
        assert_eq!(mail.calls(), calls);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_a_later_turn_has_replaced_is_replayed_and_the_report_says_so() {
    let (store, (mail, toolbox)) = (MemoryStore::new(), mailer());
    for run in 0..2 {
        let checkpoint = Checkpoint::open(store.clone(), "night", &unlimited()).await.unwrap();
        let work = async |_| {
            send(&toolbox(), &checkpoint).await;
            let other = [ToolCall::new("2", "mail", json!({ "text": "another way" }))];
            toolbox().turn_in(&checkpoint, "next", other).await?;
            Err::<Outcome<()>, _>(Kind::Auth.into())
        };
        let batch = Batch::new(Effect::Repeatable).checkpoint(&checkpoint);
        let report = batch.run(numbers(1), work).await.unwrap().to_string();
        assert_eq!(
            (report.contains("\"turn/0\" was replayed"), mail.calls()),
            (run == 1, 2),
            "{report}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_replayed_outage_does_not_keep_a_failed_call_from_being_made_again() {
    let (store, (mail, toolbox)) = (MemoryStore::new(), mailer());
    for _ in 0..3 {
        let checkpoint = Checkpoint::open(store.clone(), "night", &unlimited()).await.unwrap();
        let work = async {
            let calls = [ToolCall::new("1", "mail", json!({ "text": "hello" }))];
            let Turn::Done(results) = toolbox().turn_in(&checkpoint, "turn", calls).await? else {
                panic!("it has paused")
            };
            let text = async { Err::<Outcome<()>, _>(Kind::Overloaded.into()) };
            checkpoint.step("text", &(), Effect::Once, text).await.unwrap_err();
            let shipped =
                checkpoint.step("ship", &(), Effect::Once, async { Ok(().into()) }).await?;
            results[0].failure().cloned().map_or(Ok(shipped), Err)
        };
        _ = checkpoint.step("item", &(), Effect::Repeatable, work).await;
    }
    assert_eq!(mail.calls(), 2);
}
