//! The loop that starts items, takes in how they ended, and stops.

use std::collections::HashSet;
use std::error::Error;
use std::future::pending;
use std::hash::BuildHasher;
use std::pin::pin;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{Stream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;
use tower_belay::{Failure, Kind, Limit, Run};

use super::limits::{concerns_the_batch, limit_for_the_batch};
use super::mending::Mending;
use super::pace::Pace;
use super::pass::{Job, Pass, setback};
use super::waiting::Waiting;
use super::{Batch, BatchReport, Item, Progress, Stopped};
use crate::Status;
use crate::checkpoint::{
    Checkpoint, CheckpointError, Ending, Lookup, Spent, WHILE_TAKEN, is_effect,
};

/// How long items in flight may take to end once a stop is asked for.
const GRACE: Duration = Duration::from_secs(5);
/// One item may be too large for what is left of a budget. This many in a row mean that it is spent.
const REFUSALS_IN_A_ROW: u32 = 5;

pub(super) struct Driver<'a, I, T> {
    batch: Batch<'a, I, T>,
    waiting: Waiting<Job<I, T>>,
    pace: Pace,
    mending: Mending,
    report: BatchReport<T>,
    /// Hashes, as a long batch would otherwise keep every id.
    ids: HashSet<u64>,
    refusals: u32,
    stopping: bool,
}

impl<'a, I: Clone + Serialize, T: Serialize + DeserializeOwned> Driver<'a, I, T> {
    pub(super) fn new(batch: Batch<'a, I, T>) -> Self {
        let waiting = Waiting::new(batch.further_passes, batch.patience);
        Self {
            pace: Pace::new(batch.patience),
            batch,
            waiting,
            mending: Mending::default(),
            report: BatchReport::new(),
            ids: HashSet::new(),
            refusals: 0,
            stopping: false,
        }
    }

    pub(super) async fn drive<F: Future<Output = Ending<T>>>(
        mut self,
        inputs: impl Stream<Item = (String, I)>,
        work: impl Fn(I) -> F,
    ) -> BatchReport<T> {
        let (effect, checkpoint) = (self.batch.effect.clone(), self.batch.checkpoint.clone());
        let jobs = inputs.enumerate().map(|(index, (id, input))| {
            let effect = effect.get(&input);
            Job::new(index as u64, id, input, effect)
        });
        let (mut jobs, abandon) = (pin!(jobs.fuse()), CancellationToken::new());
        let mut stop = self.batch.stop.take().unwrap_or_else(|| Box::pin(pending()));
        let (mut running, mut asked, mut grace_ends) = (FuturesUnordered::new(), false, None);

        while !running.is_empty() || !(self.stopping || (jobs.is_done() && self.waiting.len() == 0))
        {
            let has_room = !self.stopping && running.len() < self.batch.concurrency;
            let due = self.waiting.next_due(!running.is_empty()).filter(|_| has_room);
            let wants_input = has_room && !self.waiting.is_full() && !jobs.is_done();
            let input_due =
                self.pace.input_due(self.waiting.trouble(), Instant::now()).filter(|_| wants_input);
            let job = tokio::select! {
                biased;
                () = &mut stop, if !asked => {
                    (asked, grace_ends) = (true, Some(Instant::now() + GRACE));
                    self.stop(Stopped::Asked);
                    None
                }
                () = at(grace_ends), if !abandon.is_cancelled() => {
                    abandon.cancel();
                    None
                }
                Some((job, pass)) = running.next() => {
                    self.take_in(job, pass);
                    None
                }
                () = at(due) => self.waiting.pop(),
                () = at(input_due) => None,
                job = jobs.next(), if wants_input && input_due.is_none() => {
                    self.pace.took_input(Instant::now());
                    job.and_then(|job| self.unless_duplicate(job))
                }
            };
            running.extend(job.map(|job| job.pass(&work, checkpoint.as_ref(), &abandon)));
        }

        for job in self.waiting.take_aside() {
            self.end(Status::Failed, job, false);
        }
        while let Some(job) = self.waiting.pop() {
            self.leave(job).await;
        }
        // An input with no known end is left unread, and so is one that keeps us waiting.
        let given_up = Instant::now() + GRACE;
        while jobs.size_hint().1.is_some()
            && let Ok(Some(job)) = timeout_at(given_up, jobs.next()).await
        {
            self.leave(job).await;
        }
        self.close().await
    }

    /// Fails an item whose id has been used, as it would be taken for the earlier one.
    fn unless_duplicate(&mut self, mut job: Job<I, T>) -> Option<Job<I, T>> {
        if self.ids.insert(self.ids.hasher().hash_one(&job.id)) {
            return Some(job);
        }
        let why = "an earlier item has this id; give each an id of its own";
        job.ending = Some(Err(Failure::new(Kind::InvalidRequest).with_message(why)));
        self.end(Status::Failed, job, false);
        None
    }

