//! One step: record the intent, do the work, record the result.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tower_belay::{Delivery, Effect, Failure, Kind, Outcome, Run, deduplicated};

use super::doubt::{in_doubt, in_doubt_if_once, watch_effects};
use super::failover::{Seen, forgotten};
use super::journal::check_name;
use super::look_up::{had_other_input, interrupted, unsaved};
use super::record::{self, Origin, Record, Spent, State};
use super::reservations::Reservations;
use super::{Checkpoint, CheckpointError, Enclosing, Observed, SAVE_TIME_EVERY, Shared, readback};
use crate::toolbox::EffectLog;
use crate::util::lock;

pub(crate) type Ending<T> = Result<Outcome<T>, Failure>;

/// A step that is ours to do.
pub(crate) struct Step<'a> {
    active: Active<'a>,
    pub(super) effect: Effect,
    version: u64,
    pub(super) record: Record,
    pub(super) earlier: Option<Record>,
    /// Somebody has said that it is not done, since the run came to have gaps.
    is_vouched_for: bool,
    /// The steps after it may rest on how it ends. A batch's items do not rest on each other.
    pub(crate) may_be_premise: bool,
}

/// Keeps a second call in this process off the same step.
struct Active<'a> {
    checkpoint: &'a Checkpoint,
    name: String,
}

impl Drop for Active<'_> {
    fn drop(&mut self) {
        lock(&self.checkpoint.0.active).remove(&self.name);
    }
}

impl Checkpoint {
    /// The step, whatever its row says, unless somebody else is at work on it.
    pub(crate) async fn take(
        &self,
        name: &str,
        input: String,
        effect: Effect,
    ) -> Result<Option<Box<Step<'_>>>, CheckpointError> {
        check_name(name)?;
        let shared = &*self.0;
        if !lock(&shared.active).insert(name.into()) {
            return Ok(None);
        }
        let (active, had_gaps) =
            (Active { checkpoint: self, name: name.into() }, shared.has_gaps());
        let row = shared.get(name).await?;
        if row.as_ref().is_some_and(|it| it.leased) {
            return Ok(None);
        }
        let earlier: Option<Record> = row.as_ref().map(record::decode).transpose()?;
        let nonce = u64::from(shared.writer) << 32 | u64::from(rand::random::<u32>());
        let mut record = Record::new(State::Started { once: effect == Effect::Once }, input, nonce);
        record.has_effect = Some(effect != Effect::Repeatable);
        if let Some(earlier) = &earlier {
            (record.spent, record.share) = (earlier.spent.clone(), earlier.share.clone());
            record.times_undone = earlier.times_undone;
            record.is_mended = earlier.is_mended || earlier.was_let_down();
            self.tell_enclosing(name, earlier);
        }
        let is_vouched_for =
            had_gaps && earlier.as_ref().is_some_and(|it| matches!(it.state, State::NotDone));
        let version = row.map_or(0, |it| it.version);
        let mut step = Step {
            active,
            effect: effect.clone(),
            version,
            record,
            earlier,
            is_vouched_for,
            may_be_premise: false,
        };
        if let Effect::Keyed(key) = effect {
            step.use_key(key);
        }
        Ok(Some(Box::new(step)))
    }
}

