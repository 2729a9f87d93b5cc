use futures_util::{Stream, StreamExt, stream};
use tokio::time::{Instant, sleep};
use tower_belay::{Delivery, FallbackLayer, Stack};
use tower_belay_agent::Batch;
use tower_belay_agent::batch::{BatchReport, Stopped};

use crate::*;

pub(crate) fn numbers(count: u64) -> impl Stream<Item = (u64, u64)> {
    stream::iter((0..count).map(|number| (number, number)))
}

pub(crate) fn statuses(report: &BatchReport<u64>) -> Vec<Status> {
    report.items.iter().map(|item| item.status()).collect()
}

async fn through_stack(
    batch: Batch<'_, u64, u64>,
    count: u64,
    backend: &Script<u64, u64>,
) -> BatchReport<u64> {
    let stack = Stack::llm(Effect::Repeatable).dedicated().named("model").layer(backend.clone());
    let work = async |number| stack.clone().oneshot(number).await.map(Outcome::from);
    batch.run(numbers(count), work).await.expect("valid settings")
}

/// Takes a second, and is down during `outage`.
pub(crate) fn down_during(outage: std::ops::Range<u64>) -> Script<u64, u64> {
    let start = Instant::now();
    Script::from_fn(move |number: &u64| match outage.contains(&start.elapsed().as_secs()) {
        true => Step::fail(Kind::Overloaded),
        false => Step::ok(*number).after(secs(1)),
    })
}

#[tokio::test(start_paused = true)]
async fn each_input_gets_exactly_its_own_outcome() {
    let mut failed_once = false;
    let backend = Script::from_fn(move |number: &u64| match number {
        1 if !std::mem::replace(&mut failed_once, true) => Step::fail(Kind::Overloaded),
        2 => Step::fail(Kind::InvalidRequest).after(secs(20)),
        4 => Step::panic(),
        _ => Step::ok(number * 10).after(secs(40 - number * 10)),
    });
    let mut order = Vec::new();
    let batch = Batch::new(Effect::Repeatable).concurrency(5).on_progress(|progress| {
        order.extend(progress.ended.map(|item| item.id().to_owned()));
    });
    let report = through_stack(batch, 5, &backend).await;

    assert_eq!(order, ["4", "3", "2", "1", "0"]);
    let values: Vec<_> = report.items.iter().map(|item| item.value().copied()).collect();
    assert_eq!(values, [Some(0), Some(10), None, Some(30), None]);
    let text = "5 in all: 3 succeeded, 0 degraded, 2 failed\nCauses: model: invalid_request (1), unknown (1)";
    assert_eq!(report.to_string(), text);
    let json = serde_json::to_value(&report).unwrap();
    assert_eq!((&json["failed"], &json["items"][3]["value"]), (&json!(2), &json!(30)));
    assert!(json["items"][4]["cause"].as_str().unwrap().contains("panicked"));
}

