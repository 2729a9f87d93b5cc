//! Finds the step of a call's effect, and has the effect there if nobody has.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tower_belay::{Effect, Failure, Outcome};

use super::{Call, Taking};
use crate::checkpoint::{
    CheckpointError, EffectOrigin, Lookup, Origin, Step, WHILE_TAKEN, family_of,
};
use crate::toolbox::effects::Planned;
use crate::toolbox::result::{Output, Saved};
use crate::toolbox::{Guard, ToolResult, unacceptable};
use crate::util::lock;

/// What an effect's step keeps.
#[derive(Serialize, Deserialize)]
struct Receipt {
    /// The step of the call that had the effect.
    by: String,
    result: Saved,
}

pub(super) enum Found<'a> {
    /// The result that makes it needless to run the call.
    Known(Box<ToolResult>),
    /// The same, for a new call that asks for an effect again.
    Repeat(Box<ToolResult>),
    /// The call is to be run, in this step if it has an effect.
    Due(Option<Due<'a>>),
}

pub(super) struct Due<'a> {
    pub(super) name: String,
    step: Box<Step<'a>>,
}

impl Due<'_> {
    pub(super) fn has_begun(&self) -> bool {
        self.step.is_unsettled()
    }
}

enum State<'a> {
    /// With the step of the call that had it.
    Done(ToolResult, String),
    /// An operator has resolved it, with a result of their own.
    Resolved(ToolResult),
    Stopped(Failure),
    Due(Box<Step<'a>>),
}

