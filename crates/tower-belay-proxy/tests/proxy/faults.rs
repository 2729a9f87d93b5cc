use futures_util::future::join_all;

use crate::server::provider;
use crate::*;

/// The text of a chat stream, and the code of its error event if it has one.
fn read(stream: &str) -> (String, Value) {
    let mut data = stream
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    let text = data
        .clone()
        .filter_map(|event| Some(event["choices"][0]["delta"]["content"].as_str()?.to_owned()));
    (text.collect(), data.next_back().unwrap_or_default()["error"]["code"].clone())
}

#[tokio::test]
async fn each_fault_ends_in_the_whole_answer_or_a_visible_error() {
    let begun = || Reply::chat_stream().text("Os");
    let stop = "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"stop\"}]}\n\n";
    let overflow = Reply::chat_error(400, "context_length_exceeded", "Too long.");
    // The fault, what the primary sends, who answers after how many attempts, and live mode's error.
    let faults = [
        ("429 with a hint", vec![Reply::rate_limited(ms(50)), streamed()], "main 2", None),
        ("429 without", vec![Reply::status(429), streamed()], "main 2", None),
        ("one 500", vec![Reply::status(500), streamed()], "main 2", None),
        ("lasting 503", vec![Reply::status(503)], "spare 3", None),
        ("a reset", vec![Reply::hang_up(), streamed()], "main 2", None),
        ("silence", vec![Reply::hang()], "spare 2", None),
        (
            "a slow first token",
            vec![Reply::chat_stream().pause(ms(60_000)).text("Late")],
            "spare 2",
            None,
        ),
        ("a cut", vec![begun().then_hang_up()], "spare 3", Some("unreachable")),
        ("a stall", vec![begun().then_hang()], "spare 2", Some("timeout")),
        (
            "a malformed event",
            vec![begun().body("data: {oops\n\n").text("lo.").finish("stop")],
            "main 1",
            None,
        ),
        ("no [DONE]", vec![begun().text("lo.").body(stop)], "main 1", None),
        ("context overflow", vec![overflow], "spare 2", None),
        (
            "longer than the timeout",
            vec![
                (0..12)
                    .fold(begun(), |it, _| it.pause(ms(200)).text(""))
                    .text("lo.")
                    .finish("stop"),
            ],
            "main 1",
            None,
        ),
    ];
    for route in ["whole", "live"] {
        let proxies =
            join_all(faults.iter().map(|fault| Proxy::start(fault.1.clone(), vec![streamed()])))
                .await;
        let requests: Vec<_> = proxies.iter().map(|proxy| proxy.chat(route, true)).collect();
        let cases = requests.into_iter().zip(&faults).map(
            async |(request, (fault, _, answerer, live_error))| {
                let response = send(request).await;
                let labels = ["x-belay-source", "x-belay-attempts"]
                    .map(|name| response.headers()[name].to_str().unwrap())
                    .join(" ");
                let expected = match live_error.filter(|_| route == "live") {
                    Some(code) => ("main 1", ("Os".to_owned(), json!(code))),
                    None => (*answerer, ("Oslo.".to_owned(), Value::Null)),
                };
                assert_eq!((&*labels, read(&body(response).await)), expected, "{fault}, {route}");
            },
        );
        join_all(cases).await;
    }
}

#[tokio::test]
async fn a_content_filter_returns_the_providers_reason() {
    let proxy =
        Proxy::start(vec![Reply::chat_error(400, "content_filter", "Flagged.")], vec![streamed()])
            .await;
    for route in ["whole", "live"] {
        let response = send(proxy.chat(route, true)).await;
        assert_eq!((response.status().as_u16(), proxy.spare.calls()), (400, 0));
        assert_eq!(response.json::<Value>().await.unwrap()["error"]["message"], "Flagged.");
    }
}

#[tokio::test]
async fn a_primary_goes_down_for_every_route_and_comes_back() {
    let proxy = Proxy::start(
        vec![Reply::chat_error(401, "invalid_api_key", "Expired.")],
        vec![Reply::chat("Oslo.")],
    )
    .await;
    let answerer = async |route| {
        let response = send(proxy.chat(route, false)).await;
        ["x-belay-source", "x-belay-quality"]
            .map(|name| response.headers()[name].to_str().unwrap())
            .join(" ")
    };
    assert_eq!([answerer("live").await, answerer("whole").await], ["spare degraded"; 2]);
    assert_eq!(proxy.main.calls(), 1);
    let status: Value = send(proxy.get("/status.json")).await.json().await.unwrap();
    assert_eq!(status["incidents"][0]["answering"], "spare");

    proxy.main.switch_to([Reply::chat("Oslo.")]);
    tokio::time::sleep(ms(2_000)).await;
    assert_eq!([answerer("live").await, answerer("whole").await], ["main full"; 2]);
}

