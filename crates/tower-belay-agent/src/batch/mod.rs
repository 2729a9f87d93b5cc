//! Works through many items, survives outages and crashes, and accounts for each.
//!
//! ```
//! use futures_util::stream;
//! use tower_belay::{Effect, Failure, Outcome};
//! use tower_belay_agent::Batch;
//!
//! async fn count_words(text: &str) -> Result<Outcome<usize>, Failure> {
//!     Ok(text.split_whitespace().count().into())
//! }
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower::BoxError> {
//! let inputs = stream::iter([("a.txt", "one two"), ("b.txt", "three")]);
//! let report = Batch::new(Effect::Repeatable).concurrency(8).run(inputs, count_words).await?;
//!
//! assert_eq!(report.to_string(), "2 in all: 2 succeeded, 0 degraded, 0 failed");
//! assert_eq!(report.items[0].value(), Some(&2));
//! # Ok(()) }
//! ```
//!
//! An item that meets a passing fault or an open breaker waits, and gets a further pass. When five
//! or more are failing with no success between, that is an outage: up to 1,000 items wait, and one
//! at a time goes to see whether it is over.

mod driver;
#[cfg(feature = "files")]
mod files;
mod limits;
mod mending;
mod pace;
mod pass;
mod report;
mod waiting;

use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tower_belay::{EffectOf, Failure, InvalidSetting, Outcome};

use self::driver::Driver;
#[cfg(feature = "files")]
pub use self::files::{TextFile, read_text};
pub use self::report::{BatchReport, Counts, Item, Stopped};
use crate::checkpoint::Checkpoint;

/// A batch's settings. See the [module documentation](self).
#[must_use]
pub struct Batch<'a, I, T> {
    effect: EffectOf<I>,
    concurrency: usize,
    further_passes: u32,
    patience: Duration,
    checkpoint: Option<Checkpoint>,
    finishes: bool,
    keeps_items: bool,
    stop: Option<BoxFuture<'a, ()>>,
    on_progress: Box<dyn FnMut(Progress<'_, T>) + Send + 'a>,
}

impl<I, T> std::fmt::Debug for Batch<'_, I, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Batch").field("concurrency", &self.concurrency).finish_non_exhaustive()
    }
}

/// Given to [`Batch::on_progress`] when an item ends or starts to wait.
#[derive(Debug)]
#[non_exhaustive]
pub struct Progress<'a, T> {
    /// The item that has just ended. Each input is here exactly once.
    pub ended: Option<&'a Item<T>>,
    /// The items that have ended so far.
    pub counts: Counts,
    /// How many are waiting for a further pass.
    pub waiting: usize,
}

impl<'a, I: Clone + Serialize, T: Serialize + DeserializeOwned> Batch<'a, I, T> {
    /// `effect` says what it means to do a whole item again, in a further pass or after a crash.
    /// It is an [`Effect`](tower_belay::Effect), or a function from the input to one.
    ///
    /// An item's failure is read as saying whether its effect happened. So a *once* item must have
    /// one effect, as its last call; make earlier ones [steps](Checkpoint::step) of their own.
    pub fn new(effect: impl Into<EffectOf<I>>) -> Self {
        Self {
            effect: effect.into(),
            concurrency: 4,
            further_passes: 1,
            patience: Duration::from_secs(5 * 60),
            checkpoint: None,
            finishes: true,
            keeps_items: true,
            stop: None,
            on_progress: Box::new(|_| {}),
        }
    }

    /// How many items to work on at once. Default: 4.
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency, ..self }
    }

    /// How many more times to try an item after a passing fault. Tries during an outage, and those
    /// that a breaker turns away, are not counted. With 0, nothing waits. Default: 1.
    pub fn further_passes(self, further_passes: u32) -> Self {
        Self { further_passes, ..self }
    }

    /// The longest that an item waits for an outage to end, after its stack has given up. Until
    /// something has been answered it is at most 45 s, as the cause is then more likely a wrong
    /// address. Default: 5 minutes.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience: patience.min(Duration::from_secs(365 * 86_400)), ..self }
    }

    /// Makes each item a step, named by its id, which must be unique. The run is marked as finished if the report
    /// [is](BatchReport::is_finished).
    pub fn checkpoint(self, checkpoint: &Checkpoint) -> Self {
        Self { checkpoint: Some(checkpoint.clone()), ..self }
    }

    /// Leaves [`Checkpoint::finish`] to you, for when more steps follow or the report must be
    /// delivered first.
    pub fn leave_unfinished(self) -> Self {
        Self { finishes: false, ..self }
    }

    /// Keeps items out of the report, so that memory does not grow with the batch. Take them from
    /// [`on_progress`](Self::on_progress).
    pub fn forget_items(self) -> Self {
        Self { keeps_items: false, ..self }
    }

    /// Stops when `signal` finishes, as `tokio::signal::ctrl_c()` does. Items in flight get 5 s.
    pub fn stop_on(self, signal: impl Future + Send + 'a) -> Self {
        Self { stop: Some(Box::pin(signal.map(drop))), ..self }
    }

    /// Calls `listener` as the batch goes.
    pub fn on_progress(self, listener: impl FnMut(Progress<'_, T>) + Send + 'a) -> Self {
        Self { on_progress: Box::new(listener), ..self }
    }

    /// Does `work` on each input, which comes with an id. Items start in order, in this task and
    /// in its [`Run`](tower_belay::Run), which should have no limit on failures in a row.
    ///
    /// A panic fails only its own item. After a stop, the rest of a finite input is read and
    /// reported as skipped, unless it keeps the batch waiting for more than 5 s.
    pub async fn run<F: Future<Output = Result<Outcome<T>, Failure>>>(
        self,
        inputs: impl Stream<Item = (impl ToString, I)>,
        work: impl Fn(I) -> F,
    ) -> Result<BatchReport<T>, InvalidSetting> {
        if self.concurrency == 0 {
            return Err(InvalidSetting::new("concurrency", "must be at least 1"));
        }
        Ok(Driver::new(self).drive(inputs.map(|(id, input)| (id.to_string(), input)), work).await)
    }
}