impl<'a> Step<'a> {
    fn shared(&self) -> &'a Shared {
        &self.active.checkpoint.0
    }

    /// Gives it `key`, unless it has one from an earlier try.
    pub(crate) fn use_key(&mut self, key: Arc<str>) -> Arc<str> {
        // Inside a step, a new input comes from our own further try.
        let is_same_effect = |it: &&Record| {
            it.input == self.record.input
                || it.is_unsettled()
                || (it.has_lost_reply() && Enclosing::current().is_some())
        };
        let first = self.earlier.as_ref().filter(is_same_effect).and_then(|it| it.key.clone());
        self.record.key.insert(first.unwrap_or(key)).clone()
    }

    /// Whether an earlier try may have run.
    pub(crate) fn is_unsettled(&self) -> bool {
        self.earlier.as_ref().is_some_and(Record::is_unsettled)
    }

    /// The kind of failure that an earlier try ended with, or took a default for.
    pub(crate) fn failed_before(&self) -> Option<Kind> {
        self.earlier.as_ref()?.failure().map(Failure::kind)
    }

    pub(super) fn has_new_input(&self) -> bool {
        self.earlier.as_ref().is_some_and(|it| it.input != self.record.input)
    }

    pub(crate) fn set_origin(&mut self, origin: Origin) {
        self.record.origin = Some(origin);
    }

    /// The digest of the input and the result, if an earlier try had one.
    pub(crate) fn saved<T: DeserializeOwned>(&self) -> Option<(&str, T)> {
        let Record { state: State::Done { value, .. }, input, .. } = self.earlier.as_ref()? else {
            return None;
        };
        Some((input, serde_json::from_str(value.get()).ok()?))
    }

    /// For a keyed step that cannot be sent again as it was. If it may have run, it is now in doubt.
    pub(crate) async fn abandon(&mut self) -> Result<Option<Failure>, CheckpointError> {
        match self.is_unsettled() {
            true => self.give_up(interrupted()).await.map(|it| it.or_else(|| Some(interrupted()))),
            false => Ok(None),
        }
    }

    /// Puts the step in doubt, unless somebody else has just written its row.
    pub(super) async fn give_up(
        &mut self,
        doubt: Failure,
    ) -> Result<Option<Failure>, CheckpointError> {
        let record =
            self.earlier.take().filter(Record::is_unsettled).unwrap_or_else(|| self.record.clone());
        self.record = Record { state: State::InDoubt(doubt.clone()), ..record };
        Ok(self
            .save(Duration::ZERO, true)
            .await?
            .then(|| self.active.checkpoint.1.report_doubt(doubt)))
    }

    /// Saves `failure` as the ending of a step that has no answer.
    pub(super) async fn save_as_dropped(
        mut self: Box<Self>,
        failure: Failure,
        waited: Duration,
    ) -> Result<(), CheckpointError> {
        if self.earlier.as_ref().is_none_or(|it| {
            matches!(it.state, State::Started { once: false } | State::NotDone | State::Failed(_))
        }) {
            (self.record.state, self.record.dropped_after) = (State::Failed(failure), Some(waited));
            self.save(Duration::ZERO, false).await?;
        }
        Ok(())
    }

    /// `None` if another worker has taken the step: before the work began, or while it ran.
    pub(crate) async fn perform<T: Serialize + DeserializeOwned>(
        mut self: Box<Self>,
        work: impl Future<Output = Ending<T>>,
    ) -> Result<Option<Ending<T>>, CheckpointError> {
        let (shared, has_effect) = (self.shared(), self.effect != Effect::Repeatable);
        if has_effect {
            let place = self.record.origin.as_ref().map_or(&self.active.name, |it| &it.turn);
            Box::pin(self.active.checkpoint.keep_premises(place)).await?;
        }
        if has_effect || shared.lease.is_some() {
            let (name, terms) = (&self.active.name, (shared.lease.unwrap_or_default(), has_effect));
            if !shared.put(name, &mut self.version, &self.record, terms).await? {
                return Ok(None);
            }
            if has_effect && shared.check_for_losses().await? && !self.is_vouched_for {
                return Ok(self.give_up(forgotten()).await?.map(Err));
            }
            shared.remember(&self.active.name, self.version, &self.record, Seen::Written).await?;
        }
        shared.history.get().iter().for_each(|it| lock(it).begin_again(&self.active.name));
        let enclosing = Enclosing::new(self.active.checkpoint, &self.active.name, &self);
        let (ending, has_unsaved_effect) = self.work(Box::pin(work), &enclosing).await;
        let letdowns = std::mem::take(&mut *lock(&enclosing.letdowns));
        let ending = match letdowns.has_stale_effect {
            true => {
                ending.map(|it| Outcome::new(it.value, it.provenance.with_flaw(had_other_input())))
            }
            false => ending,
        };
        // That this try was turned down says nothing of the one before.
        let was_unsettled = self.is_unsettled();
        let is_same_key = |it: &Record| it.has_lost_reply() && it.key == self.record.key;
        let follows_lost_reply = self.earlier.as_ref().is_some_and(is_same_key);
        let hides_earlier_try = |it: &Failure| {
            was_unsettled || (follows_lost_reply && it.delivery() != Delivery::PossiblyExecuted)
        };
        let ending = ending.map_err(|it| if hides_earlier_try(&it) { in_doubt(&it) } else { it });
        let ending = in_doubt_if_once(&self.effect, ending)
            .map_err(|it| self.active.checkpoint.1.report_doubt(it));
        let is_in_doubt = ending.as_ref().is_err_and(Failure::is_in_doubt);
        let is_inner_doubt =
            is_in_doubt && letdowns.has_doubt && !has_effect && !has_unsaved_effect;
        let has_inner_effect = has_unsaved_effect
            || enclosing.has_had_effect.load(Relaxed)
            || (is_in_doubt && !is_inner_doubt);
        self.record.is_mended |= letdowns.has_mended_step;
        self.record.hides_effect = has_inner_effect && !has_effect;
        let has_effect = has_effect || has_inner_effect;
        (self.record.has_effect, self.record.encloses_effect) =
            (Some(has_effect), letdowns.has_effect);
        self.shared().note_effect(&self.record);

        let mut trouble = None;
        self.record.state = match &ending {
            Ok(Outcome { value, provenance, .. }) => match readback::to_json(value) {
                Ok(value) => State::Done { value, provenance: provenance.clone() },
                Err(why) => {
                    trouble = Some(unsaved(&self.active.name, &why, has_effect));
                    self.record.unreadable = has_effect.then_some(why);
                    let done = State::Done {
                        value: RawValue::NULL.to_owned(),
                        provenance: provenance.clone(),
                    };
                    if has_effect { done } else { State::NotDone }
                }
            },
            // The doubt is an inner step's. Once that is resolved, this one has only to run again.
            Err(_) if is_inner_doubt => State::NotDone,
            // A keyed step is safe to send again with its key.
            Err(failure) if is_in_doubt && !matches!(self.effect, Effect::Keyed(_)) => {
                State::InDoubt(failure.clone())
            }
            Err(failure) => State::Failed(failure.clone()),
        };
        shared.spending.iter().for_each(|it| it.record(&mut self.record));
        let is_saved = self.save(Duration::ZERO, has_effect || self.record.is_precious).await?;
        let checkpoint = self.active.checkpoint;
        checkpoint.tell_enclosing(&self.active.name, &self.record);
        if self.may_be_premise {
            checkpoint.with_letdowns(|it| it.premises.note(&self.active.name, &self.record));
        }
        if let Some(letdowns) = checkpoint.settle(letdowns, &ending).filter(|_| is_saved) {
            Box::pin(checkpoint.forget(letdowns)).await?;
        }
        trouble.map_or(Ok(is_saved.then_some(ending)), Err)
    }

    /// Also says whether the work has had an effect through a stack, which no step of its own has saved.
    async fn work<T>(
        &mut self,
        work: Pin<Box<impl Future<Output = Ending<T>>>>,
        enclosing: &Arc<Enclosing>,
    ) -> (Ending<T>, bool) {
        let owners = self.shared().spending.as_ref().map(|it| &it.run);
        let outer = Vec::from_iter(Run::current().into_iter().chain(owners.cloned()));
        // What the toolbox remembers has to outlast the step.
        outer
            .last()
            .iter()
            .for_each(|run| drop((run.state::<EffectLog>(), run.state::<Observed>())));
        // Only an owner restores spending, so only an owner has to record what is reserved.
        let reservations = owners.map(|_| Arc::new(Reservations::default()));
        // A run of its own tells this step's spending from its neighbours'.
        let limits = outer.iter().fold(Run::builder(), |limits, run| limits.within(run.budget()));
        let limits = reservations.iter().fold(limits, |limits, it| limits.store(it.clone()));
        let own = limits.build().ok().filter(|_| !outer.is_empty());

        let has_effect = AtomicBool::new(false);
        let work = enclosing.clone().scope(deduplicated(watch_effects(work, &has_effect)));
        let done = CancellationToken::new();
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
        self.record.spent.add(&own.map(|run| Spent::of(run.budget())).unwrap_or_default());
        (ending, has_effect.load(Relaxed))
    }

    /// While an attempt is in flight, the row counts its reservation as spent.
    async fn record_reservations(&mut self, reservations: &Reservations, done: &CancellationToken) {
        let shared = self.shared();
        // Time is spent between writes too.
        let has_deadline = shared.has_deadline();
        let next = || {
            timeout(if has_deadline { SAVE_TIME_EVERY } else { Duration::MAX }, reservations.next())
        };
        while let Some(cover) = done.run_until_cancelled(next()).await {
            let cover = cover.unwrap_or_else(|_| reservations.cover());
            shared.spending.iter().for_each(|it| it.record(&mut self.record));
            let settled = self.record.share.clone();
            self.record.share.add(&cover.unspent);
            let is_saved = self.save(Duration::ZERO, false).await.unwrap_or(false)
                && shared.check_owner().await.is_ok();
            self.record.share = settled;
            reservations.written(is_saved.then_some(cover));
        }
    }

    /// Stops at the first trouble, which the write of the result will meet and report.
    async fn renew_until(&mut self, done: &CancellationToken) {
        let Some(lease) = self.shared().lease else { return };
        while done.run_until_cancelled(sleep(lease / 3)).await.is_some()
            && self.save(lease, false).await.unwrap_or(false)
        {}
    }

    async fn save(&mut self, lease: Duration, is_durable: bool) -> Result<bool, CheckpointError> {
        let (shared, name) = (self.shared(), &self.active.name);
        while !shared.put(name, &mut self.version, &self.record, (lease, is_durable)).await? {
            // Only a store that has gone back in time has an older row, and we know better.
            match shared.get(name).await?.map_or(0, |row| row.version) {
                older if older <= self.version => self.version = older,
                _ => return Ok(false),
            }
        }
        shared.remember(name, self.version, &self.record, Seen::Written).await?;
        Ok(true)
    }
}
