//! A Responses conversation that changes its backend.

use serde_json::{Value, json};
use tower_belay::Kind;
use tower_belay_http::{ModelApi, Owner};

use crate::*;

fn speaking(name: &str, provider: &Provider, api: ModelApi) -> Upstream {
    model(name, provider).endpoint(endpoint(provider).model(name).speaks([api]))
}

fn answer(author: &str) -> Reply {
    let output = json!([
        { "type": "reasoning", "id": format!("rs_{author}"), "summary": [], "encrypted_content": author },
        { "type": "message", "id": format!("msg_{author}"), "role": "assistant", "content": [{ "type": "output_text", "text": "Oslo." }] },
    ]);
    Reply::json(
        200,
        &json!({ "id": "resp_1", "object": "response", "status": "completed", "output": output }),
    )
}

async fn ask(client: &Client, owner: &str, items: &[Value]) -> Result<Vec<Value>, Failure> {
    let input = [items, &[json!({ "role": "user", "content": "Go." })]].concat();
    let mut request = post("/v1/responses", json!({ "model": "any", "input": input }).to_string());
    request.extensions_mut().insert(Owner::new(owner));
    let response: Value =
        serde_json::from_str(&text(client.send(request).await?).await?).expect("JSON");
    Ok(response["output"].as_array().expect("items").clone())
}

fn latest(provider: &Provider) -> String {
    String::from_utf8_lossy(provider.requests().last().expect("a request").body()).into()
}

#[tokio::test]
async fn each_backend_gets_its_own_reasoning_and_ids_and_no_others() {
    let (first, second) = (provider([answer("first")]).await, provider([answer("second")]).await);
    let client = chain([
        speaking("a", &first, ModelApi::Responses),
        speaking("b", &second, ModelApi::Responses),
    ]);
    let mut history = ask(&client, "me", &[]).await.unwrap();
    first.switch_to([Reply::status(503)]);
    history.extend(ask(&client, "me", &history.clone()).await.unwrap());
    assert!(latest(&second).contains("Oslo.") && !latest(&second).contains("first"));

    ask(&client, "me", &history).await.unwrap();
    assert!(latest(&second).contains("rs_second") && latest(&second).contains("msg_second"));
    assert!(latest(&first).contains("rs_first") && !latest(&first).contains("second"));
}

#[tokio::test]
async fn reasoning_that_a_backend_cannot_read_is_left_out_of_one_more_request() {
    let refusal =
        || Reply::chat_error(400, "invalid_encrypted_content", "It could not be verified.");
    let first = provider([refusal(), answer("first"), refusal()]).await;
    let client = chain([model("a", &first)]);
    let sealed = json!({ "type": "reasoning", "id": "rs_other", "summary": [], "encrypted_content": "other" });
    ask(&client, "me", &[sealed]).await.unwrap();
    assert!(first.calls() == 2 && !latest(&first).contains("other"));

    assert_eq!(ask(&client, "me", &[]).await.unwrap_err().kind(), Kind::InvalidRequest);
    assert_eq!(first.calls(), 3);
}

#[tokio::test]
async fn a_reference_stands_for_its_item_at_any_backend_for_its_owner_only() {
    let (first, second) =
        (provider([answer("first")]).await, provider([Reply::chat("Bergen.")]).await);
    let client =
        chain([speaking("a", &first, ModelApi::Responses), speaking("b", &second, ModelApi::Chat)]);
    let refer = |items: Vec<Value>| {
        items.into_iter().map(|it| json!({ "type": "item_reference", "id": it["id"] }))
    };
    let mut history = Vec::from_iter(refer(ask(&client, "me", &[]).await.unwrap()));
    first.switch_to([Reply::status(503)]);
    let translated = Vec::from_iter(refer(ask(&client, "me", &history).await.unwrap()));
    assert!(latest(&second).contains("Oslo."));

    history.extend(translated.clone());
    ask(&client, "me", &history).await.unwrap();
    assert!(
        latest(&first).contains("rs_first")
            && latest(&first).contains("Bergen.")
            && !latest(&first).contains("_belay")
    );
    for items in [&history[..2], &translated] {
        assert_eq!(ask(&client, "you", items).await.unwrap_err().kind(), Kind::NotFound);
    }
}

#[tokio::test]
async fn a_model_that_refuses_a_later_system_turn_gets_it_as_the_users() {
    let refusal = json!({ "type": "error", "error": { "type": "invalid_request_error", "message": "Unexpected role \"system\"." } });
    let message = json!({ "type": "message", "content": [{ "type": "text", "text": "Oslo." }], "stop_reason": "end_turn" });
    let claude = provider([Reply::json(400, &refusal), Reply::json(200, &message)]).await;
    let turns = [
        json!({ "role": "user", "content": "Hi." }),
        json!({ "role": "developer", "content": "Be brief." }),
    ];
    ask(&chain([speaking("a", &claude, ModelApi::Messages)]), "me", &turns).await.unwrap();
    assert!(latest(&claude).contains("Be brief.") && !latest(&claude).contains("system"));
}

#[tokio::test]
async fn a_compaction_is_an_answer_and_a_deadline_for_reasoning_truncates_one() {
    let cut = json!({ "object": "response", "status": "incomplete", "incomplete_details": { "reason": "reasoning_deadline_exceeded" } });
    let compacted = json!({ "object": "response", "status": "completed", "output": [{ "type": "compaction", "encrypted_content": "e" }] });
    for (body, flaw) in [(cut, Some(Kind::Truncated)), (compacted, None)] {
        let gpt = provider([Reply::json(200, &body)]).await;
        let response = chain([model("a", &gpt)]).send(post("/v1/responses", "{}")).await.unwrap();
        assert_eq!(response.extensions().get::<tower_belay_http::Report>().unwrap().flaw(), flaw);
    }
}
