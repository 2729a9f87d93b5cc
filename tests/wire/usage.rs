//! An answer is charged for what was delivered and billed, whatever its backend says or leaves out.

use std::sync::{Arc, Mutex};

use http_body_util::BodyExt;
use serde_json::{Value, json};
use tower_belay::{Events, Limit, Price, Run, Speed};
use tower_belay_http::token_meter;

use crate::*;

const PROMPT: u64 = 1_181;

fn prompt() -> Request<Body> {
    let message = json!({ "role": "user", "content": "word ".repeat(1_000) });
    post("/v1/chat/completions", json!({ "messages": [message] }).to_string())
}

fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

fn finish(text: &str) -> Value {
    json!({ "choices": [{ "delta": { "content": text }, "finish_reason": "stop" }] })
}

fn words(count: usize) -> Reply {
    (0..count).fold(Reply::chat_stream(), |reply, _| reply.text(" word"))
}

/// The tokens that are charged, for a caller who stops reading at `last_word`.
async fn charged(reply: Reply, last_word: &str) -> u64 {
    let (backend, run) = (provider([reply]).await, Run::builder().build().expect("valid"));
    let client = chain([model("m", &backend).inspect(|it| it.max_held(100_000))]);
    let mut body = run.scope(client.send(prompt())).await.expect("an answer").into_body();
    while let Some(Ok(frame)) = body.frame().await
        && !String::from_utf8_lossy(frame.data_ref().expect("data")).contains(last_word)
    {}
    drop(body);
    run.budget().spent(Limit::Tokens)
}

#[tokio::test]
async fn a_stream_with_no_usage_is_charged_for_what_it_delivered() {
    for count in [100, 10_000] {
        for (reply, last_word) in [
            (words(count).body(event(&finish("")) + "data: [DONE]\n\n"), "never"),
            (words(count).pause(ms(20)).then_hang_up(), "never"),
            (words(count - 1).text("last").then_hang(), "last"),
        ] {
            assert_eq!(charged(reply, last_word).await, PROMPT + count as u64);
        }
    }
}

#[tokio::test]
async fn a_caller_who_stops_at_the_finish_reason_is_charged_the_usage_that_follows_it() {
    let finish = event(&finish("."));
    let usage = event(
        &json!({ "choices": [], "usage": { "prompt_tokens": 900, "completion_tokens": 77 } }),
    );
    for count in [0, 5] {
        let reply =
            words(count).pause(ms(20)).body(finish.clone()).pause(ms(20)).body(usage.clone());
        assert_eq!(charged(reply.then_hang(), "stop").await, 977);
    }
    assert_eq!(charged(words(5).body(finish).then_hang(), "stop").await, PROMPT + 6);
}

#[tokio::test]
async fn usage_is_read_from_a_large_answer_and_an_impossible_zero_is_no_count() {
    let answer = |text: String, input: u64, output: u64| {
        let usage = json!({ "prompt_tokens": input, "completion_tokens": output });
        let choice = json!({ "message": { "content": text }, "finish_reason": "stop" });
        Reply::json(
            200,
            &json!({ "choices": [choice], "usage": usage, "z": "\"}, ".repeat(9_000) }),
        )
    };
    assert_eq!(
        charged(answer("\"usage\": {".repeat(20_000), 1_000, 29_000), "never").await,
        30_000
    );
    assert_eq!(charged(answer("Oslo".into(), 0, 7), "never").await, PROMPT + 7);
    assert_eq!(charged(answer("a b c".into(), 0, 0), "never").await, PROMPT + 3);
}

#[tokio::test]
async fn each_of_anthropics_passes_is_charged_once() {
    let pass = |kind, input, output| json!({ "type": kind, "input_tokens": input, "output_tokens": output });
    let passes = [pass("compaction", 180_000, 3_500), pass("message", 23_000, 1_000)];
    let compaction = [
        json!({ "type": "message_start", "message": { "usage": { "input_tokens": 180_000, "output_tokens": 1 } } }),
        json!({ "type": "content_block_delta", "delta": { "text": "Oslo" } }),
        json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" }, "usage": { "output_tokens": 1_000, "iterations": passes } }),
        json!({ "type": "message_stop" }),
    ];
    let stream = Reply::status(200).header("content-type", "text/event-stream");
    assert_eq!(
        charged(stream.body(compaction.iter().map(event).collect::<String>()), "never").await,
        207_500
    );

    let advisor = pass("advisor_message", 50_000, 2_000);
    for passes in
        [json!([advisor]), json!([pass("message", 400, 50), advisor, pass("message", 600, 50)])]
    {
        let usage = json!({ "input_tokens": 1_000, "output_tokens": 100, "iterations": passes });
        let message = json!({ "type": "message", "content": [{ "text": "Oslo" }], "stop_reason": "end_turn", "usage": usage });
        assert_eq!(charged(Reply::json(200, &message), "never").await, 53_100);
    }
}

