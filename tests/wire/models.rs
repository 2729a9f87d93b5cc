//! What a request to a model reserves, where it goes, and what comes back.

use serde_json::{Value, json};
use tower_belay::{Kind, Limit, Meter, Run, Stack};
use tower_belay_http::{Replay, strict_token_meter, token_meter};

use crate::*;

fn user(content: &Value) -> Value {
    json!({ "max_tokens": 10, "messages": [{ "role": "user", "content": content }] })
}

/// The tokens of input that `meter` reserves, in thousands.
async fn reserved(meter: Meter<Request<Replay>, Response<Body>>, body: &Value) -> u64 {
    let backend = tower::service_fn(async |_| Ok::<_, Failure>(Response::new(Body::default())));
    let request =
        Request::post("/v1/chat/completions").body(body.to_string().into()).expect("valid");
    let run = Run::builder().build().expect("no limits");
    let call =
        tower::ServiceExt::oneshot(tower_belay::SpendLayer::new(meter).layer(backend), request);
    run.scope(call).await.expect("an answer");
    run.budget().spent(Limit::Tokens) / 1_000
}

#[tokio::test]
async fn media_are_reserved_by_what_providers_charge_and_text_realistically() {
    let (data, english) = ("A".repeat(1_333_334), "plain words ".repeat(10_000));
    let source = |media_type| json!({ "data": data, "type": "base64", "media_type": media_type });
    for (body, thousands) in [
        (user(&json!(english)), 22),
        (
            user(
                &json!([{ "type": "image_url", "image_url": { "url": format!("data:image/png;base64,{data}") } }]),
            ),
            4,
        ),
        (
            user(
                &json!([{ "type": "image_url", "image_url": { "url": "https://example.com/a.png" } }]),
            ),
            4,
        ),
        (user(&json!([{ "type": "image", "source": source("image/jpeg") }])), 4),
        (
            user(
                &json!([{ "type": "tool_result", "content": [{ "type": "image", "source": source("image/png") }] }]),
            ),
            4,
        ),
        (user(&json!([{ "type": "document", "source": source("application/pdf") }])), 40),
        (user(&json!([{ "type": "document", "source": source("text/plain") }])), 819),
        (
            user(
                &json!([{ "type": "input_audio", "input_audio": { "data": data, "format": "mp3" } }]),
            ),
            15,
        ),
        (
            json!({ "input": [{ "content": [{ "type": "input_image", "image_url": format!("data:image/png;base64,{data}") }] }] }),
            4,
        ),
        (
            json!({ "contents": [{ "parts": [{ "inlineData": { "mimeType": "image/png", "data": data } }] }] }),
            4,
        ),
        (json!({ "messages": [{ "images": [data] }] }), 4),
        (json!({ "input": "Go on.", "previous_response_id": "resp_unknown" }), 10),
        (json!({ "max_tokens": vec![0; 1_000], "input": "Odd." }), 2),
    ] {
        assert_eq!(reserved(token_meter(0), &body).await, thousands, "{:.200}", body.to_string());
    }
    assert_eq!(reserved(strict_token_meter(0), &user(&json!(english))).await, 120);
}

