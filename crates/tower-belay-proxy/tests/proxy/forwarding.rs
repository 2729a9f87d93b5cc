use crate::*;

#[tokio::test]
async fn only_the_model_and_the_credentials_change_on_the_way_up() {
    let answer = "{ \"choices\" : [{\"message\":{\"content\":\"Oslo.\"}}], \"x\": 1.50 }";
    let reply =
        Reply::status(200).header("content-type", "application/json").header("x-request-id", "r1");
    let reply = reply
        .header("keep-alive", "timeout=5")
        .header("access-control-allow-origin", "*")
        .body(answer);
    let proxy = Proxy::start(vec![Reply::status(404)], vec![reply]).await;

    let sent = "{\"z\": 1e3, \"model\" : \"live\", \"tools\": [{\"model\": \"live\"}], \"n\": 1, \"é\": 123456789012345678901234}";
    let request = format!(
        "POST /v1/messages?beta=true HTTP/1.1\r\nhost: localhost\r\nconnection: close, x-hop\r\nx-hop: 1\r\nte: trailers\r\n\
         authorization: Bearer mine\r\nproxy-authorization: Basic eA==\r\nanthropic-version: 2023-06-01\r\n\
         transfer-encoding: chunked\r\n\r\n{:x}\r\n{sent}\r\n0\r\n\r\n",
        sent.len()
    );
    let reply = proxy.raw(&request).await;
    assert!(
        reply.ends_with(answer) && reply.contains(&format!("content-length: {}\r\n", answer.len())),
        "{reply}"
    );
    assert!(
        reply.contains("x-request-id: r1")
            && !reply.contains("timeout=5")
            && !reply.contains("access-control")
    );

    for (backend, model, (header, key)) in [
        (&proxy.main, "big", ("authorization", format!("Bearer {MAIN_KEY}"))),
        (&proxy.spare, "small", ("x-api-key", SPARE_KEY.to_owned())),
    ] {
        let got = &backend.requests()[0];
        assert_eq!(
            (got.body(), got.uri().to_string()),
            (&sent.replacen("live", model, 1).into(), "/v1/messages?beta=true".into())
        );
        assert_eq!(
            (&got.headers()[header], &got.headers()["content-length"]),
            (&key.parse().unwrap(), &got.body().len().into())
        );
        let mut names: Vec<_> =
            got.headers().keys().map(|name| name.as_str()).filter(|it| *it != header).collect();
        names.sort_unstable();
        assert_eq!(names, ["anthropic-version", "content-length", "host"]);
    }
}

#[tokio::test]
async fn a_tool_stays_inside_its_prefix_and_follows_no_redirect() {
    let proxy =
        Proxy::start(vec![Reply::status(200).body("found")], vec![Reply::status(200)]).await;
    assert_eq!(body(send(proxy.get("/tools/site/v1/a%20b?key=k")).await).await, "found");
    send(proxy.get("/tools/site?q=1")).await;
    let seen = proxy.main.requests();
    assert_eq!([seen[0].uri(), seen[1].uri()], ["/api/v1/a%20b?key=k", "/api?q=1"]);
    assert_eq!(seen[0].headers()["x-site-key"], MAIN_KEY);

    let raw = async |path| {
        proxy
            .raw(&format!("GET {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n"))
            .await
    };
    for path in [
        "/tools/site/../v1/models",
        "/tools/site/%2e%2e/x",
        "/tools/site/a/..%2f..%2fx",
        "/tools/../status",
    ] {
        assert!(raw(path).await.starts_with("HTTP/1.1 40"), "{path}");
    }
    proxy.main.switch_to([Reply::status(302).header("location", &proxy.spare.url("/"))]);
    assert!(raw("/tools/site/moved").await.starts_with("HTTP/1.1 302"));
    assert_eq!((proxy.main.calls(), proxy.spare.calls()), (3, 0));
}

#[tokio::test]
async fn a_tools_post_is_not_repeated() {
    let proxy = Proxy::start(vec![Reply::hang_up()], vec![Reply::status(200)]).await;
    let response = send(proxy.post("/tools/site/pay", &json!({}))).await;
    assert!(body(response).await.contains("outcome unknown") && proxy.main.calls() == 1);
}

#[tokio::test]
async fn no_backend_key_appears_in_any_reply_log_page_or_alert() {
    let echo = Reply::status(200)
        .header("x-echo", MAIN_KEY)
        .body(&MAIN_KEY[..5])
        .pause(ms(20))
        .body(&MAIN_KEY[5..]);
    let complaint = Reply::chat_error(401, "invalid_api_key", &format!("Bad key {MAIN_KEY}"));
    let main = vec![
        echo,
        Reply::status(401).body(MAIN_KEY),
        Reply::chat_stream().text(MAIN_KEY),
        complaint,
    ];
    let spare = vec![Reply::chat_error(403, "permission_error", SPARE_KEY), Reply::status(200)];
    let mut proxy = Proxy::with("", "alerts = [{ url_env = \"HOOK\" }]", main, spare).await;

    let (site, mut everything) = (|| proxy.get("/tools/site"), String::new());
    let pages = ["/status", "/status.json", "/metrics", "/v1/models"].map(|path| proxy.get(path));
    for request in [site(), site(), proxy.chat("live", true), proxy.chat("live", false)]
        .into_iter()
        .chain(pages)
    {
        let response = send(request).await;
        everything += &format!("{:?}", response.headers());
        everything += &body(response).await;
    }
    let alerts = || {
        proxy
            .spare
            .requests()
            .into_iter()
            .filter(|it| it.uri() == "/hook")
            .map(|it| format!("{:?}", it.body()))
    };
    eventually(|| alerts().count() >= 2).await;
    everything.extend(alerts());
    proxy.child.kill().await.unwrap();
    while let Some(line) = proxy.log.next_line().await.unwrap() {
        everything += &line;
    }
    assert!(
        everything.contains("WARN")
            && everything.contains("belay_calls_total")
            && !everything.contains("marker"),
        "{everything}"
    );
}

