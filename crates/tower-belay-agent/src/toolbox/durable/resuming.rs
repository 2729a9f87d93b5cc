//! Matches a turn's calls with the effects that the run had before it was interrupted.
//!
//! A resumed model may reword, reorder or drop its calls. The effects of a turn that has changed, and
//! of the turns after it, are then marked as forgotten, until a call asks for each again.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Mutex;

use super::Taking;
use crate::checkpoint::{
    Checkpoint, CheckpointError, EffectOrigin, History, Origin, family_of, fingerprint,
};
use crate::toolbox::effects::Planned;
use crate::util::lock;
use crate::{ToolResult, Toolbox};

/// The forgotten effects that the model is reminded of.
const MOST_NAMED: usize = 10;

impl<'a> Taking<'a> {
    pub(super) async fn begin(
        toolbox: &'a Toolbox,
        (checkpoint, history): (&'a Checkpoint, &'a Mutex<History>),
        name: &str,
        calls: &'a [Planned],
    ) -> Result<Self, CheckpointError> {
        let (digest, after) = (digest_of(calls)?, checkpoint.take_trail());
        let reply = fingerprint(&Vec::from_iter(calls.iter().map(|it| &it.call)))?;
        let name = lock(history).known_name(name, &reply, &after);
        let Some((origin, earlier)) = lock(history).begin(&name, &digest) else {
            let why = format!("{name:?} is the name of two turns; give each a name of its own");
            return Err(CheckpointError::Unsuitable(why));
        };
        let has_other_calls = earlier.as_ref().is_some_and(|it| *it != digest);
        let replaces_another = lock(history).note_replaced(&origin, &after) && earlier.is_none();
        lock(history).note_met(&origin, calls.iter().map(|it| it.content.clone()));
        let own_row = Origin { calls: Some(digest), reply, after, ..origin.clone() };
        let (earlier_effects, reminder) = Default::default();
        let turn = Self {
            toolbox,
            checkpoint,
            history,
            calls,
            origin,
            own_row,
            earlier_effects,
            reminder,
        };

        let has_unanswered_call = lock(history).has_unanswered_call(&turn.origin.turn);
        // A call that was held back has only a result, which is not found again in another order.
        let (unasked, new) = turn.unmatched(calls);
        let was_put_off = new
            .iter()
            .any(|at| lock(history).was_left_to_a_later_turn(&calls[*at].family, &turn.own_row));
        // A turn from 0.2 did not save its calls, and a crash can come before they are saved.
        let has_changed = has_other_calls
            || replaces_another
            || has_unanswered_call
            || was_put_off
            || !unasked.is_empty();
        if has_changed {
            let left_behind = lock(history).left_behind(&turn.origin);
            for (step, mut origin) in left_behind {
                origin.effect.iter_mut().for_each(|it| it.is_forgotten = true);
                origin.within.clone_from(&turn.origin.within);
                checkpoint.move_effect(&step, origin).await?;
            }
        }
        for index in turn.unmatched(calls).1 {
            let Some(step) = lock(history).unclaimed(&calls[index].family, &turn.origin) else {
                continue;
            };
            turn.claim(&step, index, &calls[index]).await?;
        }
        while let Some((step, index)) = turn.likeliest_rewording(calls) {
            turn.claim(&step, index, &calls[index]).await?;
        }
        if earlier != turn.own_row.calls {
            checkpoint.save_turn(&turn.own_row).await?;
        }
        let earlier_effects = turn.effects();
        let reminder = turn.reminder().filter(|_| has_changed);
        Ok(Self {
            earlier_effects: Mutex::new(earlier_effects),
            reminder: Mutex::new(reminder),
            ..turn
        })
    }

    /// A forgotten effect, and the new call to its tool that has most of its words. That only decides
    /// which call gets its result: the turn's other new calls to the tool are not run either.
    fn likeliest_rewording(&self, calls: &[Planned]) -> Option<(String, usize)> {
        lock(self.history).forgotten(&self.origin).next()?;
        let (new, history) = (self.unmatched(calls).1, lock(self.history));
        let was_asked = |it: &Planned| {
            history
                .questions
                .get(it.call.name())
                .is_some_and(|all| all.values().any(|asked| asked.0.arguments == it.call.arguments))
        };
        // A tool that names its effects has said which calls are the same.
        let new = new
            .into_iter()
            .filter(|at| calls[*at].terms.effect_name.is_none() && !was_asked(&calls[*at]));
        let pairs = new.flat_map(|at| {
            history
                .forgotten(&self.origin)
                .filter(move |step| tool_of(step) == calls[at].call.name())
                .map(move |step| (step, at))
        });
        let in_common = |(step, at): &(&str, usize)| {
            shared_words(&history.effect(step).arguments, &calls[*at]).len()
        };
        pairs.min_by_key(|pair| Reverse(in_common(pair))).map(|(step, at)| (step.into(), at))
    }

    /// The earlier calls that this turn may have reworded, if this call may be one of them too.
    pub(super) async fn may_reword(
        &self,
        planned: &Planned,
    ) -> Result<Option<String>, CheckpointError> {
        if planned.terms.effect_name.is_some() {
            return Ok(None);
        }
        let is_reworded = |(step, asked_for): &(String, String)| {
            tool_of(step) == planned.call.name() && family_of(step) != asked_for
        };
        let mut steps =
            Vec::from_iter(self.effects().into_iter().filter(is_reworded).map(|it| it.0));
        if steps.is_empty() {
            steps.extend(self.hold_back_once(planned).await?);
        }
        let calls = Vec::from_iter(steps.iter().map(|step| self.describe(step)));
        Ok((!calls.is_empty()).then(|| calls.join("; ")))
    }

