//! A tool's side effects, when its clients send a request again.

use crate::server::provider;
use crate::*;

pub(crate) const CLIENTS: &str =
    "clients.ann.token_env = 'TOKEN'\nclients.bot.token_env = 'SPARE_KEY'";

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

pub(crate) fn one_backend(tool: &Provider) -> String {
    let url = tool.url("/");
    format!("budget.state_file = 'state'\nbackends.a.url = '{url}'\ntools.t.backends = ['a']")
}

pub(crate) fn pay(server: &Server, header: &str, key: &str) -> reqwest::RequestBuilder {
    server.request("POST", "/tools/t/pay").header(header, key)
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

/// Hangs up while the proxy waits to retry `request`, and returns when the proxy has noticed.
pub(crate) async fn leave_once_throttled(server: &mut Server, request: reqwest::RequestBuilder) {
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
async fn a_tokens_doubt_outlasts_the_arrival_of_a_named_client() {
    let tool = provider([Reply::hang_up(), Reply::status(200)]).await;
    let config = format!("client_tokens_env = ['TOKEN']\n{}", one_backend(&tool));
    let mut server = Server::start(&config, &[]).await;
    send(pay(&server, "x-belay-run", "1").bearer_auth(TOKEN)).await;
    server.reload(&format!("{config}\nclients.bot.token_env = 'SPARE_KEY'")).await;
    let repeat = send(pay(&server, "x-belay-run", "1").bearer_auth(TOKEN)).await;
    assert_eq!((repeat.headers().contains_key("x-belay-in-doubt"), tool.calls()), (true, 1));
}

#[tokio::test]
async fn a_post_whose_long_answer_could_not_be_written_is_in_doubt() {
    let answer = json!("x".repeat(15 << 20));
    let proxy = Proxy::start(vec![Reply::json(200, &answer)], vec![streamed()]).await;
    let pay = || send(proxy.post("/tools/site/pay", &json!({})).header("x-belay-run", "1"));
    assert!(pay().await.json::<Value>().await.unwrap() == answer);
    assert_eq!(pay().await.status(), 200);
    assert_eq!(
        (pay().await.headers().contains_key("x-belay-in-doubt"), proxy.main.calls()),
        (true, 2)
    );
}

#[tokio::test]
async fn a_providers_own_error_in_a_stream_with_an_effect_says_that_it_is_in_doubt() {
    let error = json!({ "code": "server_error", "message": "It broke." });
    let created = json!({ "type": "response.created", "response": { "id": "resp_1" } });
    let text = json!({ "type": "response.output_text.delta", "delta": "Os" });
    for ending in [
        json!({ "type": "response.failed", "response": { "id": "resp_1", "error": error } }),
        json!({ "type": "error", "code": "server_error", "message": "It broke." }),
        json!({ "type": "error", "error": error }),
    ] {
        let reply = Reply::status(200)
            .header("content-type", "text/event-stream")
            .body(format!("data: {created}\n\ndata: {text}\n\n"))
            .pause(ms(20))
            .body(format!("data: {ending}\n\n"));
        let proxy = Proxy::start(vec![reply], vec![streamed()]).await;
        for (field, is_in_doubt) in [("conversation", true), ("user", false)] {
            let request = json!({ "model": "live", "input": "Go.", "stream": true, field: "c" });
            let stream = body(send(proxy.post("/v1/responses", &request)).await).await;
            assert!(stream.contains("It broke."), "{stream}");
            assert_eq!(stream.contains("It broke. (outcome unknown"), is_in_doubt, "{stream}");
        }
    }
}

#[tokio::test]
async fn a_stream_with_an_effect_that_a_shutdown_cuts_off_says_that_it_is_in_doubt() {
    for (field, is_in_doubt) in [("conversation", true), ("user", false)] {
        let model = provider([Reply::chat_stream().text("Os").then_hang()]).await;
        let config = format!(
            "limits.drain_timeout = '50ms'\nbackends.a.url = '{}'\nroutes.m.backends = ['a']",
            model.url("/v1")
        );
        let server = Server::start(&config, &[]).await;
        let request = json!({ "model": "m", "stream": true, field: "c" });
        let response = send(server.request("POST", "/v1/chat/completions").json(&request)).await;
        server.signal("TERM").await;
        let stream = body(response).await;
        assert!(stream.contains("shutting down"), "{stream}");
        assert_eq!(stream.contains("outcome unknown"), is_in_doubt, "{stream}");
    }
}

#[tokio::test]
async fn a_post_whose_client_reads_only_the_status_of_a_short_reply_may_be_made_again() {
    let reply = Reply::status(200).header("content-length", "2").body("o").pause(ms(50)).body("k");
    let proxy = Proxy::start(vec![reply], vec![streamed()]).await;
    for _ in 0..2 {
        let request = proxy.post("/tools/site/pay", &json!({})).header("x-belay-run", "1");
        assert_eq!(send(request).await.status(), 200);
    }
}

#[tokio::test]
async fn a_lost_answer_to_a_post_has_a_status_that_curl_does_not_retry() {
    let proxy = Proxy::start(vec![Reply::hang_up()], vec![streamed()]).await;
    assert_eq!(send(proxy.post("/tools/site/pay", &json!({}))).await.status(), 520);
}

#[tokio::test]
async fn a_tools_own_answer_is_not_displaced_by_its_backups_failure() {
    for (method, first, second, shown) in [
        ("GET", 404, 500, 404),
        ("GET", 404, 401, 404),
        ("POST", 402, 401, 402),
        ("GET", 401, 404, 404),
        ("POST", 404, 500, 500),
    ] {
        let (a, b) =
            (provider([Reply::status(first)]).await, provider([Reply::status(second)]).await);
        let config = format!(
            "backends.a.url = '{}'\nbackends.b.url = '{}'\ntools.t.backends = ['a', 'b']",
            a.url("/"),
            b.url("/")
        );
        let server = Server::start(&config, &[]).await;
        let status = send(server.request(method, "/tools/t/1")).await.status();
        assert_eq!(status, shown, "{method} {first} {second}");
    }
}

#[tokio::test]
async fn a_token_in_any_of_a_backends_headers_is_blanked_in_an_error_and_a_cookies_anywhere() {
    const SECRET: &str = "Zk81QpXw7Lm3Vt9RbN2c";
    for (header, status) in [
        (format!("X-GitHub-PAT = '{SECRET}'"), 403),
        (format!("Cookie = 'session={SECRET}; theme=dark'"), 403),
        (format!("Cookie = 'session={SECRET}; theme=dark'"), 200),
    ] {
        let backend = provider([Reply::status(status).body(format!("dark {SECRET}"))]).await;
        let config = format!(
            "backends.a = {{ url = '{}', headers = {{ {header} }} }}\ntools.t.backends = ['a']",
            backend.url("/")
        );
        let server = Server::start(&config, &[]).await;
        let said = body(send(server.request("GET", "/tools/t/1")).await).await;
        assert!(said.starts_with("dark ") && !said.contains(SECRET), "{header} {said}");
    }
}

#[tokio::test]
async fn a_delete_is_refused_and_not_widened_if_a_parameter_of_it_cannot_be_passed_on() {
    let backend = provider([Reply::status(200)]).await;
    let config = format!("backends.a.url = '{}'\ntools.t.backends = ['a']", backend.url("/"));
    let server = Server::start(&config, &[]).await;
    let response = send(server.request("DELETE", "/tools/t/sessions?access_token=abc")).await;
    assert_eq!((response.status().as_u16(), backend.calls()), (400, 0));
    assert!(body(response).await.contains("without `access_token`"));
}

#[tokio::test]
async fn a_doubt_outlasts_a_restart_on_default_settings_unless_its_file_cannot_be_used() {
    let damaged = [("belay.state.json.notes", "not notes\n")];
    for (files, calls) in [(&[][..], 1), (&damaged, 2)] {
        let tool = provider([Reply::hang_up()]).await;
        let config = format!("backends.a.url = '{}'\ntools.t.backends = ['a']", tool.url("/"));
        let pay =
            |server: &Server| server.request("POST", "/tools/t/pay").header("x-belay-run", "1");
        let server = Server::start(&config, files).await;
        send(pay(&server)).await;
        let Ok(server) = server.crash_and_restart().await else { panic!("it did not start") };
        assert_eq!(send(pay(&server)).await.headers()["x-belay-in-doubt"], "true");
        assert_eq!(tool.calls(), calls);
    }
}

#[tokio::test]
async fn a_proxy_that_starts_before_the_last_has_stopped_still_learns_of_its_doubts() {
    let tool = provider([Reply::hang_up()]).await;
    let config = format!("backends.a.url = '{}'\ntools.t.backends = ['a']", tool.url("/"));
    let pay = |server: &Server| server.request("POST", "/tools/t/pay").header("x-belay-run", "1");
    let server = Server::start(&config, &[]).await;
    send(pay(&server)).await;
    let (server, mut old) = server.start_beside().await;
    let repeat = tokio::spawn(send(pay(&server)));
    send(server.request("GET", "/tools/none")).await;
    old.kill().await.unwrap();
    assert_eq!(repeat.await.unwrap().headers()["x-belay-in-doubt"], "true");
    assert_eq!(tool.calls(), 1);
}
