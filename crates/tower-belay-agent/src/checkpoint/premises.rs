//! The reads inside a step that got no answer, and that an effect has followed.
//!
//! The effect may rest on what the work used in their place, so the next try sees them fail as they
//! did. They are released if the work then fails with no later outage to explain it.

use super::record::Record;
use super::{Checkpoint, CheckpointError, Enclosing, Row};
use crate::util::lock;

#[derive(Default)]
pub(super) struct Premises {
    /// No effect has followed these yet.
    open: Vec<String>,
    kept: Vec<String>,
    /// A step or a tool's call has met an outage since they were kept.
    has_later_outage: bool,
}

impl Premises {
    /// Takes note of a step that has been done or replayed.
    pub(super) fn note(&mut self, step: &str, record: &Record) {
        if record.is_premise {
            self.kept.push(step.into());
            self.has_later_outage = false;
        } else if record.was_let_down()
            && record.has_effect == Some(false)
            && !record.encloses_effect
        {
            self.open.push(step.into());
        }
    }

    pub(super) fn met_outage(&mut self, step: &str) {
        self.has_later_outage |= self.kept.iter().all(|it| it != step);
    }

    /// Those that may be why the work has failed.
    pub(super) fn released(self) -> Vec<String> {
        if self.has_later_outage { Vec::new() } else { self.kept }
    }
}

impl Checkpoint {
    /// Saves that an effect is about to follow the open ones, in every step around it.
    pub(super) async fn keep_premises(&self) -> Result<(), CheckpointError> {
        let mut around = Enclosing::current().filter(|it| it.checkpoint.name() == self.name());
        while let Some(enclosing) = around {
            let open = lock(&enclosing.letdowns).premises.open.clone();
            for step in open {
                let keep = |row: &Row, record: &mut Record| {
                    record.is_premise = true;
                    record.was_let_down() && !self.is_at_work(row)
                };
                self.edit(&step, keep).await?;
                let premises = &mut lock(&enclosing.letdowns).premises;
                premises.open.retain(|it| *it != step);
                premises.kept.push(step);
            }
            lock(&enclosing.letdowns).premises.has_later_outage = false;
            around = enclosing.outer.clone();
        }
        Ok(())
    }
}
