use futures_util::StreamExt;
use serde_json::{Value, json};
use tower_belay::{BudgetLayer, Kind, Limit, Run};
use tower_belay_http::ModelApi;

use crate::*;

fn cut() -> Reply {
    Reply::chat_stream().text("The capital ").pause(ms(20)).then_hang_up()
}

fn saying(words: &str) -> Reply {
    Reply::chat_stream().text(words).finish("stop")
}

fn resuming(upstreams: [Upstream; 2], prompt: Option<&str>) -> Client {
    let ([primary, backup], http) = (upstreams, Reqwest::new().expect("a client"));
    let layer = ClientLayer::new(primary).then(backup, http.clone()).resume();
    prompt.into_iter().fold(layer, ClientLayer::resume_prompt).layer(http)
}

fn question(path: &str) -> Request<Body> {
    post(
        path,
        r#"{"model":"any","stream":true,"max_tokens":100,"messages":[{"role":"user","content":"Norway?"}]}"#,
    )
}

async fn ask(client: &Client) -> Result<String, Failure> {
    text(client.send(question("/v1/chat/completions")).await?).await
}

fn words(stream: &str, at: &str) -> String {
    let events = stream
        .lines()
        .filter_map(|it| serde_json::from_str::<Value>(it.strip_prefix("data: ")?).ok());
    events.filter_map(|it| it.pointer(at)?.as_str().map(String::from)).collect()
}

fn last_request(provider: &Provider) -> Value {
    serde_json::from_slice(provider.requests().last().expect("a request").body()).expect("JSON")
}

#[tokio::test]
async fn only_a_backend_that_takes_a_prefill_gets_one_and_both_attempts_are_charged() {
    let (main, spare) = (provider([cut()]).await, provider([saying(" is Oslo.")]).await);
    let vllm = Upstream::new("spare", Dialect::vllm())
        .endpoint(endpoint(&spare).prefill().speaks([ModelApi::Chat]));
    let client = BudgetLayer::new().layer(resuming(
        [model("main", &main).endpoint(endpoint(&main).speaks([ModelApi::Chat])), vllm],
        None,
    ));
    for (path, at) in
        [("/v1/chat/completions", "/choices/0/delta/content"), ("/v1/messages", "/delta/text")]
    {
        let run = Run::builder().build().unwrap();
        let response =
            run.scope(tower::ServiceExt::oneshot(client.clone(), question(path))).await.unwrap();
        let stream = text(response).await.unwrap();
        assert_eq!(words(&stream, at), "The capital is Oslo.");
        assert!(
            stream.contains(": x-belay-resumed: source=spare method=prefill after=unreachable\n"),
            "{stream}"
        );
        let sent = last_request(&spare);
        assert_eq!(sent["messages"][1], json!({ "role": "assistant", "content": "The capital" }));
        assert_eq!(
            (&sent["max_tokens"], &sent["continue_final_message"]),
            (&json!(98), &json!(true))
        );
        let spent = [Limit::Calls, Limit::FailuresInARow].map(|it| run.budget().spent(it));
        assert!(spent == [1, 0] && run.budget().spent(Limit::Tokens) > 100, "{run:?}");
    }
    assert_eq!(main.calls(), 2);
}

#[tokio::test]
async fn after_a_stall_the_next_backend_gets_the_users_prompt_and_its_overlap_is_trimmed() {
    let stalls = Reply::chat_stream().text("The capital ").then_hang();
    let (main, spare) = (provider([stalls]).await, provider([saying("capital is Oslo.")]).await);
    let impatient = model("main", &main).inspect(|it| it.idle_timeout(ms(50)));
    let stream = ask(&resuming([impatient, model("spare", &spare)], Some("Go on."))).await.unwrap();
    assert_eq!(
        (words(&stream, "/choices/0/delta/content"), main.calls()),
        ("The capital is Oslo.".into(), 1)
    );
    assert_eq!(last_request(&spare)["messages"][2], json!({ "role": "user", "content": "Go on." }));
}

#[tokio::test]
async fn with_neither_a_fresh_answer_must_agree_and_two_joins_are_the_most() {
    for (second, expected) in [
        (saying("The capital is Oslo."), Ok("The capital is Oslo.".to_owned())),
        (saying("It is Oslo."), Err(Kind::Unreachable)),
        (Reply::chat_error(400, "invalid", "No."), Err(Kind::Unreachable)),
        (cut(), Err(Kind::Unreachable)),
    ] {
        let (main, spare) = (provider([cut()]).await, provider([second]).await);
        let result = ask(&resuming([model("main", &main), model("spare", &spare)], None)).await;
        assert_eq!(
            result.map(|it| words(&it, "/choices/0/delta/content")).map_err(|it| it.kind()),
            expected
        );
        assert!(main.calls() <= 3 && spare.calls() == 1);
        assert_eq!(last_request(&spare)["messages"].as_array().unwrap().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cut_after_a_long_silence_sends_the_continuation_elsewhere_first() {
    let piece =
        |words| format!("data: {}\n\n", json!({ "choices": [{ "delta": { "content": words } }] }));
    for (silence, continuer) in [(1, "source=main"), (20, "source=spare")] {
        let calls = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
        let transport = tower::service_fn(move |_: Request<tower_belay_http::Replay>| {
            let is_first = calls.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == 0;
            let rest = async move {
                tokio::time::sleep(ms(silence * 1_000)).await;
                if is_first { String::new() } else { "data: [DONE]\n\n".into() }
            };
            let frames = futures_util::stream::iter([piece("Oslo.")])
                .chain(futures_util::stream::once(rest));
            let body = http_body_util::StreamBody::new(
                frames.map(|it| Ok::<_, Failure>(http_body::Frame::data(bytes::Bytes::from(it)))),
            );
            std::future::ready(
                Response::builder().header("content-type", "text/event-stream").body(body),
            )
        });
        let [main, spare] = ["main", "spare"].map(|name| Upstream::new(name, Dialect::openai()));
        let client =
            ClientLayer::new(main).then(spare, transport.clone()).resume().layer(transport);
        assert!(ask(&client).await.unwrap().contains(continuer));
    }
}
