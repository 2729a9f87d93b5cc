//! The steps inside a step that got no answer, and that an effect has followed.
//!
//! The effect may have been had in their place, or rest on their default, so the next try sees them
//! fail as they did. They are released once the work fails for them.

use tower_belay::Failure;

use super::record::Record;
use super::{Checkpoint, CheckpointError, Enclosing, Row};
use crate::status::can_be_mended;
use crate::util::lock;

const REPLAYED: &str = "replayed, because a side effect has followed it";

#[derive(Default)]
pub(super) struct Premises {
    /// No effect has followed these yet.
    open: Vec<(String, Failure)>,
    kept: Vec<(String, Failure)>,
    /// Another step or a tool's call has failed since they were kept.
    has_later_failure: bool,
}

impl Premises {
    /// Takes note of a step that has been done or replayed.
    pub(super) fn note(&mut self, step: &str, record: &Record) {
        let Some(failure) = record.failure().filter(|_| !record.is_unsettled()) else { return };
        if record.is_premise {
            self.kept.push((step.into(), failure.clone()));
            self.has_later_failure = false;
        } else if !record.encloses_effect {
            self.open.push((step.into(), failure.clone()));
        }
    }

    pub(super) fn step_failed(&mut self, step: &str) {
        self.has_later_failure |= self.kept.iter().all(|it| it.0 != step);
    }

    /// The kept ones, if the work has ended with one of their failures or with a verdict of its own.
    pub(super) fn released_by(self, ending: &Failure) -> Vec<String> {
        let words = (ending.backend(), ending.message());
        // Two bare failures of one kind may come from anywhere.
        let is_theirs = |(_, it): &(String, Failure)| {
            it.kind() == ending.kind()
                && (it.backend(), it.message()) == words
                && words != (None, None)
        };
        let is_for_them = ending.message().is_some_and(|it| it.ends_with(REPLAYED))
            || self.kept.iter().any(is_theirs)
            || (ending.backend().is_none() && !can_be_mended(ending));
        let released = self.kept.into_iter().filter(|_| is_for_them && !self.has_later_failure);
        released.map(|(step, _)| step).collect()
    }
}

pub(super) fn replayed(failure: Failure) -> Failure {
    let message = failure.message().map_or(REPLAYED.into(), |it| format!("{it}; {REPLAYED}"));
    failure.with_message(message)
}

impl Checkpoint {
    /// Saves that an effect is about to follow the open ones, in every step around it.
    pub(super) async fn keep_premises(&self) -> Result<(), CheckpointError> {
        let mut around = Enclosing::current().filter(|it| it.checkpoint.name() == self.name());
        while let Some(enclosing) = around {
            let open = lock(&enclosing.letdowns).premises.open.clone();
            for (step, failure) in open {
                let is_kept = self.mark_premise(&step, true).await?;
                let premises = &mut lock(&enclosing.letdowns).premises;
                premises.open.retain(|it| it.0 != step);
                premises.kept.extend(is_kept.then_some((step, failure)));
            }
            lock(&enclosing.letdowns).premises.has_later_failure = false;
            around = enclosing.outer.clone();
        }
        Ok(())
    }

    /// It is false if the step has been answered meanwhile, or is being tried again.
    pub(super) async fn mark_premise(
        &self,
        step: &str,
        is_premise: bool,
    ) -> Result<bool, CheckpointError> {
        let mark = |row: &Row, record: &mut Record| {
            record.is_premise = is_premise;
            record.failure().is_some() && !self.is_at_work(row)
        };
        self.edit(step, mark).await
    }
}