    /// An effect that an earlier turn's call was taken for, although this call may be the one.
    async fn hold_back_once(&self, planned: &Planned) -> Result<Option<String>, CheckpointError> {
        let own = (planned.family.clone(), self.origin.turn.clone());
        let is_it = |step: &str, effect: &EffectOrigin| {
            tool_of(step) == planned.call.name()
                && is_as_alike(effect, planned)
                && effect.held_back.iter().all(|it| it.0 != own.0 || *it == own)
        };
        let Some((step, mut origin)) = lock(self.history).find_lent(&self.origin, is_it) else {
            return Ok(None);
        };
        origin.effect.iter_mut().for_each(|it| it.held_back.push(own.clone()));
        self.checkpoint.move_effect(&step, origin).await?;
        Ok(Some(step))
    }

    /// Whether the call may be the one in `step`, made by a conversation that has started over under
    /// other names. With no step before the turn, nothing else tells. It is true for one turn only.
    pub(super) async fn may_have_begun_again(
        &self,
        planned: &Planned,
        step: &str,
    ) -> Result<bool, CheckpointError> {
        let own = (planned.family.clone(), self.origin.turn.clone());
        let is_unexplained = self.own_row.calls.is_some() && self.own_row.after.is_empty();
        let origin = lock(self.history).passed_over(step, &self.origin).filter(|_| is_unexplained);
        let Some(mut origin) = origin else { return Ok(false) };
        let held_back = &mut origin.effect.get_or_insert_default().held_back;
        if let Some(first) = held_back.iter().find(|it| it.0 == own.0) {
            return Ok(*first == own);
        }
        held_back.push(own);
        self.checkpoint.move_effect(step, origin).await.map(|()| true)
    }

    fn effects(&self) -> Vec<(String, String)> {
        lock(self.history).effects_of(&self.origin.turn)
    }

    /// The turn's earlier effects that no call asks for, and the calls that have no earlier effect.
    fn unmatched(&self, calls: &[Planned]) -> (Vec<(String, String)>, Vec<usize>) {
        let mut effects = self.effects();
        let is_new = |index: &usize| take_asked_for(&mut effects, &calls[*index]).is_none();
        let new = Vec::from_iter((0..calls.len()).filter(is_new));
        (effects, new)
    }

    pub(super) fn take_earlier_effect(&self, planned: &Planned) -> Option<String> {
        let step = take_asked_for(&mut lock(&self.earlier_effects), planned)?;
        lock(self.history).note_current(&step);
        Some(step)
    }

    /// Whether a saved result agrees with the `earlier` effect that the call has been matched with now.
    pub(super) fn is_still_true(
        &self,
        saved: &ToolResult,
        planned: &Planned,
        earlier: Option<&str>,
    ) -> bool {
        match (earlier, saved.stands_for.as_deref()) {
            (Some(step), stood_for) if family_of(step) != planned.family => stood_for == Some(step),
            (Some(_), stood_for) => saved.status().is_answered() && stood_for.is_none(),
            // A later call may have proved to be the one, and the model has acted on this result since.
            (None, stood_for) => stood_for.is_none_or(|it| lock(self.history).has_effect(it)),
        }
    }

    /// Makes an earlier effect the answer to this call.
    async fn claim(
        &self,
        step: &str,
        index: usize,
        planned: &Planned,
    ) -> Result<(), CheckpointError> {
        let earlier = lock(self.history).effect(step);
        let effect = Some(EffectOrigin {
            asked_for: planned.family.clone(),
            is_forgotten: false,
            shared_words: shared_words(&earlier.arguments, planned),
            held_back: Vec::new(),
            ..earlier
        });
        let origin = Origin { order: (self.origin.order.0, index), effect, ..self.origin.clone() };
        self.checkpoint.move_effect(step, origin).await?;
        lock(self.history).note_current(step);
        Ok(())
    }

    fn reminder(&self) -> Option<String> {
        let history = lock(self.history);
        // One that may not have happened, and is safe to send again, had better be asked for again.
        let steps = history.forgotten(&self.origin).filter(|it| !history.is_resendable(it));
        let steps = Vec::from_iter(steps.take(MOST_NAMED).map(str::to_owned));
        drop(history);
        let calls = Vec::from_iter(steps.iter().map(|step| self.describe(step))).join("; ");
        let lead =
            "This job was interrupted. Before that, it made these calls, so do not repeat them";
        (!steps.is_empty()).then(|| format!("{lead}: {calls}."))
    }

    pub(super) fn describe(&self, step: &str) -> String {
        format!("{} {}", tool_of(step), lock(self.history).effect(step).arguments).trim_end().into()
    }
}

/// It does not depend on their ids or their order.
fn digest_of(calls: &[Planned]) -> Result<String, CheckpointError> {
    let mut contents = Vec::from_iter(calls.iter().map(|it| &it.content));
    contents.sort();
    fingerprint(&contents)
}

pub(super) fn tool_of(step: &str) -> &str {
    step.split('/').nth(1).unwrap_or_default()
}

pub(super) fn shared_words(arguments: &str, call: &Planned) -> BTreeSet<String> {
    let words = |text: &str| {
        BTreeSet::from_iter(text.split(|it: char| !it.is_alphanumeric()).map(String::from))
    };
    &words(arguments) & &words(&call.summary())
}

/// Whether `call` has anything in common with the effect that the call which was taken for it lacks.
fn is_as_alike(effect: &EffectOrigin, call: &Planned) -> bool {
    !shared_words(&effect.arguments, call).is_subset(&effect.shared_words)
}

fn take_asked_for(effects: &mut Vec<(String, String)>, planned: &Planned) -> Option<String> {
    let at = effects.iter().position(|(_, family)| *family == planned.family)?;
    Some(effects.remove(at).0)
}
