//! Whether a run may start afresh, and marking it so.

use super::approval::Question;
use super::record::{Header, Origin, Record, State};
use super::spending::Spending;
use super::{Checkpoint, CheckpointError, NO_LEASE_AND_DURABLE, Row, Shared, look_up};
use crate::util::lock;

impl Checkpoint {
    /// Marks the run as finished, so that opening it again starts afresh. A run that has an effect in
    /// doubt, or a call that awaits approval or has yet to be told of it, stays unfinished, since starting afresh would lose that.
    pub async fn finish(&self) -> Result<(), CheckpointError> {
        self.finish_if_settled().await.map(drop)
    }

    pub(crate) async fn finish_if_settled(&self) -> Result<bool, CheckpointError> {
        let Shared { journal, spending, .. } = &*self.0;
        self.0.check_for_losses().await?;
        let Some(mut row) = journal.get("").await? else { return Ok(true) };
        // Somebody may have decided on its calls already.
        let mut is_open = self.0.history.get().is_some_and(|it| lock(it).has_paused_turn());
        let (mut cut_off, mut decided) = (Vec::new(), Vec::new());
        let visit = |row: &Row, record: Record| {
            is_open |= record.is_unsettled();
            match Question::read(&row.step, &record).map(|it| it.decision) {
                Some(None) => is_open = true,
                Some(Some(_)) => decided.extend(record.origin.clone()),
                None => {}
            }
            cut_off.extend(
                (record.is_resendable() && !record.is_in_doubt()).then(|| row.step.clone()),
            );
        };
        journal.each(visit).await?;
        // The job has not sent them again, so somebody has to be told. It still may.
        for step in cut_off {
            let list = |row: &Row, record: &mut Record| {
                let was_cut_off = record.is_resendable() && !self.is_at_work(row);
                record.state = State::Failed(look_up::interrupted());
                was_cut_off
            };
            if self.edit(&step, list).await? {
                self.1.report_doubt(look_up::interrupted());
            }
        }
        for question in decided {
            is_open = is_open || self.is_still_to_come(&question).await?;
        }
        if is_open {
            return Ok(false);
        }
        spending.iter().for_each(Spending::finish);
        let header = Header { finished: true, ..Header::read(&row)? };
        // Any other writer of this row is finishing the run too.
        journal.put("", &mut row.version, &header, NO_LEASE_AND_DURABLE).await.map(|_| true)
    }

    /// Whether the call that a decided `question` is about has no result, and its conversation has not gone on without it.
    async fn is_still_to_come(&self, question: &Origin) -> Result<bool, CheckpointError> {
        if self.is_done(&format!("{}/{}", question.turn, question.order.1)).await? {
            return Ok(false);
        }
        if !question.within.is_empty() {
            return Ok(!self.is_done(&question.within).await?);
        }
        let has_answer = self.with_trail(|it| it.steps.back().is_some_and(|it| !it.1.is_empty()));
        Ok(!has_answer && !lock(self.history().await?).has_completed_since(question))
    }

    async fn is_done(&self, step: &str) -> Result<bool, CheckpointError> {
        let record = self.0.journal.record(step).await?;
        Ok(record.is_some_and(|it| matches!(it.state, State::Done { .. })))
    }
}
