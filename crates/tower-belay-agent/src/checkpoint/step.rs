//! One step: look it up, record the intent, do the work, record the result.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tower_belay::{
    Attempts, Delivery, Effect, Events, Failure, Kind, Outcome, Role, Run, Stop, deduplicated,
};

use super::journal::check_name;
use super::record::{self, Record, Spent, State};
use super::reservations::Reservations;
use super::{Checkpoint, CheckpointError, Shared};
use crate::Status;
use crate::status::{causes, will_pass};
use crate::toolbox::EffectLog;
use crate::util::{canonical, digest, lock};

tokio::task_local! {
    pub(super) static KEY: Option<Arc<str>>;
}

pub(crate) type Ending<T> = Result<Outcome<T>, Failure>;

/// What the checkpoint has to say about a step.
pub(crate) enum Lookup<'a, T> {
    /// It has ended, and must not run again.
    Ended(Ending<T>),
    /// Somebody else is at work on it.
    Taken,
    Due(Step<'a>),
}

/// A step that is ours to do.
pub(crate) struct Step<'a> {
    active: Active<'a>,
    events: Events,
    effect: Effect,
    version: u64,
    record: Record,
}

/// Keeps a second call in this process off the same step.
struct Active<'a> {
    shared: &'a Shared,
    name: String,
}

impl Drop for Active<'_> {
    fn drop(&mut self) {
        lock(&self.shared.active).remove(&self.name);
    }
}

impl Checkpoint {
    pub(crate) async fn look_up<T: DeserializeOwned>(
        &self,
        name: &str,
        input: String,
        effect: Effect,
    ) -> Result<Lookup<'_, T>, CheckpointError> {
        check_name(name)?;
        let shared = &*self.0;
        if !lock(&shared.active).insert(name.into()) {
            return Ok(Lookup::Taken);
        }
        let active = Active { shared, name: name.into() };
        let key = if let Effect::Keyed(key) = &effect { Some(key.clone()) } else { None };
        let nonce = u64::from(shared.writer) << 32 | u64::from(rand::random::<u32>());
        let state = State::Started { once: effect == Effect::Once };
        let record = Record { key, ..Record::new(state, input, nonce) };
        let mut step = Step { active, events: self.1.clone(), effect, version: 0, record };

        let Some(row) = shared.journal.get(name).await? else { return Ok(Lookup::Due(step)) };
        if row.leased {
            return Ok(Lookup::Taken);
        }
        let earlier: Record = record::decode(&row)?;
        let same_input = earlier.input == step.record.input;
        step.version = row.version;
        let ending = match earlier.state.clone() {
            State::InDoubt(failure) => return Ok(Lookup::Ended(Err(failure))),
            State::Started { once: true } => {
                // Writing this down also refuses the late result of a worker that was only paused.
                step.record = Record { state: State::InDoubt(interrupted()), ..earlier };
                return Ok(match step.save(Duration::ZERO).await? {
                    true => Lookup::Ended(Err(self.1.report_doubt(interrupted()))),
                    false => Lookup::Taken,
                });
            }
            State::Done { .. }
                if !same_input && earlier.nonce >> 32 == u64::from(shared.writer) =>
            {
                let why = "is the name of two steps; give each a name of its own";
                return Err(unsuitable(format!("{name:?} {why}")));
            }
            State::Done { provenance, .. }
                if !same_input
                    && step.effect == Effect::Once
                    && provenance.role() != Role::Default =>
            {
                let why = "has had its effect, and its input has changed since";
                return Err(unsuitable(format!(
                    "the step {name:?} {why}; to repeat it, call `redo`"
                )));
            }
            _ if !same_input => None,
            State::Done { value, provenance } => {
                let value = serde_json::from_str(value.get()).map_err(|error| {
                    unsuitable(format!(
                        "the saved result of {name:?} does not fit its type: {error}"
                    ))
                })?;
                Some(Ok(Outcome::new(value, provenance)))
            }
            State::Failed(failure) => Some(Err(failure)),
            State::Started { once: false } | State::NotDone => None,
        };
        if let Some(ending) = ending.filter(|ending| shared.stands(ending)) {
            return Ok(Lookup::Ended(ending));
        }
        if same_input && step.record.key.is_some() {
            step.record.key = earlier.key.or(step.record.key);
        }
        (step.record.spent, step.record.share) = (earlier.spent, earlier.share);
        Ok(Lookup::Due(step))
    }
}

impl Shared {
    /// An owner that resumes tries failures and defaults again. Workers that share a run would
    /// only repeat each other, so they accept a failure that will not pass.
    fn stands<T>(&self, ending: &Ending<T>) -> bool {
        let answered = ending.as_ref().is_ok_and(|it| it.provenance.role() != Role::Default);
        let lasting = |failure: &Failure| {
            !will_pass(failure) && failure.limit().is_none() && !failure.is_in_doubt()
        };
        answered || (self.lease.is_some() && causes(ending).into_iter().all(lasting))
    }

    /// What the run has spent since the last row that was written.
    fn unrecorded(&self) -> Spent {
        let Some(run) = &self.run else { return Spent::default() };
        let mut recorded = lock(&self.recorded);
        let now = Spent::of(run.budget());
        now.since(&std::mem::replace(&mut *recorded, now.clone()))
    }
}

