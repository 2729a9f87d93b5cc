use crate::server::{answer, provider};
use crate::*;

#[tokio::test]
async fn an_exact_name_wins_and_then_the_most_specific_pattern() {
    let llm = provider([answer()]).await;
    let routes = [
        ("*", "any"),
        ("claude-*", "claude"),
        ("claude-*-mini", "mini"),
        ("claude-x-mini", "exact"),
    ];
    let table = |(route, name)| {
        format!(
            "backends.{name}.url = '{}'\nroutes.'{route}'.backends = ['{name}']\n",
            llm.url("/v1")
        )
    };
    let server = Server::start(&routes.map(table).concat(), &[]).await;
    for (model, name) in [
        ("gpt", "any"),
        ("claude-mini", "claude"),
        ("claude-y-mini", "mini"),
        ("claude-x-mini", "exact"),
    ] {
        assert_eq!(send(server.chat(model, false)).await.headers()["x-belay-source"], name);
    }
    let get = async |path| send(server.request("GET", path)).await.json::<Value>().await.unwrap();
    assert_eq!(get("/v1/models").await["data"].as_array().unwrap().len(), 1);
    assert_eq!(get("/v1/models/meta%2Fllama").await["id"], "meta/llama");
}

#[tokio::test]
async fn a_stored_response_is_asked_of_its_holder_and_is_not_charged_again() {
    let stored = |status| json!({ "id": "resp_1", "object": "response", "status": status, "output": [], "usage": { "input_tokens": 7 } });
    let other = provider([Reply::status(500)]).await;
    let holder =
        provider([Reply::json(200, &stored("completed")), Reply::json(200, &stored("failed"))])
            .await;
    let config = format!(
        "defaults.attempts = 1\nbackends = {{ other.url = '{}', holder = {{ url = '{}', model = 'm' }} }}
        routes = {{ a.backends = ['other'], b.backends = ['other', 'holder'] }}",
        other.url("/v1"), holder.url("/v1"),
    );
    let server = Server::start(&config, &[]).await;
    send(server.request("POST", "/v1/responses").json(&json!({ "model": "b" }))).await;
    for (method, path) in [
        ("GET", "resp_1"),
        ("GET", "resp_1/input_items?limit=1"),
        ("POST", "resp_1/cancel"),
        ("DELETE", "resp_1"),
    ] {
        let path = format!("/v1/responses/{path}");
        assert_eq!(send(server.request(method, &path).body("{}")).await.status(), 200);
        assert!(holder.requests().last().is_some_and(|it| *it.uri() == *path && it.body() == "{}"));
    }
    let status: Value = send(server.request("GET", "/status.json")).await.json().await.unwrap();
    assert_eq!((&status["budgets"][1]["spent"], other.calls()), (&json!(7), 1));
}

#[tokio::test]
async fn a_path_that_a_backend_lacks_goes_to_the_next_and_never_shuts_it() {
    let lacking = Provider::from_fn(|it| {
        if it.uri() == "/v1/chat/completions" { answer() } else { Reply::status(404) }
    });
    let (lacking, counter) =
        (lacking.await.unwrap(), provider([Reply::json(200, &json!({ "input_tokens": 7 }))]).await);
    let config = format!(
        "backends = {{ lacking = {{ url = '{}', model = 'm', breaker_cooldown = '1h' }}, counter.url = '{}' }}\nroutes.r.backends = ['lacking', 'counter']",
        lacking.url("/v1"),
        counter.url("/v1"),
    );
    let server = Server::start(&config, &[]).await;
    for path in ["/v1/messages/count_tokens?beta=true", "/v1/responses/compact", "/v1/completions"]
    {
        for number in 0..6 {
            let response =
                send(server.request("POST", path).json(&json!({ "model": "r", "number": number })))
                    .await;
            assert_eq!(response.headers()["x-belay-source"], "counter");
        }
    }
    assert_eq!(send(server.chat("r", false)).await.headers()["x-belay-source"], "lacking");
}

#[tokio::test]
async fn a_route_says_what_it_falls_back_on() {
    let filtered = Reply::chat_message(&json!({ "content": null }), "content_filter");
    let main = provider([
        filtered.clone(),
        Reply::chat_error(400, "content_filter", "No."),
        filtered,
        Reply::status(500),
    ])
    .await;
    let spare = provider([answer()]).await;
    let config = format!(
        "defaults.attempts = 1\nbackends = {{ main.url = '{}', spare.url = '{}' }}
        routes.eager = {{ backends = ['main', 'spare'], also_on = ['content_filter'] }}
        routes.loyal = {{ backends = ['main', 'spare'], never_on = ['server_error'] }}",
        main.url("/v1"),
        spare.url("/v1"),
    );
    let server = Server::start(&config, &[]).await;
    for (route, status, rescued) in
        [("eager", 200, 1), ("eager", 200, 2), ("loyal", 200, 2), ("loyal", 500, 2)]
    {
        assert_eq!(
            (send(server.chat(route, false)).await.status().as_u16(), spare.calls()),
            (status, rescued)
        );
    }
}
