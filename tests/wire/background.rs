//! A response in the background is paid for once, when it is over.

use http_body_util::BodyExt;
use serde_json::{Value, json};
use tower::ServiceExt;
use tower_belay::{Limit, Run};
use tower_belay_http::{Api, RelayLayer};

use crate::*;

const STREAMED: &str = r#"{"background":true,"stream":true}"#;

fn response(status: &str) -> Value {
    let usage = json!({ "input_tokens": 20, "output_tokens": 30_000 });
    let usage = (status == "completed").then_some(usage);
    json!({ "id": "resp_1", "object": "response", "status": status, "usage": usage })
}

fn events(events: &[&Value]) -> Reply {
    let stream = Reply::status(200).header("content-type", "text/event-stream");
    events.iter().fold(stream, |it, event| it.body(format!("data: {event}\n\n")))
}

fn run() -> Run {
    Run::builder().max_tokens(100_000).build().expect("a limit")
}

/// The tokens that are spent, and whether the response still holds its reservation.
fn charged(run: &Run) -> (u64, bool) {
    (run.budget().spent(Limit::Tokens), run.budget().reserved(Limit::Tokens) > 0)
}

#[tokio::test]
async fn it_holds_its_reservation_until_its_result_is_fetched_which_takes_no_tokens() {
    let replies = ["queued", "in_progress", "completed"].map(|it| Reply::json(200, &response(it)));
    let backend = provider(replies).await;
    let (client, run) = (chain([model("gpt", &backend)]), run());
    run.scope(client.send(post("/v1/responses", r#"{"background":true}"#))).await.unwrap();
    let spent = Run::builder().max_tokens(1).build().unwrap();
    spent.budget().restore(Limit::Tokens, 1);
    for expected in [(0, true), (30_020, false), (30_020, false)] {
        spent.scope(client.send(get("/v1/responses/resp_1"))).await.unwrap();
        assert_eq!((charged(&run), charged(&spent)), (expected, (1, false)));
    }
}

#[tokio::test]
async fn a_stream_that_is_cut_or_left_is_charged_by_whatever_sees_the_end() {
    let created = json!({ "type": "response.created", "response": response("queued") });
    let delta = json!({ "type": "response.output_text.delta", "output_index": 0, "delta": "Oslo" });
    let completed = json!({ "type": "response.completed", "response": response("completed") });
    for is_cut in [true, false] {
        for ending in [Reply::json(200, &response("completed")), events(&[&delta, &completed])] {
            let start = events(&[&created, &delta]);
            let start = if is_cut { start.pause(ms(20)).then_hang_up() } else { start.then_hang() };
            let backend = provider([start, events(&[&delta]), ending]).await;
            let (client, run) = (chain([model("gpt", &backend)]), run());
            let stream = run.scope(client.send(post("/v1/responses", STREAMED))).await.unwrap();
            if is_cut {
                stream.collect().await.unwrap_err();
            } else {
                drop(stream);
            }
            for expected in [(0, true), (30_020, false), (30_020, false)] {
                let later = run.scope(client.send(get("/v1/responses/resp_1?stream=true")));
                _ = later.await.unwrap().collect().await;
                assert_eq!(charged(&run), expected);
            }
        }
    }

    let backend = provider([events(&[&created, &delta, &completed])]).await;
    let (client, run) = (chain([model("gpt", &backend)]), run());
    let whole = run.scope(client.send(post("/v1/responses", STREAMED))).await.unwrap();
    whole.collect().await.unwrap();
    assert_eq!(charged(&run), (30_020, false));
}

#[tokio::test]
async fn no_call_waits_for_responses_that_nobody_has_fetched_and_a_cancelled_one_costs_little() {
    let queued = (1..20).map(|it| json!({ "id": format!("resp_{it}"), "status": "queued" }));
    let backend = provider(queued.map(|it| Reply::json(200, &it))).await;
    let (client, run) = (chain([model("gpt", &backend)]), run());
    // A server has a task for each request.
    let start = || {
        let (client, run) = (client.clone(), run.clone());
        let request = post("/v1/responses", r#"{"background":true,"max_output_tokens":30000}"#);
        tokio::spawn(async move { run.scope(client.send(request)).await.map(drop) })
    };
    let refusal = loop {
        let Err(refusal) = start().await.unwrap() else { continue };
        break refusal;
    };
    assert_eq!(refusal.limit(), Some(Limit::Tokens));

    backend.switch_to([Reply::json(200, &response("cancelled"))]);
    client.send(post("/v1/responses/resp_1/cancel", "{}")).await.unwrap();
    assert!((1..5_000).contains(&charged(&run).0), "{:?}", charged(&run));
    start().await.unwrap().unwrap();
}

#[tokio::test]
async fn a_compressed_result_is_charged_and_its_size_is_reserved_when_it_is_continued() {
    let result = response("completed").to_string();
    let result = limits::compressed(200, "application/json", "gzip", result.as_bytes()).await;
    let backend = provider([Reply::json(200, &response("queued")), result]).await;
    let (client, run) = (chain([model("gpt", &backend)]), run());
    run.scope(client.send(post("/v1/responses", r#"{"background":true}"#))).await.unwrap();
    client.send(get("/v1/responses/resp_1")).await.unwrap();
    assert_eq!(charged(&run), (30_020, false));

    let small = Run::builder().max_tokens(25_000).build().unwrap();
    let more = post("/v1/responses", r#"{"previous_response_id":"resp_1"}"#);
    assert_eq!(small.scope(client.send(more)).await.unwrap_err().limit(), Some(Limit::Tokens));
}

#[tokio::test]
async fn a_stream_with_an_effect_is_not_held_so_its_id_arrives_however_it_goes_on() {
    let created = json!({ "type": "response.created", "response": response("queued") });
    let failed = json!({ "type": "response.failed", "response": response("failed") });
    let together = format!("data: {created}\n\ndata: {failed}\n\n");
    for request in [STREAMED, r#"{"conversation":"conv_1","stream":true}"#] {
        for reply in [events(&[&created]).then_hang(), events(&[]).body(together.clone())] {
            let backend = provider([reply]).await;
            let answer = chain([model("gpt", &backend)]).send(post("/v1/responses", request)).await;
            let first = answer.unwrap().frame().await.unwrap().unwrap().into_data().unwrap();
            assert_eq!(first, format!("data: {created}\n\n"));
        }
    }
}

#[tokio::test]
async fn a_ping_before_the_first_event_of_a_stream_with_an_effect_reaches_the_caller() {
    let backend = provider([events(&[]).body(": ping\n\n").then_hang()]).await;
    let answer = chain([model("gpt", &backend)]).send(post("/v1/responses", STREAMED)).await;
    let first = answer.unwrap().frame().await.unwrap().unwrap().into_data().unwrap();
    assert_eq!(first, ": ping\n\n");
}

#[tokio::test]
async fn a_stream_that_is_declared_repeatable_is_still_held_and_retried() {
    let created = json!({ "type": "response.created", "response": response("queued") });
    let backend = provider([events(&[&created]).pause(ms(20)).then_hang_up()]).await;
    let client = chain([model("gpt", &backend).effect(tower_belay::Effect::Repeatable)]);
    client.send(post("/v1/responses", STREAMED)).await.unwrap_err();
    assert_eq!(backend.calls(), 3);
}

#[tokio::test]
async fn a_relay_says_that_a_backends_own_failed_response_or_a_cut_one_is_in_doubt() {
    let created = json!({ "type": "response.created", "response": response("queued") });
    let mut failed = json!({ "type": "response.failed", "response": response("failed") });
    failed["response"]["output"] = json!([{ "type": "mcp_call", "name": "pay" }]);
    failed["response"]["error"] = json!({ "code": "server_error", "message": "It broke." });
    let cut = events(&[&created]).pause(ms(20)).then_hang_up();
    let backend = provider([events(&[&created, &failed]), cut]).await;
    let relay = RelayLayer::new(Api::OpenAi).layer(chain([model("gpt", &backend)]));
    let ask = async || {
        let Ok(response) = relay.clone().oneshot(post("/v1/responses", STREAMED)).await;
        text(response).await.unwrap()
    };
    failed["response"]["error"]["message"] =
        "It broke. (outcome unknown: check whether it took effect before repeating it)".into();
    assert_eq!(
        ask().await,
        format!("data: {created}\n\nevent: response.failed\ndata: {failed}\n\n")
    );
    let cut = ask().await;
    assert!(cut.contains("check whether it took effect"), "{cut}");
}

#[tokio::test]
async fn a_redirect_to_its_result_leaves_it_in_doubt_and_one_to_send_it_elsewhere_does_not() {
    for (status, is_in_doubt) in [(302, true), (303, true), (307, false)] {
        let first = provider([Reply::status(status).header("location", "/1")]).await;
        let backup = provider([Reply::json(200, &response("queued"))]).await;
        let client = chain([model("first", &first), model("backup", &backup)]);
        let answer = client.send(post("/v1/responses", r#"{"background":true}"#)).await;
        assert_eq!(answer.is_err_and(|it| it.is_in_doubt()), is_in_doubt);
        assert_eq!((first.calls(), backup.calls()), (1, usize::from(!is_in_doubt)));
    }
}

#[tokio::test]
async fn an_errors_words_do_not_get_a_request_with_an_effect_sent_again() {
    let hosted = r#"{"tools":[{"type":"mcp","server_label":"shop"}]}"#;
    for (request, status, code, is_in_doubt) in [
        (hosted, 400, "context_length_exceeded", true),
        (hosted, 500, "insufficient_quota", true),
        (hosted, 504, "overloaded_error", true),
        (hosted, 200, "rate_limit_exceeded", true),
        (hosted, 429, "insufficient_quota", false),
        ("{}", 500, "insufficient_quota", false),
    ] {
        let first = provider([Reply::chat_error(status, code, "No.")]).await;
        let backup = provider([Reply::json(200, &response("queued"))]).await;
        let client = chain([model("first", &first), model("backup", &backup)]);
        let answer = client.send(post("/v1/responses", request)).await;
        assert_eq!(answer.is_err_and(|it| it.is_in_doubt()), is_in_doubt, "{status} {code}");
        assert_eq!((first.calls(), backup.calls()), (1, usize::from(!is_in_doubt)));
    }
}

#[tokio::test]
async fn a_response_that_was_created_is_not_asked_for_again_after_a_rate_limit() {
    let limit = json!({ "type": "error", "code": "rate_limit_exceeded", "message": "Slow down." });
    let created = json!({ "type": "response.created", "response": response("queued") });
    let mut failed = response("failed");
    failed["error"] = limit.clone();
    for (reply, is_in_doubt) in [
        (events(&[&created, &limit]), true),
        (Reply::json(200, &failed), true),
        (events(&[&limit]), false),
    ] {
        let main = provider([reply]).await;
        let whole = model("main", &main).inspect(|it| it.hold(tower_belay_http::Hold::Whole));
        let body = json!({ "conversation": "conv_1", "stream": true }).to_string();
        let failure = chain([whole]).send(post("/v1/responses", body)).await.unwrap_err();
        assert_eq!((failure.is_in_doubt(), main.calls() == 1), (is_in_doubt, is_in_doubt));
    }
}
