//! Shared by the unit tests.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;

pub(crate) fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0xBE1A),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Any JSON whose objects have these keys.
pub(crate) fn any_json(keys: &'static [&'static str]) -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (0..5_000u64).prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        "[ a\"\\\\\n\u{1}é😀]{0,70}".prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 48, 5, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
            prop::collection::vec((prop::sample::select(keys), inner), 0..5)
                .prop_map(Value::from_iter),
        ]
    })
}

#[cfg(feature = "translate")]
pub(crate) use self::streams::{assemble, sse};

#[cfg(feature = "translate")]
mod streams;
