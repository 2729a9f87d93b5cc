//! A resumed model that does not say what it said before.

use tower::service_fn;
use tower_belay::{Attempt, Stack};
use tower_belay_agent::Tool;
use tower_belay_agent::checkpoint::Checkpoint;

use crate::durable::{crash, open, store, turn};
use crate::effects::{Refund, by_order, refund, shop};
use crate::*;

fn told(results: &[ToolResult]) -> Vec<(Status, bool)> {
    results.iter().map(|it| (it.status(), it.already_done())).collect()
}

#[tokio::test]
async fn a_reworded_call_gets_the_first_result_each_time_and_a_further_call_is_run() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
    turn(&toolbox, &store, "1", &[refund("A", 5)]).await.unwrap();
    for dollars in [6, 6, 7] {
        let results = turn(&toolbox, &store, "1", &[refund("A", dollars)]).await.unwrap();
        assert_eq!(
            (told(&results), results[0].data()),
            (vec![(Status::Degraded, true)], Some(&json!("paid")))
        );
        assert!(results[0].message().unwrap().contains(r#""dollars":5"#));
    }
    assert_eq!(bank.calls(), 1);
    assert_eq!(
        told(&turn(&toolbox, &store, "2", &[refund("B", 9)]).await.unwrap()),
        [(Status::Succeeded, false)]
    );
}

#[tokio::test]
async fn reordered_calls_each_find_their_effect_and_reworded_ones_are_all_held_back() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
    turn(&toolbox, &store, "1", &[refund("A", 5), refund("B", 5)]).await.unwrap();
    let results = turn(&toolbox, &store, "1", &[refund("C", 5), refund("B", 5), refund("A", 5)])
        .await
        .unwrap();
    assert_eq!((told(&results), bank.calls()), (vec![(Status::Succeeded, false); 3], 3));

    let calls = [refund("D", 9), refund("A", 9), refund("B", 5), refund("C", 5)];
    let results = turn(&toolbox, &store, "1", &calls).await.unwrap();
    assert_eq!(
        (&told(&results)[..2], bank.calls()),
        (&[(Status::Failed, false), (Status::Degraded, true)][..], 3)
    );
}

