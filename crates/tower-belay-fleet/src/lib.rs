//! Lets many processes share what one has learned, and one budget.
//!
//! Going from one process to a fleet changes the set-up lines, and nothing in the stack:
//!
//! ```no_run
//! use tower_belay::{Effect, Run, Stack};
//! use tower_belay_fleet::{Fleet, Period};
//!
//! # async fn set_up() -> Result<(), Box<dyn std::error::Error>> {
//! let fleet = Fleet::builder("redis://127.0.0.1").connect().await?;
//!
//! let model = Stack::<String, String>::llm(Effect::Repeatable).named("gpt");
//! fleet.share(&model.breaker());
//!
//! let today = fleet.budget("acme", Period::Day).max_tokens(5_000_000).build()?;
//! let run = Run::agent().within(&today).build()?;
//!
//! fleet.shutdown().await; // gives back what was leased and not spent
//! # Ok(()) }
//! ```
//!
//! One process with no Redis can keep its budgets in a file: see [`LocalBudgets`].
//!
//! The `checkpoint` feature adds [`Fleet::store`], for checkpoints on Redis, and `postgres` adds
//! [`PostgresStore`].

// Each module imports only from those above it in this list.
mod error;
mod files;
mod link;
mod period;

mod node;

mod advice;
mod book;
mod leases;
mod notes;
mod rates;
#[cfg(feature = "checkpoint")]
mod store;

mod budget;

mod fleet;
mod local;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use budget::BudgetBuilder;
pub use error::ConnectError;
pub use fleet::{Fleet, FleetBuilder};
pub use local::LocalBudgets;
pub use notes::Notes;
pub use period::Period;
#[cfg(feature = "postgres")]
pub use store::postgres::PostgresStore;
#[cfg(feature = "checkpoint")]
pub use store::redis::RedisStore;

/// Our locks guard state that is valid between any two statements, so poisoning means nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
