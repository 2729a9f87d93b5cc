//! The failures that an effect has followed: when the next try replays them, and what releases them.

use tower_belay_agent::checkpoint::{Checkpoint, MemoryStore};
use tower_belay_agent::{Batch, Tool};

use crate::batch::numbers;
use crate::letdowns::mailer;
use crate::toolbox::Query;
use crate::*;

#[tokio::test(start_paused = true)]
async fn a_further_try_after_a_failed_lookup_repeats_no_effect_and_labels_a_mismatch() {
    let keyed = Effect::keyed("order");
    // An outage in a step explains the item's failure, so a lookup that an effect has used is kept.
    for (effect, mail_is_step, expected) in [
        (Effect::Repeatable, false, (Status::Succeeded, 7, 2)),
        (Effect::Once, true, (Status::Succeeded, 0, 1)),
        (keyed.clone(), true, (Status::Succeeded, 0, 1)),
        (Effect::Once, false, (Status::Degraded, 7, 1)),
        (keyed, false, (Status::Degraded, 7, 1)),
    ] {
        let blip =
            |answer| Script::<u64, u64>::new([Step::fail(Kind::Overloaded), Step::ok(answer)]);
        let (lookup, pay, mail) = (blip(7), Script::new([Step::ok(0)]), blip(0));
        let checkpoint = Checkpoint::open(MemoryStore::new(), "night", &unlimited()).await.unwrap();
        let step = async |name, input, effect, backend: &Script<u64, u64>| {
            let call = backend.clone().map_response(Outcome::from).oneshot(input);
            checkpoint.step(name, &input, effect, call).await.map_err(Failure::from)
        };
        let work = async |_| {
            let name =
                step("lookup", 0, Effect::Repeatable, &lookup).await.map_or(0, |it| it.value);
            let stage = step("pay", name, effect.clone(), &pay);
            checkpoint.step("stage", &name, Effect::Repeatable, stage).await?;
            match mail_is_step {
                true => step("mail", name, Effect::Once, &mail).await?.value,
                false => mail.clone().oneshot(name).await.map_err(|_| Kind::InvalidRequest)?,
            };
            Ok(Outcome::from(name))
        };
        let batch = || Batch::new(Effect::Repeatable).checkpoint(&checkpoint).leave_unfinished();
        batch().run(numbers(1), work).await.unwrap();
        let item = &batch().run(numbers(1), work).await.unwrap().items[0];
        assert_eq!((item.status(), *item.value().unwrap(), pay.calls()), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_read_is_tried_again_by_a_batch_or_a_loop_in_the_same_step() {
    for is_batch in [false, true] {
        let checkpoint = Checkpoint::open(MemoryStore::new(), "night", &unlimited()).await.unwrap();
        let read = Script::<u64, u64>::new([Step::fail(Kind::Overloaded), Step::ok(1)]);
        let ask = async |number| read.clone().oneshot(number).await.map(Outcome::from);
        let send =
            async || Ok(checkpoint.step("send", &(), Effect::Once, async { Ok(0.into()) }).await?);
        let work = async {
            if is_batch {
                let batch = Batch::new(Effect::Repeatable).concurrency(1).leave_unfinished();
                let item = async |it| if it == 0 { ask(it).await } else { send().await };
                return Ok(batch
                    .checkpoint(&checkpoint)
                    .run(numbers(2), item)
                    .await
                    .unwrap()
                    .counts
                    .succeeded
                    .into());
            }
            checkpoint.step("read", &(), Effect::Repeatable, ask(0)).await.unwrap_err();
            send().await?;
            Ok((1 + checkpoint.step("read", &(), Effect::Repeatable, ask(0)).await?.value).into())
        };
        assert_eq!(
            checkpoint.step::<u64>("job", &(), Effect::Repeatable, work).await.unwrap().value,
            2
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_step_is_done_again_after_a_later_effect_only_if_the_work_fails_for_it() {
    for effect in [Effect::Repeatable, Effect::Once, Effect::keyed("order")] {
        for (needs_card, cards) in [(false, 1), (true, 2)] {
            let blip = || Script::<u64, u64>::new([Step::fail(Kind::Overloaded), Step::ok(1)]);
            let (card, bank, receipt) = (blip(), Script::new([Step::ok(1)]), blip());
            let checkpoint =
                Checkpoint::open(MemoryStore::new(), "night", &unlimited()).await.unwrap();
            let step = async |name, effect, backend: &Script<u64, u64>| {
                let call = backend.clone().map_response(Outcome::from).oneshot(0);
                checkpoint.step(name, &(), effect, call).await.map_err(Failure::from)
            };
            let work = async |number| {
                let by_card = step("card", effect.clone(), &card).await;
                if by_card.is_err() {
                    step("bank", Effect::Once, &bank).await?;
                }
                if needs_card {
                    by_card
                } else {
                    receipt.clone().oneshot(number).await.map(Outcome::from)
                }
            };
            let batch = Batch::new(Effect::Repeatable).further_passes(2).checkpoint(&checkpoint);
            let report = batch.run(numbers(1), work).await.unwrap();
            assert_eq!((report.counts.succeeded, card.calls(), bank.calls()), (1, cards, 1));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_failure_of_one_step_does_not_release_another() {
    let blip = || Script::<u64, u64>::new([Step::fail(Kind::Overloaded), Step::ok(1)]);
    let (news, card, bank) = (blip(), blip(), Script::new([Step::ok(1)]));
    let checkpoint = Checkpoint::open(MemoryStore::new(), "night", &unlimited()).await.unwrap();
    let step = async |name, backend: &Script<u64, u64>| {
        let call = backend.clone().map_response(Outcome::from).oneshot(0);
        checkpoint.step(name, &(), Effect::Once, call).await.map_err(Failure::from)
    };
    let work = async |_| {
        let told = step("news", &news).await;
        if step("card", &card).await.is_err() {
            step("bank", &bank).await?;
        }
        told
    };
    let batch = Batch::new(Effect::Repeatable).further_passes(2).checkpoint(&checkpoint);
    let report = batch.run(numbers(1), work).await.unwrap();
    assert_eq!((report.counts.succeeded, news.calls(), card.calls(), bank.calls()), (1, 2, 1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_plain_turns_failed_effect_is_not_had_after_its_alternative() {
    let (store, (mail, toolbox)) = (MemoryStore::new(), mailer());
    for _ in 0..2 {
        let checkpoint = Checkpoint::open(store.clone(), "night", &unlimited()).await.unwrap();
        let work = async {
            toolbox().turn([ToolCall::new("1", "mail", json!({ "text": "hello" }))]).await;
            checkpoint.step("letter", &(), Effect::Once, async { Ok(Outcome::from(())) }).await?;
            Err::<Outcome<()>, _>(Kind::Overloaded.into())
        };
        checkpoint.step("item", &(), Effect::Repeatable, work).await.unwrap_err();
    }
    assert_eq!(mail.calls(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_item_that_is_held_up_by_its_checkpoint_leaves_the_batch_unfinished() {
    for has_new_input in [false, true] {
        let store = MemoryStore::new();
        for run in 0..2 {
            let checkpoint = Checkpoint::open(store.clone(), "night", &unlimited()).await.unwrap();
            let work = async |input: u64| {
                let pay = async { Err::<Outcome<()>, _>(Kind::Unknown.into()) };
                let paid = checkpoint.step("pay", &(), Effect::Repeatable, pay).await;
                checkpoint
                    .step("ship", &input, Effect::Once, async { Ok(Outcome::from(())) })
                    .await?;
                Ok(paid?)
            };
            let batch = Batch::new(Effect::Repeatable).checkpoint(&checkpoint).leave_unfinished();
            let input = futures_util::stream::iter([("item", if has_new_input { run } else { 0 })]);
            assert_eq!(batch.run(input, work).await.unwrap().is_finished(), run == 0);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_that_the_work_gave_up_on_decides_the_same_way_on_the_next_try() {
    let read = Script::<(), ()>::new([Step::hang(), Step::ok(())]);
    let (store, paid) = (MemoryStore::new(), std::sync::Mutex::new(Vec::new()));
    for _ in 0..3 {
        let checkpoint = Checkpoint::open(store.clone(), "night", &unlimited()).await.unwrap();
        let work = async {
            let look = read.clone().map_response(Outcome::from).oneshot(());
            let look = checkpoint.step("look", &(), Effect::Repeatable, look);
            let look = async {
                let first = async {
                    tokio::time::sleep(secs(9)).await;
                    Ok(Outcome::from(()))
                };
                checkpoint.step("first", &(), Effect::Repeatable, first).await?;
                look.await
            };
            let has_card = tokio::time::timeout(secs(10), look).await.ok().transpose()?.is_some();
            let way = if has_card { "card" } else { "bank" };
            let pay = async {
                paid.lock().unwrap().push(way);
                Ok(Outcome::from(()))
            };
            checkpoint.step(way, &(), Effect::Once, pay).await?;
            Err::<Outcome<()>, _>(Kind::Overloaded.into())
        };
        let error = checkpoint.step("item", &(), Effect::Repeatable, work).await.unwrap_err();
        assert_eq!(Failure::from(error).kind(), Kind::Overloaded);
    }
    assert_eq!(*paid.lock().unwrap(), ["bank"]);
}

#[tokio::test(start_paused = true)]
async fn a_try_that_ends_before_the_alternative_does_not_release_the_failed_step() {
    let card = Script::<(), ()>::new([Step::fail(Kind::InvalidRequest), Step::ok(())]);
    let store = MemoryStore::new();
    for run in 0..3 {
        let checkpoint = Checkpoint::open(store.clone(), "night", &unlimited()).await.unwrap();
        let work = async {
            let pay = card.clone().map_response(Outcome::from).oneshot(());
            match checkpoint.step("card", &(), Effect::Once, pay).await {
                Err(_) if run == 0 => {
                    checkpoint.step("bank", &(), Effect::Once, async { Ok(().into()) }).await?
                }
                other => other?,
            };
            Err::<Outcome<()>, _>(Kind::Overloaded.into())
        };
        checkpoint.step("item", &(), Effect::Repeatable, work).await.unwrap_err();
    }
    assert_eq!(card.calls(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_loop_that_gave_up_on_a_step_gives_up_on_it_again() {
    for alerts in [false, true] {
        let down = || Step::fail(Kind::Overloaded);
        let card = Script::<(), ()>::new([down(), down(), down(), Step::ok(())]);
        let store = MemoryStore::new();
        for _ in 0..3 {
            let checkpoint = Checkpoint::open(store.clone(), "night", &unlimited()).await.unwrap();
            let once = async |name| {
                checkpoint.step(name, &(), Effect::Once, async { Ok(Outcome::from(())) }).await
            };
            let work = async {
                for _ in 0..3 {
                    let pay = card.clone().map_response(Outcome::from).oneshot(());
                    checkpoint.step("card", &(), Effect::Once, pay).await.unwrap_err();
                    if alerts {
                        once("alert").await?;
                    }
                }
                once("bank").await?;
                Err::<Outcome<()>, _>(Kind::Unreachable.into())
            };
            checkpoint.step("item", &(), Effect::Repeatable, work).await.unwrap_err();
        }
        assert_eq!(card.calls(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_released_though_the_effect_beside_it_is_replayed_first() {
    for by in ["step", "turn_in", "turn"] {
        let mail = Script::<(), ()>::new([Step::fail(Kind::Overloaded), Step::ok(())]);
        let pay = Tool::new(
            "pay",
            "Pays.",
            Effect::Once,
            Script::<Query, Value>::new([Step::ok(json!(1))]),
        );
        let toolbox = Toolbox::builder().tool(pay).build().unwrap();
        let checkpoint = Checkpoint::open(MemoryStore::new(), "night", &unlimited()).await.unwrap();
        let work = async |_| {
            let charge = async {
                let read = tokio::time::sleep(secs(1));
                let read = async {
                    read.await;
                    Ok(Outcome::from(()))
                };
                checkpoint.step("read", &(), Effect::Repeatable, read).await.unwrap();
                let (calls, paid) =
                    ([ToolCall::new("1", "pay", json!({ "text": "order" }))], async {
                        Ok(Outcome::from(()))
                    });
                match by {
                    "step" => {
                        drop(checkpoint.step("charge", &(), Effect::Once, paid).await.unwrap())
                    }
                    "turn_in" => drop(toolbox.turn_in(&checkpoint, "charge", calls).await.unwrap()),
                    _ => drop(toolbox.turn(calls).await),
                }
            };
            let send = mail.clone().map_response(Outcome::from).oneshot(());
            let send = checkpoint.step("mail", &(), Effect::Once, send);
            Ok(futures_util::future::join(charge, send).await.1?)
        };
        let batch = Batch::new(Effect::Repeatable).further_passes(2).checkpoint(&checkpoint);
        let report = batch.run(numbers(1), work).await.unwrap();
        assert_eq!((report.counts.succeeded, mail.calls()), (1, 2), "{by}");
    }
}
