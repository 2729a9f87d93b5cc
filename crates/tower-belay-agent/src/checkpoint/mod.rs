//! Journals a run's steps, so that a restart does not pay twice for finished work.
//!
//! ```
//! use tower_belay::{Effect, Run};
//! use tower_belay_agent::checkpoint::{Checkpoint, SqliteStore};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower::BoxError> {
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("agent.db");
//! let run = Run::builder().max_tokens(100_000).build()?;
//! let checkpoint = Checkpoint::open(SqliteStore::open(path).await?, "report", &run).await?;
//!
//! let topic = "glaciers";
//! let draft = async { Ok(format!("All about {topic}").into()) };
//! let draft: String = checkpoint.step("draft", topic, Effect::Repeatable, draft).await?.value;
//! checkpoint.step("send", &draft, Effect::Once, async { Ok(().into()) }).await?;
//! checkpoint.finish().await?;
//! # Ok(()) }
//! ```
//!
//! | On resuming, a step that | Is |
//! |---|---|
//! | was answered, and has the same input | skipped |
//! | was answered, had a `Once` effect, and has a changed input | an error, until you order a [redo](Checkpoint::redo) |
//! | has a changed input, failed, or ended in a default | done again |
//! | was cut off, and is `Repeatable` | done again |
//! | was cut off, and is `Keyed` | done again, with [its first key](Checkpoint::key) |
//! | may have run, and is `Once` | in doubt, until you [resolve](Checkpoint::resolve) it |

mod approval;
mod conformance;
mod doubt;
mod enclosing;
mod error;
mod failover;
mod finish;
mod history;
mod journal;
mod letdowns;
mod look_up;
mod memory;
mod open;
mod premises;
#[cfg(feature = "runner")]
pub(crate) mod queue;
mod readback;
mod record;
mod reservations;
mod runs;
mod spending;
#[cfg(feature = "sqlite")]
mod sqlite;
mod step;
mod store;
mod trail;
#[cfg(feature = "runner")]
pub(crate) mod waits;

use std::collections::HashSet;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tower_belay::{Effect, Events, Failure, InvalidSetting, Limit, Outcome, Run};

pub use self::approval::{Approval, awaiting_approval};
pub(crate) use self::approval::{Decision, EXPIRED, Verdict, question_name};
pub use self::conformance::conformance;
pub(crate) use self::doubt::{in_doubt_after_effects, in_doubt_if_once};
pub(crate) use self::enclosing::{EarlierEffect, Enclosing};
use self::error::unsuitable;
pub use self::error::{CheckpointError, StepError};
use self::failover::{Memory, Seen};
pub(crate) use self::history::{History, family_of, inside};
use self::journal::Journal;
pub(crate) use self::letdowns::Letdowns;
pub(crate) use self::look_up::{Lookup, fingerprint, replay_failure};
pub use self::memory::MemoryStore;
use self::premises::Reading;
pub(crate) use self::premises::{is_replayed, replayed};
#[cfg(feature = "runner")]
pub(crate) use self::record::{APPROVAL, TURN};
pub(crate) use self::record::{EFFECT, EffectOrigin, Origin, Spent, is_effect};
use self::record::{Header, Record, State};
pub use self::runs::{RunInfo, StepInfo, delete, delete_unless_in_doubt, inspect, list};
pub(crate) use self::spending::Observed;
use self::spending::{Earlier, Spending};
#[cfg(feature = "sqlite")]
pub use self::sqlite::SqliteStore;
pub(crate) use self::step::{Ending, Step};
pub use self::store::{Key, Ownership, Pending, Row, Store, Write};
pub(crate) use self::trail::Change;
use self::trail::Trail;
use crate::Status;
use crate::status::causes;
use crate::util::{lock, opaque_debug};

/// How soon to look again at a step that somebody else is doing.
pub(crate) const WHILE_TAKEN: Duration = Duration::from_millis(250);
const SAVE_TIME_EVERY: Duration = Duration::from_millis(500);
const NO_LEASE_AND_DURABLE: (Duration, bool) = (Duration::ZERO, true);

/// One run's journal. See the [module documentation](self). Clones share it.
#[derive(Clone)]
pub struct Checkpoint(Arc<Shared>, Events);

opaque_debug!(Checkpoint);