impl Step<'_> {
    /// `None` if another worker has taken the step: before the work began, or while it ran.
    pub(crate) async fn perform<T: Serialize>(
        mut self,
        work: impl Future<Output = Ending<T>>,
    ) -> Result<Option<Ending<T>>, CheckpointError> {
        let shared = self.active.shared;
        let needs_intent = shared.lease.is_some() || self.effect != Effect::Repeatable;
        if needs_intent && !self.save(shared.lease.unwrap_or_default()).await? {
            return Ok(None);
        }

        // A run of its own tells this step's spending from its neighbours'.
        let outer = Run::current().or_else(|| shared.run.clone());
        // What the toolbox remembers has to outlast the step.
        outer.iter().for_each(|run| drop(run.state::<EffectLog>()));
        // Only an owner restores spending, so only an owner has to record what is reserved.
        let reservations =
            shared.run.as_ref().and(outer.as_ref()).map(|it| Arc::new(Reservations::within(it)));
        let own = outer.and_then(|outer| {
            let limits = Run::builder().within(outer.budget());
            reservations.iter().fold(limits, |limits, pool| limits.pool(pool.clone())).build().ok()
        });
        let (work, done) = (
            KEY.scope(
                self.record.key.clone(),
                deduplicated(in_doubt_after_effects(Box::pin(work))),
            ),
            CancellationToken::new(),
        );
        let work = async {
            let _done = done.drop_guard_ref();
            match &own {
                Some(run) => run.scope(work).await,
                None => work.await,
            }
        };
        let keep_row_current = async {
            match &reservations {
                Some(reservations) => self.record_reservations(reservations, &done).await,
                None => self.renew_until(&done).await,
            }
        };
        let (ending, ()) = tokio::join!(work, keep_row_current);
        reservations.iter().for_each(|it| it.written(None));
        let ending =
            in_doubt_if_once(&self.effect, ending).map_err(|it| self.events.report_doubt(it));

        self.record.state = match &ending {
            Ok(Outcome { value, provenance, .. }) => {
                let value = serde_json::value::to_raw_value(value).map_err(|error| {
                    unsuitable(format!("the result of {:?} is not JSON: {error}", self.active.name))
                })?;
                State::Done { value, provenance: provenance.clone() }
            }
            // A keyed step is safe to send again with its key.
            Err(failure) if failure.is_in_doubt() && self.record.key.is_none() => {
                State::InDoubt(failure.clone())
            }
            Err(failure) => State::Failed(failure.clone()),
        };
        self.record.spent.add(&own.map(|run| Spent::of(run.budget())).unwrap_or_default());
        self.record.share.add(&shared.unrecorded());
        Ok(self.save(Duration::ZERO).await?.then_some(ending))
    }

    /// While an attempt is in flight, the row counts its reservation as spent.
    async fn record_reservations(&mut self, reservations: &Reservations, done: &CancellationToken) {
        while let Some(cover) = done.run_until_cancelled(reservations.next()).await {
            self.record.share.add(&self.active.shared.unrecorded());
            let settled = self.record.share.clone();
            self.record.share.add(&cover.unspent);
            let is_saved = self.save(Duration::ZERO).await.unwrap_or(false);
            self.record.share = settled;
            reservations.written(is_saved.then_some(cover));
        }
    }

    /// Stops at the first trouble, which the write of the result will meet and report.
    async fn renew_until(&mut self, done: &CancellationToken) {
        let Some(lease) = self.active.shared.lease else { return };
        while done.run_until_cancelled(sleep(lease / 3)).await.is_some()
            && self.save(lease).await.unwrap_or(false)
        {}
    }

    async fn save(&mut self, lease: Duration) -> Result<bool, CheckpointError> {
        let terms = (lease, self.effect != Effect::Repeatable);
        self.active
            .shared
            .journal
            .put(&self.active.name, &mut self.version, &self.record, terms)
            .await
    }
}

pub(crate) fn fingerprint(input: &(impl Serialize + ?Sized)) -> Result<String, CheckpointError> {
    Ok(digest(
        &canonical(input).map_err(|error| unsuitable(format!("an input is not JSON: {error}")))?,
    ))
}

/// Work that ends with no answer would be done again, so it is in doubt if it has had an effect on the way.
/// It comes boxed, because each `async fn` around a future holds further copies of it.
pub(crate) async fn in_doubt_after_effects<T>(
    work: Pin<Box<impl Future<Output = Ending<T>>>>,
) -> Ending<T> {
    let mut attempts = Attempts::new(Effect::Repeatable, &Events::new());
    let ending = attempts.run(work).await;
    let hides_effect =
        ending.is_ok() && !Status::of(&ending).is_answered() && !attempts.may_repeat();
    match causes(&ending).pop().filter(|_| hides_effect) {
        Some(failure) => Err(failure
            .clone()
            .with_delivery(Delivery::PossiblyExecuted)
            .with_stop(Stop::OutcomeUnknown)),
        None => ending,
    }
}

/// A default must not hide that a *once* step may have run, either.
pub(crate) fn in_doubt_if_once<T>(effect: &Effect, ending: Ending<T>) -> Ending<T> {
    let unanswered = *effect == Effect::Once && !Status::of(&ending).is_answered();
    let may_have_run =
        |failure: &&Failure| unanswered && failure.delivery() == Delivery::PossiblyExecuted;
    match causes(&ending).into_iter().rfind(may_have_run) {
        Some(failure) => Err(failure.clone().with_stop(Stop::OutcomeUnknown)),
        None => ending,
    }
}

fn interrupted() -> Failure {
    let failure =
        Failure::new(Kind::Unknown).with_message("the step began, and never recorded its end");
    failure.with_stop(Stop::OutcomeUnknown)
}

pub(super) fn unsuitable(why: String) -> CheckpointError {
    CheckpointError::Unsuitable(why)
}
