//! Decisions and doubts that a later call could get around.

use tower_belay_agent::checkpoint::{Checkpoint, SqliteStore, awaiting_approval};

use crate::durable::{crash, open, store, turn};
use crate::effects::{Refunds, by_order, refund, shop};
use crate::*;

async fn decide(store: &SqliteStore, approves: bool) {
    let waiting = awaiting_approval(store).await.expect("a sound store").remove(0);
    let decided = match approves {
        true => waiting.approve(store, "").await,
        false => waiting.reject(store, "").await,
    };
    decided.expect("it was pending");
}

#[tokio::test]
async fn an_approval_or_an_open_question_does_not_outlast_its_rewording() {
    let named: fn(Refunds) -> Refunds = |it| by_order(it).needs_approval(|_| true);
    for configure in [named, |it| it.needs_approval(|_| true)] {
        let (toolbox, bank) = shop(Step::ok("paid"), configure);
        let (store, _folder) = store().await;
        turn(&toolbox, &store, "1", &[refund("A", 40)]).await.unwrap_err();
        for (dollars, approves) in [(50, true), (60, false), (50, true)] {
            turn(&toolbox, &store, "1", &[refund("A", dollars)]).await.unwrap_err();
            assert_eq!(awaiting_approval(&store).await.unwrap().len(), 1);
            decide(&store, approves).await;
        }
        assert_eq!(bank.calls(), 0);
        turn(&toolbox, &store, "1", &[refund("A", 50)]).await.unwrap();
        assert_eq!(bank.calls(), 1);
    }
}

#[tokio::test]
async fn a_later_call_that_is_as_like_an_effect_as_its_supposed_rewording_is_held_back() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
    for (name, order, dollars) in [("1", "A", 5), ("1", "B", 5), ("2", "A", 6)] {
        turn(&toolbox, &store, name, &[refund(order, dollars)]).await.unwrap();
    }
    assert_eq!(bank.calls(), 1);
}

#[tokio::test]
async fn a_call_in_place_of_a_rejected_or_pending_one_needs_approval_however_small() {
    for is_rejected in [true, false] {
        let (toolbox, bank) = shop(Step::ok("paid"), |it| it.needs_approval(|it| it.dollars > 9));
        let (store, _folder) = store().await;
        turn(&toolbox, &store, "1", &[refund("A", 50)]).await.unwrap_err();
        if is_rejected {
            decide(&store, false).await;
        }
        turn(&toolbox, &store, "1", &[refund("A", 5)]).await.unwrap_err();
        assert_eq!(bank.calls(), 0);
    }
}

#[tokio::test]
async fn a_reworded_call_goes_on_sharing_a_doubt_until_it_is_resolved() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::hang(), |it| it), store().await);
    crash(turn(&toolbox, &store, "1", &[refund("A", 5)]), || bank.calls() == 1).await;
    bank.switch_to([Step::ok("paid")]);
    for name in ["1", "2"] {
        let results = turn(&toolbox, &store, name, &[refund("A", 6)]).await.unwrap();
        assert_eq!(results[0].status(), Status::InDoubt);
    }
    let checkpoint = open(&store).await;
    checkpoint.resolve(&checkpoint.in_doubt().await.unwrap()[0], None::<()>).await.unwrap();
    drop(checkpoint);
    let results = turn(&toolbox, &store, "3", &[refund("A", 6)]).await.unwrap();
    assert_eq!((results[0].status(), bank.calls()), (Status::Succeeded, 2));
}

#[tokio::test]
async fn a_conversation_that_starts_over_under_other_names_is_told_of_its_effect_once() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
    for (name, is_held, payments) in [("x", false, 1), ("y", true, 1), ("z", false, 2)] {
        let results = turn(&toolbox, &store, name, &[refund("A", 5)]).await.unwrap();
        assert_eq!((results[0].already_done(), bank.calls()), (is_held, payments));
    }
}