#[tokio::test]
async fn when_all_fail_the_error_is_in_the_callers_format_and_forbids_a_retry() {
    let page =
        Reply::status(502).header("content-type", "text/html").body("<title>Bad Gateway</title>");
    let overflow = Reply::chat_error(400, "context_length_exceeded", "Too long.");
    for (path, main, status, words) in [
        ("/v1/chat/completions", page.clone(), 502, "Bad Gateway"),
        ("/v1/responses", overflow.clone(), 400, "Too long."),
        ("/v1/messages", overflow, 400, "Too long."),
    ] {
        let proxy = Proxy::start(vec![main], vec![page.clone()]).await;
        let response = send(proxy.post(path, &json!({ "model": "live" }))).await;
        assert_eq!(
            (response.status().as_u16(), response.headers()["x-should-retry"].as_bytes()),
            (status, &b"false"[..])
        );
        let error: Value = response.json().await.unwrap();
        assert!(error["error"]["message"].as_str().unwrap().contains(words), "{error}");
        assert_eq!(error["type"] == "error", path == "/v1/messages");
    }
}

#[tokio::test]
async fn a_client_that_leaves_cancels_the_upstream_call() {
    let chatty = (0..600).fold(Reply::chat_stream(), |reply, _| reply.text("Os").pause(ms(100)));
    let proxy = Proxy::start(vec![chatty, Reply::hang()], vec![streamed()]).await;
    drop(send(proxy.chat("live", true)).await);
    eventually(|| proxy.main.in_flight() == 0).await;

    let waiting = tokio::spawn(send(proxy.chat("live", false)));
    eventually(|| proxy.main.in_flight() == 1).await;
    waiting.abort();
    eventually(|| proxy.main.in_flight() == 0).await;
    tokio::time::sleep(ms(100)).await;
    assert_eq!((proxy.main.calls(), proxy.spare.calls()), (2, 0));
}

#[cfg(unix)]
#[tokio::test]
async fn sigterm_lets_a_stream_finish() {
    let slow = Reply::chat_stream().text("Os").pause(ms(400)).text("lo.").finish("stop");
    let mut proxy = Proxy::start(vec![slow], vec![streamed()]).await;
    let response = send(proxy.chat("live", true)).await;
    let terminate = format!("kill -TERM {}", proxy.child.id().unwrap());
    Command::new("sh").args(["-c", &terminate]).status().await.unwrap();

    assert_eq!(read(&body(response).await), ("Oslo.".into(), Value::Null));
    assert!(proxy.child.wait().await.unwrap().success());
}

#[tokio::test]
async fn a_client_is_told_not_to_retry_only_where_that_is_unsafe_or_pointless_or_adds_load() {
    let error = |status| Reply::chat_error(status, "", "No.");
    for (settings, reply, path, is_final) in [
        // An outage, in which the breaker keeps the client's retries from the backend.
        ("", error(500), "/v1/chat/completions", false),
        ("defaults.attempts = 1", error(500), "/v1/chat/completions", false),
        ("", Reply::rate_limited(Duration::from_secs(90)), "/v1/chat/completions", false),
        ("defaults.attempts = 2", error(500), "/v1/chat/completions", true),
        ("", error(500).header("x-should-retry", "false"), "/v1/chat/completions", true),
        ("", Reply::chat_error(429, "insufficient_quota", "No."), "/v1/chat/completions", true),
        ("", error(500), "/tools/t/pay", true),
    ] {
        let host = provider([reply]).await;
        let config = format!(
            "{settings}\nbackends.a.url = '{}'\nroutes.r.backends = ['a']\ntools.t.backends = ['a']",
            host.url("/v1")
        );
        let server = Server::start(&config, &[]).await;
        let response =
            send(server.request("POST", path).json(&serde_json::json!({ "model": "r" }))).await;
        assert_eq!(
            response.headers().contains_key("x-should-retry"),
            is_final,
            "{settings} {response:?}"
        );
    }
}

#[tokio::test]
async fn our_own_refusal_says_when_to_come_back() {
    let host = provider([Reply::status(500)]).await;
    let config = format!(
        "defaults.breaker_failures = 1\nbackends.a.url = '{}'\nroutes.r.backends = ['a']",
        host.url("/v1")
    );
    let server = Server::start(&config, &[]).await;
    send(server.chat("r", false)).await;
    let refusal = send(server.chat("r", false)).await;
    assert_eq!((refusal.headers().get("x-should-retry"), host.calls()), (None, 1));
    assert_eq!(refusal.headers()["retry-after"], "30");
}

#[tokio::test]
async fn a_request_that_a_shutdown_cuts_off_may_be_sent_again_unless_it_may_have_had_an_effect() {
    for (path, is_final) in [("/v1/chat/completions", false), ("/tools/t/pay", true)] {
        let host = provider([Reply::hang()]).await;
        let config = format!(
            "limits.drain_timeout = '100ms'\nbackends.a.url = '{}'\nroutes.r.backends = ['a']\ntools.t.backends = ['a']",
            host.url("/v1")
        );
        let server = Server::start(&config, &[]).await;
        let stop = async { (eventually(|| host.calls() == 1).await, server.signal("TERM").await) };
        let (response, _) =
            tokio::join!(send(server.request("POST", path).json(&json!({ "model": "r" }))), stop);
        let has = |header| response.headers().contains_key(header);
        assert_eq!((has("x-should-retry"), has("retry-after")), (is_final, !is_final));
    }
}
