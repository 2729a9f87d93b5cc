//! What a backend has stored for one client is that client's, for as long as spending is kept.

use crate::server::provider;
use crate::*;

const ANN: &str = TOKEN;
const BOT: &str = SPARE_KEY;

fn config(llm: &Provider, key: &str, model: &str) -> String {
    format!(
        "budget.state_file = 'spend.json'
        backends.a = {{ url = '{url}', api_key_env = '{key}', model = '{model}' }}
        backends.b = {{ url = '{url}' }}
        routes = {{ first.backends = ['a'], second.backends = ['b'] }}
        tools.pay.backends = ['b']
        clients = {{ ann.token_env = 'TOKEN', bot.token_env = 'SPARE_KEY' }}",
        url = llm.url("/v1")
    )
}

fn stored(id: &str) -> Reply {
    let item = json!({ "id": format!("msg_{id}"), "container_id": format!("cntr_{id}"), "content": [{ "text": "Oslo" }] });
    Reply::json(
        200,
        &json!({ "id": format!("resp_{id}"), "object": "response", "status": "completed", "output": [item] }),
    )
}

async fn create(proxy: &Server, token: &str, route: &str, mut request: Value) -> u16 {
    request["model"] = route.into();
    send(proxy.request("POST", "/v1/responses").bearer_auth(token).json(&request))
        .await
        .status()
        .as_u16()
}

#[tokio::test]
async fn no_id_of_anothers_can_be_used_and_the_owner_keeps_its_own() {
    let llm = provider([stored("ann"), stored("bot"), stored("later")]).await;
    let mut proxy = Server::start(&config(&llm, "MAIN_KEY", "old"), &[]).await;
    assert_eq!(create(&proxy, ANN, "first", json!({ "conversation": "conv_ann" })).await, 200);
    assert_eq!(create(&proxy, BOT, "first", json!({})).await, 200);
    let uses = [
        json!({ "previous_response_id": "resp_ann" }),
        json!({ "conversation": { "id": "conv_ann" } }),
        json!({ "input": [{ "type": "item_reference", "id": "msg_ann" }] }),
        json!({ "input": [{ "id": "msg_ann" }] }),
        json!({ "input": [{ "type": "reasoning", "id": "msg_ann", "summary": [] }] }),
        json!({ "tools": [{ "type": "code_interpreter", "container": "cntr_ann" }] }),
        json!({ "tools": [{ "type": "shell", "environment": { "container_id": "cntr_ann" } }] }),
    ];
    for change in ["none", "a new key and model", "a crash"] {
        match change {
            "a crash" => proxy = proxy.crash_and_restart().await.unwrap(),
            "none" => {}
            _ => _ = proxy.reload(&config(&llm, "TOKEN", "new")).await,
        }
        for mut request in uses.clone() {
            assert_eq!(
                create(&proxy, BOT, "second", request.clone()).await,
                404,
                "{change} {request}"
            );
            assert_eq!(
                create(&proxy, ANN, "first", request.clone()).await,
                200,
                "{change} {request}"
            );
            request["cachedContent"] = "resp_bot".into();
            assert_eq!(
                create(&proxy, BOT, "first", request.clone()).await,
                404,
                "{change} {request}"
            );
        }
        assert_eq!(
            send(proxy.request("GET", "/v1/responses/resp_ann").bearer_auth(ANN)).await.status(),
            200
        );
    }
}

#[tokio::test]
async fn a_doubt_outlasts_a_crash_and_an_answer_leaves_none() {
    let tool = provider([Reply::status(200), Reply::hang()]).await;
    let proxy = Server::start(&config(&tool, "MAIN_KEY", "any"), &[]).await;
    let pay = |proxy: &Server| {
        proxy.request("POST", "/tools/pay").bearer_auth(ANN).header("x-belay-run", "1").body("5")
    };
    assert_eq!(send(pay(&proxy)).await.status(), 200);
    let cut_off = tokio::spawn(pay(&proxy).send());
    eventually(|| tool.calls() == 2).await;
    let proxy = proxy.crash_and_restart().await.unwrap();
    assert!(cut_off.await.unwrap().is_err());
    assert!(
        send(pay(&proxy)).await.headers().contains_key("x-belay-in-doubt") && tool.calls() == 2
    );
}
