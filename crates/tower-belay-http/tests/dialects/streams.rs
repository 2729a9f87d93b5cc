use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use http::Request;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_belay::Usage;
use tower_belay_http::{Body, Hold, InspectLayer, Replay};

use crate::*;

pub(crate) const SSE: &str = "text/event-stream";
const NDJSON: &str = "application/x-ndjson";
const ROLE: &str = r#"data: {"choices":[{"delta":{"role":"assistant","content":""}}]}"#;
const TEXT: &str = r#"data: {"choices":[{"delta":{"content":"Blå"}}]}"#;
const STOP: &str = r#"data: {"choices":[{"delta":{},"finish_reason":"stop"}]}"#;
const CHAT_USAGE: &str =
    r#"data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":4}}"#;
const START: &str =
    r#"data: {"type":"message_start","message":{"usage":{"input_tokens":9,"output_tokens":1}}}"#;
const DELTA: &str = r#"data: {"type":"content_block_delta","delta":{"text":"Hi"}}"#;
const THINKING: &str =
    r#"data: {"type":"content_block_start","content_block":{"type":"thinking","thinking":""}}"#;
const END_TURN: &str = r#"data: {"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"output_tokens":4}}"#;
const CREATED: &str = r#"data: {"type":"response.created","response":{"object":"response","status":"in_progress","error":null}}"#;
const OUTPUT: &str = r#"data: {"type":"response.output_text.delta","delta":"Hi"}"#;

#[derive(Debug, PartialEq)]
pub(crate) enum End {
    Whole,
    /// Failed while it could still be rerouted.
    Before(Kind),
    After(Kind),
}

