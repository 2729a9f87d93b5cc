use serde_json::{Value, json};
use tower_belay::breaker::State;
use tower_belay::{Kind, Limit, Run};
use tower_belay_http::{ModelApi, Report};

use crate::*;

fn speaking(name: &str, provider: &Provider, api: ModelApi) -> Upstream {
    model(name, provider).endpoint(endpoint(provider).model(name).speaks([api]))
}

fn messages(more: &str) -> Request<Body> {
    let body = format!(
        r#"{{"model":"any","max_tokens":9,"messages":[{{"role":"user","content":"Go."}}]{more}}}"#
    );
    let mut request = post("/v1/messages?beta=true", body);
    request.headers_mut().insert("anthropic-beta", http::HeaderValue::from_static("any"));
    request
}

#[tokio::test]
async fn a_messages_caller_falls_back_to_chat_and_its_own_backend_gets_the_request_untouched() {
    let usage = r#"data: {"choices":[],"usage":{"prompt_tokens":30,"completion_tokens":2}}"#;
    let finish = r#"data: {"choices":[{"delta":{},"finish_reason":"stop"}]}"#;
    let stream = Reply::chat_stream()
        .text("Os")
        .pause(ms(20))
        .text("lo.")
        .body(format!("{finish}\n\n{usage}\n\ndata: [DONE]\n\n"));
    let (claude, gpt) = (provider([Reply::status(529)]).await, provider([stream]).await);
    let client = chain([
        speaking("any", &claude, ModelApi::Messages),
        speaking("gpt", &gpt, ModelApi::Chat),
    ]);
    let (run, more) = (Run::builder().build().unwrap(), r#","stream":true,"top_k":3"#);

    let response = run.scope(client.send(messages(more))).await.unwrap();
    assert_eq!(Vec::from_iter(response.extensions().get::<Report>().unwrap().dropped()), ["top_k"]);
    let events = text(response).await.unwrap();
    assert!(
        events.contains(r#""input_tokens":30"#)
            && events.ends_with("data: {\"type\":\"message_stop\"}\n\n"),
        "{events}"
    );
    assert_eq!(run.budget().spent(Limit::Tokens), 32);
    assert_eq!(*claude.requests()[0].body(), messages(more).into_body().bytes().await.unwrap());
    let sent = &gpt.requests()[0];
    assert!(sent.uri() == "/v1/chat/completions" && !sent.headers().contains_key("anthropic-beta"));
    let sent: Value = serde_json::from_slice(sent.body()).unwrap();
    assert_eq!(
        (&sent["model"], &sent["stream_options"]),
        (&json!("gpt"), &json!({ "include_usage": true }))
    );
}

#[tokio::test]
async fn a_backend_that_cannot_honour_a_request_is_skipped_and_not_blamed() {
    let (gpt, claude) =
        (provider([Reply::chat("No.")]).await, provider([Reply::chat("Yes.")]).await);
    let [first, second] = [
        speaking("gpt", &gpt, ModelApi::Chat).stack(classic),
        speaking("claude", &claude, ModelApi::Messages),
    ];
    let hosted = r#","tools":[{"type":"web_search_20250305"}]"#;
    for client in [
        chain([first.clone(), second.clone()]),
        chain([Upstream::pool("both", [first.clone(), second]).unwrap()]),
    ] {
        for _ in 0..6 {
            assert_eq!(source(&client.send(messages(hosted)).await.unwrap()), "claude");
        }
    }
    let failure = chain([first.clone()]).send(messages(hosted)).await.unwrap_err();
    assert!(
        failure.to_string().contains("a hosted tool of type `web_search_20250305`"),
        "{failure}"
    );
    assert_eq!((gpt.calls(), first.breaker().state()), (0, State::Closed));
}

#[tokio::test]
async fn an_error_and_a_cut_reach_the_caller_as_such_in_its_own_api() {
    let overflow = Reply::chat_error(400, "context_length_exceeded", "Too many tokens.");
    let gpt =
        provider([overflow, Reply::chat_stream().text("Os").pause(ms(20)).then_hang_up()]).await;
    let client = chain([speaking("gpt", &gpt, ModelApi::Chat)]);
    let failure = client.send(messages("")).await.unwrap_err();
    let reply: Value =
        serde_json::from_slice(tower_belay_http::Reply::of(&failure).unwrap().body()).unwrap();
    assert_eq!(
        (&reply["type"], &reply["error"]["message"]),
        (&json!("error"), &json!("prompt is too long: Too many tokens."))
    );

    let response = client.send(messages(r#","stream":true"#)).await.unwrap();
    assert_eq!(text(response).await.unwrap_err().kind(), Kind::Unreachable);
}

#[tokio::test]
async fn groqs_own_place_for_usage_reaches_a_translated_caller() {
    let end = json!({ "choices": [{ "delta": {}, "finish_reason": "stop" }], "x_groq": { "usage": { "prompt_tokens": 30, "completion_tokens": 2 } } });
    let groq = provider([Reply::chat_stream()
        .text("Oslo")
        .body(format!("data: {end}\n\ndata: [DONE]\n\n"))])
    .await;
    let client = chain([speaking("groq", &groq, ModelApi::Chat)]);
    let events = text(client.send(messages(r#","stream":true"#)).await.unwrap()).await.unwrap();
    assert!(
        events.contains(r#""input_tokens":30"#) && events.contains(r#""output_tokens":2"#),
        "{events}"
    );
}

#[tokio::test]
async fn thinking_that_another_messages_backend_signed_is_left_out_once_it_is_refused() {
    let error = json!({ "type": "invalid_request_error", "message": "Invalid `signature` in `thinking` block" });
    let message = json!({ "type": "message", "content": [{ "type": "text", "text": "Oslo." }], "stop_reason": "end_turn" });
    let claude = provider([
        Reply::json(400, &json!({ "type": "error", "error": error })),
        Reply::json(200, &message),
    ])
    .await;
    let blocks = json!([{ "type": "thinking", "thinking": "Hm.", "signature": "theirs" }, { "type": "text", "text": "So." }]);
    let body = json!({ "messages": [{ "role": "assistant", "content": blocks }, { "role": "user", "content": "Go." }] });
    chain([model("claude", &claude)]).send(post("/v1/messages", body.to_string())).await.unwrap();
    let again: Value = serde_json::from_slice(claude.requests()[1].body()).unwrap();
    assert_eq!(again["messages"][0]["content"], json!([blocks[1]]));
}