#[tokio::test]
async fn an_effect_is_found_in_an_earlier_or_a_later_turn_and_the_model_is_reminded() {
    let look = |text: &str| [ToolCall::new("0", "look", json!({ "text": text }))];
    for (first, second) in [
        ([look("a"), [refund("A", 5)]], [[refund("A", 6)], look("b")]),
        ([[refund("A", 5)], look("a")], [look("b"), [refund("A", 6)]]),
    ] {
        let ((toolbox, bank), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
        let mut results = Vec::new();
        for (name, calls) in ["1", "2", "1", "2"].into_iter().zip(first.iter().chain(&second)) {
            results.extend(turn(&toolbox, &store, name, calls).await.unwrap());
        }
        assert!(results[2].message().unwrap().contains(r#"refund {"#), "{:?}", results[2]);
        assert_eq!(bank.calls(), 1);
    }
}

#[tokio::test]
async fn a_reworded_call_shares_the_doubt_of_one_that_was_cut_off_even_if_it_is_keyed() {
    for effect in [Effect::Once, Effect::keyed("key")] {
        let (bank, (store, _folder)) = (Script::<Refund, ()>::new([Step::hang()]), store().await);
        let toolbox =
            Toolbox::builder().tool(Tool::new("refund", "", effect, bank.clone())).build().unwrap();
        crash(turn(&toolbox, &store, "1", &[refund("A", 5)]), || bank.calls() == 1).await;
        let results = turn(&toolbox, &store, "1", &[refund("A", 6)]).await.unwrap();
        assert_eq!((results[0].status(), bank.calls()), (Status::InDoubt, 1));
        assert_eq!(open(&store).await.in_doubt().await.unwrap().len(), 1);
        let message = results[0].message().unwrap();
        assert!(message.contains(". This call was not run. The doubt is about"), "{message}");
    }
}

#[tokio::test]
async fn a_step_that_had_an_effect_is_not_silently_done_again_for_a_new_input() {
    let (store, _folder) = store().await;
    let mailer =
        Stack::new(Effect::Once).named("mail").layer(service_fn(async |()| Ok::<_, Failure>(())));
    for (text, is_done) in [("Hello", true), ("Hi", false)] {
        let work = async { mailer.clone().oneshot(()).await.map(Outcome::from) };
        assert_eq!(
            open(&store).await.step("send", text, Effect::Repeatable, work).await.is_ok(),
            is_done
        );
    }
}

#[tokio::test(start_paused = true)]
async fn without_a_checkpoint_a_call_in_doubt_keeps_its_key_or_is_not_run_again() {
    let keys = Script::<Option<String>, ()>::new([Step::fail(Kind::Unknown)]);
    let backend = keys.clone();
    let send = move |_: Refund| {
        let backend = backend.clone();
        async move { backend.oneshot(Attempt::current().idempotency_key().map(Into::into)).await }
    };
    let random = |_: &Refund| Effect::keyed(rand::random::<u64>().to_string());
    let inner = Stack::new(Effect::Once).named("bank").layer(service_fn(send.clone()));
    for (tool, requests) in [
        (Tool::from_fn("refund", "", random, send), 2),
        (Tool::new("refund", "", Effect::Repeatable, inner), 3),
    ] {
        let toolbox = Toolbox::builder().tool(tool).build().unwrap();
        let run = unlimited();
        for _ in 0..2 {
            run.scope(toolbox.turn([refund("A", 5)])).await;
        }
        assert_eq!(keys.calls(), requests);
    }
    assert_eq!(keys.requests()[0], keys.requests()[1]);
}

#[tokio::test]
async fn workers_that_share_a_conversation_find_each_others_effects() {
    let ((toolbox, bank), (store, _folder)) =
        (shop(Step::ok("paid").after(secs(1) / 20), |it| it), store().await);
    let join = async || Checkpoint::join(store.clone(), "run", secs(60)).await.unwrap();
    let (first, second) = (join().await, join().await);
    let take = async |worker, name, dollars| {
        unlimited().scope(toolbox.turn_in(worker, name, [refund("A", dollars)])).await.unwrap()
    };
    tokio::join!(take(&first, "1", 5), take(&second, "1", 5));
    take(&first, "2", 6).await;
    take(&second, "2", 7).await;
    assert_eq!(bank.calls(), 2);
}

#[tokio::test]
async fn a_doubt_holds_when_its_arguments_are_respelt_or_its_tool_begins_to_name_its_effects() {
    let (store, _folder) = store().await;
    let ((unnamed, first), (named, second)) =
        (shop(Step::fail(Kind::Timeout), |it| it), shop(Step::ok("paid"), by_order));
    let respelt = ToolCall::new(
        "1",
        "refund",
        r#"{"order": "A", "dollars": 5, "why": "again", "note": null}"#,
    );
    for (toolbox, name, call) in [
        (&unnamed, "1", refund("A", 5)),
        (&unnamed, "2", respelt),
        (&named, "1", refund("A", 5)),
        (&named, "3", refund("A", 5)),
    ] {
        assert_eq!(
            turn(toolbox, &store, name, &[call]).await.unwrap()[0].status(),
            Status::InDoubt
        );
    }
    assert_eq!((first.calls(), second.calls()), (1, 0));
}

#[tokio::test]
async fn a_keyed_call_whose_resending_is_refused_is_listed_as_in_doubt() {
    let (bank, (store, _folder)) = (
        Script::<Refund, ()>::new([Step::hang(), Step::fail(Kind::InvalidRequest)]),
        store().await,
    );
    let toolbox = Toolbox::builder()
        .tool(Tool::new("refund", "", Effect::keyed("key"), bank.clone()))
        .build()
        .unwrap();
    crash(turn(&toolbox, &store, "1", &[refund("A", 5)]), || bank.calls() == 1).await;
    assert_eq!(
        turn(&toolbox, &store, "1", &[refund("A", 5)]).await.unwrap()[0].status(),
        Status::InDoubt
    );
    assert_eq!(open(&store).await.in_doubt().await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_plain_turn_inside_a_step_lists_its_doubt_and_repeats_nothing_after_a_crash() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
    bank.switch_to([Step::ok("paid"), Step::fail(Kind::Timeout), Step::hang()]);
    let agent = async |name, calls: Vec<ToolCall>| {
        let work = async { Ok(told(&toolbox.turn(calls).await).into()) };
        open(&store).await.step::<Vec<_>>(name, &(), Effect::Repeatable, work).await.unwrap().value
    };
    crash(agent("a", vec![refund("A", 5), refund("B", 5), refund("C", 5)]), || bank.calls() == 3)
        .await;
    let again = agent("a", vec![refund("A", 5), refund("B", 5), refund("C", 6)]).await;
    assert_eq!(
        again,
        [(Status::Succeeded, false), (Status::InDoubt, false), (Status::InDoubt, false)]
    );
    assert_eq!(agent("b", vec![refund("B", 5)]).await[0].0, Status::InDoubt);
    assert_eq!(
        turn(&toolbox, &store, "1", &[refund("B", 5)]).await.unwrap()[0].status(),
        Status::InDoubt
    );
    assert_eq!((open(&store).await.in_doubt().await.unwrap().len(), bank.calls()), (2, 3));
}

#[tokio::test]
async fn a_step_whose_model_has_been_told_of_an_effect_may_have_further_ones() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
    let agent = async |turns: Vec<Vec<ToolCall>>, crashes| {
        let work = async {
            let mut results = Vec::new();
            for calls in turns {
                results.extend(told(&toolbox.turn(calls).await));
            }
            if crashes {
                bank.switch_to([Step::hang()]);
                bank.clone().oneshot(Refund { order: String::new(), dollars: 0 }).await?;
            }
            Ok(results.into())
        };
        open(&store).await.step::<Vec<_>>("a", &(), Effect::Repeatable, work).await.unwrap().value
    };
    crash(agent(vec![vec![refund("A", 5)]], true), || bank.calls() == 2).await;
    bank.switch_to([Step::ok("paid")]);
    let results =
        agent(vec![vec![refund("B", 9), refund("A", 6)], vec![refund("B", 9)]], false).await;
    assert_eq!(
        results,
        [(Status::Degraded, true), (Status::Degraded, true), (Status::Succeeded, false)]
    );
}

#[tokio::test]
async fn one_items_change_of_mind_does_not_touch_anothers_calls() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
    let look = ToolCall::new("0", "look", json!({}));
    for items in
        [[("a", refund("A", 5)), ("b", refund("B", 5))], [("a", look), ("c", refund("A", 5))]]
    {
        let checkpoint = open(&store).await;
        for (item, call) in items {
            let work = async {
                toolbox.turn_in(&checkpoint, &format!("{item}/1"), [call]).await.unwrap();
                Err::<Outcome<()>, _>(Kind::Overloaded.into())
            };
            checkpoint.step(item, &(), Effect::Repeatable, work).await.unwrap_err();
        }
    }
    assert_eq!(bank.calls(), 3);
}

#[tokio::test]
async fn a_turn_that_follows_a_new_reply_replaces_the_old_one_whatever_it_is_called() {
    for (is_asked_again, payments) in [(true, 1), (false, 2)] {
        let ((toolbox, bank), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
        for process in [0, 1] {
            let (checkpoint, time) = (open(&store).await, process * u32::from(is_asked_again));
            for step in ["model", "log"] {
                let value = if step == "model" { time } else { 0 };
                let work = async { Ok(value.into()) };
                checkpoint.step::<u32>(step, &value, Effect::Repeatable, work).await.unwrap();
            }
            let name = format!("call {process}");
            toolbox.turn_in(&checkpoint, &name, [refund("A", 5 + process)]).await.unwrap();
        }
        assert_eq!(bank.calls(), payments);
    }
}

#[tokio::test]
async fn a_keyed_call_that_was_cut_off_and_is_not_asked_for_again_is_listed_as_in_doubt() {
    let (bank, (store, _folder)) = (Script::<Refund, ()>::new([Step::hang()]), store().await);
    let tool = Tool::new("refund", "", Effect::keyed("key"), bank.clone());
    let toolbox = Toolbox::builder().tool(tool).build().unwrap();
    crash(turn(&toolbox, &store, "1", &[refund("A", 5)]), || bank.calls() == 1).await;
    let results = turn(&toolbox, &store, "1", &[ToolCall::new("0", "look", "{}")]).await.unwrap();
    assert!(!results[0].message().unwrap().contains("do not repeat"));
    assert_eq!(open(&store).await.in_doubt().await.unwrap().len(), 1);
}

async fn reply(
    checkpoint: &Checkpoint,
    name: &str,
    time: u32,
    calls: &[ToolCall],
) -> Vec<ToolCall> {
    let work = async { Ok(calls.to_vec().into()) };
    checkpoint.step(name, &time, Effect::Repeatable, work).await.expect("a sound store").value
}

#[tokio::test]
async fn a_replayed_reply_is_the_same_turn_under_any_name() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
    for name in ["first try", "second try", "third try"] {
        let checkpoint = open(&store).await;
        let calls = reply(&checkpoint, "model", 0, &[refund("A", 5)]).await;
        toolbox.turn_in(&checkpoint, name, calls).await.unwrap();
    }
    assert_eq!(bank.calls(), 1);
}

#[tokio::test]
async fn a_call_that_moves_to_another_step_finds_its_effect() {
    for dollars in [5, 6] {
        let ((toolbox, bank), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
        let conversations = [vec![vec![], vec![refund("A", 5)]], vec![vec![refund("A", dollars)]]];
        for (time, turns) in (0..).zip(conversations) {
            let checkpoint = open(&store).await;
            for (at, calls) in turns.iter().enumerate() {
                let calls = reply(&checkpoint, &format!("model {at}"), time, calls).await;
                let work = async { Ok(toolbox.turn(calls.clone()).await.len().into()) };
                let name = format!("turn {at}");
                checkpoint.step::<usize>(&name, &calls, Effect::Repeatable, work).await.unwrap();
            }
        }
        assert_eq!(bank.calls(), 1);
    }
}

#[tokio::test]
async fn a_later_call_that_is_more_like_the_earlier_one_is_held_back_once_and_replays_so() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
    turn(&toolbox, &store, "0", &[refund("A", 5)]).await.unwrap();
    let calls = [("B", 7, 1), ("B", 7, 2), ("A", 6, 2), ("A", 5, 2), ("A", 6, 3)];
    for is_replay in [false, true] {
        for (at, (order, dollars, payments)) in calls.into_iter().enumerate() {
            turn(&toolbox, &store, &at.to_string(), &[refund(order, dollars)]).await.unwrap();
            assert_eq!(bank.calls(), if is_replay { 3 } else { payments }, "{at}");
        }
    }
}

#[tokio::test]
async fn a_rejected_or_pending_effect_needs_approval_for_a_smaller_sum_too() {
    for is_rejected in [true, false] {
        let (toolbox, bank) =
            shop(Step::ok("paid"), |it| by_order(it).needs_approval(|it| it.dollars > 9));
        let (store, _folder) = store().await;
        turn(&toolbox, &store, "1", &[refund("A", 50)]).await.unwrap_err();
        if is_rejected {
            let waiting = tower_belay_agent::checkpoint::awaiting_approval(&store).await.unwrap();
            waiting[0].reject(&store, "").await.unwrap();
        }
        turn(&toolbox, &store, "1", &[refund("A", 5)]).await.unwrap_err();
        assert_eq!(bank.calls(), 0);
    }
}
