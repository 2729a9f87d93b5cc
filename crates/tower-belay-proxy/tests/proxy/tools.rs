//! A tool's side effects, when its clients send a request again.

use crate::server::provider;
use crate::*;

const CLIENTS: &str = "clients.ann.token_env = 'TOKEN'\nclients.bot.token_env = 'SPARE_KEY'";
const RETRIES: &str = "x-stainless-retry-count";

#[tokio::test]
async fn a_post_in_doubt_says_so_and_is_refused_when_its_run_sends_it_again() {
    let once =
        "tools.once = { backends = ['site'], effect = 'once' }\ntools.keyed.backends = ['site']";
    let replies = vec![
        Reply::hang_up(),
        Reply::hang_up(),
        Reply::hang_up(),
        Reply::hang_up(),
        Reply::status(200),
    ];
    let proxy = Proxy::with("", &format!("{CLIENTS}\n{once}"), replies, vec![streamed()]).await;
    for (tool, token, run, order, key, is_in_doubt, calls) in [
        ("site", TOKEN, "1", "A", "", true, 1),
        ("once", TOKEN, "1", "A", "k", true, 2),
        ("keyed", TOKEN, "1", "A", "k", true, 4),
        ("site", TOKEN, "1", "A", "", true, 4),
        ("once", TOKEN, "1", "A", "k", true, 4),
        ("keyed", TOKEN, "1", "A", "k", false, 5),
        ("site", TOKEN, "1", "B", "", false, 6),
        ("site", TOKEN, "1", "B", "", false, 7),
        ("site", TOKEN, "2", "A", "", false, 8),
        ("site", SPARE_KEY, "1", "A", "", false, 9),
    ] {
        let request = proxy
            .post(&format!("/tools/{tool}/pay"), &json!({ "order": order }))
            .bearer_auth(token);
        let response =
            send(request.header("x-belay-run", run).header("idempotency-key", key)).await;
        assert_eq!(
            (response.headers().contains_key("x-belay-in-doubt"), proxy.main.calls()),
            (is_in_doubt, calls)
        );
    }
}

#[tokio::test]
async fn a_post_whose_client_left_is_in_doubt_too() {
    let proxy = Proxy::start(vec![Reply::hang(), Reply::status(200)], vec![streamed()]).await;
    let pay = || proxy.post("/tools/site/pay", &json!({})).header("x-belay-run", "1");
    tokio::select! {
        _ = pay().send() => panic!("it was answered"),
        () = eventually(|| proxy.main.calls() == 1) => {}
    }
    assert!(body(send(pay()).await).await.contains("sent the same request before"));
    assert_eq!(proxy.main.calls(), 1);
}

#[tokio::test]
async fn two_clients_equal_keys_do_not_meet_at_the_backend() {
    let headers = ["idempotency-key", "x-idempotency-key", "paypal-request-id"];
    for clients in [CLIENTS, "client_tokens_env = ['TOKEN', 'SPARE_KEY']"] {
        let proxy = Proxy::with(clients, "", vec![Reply::status(200)], vec![streamed()]).await;
        for token in [TOKEN, SPARE_KEY, TOKEN] {
            let request = proxy.post("/tools/site/pay", &json!({})).bearer_auth(token);
            send(headers.iter().fold(request, |it, name| it.header(*name, "1"))).await;
        }
        for name in headers {
            let keys =
                Vec::from_iter(proxy.main.requests().iter().map(|it| it.headers()[name].clone()));
            assert!(keys[0] != keys[1] && keys[0] == keys[2], "{name}: {keys:?}");
        }
    }
}

#[tokio::test]
async fn a_tokens_keys_stay_the_same_when_other_tokens_come_and_go() {
    let mut keys = Vec::new();
    for tokens in ["['TOKEN']", "['TOKEN', 'SPARE_KEY']", "['SPARE_KEY', 'TOKEN']"] {
        let clients = format!("client_tokens_env = {tokens}");
        let proxy = Proxy::with(&clients, "", vec![Reply::status(200)], vec![streamed()]).await;
        let request = proxy.post("/tools/site/pay", &json!({})).bearer_auth(TOKEN);
        send(request.header("idempotency-key", "1")).await;
        keys.push(proxy.main.requests()[0].headers()["idempotency-key"].clone());
    }
    assert!(keys[0] == keys[1] && keys[1] == keys[2], "{keys:?}");
}

