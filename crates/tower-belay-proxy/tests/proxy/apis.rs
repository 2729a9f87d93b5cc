//! What each API's own clients need: their paths, and errors that they can show.

use crate::server::{Server, answer, provider};
use crate::*;

fn events(body: &str) -> Vec<Value> {
    let data = body.lines().filter_map(|it| it.strip_prefix("data: "));
    data.filter_map(|it| serde_json::from_str(it).ok()).collect()
}

fn config(url: &str, more: &str) -> String {
    format!(
        "access_log = true\ndefaults.attempts = 1\nbackends.a = {{ url = '{url}', model = 'big', api_key_env = 'MAIN_KEY', {more} }}\nroutes.r.backends = ['a']\n"
    )
}

#[tokio::test]
async fn azures_and_geminis_paths_name_the_route_and_a_websocket_is_turned_down() {
    let gemini = json!({ "candidates": [{ "content": { "parts": [{ "text": "Oslo." }] }, "finishReason": "STOP" }] });
    let llm = provider([answer(), Reply::json(200, &gemini)]).await;
    let server =
        Server::start(&config(&llm.url("/v1beta/openai"), "dialect = 'gemini'"), &[]).await;
    for path in [
        "/openai/deployments/r/chat/completions?api-version=1",
        "/v1beta/models/r:generateContent?key=theirs",
    ] {
        assert_eq!(
            send(server.request("POST", path).json(&json!({ "contents": [] }))).await.status(),
            200
        );
    }
    let [chat, own] = &llm.requests()[..] else { panic!("two requests") };
    assert_eq!(chat.uri(), "/v1beta/openai/chat/completions");
    assert_eq!(
        (own.uri().to_string(), &own.body()[..]),
        ("/v1beta/models/big:generateContent".into(), &br#"{"contents":[]}"#[..])
    );
    assert!(
        own.headers()["x-goog-api-key"] == MAIN_KEY && !own.headers().contains_key("authorization")
    );

    let missing =
        send(server.request("POST", "/v1beta/models/other:generateContent").json(&json!({}))).await;
    assert_eq!(missing.json::<Value>().await.unwrap()["error"]["status"], "NOT_FOUND");
    assert_eq!(
        send(server.request("GET", "/v1/responses").header("upgrade", "websocket")).await.status(),
        426
    );
}

#[tokio::test]
async fn a_responses_stream_that_is_cut_ends_in_a_failed_response_and_a_spent_budget_is_a_quota() {
    let llm = provider([Reply::chat_stream().text("Os").pause(ms(20)).then_hang_up()]).await;
    let server = Server::start(
        &(config(&llm.url("/v1"), "speaks = ['chat']") + "budget.max_calls = 1"),
        &[],
    )
    .await;
    let ask = || {
        send(
            server
                .request("POST", "/v1/responses")
                .json(&json!({ "model": "r", "input": "Go.", "stream": true })),
        )
    };
    let events = events(&body(ask().await).await);
    assert!(
        events.iter().enumerate().all(|(number, it)| it["sequence_number"] == number),
        "{events:?}"
    );
    let [first, .., error, last] = &events[..] else { panic!("{events:?}") };
    assert!(error["type"] == "error" && last["type"] == "response.failed");
    assert!(
        last["response"]["id"] == first["response"]["id"]
            && last["response"]["error"]["code"] == "server_error"
    );
    assert_eq!(ask().await.json::<Value>().await.unwrap()["error"]["type"], "insufficient_quota");
}

#[tokio::test]
async fn a_providers_late_error_keeps_its_fields() {
    let error =
        json!({ "message": "It broke.", "type": "server_error", "code": "engine", "detail": 7 });
    let llm = provider([Reply::chat_stream()
        .text("Os")
        .pause(ms(20))
        .body(format!("data: {}\n\n", json!({ "error": error })))])
    .await;
    let server = Server::start(&config(&llm.url("/v1"), "dialect = 'openai'"), &[]).await;
    let last = events(&body(send(server.chat("r", true)).await).await).pop().unwrap();
    assert!(
        error.as_object().unwrap().iter().all(|(key, value)| last["error"][key] == *value),
        "{last}"
    );
}

#[tokio::test]
async fn a_skipped_backup_is_named_in_the_error_the_logs_and_a_metric() {
    let llm = provider([answer(), Reply::chat_error(503, "down", "It is down.")]).await;
    let spare = format!("backends.b = {{ url = '{}', speaks = ['messages'] }}", llm.url("/v1"));
    let both =
        config(&llm.url("/v1"), "dialect = 'openai'").replace("['a']", "['a', 'b']") + &spare;
    let mut server = Server::start(&both, &[]).await;
    let ask = |server: &Server| {
        send(server.request("POST", "/v1/chat/completions").json(&json!({ "model": "r", "n": 2 })))
    };
    body(ask(&server).await).await;
    let line = server.logged().await;
    assert!(
        line["model"] == "big"
            && line["skipped"] == json!([])
            && line["output_tokens"].as_u64() > Some(0),
        "{line}"
    );

    let response = ask(&server).await;
    assert_eq!(response.status(), 503);
    assert!(
        body(response).await.contains("It is down. (b was skipped: it cannot be sent `n` above 1)")
    );
    assert_eq!(
        server.logged().await["skipped"],
        json!([{ "backend": "b", "reason": "it cannot be sent `n` above 1" }])
    );
    server.said("`n` above 1").await;
    let metrics = body(send(server.request("GET", "/metrics")).await).await;
    for sample in [
        r#"belay_skipped_total{tool="r",backend="b"} 1"#,
        r#"belay_first_token_seconds_count{backend="a",model="big"} 1"#,
    ] {
        assert!(metrics.contains(sample), "{metrics}");
    }
}

#[tokio::test]
async fn traces_are_exported_in_the_callers_trace() {
    let (llm, collector) = (provider([answer()]).await, provider([Reply::status(200)]).await);
    let url = collector.url("");
    let variables = [("OTEL_EXPORTER_OTLP_ENDPOINT", &*url), ("OTEL_BSP_SCHEDULE_DELAY", "10")];
    let server =
        Server::start_with(&config(&llm.url("/v1"), "dialect = 'openai'"), &variables, &[]).await;
    // Its id reads as "aaaaaaaaaaaaaaaa".
    let parent = format!("00-{}-00f067aa0ba902b7-01", "61".repeat(16));
    body(send(server.chat("r", false).header("traceparent", parent)).await).await;
    let exported = || {
        String::from_iter(
            collector.requests().iter().map(|it| String::from_utf8_lossy(it.body()).into_owned()),
        )
    };
    eventually(|| {
        ["aaaaaaaaaaaaaaaa", "gen_ai.operation.name", "belay.attempt"]
            .iter()
            .all(|it| exported().contains(it))
    })
    .await;
    assert!(!exported().contains(MAIN_KEY));
}

#[tokio::test]
async fn a_backend_with_no_model_of_its_own_is_asked_for_azures_deployment() {
    let llm = provider([answer()]).await;
    let config = format!("backends.a.url = '{}'\nroutes.'gpt-*'.backends = ['a']", llm.url("/v1"));
    let server = Server::start(&config, &[]).await;
    for body in [json!({ "messages": [] }), json!({ "model": "other", "messages": [] })] {
        let request = server.request("POST", "/openai/deployments/gpt-%22big/chat/completions");
        assert_eq!(send(request.json(&body)).await.status(), 200);
        let sent: Value = serde_json::from_slice(llm.requests().last().unwrap().body()).unwrap();
        assert_eq!(sent, json!({ "model": "gpt-\"big", "messages": [] }));
    }
}