/// The provider, the media type, the events, and how the stream ends.
fn cases() -> Vec<(&'static str, &'static str, Vec<&'static str>, End)> {
    use End::*;
    use Kind::*;
    let overloaded =
        "event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\"}}";
    let completed = r#"data: {"type":"response.completed","response":{"object":"response","status":"completed","usage":{"input_tokens":9,"output_tokens":4}}}"#;
    let failed = r#"data: {"type":"response.failed","response":{"object":"response","status":"failed","error":{"code":"context_length_exceeded"}}}"#;
    let gemini = r#"data: {"candidates":[{"content":{"parts":[{"text":"Hi"}]}}],"usageMetadata":{"promptTokenCount":9}}"#;
    let gemini_end = r#"data: {"candidates":[{"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":9,"candidatesTokenCount":4}}"#;
    let ollama = r#"{"model":"m","message":{"content":"Hi"},"done":false}"#;
    let ollama_end =
        r#"{"model":"m","done":true,"done_reason":"stop","prompt_eval_count":9,"eval_count":4}"#;
    let thinking = r#"data: {"choices":[{"delta":{"reasoning_content":"Hm"}}]}"#;
    vec![
        ("openai", SSE, vec![ROLE, TEXT, STOP, CHAT_USAGE, "data: [DONE]"], Whole),
        (
            "azure",
            SSE,
            vec![r#"data: {"choices":[]}"#, ": keep-alive", TEXT, "data: {", STOP, CHAT_USAGE],
            Whole,
        ),
        ("openai", SSE, vec![ROLE, ": ping"], Before(Unreachable)),
        ("openai", SSE, vec![ROLE, TEXT], After(Unreachable)),
        (
            "openai",
            SSE,
            vec![r#"data: {"choices":[{"index":1,"delta":{"content":"B"}}]}"#, TEXT, STOP],
            After(Unreachable),
        ),
        ("deepseek", SSE, vec![ROLE, thinking], After(Unreachable)),
        (
            "openrouter",
            SSE,
            vec![TEXT, STOP, r#"data: {"choices":[],"error":{"code":502}}"#, "data: [DONE]"],
            After(ServerError),
        ),
        (
            "groq",
            SSE,
            vec![
                ROLE,
                "event: error\ndata: {\"error\":{\"code\":\"tool_use_failed\",\"status_code\":400}}",
            ],
            Before(Malformed),
        ),
        (
            "groq",
            SSE,
            vec![TEXT, r#"data: {"choices":[],"x_groq":{"error":"over capacity"}}"#],
            After(ServerError),
        ),
        (
            "llamacpp",
            SSE,
            vec![r#"error: {"code":400,"type":"exceed_context_size_error"}"#],
            Before(ContextOverflow),
        ),
        (
            "dashscope",
            SSE,
            vec!["event:error\nstatus:429\ndata:{\"code\":\"Throttling\",\"request_id\":\"r\"}"],
            Before(RateLimited),
        ),
        (
            "anthropic",
            SSE,
            vec![
                START,
                r#"data: {"type":"ping"}"#,
                DELTA,
                END_TURN,
                r#"data: {"type":"message_stop"}"#,
            ],
            Whole,
        ),
        ("anthropic", SSE, vec![r#"data: {"type":"ping"}"#, START, overloaded], Before(Overloaded)),
        ("anthropic", SSE, vec![START, DELTA, overloaded], After(Overloaded)),
        ("openai", SSE, vec![CREATED, OUTPUT, completed], Whole),
        ("openai", SSE, vec![CREATED, failed], Before(ContextOverflow)),
        (
            "openai",
            SSE,
            vec![CREATED, r#"data: {"type":"error","code":"insufficient_quota"}"#],
            Before(QuotaExhausted),
        ),
        ("openai", SSE, vec![CREATED, OUTPUT], After(Unreachable)),
        ("anthropic", SSE, vec![START, THINKING, overloaded], Before(Overloaded)),
        (
            "anthropic",
            SSE,
            vec![
                START,
                DELTA,
                r#"data: {"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"input_tokens":0,"output_tokens":4}}"#,
            ],
            Whole,
        ),
        (
            "openrouter",
            SSE,
            vec![
                r#"data: {"choices":[{"delta":{"images":[{"image_url":{"url":"data:"}}]}}]}"#,
                STOP,
                CHAT_USAGE,
            ],
            Whole,
        ),
        ("gemini", SSE, vec![gemini, gemini_end], Whole),
        (
            "gemini",
            SSE,
            vec![gemini, r#"data: {"error":{"code":503,"status":"UNAVAILABLE"}}"#],
            After(Overloaded),
        ),
        ("ollama", NDJSON, vec![ollama, ollama_end], Whole),
        ("ollama", NDJSON, vec![ollama, r#"{"error":"the runner died"}"#], After(ServerError)),
    ]
}

async fn respond(
    layer: &InspectLayer,
    media: &'static str,
    chunks: impl Stream<Item = Bytes> + Send + 'static,
) -> Result<Response<Body>, Failure> {
    let body = StreamBody::new(chunks.map(|chunk| Ok::<_, Failure>(Frame::data(chunk))));
    let response = Response::builder().header("content-type", media).body(Body::new(body));
    let slot = std::sync::Arc::new(std::sync::Mutex::new(response.ok()));
    let transport = service_fn(move |_| {
        std::future::ready(slot.lock().expect("no panic").take().ok_or("called twice"))
    });
    layer.layer(transport).oneshot(Request::new(Replay::default())).await
}

/// How a live stream of these chunks ends, and the bytes that the caller saw.
pub(crate) async fn watch(
    provider: &str,
    media: &'static str,
    chunks: Vec<Bytes>,
) -> (End, Vec<u8>) {
    let layer = InspectLayer::new(dialect(provider));
    let mut body = match respond(&layer, media, stream::iter(chunks)).await {
        Ok(response) => response.into_body(),
        Err(failure) => return (End::Before(failure.kind()), Vec::new()),
    };
    let mut seen = Vec::new();
    while let Some(frame) = body.frame().await {
        match frame {
            Ok(frame) => seen.extend(frame.into_data().unwrap_or_default()),
            Err(failure) => return (End::After(failure.kind()), seen),
        }
    }
    (End::Whole, seen)
}

fn joined(media: &str, events: &[&str], newline: &str) -> Bytes {
    let end = if media == SSE { "\n\n" } else { "\n" };
    (events.join(end) + end).replace('\n', newline).into()
}

#[tokio::test]
async fn the_verdict_is_the_same_wherever_the_bytes_are_split() {
    for (provider, media, events, expected) in cases() {
        for bytes in ["\n", "\r\n", "\r"].map(|newline| joined(media, &events, newline)) {
            let halves = (0..=bytes.len()).map(|at| vec![bytes.slice(..at), bytes.slice(at..)]);
            let single_bytes = (0..bytes.len()).map(|at| bytes.slice(at..=at)).collect();
            for chunks in halves.chain([single_bytes]) {
                let (end, seen) = watch(provider, media, chunks).await;
                assert_eq!(end, expected, "{bytes:?}");
                assert!(bytes.starts_with(&seen));
                assert!(end != End::Whole || seen.trim_ascii() == bytes.trim_ascii());
            }
        }
    }
}

#[tokio::test]
async fn a_stream_cut_before_its_finish_reason_never_succeeds() {
    let bytes = joined(SSE, &[ROLE, TEXT, STOP], "\n");
    for length in 0..bytes.len() - 2 {
        assert_ne!(
            watch("openai", SSE, vec![bytes.slice(..length)]).await.0,
            End::Whole,
            "{length}"
        );
    }
}

#[tokio::test]
async fn whole_streams_report_their_last_running_totals() {
    for (provider, media, events, _) in cases().into_iter().filter(|case| case.3 == End::Whole) {
        let layer = InspectLayer::new(dialect(provider)).hold(Hold::Whole);
        let response =
            respond(&layer, media, stream::iter([joined(media, &events, "\n")])).await.unwrap();
        let report = response.extensions().get::<Report>().unwrap();
        assert_eq!((report.usage(), report.flaw()), (Some(Usage::new(9, 4)), None), "{provider}");
    }
}

/// One event each second, for ever after the last.
fn ticking(
    events: &'static [&'static str],
    then: Option<&'static str>,
) -> impl Stream<Item = Bytes> {
    let events = stream::iter(events.iter().copied().chain(then.into_iter().cycle()));
    let events = events.then(async |event| {
        sleep(Duration::from_secs(1)).await;
        joined(SSE, &[event], "\n")
    });
    events.chain(stream::pending())
}

#[tokio::test(start_paused = true)]
async fn pings_do_not_put_off_the_first_token_timeout() {
    let layer = InspectLayer::new(Dialect::openai()).first_token_timeout(Duration::from_secs(20));
    let start = Instant::now();
    let failure = respond(&layer, SSE, ticking(&[ROLE], Some(": ping"))).await.unwrap_err();
    assert_eq!((failure.kind(), start.elapsed().as_secs()), (Kind::Timeout, 20));
}

#[tokio::test(start_paused = true)]
async fn the_idle_timeout_counts_from_the_latest_event() {
    let layer = InspectLayer::new(Dialect::openai()).idle_timeout(Duration::from_secs(2));
    let start = Instant::now();
    let response = respond(&layer, SSE, ticking(&[TEXT; 5], None)).await.unwrap();
    let failure = response.into_body().bytes().await.unwrap_err();
    assert_eq!((failure.kind(), start.elapsed().as_secs()), (Kind::Timeout, 7));
}

#[tokio::test(start_paused = true)]
async fn hidden_reasoning_ends_the_wait_for_a_first_token_and_may_be_silent() {
    let details =
        r#"data: {"choices":[{"delta":{"reasoning_details":[{"type":"reasoning.encrypted"}]}}]}"#;
    let item = r#"data: {"type":"response.output_item.added","item":{"type":"reasoning"}}"#;
    for (sign, content) in [(THINKING, DELTA), (details, TEXT), (item, OUTPUT)] {
        for (silence, answers) in [(200, true), (400, false)] {
            let late = stream::once(async move {
                sleep(Duration::from_secs(silence)).await;
                joined(SSE, &[content], "\n")
            });
            let events =
                stream::iter([joined(SSE, &[sign], "\n")]).chain(late).chain(stream::pending());
            let layer = InspectLayer::new(Dialect::compatible())
                .first_token_timeout(Duration::from_secs(20));
            let events = std::sync::Mutex::new(Some(events));
            let attempt =
                service_fn(|()| respond(&layer, SSE, events.lock().unwrap().take().unwrap()));
            let start = Instant::now();
            let result = tower_belay::TimeoutLayer::new(Duration::from_secs(30))
                .layer(attempt)
                .oneshot(())
                .await;
            assert_eq!((result.is_ok(), start.elapsed().as_secs()), (answers, silence.min(300)));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn keep_alives_do_not_keep_a_stream_without_content_for_ever() {
    for ping in [": ping", r#"data: {"type":"ping"}"#, r#"data: {"choices":[{"delta":{}}]}"#] {
        for hold in [Hold::Live, Hold::Whole] {
            let (layer, start) = (InspectLayer::new(Dialect::openai()).hold(hold), Instant::now());
            let read = async {
                respond(&layer, SSE, ticking(&[TEXT; 3], Some(ping)))
                    .await?
                    .into_body()
                    .bytes()
                    .await
            };
            assert_eq!(
                (read.await.unwrap_err().kind(), start.elapsed().as_secs()),
                (Kind::Timeout, 303)
            );
        }
    }
}
