//! A budget says what it has done, and does not refill.

use crate::server::{answer, provider};
use crate::*;

fn config(backend: &Provider, budget: &str) -> String {
    let prices =
        "input_price = 3, output_price = 15, search_price = 0.01, price_factors = { fast = 6 }";
    let url = backend.url("/v1");
    format!(
        "backends.a = {{ url = '{url}', {prices} }}\nroutes.r.backends = ['a']\n[budget]\n{budget}"
    )
}

#[tokio::test]
async fn a_cut_answer_and_a_refusal_name_the_budget_and_its_money() {
    let choices = json!([{ "message": { "content": "Once upon" }, "finish_reason": "length" }]);
    let usage = json!({ "prompt_tokens": 20, "completion_tokens": 19_900 });
    let backend =
        provider([Reply::json(200, &json!({ "choices": choices, "usage": usage }))]).await;
    let proxy = Server::start(&config(&backend, "max_money = 0.3"), &[]).await;
    let ask = || send(proxy.request("POST", "/v1/chat/completions").json(&json!({ "model": "r" })));

    let cut = ask().await;
    let sent: Value = serde_json::from_slice(backend.requests()[0].body()).unwrap();
    assert_eq!(cut.headers()["x-belay-budget-max-tokens"], sent["max_tokens"].to_string());
    assert_eq!(cut.headers()["x-belay-cut-by"], "budget");
    let refusal = body(ask().await).await;
    assert!(refusal.contains("money: 0.30 of 0.30 spent, and this needs 0.0041"), "{refusal}");
}

#[tokio::test]
async fn a_monthly_limit_is_kept_in_a_file_though_none_was_named_and_it_came_by_a_reload() {
    let backend = provider([answer()]).await;
    let mut proxy = Server::start(&config(&backend, "max_calls = 1"), &[]).await;
    assert_eq!(send(proxy.chat("r", false)).await.status(), 200);
    assert!(!proxy.folder.path().join("belay.state.json").exists());

    proxy.reload(&config(&backend, "max_calls = 2\nperiod = 'month'")).await;
    assert_eq!(send(proxy.chat("r", false)).await.status(), 200);
    let proxy = proxy.crash_and_restart().await.unwrap();
    assert_eq!(send(proxy.chat("r", false)).await.status(), 429);
}

#[cfg(unix)]
#[tokio::test]
async fn a_state_file_is_written_through_its_link() {
    let (backend, volume) = (provider([answer()]).await, tempfile::tempdir().unwrap());
    let [link, target] = ["link.json", "spend.json"].map(|it| volume.path().join(it));
    std::os::unix::fs::symlink("spend.json", &link).unwrap();
    let proxy =
        Server::start(&config(&backend, &format!("max_calls = 1\nstate_file = {link:?}")), &[])
            .await;
    assert_eq!(send(proxy.chat("r", false)).await.status(), 200);
    assert!(
        link.is_symlink() && std::fs::read_to_string(target).unwrap().contains(r#""calls": 1"#)
    );
}

#[tokio::test]
async fn a_background_response_is_charged_through_a_reload_or_a_crash() {
    let response = |status, usage: Value| {
        let body =
            json!({ "id": "resp_1", "object": "response", "status": status, "usage": usage });
        Reply::json(200, &body)
    };
    let done = response("completed", json!({ "input_tokens": 20, "output_tokens": 15_000 }));
    for (crashes, spent) in [(false, 15_020..15_021), (true, 20_000..21_000)] {
        let backend = provider([response("queued", Value::Null), done.clone()]).await;
        let config = config(&backend, "max_tokens = 30000\nperiod = 'month'").replacen(
            "input_price",
            "dialect = 'openai', input_price",
            1,
        );
        let mut proxy = Server::start(&config, &[]).await;
        let job = json!({ "model": "r", "background": true, "max_output_tokens": 20_000 });
        assert_eq!(send(proxy.request("POST", "/v1/responses").json(&job)).await.status(), 200);
        match crashes {
            true => proxy = proxy.crash_and_restart().await.unwrap(),
            false => _ = proxy.reload(&config).await,
        }
        assert_eq!(send(proxy.request("GET", "/v1/responses/resp_1")).await.status(), 200);

        let large = json!({ "model": "r", "input": "word ".repeat(20_000) });
        let refusal = body(send(proxy.request("POST", "/v1/responses").json(&large)).await).await;
        let figure = refusal.split_once("tokens: ").and_then(|it| it.1.split_once(" of"));
        assert!(figure.is_some_and(|it| spent.contains(&it.0.parse().unwrap())), "{refusal}");
    }
}