impl Taking<'_> {
    /// `earlier` is the call's own step, from when its turn was taken before. A call that `was_in_doubt`
    /// then asks for no further effect.
    pub(super) async fn find_effect<'a>(
        &self,
        call: &'a Call<'_>,
        earlier: Option<String>,
        was_in_doubt: bool,
    ) -> Result<Found<'a>, CheckpointError> {
        let (planned, known) = (call.planned, |result| Ok(Found::Known(Box::new(result))));
        let repeat = |result| Ok(Found::Repeat(Box::new(result)));
        if let Some(step) = earlier {
            let is_same = family_of(&step) == planned.family;
            let content = lock(self.history).effect(&step).content;
            match self.state_to_tell(call, &step).await? {
                State::Done(result, _) | State::Resolved(result) if !is_same => {
                    return known(result.in_place_of(&planned.call, &step, &self.describe(&step)));
                }
                State::Done(result, _) if content.is_empty() || content == planned.content => {
                    return known(result.for_call(&planned.call));
                }
                State::Done(result, _) | State::Resolved(result) => {
                    return known(result.repeated_for(&planned.call));
                }
                State::Due(due) if is_same => {
                    return Ok(Found::Due(Some(Due { name: step, step: due })));
                }
                State::Stopped(failure) => return known(self.stopped(call, &step, failure)),
                State::Due(mut due) => {
                    if let Some(doubt) = due.abandon().await? {
                        return known(self.stopped(call, &step, doubt));
                    }
                }
            }
        }
        let taken_for = lock(self.history).taken_for(&planned.family);
        if let Some(step) = taken_for {
            let has_tried_itself = self.has_tried_itself(planned);
            // A call with an approver's arguments is that effect's own, where a rewording only may be.
            let amended = lock(self.history).effect(&step).amended;
            let state = match amended.is_some_and(|it| it.1 == planned.family) && !has_tried_itself
            {
                true => self.state_to_tell(call, &step).await?,
                false => self.state(call, &step).await?,
            };
            match state {
                State::Stopped(failure) if failure.is_in_doubt() => {
                    return repeat(self.stopped(call, &step, failure));
                }
                // The model has only heard of a doubt. It is told of the result before it may call again.
                State::Resolved(result) if !has_tried_itself => {
                    lock(self.history).forget_taken_for(&planned.family);
                    return known(result.in_place_of(&planned.call, &step, &self.describe(&step)));
                }
                _ => {}
            }
        }
        let renamed = lock(self.history).under_another_name(&planned.content, &planned.family);
        if let Some(step) = renamed {
            match self.state_to_tell(call, &step).await? {
                State::Done(..) if planned.terms.effect_name.is_none() && !was_in_doubt => {}
                State::Done(result, _) => return repeat(result.repeated_for(&planned.call)),
                State::Resolved(result) => return known(result.repeated_for(&planned.call)),
                State::Stopped(failure) => return repeat(self.unanswered(call, failure)),
                State::Due(step_due) => {
                    return Ok(Found::Due(Some(Due { name: step, step: step_due })));
                }
            }
        }
        let latest = lock(self.history).latest(&planned.family);
        if !planned.has_effect() && latest.is_none() {
            return Ok(Found::Due(None));
        }
        let mut number = latest.unwrap_or(0);
        let due = loop {
            let name = format!("{}/{number}", planned.family);
            match self.state_to_tell(call, &name).await? {
                State::Due(step) => break Due { name, step },
                State::Stopped(failure) => return repeat(self.unanswered(call, failure)),
                // Another worker has taken this same turn meanwhile.
                State::Done(result, by)
                    if by == call.place && !lock(self.history).has_effect(&name) =>
                {
                    return known(result.for_call(&planned.call));
                }
                State::Done(result, _) if planned.terms.effect_name.is_none() && !was_in_doubt => {
                    if self.may_have_begun_again(planned, &name).await? {
                        let earlier = self.describe(&name);
                        return known(result.in_place_of(&planned.call, &name, &earlier));
                    }
                    number += 1
                }
                State::Done(result, _) => return repeat(result.repeated_for(&planned.call)),
                State::Resolved(result) => return known(result.repeated_for(&planned.call)),
            }
        };
        match self.may_reword(planned).await? {
            Some(earlier) => known(ToolResult::held_back(&planned.call, &earlier)),
            None => Ok(Found::Due(Some(due))),
        }
    }

    /// Whether this very turn has been let through to the call's own effect before.
    fn has_tried_itself(&self, planned: &Planned) -> bool {
        lock(self.history).latest_turn(&planned.family) == Some(&self.origin.turn)
    }

    /// Whether the approver has changed `call` into one that may have run already.
    pub(super) async fn is_changed_into_a_doubt(
        &self,
        call: &Call<'_>,
        amended: &Planned,
    ) -> Result<bool, CheckpointError> {
        let latest = lock(self.history)
            .latest(&amended.family)
            .filter(|_| amended.family != call.planned.family);
        let Some(number) = latest else { return Ok(false) };
        Ok(match self.state(call, &format!("{}/{number}", amended.family)).await? {
            State::Stopped(failure) => failure.is_in_doubt(),
            State::Due(step) => step.is_unsettled(),
            State::Done(..) | State::Resolved(_) => false,
        })
    }

    fn stopped(&self, call: &Call, step: &str, failure: Failure) -> ToolResult {
        let mut result = self.unanswered(call, failure);
        if family_of(step) != call.planned.family {
            lock(self.history).note_taken_for(&call.planned.family, step);
            result.add_note(&format!(
                "This call was not run. The doubt is about an earlier one: {}.",
                self.describe(step)
            ));
        }
        result
    }

    /// Once the model has been told how a doubt was resolved, that effect is like any that is done.
    async fn state_to_tell<'a>(
        &self,
        call: &'a Call<'_>,
        step: &str,
    ) -> Result<State<'a>, CheckpointError> {
        let result = match self.state(call, step).await? {
            State::Resolved(result) => result,
            state => return Ok(state),
        };
        if !call.checkpoint.is_first_told(step, &self.origin).await? {
            return Ok(State::Done(result, String::new()));
        }
        // So far, the run has only counted a failure for it.
        self.toolbox.0.budget.count_success();
        self.toolbox.count_repeat(call.planned, &result);
        Ok(State::Resolved(result))
    }

    async fn state<'a>(
        &self,
        call: &'a Call<'_>,
        step: &str,
    ) -> Result<State<'a>, CheckpointError> {
        let saved = loop {
            match call
                .checkpoint
                .look_up::<Value>(step, String::new(), call.planned.step_effect())
                .await?
            {
                Lookup::Due(step) => return Ok(State::Due(step)),
                Lookup::Ended(Err(failure)) => return Ok(State::Stopped(failure)),
                Lookup::Ended(Ok(saved)) => break saved.value,
                Lookup::Taken => tokio::time::sleep(WHILE_TAKEN).await,
            }
        };
        let decision = self.decision_on(call, step).await?;
        let noted = |mut result: ToolResult| {
            decision.iter().for_each(|it| result.add_decision(it.arguments.as_ref(), &it.note));
            result
        };
        Ok(match Receipt::deserialize(&saved) {
            Ok(Receipt { result, by }) => State::Done(noted(result.into()), by),
            Err(_) => {
                let mut outcome = Outcome::from(Output::of(saved));
                outcome.provenance = outcome.provenance.with_source(call.planned.call.name());
                let most = self.toolbox.0.max_result;
                State::Resolved(noted(ToolResult::new(&call.planned.call, Ok(outcome), most)))
            }
        })
    }

    /// `None` if the step's row has changed since it was read, and the call has not been run.
    pub(super) async fn have_effect(
        &self,
        call: &Call<'_>,
        approved: &Planned,
        Due { name, mut step }: Due<'_>,
    ) -> Result<Option<ToolResult>, CheckpointError> {
        let key = approved.terms.key.clone().map(|key| step.use_key(key));
        self.note_effect(call, approved, &name, &mut step);
        // A plain turn saves no results, so only this row can replay a failure.
        step.may_be_premise = self.own_row.calls.is_none();
        let mut answer = None;
        let work = async {
            let result = answer.insert(self.toolbox.answer(approved, Guard::Checkpoint(key)).await);
            if result.status().is_answered() {
                return Ok(Outcome::from(Receipt {
                    by: call.place.clone(),
                    result: result.clone().into(),
                }));
            }
            Err(result
                .failure()
                .cloned()
                .unwrap_or_else(|| unacceptable("the tool reported an error")))
        };
        Ok(match (step.perform(work).await?, answer) {
            (Some(Err(failure)), _) if failure.is_in_doubt() => {
                Some(self.unanswered(call, failure))
            }
            (None, None) => {
                lock(self.history).remove_effect(&name);
                None
            }
            (_, result) => result,
        })
    }

    pub(super) async fn record_doubt(
        &self,
        call: &Call<'_>,
        doubt: &Failure,
    ) -> Result<(), CheckpointError> {
        let name = format!("{}/0", call.planned.family);
        if let Some(mut step) = call.checkpoint.take(&name, String::new(), Effect::Once).await? {
            self.note_effect(call, call.planned, &name, &mut step);
            step.perform(std::future::ready(Err::<Outcome<()>, _>(doubt.clone()))).await?;
        }
        Ok(())
    }

    fn note_effect(&self, call: &Call, approved: &Planned, name: &str, step: &mut Step) {
        let arguments = approved.summary();
        let (content, asked_for) = (call.planned.content.clone(), call.planned.family.clone());
        let amended = (approved.content != content)
            .then(|| (approved.content.clone(), approved.family.clone()));
        let first_asked_in = lock(self.history).other_askers(name, &call.origin.turn);
        let effect = Some(EffectOrigin {
            first_asked_in,
            content,
            arguments,
            asked_for,
            amended,
            ..EffectOrigin::default()
        });
        let origin = Origin { effect, ..call.origin.clone() };
        lock(self.history).add_effect(name, origin.clone(), true, true);
        step.set_origin(origin);
    }
}
