//! What the proxy holds, and for how long.

use crate::*;

#[tokio::test]
async fn a_body_that_finds_no_room_is_told_to_come_back() {
    let limits = "limits = { max_body_bytes = 100000, max_buffered_bytes = 150000 }";
    let slow = r#"backends.slow = { url = "URL", timeout = "1m" }
                  routes.slow = { backends = ["slow"] }"#;
    let backend = Provider::new([Reply::hang()]).await.unwrap();
    let proxy = Proxy::with(
        limits,
        &slow.replace("URL", &backend.url("/v1")),
        vec![Reply::chat("Hi.")],
        vec![streamed()],
    )
    .await;
    let large =
        || proxy.post("/v1/chat/completions", &json!({ "model": "slow", "x": "x".repeat(90_000) }));

    let _first = tokio::spawn(large().send());
    eventually(|| backend.calls() == 1).await;
    assert_eq!(send(proxy.chat("live", false)).await.status(), 200);
    let refused = send(large()).await;
    assert_eq!(
        (refused.status().as_u16(), refused.headers()["retry-after"].as_bytes()),
        (503, &b"1"[..])
    );
}

#[tokio::test]
async fn a_client_that_stops_reading_loses_its_place() {
    let limits = r#"limits = { max_requests = 1, write_timeout = "200ms" }"#;
    let download = Reply::status(200).header("content-type", "image/png").body(vec![0; 64 << 20]);
    let proxy = Proxy::with(limits, "", vec![download.then_hang()], vec![streamed()]).await;
    let mut socket = TcpStream::connect(&proxy.address).await.unwrap();
    socket.write_all(b"GET /tools/site/big HTTP/1.1\r\nhost: localhost\r\n\r\n").await.unwrap();

    eventually(|| proxy.main.calls() == 1 && proxy.main.in_flight() == 0).await;
    proxy.main.switch_to([Reply::chat("Hi.")]);
    assert_eq!(send(proxy.chat("live", false)).await.status(), 200);
}

#[tokio::test]
async fn keep_alive_sends_comments_while_a_stream_is_held_and_a_failure_as_an_event() {
    let route = r#"routes.kept = { backends = ["main"], stream = "whole", keep_alive = "50ms" }"#;
    let late = |reply: Reply| reply.after(ms(400));
    let replies = vec![
        late(streamed()),
        late(Reply::chat_error(400, "", "No such tool.")),
        late(Reply::chat("Hi.")),
    ];
    let proxy = Proxy::with("", route, replies, vec![streamed()]).await;

    for ending in [": x-belay-source: main", "event: error"] {
        let response = send(proxy.chat("kept", true)).await;
        assert_eq!(response.status(), 200);
        let events = body(response).await;
        assert!(events.starts_with(": keep-alive\n\n") && events.contains(ending), "{events}");
    }
    assert!(body(send(proxy.chat("kept", false)).await).await.starts_with('{'));
}

#[tokio::test]
async fn a_backend_has_its_own_headers_and_cache_prices() {
    let usage = json!({ "prompt_tokens": 10_000, "completion_tokens": 0, "prompt_tokens_details": { "cached_tokens": 9_000, "cache_write_tokens": 500 } });
    let backend = Provider::new([Reply::json(200, &json!({ "usage": usage }))]).await.unwrap();
    let config = format!(
        r#"backends.cached = {{ url = "{}", input_price = 10, output_price = 0, cache_read_price = 1, cache_write_price = 20, headers = {{ OpenAI-Project = "ours" }} }}
           routes.cached = {{ backends = ["cached"] }}"#,
        backend.url("/v1")
    );
    let proxy = Proxy::with("", &config, vec![streamed()], vec![streamed()]).await;
    send(proxy.chat("cached", false).header("openai-project", "theirs")).await;
    assert_eq!(backend.requests()[0].headers()["openai-project"], "ours");
    let money = r#"belay_money_total{tool="cached",backend="cached"} 24000"#;
    assert!(body(send(proxy.get("/metrics")).await).await.contains(money));
}
