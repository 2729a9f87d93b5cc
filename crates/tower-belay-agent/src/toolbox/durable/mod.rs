//! A turn that survives its process, and can wait for approval.
//!
//! Each call's result is a step, so that a conversation replays as it happened. An effect is a second
//! step, named after what it does, so that any later call finds it.

mod approval;
mod effect;
mod inside;
mod outside;
mod resuming;

use std::sync::Mutex;

use futures_util::future::join_all;
use tower_belay::{Effect, Failure, Run};

use self::approval::Consent;
use self::effect::{Due, Found};
use super::context::JOB;
use super::effects::{EffectLog, Planned, Settled};
use super::result::Saved;
use super::{Guard, ToolCall, ToolResult, Toolbox, in_order, unacceptable};
use crate::Status;
use crate::checkpoint::{
    Checkpoint, CheckpointError, EXPIRED, History, Letdowns, Origin, WHILE_TAKEN, fingerprint,
    question_name, replay_failure, replayed,
};
use crate::util::lock;

/// How [`Toolbox::turn_in`] ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Turn {
    /// Every call has its result, in the order of the calls.
    Done(Vec<ToolResult>),
    /// These calls wait for [approval](crate::checkpoint::awaiting_approval). Those before the first
    /// have run. Once they are decided, take the same turn again, in this process or another.
    Paused(Vec<ToolCall>),
}

/// A turn that is being taken.
struct Taking<'a> {
    toolbox: &'a Toolbox,
    checkpoint: &'a Checkpoint,
    history: &'a Mutex<History>,
    calls: &'a [Planned],
    origin: Origin,
    /// The origin of its own row, which says more than its calls' do.
    own_row: Origin,
    /// The effects that it had when it was taken before: each step, and the family that was asked for.
    earlier_effects: Mutex<Vec<(String, String)>>,
    /// What the model has to be told with its next new result.
    reminder: Mutex<Option<String>>,
}

/// One of its calls.
struct Call<'a> {
    planned: &'a Planned,
    /// The name of its result's step.
    place: String,
    origin: Origin,
    /// It reports under the tool's name.
    checkpoint: Checkpoint,
}

enum Answer {
    Fresh(ToolResult),
    Replayed(ToolResult),
    AwaitsApproval,
    /// An earlier call needs a person.
    Held,
}

impl Answer {
    /// A plain turn may come when the checkpoint is closed, so the run has to know what it must not repeat.
    fn tell_run(&self, planned: &Planned) {
        let Some(run) = Run::current().filter(|_| planned.has_effect()) else { return };
        let settled = match self {
            Self::Fresh(it) | Self::Replayed(it) if it.status() == Status::InDoubt => {
                Some(Settled::InDoubt)
            }
            Self::Fresh(it) if it.status() == Status::Skipped => return,
            _ if planned.terms.effect_name.is_none() => None,
            Self::Fresh(it) | Self::Replayed(it) if it.status().is_answered() => {
                Some(Settled::Done)
            }
            Self::Fresh(it) | Self::Replayed(it) if !it.is_rejected() => None,
            _ => Some(Settled::Unapproved),
        };
        run.state::<EffectLog>().settle(planned, settled);
    }
}

impl Toolbox {
    /// Like [`turn`](Self::turn), but each call is journalled, so that a killed agent can resume.
    ///
    /// Give each turn a `name` that no other in the checkpoint has, and make the model's reply a step too. Results that were
    /// saved come back as they were. A `Once` call that was cut off is in doubt, and is listed by
    /// [`Checkpoint::in_doubt`]. Calls that a limit skipped are tried again.
    ///
    /// If a resumed model gives the turn other calls, it is told of the effects that it has had, and
    /// its next call to the same tool gets the first result and is not run.
    pub async fn turn_in(
        &self,
        checkpoint: &Checkpoint,
        name: &str,
        calls: impl IntoIterator<Item = ToolCall>,
    ) -> Result<Turn, CheckpointError> {
        self.take_turn(checkpoint, name, calls.into_iter().collect(), false).await
    }