#[tokio::test(start_paused = true)]
async fn the_report_names_the_first_items_that_are_in_doubt() {
    let backend = Script::from_fn(|number: &u64| match number % 2 {
        0 => Step::ok(*number),
        _ => Step::fail(Kind::Timeout),
    });
    for (count, ends) in [(4, r#"took effect: "1", "3""#), (30, r#""17", "19", and more"#)] {
        let stack = Stack::new(Effect::Once).named("bank").layer(backend.clone());
        let work = async |number| stack.clone().oneshot(number).await.map(Outcome::from);
        let report = Batch::new(Effect::Once).run(numbers(count), work).await.unwrap();
        assert!(report.to_string().ends_with(ends), "{report}");
    }
}

#[tokio::test(start_paused = true)]
async fn concurrency_is_bounded_and_the_input_is_read_lazily() {
    let (start, mut read_at) = (Instant::now(), Vec::new());
    let inputs = numbers(6).inspect(|_| read_at.push(start.elapsed().as_secs()));
    let batch = Batch::new(Effect::Repeatable).concurrency(2).forget_items();
    let report = unlimited().scope(batch.run(inputs, spend)).await.unwrap();
    assert_eq!(
        (read_at, report.counts.succeeded, report.items.len()),
        (vec![0, 0, 1, 1, 2, 2], 6, 0)
    );
    assert_eq!(report.spent[&Limit::Tokens], 15);
}

#[tokio::test(start_paused = true)]
async fn an_outage_does_not_burn_the_queue_or_flood_the_backend() {
    for (concurrency, count) in [(1, 200), (8, 200), (8, 3_000)] {
        let backend = down_during(10..130);
        let report =
            through_stack(Batch::new(Effect::Repeatable).concurrency(concurrency), count, &backend)
                .await;
        assert_eq!(report.counts.succeeded, count);
        // Under one request for each second of the outage.
        assert!(backend.calls() as u64 <= count + 120, "{}", backend.calls());
    }
}

#[tokio::test(start_paused = true)]
async fn a_small_batch_waits_out_a_short_outage() {
    let report = through_stack(Batch::new(Effect::Repeatable), 3, &down_during(0..20)).await;
    assert_eq!(report.counts.succeeded, 3);
}

#[tokio::test(start_paused = true)]
async fn a_run_of_bad_items_does_not_cost_the_good_ones_behind_it_their_turn() {
    let stack = Stack::new(Effect::Repeatable).named("backend");
    let backend = async |number| {
        sleep(secs(1) / 5).await;
        if number < 150 { Err(Failure::new(Kind::ServerError)) } else { Ok(number) }
    };
    let work = async |number| stack.call(|| backend(number)).await.map(Outcome::from);
    let report = Batch::new(Effect::Repeatable).run(numbers(400), work).await.unwrap();
    assert_eq!((report.counts.succeeded, report.counts.failed), (250, 150));
}

#[tokio::test(start_paused = true)]
async fn an_outage_past_the_patience_costs_fewer_items_than_would_have_run_during_it() {
    let batch = Batch::new(Effect::Repeatable).concurrency(2);
    let report = through_stack(batch, 4_000, &down_during(10..610)).await;
    assert!(report.counts.failed < 600, "{report}");
}

#[tokio::test(start_paused = true)]
async fn waiting_is_bounded() {
    let one_bad_item =
        Script::from_fn(
            |n: &u64| if *n == 7 { Step::fail(Kind::ServerError) } else { Step::ok(*n) },
        );
    for (backend, failed, seconds) in [
        (down_during(0..u64::MAX), 20, 30..60),
        (Script::new([Step::ok(0), Step::fail(Kind::Overloaded)]), 19, 270..375),
        (Script::new([Step::fail(Kind::Auth)]), 20, 0..1),
        (one_bad_item, 1, 60..90),
    ] {
        let start = Instant::now();
        let report = through_stack(Batch::new(Effect::Repeatable), 20, &backend).await;
        assert_eq!((report.counts.failed, report.is_finished()), (failed, true));
        assert!(seconds.contains(&start.elapsed().as_secs()), "{:?} for {failed}", start.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_once_item_gets_a_further_pass_only_if_it_cannot_have_run() {
    let backend =
        Script::new([Step::fail(Kind::Timeout), Step::fail(Kind::Overloaded), Step::ok(1)]);
    let work = async |number| backend.clone().oneshot(number).await.map(Outcome::from);
    let report = Batch::new(Effect::Once).run(numbers(2), work).await.unwrap();
    assert_eq!(
        (statuses(&report), backend.requests()),
        (vec![Status::InDoubt, Status::Succeeded], vec![0, 1, 1])
    );
    assert!(!report.is_finished());
}

#[tokio::test(start_paused = true)]
async fn a_stop_lets_items_in_flight_end_and_accounts_for_the_rest() {
    use Status::*;
    for (effect, cut_off) in [(Effect::Repeatable, Skipped), (Effect::Once, InDoubt)] {
        let backend = Script::new([Step::ok(0).after(secs(2)), Step::hang()]);
        let work = async |number| backend.clone().oneshot(number).await.map(Outcome::from);
        let batch = Batch::new(effect).concurrency(2).stop_on(sleep(secs(1)));
        let report = batch.run(numbers(4), work).await.unwrap();
        assert_eq!(statuses(&report), [Succeeded, cut_off, Skipped, Skipped]);
        assert_eq!(
            (report.stopped, backend.calls(), backend.in_flight()),
            (Some(Stopped::Asked), 2, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_budget_is_used_up_without_losing_items_to_reservations_or_one_large_item() {
    let run = Run::builder().max_tokens(100).build().unwrap();
    let work = |number| spend(if number == 0 { 500 } else { 10 });
    let report = run
        .scope(Batch::new(Effect::Repeatable).concurrency(8).run(numbers(40), work))
        .await
        .unwrap();
    let counts = report.counts;
    assert_eq!((counts.succeeded, counts.skipped, counts.total), (9, 31, 40));
    assert_eq!(
        (report.stopped, run.budget().spent(Limit::Tokens)),
        (Some(Stopped::Limit(Limit::Tokens)), 90)
    );
}

#[tokio::test(start_paused = true)]
async fn a_batch_can_be_spawned_and_a_bad_setting_is_refused() {
    let batch = Batch::new(Effect::Repeatable).concurrency(0).run(numbers(1), spend);
    assert_eq!(tokio::spawn(batch).await.unwrap().unwrap_err().setting(), "concurrency");
}

#[tokio::test(start_paused = true)]
async fn an_items_own_deadline_fails_only_that_item() {
    let work = async |number: u64| {
        if number == 0 { Err(Kind::DeadlineExceeded.into()) } else { Ok(number.into()) }
    };
    let report = Batch::new(Effect::Repeatable).concurrency(1).run(numbers(3), work).await.unwrap();
    assert_eq!((report.counts.failed, report.counts.succeeded, report.is_finished()), (1, 2, true));
}

#[tokio::test(start_paused = true)]
async fn a_stop_does_not_wait_for_an_input_that_stalls() {
    let stalling = numbers(3).then(async |input| {
        sleep(secs(input.0 * 3_600)).await;
        input
    });
    let (start, batch) = (Instant::now(), Batch::new(Effect::Repeatable).stop_on(sleep(secs(2))));
    let report = unlimited().scope(batch.run(stalling, spend)).await.unwrap();
    assert_eq!((report.counts.total, report.is_finished(), start.elapsed()), (1, false, secs(7)));
}

#[tokio::test(start_paused = true)]
async fn a_panics_text_is_reported_without_the_key_in_its_url() {
    let work = async |_| -> Result<Outcome<u64>, _> { panic!("at http://host/page?key=marker") };
    let report = Batch::new(Effect::Repeatable).run(numbers(1), work).await.unwrap();
    let cause = report.items[0].cause().unwrap();
    assert!(cause.contains("http://host/…") && !cause.contains("marker"), "{cause}");
}

#[tokio::test(start_paused = true)]
async fn an_item_is_not_tried_again_after_an_effect_inside_it() {
    use tower::{Layer, ServiceExt};
    use tower_belay::{Delivery, FallbackLayer, Stack};
    use tower_belay_test::{Script, Step};

    let unsent = Failure::new(Kind::Unreachable).with_delivery(Delivery::NotSent);
    for (effect, has_default) in
        [(Effect::Once, false), (Effect::Repeatable, false), (Effect::Repeatable, true)]
    {
        let bank = Script::new([Step::ok(())]);
        let pay = Stack::new(Effect::Once).named("bank").layer(bank.clone());
        let mail = FallbackLayer::new(Effect::Repeatable, "mail");
        let mail = if has_default { mail.or_default(|(), _| ()) } else { mail };
        let mail = mail.layer(Script::new([Step::fail(unsent.clone())]));
        let work = async |()| pay.clone().oneshot(()).await.and(mail.clone().oneshot(()).await);

        let report = Batch::new(effect)
            .run(futures_util::stream::iter([("order", ())]), work)
            .await
            .unwrap();
        assert_eq!((bank.calls(), report.counts.in_doubt), (1, 1));
    }
}

#[tokio::test]
async fn an_answer_that_the_budget_has_cut_short_is_degraded_and_says_why() {
    use tower_belay_http::{ClientLayer, Dialect, Endpoint, Reqwest, Upstream};
    use tower_belay_test::{Provider, Reply};

    let choice = json!({ "message": { "content": "Once upon" }, "finish_reason": "length" });
    let usage = json!({ "prompt_tokens": 10, "completion_tokens": 1_000 });
    let provider =
        Provider::new([Reply::json(200, &json!({ "choices": [choice], "usage": usage }))]);
    let provider = provider.await.unwrap();
    let upstream = Upstream::new("model", Dialect::compatible())
        .endpoint(Endpoint::new(&provider.url("/v1")).unwrap());
    let model = ClientLayer::new(upstream).layer(Reqwest::new().unwrap()).json("/chat/completions");
    let request =
        json!({ "messages": [{ "role": "user", "content": "A story." }], "max_tokens": 1_000 });
    for (budget, status) in [(100_000, Status::Succeeded), (800, Status::Degraded)] {
        let run = Run::builder().max_tokens(budget).build().unwrap();
        let batch = Batch::new(Effect::Repeatable).run(numbers(1), |_| model.post(&request));
        let item = run.scope(batch).await.unwrap().items.remove(0);
        let says_why = item.to_string().contains("the budget had room for only");
        assert_eq!((item.status(), says_why), (status, status == Status::Degraded), "{item}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_slow_failures_costs_no_more_items_than_it_does_a_plain_loop() {
    for (effect, kind, has_default, outage) in [
        (Effect::Repeatable, Kind::ServerError, false, 0..400),
        (Effect::Repeatable, Kind::ServerError, false, 20..900),
        (Effect::Repeatable, Kind::Unknown, false, 0..300),
        (Effect::Repeatable, Kind::Unknown, true, 0..15),
        (Effect::Repeatable, Kind::Unreachable, true, 0..120),
        (Effect::Once, Kind::ServerError, false, 0..450),
        (Effect::Once, Kind::Timeout, false, 20..900),
    ] {
        // Four at once, at 5 s each.
        let (start, plain_loss) = (Instant::now(), (outage.end - outage.start) * 4 / 5);
        let backend = Script::from_fn(move |number: &u64| {
            match outage.contains(&start.elapsed().as_secs()) {
                true if kind == Kind::Unreachable => {
                    Step::fail(Failure::new(kind).with_delivery(Delivery::NotSent)).after(secs(5))
                }
                true => Step::fail(kind).after(secs(5)),
                false => Step::ok(*number).after(secs(1)),
            }
        });
        let chain = FallbackLayer::new(effect.clone(), "model");
        let chain = if has_default { chain.or_default(|_, _| 0) } else { chain };
        let chain = chain.layer(Stack::llm(effect.clone()).named("model").layer(backend));
        let report = Batch::new(effect).run(numbers(3_000), |it| chain.clone().oneshot(it)).await;
        let counts = report.unwrap().counts;
        assert!(counts.succeeded >= 3_000 - plain_loss, "{kind}: {counts:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_bad_for_a_moment_does_not_fail_the_rest_of_the_input() {
    let start = Instant::now();
    let backend = Script::from_fn(move |number: &u64| match start.elapsed().as_secs() {
        20..30 => Step::fail(Kind::Auth).after(secs(1)),
        _ => Step::ok(*number).after(secs(1)),
    });
    let counts = through_stack(Batch::new(Effect::Repeatable), 2_000, &backend).await.counts;
    assert!(counts.succeeded >= 1_880, "{counts:?}");
}