struct Shared {
    journal: Journal,
    /// Only an owner restores and records spending.
    spending: Option<Spending>,
    /// Only for a store that can fail over.
    memory: Option<Memory>,
    /// A worker reads it when a toolbox first takes a turn.
    history: tokio::sync::OnceCell<Mutex<History>>,
    trail: Mutex<Trail>,
    /// A step that it has seen has an effect, or has made a call with one.
    has_effects: AtomicBool,
    /// Whether it had any when it was opened.
    resumes_effects: bool,
    lease: Option<Duration>,
    active: Mutex<HashSet<String>>,
    /// Marks the rows that this checkpoint has written.
    writer: u32,
    _ownership: Option<Ownership>,
}

impl Shared {
    fn new(journal: Journal, header: Header, writer: u32) -> Self {
        let memory = journal.store.can_fail_over().then(|| Memory::new(header));
        let (spending, history, trail, lease, active, _ownership) = Default::default();
        let has_effects = AtomicBool::new(false);
        Self {
            journal,
            spending,
            memory,
            history,
            trail,
            has_effects,
            resumes_effects: false,
            lease,
            active,
            writer,
            _ownership,
        }
    }

    fn note_effect(&self, record: &Record) {
        self.has_effects.fetch_or(record.has_effect == Some(true), Relaxed);
    }

    fn has_deadline(&self) -> bool {
        self.spending.as_ref().is_some_and(|it| it.run.deadline().is_some())
    }

    fn is_owner(&self) -> bool {
        self.lease.is_none()
    }
}

impl Checkpoint {
    /// Takes sole ownership of the run called `name`, until this value and its clones are dropped.
    ///
    /// An unfinished run resumes, and what it had spent is restored to `run`, with its time and its
    /// loops. A finished one starts afresh. What an attempt inside a step had reserved when the process
    /// died counts as spent. If the store loses the lock and another process opens the run, this
    /// checkpoint fails with [`Busy`](CheckpointError::Busy) before its next effect.
    pub async fn open(store: impl Store, name: &str, run: &Run) -> Result<Self, CheckpointError> {
        journal::check_name(name)?;
        let ownership = store.own(name).await?;
        Self::open_owned(store, name, run, ownership).await
    }

    pub(crate) async fn open_owned(
        store: impl Store,
        name: &str,
        run: &Run,
        ownership: Ownership,
    ) -> Result<Self, CheckpointError> {
        let (journal, writer) = (Journal::new(store, name)?, rand::random());
        let header = journal.take_over(writer).await?;
        let mut shared = Shared::new(journal, header.clone(), writer);
        let (mut history, mut earlier) = (History::default(), Earlier::default());
        let visit = |row: &Row, record| {
            // These must know what the store held before it could go back.
            shared
                .memory
                .iter()
                .for_each(|it| _ = it.note(&row.step, row.version, &record, Seen::Read));
            shared.note_effect(&record);
            history.read(&row.step, &record);
            earlier.read(record);
        };
        shared.journal.each(visit).await?;
        shared.resumes_effects = shared.has_effects.load(Relaxed);
        shared.spending = Some(Spending::restore(run, name, &header, earlier));
        (shared.history, shared._ownership) = (Mutex::new(history).into(), Some(ownership));
        let checkpoint = Self(Arc::new(shared), Events::new());
        checkpoint.list_in(run);
        Ok(checkpoint)
    }

    /// Shares the run called `name` with other workers.
    ///
    /// Each step is claimed for `lease`, which is renewed while it runs. A silent worker's steps are
    /// then taken over, and its late writes are refused. A shared run never starts afresh, as a
    /// late worker would repeat it, so give each batch a name of its own.
    pub async fn join(
        store: impl Store,
        name: &str,
        lease: Duration,
    ) -> Result<Self, CheckpointError> {
        if !(Duration::from_millis(100)..=Duration::from_secs(86_400)).contains(&lease) {
            let invalid = InvalidSetting::new("lease", "must be from 100 ms to a day");
            return Err(unsuitable(invalid.to_string()));
        }
        let journal = Journal::new(store, name)?;
        let (_, header) = journal.begin(Header::new()).await?;
        let shared = Shared { lease: Some(lease), ..Shared::new(journal, header, rand::random()) };
        Ok(Self(Arc::new(shared), Events::new()))
    }