    fn take_in(&mut self, mut job: Job<I, T>, pass: Pass) {
        let now = Instant::now();
        let (ending, took) = match (pass, &job.ending) {
            (Pass::Worked(took), Some(ending)) => (ending, took),
            (Pass::Resumed, Some(ending)) => return self.end(Status::of(ending), job, true),
            // That is this item's own trouble, and would stop every resume too.
            (Pass::Broken(CheckpointError::Unsuitable(why)), _) => {
                job.ending = Some(Err(Failure::new(Kind::Malformed).with_message(why)));
                return self.end(Status::Failed, job, false);
            }
            (Pass::Broken(error), ending) => {
                self.broken(&error);
                let in_doubt = ending.as_ref().is_some_and(|it| Status::of(it) == Status::InDoubt);
                return self.end(
                    if in_doubt { Status::InDoubt } else { Status::Skipped },
                    job,
                    false,
                );
            }
            _ => return self.waiting.park(job, now + WHILE_TAKEN),
        };
        self.pace.note(ending, took.div_f64(self.batch.concurrency as f64), now);
        let mut status = Status::of(ending);
        if status.is_answered() {
            self.waiting.answered(now);
            self.mending.answered();
            self.refusals = 0;
            return self.end(status, job, false);
        }
        let limit = limit_for_the_batch(ending);
        let setback = setback(ending).filter(|_| limit != Some(Limit::Time));
        if status != Status::InDoubt {
            status = if limit.is_some() { Status::Skipped } else { Status::Failed };
        }
        if let Some(due) = setback.and_then(|it| self.waiting.judge(&mut job.history, it, now)) {
            self.waiting.park(job, due);
            return self.tell(None);
        } else if setback.is_some()
            && status == Status::Failed
            && self.waiting.may_set_aside(job.history)
        {
            job.history = Default::default();
            let Some(oldest) = self.waiting.set_aside(job) else { return };
            job = oldest;
        } else if limit.is_some_and(|it| !self.stopping && !concerns_the_batch(it)) {
            status = if status == Status::Skipped { Status::Failed } else { status };
        } else if let Some(limit) = limit {
            self.refusals += 1;
            self.report.stopped.get_or_insert(Stopped::Limit(limit));
            self.stopping |= self.refusals >= REFUSALS_IN_A_ROW
                || !matches!(limit, Limit::Tokens | Limit::Money);
        }
        self.end(status, job, false);
    }

    /// Accounts for an item that the batch stopped before. An earlier process may have done it.
    async fn leave(&mut self, mut job: Job<I, T>) {
        if let Some(checkpoint) = self.batch.checkpoint.clone()
            && !matches!(self.report.stopped, Some(Stopped::Checkpoint { .. }))
        {
            match job.look_up(&checkpoint).await {
                Ok(Lookup::Ended(ending)) => {
                    let status = Status::of(&ending);
                    job.ending = Some(ending);
                    return self.end(status, job, true);
                }
                Ok(Lookup::Taken | Lookup::Due(_)) | Err(CheckpointError::Unsuitable(_)) => {}
                Err(error) => self.broken(&error),
            }
        }
        self.end(Status::Skipped, job, false);
    }

    fn end(&mut self, status: Status, job: Job<I, T>, resumed: bool) {
        if status == Status::Failed {
            self.mending.failed(&job);
        }
        let item = Item { index: job.index, id: job.id, status, resumed, ending: job.ending };
        self.report.count(&item);
        self.tell(Some(&item));
        self.report.items.extend(self.batch.keeps_items.then_some(item));
    }

    fn tell(&mut self, ended: Option<&Item<T>>) {
        (self.batch.on_progress)(Progress {
            ended,
            counts: self.report.counts,
            waiting: self.waiting.len(),
        });
    }

    fn stop(&mut self, why: Stopped) {
        self.stopping = true;
        self.report.stopped.get_or_insert(why);
    }

    fn broken(&mut self, error: &CheckpointError) {
        let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
        self.report.stopped = None;
        self.stop(Stopped::Checkpoint { why: format!("{error}{cause}") });
    }

    async fn close(mut self) -> BatchReport<T> {
        let has_effects = self.batch.checkpoint.as_ref().is_some_and(Checkpoint::has_effects);
        let cause = self.mending.worth_resuming(has_effects, self.report.counts.resumed > 0);
        self.report.unfinished = cause.map(|it| format!("an item met {it}"));
        if let Some(checkpoint) = self.batch.checkpoint.clone()
            && let Err(error) = self.finish(&checkpoint).await
        {
            self.broken(&error);
        }
        self.report.close(Run::current().map(|run| Spent::of(run.budget())).unwrap_or_default());
        self.report
    }

    async fn finish(&mut self, checkpoint: &Checkpoint) -> Result<(), CheckpointError> {
        // An input that is empty by mistake must not make the next run repeat the effects so far.
        if self.report.counts.total == 0 && checkpoint.resumes_effects() {
            self.report.unfinished = Some("the input was empty".into());
        }
        if self.batch.finishes
            && self.report.is_finished()
            && !checkpoint.finish_if_settled().await?
        {
            self.report.unfinished = Some("a step is in doubt, or a call awaits approval".into());
        }
        let may_have_doubts = checkpoint.has_toolbox_effects() || !self.report.is_finished();
        if may_have_doubts && !matches!(self.report.stopped, Some(Stopped::Checkpoint { .. })) {
            let doubts = checkpoint.in_doubt().await?;
            self.report.tool_doubts = doubts.iter().filter(|it| is_effect(it)).cloned().collect();
            self.report.saved_doubts = doubts;
        }
        Ok(())
    }
}

async fn at(time: Option<Instant>) {
    match time {
        Some(time) if time <= Instant::now() => {}
        Some(time) => sleep_until(time).await,
        None => pending().await,
    }
}