    /// If it `stops_at_doubt`, the calls after one that is in doubt are held, and the turn is paused.
    pub(crate) async fn take_turn(
        &self,
        checkpoint: &Checkpoint,
        name: &str,
        calls: Vec<ToolCall>,
        stops_at_doubt: bool,
    ) -> Result<Turn, CheckpointError> {
        let mut calls = self.plan_all(calls).await;
        let history = checkpoint.history_for(name).await?;
        for call in &mut calls {
            let stored = call.family_as_spelt().filter(|it| lock(history).latest(it).is_some());
            let (tool, is_named) = (call.call.name(), call.terms.effect_name.is_some());
            let name = |arguments: &str| {
                let planned = self.plan(ToolCall::new("", tool, arguments));
                planned.terms.effect_name.map(|_| planned.family)
            };
            let stored = stored.or_else(|| {
                is_named.then(|| lock(history).former_family(tool, &call.family, name))?
            });
            call.family = stored.unwrap_or_else(|| call.family.clone());
        }
        let take = async {
            let turn = Taking::begin(self, (checkpoint, history), name, &calls).await?;
            checkpoint.saving_time(&turn.own_row, Box::pin(turn.take(stops_at_doubt))).await
        };
        checkpoint.in_run(JOB.scope(checkpoint.name().into(), take)).await
    }
}

