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
//! | was answered, is `Once`, and has a changed input | an error, until you order a [redo](Checkpoint::redo) |
//! | has a changed input, failed, or ended in a default | done again |
//! | was cut off, and is `Repeatable` | done again |
//! | was cut off, and is `Keyed` | done again, with [its first key](Checkpoint::key) |
//! | may have run, and is `Once` | in doubt, until you [resolve](Checkpoint::resolve) it |

mod approval;
mod conformance;
mod error;
mod journal;
mod record;
mod reservations;
mod runs;
#[cfg(feature = "sqlite")]
mod sqlite;
mod step;
mod store;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tower_belay::{Effect, Events, Failure, Outcome, Run};

pub(crate) use self::approval::Decision;
pub use self::approval::{Approval, awaiting_approval};
pub use self::conformance::conformance;
pub use self::error::{CheckpointError, StepError};
use self::journal::Journal;
pub(crate) use self::record::Spent;
use self::record::{Header, Record, State};
pub use self::runs::{RunInfo, StepInfo, delete, delete_unless_in_doubt, inspect, list};
#[cfg(feature = "sqlite")]
pub use self::sqlite::SqliteStore;
use self::step::unsuitable;
pub(crate) use self::step::{
    Ending, Lookup, Step, fingerprint, in_doubt_after_effects, in_doubt_if_once,
};
pub use self::store::{Key, Ownership, Pending, Row, Store, Write};
use crate::util::opaque_debug;

/// How soon to look again at a step that somebody else is doing.
pub(crate) const WHILE_TAKEN: Duration = Duration::from_millis(250);
const NO_LEASE_AND_DURABLE: (Duration, bool) = (Duration::ZERO, true);

/// One run's journal. See the [module documentation](self). Clones share it.
#[derive(Clone)]
pub struct Checkpoint(Arc<Shared>, Events);

opaque_debug!(Checkpoint);

struct Shared {
    journal: Journal,
    run: Option<Run>,
    /// How much of the run's spending is in the journal.
    recorded: Mutex<Spent>,
    lease: Option<Duration>,
    active: Mutex<HashSet<String>>,
    /// Marks the rows that this checkpoint has written.
    writer: u32,
    _ownership: Option<Ownership>,
}