#[tokio::test]
async fn plain_and_checkpointed_turns_of_one_run_do_not_repeat_each_others_effects() {
    for (step, dollars, is_plain_first, payments) in [
        (Step::ok("paid"), 5, false, 1),
        (Step::fail(Kind::Timeout), 5, false, 1),
        (Step::ok("paid"), 50, false, 0),
        (Step::ok("paid"), 5, true, 1),
        (Step::fail(Kind::Timeout), 5, true, 1),
    ] {
        let (toolbox, bank) = shop(step, |it| by_order(it).needs_approval(|it| it.dollars > 9));
        let ((store, _folder), run) = (store().await, unlimited());
        let checkpoint = Checkpoint::open(store, "run", &run).await.unwrap();
        if is_plain_first {
            run.scope(toolbox.turn([refund("A", 5)])).await;
        }
        toolbox.turn_in(&checkpoint, "1", [refund("A", dollars)]).await.unwrap();
        run.scope(toolbox.turn([refund("A", 5)])).await;
        assert_eq!(bank.calls(), payments);
    }
}

#[tokio::test]
async fn two_steps_cannot_share_a_turns_name() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
    for (item, is_taken) in [("a", true), ("b", false)] {
        let checkpoint = open(&store).await;
        let work =
            async { Ok(toolbox.turn_in(&checkpoint, "1", [refund(item, 5)]).await.is_ok().into()) };
        let outcome = checkpoint.step::<bool>(item, &(), Effect::Repeatable, work).await.unwrap();
        assert_eq!((outcome.value, bank.calls()), (is_taken, 1));
    }
}

#[tokio::test]
async fn a_call_in_place_of_a_rejected_or_pending_one_needs_approval_in_any_turn() {
    let (look, large, small) =
        (ToolCall::new("0", "look", json!({ "text": "a" })), refund("A", 50), refund("A", 5));
    for is_rejected in [true, false] {
        for (first, second) in
            [(vec![&large], vec![&look, &small]), (vec![&look, &large], vec![&small])]
        {
            let (toolbox, bank) =
                shop(Step::ok("paid"), |it| it.needs_approval(|it| it.dollars > 9));
            let (store, _folder) = store().await;
            for (calls, rejects) in [(first, is_rejected), (second, false)] {
                let checkpoint = open(&store).await;
                for (name, call) in ["1", "2"].into_iter().zip(calls) {
                    toolbox.turn_in(&checkpoint, name, [call.clone()]).await.unwrap();
                }
                assert_eq!((awaiting_approval(&store).await.unwrap().len(), bank.calls()), (1, 0));
                if rejects {
                    decide(&store, false).await;
                }
            }
        }
    }
}

#[tokio::test]
async fn a_later_call_is_held_back_even_if_the_supposed_rewording_shares_more_words() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
    for (name, order) in
        [("1", "A: it came in pieces"), ("1", "B: it came in pieces"), ("2", "A: broken")]
    {
        turn(&toolbox, &store, name, &[refund(order, 5)]).await.unwrap();
    }
    assert_eq!(bank.calls(), 1);
}

#[tokio::test]
async fn an_effect_that_a_crash_cuts_off_counts_against_the_limit_on_calls() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::hang(), |it| it), store().await);
    let take = async |name, order| {
        let run = tower_belay::Run::builder().max_calls(2).build().unwrap();
        let checkpoint = Checkpoint::open(store.clone(), "run", &run).await.unwrap();
        toolbox.turn_in(&checkpoint, name, [refund(order, 5)]).await.unwrap()
    };
    crash(take("1", "A"), || bank.calls() == 1).await;
    bank.switch_to([Step::ok("paid")]);
    take("2", "B").await;
    take("3", "C").await;
    assert_eq!(bank.calls(), 2);
}

#[tokio::test]
async fn a_call_that_an_approver_has_changed_shares_its_doubt_with_an_equal_one() {
    for is_small_first in [false, true] {
        let (toolbox, bank) =
            shop(Step::fail(Kind::Timeout), |it| it.needs_approval(|it| it.dollars > 9));
        let (store, _folder) = store().await;
        if is_small_first {
            turn(&toolbox, &store, "0", &[refund("A", 5)]).await.unwrap();
        }
        turn(&toolbox, &store, "1", &[refund("A", 50)]).await.unwrap_err();
        let waiting = awaiting_approval(&store).await.unwrap().remove(0);
        waiting.approve_with(&store, json!({ "order": "A", "dollars": 5 }), "").await.unwrap();
        turn(&toolbox, &store, "1", &[refund("A", 50)]).await.unwrap();
        let results = turn(&toolbox, &store, "2", &[refund("A", 5)]).await.unwrap();
        assert_eq!((results[0].status(), bank.calls()), (Status::InDoubt, 1));
    }
}

