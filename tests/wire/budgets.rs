//! A budget holds by limiting a request's output, and only where it must.

use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use serde_json::{Value, json};
use tower::service_fn;
use tower_belay::{Kind, Limit, Price, Run};
use tower_belay_http::{Replay, Report, token_meter};

use crate::*;

/// Each request's body, and the tokens that it was billed.
#[derive(Clone, Default)]
struct Bills(Arc<Mutex<Vec<(Value, u64)>>>);

impl Bills {
    fn all(&self) -> Vec<(Value, u64)> {
        self.0.lock().expect("no panic").clone()
    }

    fn total(&self) -> u64 {
        self.all().iter().map(|it| it.1).sum()
    }
}

fn upstream(name: &str) -> Upstream {
    Upstream::new(name, Dialect::openai())
}

/// A model that writes `length` tokens at 50 a second, unless the request allows fewer.
macro_rules! writer {
    ($length:expr, $input:expr, $bills:expr) => {{
        let bills = $bills.clone();
        service_fn(move |request: Request<Replay>| {
            let asked: Value = serde_json::from_slice(request.body().bytes().expect("held")).expect("JSON");
            let limit = asked["max_tokens"].as_u64().or(asked["max_completion_tokens"].as_u64());
            let (output, input): (u64, Value) = (limit.unwrap_or(u64::MAX).min($length), $input);
            let reason = if output < $length { "length" } else { "stop" };
            let usage = json!({ "prompt_tokens": input[0], "completion_tokens": output, "prompt_tokens_details": { "cached_tokens": input[1] } });
            let said = if asked["stream"] == true { "delta" } else { "message" };
            let choice = |reason| json!([{ "index": 0, said: { "content": "Oslo" }, "finish_reason": reason }]);
            let (start, end) = (json!({ "choices": choice(None) }), json!({ "choices": choice(Some(reason)), "usage": usage }));
            bills.0.lock().expect("no panic").push((asked, output + input[0].as_u64().expect("a count")));
            let writing = tokio::time::sleep(ms(20 * output));
            async move {
                if said == "message" {
                    writing.await;
                    return Ok::<_, Failure>(Response::new(Body::from(end.to_string())));
                }
                let event = |it: String| Ok::<_, Failure>(http_body::Frame::data(bytes::Bytes::from(format!("data: {it}\n\n"))));
                let rest = futures_util::stream::once(async move {
                    writing.await;
                    event(format!("{end}\n\ndata: [DONE]"))
                });
                let events = futures_util::StreamExt::chain(futures_util::stream::iter([event(start.to_string())]), rest);
                let body = Body::new(http_body_util::StreamBody::new(events));
                Ok(Response::builder().header("content-type", "text/event-stream").body(body).expect("valid"))
            }
        })
    }};
}

fn writing(length: u64) -> (Client, Bills) {
    let (bills, patient) = (Bills::default(), Duration::from_secs(3_600));
    let model = upstream("model").inspect(|it| it.idle_timeout(patient).content_timeout(patient));
    (ClientLayer::new(model).layer(writer!(length, json!([20, 0]), bills)), bills)
}

fn ask(fields: &Value) -> Request<Body> {
    let mut body = json!({ "model": "m", "messages": [{ "role": "user", "content": "Hello" }] });
    fields.as_object().into_iter().flatten().for_each(|(name, it)| body[name] = it.clone());
    post("http://model/v1/chat/completions", body.to_string())
}

fn tokens(limit: u64) -> Run {
    Run::builder().max_tokens(limit).build().expect("valid")
}

/// Whether a budget cut the answer short.
async fn is_cut(client: &Client, fields: &Value) -> Result<bool, Failure> {
    let response = client.send(ask(fields)).await?;
    let report = *response.extensions().get::<Report>().expect("a report");
    Ok(text(response).await?.contains(": x-belay-cut-by: budget\n") || report.is_cut_by_budget())
}

fn shapes(length: u64) -> impl Iterator<Item = Value> {
    let limits = [None, Some(128_000), Some(length)].into_iter();
    limits.flat_map(|it| [false, true].map(|stream| json!({ "max_tokens": it, "stream": stream })))
}