impl Checkpoint {
    /// Takes sole ownership of the run called `name`, until this value and its clones are dropped.
    ///
    /// An unfinished run resumes, and what it had spent is restored to `run`. A finished one starts
    /// afresh. What an attempt inside a step had reserved when the process died counts as spent.
    pub async fn open(store: impl Store, name: &str, run: &Run) -> Result<Self, CheckpointError> {
        let journal = Journal::new(store, name)?;
        let ownership = journal.store.own(name).await?;
        if begin(&journal).await?.finished {
            journal.store.clear(name).await?;
            begin(&journal).await?;
        }
        let mut spent = Spent::default();
        journal.each(|_, record| spent.add(&record.share)).await?;
        spent.0.iter().for_each(|(what, amount)| run.budget().restore(*what, *amount));

        let (recorded, active) = (Mutex::new(Spent::of(run.budget())), Mutex::default());
        let (run, _ownership) = (Some(run.clone()), Some(ownership));
        Ok(Self(
            Arc::new(Shared {
                journal,
                run,
                recorded,
                lease: None,
                active,
                writer: rand::random(),
                _ownership,
            }),
            Events::new(),
        ))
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
            return Err(unsuitable("the lease must be from 100 ms to a day".into()));
        }
        let journal = Journal::new(store, name)?;
        begin(&journal).await?;
        let (recorded, active) = Default::default();
        let lease = Some(lease);
        Ok(Self(
            Arc::new(Shared {
                journal,
                run: None,
                recorded,
                lease,
                active,
                writer: rand::random(),
                _ownership: None,
            }),
            Events::new(),
        ))
    }

    /// Says where to report a step that turns out to be in doubt, as after a crash.
    #[must_use]
    pub fn events(self, events: Events) -> Self {
        Self(self.0, events)
    }

    /// Gives the saved answer of the step called `name`, or does `work` and saves how it ended.
    ///
    /// `input` is everything that the answer depends on. Only a digest of its JSON is kept. For work
    /// that goes through no fallback, end with `Ok(value.into())`.
    pub async fn step<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        input: &(impl Serialize + ?Sized),
        effect: Effect,
        work: impl Future<Output = Result<Outcome<T>, Failure>>,
    ) -> Result<Outcome<T>, StepError> {
        let (input, mut work) = (fingerprint(input)?, Some(work));
        loop {
            let ending = match self.look_up(name, input.clone(), effect.clone()).await? {
                Lookup::Ended(ending) => Some(ending),
                Lookup::Taken => None,
                Lookup::Due(_) if work.is_none() => {
                    return Err(unsuitable(format!(
                        "another worker took {name:?} over, and failed"
                    ))
                    .into());
                }
                Lookup::Due(step) => {
                    step.perform(async { work.take().expect("just checked").await }).await?
                }
            };
            match ending {
                Some(ending) => return Ok(ending?),
                None => tokio::time::sleep(WHILE_TAKEN).await,
            }
        }
    }

    /// Inside the work of a keyed step, the key that the step had when it first began.
    pub fn key() -> Option<Arc<str>> {
        step::KEY.try_with(Clone::clone).ok().flatten()
    }

    /// The steps that may have taken effect, and are waiting to be [resolved](Self::resolve).
    pub async fn in_doubt(&self) -> Result<Vec<String>, CheckpointError> {
        let mut steps = Vec::new();
        let visit = |row: &Row, record| {
            steps.extend(self.is_in_doubt(row, &record).then(|| row.step.clone()));
        };
        self.0.journal.each(visit).await?;
        Ok(steps)
    }

    /// Settles a step in doubt: with its result if it took effect, or with `None` to have it done.
    pub async fn resolve<T: Serialize>(
        &self,
        name: &str,
        result: Option<T>,
    ) -> Result<(), CheckpointError> {
        let not_in_doubt = || unsuitable(format!("the step {name:?} is not in doubt"));
        journal::check_name(name)?;
        let mut row = self.0.journal.get(name).await?.ok_or_else(not_in_doubt)?;
        let mut record: Record = record::decode(&row)?;
        if !self.is_in_doubt(&row, &record) {
            return Err(not_in_doubt());
        }
        record.state = match result.as_ref().map(serde_json::value::to_raw_value) {
            Some(Ok(value)) => State::Done { value, provenance: Outcome::from(()).provenance },
            Some(Err(error)) => return Err(unsuitable(format!("the result is not JSON: {error}"))),
            None => State::NotDone,
        };
        let written =
            self.0.journal.put(name, &mut row.version, &record, NO_LEASE_AND_DURABLE).await?;
        written.then_some(()).ok_or_else(not_in_doubt)
    }

    /// Forgets the answer of the step called `name`, so that it is done again even if it is `Once`.
    pub async fn redo(&self, name: &str) -> Result<(), CheckpointError> {
        let not_done = || unsuitable(format!("the step {name:?} has no answer to forget"));
        journal::check_name(name)?;
        let mut row = self.0.journal.get(name).await?.ok_or_else(not_done)?;
        let mut record: Record = record::decode(&row)?;
        let State::Done { .. } = std::mem::replace(&mut record.state, State::NotDone) else {
            return Err(not_done());
        };
        let written =
            self.0.journal.put(name, &mut row.version, &record, NO_LEASE_AND_DURABLE).await?;
        written.then_some(()).ok_or_else(not_done)
    }

    /// Does `work` in the checkpoint's run, unless another is in scope.
    pub(crate) async fn in_run<F: Future>(&self, work: F) -> F::Output {
        match Run::current().or_else(|| self.0.run.clone()) {
            Some(run) => run.scope(work).await,
            None => work.await,
        }
    }

    /// Marks the run as finished, so that opening it again starts afresh.
    pub async fn finish(&self) -> Result<(), CheckpointError> {
        let Some(mut row) = self.0.journal.get("").await? else { return Ok(()) };
        let header = Header { finished: true, ..Header::read(&row)? };
        // Any other writer of this row is finishing the run too.
        self.0.journal.put("", &mut row.version, &header, NO_LEASE_AND_DURABLE).await.map(drop)
    }

    fn is_in_doubt(&self, row: &Row, record: &Record) -> bool {
        let at_work = row.leased || crate::util::lock(&self.0.active).contains(&row.step);
        !at_work && record.may_have_run()
    }
}

/// Reads the run's own row, and writes it first if there is none.
async fn begin(journal: &Journal) -> Result<Header, CheckpointError> {
    loop {
        match journal.get("").await? {
            Some(row) => return Header::read(&row),
            None => journal.put("", &mut 0, &Header::new(), NO_LEASE_AND_DURABLE).await?,
        };
    }
}
