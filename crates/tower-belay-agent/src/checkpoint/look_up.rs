//! Whether a step has ended, or is due, by what the journal says of it.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tower_belay::{Attempts, Effect, Events, Failure, Kind, Outcome, Provenance, Role, Stop};

use super::error::unsuitable;
use super::premises::replayed;
use super::record::State;
use super::{Checkpoint, CheckpointError, Ending, Step, inside};
use crate::status::{can_be_mended, causes, will_pass};
use crate::util::{canonical, digest, lock};

/// What the checkpoint has to say about a step.
pub(crate) enum Lookup<'a, T> {
    /// It has ended, and must not run again.
    Ended(Ending<T>),
    /// Somebody else is at work on it.
    Taken,
    Due(Box<Step<'a>>),
}

impl Checkpoint {
    pub(crate) async fn look_up<T: DeserializeOwned>(
        &self,
        name: &str,
        input: String,
        effect: Effect,
    ) -> Result<Lookup<'_, T>, CheckpointError> {
        let mut follows_mended_step = false;
        self.with_letdowns(|it| follows_mended_step = it.follows_mended_step);
        let Some(mut step) = self.take(name, input, effect).await? else {
            return Ok(Lookup::Taken);
        };
        let Some(earlier) = &step.earlier else { return Ok(Lookup::Due(step)) };
        self.0.note_effect(earlier);
        // Another item may make the same tool's call.
        let is_premise = self.enclosing().is_some_and(|around| {
            earlier.origin.as_ref().is_none_or(|it| it.turn == inside(&around.step))
                && lock(&around.letdowns).premises.holds(name, earlier)
        });
        let has_new_input = earlier.input != step.record.input;
        let ending = match &earlier.state {
            State::InDoubt(failure) => return Ok(Lookup::Ended(Err(failure.clone()))),
            State::Started { once: true } => {
                // Writing this down also refuses the late result of a worker that was only paused.
                let doubt = step.give_up(interrupted()).await?;
                return Ok(doubt.map_or(Lookup::Taken, |it| Lookup::Ended(Err(it))));
            }
            State::Done { provenance, .. }
                if has_new_input
                    && self.runs_again(name, &step, provenance.role(), follows_mended_step)? =>
            {
                None
            }
            State::Done { .. } if let Some(why) = &earlier.unreadable => {
                return Err(unsaved(name, why, true));
            }
            State::Done { value, provenance } => {
                let value = serde_json::from_str(value.get()).map_err(|error| {
                    unsuitable(format!(
                        "the saved result of {name:?} does not fit its type: {error}"
                    ))
                })?;
                provenance.note_replayed();
                let flaws = has_new_input.then(had_other_input).into_iter();
                Some(Ok(Outcome::new(value, flaws.fold(provenance.clone(), Provenance::with_flaw))))
            }
            State::Failed(failure) if !has_new_input || (is_premise && follows_mended_step) => {
                Some(Err(failure.clone()))
            }
            State::Failed(_) | State::Started { once: false } | State::NotDone => None,
        };
        if ending.is_some() && is_premise {
            self.enclosing().inspect(|it| it.replays(name, earlier));
            // Whatever dropped it must have time to do so again, or the work would take another way.
            if let Some(waited) = earlier.dropped_after {
                tokio::time::sleep(waited + Duration::from_secs(1)).await;
            }
        }
        Ok(match ending.filter(|ending| is_premise || stands(ending, self.0.lease)) {
            Some(ending) if is_premise => Lookup::Ended(ending.map_err(|it| replayed(name, it))),
            Some(ending) => Lookup::Ended(ending),
            None => Lookup::Due(step),
        })
    }

    /// Whether a finished step with another input is done again, or keeps its result. It is an error if either may be wrong.
    fn runs_again(
        &self,
        name: &str,
        step: &Step,
        role: Role,
        follows_mended_step: bool,
    ) -> Result<bool, CheckpointError> {
        let Some(earlier) = &step.earlier else { return Ok(true) };
        let is_from_earlier_try = self
            .enclosing()
            .is_some_and(|it| it.is_further_try && !lock(&it.passed).contains(name));
        if earlier.nonce >> 32 == u64::from(self.0.writer) && !is_from_earlier_try {
            return Err(unsuitable(format!(
                "{name:?} is the name of two steps; give each a name of its own"
            )));
        }
        let is_once = step.effect == Effect::Once || earlier.hides_effect;
        match &step.effect {
            _ if role == Role::Default => Ok(true),
            Effect::Repeatable if !is_once => Ok(true),
            // Our own second try at an earlier step has changed the input, and nobody has asked for another effect.
            _ if follows_mended_step => Ok(false),
            // With a new input, a keyed step is a new effect under a new key.
            _ if !is_once => Ok(true),
            _ => {
                let why = "has had its effect, and its input has changed since";
                Err(unsuitable(format!("the step {name:?} {why}; to repeat it, call `redo`")))
            }
        }
    }
}

const OTHER_INPUT: &str = "an effect was had with an earlier input, and was not had again";

pub(super) fn had_other_input() -> Failure {
    Failure::new(Kind::InvalidRequest).with_message(OTHER_INPUT)
}

pub(super) fn is_other_input(flaw: &Failure) -> bool {
    flaw.message() == Some(OTHER_INPUT)
}

/// Lets the attempts around the caller hear of a saved failure, as they would of a new one.
pub(crate) async fn replay_failure(failure: Option<&Failure>) {
    if let Some(failure) = failure.filter(|it| can_be_mended(it) && !it.is_in_doubt()) {
        let mut attempts = Attempts::new(Effect::Repeatable, &Events::new());
        _ = Box::pin(attempts.run(async { Err::<(), _>(failure.clone()) })).await;
    }
}

/// An owner that resumes tries failures and defaults again. Workers that share a run, under a
/// `lease`, would only repeat each other, so they accept a failure that will not pass.
fn stands<T>(ending: &Ending<T>, lease: Option<Duration>) -> bool {
    let answered = ending.as_ref().is_ok_and(|it| it.provenance.role() != Role::Default);
    let lasting = |failure: &Failure| {
        !will_pass(failure) && failure.limit().is_none() && !failure.is_in_doubt()
    };
    answered || (lease.is_some() && causes(ending).into_iter().all(lasting))
}

pub(crate) fn fingerprint(input: &(impl Serialize + ?Sized)) -> Result<String, CheckpointError> {
    Ok(digest(
        &canonical(input).map_err(|error| unsuitable(format!("an input is not JSON: {error}")))?,
    ))
}

pub(super) fn unsaved(name: &str, why: &str, has_effect: bool) -> CheckpointError {
    let next =
        if has_effect { "; it has had its effect, so give it a result with `resolve`" } else { "" };
    unsuitable(format!("the result of {name:?} could not be saved, because {why}{next}"))
}

pub(super) fn interrupted() -> Failure {
    let failure =
        Failure::new(Kind::Unknown).with_message("the step began, and never recorded its end");
    failure.with_stop(Stop::OutcomeUnknown)
}
