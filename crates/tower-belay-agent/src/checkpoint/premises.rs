//! The steps inside a step that got no answer, and that an effect has followed.
//!
//! The effect may have been had in their place, or rest on their default, so the next try sees them
//! fail as they did. They are released once the work fails for them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tower_belay::{Effect, Failure, Kind};

use super::record::Record;
use super::{Checkpoint, CheckpointError, Enclosing, Row};
use crate::status::can_be_mended;
use crate::util::lock;

const REPLAYED: &str = "was replayed from the checkpoint";

#[derive(Default)]
pub(super) struct Premises {
    /// No effect has followed these yet.
    open: Vec<(String, Failure)>,
    /// The same for reads that the work has stopped waiting for.
    dropped: Vec<Dropped>,
    /// This try has replayed these, and has not yet come to the effect. If it ends here, it has taken another way.
    replayed: Vec<(String, Failure)>,
    kept: Vec<(String, Failure)>,
    /// The saved results of failed calls that an effect has followed.
    calls: Vec<(String, Failure)>,
    /// How often this try has asked for each in vain.
    times: HashMap<String, u32>,
    /// Another step or a tool's call has failed since they were kept.
    has_later_failure: bool,
}

impl Premises {
    /// Takes note of a step that has been done or replayed.
    pub(super) fn note(&mut self, step: &str, record: &Record) {
        let Some(failure) = record.failure().filter(|_| !record.is_unsettled()) else { return };
        self.count(step);
        self.dropped.retain(|it| it.step != step);
        self.replayed.retain(|it| it.0 != step);
        self.open.retain(|it| it.0 != step);
        if record.premise_for > 0 {
            self.replayed.push((step.into(), failure.clone()));
        } else {
            self.has_later_failure = true;
            self.open.extend((!record.encloses_effect).then(|| (step.into(), failure.clone())));
        }
    }

    fn count(&mut self, step: &str) {
        *self.times.entry(step.into()).or_default() += 1;
    }

    /// Whether the step is to fail again. Work that retries it sees it fail until the effect, and as often as it did.
    pub(super) fn holds(&self, step: &str, record: &Record) -> bool {
        let is_past_effect = self.kept.iter().any(|it| it.0 == step);
        let times = self.times.get(step).copied().unwrap_or(0);
        record.premise_for > 0 && (!is_past_effect || times < record.premise_for)
    }

    pub(super) fn effect_has_followed(&mut self, calls: Vec<(String, Failure)>) {
        self.calls.extend(calls);
        self.kept.retain(|kept| self.replayed.iter().all(|it| it.0 != kept.0));
        self.kept.append(&mut self.replayed);
        self.has_later_failure = false;
    }

    pub(super) fn is_call(&self, step: &str) -> bool {
        self.calls.iter().any(|it| it.0 == step)
    }

    pub(super) fn note_failure(&mut self) {
        self.has_later_failure = true;
    }

    /// Whether the step's latest failure was only a replay, which says nothing of its backend now.
    pub(super) fn has_replayed(&self, step: &str) -> bool {
        let has = |list: &[(String, Failure)]| list.iter().any(|it| it.0 == step);
        (has(&self.replayed) || has(&self.kept)) && !has(&self.open)
    }

    /// The one whose failure the work has ended with or, after a verdict of the work's own, all of them.
    pub(super) fn released_by(&self, ending: &Failure) -> Vec<String> {
        let words = (ending.backend(), ending.message());
        let kept = || self.kept.iter().chain(&self.calls).filter(|_| !self.has_later_failure);
        let named = kept().find(|(step, _)| words.1.is_some_and(|it| it.ends_with(&mark(step))));
        let is_alike =
            |it: &Failure| it.kind() == ending.kind() && (it.backend(), it.message()) == words;
        let alike = Vec::from_iter(kept().filter(|it| is_alike(&it.1)));
        let released = match (named, &alike[..]) {
            (Some(it), _) => vec![it],
            (None, [it]) if words != (None, None) => vec![*it],
            (None, []) if words.0.is_none() && !can_be_mended(ending) => kept().collect(),
            // It may come from anywhere. The next try will tell, because a replayed failure names its step.
            _ => Vec::new(),
        };
        released.into_iter().map(|(step, _)| step.clone()).collect()
    }
}

