//! Effects, approvals and reservations across processes. Dropping a future stands for a crash.

use tokio::time::timeout;
use tower_belay::event::What;
use tower_belay::{Attempt, Events, Meter, Price, SpendLayer, Usage};
use tower_belay_agent::checkpoint::{self, Checkpoint, SqliteStore};
use tower_belay_agent::{Batch, Tool, Turn};

use crate::effects::{Refund, by_order, refund, shop};
use crate::*;

pub(crate) async fn store() -> (SqliteStore, tempfile::TempDir) {
    let folder = tempfile::tempdir().expect("a folder");
    (SqliteStore::open(folder.path().join("a.db")).await.expect("a store"), folder)
}

pub(crate) async fn open(store: &SqliteStore) -> Checkpoint {
    Checkpoint::open(store.clone(), "run", &unlimited()).await.expect("no other owner")
}

pub(crate) async fn turn(
    toolbox: &Toolbox,
    store: &SqliteStore,
    name: &str,
    calls: &[ToolCall],
) -> Result<Vec<ToolResult>, Vec<ToolCall>> {
    match toolbox.turn_in(&open(store).await, name, calls.to_vec()).await.expect("a sound store") {
        Turn::Done(results) => Ok(results),
        Turn::Paused(waiting) => Err(waiting),
        other => panic!("{other:?}"),
    }
}

/// Drops `work` once `has_begun`.
pub(crate) async fn crash(work: impl Future, has_begun: impl Fn() -> bool) {
    let mut work = std::pin::pin!(work);
    while !has_begun() {
        assert!(timeout(Duration::from_millis(5), &mut work).await.is_err(), "it ended");
    }
}

#[tokio::test]
async fn a_turn_pauses_until_each_call_is_decided_and_the_model_reads_the_notes() {
    let (toolbox, bank) = shop(Step::ok("paid"), |it| it.needs_approval(|it| it.dollars > 9));
    let ((store, _folder), calls) =
        (store().await, [refund("A", 5), refund("B", 50), refund("C", 70)]);
    assert_eq!(turn(&toolbox, &store, "1", &calls).await.unwrap_err(), calls[1..]);
    let [first, second] = &checkpoint::awaiting_approval(&store).await.unwrap()[..] else {
        panic!("not two")
    };

    first.approve(&store, "As a favour.").await.unwrap();
    first.reject(&store, "").await.expect_err("it has been decided");
    assert_eq!(turn(&toolbox, &store, "1", &calls).await.unwrap_err(), calls[2..]);
    second.reject(&store, "Too much.").await.unwrap();
    let results = turn(&toolbox, &store, "1", &calls).await.unwrap();

    let statuses: Vec<_> = results.iter().map(ToolResult::status).collect();
    assert_eq!(statuses, [Status::Succeeded, Status::Succeeded, Status::Failed]);
    assert!(results[1].message().unwrap().ends_with("As a favour."));
    assert!(results[2].message().unwrap().ends_with("Too much."));
    assert_eq!(bank.requests().into_iter().map(|it| it.order).collect::<Vec<_>>(), ["A", "B"]);
}

#[tokio::test]
async fn an_approval_covers_only_the_arguments_that_were_shown() {
    let ((toolbox, bank), (store, _folder)) =
        (shop(Step::ok("paid"), |it| it.needs_approval(|_| true)), store().await);
    turn(&toolbox, &store, "1", &[refund("A", 5)]).await.unwrap_err();
    checkpoint::awaiting_approval(&store).await.unwrap()[0].approve(&store, "").await.unwrap();
    turn(&toolbox, &store, "1", &[refund("A", 500)]).await.unwrap_err();
    assert_eq!(bank.calls(), 0);
}

#[tokio::test]
async fn an_effect_that_a_crash_cut_off_stays_in_doubt_until_it_is_resolved() {
    let ((toolbox, bank), (store, _folder)) = (shop(Step::hang(), by_order), store().await);
    crash(turn(&toolbox, &store, "1", &[refund("A", 5)]), || bank.calls() == 1).await;
    for name in ["1", "2"] {
        let results = turn(&toolbox, &store, name, &[refund("A", 5)]).await.unwrap();
        assert_eq!(results[0].status(), Status::InDoubt);
    }
    assert!(!checkpoint::delete_unless_in_doubt(&store, "run").await.unwrap());

    open(&store).await.resolve("effect/refund/A/0", Some("paid")).await.unwrap();
    let results = turn(&toolbox, &store, "3", &[refund("A", 5)]).await.unwrap();
    assert_eq!(
        (results[0].already_done(), results[0].data(), bank.calls()),
        (true, Some(&json!("paid")), 1)
    );
    assert!(checkpoint::delete_unless_in_doubt(&store, "run").await.unwrap());
}

