//! The saved results inside a step that may be why it fails. Replayed, they would fail it for ever.

use tower_belay::Kind;

use super::record::{Record, State};
use super::{Checkpoint, CheckpointError, Enclosing, Ending, Row};
use crate::Status;
use crate::status::{can_be_mended, causes};
use crate::util::lock;

#[derive(Default)]
pub(crate) struct Letdowns {
    /// The steps with a degraded answer, since the latest effect.
    answers: Vec<String>,
    /// The results of tools' calls that failed for an outage, a key or a quota.
    calls: Vec<String>,
}

impl Letdowns {
    pub(crate) fn call_failed(&mut self, result_step: String) {
        self.calls.push(result_step);
    }

    /// Another answer would be another input for that effect.
    pub(crate) fn had_effect(&mut self) {
        self.answers.clear();
    }

    /// The work has another reason to end, and will want to go on from where it is.
    pub(crate) fn was_interrupted(&mut self) {
        *self = Self::default();
    }

    pub(super) fn step_ended<T>(&mut self, name: &str, ending: &Ending<T>, has_effect: bool) {
        match Status::of(ending) {
            Status::Succeeded | Status::Degraded | Status::InDoubt if has_effect => {
                self.had_effect()
            }
            Status::Degraded => self.answers.push(name.into()),
            Status::Succeeded => {}
            _ if causes(ending).into_iter().any(can_be_mended) => self.was_interrupted(),
            _ => {}
        }
    }
}

impl Checkpoint {
    /// Tells the step around the caller, if it is one of this checkpoint's.
    pub(crate) fn with_letdowns(&self, edit: impl FnOnce(&mut Letdowns)) {
        if let Some(step) = Enclosing::current().filter(|it| it.checkpoint.name() == self.name()) {
            edit(&mut lock(&step.letdowns));
        }
    }

    /// Has the next try at their step work them out again.
    pub(super) async fn forget(&self, steps: Vec<String>) -> Result<(), CheckpointError> {
        let forget = |row: &Row, record: &mut Record| {
            record.state = State::NotDone;
            record.has_effect == Some(false) && !self.is_at_work(row)
        };
        for step in steps {
            self.edit(&step, forget).await?;
        }
        Ok(())
    }
}

impl Enclosing {
    /// The steps to forget, now that this one has ended. If it is answered, the step around it may yet fail for them.
    pub(super) fn settle_letdowns<T>(&self, ending: &Ending<T>) -> Vec<String> {
        let Letdowns { answers, calls } = std::mem::take(&mut *lock(&self.letdowns));
        let was_stopped =
            causes(ending).last().is_some_and(|it| it.kind() == Kind::DeadlineExceeded);
        match Status::of(ending) {
            Status::Failed if !was_stopped => return [answers, calls].concat(),
            Status::Succeeded | Status::Degraded => self.checkpoint.with_letdowns(|outer| {
                outer.answers.extend(answers);
                outer.calls.extend(calls);
            }),
            _ => {}
        }
        Vec::new()
    }
}
