//! A batch whose items have side effects: when it is finished, and what runs again.

use tokio::time::Instant;
use tower_belay::{Delivery, FallbackLayer, Stack};
use tower_belay_agent::Batch;
use tower_belay_agent::checkpoint::{Checkpoint, MemoryStore};

use crate::batch::{numbers, statuses};
use crate::*;

#[tokio::test(start_paused = true)]
async fn a_batch_is_unfinished_if_starting_afresh_would_pay_or_act_twice() {
    for (effect, kind, finished) in [
        (Effect::Repeatable, Kind::QuotaExhausted, false),
        (Effect::Repeatable, Kind::Overloaded, true),
        (Effect::Once, Kind::Overloaded, false),
        (Effect::Once, Kind::InvalidRequest, true),
    ] {
        let report =
            Batch::<_, u64>::new(effect).run(numbers(1), async |_| Err(kind.into())).await.unwrap();
        assert_eq!(report.is_finished(), finished, "{kind}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_of_items_that_are_not_found_leaves_a_batch_with_effects_unfinished() {
    for (count, kind, finished) in [
        (4, Kind::NotFound, true),
        (5, Kind::NotFound, false),
        (4, Kind::Unknown, true),
        (5, Kind::Unknown, false),
        (4, Kind::Truncated, true),
        (5, Kind::Truncated, false),
    ] {
        let batch = Batch::<_, u64>::new(Effect::Once);
        let failure = Failure::new(kind).with_delivery(Delivery::NotSent);
        let report = batch.run(numbers(count), async |_| Err(failure.clone())).await.unwrap();
        assert_eq!(report.is_finished(), finished);
    }
}

#[tokio::test(start_paused = true)]
async fn effects_inside_repeatable_items_are_not_had_again_after_an_outage_or_a_typo() {
    for is_step in [false, true] {
        let (store, mail) = (MemoryStore::new(), Script::<u64, u64>::new([Step::ok(1)]));
        let stack = Stack::new(Effect::Once).named("mail").layer(mail.clone());
        let (down, typo) = (Kind::Overloaded, Kind::NotFound);
        for (answered, kind) in [(2, down), (0, down), (0, typo), (4, typo)] {
            let checkpoint = Checkpoint::open(store.clone(), "night", &unlimited()).await.unwrap();
            let send = async |number| stack.clone().oneshot(number).await.map(Outcome::from);
            let work = async |number| match (number < answered, is_step) {
                (false, _) => Err(kind.into()),
                (true, false) => send(number).await,
                (true, true) => {
                    let name = format!("mail {number}");
                    Ok(checkpoint.step(&name, &(), Effect::Once, send(number)).await.unwrap())
                }
            };
            let batch = Batch::new(Effect::Repeatable).checkpoint(&checkpoint);
            assert_eq!(batch.run(numbers(4), work).await.unwrap().is_finished(), answered == 4);
        }
        assert_eq!(mail.calls(), 4);
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_goes_by_the_failure_that_an_item_has_replaced_unless_it_was_made_good() {
    let (down, once) =
        ([Step::fail(Kind::Overloaded)], [Step::fail(Kind::Overloaded), Step::ok(1)]);
    let stack = |steps: &[_]| {
        Stack::new(Effect::Repeatable).named("model").layer(Script::<u64, u64>::new(steps.to_vec()))
    };
    let chain = || FallbackLayer::new(Effect::Repeatable, "model");
    let alone = |steps: &[_]| chain().layer(stack(steps));
    for is_in_step in [false, true] {
        let cases = [
            (alone(&down), false),
            (alone(&[Step::fail(Kind::Auth)]), false),
            (chain().or_default(|_, _| 0).layer(stack(&down)), false),
            (
                chain()
                    .then("backup", stack(&[Step::fail(Kind::ContextOverflow)]))
                    .layer(stack(&down)),
                false,
            ),
            (alone(&[Step::fail(Kind::ContextOverflow)]), true),
            (alone(&once), true),
            (chain().then("backup", stack(&[Step::ok(1)])).layer(stack(&down)), true),
        ];
        for (case, (model, finished)) in cases.into_iter().enumerate() {
            let checkpoint =
                Checkpoint::open(MemoryStore::new(), "night", &unlimited()).await.unwrap();
            let ask = async |number| Ok(Outcome::from(model.clone().oneshot(number).await.is_ok()));
            let work = async |number| {
                match is_in_step {
                    true => checkpoint.step("ask", &(), Effect::Repeatable, ask(number)).await?,
                    false => ask(number).await?,
                };
                Err(Kind::InvalidRequest.into())
            };
            let batch = Batch::<_, u64>::new(Effect::Once).checkpoint(&checkpoint);
            let report = batch.run(numbers(1), work).await.unwrap();
            assert_eq!((report.counts.failed, report.is_finished()), (1, finished), "{case}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_lookup_that_is_down_is_not_blamed_for_a_few_items_that_a_backend_turns_down() {
    let failing = |kind| {
        Stack::new(Effect::Repeatable)
            .named("backend")
            .layer(Script::<u64, u64>::new([Step::fail(kind)]))
    };
    for (count, finished) in [(4, true), (5, false)] {
        let (lookup, mail) = (failing(Kind::Auth), failing(Kind::InvalidRequest));
        let work = async |number| {
            let address = lookup.clone().oneshot(number).await.unwrap_or_default();
            mail.clone().oneshot(address).await.map(Outcome::from)
        };
        let report = Batch::new(Effect::Once).run(numbers(count), work).await.unwrap();
        assert_eq!(report.is_finished(), finished);
    }
}

#[tokio::test(start_paused = true)]
async fn an_item_that_has_used_up_its_retries_is_not_taken_to_have_had_an_effect() {
    let checkpoint = Checkpoint::open(MemoryStore::new(), "night", &unlimited()).await.unwrap();
    let model = Script::<u64, u64>::new([Step::fail(Kind::ServerError)]);
    let model =
        Stack::new(Effect::Repeatable).named("model").layer(model).map_response(Outcome::from);
    let batch = Batch::new(Effect::Repeatable).checkpoint(&checkpoint);
    let report = batch.run(numbers(1), |it| model.clone().oneshot(it)).await.unwrap();
    assert_eq!((report.counts.failed, report.is_finished()), (1, true));
}

#[tokio::test(start_paused = true)]
async fn dead_links_do_not_keep_a_batch_that_was_interrupted_once_from_ever_finishing() {
    let (store, mut finished) = (MemoryStore::new(), Vec::new());
    for night in 0..4 {
        let checkpoint = Checkpoint::open(store.clone(), "night", &unlimited()).await.unwrap();
        let work = async |number| {
            tokio::time::sleep(secs(1)).await;
            match number % 10 {
                0 if night == 0 && number == 50 => Err(Kind::Auth.into()),
                0 => Err(Kind::NotFound.into()),
                _ => Ok(Outcome::from(number)),
            }
        };
        let batch = Batch::new(Effect::Once).concurrency(32).checkpoint(&checkpoint);
        let report = batch.run(numbers(100), work).await.unwrap();
        assert_eq!(report.to_string().ends_with("Left unfinished: an item met auth"), night == 0);
        finished.push(report.is_finished());
    }
    assert_eq!(finished, [false, false, true, true]);
}

#[tokio::test(start_paused = true)]
async fn an_item_can_say_that_it_sent_nothing_after_several_backends_have_failed() {
    let failing = || Script::<u64, u64>::new([Step::fail(Kind::ServerError)]);
    let chain =
        FallbackLayer::new(Effect::Repeatable, "model").then("backup", failing()).layer(failing());
    let chain = chain.map_err(|it| it.with_delivery(Delivery::NotSent));
    let batch = Batch::new(Effect::Once).run(numbers(1), |it| chain.clone().oneshot(it));
    assert_eq!(statuses(&batch.await.unwrap()), [Status::Failed]);
}

#[tokio::test(start_paused = true)]
async fn an_empty_input_does_not_finish_a_batch_that_has_effects_to_keep() {
    let (store, mail) = (MemoryStore::new(), Script::<u64, u64>::new([Step::ok(1)]));
    for (count, accepted, finished) in [(0, 0, true), (4, 2, false), (0, 4, false), (4, 4, true)] {
        let checkpoint = Checkpoint::open(store.clone(), "night", &unlimited()).await.unwrap();
        let work = async |number| match number < accepted {
            true => mail.clone().oneshot(number).await.map(Outcome::from),
            false => Err(Kind::Auth.into()),
        };
        let batch = Batch::new(Effect::Once).checkpoint(&checkpoint);
        assert_eq!(batch.run(numbers(count), work).await.unwrap().is_finished(), finished);
    }
    assert_eq!(mail.calls(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_once_item_that_ends_in_a_default_runs_again_only_if_that_replaced_its_effect() {
    for (effect, status, runs) in
        [(Effect::Repeatable, Status::InDoubt, 1), (Effect::Once, Status::Succeeded, 2)]
    {
        let backend = Script::<u64, u64>::new([Step::fail(Kind::RateLimited), Step::ok(1)]);
        let chain = FallbackLayer::new(effect, "model").or_default(|_, _| 0).layer(backend.clone());
        let work = |number| chain.clone().oneshot(number);
        let report = Batch::new(Effect::Once).run(numbers(1), work).await.unwrap();
        assert_eq!((statuses(&report), backend.calls()), (vec![status], runs));
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_puts_few_items_in_doubt() {
    for (outage, most) in [(0..10, 25), (10..20, 25), (10..200, 65)] {
        let start = Instant::now();
        let mail = Script::from_fn(move |number: &u64| {
            match outage.contains(&start.elapsed().as_secs()) {
                true => Step::fail(Kind::ServerError).after(secs(1) / 50),
                false => Step::ok(*number).after(secs(1)),
            }
        });
        let work = async |number| mail.clone().oneshot(number).await.map(Outcome::from);
        let counts = Batch::new(Effect::Once).run(numbers(1_000), work).await.unwrap().counts;
        assert!(
            counts.in_doubt <= most && counts.in_doubt + counts.succeeded == 1_000,
            "{counts:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn runs_of_items_in_doubt_slow_a_batch_by_no_more_than_its_patience() {
    let mail = Script::from_fn(|number: &u64| match number % 100 {
        ..50 => Step::ok(*number),
        _ => Step::fail(Kind::ServerError),
    });
    let work = async |number| mail.clone().oneshot(number).await.map(Outcome::from);
    let (start, batch) = (Instant::now(), Batch::new(Effect::Once));
    assert_eq!(batch.run(numbers(3_000), work).await.unwrap().counts.in_doubt, 1_500);
    assert!((secs(290)..secs(310)).contains(&start.elapsed()), "{:?}", start.elapsed());
}
