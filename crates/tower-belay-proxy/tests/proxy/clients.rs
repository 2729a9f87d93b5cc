use crate::server::{answer, provider};
use crate::*;

const ANN: &str = TOKEN;
const BOT: &str = SPARE_KEY;

fn team(llm: &Provider, more: &str) -> String {
    format!(
        "backends.a = {{ url = '{}', input_price = 1000, output_price = 1000 }}
        routes = {{ cheap.backends = ['a'], smart.backends = ['a'] }}
        clients.ann = {{ token_env = 'TOKEN', max_calls = 3, max_money = 100 }}
        clients.bot = {{ token_env = 'SPARE_KEY', routes = ['cheap'] }}\n{more}",
        llm.url("/v1")
    )
}

async fn status(request: reqwest::RequestBuilder, token: &str) -> u16 {
    send(request.bearer_auth(token)).await.status().as_u16()
}

#[tokio::test]
async fn an_exhausted_client_stays_so_after_a_crash_while_another_works() {
    let llm = provider([answer()]).await;
    let budget = "budget = { state_file = 'spend.json', period = 'forever', max_calls = 9, max_tokens = 100000 }";
    let server = Server::start(&team(&llm, budget), &[]).await;
    for expected in [200, 200, 200, 429] {
        assert_eq!(status(server.chat("cheap", false), ANN).await, expected);
    }
    assert_eq!(status(server.chat("cheap", false), BOT).await, 200);
    let page = body(send(server.request("GET", "/status").bearer_auth(ANN)).await).await;
    for words in ["client/ann", "0.09 of 100 money", "90 tokens, no limit"] {
        assert!(page.contains(words), "no {words} in {page}");
    }

    let server = server.crash_and_restart().await.unwrap();
    assert_eq!(status(server.chat("cheap", false), ANN).await, 429);
    // Four of the nine are spent. The file may have run ahead by the call that was refused.
    let mut answered = 0;
    while status(server.chat("cheap", false), BOT).await == 200 {
        answered += 1;
    }
    assert!((4..=5).contains(&answered), "{answered}");
}

#[tokio::test]
async fn a_state_file_that_is_damaged_or_newer_is_refused_and_left() {
    let llm = provider([answer()]).await;
    let damage: [(fn(String) -> String, _); 4] = [
        (|it| it.replace("\"calls\": 1", "\"calls\": 0"), "it is damaged"),
        (|it| it[..40].into(), "it is damaged"),
        (|_| String::new(), "it is damaged"),
        (|it| it.replace("\"version\": 1", "\"version\": 2"), "a newer version"),
    ];
    for (change, words) in damage {
        let mut server = Server::start(&team(&llm, "budget.state_file = 'spend.json'"), &[]).await;
        status(server.chat("cheap", false), ANN).await;
        server.child.kill().await.unwrap();
        let file = server.folder.path().join("spend.json");
        let changed = change(std::fs::read_to_string(&file).unwrap());
        server.write("spend.json", &changed);
        let Err((said, _folder)) = server.crash_and_restart().await else { panic!("it started") };
        assert!(said.contains("budget.state_file") && said.contains(words), "{said}");
        assert_eq!(std::fs::read_to_string(file).unwrap(), changed);
    }
}

#[tokio::test]
async fn a_client_keeps_to_its_own_routes_and_runs() {
    let llm = provider([answer()]).await;
    let server = Server::start(&team(&llm, "budget.run.max_calls = 1"), &[]).await;
    assert_eq!(status(server.chat("smart", false), BOT).await, 403);
    assert_eq!(status(server.chat("cheap", false), "a guess").await, 401);
    let listed: Value =
        send(server.request("GET", "/v1/models").bearer_auth(BOT)).await.json().await.unwrap();
    assert_eq!((&listed["first_id"], &listed["last_id"]), (&json!("cheap"), &json!("cheap")));
    for (token, expected) in [(BOT, 200), (BOT, 429), (ANN, 200)] {
        assert_eq!(
            status(server.chat("cheap", false).header("x-belay-run", "night"), token).await,
            expected
        );
    }
}

#[tokio::test]
async fn a_client_cannot_read_continue_or_delete_anothers_response() {
    let stored =
        json!({ "id": "resp_1", "object": "response", "status": "completed", "output": [] });
    let llm = provider([Reply::json(200, &stored)]).await;
    let server = Server::start(&team(&llm, ""), &[]).await;
    let create = |more: Value| {
        server
            .request("POST", "/v1/responses")
            .json(&json!({ "model": "cheap", "previous_response_id": more }))
    };
    assert_eq!(status(create(Value::Null), ANN).await, 200);
    for (method, path) in [
        ("GET", "resp_1"),
        ("DELETE", "resp_1"),
        ("GET", "resp%5F1"),
        ("GET", "/resp_1"),
        ("POST", "resp_1/cancel"),
        ("GET", "resp_2"),
    ] {
        assert_eq!(
            status(server.request(method, &format!("/v1/responses/{path}")), BOT).await,
            404
        );
    }
    assert_eq!((status(create("resp_1".into()), BOT).await, llm.calls()), (404, 1));
    assert_eq!(status(create("resp_1".into()), ANN).await, 200);
    assert_eq!(status(server.request("GET", "/v1/responses/resp_1"), ANN).await, 200);
}