#[tokio::test]
async fn a_post_that_a_shutdown_cuts_off_is_in_doubt() {
    let tool = provider([Reply::hang()]).await;
    let config = format!(
        "limits.drain_timeout = '50ms'\nbackends.a.url = '{}'\ntools.t.backends = ['a']",
        tool.url("/")
    );
    let server = Server::start(&config, &[]).await;
    let waiting = tokio::spawn(send(server.request("POST", "/tools/t/pay")));
    eventually(|| tool.calls() == 1).await;
    server.signal("TERM").await;
    assert_eq!(waiting.await.unwrap().headers()["x-belay-in-doubt"], "true");
}

#[tokio::test]
async fn a_post_whose_stream_is_cut_is_in_doubt_and_one_whose_stream_ends_is_not() {
    let events = || {
        Reply::status(200)
            .header("content-type", "text/event-stream")
            .body("data: 1\n\n")
            .pause(ms(50))
    };
    let proxy = Proxy::start(vec![events(), events().then_hang_up()], vec![streamed()]).await;
    for calls in [1, 2, 2] {
        _ = send(proxy.post("/tools/site/pay", &json!({})).header("x-belay-run", "1"))
            .await
            .text()
            .await;
        assert_eq!(proxy.main.calls(), calls);
    }
}

fn one_backend(tool: &Provider) -> String {
    let url = tool.url("/");
    format!("budget.state_file = 'state'\nbackends.a.url = '{url}'\ntools.t.backends = ['a']")
}

/// Two backends of one tool, as a primary and a backup or as a pool.
async fn two_backends(first: &Provider, second: &Provider, is_pool: bool) -> Server {
    let chain = if is_pool { "['both']\npools.both.backends = ['a', 'b']" } else { "['a', 'b']" };
    let config = format!(
        "budget.state_file = 'state'\ndefaults.attempts = 1
        backends.a.url = '{}'\nbackends.b.url = '{}'\ntools.t.backends = {chain}",
        first.url("/"),
        second.url("/"),
    );
    Server::start(&config, &[]).await
}

fn pay(server: &Server, header: &str, key: &str) -> reqwest::RequestBuilder {
    server.request("POST", "/tools/t/pay").header(header, key)
}

#[tokio::test]
async fn a_key_stays_with_the_backend_that_may_have_acted_on_it_even_after_a_crash() {
    for (is_pool, header) in
        [(false, "idempotency-key"), (true, "idempotency-key"), (false, "x-idempotency-key")]
    {
        let (a, b) = (provider([Reply::hang_up()]).await, provider([Reply::hang_up()]).await);
        let mut server = two_backends(&a, &b, is_pool).await;
        assert_eq!(send(pay(&server, header, "1")).await.headers()["x-belay-in-doubt"], "true");
        let (home, other) = if a.calls() == 1 { (&a, &b) } else { (&b, &a) };
        home.switch_to([Reply::status(429)]);
        other.switch_to([Reply::status(200)]);
        for _ in 0..2 {
            assert_eq!(send(pay(&server, header, "1")).await.status(), 429);
            server = server.crash_and_restart().await.unwrap_or_else(|it| panic!("{}", it.0));
        }
        home.switch_to([Reply::status(201)]);
        assert_eq!(send(pay(&server, header, "1")).await.status(), 201);
        assert_eq!((home.calls(), other.calls()), (4, 0));
        assert_eq!(home.requests()[3].headers()[header], "1");
    }
}

#[tokio::test]
async fn a_key_stays_with_a_backup_that_answered_or_was_left_and_is_free_if_nobody_acted() {
    let refusals = std::iter::repeat_n(Reply::status(401), 3);
    let a = provider(refusals.chain([Reply::status(200)])).await;
    let b =
        provider([Reply::status(401), Reply::status(201), Reply::hang(), Reply::status(201)]).await;
    let server = two_backends(&a, &b, false).await;
    let pay = |key| pay(&server, "idempotency-key", key);
    assert_eq!(send(pay("refused")).await.status(), 401);
    assert_eq!(send(pay("answered")).await.status(), 201);
    tokio::select! {
        _ = pay("left").send() => panic!("it was answered"),
        () = eventually(|| b.calls() == 3) => {}
    }
    for (key, status) in [("answered", 201), ("left", 201), ("refused", 200)] {
        assert_eq!(send(pay(key)).await.status(), status, "{key}");
    }
}

