//! An effect that a plain turn has inside a checkpoint's step. It gets a step of its own, so that its
//! doubt is listed, and another try at the enclosing step finds it.

use std::sync::atomic::Ordering::Relaxed;

use tower_belay::{Failure, Kind, Stop};

use super::resuming::{shared_words, tool_of};
use super::{Answer, Call, Taking};
use crate::checkpoint::{
    Change, CheckpointError, EarlierEffect, Enclosing, History, Letdowns, Origin, family_of,
    inside, is_replayed, replay_failure,
};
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
        replay_failure(result.failure().filter(|it| is_replayed(it))).await;
        let may_have_run = result.status().is_answered() || result.status() == Status::InDoubt;
        enclosing.has_had_effect.fetch_or(may_have_run && planned.terms.is_once, Relaxed);
        if result.status() == Status::InDoubt {
            enclosing.checkpoint.with_letdowns(Letdowns::met_doubt);
        } else if may_have_run {
            enclosing.checkpoint.note_passed(&inside(&enclosing.step));
            enclosing.checkpoint.with_letdowns(Letdowns::had_effect);
        }
        result
    }

    async fn settle_inside(
        &self,
        enclosing: &Enclosing,
        planned: &Planned,
    ) -> Result<ToolResult, CheckpointError> {
        let Enclosing { checkpoint, step, within, .. } = enclosing;
        let origin = Origin { turn: inside(step), within: inside(within), ..Origin::default() };
        let history = checkpoint.history_for(&origin.turn).await?;
        let earlier = earlier_effect(enclosing, &lock(history), &origin, planned);
        earlier.iter().for_each(|it| lock(history).note_current(it));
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
            calls: std::slice::from_ref(planned),
            own_row: origin.clone(),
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

/// The effect of an earlier try that this call asks for, or may ask for in other words. Once the model
/// has been told of an effect, a later turn's call is a further action.
fn earlier_effect(
    enclosing: &Enclosing,
    history: &History,
    origin: &Origin,
    planned: &Planned,
) -> Option<String> {
    let mut all = lock(&enclosing.earlier_effects);
    let all = all.get_or_insert_with(|| {
        let own = history.effects_of(&origin.turn).into_iter().map(|(step, _)| step);
        let own = Vec::from_iter(own.chain(history.taken_over_from(&origin.turn)));
        // A model that is asked again may move a call to another step. With no change before this
        // step, its neighbours are more likely to be other jobs, whose calls are only alike.
        let mut ahead = match enclosing.change {
            Change::None => Vec::new(),
            _ => history.not_reached(origin),
        };
        ahead.retain(|step| !own.contains(step));
        let ahead = ahead.into_iter().map(|it| (it, enclosing.change == Change::InAnEarlierStep));
        let unasked =
            |(step, may_be_reworded)| EarlierEffect { step, may_be_reworded, lent_in: None };
        own.into_iter().map(|it| (it, true)).chain(ahead).map(unasked).collect()
    });
    if let Some(at) = all.iter().position(|it| family_of(&it.step) == planned.family) {
        return Some(all.remove(at).step);
    }
    let turn = enclosing.turns.load(Relaxed);
    let may_be_it = |it: &&mut EarlierEffect| {
        tool_of(&it.step) == planned.call.name()
            && it.may_be_reworded
            && it.lent_in.is_none_or(|it| it == turn)
            && planned.terms.effect_name.is_none()
    };
    let likeness = |it: &&mut EarlierEffect| {
        (shared_words(&history.effect(&it.step).arguments, planned).len(), it.lent_in.is_none())
    };
    let likeliest = all.iter_mut().rev().filter(may_be_it).max_by_key(likeness)?;
    likeliest.lent_in = Some(turn);
    Some(likeliest.step.clone())
}
