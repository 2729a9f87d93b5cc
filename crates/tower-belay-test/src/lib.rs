//! Backends that fail on purpose, for testing an agent and the layers around it.
//!
//! - [`Script`] is a `Service` that follows a list of [`Step`]s. Use it on tokio's paused clock.
//! - [`Provider`] is a real HTTP server on loopback that sends the [`Reply`]s you choose, or
//!   misbehaves on a seeded plan of [`Faults`].
//! - With the feature `agent`, `crash_at_every_write` finds the effects that an agent would repeat.
//!
//! ```
//! use tower::{Layer, ServiceExt};
//! use tower_belay::{Effect, Kind, RetryLayer};
//! use tower_belay_test::{Script, Step};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() {
//! let backend = Script::new([Step::fail(Kind::Overloaded), Step::ok("found")]);
//! let search = RetryLayer::new(Effect::Repeatable).layer(backend.clone());
//!
//! assert_eq!(search.oneshot("query").await.unwrap(), "found");
//! assert_eq!(backend.calls(), 2);
//! # }
//! ```

mod chat;
#[cfg(feature = "agent")]
mod crashes;
mod faults;
mod provider;
mod reply;
mod script;

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(feature = "agent")]
pub use crashes::{CrashReport, CrashingStore, Effects, crash_at_every_write};
pub use faults::Faults;
pub use provider::Provider;
pub use reply::Reply;
pub use script::{Script, Step};

/// A scripted panic must not spoil the records that the test reads next.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives each of `items` in turn, and then the last for ever.
fn in_turn<T: Clone>(mut items: VecDeque<T>) -> impl FnMut() -> T {
    let last = items.pop_back().expect("a script needs at least one entry");
    move || items.pop_front().unwrap_or_else(|| last.clone())
}