    /// Says where to report a step that turns out to be in doubt, as after a crash.
    #[must_use]
    pub fn events(self, events: Events) -> Self {
        Self(self.0, events)
    }

    /// Gives the saved answer of the step called `name`, or does `work` and saves how it ended.
    ///
    /// `input` is everything that the answer depends on. Only a digest of its JSON is kept. For work
    /// that goes through no fallback, end with `Ok(value.into())`. A result that its JSON would not give
    /// back is an error, and if the step has had an effect, it is not done again.
    pub fn step<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        input: &(impl Serialize + ?Sized),
        effect: Effect,
        work: impl Future<Output = Result<Outcome<T>, Failure>>,
    ) -> impl Future<Output = Result<Outcome<T>, StepError>> {
        // An `async fn` would hold several copies of `work`, and nested steps would fill the stack.
        self.boxed_step(name, input, effect, Box::pin(work))
    }

    async fn boxed_step<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        input: &(impl Serialize + ?Sized),
        effect: Effect,
        work: Pin<Box<impl Future<Output = Ending<T>>>>,
    ) -> Result<Outcome<T>, StepError> {
        let (input, mut work, mut is_redone) = (fingerprint(input)?, Some(work), false);
        loop {
            let ending = match self.look_up(name, input.clone(), effect.clone()).await? {
                Lookup::Ended(ending) => {
                    let is_answered = Status::of(&ending).is_answered();
                    replay_failure(causes(&ending).pop().filter(|_| !is_answered)).await;
                    Some(ending)
                }
                Lookup::Taken => None,
                Lookup::Due(_) if work.is_none() => {
                    return Err(unsuitable(format!(
                        "another worker took {name:?} over, and failed"
                    ))
                    .into());
                }
                Lookup::Due(_) if self.is_past_deadline().await => Some(Err(Limit::Time.reached())),
                Lookup::Due(mut step) => {
                    step.may_be_premise = true;
                    is_redone = step.earlier.is_some();
                    self.with_trail(|it| it.begin(step.has_new_input()));
                    let reading = Reading::begin(self, name, &input, &effect);
                    let ending =
                        step.perform(async { work.take().expect("just checked").await }).await;
                    reading.end();
                    ending?
                }
            };
            if let Some(ending) = ending {
                let result = ending.as_ref().ok().and_then(|it| fingerprint(&it.value).ok());
                self.with_trail(|it| it.add(name, result.unwrap_or_default(), is_redone));
                self.0.history.get().iter().for_each(|it| lock(it).note_passed(name));
                self.note_passed(name);
                self.with_letdowns(|it| it.step_ended(name, &ending));
                return Ok(ending?);
            }
            tokio::time::sleep(WHILE_TAKEN).await;
        }
    }

    /// Inside the work of a keyed step, the key that the step had when it first began.
    pub fn key() -> Option<Arc<str>> {
        Enclosing::current()?.key.clone()
    }

    /// The steps that may have taken effect, and are waiting to be [resolved](Self::resolve).
    pub async fn in_doubt(&self) -> Result<Vec<String>, CheckpointError> {
        self.0.check_for_losses().await?;
        let mut steps = Vec::new();
        let visit = |row: &Row, record| {
            steps.extend(self.is_in_doubt(row, &record).then(|| record.doubt_name(&row.step)));
        };
        self.0.journal.each(visit).await?;
        Ok(steps)
    }

    /// Settles a step in doubt: with its result if it took effect, or with `None` to have it done.
    /// For a tool's effect, that also has the repeatable step around it done again. If it then ends in
    /// doubt once more, that doubt has a new name, such as `effect/refund/A17/0/try 2`.
    ///
    /// It also gives a result to a step whose own could not be saved.
    pub async fn resolve<T: Serialize>(
        &self,
        name: &str,
        result: Option<T>,
    ) -> Result<(), CheckpointError> {
        let state = match result.as_ref().map(serde_json::value::to_raw_value) {
            Some(Ok(value)) => State::Done { value, provenance: Outcome::from(()).provenance },
            Some(Err(error)) => return Err(unsuitable(format!("the result is not JSON: {error}"))),
            None => State::NotDone,
        };
        let step = record::step_of(name);
        let settle = |row: &Row, record: &mut Record| {
            let may = (record.is_unsettled() && !self.is_at_work(row))
                || record.unreadable.take().is_some();
            let is_current = record.doubt_name(step) == name;
            if is_effect(step) && result.is_none() {
                *record.times_undone.get_or_insert(0) += 1;
            }
            (record.state, record.told_in, record.is_mended) = (state.clone(), None, true);
            may && is_current
        };
        let is_settled = self.edit(step, settle).await?;
        if is_settled && result.is_none() {
            self.reopen_around(step).await?;
        }
        is_settled
            .then_some(())
            .ok_or_else(|| unsuitable(format!("the step {name:?} is not in doubt")))
    }

    /// Forgets the answer of the step called `name`, so that it is done again even if it is `Once`.
    pub async fn redo(&self, name: &str) -> Result<(), CheckpointError> {
        let forget = |_: &Row, record: &mut Record| {
            // The backend would take the first key for the first effect.
            (record.key, record.unreadable, record.is_redo) = (None, None, true);
            let before = std::mem::replace(&mut record.state, State::NotDone);
            std::mem::take(&mut record.premise_for) > 0 || matches!(before, State::Done { .. })
        };
        let is_forgotten = self.edit(name, forget).await?;
        is_forgotten
            .then_some(())
            .ok_or_else(|| unsuitable(format!("the step {name:?} has no answer to forget")))
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.journal.run
    }

    #[cfg(feature = "runner")]
    pub(crate) async fn check_for_losses(&self) -> Result<(), CheckpointError> {
        self.0.check_for_losses().await.map(drop)
    }

    /// Forgets the run's repeats and failures in a row, as when a user has said something new. The next step saves that.
    pub fn forget_loops(&self) {
        self.0.spending.iter().for_each(Spending::forget_loops);
    }

    /// Writes a step's result, whatever it held and however late it is.
    #[cfg(feature = "runner")]
    pub(crate) async fn save<T>(
        &self,
        name: &str,
        value: T,
        is_durable: bool,
    ) -> Result<(), CheckpointError>
    where
        T: Serialize + DeserializeOwned,
    {
        let busy = || CheckpointError::Busy(self.name().into());
        let mut step =
            self.take(name, String::new(), Effect::Repeatable).await?.ok_or_else(busy)?;
        step.record.is_precious = is_durable;
        step.perform(std::future::ready(Ok(value.into())))
            .await?
            .and_then(Result::ok)
            .map(drop)
            .ok_or_else(busy)
    }

    pub(crate) fn has_effects(&self) -> bool {
        self.0.has_effects.load(Relaxed) || self.has_toolbox_effects()
    }

    pub(crate) fn resumes_effects(&self) -> bool {
        self.0.resumes_effects
    }

    /// Does `work` in the checkpoint's run, and in any other that is in scope.
    pub(crate) async fn in_run<F: Future>(&self, work: F) -> F::Output {
        match &self.0.spending {
            Some(spending) => spending.run.scope(work).await,
            None => work.await,
        }
    }

    async fn is_past_deadline(&self) -> bool {
        let deadline = self.in_run(async { Run::current()?.deadline() }).await;
        deadline.is_some_and(|it| it <= tokio::time::Instant::now())
    }

    /// Rewrites a step's row if it has one, and `change` says so.
    async fn edit(
        &self,
        name: &str,
        change: impl Fn(&Row, &mut Record) -> bool,
    ) -> Result<bool, CheckpointError> {
        journal::check_name(name)?;
        loop {
            let Some(mut row) = self.0.get(name).await? else { return Ok(false) };
            let mut record: Record = record::decode(&row)?;
            if !change(&row, &mut record) {
                return Ok(false);
            }
            if self.0.put(name, &mut row.version, &record, NO_LEASE_AND_DURABLE).await? {
                self.0.remember(name, row.version, &record, Seen::Written).await?;
                return Ok(true);
            }
        }
    }

    fn is_in_doubt(&self, row: &Row, record: &Record) -> bool {
        !self.is_at_work(row) && record.is_in_doubt()
    }

    fn is_at_work(&self, row: &Row) -> bool {
        row.leased || lock(&self.0.active).contains(&row.step)
    }
}
