use http_body_util::BodyExt;
use serde_json::json;
use tower_belay::{Kind, Limit, Run};
use tower_belay_http::{Hold, InspectLayer};

use crate::*;

fn whole_answer() -> Reply {
    Reply::chat_stream().text("Oslo").text(".").finish("stop")
}

fn error_event(reply: Reply) -> Reply {
    reply.body("data: {\"error\":{\"type\":\"overloaded_error\",\"message\":\"Busy.\"}}\n\n")
}

fn impatient(inspect: InspectLayer) -> InspectLayer {
    inspect.first_token_timeout(ms(400)).idle_timeout(ms(100))
}

/// Streams that go wrong after their first content, and what the caller should be told.
fn broken_after_content() -> [(Reply, Kind); 5] {
    let half_a_call =
        json!({ "tool_calls": [{ "function": { "name": "pay", "arguments": "{\"to" } }] });
    let begun = Reply::chat_stream().text("Ber");
    [
        (Reply::chat_stream().delta(&half_a_call).then_hang_up(), Kind::Unreachable),
        (begun.clone(), Kind::Unreachable),
        (begun.clone().body("data: {\"choi"), Kind::Unreachable),
        (begun.clone().then_hang(), Kind::Timeout),
        (error_event(begun).body("data: [DONE]\n\n"), Kind::Overloaded),
    ]
}

#[tokio::test]
async fn a_stream_is_rerouted_before_content() {
    let opened = Reply::chat_stream().body(": ping\n\n");
    let before_content = [
        opened.clone().then_hang_up(),
        opened.clone().then_hang(),
        error_event(opened.clone()),
        opened,
        Reply::hang(),
    ];
    for reply in before_content {
        let (primary, backup) = (provider([reply]).await, provider([whole_answer()]).await);
        let client = chain([model("a", &primary).inspect(impatient), model("b", &backup)]);
        let response = client.send(chat(true)).await.unwrap();
        assert_eq!(source(&response), "b");
        let events = text(response).await.unwrap();
        assert!(events.ends_with("[DONE]\n\n") && !events.contains("ping"), "{events}");
    }
}

#[tokio::test]
async fn after_content_the_caller_gets_an_error_and_the_backup_no_request() {
    for (reply, kind) in broken_after_content() {
        let (primary, backup) = (provider([reply]).await, provider([whole_answer()]).await);
        let client = chain([model("a", &primary).inspect(impatient), model("b", &backup)]);
        let failure = text(client.send(chat(true)).await.unwrap()).await.unwrap_err();
        assert_eq!((failure.kind(), primary.calls(), backup.calls()), (kind, 1, 0));
    }
}

#[tokio::test]
async fn whole_mode_rescues_a_stream_that_breaks_after_content() {
    for (reply, _) in broken_after_content() {
        let (primary, backup) = (provider([reply]).await, provider([whole_answer()]).await);
        let held = model("a", &primary).inspect(|it| impatient(it).hold(Hold::Whole));
        let response = chain([held, model("b", &backup)]).send(chat(true)).await.unwrap();
        let events = text(response).await.unwrap();
        assert!(events.contains("Oslo") && !events.contains("Ber"), "{events}");
    }
}

#[tokio::test]
async fn a_finish_reason_is_enough_and_an_unreadable_event_passes_untouched() {
    let last = "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"stop\"}]}\n\n";
    let reply =
        Reply::chat_stream().text("Oslo").body("data: {oops\r\n\r\n").body(last).then_hang_up();
    let host = provider([reply]).await;
    let events = text(chain([model("a", &host)]).send(chat(true)).await.unwrap()).await.unwrap();
    assert!(events.ends_with(&format!("data: {{oops\r\n\r\n{last}")), "{events}");
}

#[tokio::test]
async fn streams_that_die_after_their_200_trip_the_breaker() {
    let host = provider([Reply::chat_stream().text("Ber").then_hang_up()]).await;
    let spare = provider([Reply::chat_stream().text("Bergen").finish("stop")]).await;
    let client = chain([model("a", &host), model("b", &spare)]);
    for _ in 0..5 {
        text(client.send(chat(true)).await.unwrap()).await.unwrap_err();
    }
    assert_eq!(source(&client.send(chat(true)).await.unwrap()), "b");
}

#[tokio::test]
async fn usage_is_settled_at_the_end_of_a_stream_outside_the_runs_scope() {
    let host = provider([whole_answer()]).await;
    let run = Run::builder().max_tokens(1_000).build().unwrap();
    let response = run.scope(chain([model("a", &host)]).send(chat(true))).await.unwrap();
    let budget = run.budget();
    assert!(budget.reserved(Limit::Tokens) > 100 && budget.spent(Limit::Tokens) == 0);

    text(response).await.unwrap();
    let ledger =
        (budget.spent(Limit::Tokens), budget.reserved(Limit::Tokens), budget.estimated_tokens());
    assert_eq!(ledger, (30, 0, 0));
}

#[tokio::test]
async fn a_reader_who_leaves_closes_the_connection_and_is_charged_an_estimate() {
    let host = provider([Reply::chat_stream().text("Os").then_hang()]).await;
    let run = Run::builder().max_tokens(1_000).build().unwrap();
    let mut response = run.scope(chain([model("a", &host)]).send(chat(true))).await.unwrap();
    response.frame().await.unwrap().unwrap();
    let reserved = run.budget().reserved(Limit::Tokens);

    drop(response);
    eventually(|| host.in_flight() == 0).await;
    assert_eq!(
        (run.budget().estimated_tokens(), run.budget().reserved(Limit::Tokens)),
        (reserved - 99, 0)
    );
    assert!(reserved > 100);
}