#[tokio::test]
async fn three_500s_cost_nothing_and_a_metered_stack_around_a_client_pays_once() {
    let (main, spare) =
        (provider([Reply::status(500)]).await, provider([Reply::chat("Oslo.")]).await);
    let client = chain([model("main", &main), model("spare", &spare)]);
    let outer = Stack::llm(tower_belay::Effect::Repeatable).meter(token_meter(100)).named("outer");
    let run = Run::builder().max_tokens(250).build().unwrap();
    let request = chat(false).map(|_| Replay::from(r#"{"max_tokens":100}"#));

    let response =
        run.scope(tower::ServiceExt::oneshot(outer.layer(client), request)).await.unwrap();
    let used = response.extensions().get::<tower_belay_http::Report>().unwrap().usage().unwrap();
    assert_eq!((main.calls(), run.budget().spent(Limit::Tokens)), (3, used.total()));
}

fn stored(id: &str, tokens: u64) -> Reply {
    let usage = json!({ "input_tokens": tokens, "output_tokens": 0 });
    Reply::json(
        200,
        &json!({ "id": id, "object": "response", "output": [{ "content": [{ "text": "Hi" }] }], "usage": usage }),
    )
}

fn respond(body: &Value) -> Request<Body> {
    post("/v1/responses", body.to_string())
}

#[tokio::test]
async fn a_stored_response_is_continued_only_where_it_is_and_reserves_for_its_size() {
    let main = provider([
        Reply::status(500),
        Reply::status(500),
        Reply::status(500),
        stored("resp_main", 9),
    ])
    .await;
    let spare = provider([stored("resp_spare", 50_000)]).await;
    // Waiting for the holder to come back would take a real minute.
    let policy = tower_belay::BreakerPolicy::builder().adaptive().max_outage_wait(Duration::ZERO);
    let holder = model("main", &main).stack(|it| it.breaker(policy.build().unwrap()));
    let client = chain([holder, model("spare", &spare)]);
    let after = |id| respond(&json!({ "input": "Go on.", "previous_response_id": id }));

    assert_eq!(source(&client.send(respond(&json!({}))).await.unwrap()), "spare");
    assert_eq!(source(&client.send(after("resp_spare")).await.unwrap()), "spare");
    assert_eq!(source(&client.send(get("/v1/responses/resp_spare")).await.unwrap()), "spare");
    let small = Run::builder().max_tokens(50_000).build().unwrap();
    assert_eq!(
        small.scope(client.send(after("resp_spare"))).await.unwrap_err().limit(),
        Some(Limit::Tokens)
    );

    assert_eq!(source(&client.send(respond(&json!({}))).await.unwrap()), "main");
    main.switch_to([Reply::status(500)]);
    let file = json!({ "input": [{ "content": [{ "type": "input_file", "file_id": "file-1" }] }] });
    for request in [
        after("resp_main"),
        respond(&file),
        respond(&json!({ "conversation": { "id": "conv_1" } })),
    ] {
        assert_eq!(client.send(request).await.unwrap_err().backend(), Some("main"));
    }
    // A tool's own argument of that name is no stored file.
    let call = user(&json!([{ "type": "tool_use", "input": { "file": { "file_id": "1" } } }]));
    assert_eq!(source(&client.send(respond(&call)).await.unwrap()), "spare");
}

#[tokio::test]
async fn a_background_job_is_started_once() {
    let (main, spare) =
        (provider([Reply::status(504)]).await, provider([Reply::chat("No.")]).await);
    let client = chain([model("main", &main), model("spare", &spare)]);
    assert!(client.send(respond(&json!({ "background": true }))).await.unwrap_err().is_in_doubt());
    assert_eq!((main.calls(), spare.calls()), (1, 0));
}

#[tokio::test]
async fn a_request_that_changes_something_through_its_provider_is_sent_once() {
    for (body, is_once) in [
        (json!({ "mcp_servers": [{ "url": "https://mcp.example" }] }), true),
        (json!({ "tools": [{ "type": "function" }, { "type": "mcp" }] }), true),
        (json!({ "mcp_servers": [], "tools": [{ "type": "function", "name": "mcp" }] }), false),
        (json!({ "input": [{ "type": "mcp_approval_response", "approve": true }] }), true),
        (json!({ "input": "What is an \"mcp_approval_response\"?" }), false),
        (json!({ "input": [{ "type": "additional_tools", "tools": [{ "type": "mcp" }] }] }), true),
        (json!({ "input": [{}, { "tools": [{}, { "container": "cntr_1" }] }] }), true),
        (json!({ "input": [{ "type": "mcp_list_tools", "tools": [{ "name": "mcp" }] }] }), false),
        (
            json!({ "tools": [{ "container": { "network_policy": { "type": "allowlist" } } }] }),
            true,
        ),
        (
            json!({ "tools": [{ "environment": { "network_policy": { "type": "allowlist" } } }] }),
            true,
        ),
        (
            json!({ "tools": [{ "environment": { "network_policy": { "type": "disabled" } } }] }),
            false,
        ),
        (json!({ "tools": [{ "mcpServers": [{ "name": "shop" }] }] }), true),
        (json!({ "tools": [{ "mcp_servers": [{ "name": "shop" }] }] }), true),
        (json!({ "tools": [{ "mcpServers": [], "googleSearch": {} }] }), false),
        (json!({ "tools": [{ "type": "mcp_server" }] }), true),
        (json!({ "tools": [{ "type": "connector" }] }), true),
        (json!({ "prompt": { "id": "pmpt_1", "variables": {} } }), true),
        (json!({ "prompt": null }), false),
        (json!({ "prompt": "Once upon a time" }), false),
        (json!({ "prompt": { "prompt_string": "Once upon a time" } }), false),
        (json!({ "conversation": "conv_1" }), true),
        (json!({ "conversation": { "id": "conv_1" } }), true),
        (json!({ "thread": { "previous_message_id": "msg_1" } }), true),
        (json!({ "conversation": null, "previous_response_id": "resp_1" }), false),
        (json!({ "container": "container_1" }), true),
        (json!({ "container": { "id": "container_1", "skills": [] } }), true),
        (json!({ "container": { "id": null, "skills": [] } }), false),
        (json!({ "tools": [{ "type": "code_interpreter", "container": "cntr_1" }] }), true),
        (
            json!({ "tools": [{ "type": "code_interpreter", "container": { "type": "auto" } }] }),
            false,
        ),
        (
            json!({ "tools": [{ "type": "shell", "environment": { "container_id": "cntr_1" } }] }),
            true,
        ),
    ] {
        // A gateway also sends a bare 503 when its upstream dies in the middle of a request.
        for status in if is_once { &[503, 504][..] } else { &[504] } {
            let main = provider([Reply::status(*status)]).await;
            let failure = chain([model("main", &main)]).send(respond(&body)).await.unwrap_err();
            assert_eq!((failure.is_in_doubt(), main.calls() == 1), (is_once, is_once));
        }
    }
}

#[tokio::test]
async fn a_response_that_fails_after_some_work_is_in_doubt_whatever_its_code() {
    let paid = json!([{ "type": "mcp_call", "id": "mcp_1", "status": "completed" }]);
    for code in ["rate_limit_exceeded", "insufficient_quota"] {
        for (output, tokens, is_in_doubt) in
            [(&paid, 0, true), (&json!([]), 9, true), (&json!([]), 0, false)]
        {
            let failed = json!({
                "object": "response", "status": "failed", "error": { "code": code }, "output": output,
                "usage": { "input_tokens": 5, "output_tokens": tokens },
            });
            let main = provider([Reply::json(200, &failed)]).await;
            let spare = provider([stored("resp_2", 1)]).await;
            let client = chain([model("main", &main), model("spare", &spare)]);
            let result = client.send(respond(&json!({ "tools": [{ "type": "mcp" }] }))).await;
            assert_eq!(result.is_err_and(|it| it.is_in_doubt()), is_in_doubt, "{failed}");
            assert_eq!((main.calls(), spare.calls()) == (1, 0), is_in_doubt, "{failed}");
        }
    }
}

#[tokio::test]
async fn conversations_that_are_not_found_do_not_shut_the_backend() {
    let main = provider([Reply::chat_error(404, "", "Conversation not found.")]).await;
    let client = chain([model("main", &main)]);
    for number in 0..12 {
        let request = respond(&json!({ "conversation": format!("conv_{number}") }));
        assert_eq!(client.send(request).await.unwrap_err().kind(), Kind::NotFound);
    }
    assert_eq!(main.calls(), 12);
}

#[tokio::test]
async fn another_model_continues_a_response_with_the_key_that_stored_it() {
    let (host, ids) = (provider([stored("resp_1", 9)]).await, tower_belay_http::StoredIds::new());
    let member = |name: &str, key: &str| {
        let upstream = Upstream::new(name, Dialect::openai()).stored_ids(&ids);
        upstream.endpoint(endpoint(&host).key(key).unwrap())
    };
    let big = chain([member("big", "second")]);
    let small = [member("small#1", "first"), member("small#2", "second")];
    let small = chain([Upstream::pool("small", small).unwrap()]);
    big.send(respond(&json!({}))).await.unwrap();
    small.send(respond(&json!({ "previous_response_id": "resp_1" }))).await.unwrap();
    assert_eq!(host.requests()[1].headers()["authorization"], "Bearer second");
}

#[tokio::test]
async fn a_throttle_outranks_a_backups_refusal() {
    let main = provider([Reply::rate_limited(Duration::from_secs(90))]).await;
    let spare = provider([Reply::chat_error(400, "", "No tools here.")]).await;
    let client = chain([model("main", &main), model("spare", &spare)]);
    // The sixth call finds the primary paused, and has no reply from it.
    for status in [Some(429); 5].into_iter().chain([None]) {
        let failure = client.send(chat(false)).await.unwrap_err();
        assert_eq!(
            (failure.kind(), failure.retry_after() > Some(ms(25_000))),
            (Kind::RateLimited, true)
        );
        assert_eq!(tower_belay_http::Reply::of(&failure).map(|it| it.status().as_u16()), status);
    }
}

fn asking(dialect: Dialect, host: &Provider) -> Client {
    chain([Upstream::new("m", dialect).endpoint(endpoint(host).ask_for_usage())])
}

fn asked(host: &Provider) -> Vec<bool> {
    let asks = |body: &[u8]| String::from_utf8_lossy(body).contains("include_usage");
    host.requests().iter().map(|request| asks(request.body())).collect()
}

#[tokio::test]
async fn usage_that_only_we_asked_for_is_charged_and_hidden() {
    let host = provider([Reply::chat_stream().text("Oslo.").finish("stop")]).await;
    let own = r#"{"stream":true,"stream_options":{"include_usage":true}}"#;
    for (request, sees_usage) in [(chat(true), false), (post("/chat/completions", own), true)] {
        let run = Run::builder().build().unwrap();
        let events = text(run.scope(asking(Dialect::openai(), &host).send(request)).await.unwrap())
            .await
            .unwrap();
        assert_eq!(
            (events.contains("prompt_tokens"), events.contains("[DONE]")),
            (sees_usage, true)
        );
        assert_eq!(
            (run.budget().spent(Limit::Tokens) > 0, run.budget().estimated_tokens()),
            (true, 0)
        );
    }
}

#[tokio::test]
async fn a_provider_that_refuses_stream_options_is_not_asked() {
    let stream = Reply::chat_stream().text("Oslo.").finish("stop");
    let refusal = Reply::chat_error(422, "", "Extra inputs are not permitted: stream_options");
    for (dialect, replies, expected) in [
        (Dialect::mistral(), vec![stream.clone()], vec![false, false]),
        (Dialect::compatible(), vec![refusal, stream.clone()], vec![true, false, false]),
    ] {
        let host = provider(replies).await;
        let client = asking(dialect, &host);
        for _ in 0..2 {
            client.send(chat(true)).await.unwrap();
        }
        assert_eq!(asked(&host), expected);
    }
}

#[tokio::test]
async fn a_base_url_works_as_it_does_in_the_providers_sdk() {
    for (base, path, sent) in [
        ("/anthropic", "/v1/messages", "/anthropic/v1/messages"),
        ("/anthropic/", "/messages/count_tokens", "/anthropic/v1/messages/count_tokens"),
        ("/anthropic/v1", "/v1/messages", "/anthropic/v1/messages"),
        ("", "/v1/messages", "/v1/messages"),
        ("/v1beta/openai", "/v1/chat/completions", "/v1beta/openai/chat/completions"),
    ] {
        let host = provider([Reply::chat("Oslo.")]).await;
        let upstream = Upstream::new("m", Dialect::anthropic())
            .endpoint(Endpoint::new(&host.url(base)).unwrap());
        chain([upstream]).send(post(path, "{}")).await.unwrap();
        assert_eq!(host.requests()[0].uri().path(), sent);
    }
}

#[tokio::test]
async fn a_prompt_that_an_error_quotes_is_not_in_the_failure() {
    for (prompt, message, shown) in [
        (
            "My name is Ada and I owe the bank money.",
            "Cannot process: My name is Ada and I owe the bank money.",
            "Cannot process: […].",
        ),
        ("tell me", "Bad input 'tell me' for 'max_tokens'", "Bad input '[…]' for 'max_tokens'"),
        ("Use account NO93-8601-1117 today", "Blocked for NO93-8601-1117.", "Blocked for […]."),
        ("我的密码是一二三四五", "Invalid: 我的密码是一二三", "Invalid: […]"),
        (
            "Hello there.",
            "The model `gpt-4o-mini-2024` takes no max_tokens.",
            "The model `gpt-4o-mini-2024` takes no max_tokens.",
        ),
    ] {
        let host = provider([Reply::chat_error(400, "", message)]).await;
        let mut body = user(&json!(prompt));
        body["model"] = json!("gpt-4o-mini-2024");
        let failure = chain([model("m", &host)])
            .send(post("/chat/completions", body.to_string()))
            .await
            .unwrap_err();
        assert_eq!(failure.message(), Some(shown));
    }
}

#[tokio::test]
async fn a_prompt_cannot_put_a_fatal_error_in_the_providers_mouth() {
    let words = "This organization has been disabled";
    let host = provider([Reply::chat_error(400, "", &format!("Bad input: {words}"))]).await;
    let client = chain([model("m", &host)]);
    for _ in 0..3 {
        client.send(post("/chat/completions", user(&json!(words)).to_string())).await.unwrap_err();
    }
    assert_eq!(host.calls(), 3);
}