#[tokio::test(start_paused = true)]
async fn many_long_answers_stay_within_the_limit_and_only_the_last_is_cut() {
    for (length, limit) in [(16_000, 100_000), (25_000, 1_000_000), (500, 20_000)] {
        for fields in shapes(length) {
            let ((client, bills), run) = (writing(length), tokens(limit));
            let results = run.scope(join_all((0..90).map(|_| is_cut(&client, &fields)))).await;
            let count = |wanted| {
                results.iter().filter(|it| it.as_ref().ok() == Some(&wanted)).count() as u64
            };
            assert_eq!(count(false), limit / (length + 20), "{fields} {limit}");
            assert!(
                count(true) <= 1 && (limit * 98 / 100..=limit).contains(&bills.total()),
                "{fields} {limit}"
            );
            assert_eq!(run.budget().spent(Limit::Tokens), bills.total());
            assert!(
                results
                    .iter()
                    .filter_map(|it| it.as_ref().err())
                    .all(|it| it.retry_after().is_none())
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn with_a_hundred_times_their_need_none_waits_and_with_more_none_is_changed() {
    for (limit, fields) in [5_200_000, 100_000_000]
        .into_iter()
        .flat_map(|it| shapes(500).map(move |shape| (it, shape)))
    {
        let ((client, bills), started) = (writing(500), tokio::time::Instant::now());
        let results =
            tokens(limit).scope(join_all((0..100).map(|_| is_cut(&client, &fields)))).await;
        assert!(results.into_iter().all(|it| !it.unwrap()) && started.elapsed() < ms(10_100));
        let is_as_asked = |(it, _): &(Value, _)| {
            it["max_tokens"] == fields["max_tokens"] && it["max_completion_tokens"].is_null()
        };
        assert!(bills.all().iter().all(is_as_asked) || limit < 100_000_000);
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_can_open_several_streams_before_it_reads_any() {
    let ((client, _), run) = (writing(300), Run::agent().build().unwrap());
    let open = || client.send(ask(&json!({ "stream": true })));
    for stream in run.scope(join_all([open(), open(), open(), open()])).await {
        assert!(text(stream.unwrap()).await.unwrap().contains("\"stop\""));
    }
}

#[tokio::test(start_paused = true)]
async fn the_primary_answers_until_the_money_is_nearly_gone() {
    // A turn costs six cents: 100,000 tokens from the cache, and 2,000 out.
    let price = Price::per_million_tokens(3_000_000, 15_000_000).with_cache(300_000, 3_750_000);
    let priced = |name, price| upstream(name).stack(|it| it.meter(token_meter(1_024).price(price)));
    let (bills, cached) = (Bills::default(), || json!([100_000, 100_000]));
    let client = ClientLayer::new(priced("claude", price))
        .then(
            priced("cheap", Price::per_million_tokens(1_000, 1_000)),
            writer!(2_000, cached(), bills),
        )
        .layer(writer!(2_000, cached(), bills));
    let fields = json!({ "max_tokens": 128_000, "system": "word ".repeat(90_000) });
    for at_once in [1, 3] {
        let (run, mut turns) = (Run::builder().max_money(3_000_000).build().unwrap(), 0);
        loop {
            let answers =
                run.scope(join_all((0..at_once).map(|_| client.send(ask(&fields))))).await;
            let by_claude = answers.iter().flatten().filter(|it| source(it) == "claude").count();
            turns += by_claude;
            if by_claude < at_once {
                break;
            }
        }
        assert!(
            (48..=50).contains(&turns) && run.budget().spent(Limit::Money) <= 3_000_000,
            "{turns}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_times_out_is_charged_what_it_probably_wrote() {
    let hangs =
        service_fn(|_: Request<Replay>| std::future::pending::<Result<Response<Body>, Failure>>());
    let once = RetryPolicy::builder().attempts(1).build().unwrap();
    let (client, run) =
        (ClientLayer::new(upstream("m").stack(|it| it.retry(once))).layer(hangs), tokens(100_000));
    let failure = run.scope(client.send(ask(&json!({ "max_tokens": 128_000 })))).await.unwrap_err();
    assert_eq!((failure.kind(), run.budget().spent(Limit::Tokens) / 100), (Kind::Timeout, 42));
}

async fn sent_under(limit: u64, path: &str, body: Value) -> Value {
    let backend = provider([Reply::chat("Oslo")]).await;
    let client = chain([Upstream::new("m", Dialect::compatible())]);
    tokens(limit)
        .scope(client.send(post(&backend.url(path), body.to_string())))
        .await
        .expect("an answer");
    serde_json::from_slice(backend.requests()[0].body()).expect("JSON")
}

#[tokio::test]
async fn every_way_of_asking_for_output_is_limited() {
    let thinking =
        json!({ "max_tokens": 64_000, "thinking": { "type": "enabled", "budget_tokens": 32_000 } });
    for (path, body, limits) in [
        (
            "/chat/completions",
            json!({ "max_tokens": 1, "n_predict": 5_000 }),
            &[("/max_tokens", 1..2), ("/n_predict", 2_000..4_000)][..],
        ),
        (
            "/chat/completions",
            json!({ "max_tokens": 1, "n_predict": -1 }),
            &[("/n_predict", 2_000..4_000)],
        ),
        (
            "/chat/completions",
            json!({ "max_tokens": null, "options": { "num_predict": 1 } }),
            &[("/max_tokens", 2_000..4_000)],
        ),
        (
            "/chat/completions",
            json!({ "max_completion_tokens": 3_000, "n": 4 }),
            &[("/max_completion_tokens", 500..1_000)],
        ),
        (
            "/completions",
            json!({ "max_tokens": 3_000, "prompt": ["a", "b"], "best_of": 2 }),
            &[("/max_tokens", 500..1_000)],
        ),
        (
            "/responses",
            json!({ "max_tokens": 1, "reasoning": { "effort": "low" } }),
            &[("/max_output_tokens", 2_000..4_000)],
        ),
        (
            "/messages",
            thinking,
            &[("/max_tokens", 3_500..4_000), ("/thinking/budget_tokens", 1_024..3_000)],
        ),
        (
            "/m:generateContent",
            json!({ "contents": [] }),
            &[("/generationConfig/maxOutputTokens", 2_000..4_000)],
        ),
        (
            "/m:generateContent",
            json!({ "generationConfig": { "candidateCount": 4 } }),
            &[("/generationConfig/maxOutputTokens", 500..1_000)],
        ),
        ("/api/chat", json!({ "options": {} }), &[("/options/num_predict", 2_000..4_000)]),
    ] {
        let sent = sent_under(4_000, path, body).await;
        for (field, range) in limits {
            assert!(
                sent.pointer(field).and_then(Value::as_u64).is_some_and(|it| range.contains(&it)),
                "{sent}"
            );
        }
    }
    let embedding = json!({ "input": "a" });
    assert_eq!(sent_under(4_000, "/embeddings", embedding.clone()).await, embedding);
}

#[tokio::test]
async fn a_limit_that_the_model_refuses_is_sent_in_another_form_from_then_on() {
    for (refusal, then) in [
        ("max_tokens is too large. This model supports at most 16384 completion tokens.", None),
        (
            "This model's maximum context length is 32768 tokens. However, you requested 87600 tokens.",
            None,
        ),
        ("Unrecognized request argument supplied: max_completion_tokens", Some("max_tokens")),
    ] {
        let backend =
            provider([Reply::chat_error(400, "invalid_value", refusal), Reply::chat("Oslo")]).await;
        let (client, run) = (chain([model("gpt", &backend)]), Run::agent().build().unwrap());
        for run in [run.clone(), run, tokens(5_000)] {
            run.scope(client.send(post("/v1/chat/completions", r#"{"messages":[]}"#)))
                .await
                .unwrap();
        }
        let name = |request: &Request<bytes::Bytes>| {
            let body: Value = serde_json::from_slice(request.body()).unwrap();
            ["max_tokens", "max_completion_tokens"].into_iter().find(|it| body[it].is_u64())
        };
        let first = Some("max_completion_tokens");
        assert_eq!(
            Vec::from_iter(backend.requests().iter().map(name)),
            [first, then, then, then.or(first)]
        );
    }
}

#[tokio::test]
async fn a_limit_that_the_account_refuses_is_lowered_and_one_that_is_refused_in_silence_is_left_out()
 {
    let afford =
        "This request requires more credits, or fewer max_tokens. You can only afford 40000.";
    for (status, refusal, then) in [
        (429, "Request too large for gpt on tokens per min (TPM): Limit 30000", Some(22_500)),
        (402, afford, Some(30_000)),
        (400, "API 调用参数有误，请检查文档。", None),
    ] {
        let backend =
            provider([Reply::chat_error(status, "error", refusal), Reply::chat("Oslo")]).await;
        let request = post("/v1/chat/completions", r#"{"messages":[]}"#);
        tokens(100_000).scope(chain([model("gpt", &backend)]).send(request)).await.unwrap();
        let sent: Value = serde_json::from_slice(backend.requests()[1].body()).unwrap();
        assert_eq!(sent["max_completion_tokens"].as_u64(), then);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rival_with_little_room_does_not_win_by_being_cut_and_a_loser_is_charged_its_length() {
    for (limit, spent) in [(160_000, 70_000..85_000), (10_000_000, 150_000..156_000)] {
        let (length, bills) = (Arc::new(std::sync::atomic::AtomicU64::new(100)), Bills::default());
        let (run, now) = (tokens(limit), length.clone());
        let model = writer!(now.load(std::sync::atomic::Ordering::Relaxed), json!([20, 0]), bills);
        let client =
            ClientLayer::new(upstream("model").stack(|it| it.timeout(Duration::MAX))).layer(model);
        for _ in 0..40 {
            run.scope(is_cut(&client, &json!({}))).await.unwrap();
        }
        length.store(50_000, std::sync::atomic::Ordering::Relaxed);
        assert!(!run.scope(is_cut(&client, &json!({}))).await.unwrap() && bills.all().len() > 41);
        assert!(spent.contains(&run.budget().spent(Limit::Tokens)), "{run:?}");
    }
}
