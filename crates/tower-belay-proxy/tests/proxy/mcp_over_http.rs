//! An MCP server behind `belay serve`.

use crate::server::provider;
use crate::*;

pub(crate) fn result(result: &Value) -> Reply {
    Reply::json(200, &json!({ "jsonrpc": "2.0", "id": 1, "result": result }))
}

pub(crate) fn events(text: &str) -> Reply {
    Reply::status(200).header("content-type", "text/event-stream").body(text.to_owned())
}

pub(crate) fn session(id: &str) -> [Reply; 2] {
    [
        result(&json!({ "protocolVersion": "2025-11-25" })).header("mcp-session-id", id),
        Reply::status(202),
    ]
}

fn tools() -> Reply {
    result(
        &json!({ "tools": [{ "name": "look", "annotations": { "readOnlyHint": true } }, { "name": "pay" }] }),
    )
}

async fn serve(settings: &str, backends: &[&Provider]) -> Server {
    let names = Vec::from_iter((0..backends.len()).map(|at| format!("b{at}")));
    let backends = backends.iter().zip(&names).map(|(it, name)| {
        format!(
            "backends.{name} = {{ url = '{}', dialect = 'mcp', api_key_env = 'MAIN_KEY' }}\n",
            it.url("/mcp")
        )
    });
    Server::start(
        &format!("{settings}\n{}tools.shop.backends = {names:?}", String::from_iter(backends)),
        &[],
    )
    .await
}

fn post(server: &Server, method: &str, tool: &str) -> reqwest::RequestBuilder {
    let mut message = json!({ "jsonrpc": "2.0", "method": method, "params": { "name": tool } });
    if !method.starts_with("notifications/") {
        message["id"] = 1.into();
    }
    server.request("POST", "/tools/shop").json(&message)
}

async fn begin(server: &Server) {
    assert_eq!(send(post(server, "initialize", "")).await.headers()["mcp-session-id"], "one");
    let done = post(server, "notifications/initialized", "").header("mcp-session-id", "one");
    assert_eq!(send(done).await.status(), 202);
}

async fn call(server: &Server, tool: &str) -> String {
    let response = send(post(server, "tools/call", tool).header("mcp-session-id", "one")).await;
    assert_eq!(response.status(), 200);
    body(response).await
}

fn sessions(backend: &Provider) -> Vec<String> {
    let of =
        |it: &http::Request<_>| Some(it.headers().get("mcp-session-id")?.to_str().ok()?.into());
    backend.requests().iter().map(|it| of(it).unwrap_or_default()).collect()
}