#[tokio::test]
async fn a_key_follows_its_backend_through_a_reload_and_is_in_doubt_once_that_has_gone() {
    let a = provider([Reply::hang_up(), Reply::status(201)]).await;
    let b = provider([Reply::status(200)]).await;
    let mut server = two_backends(&a, &b, false).await;
    let delete = |server: &Server, tool: &str| {
        send(server.request("DELETE", &format!("/tools/{tool}/1")).header("idempotency-key", "1"))
    };
    assert_eq!(delete(&server, "t").await.headers()["x-belay-in-doubt"], "true");
    let rest = format!(
        "budget.state_file = 'state'\nbackends.renamed.url = '{}'\nbackends.b.url = '{}'
        tools.other.backends = ['b']",
        a.url("/"),
        b.url("/")
    );
    let with_both = format!("{rest}\ntools.t.backends = ['b', 'renamed']");
    server.reload(&with_both).await;
    assert_eq!(delete(&server, "t").await.status(), 201);
    server.reload(&format!("{rest}\ntools.t.backends = ['b']")).await;
    assert!(body(delete(&server, "t").await).await.contains("no longer a backend"));
    a.kill().await;
    server.reload(&with_both).await;
    assert_eq!(
        (delete(&server, "t").await.headers()["x-belay-in-doubt"].as_bytes(), b.calls()),
        (&b"true"[..], 0)
    );
    assert_eq!(delete(&server, "other").await.status(), 200);
}

#[tokio::test]
async fn a_models_request_with_an_effect_is_refused_when_its_run_sends_it_again() {
    for (effect, is_refused) in [("background", true), ("conversation", true), ("user", false)] {
        let model = provider([Reply::hang_up()]).await;
        let config = format!(
            "backends.a = {{ url = '{}', dialect = 'openai', attempts = 1 }}\nroutes.m.backends = ['a']",
            model.url("/v1")
        );
        let server = Server::start(&config, &[]).await;
        let mut request = json!({ "model": "m", "input": "Go." });
        request[effect] = if effect == "background" { true.into() } else { "conv_1".into() };
        for _ in 0..2 {
            send(server.request("POST", "/v1/responses").header("x-belay-run", "1").json(&request))
                .await;
        }
        assert_eq!(model.calls(), if is_refused { 1 } else { 2 }, "{effect}");
    }
}

#[tokio::test]
async fn a_post_whose_reply_falls_short_of_its_length_is_in_doubt_and_a_whole_one_is_not() {
    let half = || Reply::status(200).header("content-length", "4").body("ab").pause(ms(50));
    let proxy =
        Proxy::start(vec![half().body("cd"), half().then_hang_up()], vec![streamed()]).await;
    for calls in [1, 2, 2] {
        _ = send(proxy.post("/tools/site/pay", &json!({})).header("x-belay-run", "1"))
            .await
            .bytes()
            .await;
        assert_eq!(proxy.main.calls(), calls);
    }
}

#[tokio::test]
async fn a_tools_long_refusal_is_whole_up_to_its_limit_and_says_when_it_is_cut() {
    let refusal = |length| Reply::status(422).body(vec![b'x'; length]);
    let proxy =
        Proxy::start(vec![refusal(1 << 20), refusal((1 << 20) + 1)], vec![streamed()]).await;
    for is_cut in [false, true] {
        let response = send(proxy.post("/tools/site/pay", &json!({}))).await;
        assert_eq!(response.headers().contains_key("x-belay-cut-by"), is_cut);
        assert_eq!(body(response).await.len(), 1 << 20);
    }
}

