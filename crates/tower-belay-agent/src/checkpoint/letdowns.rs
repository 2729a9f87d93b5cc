//! The saved results inside a step that may be why it fails. Replayed, they would fail it for ever.

use tower_belay::{Failure, Kind};

use super::look_up::is_other_input;
use super::premises::Premises;
use super::record::{Record, State, is_effect};
use super::{Checkpoint, CheckpointError, Ending, Row};
use crate::Status;
use crate::status::{can_be_mended, causes};
use crate::util::lock;

#[derive(Default)]
pub(crate) struct Letdowns {
    /// The steps with a degraded answer.
    answers: Vec<String>,
    /// The results of tools' calls that failed for an outage, a key or a quota.
    calls: Vec<(String, Failure)>,
    pub(super) premises: Premises,
    /// A step inside has kept the result of an effect that had another input.
    pub(super) has_stale_effect: bool,
    /// A step inside, at any depth, may have had an effect.
    pub(super) has_effect: bool,
    /// A step or a tool's call inside is in doubt under a name of its own.
    pub(super) has_doubt: bool,
    /// A step inside has been done again, so the steps after it may have new inputs.
    pub(super) has_mended_step: bool,
    /// The same, or one has been before this step began.
    pub(super) follows_mended_step: bool,
}

impl Letdowns {
    pub(crate) fn call_failed(&mut self, result_step: String, failure: Option<&Failure>) {
        self.premises.note_failure();
        self.calls
            .extend(failure.filter(|it| can_be_mended(it)).map(|it| (result_step, it.clone())));
    }

    /// The effect may rest on what came before it.
    pub(crate) fn had_effect(&mut self) {
        self.premises.effect_has_followed(std::mem::take(&mut self.calls));
        self.answers.clear();
        self.has_effect = true;
    }

    /// The work has another reason to end, and will want to go on from where it is.
    pub(crate) fn keep_all(&mut self) {
        (self.answers, self.calls) = Default::default();
    }

    pub(crate) fn met_doubt(&mut self) {
        self.keep_all();
        self.has_doubt = true;
    }

    pub(super) fn step_ended<T>(&mut self, name: &str, ending: &Ending<T>) {
        match Status::of(ending) {
            Status::Succeeded => {}
            Status::Degraded => {
                self.has_stale_effect |= causes(ending).into_iter().any(is_other_input);
                self.answers.push(name.into());
            }
            Status::InDoubt => self.met_doubt(),
            Status::Failed | Status::Skipped if self.premises.has_replayed(name) => {}
            Status::Failed | Status::Skipped => {
                self.premises.note_failure();
                if causes(ending).into_iter().any(can_be_mended) {
                    self.keep_all();
                }
            }
        }
    }
}

impl Checkpoint {
    /// Tells the step around the caller.
    pub(crate) fn with_letdowns(&self, edit: impl FnOnce(&mut Letdowns)) {
        if let Some(step) = self.enclosing() {
            edit(&mut lock(&step.letdowns));
        }
    }

    /// Tells it of the row of a step that the work has done or replayed.
    pub(super) fn tell_enclosing(&self, step: &str, record: &Record) {
        if record.is_mended {
            self.with_letdowns(|it| (it.has_mended_step, it.follows_mended_step) = (true, true));
        }
        let has_own = record.has_effect != Some(false) && record.may_have_run();
        if (has_own || record.encloses_effect) && !is_effect(step) {
            self.with_letdowns(Letdowns::had_effect);
        }
    }

    /// What to forget, now that a step has ended. If it is answered, the step around it may yet fail for its letdowns.
    pub(super) fn settle<T>(&self, letdowns: Letdowns, ending: &Ending<T>) -> Option<Stale> {
        let (Letdowns { answers, calls, premises, .. }, status) = (letdowns, Status::of(ending));
        if status.is_answered() {
            self.with_letdowns(|outer| {
                outer.answers.extend(answers);
                outer.calls.extend(calls);
            });
            return None;
        }
        let failure = causes(ending).pop()?;
        if status == Status::InDoubt || failure.kind() == Kind::DeadlineExceeded {
            return None;
        }
        let released = premises.released_by(failure).into_iter();
        let (mut results, premises): (Vec<_>, _) = released.partition(|it| premises.is_call(it));
        if status == Status::Failed {
            results.extend(answers.into_iter().chain(calls.into_iter().map(|(step, _)| step)));
        }
        Some(Stale { results, premises })
    }

    pub(super) async fn forget(
        &self,
        Stale { results, premises }: Stale,
    ) -> Result<(), CheckpointError> {
        let forget = |row: &Row, record: &mut Record| {
            record.state = State::NotDone;
            record.has_effect == Some(false) && !record.encloses_effect && !self.is_at_work(row)
        };
        for step in results {
            self.edit(&step, forget).await?;
        }
        for step in premises {
            self.mark_premise(&step, 0, None).await?;
        }
        Ok(())
    }
}

/// The steps that the next try has to work out again.
pub(super) struct Stale {
    results: Vec<String>,
    premises: Vec<String>,
}