impl Taking<'_> {
    async fn take(&self, stops_at_doubt: bool) -> Result<Turn, CheckpointError> {
        let (mut results, mut fresh, mut waiting, mut index) =
            (Vec::new(), Vec::new(), Vec::new(), 0);
        for group in in_order(self.calls) {
            let has_doubt = results.iter().map(ToolResult::status).any(|it| it == Status::InDoubt);
            let may_run = waiting.is_empty() && !(stops_at_doubt && has_doubt);
            let answers =
                Vec::from_iter((index..).zip(group).map(|(at, it)| self.answer(at, it, may_run)));
            // One call's trouble with the store must not cut off another.
            for (planned, answer) in group.iter().zip(join_all(answers).await) {
                let answer = answer?;
                answer.tell_run(planned);
                match answer {
                    Answer::Fresh(result) => {
                        fresh.push(results.len());
                        results.push(result);
                    }
                    Answer::Replayed(result) => {
                        let failure = result
                            .failure()
                            .map(|it| replayed(&self.place(results.len()), it.clone()));
                        replay_failure(failure.as_ref()).await;
                        results.push(result);
                    }
                    Answer::AwaitsApproval => waiting.push(planned.call.clone()),
                    Answer::Held => {}
                }
            }
            index += group.len();
        }
        if results.len() < self.calls.len() {
            lock(self.history).note_paused(&self.origin);
            self.checkpoint.with_letdowns(Letdowns::keep_all);
            return Ok(Turn::Paused(waiting));
        }
        self.checkpoint.note_passed(&self.origin.turn);
        self.checkpoint.with_letdowns(|it| self.note_letdowns(&results, it));
        self.toolbox.end_turn(self.calls).await;
        if self.toolbox.count_turn(fresh.into_iter().map(|at| &results[at])) {
            // Any row saves the run's failures in a row, and this may be the process's last.
            self.checkpoint.save_turn(&self.own_row).await?;
        }
        lock(self.history).complete(&self.origin);
        Ok(Turn::Done(results))
    }

    fn note_letdowns(&self, results: &[ToolResult], letdowns: &mut Letdowns) {
        // One turn's calls do not rest on each other, so its effects follow only earlier turns.
        if self
            .calls
            .iter()
            .zip(results)
            .any(|(call, it)| call.has_effect() && it.status().is_answered())
        {
            letdowns.had_effect();
        }
        for (index, result) in results.iter().enumerate() {
            match result.status() {
                Status::InDoubt => return letdowns.met_doubt(),
                Status::Skipped => return letdowns.keep_all(),
                Status::Failed => letdowns.call_failed(self.place(index), result.failure()),
                Status::Succeeded | Status::Degraded => {}
            }
        }
    }

    /// The name of the step that has a call's result.
    fn place(&self, index: usize) -> String {
        format!("{}/{index}", self.origin.turn)
    }

    async fn answer(
        &self,
        index: usize,
        planned: &Planned,
        may_run: bool,
    ) -> Result<Answer, CheckpointError> {
        let call = &Call {
            planned,
            place: self.place(index),
            origin: Origin { order: (self.origin.order.0, index), ..self.origin.clone() },
            checkpoint: self
                .checkpoint
                .clone()
                .events(self.toolbox.0.events.clone().tool(planned.call.name())),
        };
        let step = loop {
            match call
                .checkpoint
                .take(&call.place, fingerprint(&planned.call)?, Effect::Repeatable)
                .await?
            {
                Some(step) => break step,
                None => tokio::time::sleep(WHILE_TAKEN).await,
            }
        };
        let saved = step.saved::<Saved>().and_then(|(input, saved)| {
            let result = ToolResult::from(saved);
            let as_before = ToolCall { id: result.id().into(), ..planned.call.clone() };
            (fingerprint(&as_before).ok()? == input).then(|| result.for_call(&planned.call))
        });
        // A doubt may have been resolved since, so it is looked into again.
        let was_in_doubt = saved.as_ref().is_some_and(|it| it.status() == Status::InDoubt);
        let earlier = self.take_earlier_effect(planned);
        let stands =
            |it: &ToolResult| !was_in_doubt && self.is_still_true(it, planned, earlier.as_deref());
        let mut result = match saved.clone().filter(stands) {
            Some(result) if lock(&self.reminder).is_none() => return Ok(Answer::Replayed(result)),
            Some(result) => result,
            None => match self.settle(call, earlier, was_in_doubt, may_run).await? {
                Answer::Fresh(result) => result,
                other => return Ok(other),
            },
        };
        // The same words keep the model's saved replies valid.
        let reminder = lock(&self.reminder).take();
        let is_same = was_in_doubt && result.status() == Status::InDoubt && reminder.is_none();
        if let Some(saved) = saved.filter(|_| is_same) {
            return Ok(Answer::Replayed(saved));
        }
        reminder.iter().for_each(|it| result.add_note(it));
        if result.status() != Status::Skipped {
            step.perform(std::future::ready(Ok(Saved::from(result.clone()).into()))).await?;
        }
        Ok(Answer::Fresh(result))
    }

    /// Finds the call's result among the run's effects, or runs it if it may.
    async fn settle(
        &self,
        call: &Call<'_>,
        mut earlier: Option<String>,
        was_in_doubt: bool,
        may_run: bool,
    ) -> Result<Answer, CheckpointError> {
        loop {
            let effect = match self.find_effect(call, earlier.take(), was_in_doubt).await? {
                Found::Repeat(result) if !was_in_doubt => {
                    let result = self.toolbox.count_unrun(call.planned, *result).await;
                    return Ok(Answer::Fresh(result));
                }
                Found::Known(result) | Found::Repeat(result) => return Ok(Answer::Fresh(*result)),
                Found::Due(effect) => effect,
            };
            let scope = match &effect {
                Some(effect) => effect.name.clone(),
                None => lock(self.history).first_name(&self.own_row).into(),
            };
            let has_begun = effect.as_ref().is_some_and(|it| it.has_begun());
            let (note, arguments) = match self.consent(call, &scope, has_begun).await? {
                Consent::Pending => return Ok(Answer::AwaitsApproval),
                _ if !may_run => return Ok(Answer::Held),
                Consent::Refused(note) => return Ok(Answer::Fresh(self.refuse(call, &note).await)),
                Consent::Given(note, arguments) => (note, arguments),
            };
            let result = match arguments.clone().map(|it| self.toolbox.amended(call.planned, it)) {
                None => self.run(call, call.planned, effect).await?,
                Some(Ok(it)) if !has_begun && self.is_changed_into_a_doubt(call, &it).await? => {
                    let why = "a call with the approver's arguments is still in doubt.";
                    Some(self.unanswered(call, unacceptable(why)))
                }
                Some(Ok(amended)) => self.run(call, &amended, effect).await?,
                Some(Err(failure)) => Some(self.unanswered(call, failure)),
            };
            let Some(mut result) = result else { continue };
            // The model may now make the changed call itself, and a person may reject that. So its
            // first call must not bring these arguments back unasked.
            if arguments.is_some() && matches!(result.status(), Status::Failed | Status::Skipped) {
                call.checkpoint
                    .spend_approval(&question_name(&scope, &call.planned.content))
                    .await?;
            }
            result.add_decision(arguments.as_ref(), &note);
            return Ok(Answer::Fresh(result));
        }
    }

    async fn refuse(&self, call: &Call<'_>, note: &str) -> ToolResult {
        let has_expired = note == EXPIRED;
        let mut result = ToolResult::rejected(&call.planned.call, has_expired);
        result.add_decision(None, if has_expired { "" } else { note });
        self.toolbox.count_unrun(call.planned, result).await
    }

    /// Runs `approved` as the answer to `call`. `None` if its effect has to be looked for again.
    async fn run(
        &self,
        call: &Call<'_>,
        approved: &Planned,
        effect: Option<Due<'_>>,
    ) -> Result<Option<ToolResult>, CheckpointError> {
        if let Some(effect) = effect {
            return self.have_effect(call, approved, effect).await;
        }
        let result = self.toolbox.answer(approved, Guard::Checkpoint(None)).await;
        // A call that is declared repeatable may still leave an effect in doubt, through a stack inside it.
        if let Some(doubt) = result.failure().filter(|it| it.is_in_doubt()) {
            self.record_doubt(call, doubt).await?;
        }
        Ok(Some(result))
    }

    fn unanswered(&self, call: &Call, failure: Failure) -> ToolResult {
        ToolResult::new(&call.planned.call, Err(failure), self.toolbox.0.max_result)
    }
}