#[tokio::test]
async fn a_model_that_has_only_heard_of_a_doubt_is_told_its_result_before_it_may_call_again() {
    let ((toolbox, bank), (store, _folder)) =
        (shop(Step::fail(Kind::Timeout), |it| it), store().await);
    turn(&toolbox, &store, "1", &[refund("A", 5)]).await.unwrap();
    let steps = checkpoint::inspect(&store, "run").await.unwrap();
    let doubt = steps.iter().find(|it| it.in_doubt).unwrap();
    assert!(doubt.arguments.as_ref().unwrap().contains(r#""order":"A""#));

    bank.switch_to([Step::ok("paid")]);
    let checkpoint = open(&store).await;
    checkpoint.resolve(&doubt.name, Some("by hand")).await.unwrap();
    for (name, data, calls) in [("2", "by hand", 1), ("1", "by hand", 1), ("3", "paid", 2)] {
        let turn = toolbox.turn_in(&checkpoint, name, [refund("A", 5)]).await.unwrap();
        let Turn::Done(results) = turn else { panic!("{turn:?}") };
        assert_eq!((results[0].data(), bank.calls()), (Some(&json!(data)), calls), "{name}");
    }
}

#[tokio::test]
async fn calls_that_are_answered_without_being_run_count_against_the_limits() {
    for (step, last) in
        [(Step::ok("paid"), Status::Skipped), (Step::fail(Kind::Timeout), Status::InDoubt)]
    {
        let ((toolbox, bank), (store, _folder)) = (shop(step, by_order), store().await);
        let run = Run::builder().max_calls(3).build().unwrap();
        let checkpoint = Checkpoint::open(store, "run", &run).await.unwrap();
        let mut results = Vec::new();
        for name in ["1", "2", "2", "3", "4"] {
            let turn = toolbox.turn_in(&checkpoint, name, [refund("A", 5)]).await.unwrap();
            let Turn::Done(done) = turn else { panic!("{turn:?}") };
            results.extend(done);
        }
        let limits = Vec::from_iter(results.iter().map(ToolResult::limit));
        assert_eq!(limits, [None, None, None, None, Some(Limit::Calls)]);
        assert_eq!((results[4].status(), bank.calls()), (last, 1));
    }
}

#[tokio::test]
async fn doubt_that_is_found_after_a_crash_is_reported_once() {
    let ((store, _folder), bank) = (store().await, Script::<(), ()>::new([Step::hang()]));
    let (heard, doubts) = std::sync::mpsc::channel();
    let events = Events::new().listen(move |event| heard.send(event.what()).unwrap());
    let pay = async || {
        let work = async { bank.clone().oneshot(()).await.map(Outcome::from) };
        open(&store).await.events(events.clone()).step("pay", &(), Effect::Once, work).await
    };
    crash(pay(), || bank.calls() == 1).await;
    assert!(pay().await.is_err() && pay().await.is_err());
    assert_eq!(doubts.try_iter().collect::<Vec<_>>(), [What::InDoubt]);
}

#[tokio::test]
async fn a_finished_once_step_with_a_changed_input_waits_for_a_redo() {
    let (store, _folder) = store().await;
    let pay = async |sum: u32| {
        let paid =
            open(&store).await.step("pay", &sum, Effect::Once, async { Ok(sum.into()) }).await;
        paid.map(|it| it.value).map_err(|error| error.to_string())
    };
    assert_eq!(pay(5).await, Ok(5));
    assert!(pay(6).await.unwrap_err().contains("its input has changed"));
    open(&store).await.redo("pay").await.unwrap();
    assert_eq!(pay(6).await, Ok(6));
}

#[tokio::test]
async fn looking_at_a_finished_run_leaves_it_whole() {
    let (store, _folder) = store().await;
    let run = open(&store).await;
    run.step("a", &(), Effect::Once, async { Ok(7.into()) }).await.unwrap();
    run.finish().await.unwrap();
    for _ in 0..2 {
        assert_eq!(checkpoint::inspect(&store, "run").await.unwrap()[0].result, Some(json!(7)));
    }
    checkpoint::inspect(&store, "typo").await.unwrap_err();
}

#[tokio::test]
async fn two_steps_or_items_cannot_share_a_name() {
    let (store, _folder) = store().await;
    let run = open(&store).await;
    run.step("a", &1, Effect::Repeatable, async { Ok(1.into()) }).await.unwrap();
    let error = run.step("a", &2, Effect::Repeatable, async { Ok(2.into()) }).await.unwrap_err();
    assert!(error.to_string().contains("two steps"), "{error}");

    let items = futures_util::stream::iter([("x", 1), ("x", 2)]);
    let batch = Batch::new(Effect::Once).checkpoint(&run);
    let report = batch.run(items, async |n: u8| Ok(n.into())).await.unwrap();
    assert_eq!((report.counts.succeeded, report.counts.failed), (1, 1));
}

#[tokio::test]
async fn a_crash_keeps_what_was_spent_and_reserved_and_an_end_keeps_only_what_was_spent() {
    let (store, _folder) = store().await;
    let model = Script::new([Step::ok(()), Step::hang(), Step::ok(())]);
    let meter = Meter::tokens(|()| Usage::new(100, 0), |()| Some(Usage::new(10, 0)));
    let metered =
        SpendLayer::new(meter.price(Price::per_million_tokens(2_000_000, 0))).layer(model.clone());
    let resume = async || {
        let run = Run::builder().max_money(10_000).build().unwrap();
        let checkpoint = Checkpoint::open(store.clone(), "run", &run).await.unwrap();
        (checkpoint, [Limit::Tokens, Limit::Money].map(|what| run.budget().spent(what)))
    };
    let ask_twice = async || {
        let work = async {
            metered.clone().oneshot(()).await?;
            metered.clone().oneshot(()).await.map(Outcome::from)
        };
        resume().await.0.step("ask", &(), Effect::Repeatable, work).await.unwrap()
    };
    crash(ask_twice(), || model.calls() == 2).await;
    assert_eq!(resume().await.1, [110, 220]);
    ask_twice().await;
    assert_eq!(resume().await.1, [130, 260]);
}

#[tokio::test]
async fn a_doubt_outlasts_finish_and_one_resolved_as_not_done_is_sent_on_resuming() {
    let ((toolbox, bank), (store, _folder)) =
        (shop(Step::fail(Kind::Timeout), by_order), store().await);
    for _ in 0..2 {
        assert_eq!(
            turn(&toolbox, &store, "1", &[refund("A", 5)]).await.unwrap()[0].status(),
            Status::InDoubt
        );
        open(&store).await.finish().await.unwrap();
    }
    bank.switch_to([Step::ok("paid")]);
    open(&store).await.resolve("effect/refund/A/0", None::<()>).await.unwrap();
    let results = turn(&toolbox, &store, "1", &[refund("A", 5)]).await.unwrap();
    assert_eq!((results[0].status(), bank.calls()), (Status::Succeeded, 2));
}

#[tokio::test]
async fn nothing_runs_ahead_of_a_call_that_awaits_approval() {
    let (toolbox, bank) = shop(Step::ok("paid"), |it| it.needs_approval(|it| it.dollars > 9));
    let ((store, _folder), calls) = (store().await, [refund("A", 50), refund("B", 5)]);
    assert_eq!(
        (turn(&toolbox, &store, "1", &calls).await.unwrap_err(), bank.calls()),
        (calls[..1].to_vec(), 0)
    );
    open(&store).await.finish().await.unwrap();
    checkpoint::awaiting_approval(&store).await.unwrap()[0].approve(&store, "").await.unwrap();
    turn(&toolbox, &store, "1", &calls).await.unwrap();
    assert_eq!(Vec::from_iter(bank.requests().into_iter().map(|it| it.order)), ["A", "B"]);
    assert!(turn(&toolbox, &store, "2", &calls[..1]).await.unwrap()[0].already_done());
    turn(&toolbox, &store, "3", &calls[..1]).await.expect_err("an approval covers one payment");
}

#[tokio::test]
async fn a_decision_or_a_pending_one_stands_under_a_laxer_rule_and_a_new_id() {
    let ((strict, _), (lax, bank)) =
        (shop(Step::ok("paid"), |it| it.needs_approval(|_| true)), shop(Step::ok("paid"), |it| it));
    let (store, _folder) = store().await;
    let again = |order| [ToolCall::new("new", "refund", refund(order, 5).arguments().to_string())];
    turn(&strict, &store, "1", &[refund("A", 5), refund("B", 5)]).await.unwrap_err();
    turn(&lax, &store, "1", &[refund("A", 5), refund("B", 5)]).await.unwrap_err();
    let [first, second] = &checkpoint::awaiting_approval(&store).await.unwrap()[..] else {
        panic!("not two")
    };
    first.reject(&store, "").await.unwrap();
    second.approve(&store, "").await.unwrap();

    let results = turn(&lax, &store, "1", &[again("A"), again("B")].concat()).await.unwrap();
    let told = Vec::from_iter(results.iter().map(|it| (it.id(), it.status())));
    assert_eq!(told, [("new", Status::Failed), ("new", Status::Succeeded)]);
    assert_eq!(turn(&lax, &store, "2", &again("A")).await.unwrap()[0].status(), Status::Failed);
    turn(&lax, &store, "3", &[refund("A", 6)])
        .await
        .expect_err("it may be the rejected call in other words");
    assert_eq!(
        turn(&strict, &store, "1", &[refund("A", 5), refund("B", 5)]).await.unwrap()[1].id(),
        "B-5"
    );
    assert_eq!(bank.calls(), 1);
}

#[tokio::test]
async fn a_keyed_tool_that_is_cut_off_keeps_its_first_key() {
    let (keys, (store, _folder)) =
        (Script::<String, ()>::new([Step::hang(), Step::ok(())]), store().await);
    let backend = keys.clone();
    let charge = move |_: Refund| {
        let backend = backend.clone();
        async move {
            assert_eq!(Checkpoint::key().as_deref(), Attempt::current().idempotency_key());
            backend.oneshot(Checkpoint::key().unwrap().to_string()).await
        }
    };
    let random = |_: &Refund| Effect::keyed(rand::random::<u64>().to_string());
    let toolbox =
        Toolbox::builder().tool(Tool::from_fn("refund", "", random, charge)).build().unwrap();
    crash(turn(&toolbox, &store, "1", &[refund("A", 5)]), || keys.calls() == 1).await;
    for (name, dollars) in [("1", 5), ("2", 6)] {
        assert_eq!(
            turn(&toolbox, &store, name, &[refund("A", dollars)]).await.unwrap()[0].status(),
            Status::Succeeded
        );
    }
    let [first, second, third] = &keys.requests()[..] else { panic!("not three") };
    assert!(first == second && second != third);
}

#[tokio::test]
async fn a_result_that_would_not_come_back_is_an_error_and_its_effect_is_not_repeated() {
    #[derive(Debug, serde::Serialize, serde::Deserialize)]
    struct Receipt {
        #[serde(skip_serializing_if = "Vec::is_empty")]
        notes: Vec<u8>,
        score: Option<f64>,
    }

    for (notes, score) in [(vec![], None), (vec![1], Some(f64::NAN))] {
        let ((store, _folder), bank) = (store().await, Script::<(), ()>::new([Step::ok(())]));
        let pay = async || {
            let receipt = |()| Receipt { notes: notes.clone(), score }.into();
            let work = async { bank.clone().oneshot(()).await.map(receipt) };
            open(&store).await.step::<Receipt>("pay", &(), Effect::Once, work).await
        };
        for _ in 0..2 {
            assert!(pay().await.unwrap_err().to_string().contains("could not be saved"));
        }
        open(&store).await.resolve("pay", Some(json!({ "notes": [2] }))).await.unwrap();
        assert_eq!((pay().await.unwrap().value.notes, bank.calls()), (vec![2], 1));
    }
}

#[tokio::test]
async fn a_set_that_comes_back_in_another_order_is_the_same_result() {
    let ((store, _folder), set) =
        (store().await, std::collections::HashSet::<u8>::from_iter(0..99));
    let saved =
        open(&store).await.step("a", &(), Effect::Once, async { Ok(set.clone().into()) }).await;
    assert_eq!(saved.unwrap().value, set);
}

#[tokio::test]
async fn a_batch_with_a_toolbox_stays_unfinished_after_a_bad_key_or_a_quick_decision() {
    for has_bad_key in [true, false] {
        let (toolbox, bank) = shop(Step::ok("paid"), |it| it.needs_approval(|it| it.dollars > 9));
        let (store, _folder) = store().await;
        for is_first in [true, false] {
            let checkpoint = open(&store).await;
            let item = async |order: &'static str| {
                if has_bad_key && is_first && order == "A" {
                    return Err(Kind::Auth.into());
                }
                let call = refund(order, if order == "A" && !has_bad_key { 50 } else { 5 });
                if let Turn::Paused(_) = toolbox.turn_in(&checkpoint, order, [call]).await.unwrap()
                {
                    checkpoint::awaiting_approval(&store).await.unwrap()[0]
                        .approve(&store, "")
                        .await
                        .unwrap();
                    return Err(Kind::InvalidRequest.into());
                }
                Ok::<_, Failure>(Outcome::from(()))
            };
            let items = futures_util::stream::iter([("A", "A"), ("B", "B")]);
            Batch::new(Effect::Repeatable).checkpoint(&checkpoint).run(items, item).await.unwrap();
            assert_eq!(bank.calls(), if is_first { 1 } else { 2 });
        }
    }
}

#[tokio::test]
async fn an_effect_that_did_not_happen_is_sent_although_its_step_had_finished() {
    let bank = Script::<Refund, ()>::new([Step::fail(Kind::Timeout), Step::ok(())]);
    let toolbox = Toolbox::builder()
        .tool(Tool::new("refund", "", Effect::Once, bank.clone()))
        .build()
        .unwrap();
    let (store, _folder) = store().await;
    for sent in [1, 2, 2] {
        let checkpoint = open(&store).await;
        let work = async { Ok(toolbox.turn([refund("A", 5)]).await.len().into()) };
        checkpoint.step::<usize>("item", "", Effect::Repeatable, work).await.unwrap();
        assert_eq!(bank.calls(), sent);
        for step in checkpoint.in_doubt().await.unwrap() {
            checkpoint.resolve(&step, None::<()>).await.unwrap();
        }
    }
}

#[tokio::test]
async fn the_time_of_a_step_that_was_cut_off_counts() {
    let ((store, _folder), run) =
        (store().await, || Run::builder().max_time(secs(60)).build().unwrap());
    let checkpoint = Checkpoint::open(store.clone(), "run", &run()).await.unwrap();
    let step = checkpoint.step::<()>("long", "", Effect::Repeatable, std::future::pending());
    let is_saved = async {
        while checkpoint::inspect(&store, "run").await.unwrap().is_empty() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::select! { _ = step => panic!("it ended"), saved = timeout(secs(20), is_saved) => saved.unwrap() }
    drop(checkpoint);
    let resumed = run();
    Checkpoint::open(store, "run", &resumed).await.unwrap();
    assert!(resumed.budget().spent(tower_belay::Limit::Time) >= 500);
}

#[tokio::test]
async fn a_batch_names_a_tools_doubt_although_its_item_has_succeeded() {
    let ((toolbox, _), (store, _folder)) =
        (shop(Step::fail(Kind::Timeout), by_order), store().await);
    let checkpoint = open(&store).await;
    let item = async |order| {
        toolbox.turn([refund(order, 5)]).await;
        Ok::<_, Failure>(Outcome::from(()))
    };
    let items = futures_util::stream::iter([("first", "A")]);
    let report =
        Batch::new(Effect::Repeatable).checkpoint(&checkpoint).run(items, item).await.unwrap();
    assert_eq!((report.counts.succeeded, report.is_finished()), (1, false));
    assert!(report.to_string().contains(r#"took effect: "effect/refund/A/0""#), "{report}");
}

#[tokio::test(start_paused = true)]
async fn the_time_of_a_read_that_was_cut_off_counts() {
    let read =
        Tool::new("refund", "", Effect::Repeatable, Script::<Refund, ()>::new([Step::hang()]));
    let (toolbox, store) =
        (Toolbox::builder().tool(read).build().unwrap(), checkpoint::MemoryStore::new());
    for worked in [0, 10_000, 20_000] {
        let run = Run::builder().max_time(secs(60)).build().unwrap();
        let checkpoint = Checkpoint::open(store.clone(), "run", &run).await.unwrap();
        assert_eq!(run.budget().spent(tower_belay::Limit::Time), worked);
        let turn = toolbox.turn_in(&checkpoint, "1", [refund("A", 5)]);
        timeout(Duration::from_millis(10_100), turn).await.unwrap_err();
    }
}