#[tokio::test]
async fn a_keyed_step_that_was_cut_off_and_not_sent_again_is_listed_and_not_deleted() {
    let ((store, _folder), has_begun) = (store().await, std::cell::Cell::new(false));
    let work = async {
        has_begun.set(true);
        std::future::pending::<Result<Outcome<()>, Failure>>().await
    };
    crash(async { open(&store).await.step("pay", &(), Effect::keyed("key"), work).await }, || {
        has_begun.get()
    })
    .await;
    let run = tower_belay_agent::checkpoint::list(&store).await.unwrap().remove(0).name;
    assert!(!tower_belay_agent::checkpoint::delete_unless_in_doubt(&store, &run).await.unwrap());
    let checkpoint = open(&store).await;
    checkpoint.finish().await.unwrap();
    assert_eq!(checkpoint.in_doubt().await.unwrap(), ["pay"]);
}

#[tokio::test]
async fn a_tool_that_comes_to_name_its_effects_knows_those_that_it_has_had() {
    for step in [Step::ok("paid"), Step::fail(Kind::Timeout)] {
        let ((before, first), (after, second)) =
            (shop(step, |it| it), shop(Step::ok("paid"), by_order));
        let (store, _folder) = store().await;
        turn(&before, &store, "1", &[refund("A", 5)]).await.unwrap();
        for name in ["1", "2"] {
            turn(&after, &store, name, &[refund("A", 6)]).await.unwrap();
        }
        assert_eq!((first.calls(), second.calls()), (1, 0));
    }
}

#[tokio::test]
async fn a_rewording_is_told_of_the_result_once_its_doubt_is_resolved_as_done() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::hang(), |it| it), store().await);
    crash(turn(&toolbox, &store, "1", &[refund("A", 5)]), || bank.calls() == 1).await;
    bank.switch_to([Step::ok("paid")]);
    turn(&toolbox, &store, "1", &[refund("A", 6)]).await.unwrap();
    let checkpoint = open(&store).await;
    checkpoint.resolve(&checkpoint.in_doubt().await.unwrap()[0], Some("paid")).await.unwrap();
    for name in ["1", "2"] {
        toolbox.turn_in(&checkpoint, name, [refund("A", 6)]).await.unwrap();
    }
    assert_eq!(bank.calls(), 1);
}

#[tokio::test]
async fn a_call_that_was_held_back_for_an_effect_in_doubt_stays_held() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::hang(), |it| it), store().await);
    crash(turn(&toolbox, &store, "1", &[refund("A", 5)]), || bank.calls() == 1).await;
    bank.switch_to([Step::ok("paid")]);
    for (name, order) in [("1", "C"), ("2", "A"), ("3", "A")] {
        turn(&toolbox, &store, name, &[refund(order, 6)]).await.unwrap();
    }
    assert_eq!(bank.calls(), 1);
}

#[tokio::test]
async fn a_step_that_is_resolved_as_not_done_replays_the_effects_that_it_had() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
    for ending in [Err(Kind::QuotaExhausted.into()), Ok(Outcome::from(()))] {
        let checkpoint = open(&store).await;
        for step in checkpoint.in_doubt().await.unwrap() {
            checkpoint.resolve(&step, None::<()>).await.unwrap();
        }
        let (is_done, work) = (ending.is_ok(), async {
            toolbox.turn([refund("A", 5)]).await;
            ending
        });
        assert_eq!(
            (checkpoint.step("item", &(), Effect::Repeatable, work).await.is_ok(), bank.calls()),
            (is_done, 1)
        );
    }
}

#[tokio::test]
async fn a_plain_turn_is_bound_by_what_an_earlier_process_saved() {
    let named: fn(Refunds) -> Refunds = |it| by_order(it).needs_approval(|it| it.dollars > 9);
    let strict: fn(Refunds) -> Refunds = |it| it.needs_approval(|_| true);
    let lax: fn(Refunds) -> Refunds = |it| it;
    for (step, before, dollars, after, status) in [
        (Step::fail(Kind::Timeout), lax, 5, lax, Status::InDoubt),
        (Step::ok("paid"), named, 5, named, Status::Succeeded),
        (Step::ok("paid"), named, 50, named, Status::Failed),
        (Step::ok("paid"), strict, 5, lax, Status::Failed),
    ] {
        let ((store, _folder), run) = (store().await, unlimited());
        if turn(&shop(step, before).0, &store, "1", &[refund("A", dollars)]).await.is_err() {
            decide(&store, false).await;
        }
        let _checkpoint = Checkpoint::open(store, "run", &run).await.unwrap();
        let (toolbox, bank) = shop(Step::ok("paid"), after);
        let results = run.scope(toolbox.turn([refund("A", 5), refund("B", 5)])).await;
        assert_eq!((results[0].status(), bank.calls()), (status, 1));
    }
}

