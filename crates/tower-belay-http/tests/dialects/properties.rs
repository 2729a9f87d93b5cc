use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;
use tower_belay::Category;

use crate::streams::{SSE, watch};
use crate::*;

/// Words that the tables look for, so that arbitrary JSON gets past the first check.
const KEYS: &[&str] = &[
    "error",
    "code",
    "message",
    "type",
    "status",
    "details",
    "metadata",
    "raw",
    "headers",
    "choices",
    "delta",
    "content",
    "finish_reason",
    "usage",
    "prompt_tokens",
    "input_tokens",
    "response",
    "retry_after",
    "retryDelay",
    "done",
    "model",
    "candidates",
    "ok",
    "errcode",
    "errors",
];
const HEADERS: &[&str] = &[
    "retry-after",
    "retry-after-ms",
    "date",
    "content-type",
    "x-should-retry",
    "x-amzn-errortype",
    "x-ratelimit-remaining",
    "x-ratelimit-reset",
    "x-amzn-bedrock-input-token-count",
];

fn word() -> impl Strategy<Value = String> {
    prop_oneof![
        "(try again in )?[0-9.]{1,30}(ms|s|h|y| seconds)?",
        "0|error|stop|text/event-stream",
        "[ -~]{0,12}"
    ]
}

fn json() -> impl Strategy<Value = String> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        (0..600).prop_map(Value::from),
        word().prop_map(Value::from),
        ".{0,8}".prop_map(Value::from),
    ];
    let tree = leaf.prop_recursive(4, 24, 4, |inner| {
        let fields = prop::collection::vec((select(KEYS), inner.clone()), 0..4);
        prop_oneof![1 => prop::collection::vec(inner, 0..3).prop_map(Value::from), 3 => fields.prop_map(Value::from_iter)]
    });
    tree.prop_map(|value| value.to_string())
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_dialect_takes_any_response(
        status in prop_oneof![Just(200u16), Just(429), 100..1000u16],
        headers in prop::collection::vec((select(HEADERS), word()), 0..5),
        body in prop_oneof![json().prop_map(Vec::from), any::<Vec<u8>>()],
    ) {
        let response = headers.iter().fold(Response::builder(), |it, (name, value)| it.header(*name, value));
        let response = response.status(status).body(Bytes::from(body)).unwrap();
        for name in Dialect::NAMES {
            match dialect(name).read(&response) {
                Ok(_) => prop_assert!(status < 400),
                Err(failure) => {
                    prop_assert!(failure.retry_after().is_none() || failure.category() == Category::Transient);
                    prop_assert!(!failure.to_string().contains(char::is_control));
                }
            }
        }
    }

    #[test]
    fn any_stream_gets_one_verdict_however_it_is_split(
        provider in select(Dialect::NAMES),
        events in prop::collection::vec(("data: |error:|event: error\ndata:|:", json(), "\n\n|\r\n\r\n|\n|\r"), 0..5),
        cuts in prop::collection::vec(any::<Index>(), 1..6),
    ) {
        let bytes = Bytes::from(events.iter().map(|(a, b, c)| format!("{a}{b}{c}")).collect::<String>());
        let mut cuts: Vec<_> = cuts.iter().map(|cut| cut.index(bytes.len() + 1)).chain([0, bytes.len()]).collect();
        cuts.sort_unstable();
        let chunks = cuts.windows(2).map(|pair| bytes.slice(pair[0]..pair[1])).collect();

        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let [split, whole] = [chunks, vec![bytes]].map(|it| runtime.block_on(watch(provider, SSE, it)).0);
        prop_assert_eq!(split, whole);
    }
}