#[tokio::test]
async fn each_billed_item_has_its_price_or_is_reported_once() {
    let plain = Price::per_million_tokens(4_000_000, 20_000_000).with_cache(400_000, 5_000_000);
    let full =
        plain.with_search(10_000).above(272_000, 8_000_000, 30_000_000).at_speed(Speed::Fast, 600);
    let for_an_hour = json!({ "cache_creation_input_tokens": 100_000, "cache_creation": { "ephemeral_1h_input_tokens": 100_000 } });
    for (mut usage, unpriced, priced, warnings) in [
        (for_an_hour, 800_000, 800_000, 0),
        (
            json!({ "input_tokens": 1_000, "server_tool_use": { "web_search_requests": 10 } }),
            4_000,
            104_000,
            1,
        ),
        (json!({ "input_tokens": 300_000 }), 1_200_000, 2_410_000, 1),
        (json!({ "input_tokens": 1_000, "speed": "fast" }), 4_000, 124_000, 1),
    ] {
        usage["output_tokens"] = 1_000.into();
        let message = json!({ "type": "message", "content": [{ "text": "Oslo" }], "stop_reason": "end_turn", "usage": usage });
        let backend = provider([Reply::json(200, &message)]).await;
        for (price, cost, warnings) in [(plain, unpriced, warnings), (full, priced, 0)] {
            let (said, run) = (Arc::new(Mutex::new(0)), Run::builder().build().unwrap());
            let heard = said.clone();
            let events = Events::new()
                .listen(move |it| *heard.lock().unwrap() += u8::from(it.message().is_some()));
            let upstream = model("m", &backend).stack(|it| it.meter(token_meter(1).price(price)));
            let client = chain([upstream.events(events)]);
            for _ in 0..2 {
                run.scope(client.send(prompt())).await.unwrap();
            }
            assert_eq!(
                (run.budget().spent(Limit::Money) / 2 - 20_000, *said.lock().unwrap()),
                (cost, warnings),
                "{usage}"
            );
        }
    }
}

/// The input that a request is expected to take, less that of an empty one.
async fn estimate(input: Value) -> u64 {
    let backend = provider([Reply::json(200, &json!({ "data": [] }))]).await;
    let (client, run) = (chain([model("m", &backend)]), Run::builder().build().expect("valid"));
    run.scope(client.send(post("/v1/embeddings", json!({ "input": input }).to_string())))
        .await
        .expect("an answer");
    run.budget().spent(Limit::Tokens) - 70
}

#[tokio::test]
async fn text_is_estimated_by_its_kind_and_media_are_not_text() {
    let mut state = 1_u64;
    let mut random = |letters: &str| {
        let mut next = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            char::from(letters.as_bytes()[(state >> 33) as usize % letters.len()])
        };
        String::from_iter((0..100_000).map(|_| next()))
    };
    let base64 = random("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/");
    let english = "It was a bright day, and we went down to the river to see what the men had done with the old boat. ";
    // SmolLM2's tokenizer takes so many tokens for a hundred bytes of each.
    for (text, counted) in [
        ("134.364,847.434,763.775\n".repeat(4_000), 100),
        (random("0123456789abcdef"), 90),
        (base64.clone(), 81),
        (english.repeat(1_000), 25),
        (english.repeat(500) + &base64[..49_500], 53),
    ] {
        let percent = estimate(text.clone().into()).await * 10_000 / (text.len() as u64 * counted);
        assert!((90..=120).contains(&percent), "{percent} {}", &text[..20]);
    }
    let sound = format!("data:audio/wav;base64,UklGR{}", base64.repeat(12));
    for (part, likely) in [
        (json!({ "content": [{ "type": "input_audio", "audio_url": sound }] }), 1_800),
        (json!({ "type": "image_generation_call", "result": base64 }), 4_784),
        (json!({ "type": "reasoning", "encrypted_content": base64 }), 21_429),
    ] {
        assert!(estimate(json!([part])).await.abs_diff(likely) < 50, "{likely}");
    }
}

#[tokio::test]
async fn reasoning_out_of_sight_is_not_free_to_a_caller_who_leaves() {
    let events = [
        json!({ "type": "response.output_item.added", "item": { "type": "reasoning" } }),
        json!({ "type": "response.output_text.delta", "delta": "last" }),
    ];
    let stream = Reply::status(200).header("content-type", "text/event-stream");
    let stream = stream.body(events.iter().map(event).collect::<String>()).then_hang();
    assert_eq!(charged(stream, "last").await, PROMPT + 4_096);
}