#[tokio::test]
async fn a_step_that_is_done_again_does_not_repeat_what_a_later_step_did_in_its_place() {
    let (store, _folder) = store().await;
    let (lost, paid) = (shop(Step::fail(Kind::Timeout), |it| it), shop(Step::ok("paid"), |it| it));
    let pay = async |checkpoint: &Checkpoint, toolbox: &Toolbox, name| {
        let work = async { Ok(toolbox.turn([refund("A", 5)]).await[0].status().into()) };
        checkpoint.step::<Status>(name, "", Effect::Repeatable, work).await.unwrap().value
    };
    let checkpoint = open(&store).await;
    pay(&checkpoint, &lost.0, "1").await;
    checkpoint.resolve(&checkpoint.in_doubt().await.unwrap()[0], None::<()>).await.unwrap();
    pay(&checkpoint, &paid.0, "2").await;
    drop(checkpoint);
    assert_eq!(pay(&open(&store).await, &paid.0, "1").await, Status::Succeeded);
    assert_eq!(paid.1.calls(), 1);
}

#[tokio::test]
async fn a_run_does_not_start_afresh_until_a_decision_has_been_used_or_passed_over() {
    let (toolbox, _) = shop(Step::ok("paid"), |it| it.needs_approval(|_| true));
    for (within, answer) in [
        (false, None),
        (false, Some(false)),
        (false, Some(true)),
        (true, Some(false)),
        (true, Some(true)),
    ] {
        let (store, _folder) = store().await;
        let checkpoint = open(&store).await;
        let pause = async {
            toolbox.turn_in(&checkpoint, "1", [refund("A", 5)]).await.unwrap();
            Err::<Outcome<()>, Failure>(Kind::Unknown.into())
        };
        _ = match within {
            true => {
                checkpoint.step("item", "", Effect::Repeatable, pause).await.map_err(Failure::from)
            }
            false => pause.await,
        };
        drop(checkpoint);
        decide(&store, true).await;

        let checkpoint = open(&store).await;
        if let Some(is_answered) = answer {
            let ending = is_answered.then(|| ().into()).ok_or(Kind::InvalidRequest.into());
            _ = checkpoint.step::<()>("item", "", Effect::Repeatable, async { ending }).await;
        }
        checkpoint.finish().await.unwrap();
        let is_finished = tower_belay_agent::checkpoint::list(&store).await.unwrap()[0].finished;
        assert_eq!(is_finished, answer == Some(true), "{within} {answer:?}");
    }
}

#[tokio::test]
async fn changed_arguments_whose_call_has_failed_are_not_used_again_unasked() {
    let (toolbox, bank) = shop(Step::fail(Kind::InvalidRequest), |it| it.needs_approval(|_| true));
    let (store, _folder) = store().await;
    let waiting = async || awaiting_approval(&store).await.unwrap().remove(0);
    turn(&toolbox, &store, "1", &[refund("A", 200)]).await.unwrap_err();
    waiting()
        .await
        .approve_with(&store, json!({ "order": "A", "dollars": 150 }), "")
        .await
        .unwrap();
    turn(&toolbox, &store, "1", &[refund("A", 200)]).await.unwrap();
    bank.switch_to([Step::ok("paid")]);
    turn(&toolbox, &store, "2", &[refund("A", 150)]).await.unwrap_err();
    waiting().await.reject(&store, "").await.unwrap();
    turn(&toolbox, &store, "2", &[refund("A", 150)]).await.unwrap();

    turn(&toolbox, &store, "3", &[refund("A", 200)]).await.unwrap_err();
    waiting().await.approve(&store, "").await.unwrap();
    turn(&toolbox, &store, "3", &[refund("A", 200)]).await.unwrap();
    assert_eq!(Vec::from_iter(bank.requests().iter().map(|it| it.dollars)), [150, 200]);
}
