//! A model cannot have an effect repeated within a run.

use tower_belay_agent::{Format, Tool};

use crate::*;

#[derive(Clone, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
pub(crate) struct Refund {
    pub(crate) order: String,
    pub(crate) dollars: u32,
}

pub(crate) type Bank = Script<Refund, &'static str>;
pub(crate) type Refunds = Tool<Refund, &'static str>;

pub(crate) fn shop(step: Step<&'static str>, configure: fn(Refunds) -> Refunds) -> (Toolbox, Bank) {
    let bank = Script::new([step]);
    let tool = configure(Tool::new("refund", "", Effect::Once, bank.clone()));
    (Toolbox::builder().tool(tool).build().expect("a valid tool"), bank)
}

pub(crate) fn by_order(tool: Refunds) -> Refunds {
    tool.same_effect(|it| it.order.clone())
}

pub(crate) fn refund(order: &str, dollars: u32) -> ToolCall {
    ToolCall::new(
        format!("{order}-{dollars}"),
        "refund",
        json!({ "order": order, "dollars": dollars }),
    )
}

#[tokio::test(start_paused = true)]
async fn a_call_in_doubt_is_not_run_again_in_that_run_however_it_is_written() {
    let ((toolbox, bank), run) = (shop(Step::hang(), |it| it), unlimited());
    let reworded = ToolCall::new("2", "refund", r#"{ "dollars": 5, "order": "A" }"#);
    let mut results = run.scope(toolbox.turn([refund("A", 5), refund("A", 5)])).await;
    results.extend(run.scope(toolbox.turn([reworded])).await);
    assert!(results.iter().all(|it| it.status() == Status::InDoubt));
    assert_eq!(bank.calls(), 1);

    run.scope(toolbox.turn([refund("B", 5)])).await;
    unlimited().scope(toolbox.turn([refund("A", 5)])).await;
    assert_eq!(bank.calls(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_call_is_in_doubt_too() {
    let ((toolbox, bank), run) = (shop(Step::hang(), |it| it), unlimited());
    tokio::time::timeout(secs(1), run.scope(toolbox.turn([refund("A", 5)]))).await.unwrap_err();
    let again = run.scope(toolbox.turn([refund("A", 5)])).await;
    assert_eq!((again[0].status(), bank.calls()), (Status::InDoubt, 1));
}

#[tokio::test(start_paused = true)]
async fn only_a_named_effect_is_answered_with_its_first_result() {
    let (toolbox, bank) = shop(Step::ok("paid").after(secs(1)), by_order);
    let results = unlimited().scope(toolbox.turn([refund("A", 5), refund("A", 6)])).await;
    let told: Vec<_> = results.iter().map(|it| (it.id(), it.already_done(), it.data())).collect();
    let paid = json!("paid");
    assert_eq!(
        (told, bank.calls()),
        (vec![("A-5", false, Some(&paid)), ("A-6", true, Some(&paid))], 1)
    );

    let (toolbox, bank) = shop(Step::ok("paid"), |it| it);
    unlimited().scope(toolbox.turn([refund("A", 5), refund("A", 5)])).await;
    assert_eq!(bank.calls(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_was_refused_can_be_made_again() {
    let ((toolbox, bank), run) = (shop(Step::fail(Kind::InvalidRequest), by_order), unlimited());
    run.scope(toolbox.turn([refund("A", 5)])).await;
    bank.switch_to([Step::ok("paid")]);
    assert_eq!(run.scope(toolbox.turn([refund("A", 5)])).await[0].status(), Status::Succeeded);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_needs_approval_is_never_run_without_a_checkpoint() {
    let (toolbox, bank) = shop(Step::ok("paid"), |it| it.needs_approval(|it| it.dollars > 9));
    let results = unlimited().scope(toolbox.turn([refund("A", 10), refund("B", 9)])).await;
    assert_eq!(
        (results[0].status(), results[1].status(), bank.calls()),
        (Status::Failed, Status::Succeeded, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn calls_and_results_survive_json() {
    let call = refund("A", 5);
    assert_eq!(serde_json::from_value::<ToolCall>(json!(call)).unwrap(), call);
    for step in [Step::ok("paid"), Step::hang()] {
        let result = unlimited().scope(shop(step, by_order).0.turn([call.clone()])).await.remove(0);
        let read: ToolResult = serde_json::from_value(json!(result)).unwrap();
        assert_eq!(read.to_json(Format::Anthropic), result.to_json(Format::Anthropic));
    }
}
