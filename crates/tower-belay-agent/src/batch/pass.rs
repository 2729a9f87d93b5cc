//! One item's go: through the checkpoint, if there is one, to the user's work.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tower_belay::{Attempts, Delivery, Effect, Events, Failure, Kind, Limit};

use super::waiting::{History, Setback};
use crate::checkpoint::{
    Checkpoint, CheckpointError, Ending, Lookup, fingerprint, in_doubt_after_effects,
    in_doubt_if_once,
};
use crate::status::{causes, will_pass};
use crate::toolbox::Conversation;
use crate::util::without_panic;

/// An input on its way through the batch.
pub(super) struct Job<I, T> {
    pub(super) index: u64,
    pub(super) id: String,
    pub(super) input: I,
    pub(super) effect: Effect,
    pub(super) history: History,
    /// How its last pass ended.
    pub(super) ending: Option<Ending<T>>,
    /// What went wrong below that pass, which may have given its failure a kind of its own.
    pub(super) failures_inside: Vec<Failure>,
    /// How the checkpoint says that the pass before that one failed, which may be in an earlier run.
    pub(super) failed_before: Option<Kind>,
}

pub(super) enum Pass {
    /// For so long.
    Worked(Duration),
    /// The checkpoint had its ending.
    Resumed,
    /// Another worker has it.
    Taken,
    /// The checkpoint failed. The job may have an ending all the same, which was not saved.
    Broken(CheckpointError),
}

impl<I: Clone + Serialize, T: Serialize + DeserializeOwned> Job<I, T> {
    pub(super) fn new(index: u64, id: String, input: I, effect: Effect) -> Self {
        let (history, ending, failures_inside, failed_before) = Default::default();
        Self { index, id, input, effect, history, ending, failures_inside, failed_before }
    }

    pub(super) async fn pass<F: Future<Output = Ending<T>>>(
        mut self,
        work: &impl Fn(I) -> F,
        checkpoint: Option<&Checkpoint>,
        abandon: &CancellationToken,
    ) -> (Self, Pass) {
        let (input, effect) = (self.input.clone(), self.effect.clone());
        let (begun, inside, start) = (AtomicBool::new(false), OnceLock::new(), Instant::now());
        let work = Conversation::scope(&self.id, async {
            begun.store(true, Relaxed);
            // Each future around it would hold copies, and fill a thread's stack in a debug build.
            let work = without_panic(async { Box::pin(work(input)).await });
            let mut attempts = Attempts::new(Effect::Repeatable, &Events::new());
            // The ending goes through as an answer, so that only the calls inside are heard.
            let ending = attempts
                .run(async { abandon.run_until_cancelled(work).await.ok_or_else(abandoned) })
                .await;
            _ = inside.set(attempts.failures_inside());
            in_doubt_if_once(&effect, ending.flatten())
        });
        let Some(checkpoint) = checkpoint else {
            self.ending = Some(in_doubt_after_effects(Box::pin(work)).await);
            self.failures_inside = inside.get().cloned().unwrap_or_default();
            return (self, Pass::Worked(start.elapsed()));
        };
        let ending = match self.look_up(checkpoint).await {
            Ok(Lookup::Ended(ending)) => Ok(Some((ending, Pass::Resumed))),
            Ok(Lookup::Taken) => Ok(None),
            Ok(Lookup::Due(step)) => {
                self.failed_before = step.failed_before();
                step.perform(work).await.map(|it| it.map(|it| (it, Pass::Worked(start.elapsed()))))
            }
            Err(error) => Err(error),
        };
        self.failures_inside = inside.get().cloned().unwrap_or_default();
        match ending {
            Ok(Some((ending, pass))) => (Self { ending: Some(ending), ..self }, pass),
            Ok(None) => (self, Pass::Taken),
            Err(error) => {
                let unsaved =
                    Failure::new(Kind::Unknown).with_message("its result could not be saved");
                let ending =
                    begun.load(Relaxed).then(|| in_doubt_if_once(&self.effect, Err(unsaved)));
                (Self { ending: ending.or(self.ending), ..self }, Pass::Broken(error))
            }
        }
    }

    pub(super) fn look_up<'a>(
        &self,
        checkpoint: &'a Checkpoint,
    ) -> impl Future<Output = Result<Lookup<'a, T>, CheckpointError>> + use<'a, I, T> {
        let (id, input, effect) = (self.id.clone(), fingerprint(&self.input), self.effect.clone());
        async move { checkpoint.look_up(&id, input?, effect).await }
    }
}

/// `Some` if a further pass is safe and may help.
pub(super) fn setback<T>(ending: &Ending<T>) -> Option<Setback> {
    let causes = causes(ending);
    let last = causes.last().filter(|last| !last.is_in_doubt())?;
    // Once the run is at a limit, it does not matter which backends come back. Money may be one backend's quota.
    let is_at_limit = last.limit().is_some_and(|it| it != Limit::Money) && !will_pass(last);
    let passing = causes.iter().filter(|it| will_pass(it) && !is_at_limit);
    let (sent, hints): (Vec<_>, Vec<_>) =
        passing.map(|it| (was_sent(it), it.retry_after())).unzip();
    let soonest: Option<Duration> = hints.into_iter().min()?;
    let connected = causes.iter().any(|it| it.delivery() != Delivery::NotSent);
    Some(Setback { sent: sent.contains(&true), connected, hint: soonest })
}

pub(super) fn was_sent(failure: &Failure) -> bool {
    failure.attempts() > 0 && !matches!(failure.kind(), Kind::CircuitOpen | Kind::BudgetExhausted)
}

fn abandoned() -> Failure {
    let failure = Failure::new(Kind::DeadlineExceeded).with_message("the batch was stopped");
    failure.with_delivery(Delivery::PossiblyExecuted)
}