#[tokio::test]
async fn a_list_is_retried_a_lost_write_is_not_and_the_pages_name_the_tools() {
    let own_error = result(&json!({ "isError": true, "content": [MAIN_KEY] }));
    let backend = provider([Reply::status(503), tools(), Reply::hang_up(), own_error]).await;
    let server = serve("tools.shop.effect = 'repeatable'", &[&backend]).await;
    assert!(body(send(post(&server, "tools/list", "")).await).await.contains("look"));
    assert!(call(&server, "pay").await.contains("outcome of this call is unknown"));
    server.signal("HUP").await;
    assert!(call(&server, "pay").await.contains("was not run"));
    assert!(call(&server, "look").await.contains("[\"*****"));
    assert_eq!(backend.calls(), 4);

    let metrics = body(send(server.request("GET", "/metrics")).await).await;
    assert!(metrics.contains(r#"belay_tool_errors_total{tool="shop/look"} 1"#), "{metrics:.900}");
    let status = body(send(server.request("GET", "/status.json")).await).await;
    let doubts = &serde_json::from_str::<Value>(&status).unwrap()["in_doubt"];
    assert!(
        doubts[0]["detail"].to_string().contains("call to pay") && doubts[1].is_null(),
        "{status}"
    );
}

#[tokio::test]
async fn an_expired_session_is_opened_again_and_the_client_keeps_its_id() {
    let bad = Reply::json(
        400,
        &json!({ "jsonrpc": "2.0", "error": { "code": -32000, "message": "No valid session ID" } }),
    );
    for expired in [Reply::status(404), bad] {
        let paid = result(&json!("paid")).header("mcp-session-id", "two");
        let backend =
            provider([&session("one")[..], &[expired], &session("two"), &[paid]].concat()).await;
        let server = serve("", &[&backend]).await;
        begin(&server).await;
        let response =
            send(post(&server, "tools/call", "pay").header("mcp-session-id", "one")).await;
        assert_eq!(response.headers()["mcp-session-id"], "one");
        assert!(body(response).await.contains("paid"));
        send(server.request("DELETE", "/tools/shop").header("mcp-session-id", "one")).await;
        assert_eq!(sessions(&backend), ["", "one", "one", "", "two", "two", "two"]);
    }
}

#[tokio::test]
async fn a_session_that_we_did_not_see_begin_is_left_to_the_server_and_anothers_is_refused() {
    let backend = provider([&session("one")[..], &[Reply::status(404)]].concat()).await;
    let server =
        serve("clients.ann.token_env = 'TOKEN'\nclients.bot.token_env = 'SPARE_KEY'", &[&backend])
            .await;
    send(post(&server, "initialize", "").bearer_auth(TOKEN)).await;
    send(
        post(&server, "notifications/initialized", "")
            .bearer_auth(TOKEN)
            .header("mcp-session-id", "one"),
    )
    .await;
    for (id, calls) in [("one", 2), ("old", 3)] {
        let request = post(&server, "tools/call", "pay").bearer_auth(SPARE_KEY);
        let status = send(request.header("mcp-session-id", id)).await.status();
        assert_eq!((status.as_u16(), backend.calls()), (404, calls));
    }
}

#[tokio::test]
async fn a_client_of_a_stateless_server_gets_a_session_so_that_a_cancelled_write_is_in_doubt() {
    let handshake = result(&json!({ "protocolVersion": "2025-11-25" }));
    let backend = provider([handshake, Reply::hang(), Reply::status(202), tools()]).await;
    let server = serve("", &[&backend]).await;
    let id = send(post(&server, "initialize", "")).await.headers()["mcp-session-id"].clone();
    let pay = || send(post(&server, "tools/call", "pay").header("mcp-session-id", &id));
    let paying = tokio::spawn(pay());
    eventually(|| backend.calls() == 2).await;
    let cancel = json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": 1 } });
    send(server.request("POST", "/tools/shop").header("mcp-session-id", &id).json(&cancel)).await;
    assert_eq!(body(paying.await.unwrap()).await, "");
    assert!(body(pay().await).await.contains("was not run"));
    eventually(|| backend.calls() == 3).await;
    let end = server.request("DELETE", "/tools/shop").header("mcp-session-id", &id);
    assert_eq!(send(end).await.status(), 204);

    // The proxy has now forgotten the id, as it would have after a restart.
    let list = post(&server, "tools/list", "").header("mcp-session-id", &id);
    assert!(body(send(list).await).await.contains("look"));
    assert_eq!(sessions(&backend), [""; 4]);
}

#[tokio::test]
async fn a_replica_gets_a_session_of_its_own_and_the_session_follows_its_writes() {
    let busy = Reply::status(429).header("retry-after", "60");
    let main = provider([&session("one")[..], &[busy, result(&json!("main"))]].concat()).await;
    let spare = provider([&session("two")[..], &[result(&json!("spare"))]].concat()).await;
    let server = serve("", &[&main, &spare]).await;
    begin(&server).await;
    for _ in 0..2 {
        assert!(call(&server, "pay").await.contains("spare"));
    }
    assert_eq!(
        (main.calls(), sessions(&spare)),
        (3, ["", "two", "two", "two"].map(String::from).into())
    );
}

#[tokio::test]
async fn events_pass_as_they_came_and_a_cut_stream_is_resumed() {
    let first = "id: 7\nretry: 1\ndata:\n\n: still here\r\n\r\n";
    let last = "id: 8\ndata: {\"jsonrpc\":\"2.0\",\ndata: \"id\":1,\"result\":{}}\n\n";
    let backend = provider([events(first).pause(ms(20)).then_hang_up(), events(last)]).await;
    let server = serve("", &[&backend]).await;
    assert_eq!(call(&server, "pay").await, format!("{first}{last}"));
    let resumed = &backend.requests()[1];
    assert_eq!(
        (resumed.method().as_str(), &resumed.headers()["last-event-id"]),
        ("GET", &"7".parse().unwrap())
    );
}

#[tokio::test]
async fn a_stream_that_the_server_ends_on_purpose_is_the_clients_to_resume_and_is_still_watched() {
    let first = "id: 7\nretry: 60000\ndata:\n\n";
    let backend = provider([events(first), Reply::status(404)]).await;
    let server = serve("", &[&backend]).await;
    assert_eq!(call(&server, "pay").await, first);
    let resume = server.request("GET", "/tools/shop").header("mcp-session-id", "one");
    assert!(body(send(resume.header("last-event-id", "7")).await).await.contains("is unknown"));
    assert!(call(&server, "pay").await.contains("was not run"));
}

#[tokio::test]
async fn a_client_that_repeats_a_write_in_place_of_resuming_its_stream_is_refused() {
    let backend = provider([events("id: 7\nretry: 60000\ndata:\n\n")]).await;
    let server = serve("", &[&backend]).await;
    call(&server, "pay").await;
    assert!(call(&server, "pay").await.contains("was not run"));
    // Nor has the proxy resumed the stream, as the server asked for a wait.
    assert_eq!(Vec::from_iter(backend.requests().iter().map(|it| it.method().as_str())), ["POST"]);
}

#[tokio::test]
async fn a_write_that_is_only_accepted_or_is_cancelled_upstream_is_in_doubt() {
    let cancelled =
        json!({ "jsonrpc": "2.0", "id": 1, "error": { "code": -32800, "message": "" } });
    for reply in [Reply::status(202), Reply::status(499), Reply::json(499, &cancelled)] {
        let backend = provider([reply]).await;
        let server = serve("", &[&backend]).await;
        let said = body(send(post(&server, "tools/call", "pay")).await).await;
        assert!(said.contains("outcome of this call is unknown"), "{said}");
        assert!(call(&server, "pay").await.contains("was not run"));
        assert!(call(&server, "ship").await.contains("outcome of this call is unknown"));
        assert_eq!(backend.calls(), 2);
    }
}

#[tokio::test]
async fn a_writes_stream_is_resumed_although_a_gateway_fails_the_first_try() {
    for status in [429, 502] {
        let paid = events("data: {\"jsonrpc\":\"2.0\",\"id\":1,\"result\":\"paid\"}\n\n");
        let backend = provider([events("id: 7\ndata:\n\n"), Reply::status(status), paid]).await;
        let server = serve("", &[&backend]).await;
        assert!(call(&server, "pay").await.contains("paid"), "{status}");
    }
}

#[tokio::test]
async fn the_deprecated_transport_keeps_its_202_because_its_answers_come_on_another_stream() {
    let backend = provider([Reply::status(202)]).await;
    let server = serve("", &[&backend]).await;
    let pay =
        json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": { "name": "pay" } });
    for path in ["/tools/shop/messages/1", "/tools/shop?sessionId=1"] {
        assert_eq!(send(server.request("POST", path).json(&pay)).await.status(), 202);
    }
}

#[tokio::test]
async fn every_failure_is_json_rpc_and_the_protocols_own_refusals_keep_their_status() {
    let wrong = json!({ "jsonrpc": "2.0", "id": 1, "error": { "code": -32022, "message": "", "data": [1] } });
    let page = Reply::status(200).header("content-type", "text/html").body("<p>");
    let backend =
        provider([Reply::json(400, &wrong), Reply::status(405), page, Reply::status(401)]).await;
    let server = serve("limits.max_body_bytes = 200", &[&backend]).await;
    let refused = send(post(&server, "server/discover", "")).await;
    assert_eq!((refused.status().as_u16(), refused.json::<Value>().await.unwrap()), (400, wrong));
    assert_eq!(send(server.request("GET", "/tools/shop")).await.status(), 405);
    assert!(call(&server, "a").await.contains("not JSON-RPC"));
    assert!(call(&server, "b").await.contains("not authorised"));
    let long = send(post(&server, "tools/call", &"x".repeat(200))).await;
    assert_eq!(
        (long.status().as_u16(), long.json::<Value>().await.unwrap()["error"]["code"].clone()),
        (413, json!(-32600))
    );
}

#[tokio::test]
async fn only_a_call_is_charged() {
    let backend = provider([result(&json!({}))]).await;
    let config = format!(
        "budget.max_money = 1\ntools.shop.backends = ['a']\nbackends.a = {{ url = '{}', dialect = 'mcp', call_price = 1 }}",
        backend.url("/")
    );
    let server = Server::start(&config, &[]).await;
    for is_spent in [false, true] {
        send(post(&server, "tools/list", "")).await;
        assert_eq!(call(&server, "pay").await.contains("budget is spent"), is_spent);
    }
    let metrics = body(send(server.request("GET", "/metrics")).await).await;
    assert!(
        metrics.contains(r#"belay_money_total{tool="shop",backend="a"} 1000000"#),
        "{metrics:.900}"
    );
    assert_eq!(backend.calls(), 3);
}

#[tokio::test]
async fn a_doubt_outlasts_a_shutdown_that_a_quiet_stream_does_not_hold_up() {
    let backend = provider([events(": open\n\n").pause(ms(600_000)), Reply::hang()]).await;
    let server =
        serve("limits.drain_timeout = '50ms'\nbudget.state_file = 'state'", &[&backend]).await;
    let listening = send(server.request("GET", "/tools/shop")).await;
    let paying = tokio::spawn(send(post(&server, "tools/call", "pay")));
    eventually(|| backend.calls() == 2).await;
    server.signal("TERM").await;
    assert_eq!(body(listening).await, ": open\n\n");
    assert!(body(paying.await.unwrap()).await.contains("outcome of this call is unknown"));
    let Ok(server) = server.crash_and_restart().await else { panic!("it did not start") };
    assert!(call(&server, "pay").await.contains("was not run"));
}

#[tokio::test]
async fn a_sessions_write_that_ends_during_a_shutdown_is_not_repeated_as_no_cancel_could_arrive() {
    let paid = || result(&json!({ "content": ["paid"] }));
    let backend = provider(session("one").into_iter().chain([paid().after(ms(500)), paid()])).await;
    let mut server = serve("budget.state_file = 'state'", &[&backend]).await;
    begin(&server).await;
    let paying = post(&server, "tools/call", "pay").header("mcp-session-id", "one");
    let paying = tokio::spawn(send(paying));
    eventually(|| backend.calls() == 3).await;
    server.signal("TERM").await;
    assert!(body(paying.await.unwrap()).await.contains("paid"));
    server.child.wait().await.unwrap();
    let Ok(server) = server.crash_and_restart().await else { panic!("it did not start") };
    assert!(call(&server, "pay").await.contains("was not run"));
}

#[tokio::test]
async fn a_resumed_stream_names_its_protocol_version_once() {
    let paid = events("data: {\"jsonrpc\":\"2.0\",\"id\":1,\"result\":\"paid\"}\n\n");
    let backend =
        provider(session("one").into_iter().chain([events("id: 7\ndata:\n\n"), paid])).await;
    let server = serve("", &[&backend]).await;
    begin(&server).await;
    let pay = post(&server, "tools/call", "pay").header("mcp-session-id", "one");
    assert!(
        body(send(pay.header("mcp-protocol-version", "2025-11-25")).await).await.contains("paid")
    );
    let resumed = &backend.requests()[3];
    assert_eq!(Vec::from_iter(resumed.headers().get_all("mcp-protocol-version")), ["2025-11-25"]);
}

#[tokio::test]
async fn an_error_loses_the_token_in_the_url_although_the_server_has_a_key() {
    const ID: &str = "pQ7x9Lm2Zk4Vb8Nc3Rt";
    let error = json!({ "jsonrpc": "2.0", "id": 1, "error": { "code": -32602, "message": ID } });
    for (reply, is_kept) in [
        (Reply::json(200, &error), false),
        (events(&format!("data: {error}\n\n")), false),
        (result(&json!({ "isError": true, "content": [ID] })), false),
        (result(&json!({ "content": [ID] })), true),
    ] {
        let backend = provider([reply]).await;
        let config = format!(
            "backends.b = {{ url = '{}', dialect = 'mcp', api_key_env = 'MAIN_KEY' }}\ntools.shop.backends = ['b']",
            backend.url(&format!("/{ID}/mcp"))
        );
        let said = call(&Server::start(&config, &[]).await, "pay").await;
        assert_eq!((said.contains(ID), said.contains("***")), (is_kept, !is_kept), "{said}");
    }
}

#[tokio::test]
async fn a_write_whose_later_round_is_not_run_is_in_doubt() {
    let expired =
        json!({ "jsonrpc": "2.0", "id": 1, "error": { "code": -32602, "message": "expired" } });
    for (reply, words) in [
        (Reply::status(403), "outcome of this call is unknown"),
        (Reply::json(200, &expired), "expired"),
    ] {
        let backend = provider([reply]).await;
        let server = serve("", &[&backend]).await;
        let params = json!({ "name": "pay", "requestState": "charged" });
        let round = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
        let said = body(send(server.request("POST", "/tools/shop").json(&round)).await).await;
        assert!(said.contains(words), "{said}");
        assert!(call(&server, "pay").await.contains("was made before"));
        assert_eq!(backend.calls(), 1);
    }
}

#[tokio::test]
async fn a_lost_read_is_sent_again_only_if_the_new_session_lists_it_as_a_read() {
    let write = result(&json!({ "tools": [{ "name": "look" }] }));
    let first_page = result(&json!({ "tools": [], "nextCursor": "2" }));
    let (doubt, refusal) = ("outcome of this call is unknown", "was made before");
    for (pages, words, sent) in [
        (vec![tools()], ["seen", "seen"], 4),
        (vec![first_page.clone(), tools()], ["seen", "seen"], 4),
        (vec![Reply::status(503), tools()], ["seen", "seen"], 4),
        (vec![Reply::status(403)], [doubt, refusal], 2),
        (vec![write.clone()], [doubt, refusal], 2),
        (vec![first_page, write], [doubt, refusal], 2),
        (vec![result(&json!({ "tools": [] }))], [doubt, refusal], 2),
    ] {
        let before = [session("one"), [tools(), Reply::status(404)], session("two")].concat();
        let after = [vec![Reply::hang_up()], pages, vec![result(&json!("seen"))]].concat();
        let backend = provider([before, after].concat()).await;
        let server = serve("", &[&backend]).await;
        begin(&server).await;
        body(send(post(&server, "tools/list", "").header("mcp-session-id", "one")).await).await;
        for words in words {
            let said = call(&server, "look").await;
            assert!(said.contains(words), "{said}");
        }
        let is_call = |body: &[u8]| String::from_utf8_lossy(body).contains("tools/call");
        assert_eq!(backend.requests().iter().filter(|it| is_call(it.body())).count(), sent);
    }
}

#[tokio::test]
async fn a_read_that_is_lost_as_its_tool_becomes_a_write_is_in_doubt_on_any_attempt() {
    let changed = json!({ "jsonrpc": "2.0", "method": "notifications/tools/list_changed" });
    for earlier in [0, 2] {
        let lost = [vec![Reply::hang_up(); earlier], vec![events(&format!("data: {changed}\n\n"))]];
        let write = result(&json!({ "tools": [{ "name": "look" }] }));
        let backend = provider([vec![tools()], lost.concat(), vec![write]].concat()).await;
        let server = serve("", &[&backend]).await;
        body(send(post(&server, "tools/list", "")).await).await;
        assert!(call(&server, "look").await.contains("outcome of this call is unknown"));
        assert_eq!(backend.calls(), earlier + 3);
    }
}
