//! Shared by the unit tests.

use proptest::test_runner::{Config, RngSeed};

pub(crate) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(0xBE1A), failure_persistence: None, ..Config::default() }
}

/// Stands in for `crate::sync` in source that is compiled a second time for loom.
pub(crate) mod loom_sync {
    pub(crate) use loom::sync::Mutex;
    pub(crate) use loom::sync::atomic::AtomicU64;
}
