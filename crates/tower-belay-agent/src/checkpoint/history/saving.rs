//! Reads a checkpoint's history, and writes the rows that change it.

use std::sync::Mutex;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tower_belay::Effect;

use super::{History, INSIDE};
use crate::checkpoint::record::{Origin, Record, State};
use crate::checkpoint::{Checkpoint, CheckpointError, Row, SAVE_TIME_EVERY};
use crate::util::lock;

fn turn_step(name: &str) -> String {
    format!("{name}/calls")
}

impl Checkpoint {
    pub(crate) async fn history(&self) -> Result<&Mutex<History>, CheckpointError> {
        let read = async {
            let mut history = History::default();
            self.0.journal.each(|row, record| history.read(&row.step, &record)).await?;
            Ok(Mutex::new(history))
        };
        self.0.history.get_or_try_init(|| read).await
    }

    /// The history, read again if other workers may have taken the turn called `name` since it was read.
    pub(crate) async fn history_for(&self, name: &str) -> Result<&Mutex<History>, CheckpointError> {
        let history = self.history().await?;
        if self.0.is_owner() {
            return Ok(history);
        }
        let is_stale = match self.0.journal.record(&turn_step(name)).await? {
            Some(record) => {
                let known = lock(history).turns.get(name).map(|it| it.calls.clone());
                known != record.origin.map(|it| it.calls)
            }
            // They may have called it something else.
            None => self.with_trail(|it| it.has_redone_step),
        };
        if is_stale {
            self.0.journal.each(|row, record| lock(history).read(&row.step, &record)).await?;
        }
        Ok(history)
    }

    pub(crate) fn has_toolbox_effects(&self) -> bool {
        self.0.history.get().is_some_and(|it| lock(it).has_any_effect())
    }

    /// Whether the latest effect of `family` is known to be done. `None` if it cannot have run.
    pub(crate) async fn is_effect_done(
        &self,
        family: &str,
    ) -> Result<Option<bool>, CheckpointError> {
        let Some(number) = lock(self.history().await?).latest(family) else { return Ok(None) };
        let record = self.0.journal.record(&format!("{family}/{number}")).await?;
        Ok(record.filter(Record::may_have_run).map(|it| matches!(it.state, State::Done { .. })))
    }

    /// Whether no turn but `turn` has been given the result with which `effect` was resolved. It notes that `turn` has.
    pub(crate) async fn is_first_told(
        &self,
        effect: &str,
        turn: &Origin,
    ) -> Result<bool, CheckpointError> {
        let note = |_: &Row, record: &mut Record| {
            // Another conversation's turn tells the effect's own model nothing.
            let is_own = record.origin.as_ref().is_none_or(|it| it.within == turn.within);
            is_own && record.told_in.replace(turn.turn.clone()).is_none()
        };
        self.edit(effect, note).await?;
        let told_in = self.0.journal.record(effect).await?.and_then(|it| it.told_in);
        Ok(told_in.is_none_or(|it| it == turn.turn))
    }

    /// Has the finished steps around an effect done again, so that its turn is taken.
    pub(in crate::checkpoint) async fn reopen_around(
        &self,
        effect: &str,
    ) -> Result<(), CheckpointError> {
        let record = Record::read(self.0.get(effect).await?.as_ref())?;
        let Some(Origin { turn, within, .. }) = record.and_then(|it| it.origin) else {
            return Ok(());
        };
        let around =
            [turn.strip_suffix(INSIDE), Some(within.strip_suffix(INSIDE).unwrap_or(&within))];
        let reopen = |_: &Row, record: &mut Record| {
            let is_repeatable = record.hides_effect || record.has_effect == Some(false);
            let before = std::mem::replace(&mut record.state, State::Started { once: false });
            is_repeatable && matches!(before, State::Done { .. })
        };
        for step in around.into_iter().flatten().filter(|it| !it.is_empty()) {
            self.edit(step, reopen).await?;
        }
        Ok(())
    }

    /// The steps of this conversation since its latest turn.
    pub(crate) fn take_trail(&self) -> Vec<(String, String)> {
        self.with_trail(std::mem::take).steps.into()
    }

    /// Saves which calls a turn has, and which steps led to it, so that it is known if they change.
    pub(crate) async fn save_turn(&self, origin: &Origin) -> Result<(), CheckpointError> {
        while let Some(mut step) =
            self.take(&turn_step(&origin.turn), String::new(), Effect::Repeatable).await?
        {
            step.set_origin(origin.clone());
            if step.perform(std::future::ready(Ok(().into()))).await?.is_some() {
                break;
            }
        }
        lock(self.history().await?).turn(origin);
        Ok(())
    }

    /// Takes the turn with `work`, and keeps saving the run's time. A read has no row that would.
    pub(crate) async fn saving_time<F: Future>(&self, turn: &Origin, work: F) -> F::Output {
        if !self.0.has_deadline() {
            return work.await;
        }
        let done = CancellationToken::new();
        let work = async {
            let _done = done.drop_guard_ref();
            work.await
        };
        let save = async {
            while done.run_until_cancelled(sleep(SAVE_TIME_EVERY)).await.is_some()
                && self.save_turn(turn).await.is_ok()
            {}
        };
        tokio::join!(work, Box::pin(save)).0
    }

    /// Moves an effect's step to another turn, or marks it as forgotten.
    pub(crate) async fn move_effect(
        &self,
        step: &str,
        origin: Origin,
    ) -> Result<(), CheckpointError> {
        let change = |row: &Row, record: &mut Record| {
            record.origin = Some(origin.clone());
            !self.is_at_work(row)
        };
        self.edit(step, change).await?;
        lock(self.history().await?).add_effect(step, origin, true, false);
        Ok(())
    }
}
