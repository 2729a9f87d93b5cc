//! What an operator asks: what happened, is it well, and will it work.

use crate::server::{answer, provider};
use crate::*;

const TRACE: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

#[tokio::test]
async fn each_request_has_an_id_and_one_line_that_says_what_happened() {
    let usage = r#"data: {"choices":[{"delta":{},"finish_reason":"stop"}],"usage":{"prompt_tokens":20,"completion_tokens":10}}"#;
    let stream = Reply::chat_stream()
        .header("x-request-id", "req_theirs")
        .text("Os")
        .pause(ms(50))
        .body(format!("{usage}\n\ndata: [DONE]\n\n"));
    let (main, spare) = (provider([Reply::status(503)]).await, provider([stream]).await);
    let config = format!(
        "access_log = true\ndefaults.attempts = 1\nclients.ann.token_env = 'TOKEN'\nroutes.r.backends = ['main', 'spare']
        backends = {{ main.url = '{}', spare = {{ url = '{}', api_key_env = 'SPARE_KEY', input_price = 100, output_price = 200 }} }}",
        main.url("/v1"), spare.url("/v1"),
    );
    let mut server = Server::start(&config, &[]).await;
    send(server.request("GET", "/healthz")).await;
    let response = send(
        server
            .chat("r", true)
            .bearer_auth(TOKEN)
            .header("traceparent", TRACE)
            .header("tracestate", "a=1"),
    )
    .await;
    let (headers, _) = (response.headers().clone(), body(response).await);
    assert_eq!(headers["x-request-id"], "req_theirs");
    assert!(
        spare
            .requests()
            .iter()
            .all(|it| it.headers()["traceparent"] == TRACE && it.headers()["tracestate"] == "a=1")
    );

    let line = server.logged().await;
    let expected = json!({
        "id": headers["x-belay-request-id"].to_str().unwrap(), "backend_request_id": "req_theirs", "trace_id": &TRACE[3..35],
        "client": "ann", "route": "r", "status": 200, "source": "spare", "tokens": 30, "estimated_tokens": 0, "cost": 0.004,
    });
    expected
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(line[key], *value, "{line}"));
    let attempts = line["attempts"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| format!("{} {}", it["backend"], it["kind"]));
    assert_eq!(Vec::from_iter(attempts), [r#""main" "overloaded""#, r#""spare" "ok""#]);
    assert!(
        line["first_token_ms"].is_u64()
            && !["marker", "private"].iter().any(|it| line.to_string().contains(it))
    );

    let refused = send(server.chat("r", false)).await;
    assert_eq!(refused.headers()["x-request-id"], refused.headers()["x-belay-request-id"]);
    assert_eq!(server.logged().await["status"], 401);
}

#[tokio::test]
async fn without_the_redis_that_its_budget_needs_it_is_not_ready_and_says_so_once() {
    let (hook, socket) =
        (provider([Reply::status(200)]).await, tokio::net::TcpSocket::new_v4().unwrap());
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let config = format!("backends.a.url = '{}'\nroutes.r.backends = ['a']", hook.url("/v1"));
    assert_eq!(
        send(Server::start(&config, &[]).await.request("GET", "/readyz")).await.status(),
        200
    );

    let config = format!(
        "{config}\nbudget.max_calls = 9\nredis.url_env = 'REDIS'\nalerts = [{{ url_env = 'HOOK' }}]"
    );
    let redis = format!("redis://{}", socket.local_addr().unwrap());
    let server =
        Server::start_with(&config, &[("REDIS", &redis), ("HOOK", &hook.url("/hook"))], &[]).await;
    assert_eq!(send(server.chat("r", false)).await.status(), 429);
    assert_eq!(
        body(send(server.request("GET", "/readyz")).await).await,
        "not ready: Redis is unavailable\n"
    );
    for _ in 0..3 {
        assert!(
            body(send(server.request("GET", "/status")).await)
                .await
                .contains("Redis is unavailable")
        );
        eventually(|| hook.calls() == 1).await;
    }
}

#[tokio::test]
async fn a_probe_says_what_is_wrong_with_each_backend() {
    let llm = Provider::from_fn(|request| {
        let asked: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        match () {
            () if request.uri() != "/v1/chat/completions" => Reply::status(404),
            () if request.headers().contains_key("authorization") => {
                Reply::chat_error(401, "invalid_api_key", "No.")
            }
            () if asked["model"] != "r" => {
                Reply::chat_error(404, "model_not_found", "No such model.")
            }
            () => answer(),
        }
    });
    let llm = llm.await.unwrap();
    let config = format!(
        "routes.r.backends = ['good', 'key', 'model', 'url']\ntools.t.backends = ['tool']\n[backends]
        good.url = '{0}'\ntool.url = '{0}'\nkey = {{ url = '{0}', api_key_env = 'MAIN_KEY' }}\nmodel = {{ url = '{0}', model = 'm' }}\nurl.url = '{1}'",
        llm.url("/v1"), llm.url("/v2"),
    );
    let (mut command, _folder) = belay("check", config);
    let output = command.arg("--probe").output().await.unwrap();
    let said = String::from_utf8(output.stdout).unwrap();
    for words in [
        "good: ok",
        "tool: ok",
        "key: the key was refused",
        "model: the model was not found",
        "url: no such API",
    ] {
        assert!(said.contains(words), "no {words} in {said}");
    }
    assert!(!output.status.success() && llm.calls() == 5);
}

#[tokio::test]
async fn the_demo_rescues_each_fault() {
    let output = Command::new(env!("CARGO_BIN_EXE_belay")).arg("demo").output().await.unwrap();
    let said = String::from_utf8(output.stdout).unwrap();
    assert_eq!(
        (said.matches("200 OK, \"Oslo.\"").count(), said.matches("source: spare").count()),
        (4, 2),
        "{said}"
    );
}

#[tokio::test]
async fn an_overdue_request_gets_a_rival_and_the_loser_is_logged_as_cancelled() {
    for (rivals, kinds) in [(true, &["ok", "cancelled"][..]), (false, &["ok"])] {
        let slow = answer().after(ms(1_500));
        let main = provider(vec![answer(); 20].into_iter().chain([slow])).await;
        let spare = provider([answer()]).await;
        let config = format!(
            "access_log = true\ndefaults.rivals = {rivals}\nroutes.r.backends = ['main', 'spare']
            backends = {{ main.url = '{}', spare.url = '{}' }}",
            main.url("/v1"),
            spare.url("/v1"),
        );
        let (mut server, mut line) = (Server::start(&config, &[]).await, json!(null));
        for _ in 0..21 {
            body(send(server.chat("r", false)).await).await;
            line = server.logged().await;
        }
        let attempts = line["attempts"].as_array().unwrap().iter().map(|it| &it["kind"]);
        assert_eq!(Vec::from_iter(attempts), kinds, "{line}");
    }
}
