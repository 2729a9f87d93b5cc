//! A turn that survives its process, and can wait for approval.
//!
//! Each call's result is a step, so that a conversation replays as it happened. An effect is a second
//! step, named after the effect, so that any later call finds it.

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tower_belay::{Effect, Failure, Kind, Outcome};

use super::effects::{Identity, Terms};
use super::result::{Output, Saved};
use super::{Guard, ToolCall, ToolResult, Toolbox, unacceptable};
use crate::Status;
use crate::checkpoint::{
    Checkpoint, CheckpointError, Decision, Lookup, Step, WHILE_TAKEN, fingerprint,
};

/// How [`Toolbox::turn_in`] ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Turn {
    /// Every call has its result, in the order of the calls.
    Done(Vec<ToolResult>),
    /// These calls wait for [approval](crate::checkpoint::awaiting_approval). The others have run.
    /// Once they are decided, take the same turn again, in this process or another.
    Paused(Vec<ToolCall>),
}

/// What an effect's step keeps.
#[derive(Serialize, Deserialize)]
struct Receipt {
    /// The step of the call that had the effect.
    by: String,
    result: Saved,
}

impl Toolbox {
    /// Like [`turn`](Self::turn), but each call is journalled, so that a killed agent can resume.
    ///
    /// Give each turn a `name` of its own, and make the model's reply a step too. Results that were
    /// saved come back as they were. A `Once` call that was cut off is in doubt, and is listed by
    /// [`Checkpoint::in_doubt`]. Calls that a limit skipped are tried again.
    pub async fn turn_in(
        &self,
        checkpoint: &Checkpoint,
        name: &str,
        calls: impl IntoIterator<Item = ToolCall>,
    ) -> Result<Turn, CheckpointError> {
        let calls: Vec<_> = calls.into_iter().collect();
        let answers: Vec<_> = (0..calls.len())
            .map(|index| self.answer_in(checkpoint, format!("{name}/{index}"), &calls[index]))
            .collect();
        // One call's trouble with the store must not cut off another's effect.
        let answers = checkpoint.in_run(join_all(answers)).await;
        let (mut results, mut waiting) = (Vec::new(), Vec::new());
        for (call, answer) in calls.iter().zip(answers) {
            match answer? {
                Some(result) => results.push(result),
                None => waiting.push(call.clone()),
            }
        }
        Ok(if waiting.is_empty() { Turn::Done(results) } else { Turn::Paused(waiting) })
    }

    /// `None` while the call waits for approval.
    async fn answer_in(
        &self,
        checkpoint: &Checkpoint,
        place: String,
        call: &ToolCall,
    ) -> Result<Option<ToolResult>, CheckpointError> {
        let checkpoint = &checkpoint.clone().events(self.0.events.clone().tool(call.name()));
        let step = loop {
            match checkpoint
                .look_up::<Saved>(&place, fingerprint(call)?, Effect::Repeatable)
                .await?
            {
                Lookup::Ended(Ok(saved)) => return Ok(Some(saved.value.into())),
                Lookup::Ended(Err(failure)) => return Ok(Some(self.unanswered(call, failure))),
                Lookup::Taken => tokio::time::sleep(WHILE_TAKEN).await,
                Lookup::Due(step) => break step,
            }
        };
        let (Terms { needs_approval, .. }, identity) = self.terms(call);
        let mut effect = None;
        let mut result = None;
        if let Some(identity) = identity {
            match self.find_effect(checkpoint, &place, call, &identity).await? {
                Ok(due) => effect = Some(due),
                Err(known) => result = Some(known),
            }
        }
        let mut note = None;
        if needs_approval && result.is_none() {
            let Some(Decision { approved, note: said }) = checkpoint.ask(&place, call).await?
            else {
                return Ok(None);
            };
            note = Some(said).filter(|it| !it.is_empty());
            if !approved {
                result = Some(ToolResult::rejected(call));
            }
        }
        let mut result = match (result, effect) {
            (Some(result), _) => result,
            (None, Some(effect)) => self.have_effect(effect, &place, call).await?,
            (None, None) => self.answer(call, Guard::Checkpoint).await,
        };
        note.iter().for_each(|note| result.add_note(&format!("The approver's note: {note}")));
        if result.status() != Status::Skipped {
            step.perform(std::future::ready(Ok(Saved::from(result.clone()).into()))).await?;
        }
        Ok(Some(result))
    }

    /// The step in which to have the effect, or else the result that makes it needless.
    async fn find_effect<'a>(
        &self,
        checkpoint: &'a Checkpoint,
        place: &str,
        call: &ToolCall,
        identity: &Identity,
    ) -> Result<Result<Step<'a>, ToolResult>, CheckpointError> {
        let mut times_done = 0;
        loop {
            let name = format!("effect/{}/{}/{times_done}", call.name, identity.label());
            let saved =
                match checkpoint.look_up::<Value>(&name, String::new(), Effect::Once).await? {
                    Lookup::Due(step) => return Ok(Ok(step)),
                    Lookup::Ended(Err(failure)) => return Ok(Err(self.unanswered(call, failure))),
                    Lookup::Ended(Ok(saved)) => saved.value,
                    Lookup::Taken => {
                        tokio::time::sleep(WHILE_TAKEN).await;
                        continue;
                    }
                };
            let result = match Receipt::deserialize(&saved) {
                Ok(Receipt { by, result }) if by == place => result.into(),
                Ok(Receipt { result, .. }) if identity.name.is_some() => {
                    ToolResult::from(result).repeated_for(call)
                }
                Ok(_) => {
                    times_done += 1;
                    continue;
                }
                // An operator has resolved it, with a result of their own.
                Err(_) => {
                    let output = Output { is_repeat: true, ..Output::of(saved) };
                    ToolResult::new(call, Ok(output.into()), self.0.max_result)
                }
            };
            return Ok(Err(result));
        }
    }

    async fn have_effect(
        &self,
        step: Step<'_>,
        place: &str,
        call: &ToolCall,
    ) -> Result<ToolResult, CheckpointError> {
        let mut answer = None;
        let work = async {
            let result = answer.insert(self.answer(call, Guard::Checkpoint).await);
            if result.status().is_answered() {
                return Ok(Outcome::from(Receipt {
                    by: place.into(),
                    result: result.clone().into(),
                }));
            }
            Err(result
                .failure()
                .cloned()
                .unwrap_or_else(|| unacceptable("the tool reported an error")))
        };
        Ok(match (step.perform(work).await?, answer) {
            (Some(Err(failure)), _) if failure.is_in_doubt() => self.unanswered(call, failure),
            (_, Some(result)) => result,
            (_, None) => {
                let taken =
                    Failure::new(Kind::Unknown).with_message("another worker has this call");
                self.unanswered(call, taken.with_stop(tower_belay::Stop::OutcomeUnknown))
            }
        })
    }

    fn unanswered(&self, call: &ToolCall, failure: Failure) -> ToolResult {
        ToolResult::new(call, Err(failure), self.0.max_result)
    }
}