struct Dropped {
    step: String,
    input: String,
    waited: Duration,
}

/// Tells the step around a read if that read is dropped, as by a timeout of the caller's own.
pub(super) struct Reading<'a> {
    around: Option<Arc<Enclosing>>,
    step: &'a str,
    input: &'a str,
}

impl<'a> Reading<'a> {
    pub(super) fn begin(
        checkpoint: &Checkpoint,
        step: &'a str,
        input: &'a str,
        effect: &Effect,
    ) -> Self {
        let around = checkpoint.enclosing().filter(|_| *effect == Effect::Repeatable);
        Self { around, step, input }
    }

    pub(super) fn end(mut self) {
        self.around = None;
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        if let Some(around) = &self.around {
            let (step, input, waited) =
                (self.step.into(), self.input.into(), around.start.elapsed());
            let premises = &mut lock(&around.letdowns).premises;
            premises.count(self.step);
            premises.dropped.push(Dropped { step, input, waited });
        }
    }
}

pub(crate) fn replayed(step: &str, failure: Failure) -> Failure {
    let message = failure.message().map_or(mark(step), |it| format!("{it}; {}", mark(step)));
    failure.with_message(message)
}

fn mark(step: &str) -> String {
    format!("the step {step:?} {REPLAYED}")
}

/// Whether it was not really tried this time.
pub(crate) fn is_replayed(failure: &Failure) -> bool {
    failure.message().is_some_and(|it| it.ends_with(REPLAYED))
}

impl Enclosing {
    /// Takes note that a held failure is being replayed.
    pub(super) fn replays(&self, step: &str, record: &Record) {
        // Replays take no time, so in a `join` the effect may now come first.
        let is_past_effect =
            record.followed_by.as_ref().is_some_and(|it| lock(&self.passed).contains(it));
        let premises = &mut lock(&self.letdowns).premises;
        premises.note(step, record);
        if is_past_effect {
            premises.kept.retain(|it| it.0 != step);
            premises.kept.extend(premises.replayed.pop());
        }
    }
}

impl Checkpoint {
    /// Saves that an effect is about to follow the open ones, in every step around it.
    pub(super) async fn keep_premises(&self, effect: &str) -> Result<(), CheckpointError> {
        let (mut around, mut follower) = (self.enclosing(), effect.to_owned());
        while let Some(enclosing) = around {
            let dropped = std::mem::take(&mut lock(&enclosing.letdowns).premises.dropped);
            for Dropped { step, input, waited } in dropped {
                let Some(taken) = self.take(&step, input, Effect::Repeatable).await? else {
                    continue;
                };
                let failure =
                    Failure::new(Kind::Timeout).with_message("it was dropped before it ended");
                taken.save_as_dropped(failure.clone(), waited).await?;
                lock(&enclosing.letdowns).premises.open.push((step, failure));
            }
            let open = lock(&enclosing.letdowns).premises.open.clone();
            for (step, failure) in open {
                let times = lock(&enclosing.letdowns).premises.times.get(&step).copied();
                let is_kept = self.mark_premise(&step, times.unwrap_or(1), Some(&follower)).await?;
                let premises = &mut lock(&enclosing.letdowns).premises;
                premises.open.retain(|it| it.0 != step);
                premises.kept.retain(|it| it.0 != step);
                premises.kept.extend(is_kept.then_some((step, failure)));
            }
            lock(&enclosing.letdowns).premises.has_later_failure = false;
            (around, follower) = (enclosing.outer.clone(), enclosing.step.clone());
        }
        Ok(())
    }

    /// It is false if the step has been answered meanwhile, or is being tried again.
    pub(super) async fn mark_premise(
        &self,
        step: &str,
        times: u32,
        followed_by: Option<&str>,
    ) -> Result<bool, CheckpointError> {
        let set = |row: &Row, record: &mut Record| {
            (record.premise_for, record.followed_by) = (times, followed_by.map(Into::into));
            record.failure().is_some() && !self.is_at_work(row)
        };
        self.edit(step, set).await
    }
}