#[tokio::test]
async fn a_runs_equal_posts_run_side_by_side_and_a_doubt_about_one_outlasts_the_others() {
    let tool = provider([Reply::hang(), Reply::hang(), Reply::status(200)]).await;
    let server = Server::start(&one_backend(&tool), &[]).await;
    let _waiting = [(); 2].map(|()| tokio::spawn(pay(&server, "x-belay-run", "1").send()));
    eventually(|| tool.calls() == 2).await;
    assert_eq!(send(pay(&server, "x-belay-run", "1")).await.status(), 200);
    let Ok(server) = server.crash_and_restart().await else { panic!("it did not start") };
    assert_eq!(send(pay(&server, "x-belay-run", "1")).await.headers()["x-belay-in-doubt"], "true");
    assert_eq!(tool.calls(), 3);
}

#[tokio::test]
async fn an_upload_in_doubt_is_known_by_its_parts_and_by_its_key_if_it_names_no_run() {
    for header in ["x-belay-run", "idempotency-key"] {
        let once = "tools.once = { backends = ['site'], effect = 'once' }";
        let proxy = Proxy::with("", once, vec![Reply::hang_up()], vec![streamed()]).await;
        for (boundary, file, calls) in [("a1", "one", 1), ("b22", "one", 1), ("c3", "two", 2)] {
            let request = reqwest::Client::new()
                .post(format!("http://{}/tools/once/files", proxy.address))
                .header("content-type", format!("multipart/form-data; boundary=\"{boundary}\""))
                .body(format!("--{boundary}\r\n\r\n{file}\r\n--{boundary}--\r\n"));
            send(request.header(header, "1")).await;
            assert_eq!(proxy.main.calls(), calls, "{header} {boundary}");
        }
    }
}

#[tokio::test]
async fn a_post_whose_client_left_at_its_last_event_may_be_made_again() {
    let events = Reply::status(200).header("content-type", "text/event-stream");
    let proxy =
        Proxy::start(vec![events.body("data: [DONE]\n\n").then_hang()], vec![streamed()]).await;
    for _ in 0..2 {
        let request = proxy.post("/tools/site/pay", &json!({})).header("x-belay-run", "1");
        assert_eq!(send(request).await.chunk().await.unwrap().unwrap(), "data: [DONE]\n\n");
    }
    assert_eq!(proxy.main.calls(), 2);
}

#[tokio::test]
async fn an_sdks_retry_is_refused_after_a_success_that_it_missed_and_sent_after_a_refusal() {
    for header in ["x-belay-run", "x-other"] {
        let replies = vec![Reply::status(409), Reply::status(200), Reply::status(400)];
        let proxy = Proxy::start(replies, vec![streamed()]).await;
        for (retries, calls) in [(0, 1), (1, 2), (2, 2), (0, 3), (2, 3)] {
            let request = proxy.post("/tools/site/pay", &json!({})).header(header, "1");
            send(request.header(RETRIES, retries)).await;
            assert_eq!(proxy.main.calls(), calls, "{header}");
        }
    }
}

#[tokio::test]
async fn with_no_run_a_doubt_refuses_only_an_sdks_retries_and_outlasts_an_equal_call() {
    let replies = vec![Reply::hang_up(), Reply::status(409), Reply::status(200)];
    let proxy = Proxy::start(replies, vec![streamed()]).await;
    for (retries, calls) in [(0, 1), (1, 1), (0, 2), (2, 2), (0, 3)] {
        send(proxy.post("/tools/site/pay", &json!({})).header(RETRIES, retries)).await;
        assert_eq!(proxy.main.calls(), calls);
    }
}

#[tokio::test]
async fn an_sdks_retry_is_refused_while_its_first_try_is_under_way_and_after_a_crash() {
    let tool = provider([Reply::hang(), Reply::status(200)]).await;
    let server = Server::start(&one_backend(&tool), &[]).await;
    let _waiting = tokio::spawn(pay(&server, RETRIES, "0").send());
    eventually(|| tool.calls() == 1).await;
    assert_eq!(send(pay(&server, RETRIES, "1")).await.headers()["x-belay-in-doubt"], "true");
    let Ok(server) = server.crash_and_restart().await else { panic!("it did not start") };
    assert_eq!(send(pay(&server, RETRIES, "2")).await.headers()["x-belay-in-doubt"], "true");
    assert_eq!((send(pay(&server, RETRIES, "0")).await.status().as_u16(), tool.calls()), (200, 2));
}

