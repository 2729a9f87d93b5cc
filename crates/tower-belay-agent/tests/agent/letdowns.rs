//! What a step that has failed replays on its next try, and what it works out again.

use tower_belay::FallbackLayer;
use tower_belay_agent::checkpoint::{Checkpoint, MemoryStore};
use tower_belay_agent::{Batch, Tool, Turn};

use crate::batch::numbers;
use crate::toolbox::Query;
use crate::*;

fn mailer() -> (Script<Query, Value>, impl Fn() -> Toolbox) {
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