#[tokio::test]
async fn budgets_hold_overall_and_for_each_run_and_streams_are_asked_for_usage() {
    let budget =
        "budget = { max_money = 0.00035, strict_estimates = true, run = { max_calls = 2 } }";
    let proxy = Proxy::with("", budget, vec![streamed()], vec![streamed()]).await;
    let status = async |run| {
        let request = proxy.post("/v1/chat/completions", &json!({ "model": "live", "stream": true, "max_tokens": 10, "stream_options": { "x": 1 } }));
        let response = send(request.header("x-belay-run", run)).await;
        (response.status().as_u16(), body(response).await).0
    };
    // Each call reserves 160 millionths, and costs 45.
    let mut statuses = Vec::new();
    for run in ["a", "a", "a", "b", "c", "d", "e"] {
        statuses.push(status(run).await);
    }
    // The last cannot afford the main backend, and the spare is free.
    assert_eq!((statuses, proxy.spare.calls()), (vec![200, 200, 429, 200, 200, 200, 200], 1));
    let sent = &proxy.main.requests()[0];
    assert_eq!(
        serde_json::from_slice::<Value>(sent.body()).unwrap()["stream_options"],
        json!({ "x": 1, "include_usage": true })
    );
    assert!(!sent.headers().contains_key("x-belay-run"));
    assert!(
        body(send(proxy.get("/metrics")).await)
            .await
            .contains(r#"belay_money_total{tool="live",backend="main"} 225"#)
    );
}

#[tokio::test]
async fn a_backends_old_http_version_stops_at_the_proxy() {
    let old = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let tool = format!(
        "backends.old = {{ url = 'http://{}' }}\ntools.old = {{ backends = ['old'] }}",
        old.local_addr().unwrap()
    );
    tokio::spawn(async move {
        let mut socket = BufReader::new(old.accept().await.unwrap().0).lines();
        while socket.next_line().await.unwrap().is_some_and(|line| !line.is_empty()) {}
        socket.get_mut().write_all(b"HTTP/1.0 200 OK\r\n\r\nhello").await.unwrap();
    });
    let proxy = Proxy::with("", &tool, vec![streamed()], vec![streamed()]).await;

    let response = send(proxy.get("/tools/old/page")).await;
    assert_eq!(response.version(), reqwest::Version::HTTP_11);
    assert_eq!(body(response).await, "hello");
}

#[tokio::test]
async fn a_tools_refusal_that_is_in_doubt_is_not_retried_and_stays_in_doubt() {
    let refusal = Reply::status(429).header("x-belay-in-doubt", "true");
    let proxy = Proxy::start(vec![refusal], vec![streamed()]).await;
    let response = send(proxy.post("/tools/site/pay", &json!({}))).await;
    assert_eq!((response.status().as_u16(), proxy.main.calls()), (429, 1));
    assert_eq!(response.headers()["x-belay-in-doubt"], "true");
}

#[tokio::test]
async fn calls_that_a_breaker_refuses_do_not_use_up_max_calls() {
    let expired = || vec![Reply::chat_error(401, "invalid_api_key", "Expired.")];
    let proxy = Proxy::with("", "budget = { max_calls = 2 }", expired(), expired()).await;
    for expected in [401, 503, 503, 503] {
        assert_eq!(send(proxy.chat("live", false)).await.status(), expected);
    }
}

#[tokio::test]
async fn an_answer_loses_an_echo_of_its_backends_path_only_if_that_is_its_only_secret() {
    let answer = "AC0123456789ab at /AC0123456789ab/1?code=ba9876543210 with key0123456789";
    let tool = server::provider([Reply::status(200).body(answer)]).await;
    for (header, passed) in [
        ("x-shop", "AC0123456789ab at ***************/1?***************** with key0123456789"),
        ("x-key", "AC0123456789ab at /AC0123456789ab/1?***************** with *************"),
    ] {
        let config = format!(
            "backends.a = {{ url = '{}', headers.{header} = 'key0123456789' }}\ntools.t.backends = ['a']",
            tool.url("/AC0123456789ab?code=ba9876543210")
        );
        let server = Server::start(&config, &[]).await;
        assert_eq!(body(send(server.request("GET", "/tools/t/1")).await).await, passed);
    }
}