#[tokio::test]
async fn an_sdks_retry_of_a_success_is_refused_after_a_crash_and_a_new_call_is_sent() {
    let tool = provider([Reply::status(200)]).await;
    let mut server = Server::start(&one_backend(&tool), &[]).await;
    for (retries, calls) in [("0", 1), ("1", 1), ("0", 2)] {
        send(pay(&server, "x-belay-run", "1").header(RETRIES, retries)).await;
        assert_eq!(tool.calls(), calls);
        server = server.crash_and_restart().await.unwrap_or_else(|it| panic!("{}", it.0));
    }
}

/// Hangs up while the proxy waits to retry `request`, and returns when the proxy has noticed.
async fn leave_once_throttled(server: &mut Server, request: reqwest::RequestBuilder) {
    let metrics = async || body(send(server.request("GET", "/metrics")).await).await;
    tokio::select! {
        _ = request.send() => panic!("it was answered"),
        () = async { while !metrics().await.contains("rate_limited") {} } => {}
    }
    server.logged().await;
}

#[tokio::test]
async fn a_post_whose_client_left_while_it_waited_for_a_retry_is_not_in_doubt() {
    let tool = provider([Reply::status(429).header("retry-after", "15"), Reply::status(200)]).await;
    let mut server =
        Server::start(&format!("access_log = true\n{}", one_backend(&tool)), &[]).await;
    let request = pay(&server, "x-belay-run", "1");
    leave_once_throttled(&mut server, request).await;
    assert_eq!(send(pay(&server, "x-belay-run", "1")).await.status(), 200);
    assert_eq!(tool.calls(), 2);
}

#[tokio::test]
async fn a_key_whose_client_left_between_attempts_stays_only_where_it_may_have_run() {
    let throttled = || Reply::status(429).header("retry-after", "15");
    for (first, backups_calls) in [(throttled(), 1), (Reply::hang_up(), 0)] {
        let (a, b) = (provider([first, throttled()]).await, provider([Reply::status(200)]).await);
        let config = format!(
            "backends.a.url = '{}'\nbackends.b.url = '{}'\ntools.t.backends = ['a', 'b']",
            a.url("/"),
            b.url("/"),
        );
        let top = "access_log = true\ndefaults.max_wait_with_backup = '1m'";
        let mut server = Server::start(&format!("{top}\n{config}"), &[]).await;
        let request = pay(&server, "idempotency-key", "1");
        leave_once_throttled(&mut server, request).await;
        a.switch_to([Reply::status(404)]);
        send(pay(&server, "idempotency-key", "1")).await;
        assert_eq!(b.calls(), backups_calls);
    }
}

#[tokio::test]
async fn a_once_tools_key_is_refused_while_it_is_under_way_and_after_it_has_succeeded() {
    let tool = provider([Reply::hang(), Reply::status(200)]).await;
    let server =
        Server::start(&format!("{}\ntools.t.effect = 'once'", one_backend(&tool)), &[]).await;
    let _waiting = tokio::spawn(pay(&server, "idempotency-key", "1").send());
    eventually(|| tool.calls() == 1).await;
    for (key, run, status, calls) in [
        ("1", None, 500, 1),
        ("1", Some("a"), 500, 1),
        ("2", Some("a"), 200, 2),
        ("2", Some("a"), 500, 2),
        ("2", None, 500, 2),
        ("3", Some("a"), 200, 3),
    ] {
        let request = pay(&server, "idempotency-key", key);
        let response =
            send(run.into_iter().fold(request, |it, run| it.header("x-belay-run", run))).await;
        assert_eq!((response.status().as_u16(), tool.calls()), (status, calls));
    }
}

#[tokio::test]
async fn a_tokens_doubt_outlasts_the_arrival_of_a_named_client() {
    let tool = provider([Reply::hang_up(), Reply::status(200)]).await;
    let config = format!("client_tokens_env = ['TOKEN']\n{}", one_backend(&tool));
    let mut server = Server::start(&config, &[]).await;
    send(pay(&server, "x-belay-run", "1").bearer_auth(TOKEN)).await;
    server.reload(&format!("{config}\nclients.bot.token_env = 'SPARE_KEY'")).await;
    let repeat = send(pay(&server, "x-belay-run", "1").bearer_auth(TOKEN)).await;
    assert_eq!((repeat.headers().contains_key("x-belay-in-doubt"), tool.calls()), (true, 1));
}
