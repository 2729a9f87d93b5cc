//! Pools, pacing and hedging at the HTTP edge.

use serde_json::{Value, json};
use tower_belay::{AdmissionPolicy, Hedge, Kind, Run};

use crate::*;

async fn pool_of(replies: [Reply; 2]) -> (Client, [Provider; 2]) {
    let [a, b] = replies;
    let members = [provider([a]).await, provider([b]).await];
    let pool = Upstream::pool("pool", [model("a", &members[0]), model("b", &members[1])]);
    (chain([pool.expect("two names")]), members)
}

async fn served_by(client: &Client, path: &str, body: &Value) -> String {
    source(&client.send(post(path, body.to_string())).await.expect("an answer")).to_owned()
}

#[tokio::test]
async fn a_conversation_stays_on_its_member_as_it_grows_and_as_its_cache_markers_move() {
    let (client, members) = pool_of([Reply::chat("Yes."), Reply::chat("Yes.")]).await;
    for topic in (0..16).map(|it| format!("topic {it}")) {
        let (system, reply) = (
            json!({ "role": "system", "content": "Help." }),
            json!({ "role": "assistant", "content": "Yes." }),
        );
        let marked = json!({ "role": "user", "content": [{ "type": "text", "text": topic, "cache_control": {} }] });
        let first = json!({ "messages": [system, marked] });
        let later =
            json!({ "messages": [system, { "content": topic, "role": "user" }, reply, marked] });
        let path = "/v1/chat/completions";
        assert_eq!(served_by(&client, path, &first).await, served_by(&client, path, &later).await);
    }
    assert!(members.iter().all(|member| member.calls() >= 4));
}

#[tokio::test]
async fn a_stored_response_goes_back_to_the_member_that_has_it() {
    let stored = |id: &str| {
        let output =
            json!([{ "type": "message", "content": [{ "type": "output_text", "text": "Yes." }] }]);
        Reply::json(
            200,
            &json!({ "id": id, "object": "response", "status": "completed", "output": output }),
        )
    };
    let (client, _members) = pool_of([stored("resp_a"), stored("resp_b")]).await;
    for number in 0..16 {
        let member =
            served_by(&client, "/v1/responses", &json!({ "input": number.to_string() })).await;
        let next = json!({ "input": "And?", "previous_response_id": format!("resp_{member}") });
        assert_eq!(served_by(&client, "/v1/responses", &next).await, member);
    }
}

#[tokio::test]
async fn a_model_learns_its_limit_from_headers() {
    let spent = Reply::chat("Yes.")
        .header("x-ratelimit-limit-requests", "1")
        .header("x-ratelimit-remaining-requests", "0");
    let llm = provider([spent.header("x-ratelimit-reset-requests", "1m")]).await;
    let (client, run) =
        (chain([model("llm", &llm)]), Run::builder().max_time(ms(20_000)).build().unwrap());
    client.send(chat(false)).await.unwrap();
    let refusal = run.scope(client.send(chat(false))).await.unwrap_err();
    assert_eq!((refusal.kind(), llm.calls()), (Kind::RateLimited, 1));
    assert!(refusal.retry_after() > Some(ms(40_000)));
}

#[tokio::test]
async fn a_hedged_stream_is_won_by_its_first_content_and_keeps_its_place_to_its_end() {
    let silent = provider([Reply::chat_stream().then_hang()]).await;
    let talking = provider([Reply::chat_stream().text("Oslo").then_hang()]).await;
    let one = AdmissionPolicy::builder().max_concurrent(1).build().unwrap();
    let upstreams = [model("silent", &silent), model("talking", &talking)]
        .map(|it| it.stack(|it| it.admission(one)));
    let in_flight = || upstreams.each_ref().map(|it| it.admission().unwrap().in_flight());
    let http = Reqwest::new().unwrap();
    let layer = ClientLayer::new(upstreams[0].clone()).then(upstreams[1].clone(), http.clone());
    let client = layer.fallback(|it| it.hedge(Hedge::After(ms(50)))).layer(http);

    let response = client.send(chat(true)).await.unwrap();
    assert_eq!((source(&response), in_flight()), ("talking", [0, 1]));
    eventually(|| silent.in_flight() == 0).await;
    drop(response);
    assert_eq!(in_flight(), [0, 0]);
}
