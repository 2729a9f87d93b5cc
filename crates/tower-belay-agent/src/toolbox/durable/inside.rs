//! An effect that a plain turn has inside a checkpoint's step. It gets a step of its own, so that its
//! doubt is listed, and another try at the enclosing step finds it.

use std::sync::atomic::Ordering::Relaxed;

use tower_belay::{Failure, Kind, Stop};

use super::resuming::{take_asked_for, tool_of};
use super::{Answer, Call, Taking};
use crate::checkpoint::{CheckpointError, Enclosing, Origin};
use crate::toolbox::effects::Planned;
use crate::toolbox::unapproved;
use crate::util::lock;
use crate::{Status, ToolResult, Toolbox};

impl Toolbox {
    pub(in crate::toolbox) async fn answer_inside(
        &self,
        enclosing: &Enclosing,
        planned: &Planned,
    ) -> ToolResult {
        let result = self.settle_inside(enclosing, planned).await.unwrap_or_else(|error| {
            let failure = Failure::new(Kind::Unknown)
                .with_message("it could not be recorded")
                .with_source(error);
            ToolResult::new(
                &planned.call,
                Err(failure.with_stop(Stop::OutcomeUnknown)),
                self.0.max_result,
            )
        });
        // A call that could only be sent again with its key is no reason to stop the step from being tried again.
        let may_have_run = result.status().is_answered() || result.status() == Status::InDoubt;
        enclosing.has_had_effect.fetch_or(may_have_run && planned.terms.is_once, Relaxed);
        result
    }

    async fn settle_inside(
        &self,
        enclosing: &Enclosing,
        planned: &Planned,
    ) -> Result<ToolResult, CheckpointError> {
        let Enclosing { checkpoint, step, .. } = enclosing;
        let origin = Origin { turn: format!("{step}/inside"), ..Origin::default() };
        let history = checkpoint.history_for(&origin.turn).await?;
        let earlier = {
            let mut earlier = lock(&enclosing.earlier_effects);
            let earlier = earlier.get_or_insert_with(|| lock(history).effects_of(&origin.turn));
            // While an earlier try's effect has not been asked for again, any call to its tool may be that one.
            take_asked_for(earlier, planned).or_else(|| {
                let is_alike = |step: &&String| {
                    tool_of(step) == planned.call.name() && planned.terms.effect_name.is_none()
                };
                earlier.iter().map(|(step, _)| step).find(is_alike).cloned()
            })
        };
        let checkpoint = checkpoint.clone().events(self.0.events.clone().tool(planned.call.name()));
        let call = Call {
            planned,
            place: format!("{}/0", origin.turn),
            origin: origin.clone(),
            checkpoint,
        };
        let (earlier_effects, reminder) = Default::default();
        let turn = Taking {
            toolbox: self,
            checkpoint: &enclosing.checkpoint,
            history,
            origin,
            earlier_effects,
            reminder,
        };
        Ok(match turn.settle(&call, earlier, false, true).await? {
            Answer::Fresh(result) | Answer::Replayed(result) => result,
            Answer::AwaitsApproval | Answer::Held => turn.unanswered(&call, unapproved()),
        })
    }
}
