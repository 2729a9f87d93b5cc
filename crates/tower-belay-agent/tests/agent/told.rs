//! What a turn's calls do to each other, and what the model is told of them.

use tokio::time::Instant;
use tower::BoxError;
use tower_belay::breaker::State;
use tower_belay_agent::Tool;

use crate::effects::{Refund, refund};
use crate::*;

fn toolbox<F>(effect: fn(&Refund) -> Effect, act: fn(Refund) -> F) -> Toolbox
where
    F: Future<Output = Result<u64, BoxError>> + Send + 'static,
{
    Toolbox::builder().tool(Tool::from_fn("refund", "", effect, act)).build().expect("a valid tool")
}

#[tokio::test(start_paused = true)]
async fn effects_run_in_the_models_order_and_reads_overlap() {
    let effect = |it: &Refund| if it.order == "read" { Effect::Repeatable } else { Effect::Once };
    let toolbox = toolbox(effect, |it| async move {
        tokio::time::sleep(secs(it.dollars.into())).await;
        Ok(0)
    });
    let (start, calls) = (
        Instant::now(),
        [refund("read", 4), refund("read", 3), refund("A", 20), refund("B", 10), refund("read", 1)],
    );
    unlimited().scope(toolbox.turn(calls)).await;
    assert_eq!(start.elapsed(), secs(4 + 20 + 10 + 1));
}

#[tokio::test(start_paused = true)]
async fn a_tools_own_errors_open_no_breaker_and_a_turn_is_one_failure_at_most() {
    let toolbox = toolbox(
        |_| Effect::Repeatable,
        |it| async move { it.dollars.checked_sub(5).map(u64::from).ok_or("no such order".into()) },
    );
    let run = Run::agent().build().unwrap();
    let results = run.scope(toolbox.turn((0..10).rev().map(|it| refund("A", it)))).await;
    assert_eq!(results.iter().filter(|it| it.status() == Status::Succeeded).count(), 5);
    assert_eq!(
        results[9].message().unwrap().split_once("Cause: ").unwrap().1,
        "refund: failed: no such order"
    );
    for turn in 0..5 {
        assert_eq!(run.budget().spent(Limit::FailuresInARow), turn);
        run.scope(toolbox.turn((0..5).map(|it| refund(&turn.to_string(), it)))).await;
    }
    assert!(toolbox.breakers().all(|it| it.state() == State::Closed));
    assert_eq!(
        run.scope(toolbox.turn([refund("A", 9)])).await[0].limit(),
        Some(Limit::FailuresInARow)
    );
}

#[tokio::test(start_paused = true)]
async fn neither_the_model_nor_the_log_gets_a_secret_from_a_url() {
    let toolbox = toolbox(
        |_| Effect::Repeatable,
        |it| async move { Err(format!("401 for url ({})", it.order).into()) },
    );
    for url in [
        "https://api.example/botmarker/send",
        "https://api.example#marker",
        r"https:\/\/api.example\/marker",
        "https://u:marker#1@api.example/x",
        "https://u:marker@api.example/x?marker",
    ] {
        let result = unlimited()
            .scope(toolbox.turn([ToolCall::new(
                "1",
                "refund",
                json!({ "order": url, "dollars": 1 }),
            )]))
            .await
            .remove(0);
        let said = format!("{} {:#} {result:?}", seen(&result), result.failure().unwrap());
        assert!(said.contains("/api.example/…)") && !said.contains("marker"), "{said}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_model_gets_no_advice_that_is_for_the_programmer() {
    let toolbox =
        toolbox(|_| Effect::Repeatable, |_| async { Err(Failure::new(Kind::Auth).into()) });
    let (in_a_run, outside) = (
        unlimited().scope(toolbox.turn([refund("A", 1)])).await,
        toolbox.turn([refund("A", 1)]).await,
    );
    for (result, advice) in [(&in_a_run[0], "check the key"), (&outside[0], "run.scope")] {
        assert!(result.failure().unwrap().to_string().contains(advice));
        assert!(!result.message().unwrap().contains(advice), "{result:?}");
    }
}

#[test]
fn a_url_is_cut_to_its_host_in_a_message_too_and_however_it_is_written() {
    for (text, shown) in [
        ("for url (https://h.test/send?key=SECRET)", "for url (https://h.test/…)"),
        ("at api.h.test/botSECRET/send failed", "at api.h.test/… failed"),
        ("next=https%3A%2F%2Fh.test%2FSECRET", "next=https%3A%2F%2Fh.test/…"),
        ("and/or 1.5/2 in ./src/main.rs", "and/or 1.5/2 in ./src/main.rs"),
    ] {
        let failure = Failure::new(Kind::Unknown).with_message(text);
        assert_eq!(failure.without_advice().to_string(), format!("failed: {shown}"));
    }
}
