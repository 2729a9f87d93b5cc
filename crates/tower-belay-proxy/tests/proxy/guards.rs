use crate::*;

async fn status(request: reqwest::RequestBuilder) -> u16 {
    send(request).await.status().as_u16()
}

#[tokio::test]
async fn tokens_guard_everything_but_the_health_check_and_are_not_passed_on() {
    let proxy = Proxy::with(
        r#"client_tokens_env = ["TOKEN"]"#,
        "",
        vec![Reply::chat("Oslo.")],
        vec![streamed()],
    )
    .await;
    for path in ["/status", "/status.json", "/metrics", "/v1/models", "/tools/site", "/other"] {
        assert_eq!(
            [status(proxy.get(path)).await, status(proxy.get(path).bearer_auth("guess")).await],
            [401; 2],
            "{path}"
        );
    }
    assert_eq!((status(proxy.chat("live", false)).await, proxy.main.calls()), (401, 0));

    let allowed = [
        proxy.get("/healthz"),
        proxy.get("/status").basic_auth("anyone", Some(TOKEN)),
        proxy.chat("live", false).bearer_auth(TOKEN),
        proxy.chat("live", false).header("x-api-key", TOKEN),
    ];
    for request in allowed {
        assert_eq!(status(request).await, 200);
    }
    assert!(!format!("{:?}", proxy.main.requests()).contains(TOKEN));
}

#[tokio::test]
async fn a_web_page_cannot_spend() {
    let proxy = Proxy::start(vec![Reply::chat("Oslo.")], vec![streamed()]).await;
    for (name, value) in [
        ("origin", "null"),
        ("sec-fetch-site", "cross-site"),
        ("referer", "http://a.example/"),
        ("referer", "http://a.example/tools/site"),
        ("host", "rebound.example"),
    ] {
        for request in [proxy.chat("live", false), proxy.get("/tools/site")] {
            assert_eq!(status(request.header(name, value)).await, 403, "{name}");
        }
    }
    assert_eq!(proxy.main.calls(), 0);
    assert_eq!(status(proxy.get("/status").header("host", "rebound.example")).await, 403);
    assert_eq!(status(proxy.get("/status").header("sec-fetch-site", "none")).await, 200);
    // Node's fetch sends this one.
    assert_eq!(status(proxy.chat("live", false).header("sec-fetch-mode", "cors")).await, 200);
}

#[tokio::test]
async fn each_limit_gives_its_refusal() {
    let limits = r#"limits = { max_body_bytes = 100, max_requests = 1, header_timeout = "300ms", body_timeout = "300ms" }"#;
    let chatty = (0..600).fold(Reply::chat_stream(), |reply, _| reply.text("Os").pause(ms(100)));
    let proxy = Proxy::with("", limits, vec![chatty], vec![streamed()]).await;
    let head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n";
    for (request, status) in [
        (format!("{head}content-length: 999999999\r\n\r\n"), "413"),
        (format!("{head}transfer-encoding: chunked\r\n\r\nff\r\n{}", " ".repeat(200)), "413"),
        (format!("{head}content-length: 50\r\n\r\n{{"), "408"),
        (head.to_owned(), "408"),
        (format!("{head}content-length: 4\r\n\r\nnope"), "400"),
        (format!("{head}content-length: 16\r\n\r\n{{\"model\":\"typo\"}}"), "404"),
    ] {
        let reply = proxy.raw(&request).await;
        assert!(
            reply.starts_with(&format!("HTTP/1.1 {status}"))
                && reply.matches("HTTP/1.1").count() == 1,
            "{reply}"
        );
    }

    let stream = send(proxy.chat("live", true)).await;
    assert_eq!(
        [status(proxy.chat("live", true)).await, status(proxy.get("/healthz")).await],
        [503, 200]
    );
    drop(stream);
    eventually(|| proxy.main.in_flight() == 0).await;
    assert_eq!(status(proxy.chat("live", true)).await, 200);
}
