//! Tower layers that keep AI agents alive when tools and models fail.
//!
//! A call ends in a labelled answer or a [`Failure`] that explains itself, with no repeated side
//! effect, no overspend and no retry storm. Each protection is a [`Layer`](tower::Layer) that works
//! alone, on your own request and response types:
//!
//! ```
//! use std::time::Duration;
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_belay::{BreakerLayer, Effect, Failure, RetryLayer, TimeoutLayer};
//!
//! async fn read_page(number: u32) -> std::io::Result<String> {
//!     Ok(format!("page {number}"))
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Failure> {
//! let ocr = ServiceBuilder::new()
//!     .layer(RetryLayer::new(Effect::Repeatable))
//!     .layer(BreakerLayer::new("ocr"))
//!     .layer(TimeoutLayer::new(Duration::from_secs(10)))
//!     .service_fn(read_page);
//!
//! assert_eq!(ocr.oneshot(7).await?, "page 7");
//! # Ok(()) }
//! ```
//!
//! The layers, outermost first. The [standard stack](stack) puts all but the first two in this order.
//!
//! | Layer | Job |
//! |---|---|
//! | [`budget`] | limits a [`Run`]'s calls, failures in a row and time |
//! | [`fallback`] | tries other backends when one fails or is slow, then a default, and labels the answer |
//! | [`repair`] | asks again after unusable output |
//! | [`retry`] | tries again with jitter, where the [`Effect`] makes it safe |
//! | [`balance`] | shares calls between equal backends |
//! | [`admission`] | keeps under a backend's limits on concurrency, requests and tokens |
//! | [`breaker`] | stops calling a backend that keeps failing |
//! | [`spend`] | reserves and settles tokens and money for each attempt |
//! | [`timeout`] | bounds an attempt |
//! | [`classify`] | gives errors, and bad responses, a [`Kind`] |
//!
//! All time comes from tokio, so tests can run on its paused clock.

#[macro_use]
mod macros;

// Each module imports only from the groups above its own, and no layer from another.
mod keyed;
mod setting;
#[cfg(test)]
mod testing;
mod util;

mod failure;

mod call;

mod health;

pub mod admission;
pub mod balance;
pub mod breaker;
pub mod budget;
pub mod classify;
pub mod fallback;
pub mod repair;
pub mod retry;
pub mod spend;
pub mod timeout;

pub mod stack;

#[cfg(feature = "json")]
pub mod json;
#[cfg(feature = "process")]
pub mod process;

/// The primitives that loom replaces when it compiles the breaker and the ledger a second time.
mod sync {
    pub(crate) use std::sync::Mutex;
    pub(crate) use std::sync::atomic::AtomicU64;
}

pub use admission::{AdmissionLayer, AdmissionPolicy};
pub use balance::BalanceLayer;
pub use breaker::{BreakerLayer, BreakerPolicy};
pub use budget::{Budget, BudgetLayer, Limit, Limits};
pub use call::{
    Attempt, Attempts, Effect, EffectOf, Ending, Events, Run, Scope, Settlement, deduplicated,
    event,
};
pub use classify::{Classifier, ClassifyLayer};
pub use failure::{Category, Delivery, Failure, Kind, Kinds, Price, Speed, Stop, Usage};
pub use fallback::{Backend, FallbackLayer, Hedge, Outcome, Provenance, Quality, Role};
pub use repair::RepairLayer;
pub use retry::{RetryLayer, RetryPolicy};
pub use setting::InvalidSetting;
pub use spend::{Meter, SpendLayer};
pub use stack::Stack;
pub use timeout::TimeoutLayer;
