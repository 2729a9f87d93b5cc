//! Takes a job that this process owns as far as it can go.

mod asking;

use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tower_belay::{Effect, Failure, Outcome, Run};

use super::log::{Entry, Link, Log, Next, step_name};
use super::room::Room;
use super::updates::Feed;
use super::{Agent, JobEnd, JobStatus, Update, refusal, trouble};
use crate::checkpoint::queue::{PickUps, Place};
use crate::checkpoint::waits::Waits;
use crate::checkpoint::{Checkpoint, CheckpointError, StepError, TURN, WHILE_TAKEN};
use crate::toolbox::Conversation;
use crate::util::lock;
use crate::{Status, ToolContext, ToolResult, Turn};

pub(super) struct Work {
    agent: Agent,
    checkpoint: Checkpoint,
    room: Room,
    log: Log,
    /// In the queue.
    place: String,
    /// The conversation, each message as it is sent.
    messages: Vec<Box<RawValue>>,
    feed: watch::Sender<Feed>,
    /// By a worker, and not by a caller who waits for its end.
    picked_up: Option<PickUps>,
    /// When the model was first asked for the reply that it has failed to give.
    failing_since: Option<Instant>,
}

impl Work {
    pub(super) fn new(
        agent: Agent,
        checkpoint: Checkpoint,
        run: Run,
        log: Log,
        place: String,
    ) -> Self {
        let messages = log.conversation().iter().flat_map(to_raw_value).collect();
        let feed = watch::Sender::new(Feed { job: 0, updates: Vec::new(), began_at: (0, 0) });
        let (room, picked_up, failing_since) = (Room::new(run), None, None);
        Self { agent, checkpoint, room, log, place, messages, feed, picked_up, failing_since }
    }

    pub(super) fn picked_up(self, pick_ups: PickUps) -> Self {
        Self { picked_up: Some(pick_ups), ..self }
    }

    /// Its feed, and the work, which fails if the job has to be picked up again.
    pub(super) fn begin(
        self,
    ) -> (watch::Receiver<Feed>, impl Future<Output = Result<(), Failure>> + Send) {
        let updates = self.log.updates_from(self.log.latest_question());
        let began_at = (self.log.0.len(), updates.len());
        self.feed.send_replace(Feed { job: self.log.first_id(), began_at, updates });
        lock(&self.agent.shared.feeds).insert(self.checkpoint.name().into(), self.feed.subscribe());
        (self.feed.subscribe(), self.finish())
    }

    async fn finish(mut self) -> Result<(), Failure> {
        let context = self.log.posts().next_back().map(|it| it.context.clone()).unwrap_or_default();
        let work = Conversation::scope(&self.log.first_id().to_string(), self.go_while_settled());
        let stopped = ToolContext::scope(context, work).await.map_err(trouble);
        // Whoever hears of the end may post the job again at once.
        let Self { agent, checkpoint, log, feed, room, picked_up, .. } = self;
        if let (Some(JobStatus::Failed(failure)), Some(_)) = (log.status(), picked_up) {
            let job = checkpoint.name();
            tracing::warn!("the job {job:?} has failed, and waits to be posted again: {failure:#}");
        }
        if log.status().is_some() {
            lock(&agent.shared.budgets).remove(checkpoint.name());
        }
        drop((checkpoint, room));
        let status = stopped.clone().unwrap_or_else(JobStatus::Failed);
        feed.send_modify(|it| it.updates.push(Update::End(JobEnd::new(status, &log))));
        stopped.map(drop)
    }

    /// A decision that comes while the job has a feed does not pick it up, so it looks once more without one.
    async fn go_while_settled(&mut self) -> Result<JobStatus, CheckpointError> {
        let (shared, job) = (self.agent.shared.clone(), self.checkpoint.name().to_owned());
        loop {
            let stopped = self.go_and_stop().await;
            lock(&shared.feeds).remove(&job);
            let waits = stopped?;
            if let Some(status) = self.log.status() {
                return Ok(status);
            }
            let steps = waits.steps();
            if Waits::among(&*shared.store, &job, &steps).await?.steps() == steps {
                return Ok(JobStatus::waiting_for(waits));
            }
            lock(&shared.feeds).insert(job.clone(), self.feed.subscribe());
        }
    }

    async fn go_and_stop(&mut self) -> Result<Waits, CheckpointError> {
        let waits = match self.go().await {
            // It would only happen again, and a reply would be bought each time.
            Err(CheckpointError::Unsuitable(why)) => {
                self.save(Entry::Failed(refusal(why))).await.map(|()| None)
            }
            waits => waits,
        };
        let waits = match waits? {
            Some(waits) => waits,
            None => Waits { approvals: Vec::new(), ..self.waits().await? },
        };
        match waits.steps() {
            steps if steps.is_empty() => {
                self.agent.queue().free(&self.place, self.checkpoint.name()).await?
            }
            waits_for => {
                self.take(Place { waits_for, ..Place::new(self.checkpoint.name()) }).await?
            }
        }
        Ok(waits)
    }

    /// What the job waits for, unless it has ended.
    async fn go(&mut self) -> Result<Option<Waits>, CheckpointError> {
        let next = self.log.next();
        // A step that is being done again must not be listed as in doubt.
        if matches!((&next, self.picked_up), (Next::Call(_), _) | (Next::Ask(_), Some(_))) {
            self.take(Place { pick_ups: self.picked_up, ..Place::new(self.checkpoint.name()) })
                .await?;
        }
        if let Next::Call(at) = next {
            self.replay(at).await?;
        }
        loop {
            match self.log.next() {
                Next::Nothing => return Ok(None),
                Next::Ask(limit) => self.ask(limit).await?,
                Next::Call(at) => {
                    if let Some(waits) = self.call(at).await? {
                        return Ok(Some(waits));
                    }
                }
            }
        }
    }

    /// The toolbox knows a turn by the step that led to it.
    async fn replay(&self, at: usize) -> Result<(), CheckpointError> {
        let (link, name) = (&self.log.0[at], step_name(at));
        let saved = std::future::ready(Ok(Outcome::from(link.clone())));
        match self.checkpoint.step(&name, &link.after, Effect::Repeatable, saved).await {
            Err(StepError::Checkpoint(error)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Runs the calls of the reply at `at`, unless they need a person.
    async fn call(&mut self, at: usize) -> Result<Option<Waits>, CheckpointError> {
        let Entry::Replied(reply) = &self.log.0[at].entry else {
            unreachable!("only a reply has calls")
        };
        let (name, mut has_looked_again) = (format!("{TURN}{at}"), false);
        let (has_effect, start) =
            (self.agent.settings.toolbox.has_effect(&reply.calls), Instant::now());
        let results = loop {
            // The job stops at a doubt. If that effect is then sent, it must still come before the later ones.
            let (toolbox, stops_at_doubt) = (&self.agent.settings.toolbox, !has_looked_again);
            let turn =
                toolbox.take_turn(&self.checkpoint, &name, reply.calls.clone(), stops_at_doubt);
            let mut awaits_approval = false;
            let results = match self.room.for_tools(has_effect).scope(Box::pin(turn)).await? {
                Turn::Done(results) if results.iter().all(|it| it.status() != Status::InDoubt) => {
                    break results;
                }
                Turn::Done(results) => Some(results),
                Turn::Paused(calls) => {
                    awaits_approval = !calls.is_empty();
                    None
                }
            };
            match (self.waits().await?, results) {
                (waits, _) if !waits.steps().is_empty() => return Ok(Some(waits)),
                // There is no step to resolve, so the model is told of the doubt.
                (_, Some(results)) if has_looked_again => break results,
                // Somebody has been quick to settle it.
                _ => has_looked_again = !awaits_approval,
            }
            sleep(WHILE_TAKEN).await;
        };
        self.room.note_tools(start.elapsed());
        let limit = results.iter().find_map(ToolResult::limit);
        self.save(Entry::Results(results, limit)).await.map(|()| None)
    }

    pub(super) async fn save(&mut self, entry: Entry) -> Result<(), CheckpointError> {
        let (is_durable, link) = (matches!(entry, Entry::Posted(_)), self.log.link(entry));
        self.checkpoint.save(&step_name(self.log.0.len()), link.clone(), is_durable).await?;
        self.add(link);
        Ok(())
    }

    fn add(&mut self, link: Link) {
        self.messages.extend(link.entry.messages().iter().flat_map(to_raw_value));
        self.feed.send_modify(|it| it.updates.extend(link.entry.updates()));
        self.log.0.push(link);
    }

    async fn waits(&self) -> Result<Waits, CheckpointError> {
        let (store, job) = (&*self.agent.shared.store, self.checkpoint.name());
        if store.can_fail_over() {
            // Once this process lets go of the job, nobody knows what the store has lost.
            self.checkpoint.check_for_losses().await?;
            let kept = Log::read(store, job).await.map_or(0, |it| it.0.len());
            for (at, link) in self.log.0.iter().enumerate().skip(kept) {
                self.checkpoint
                    .save(&step_name(at), link.clone(), at + 1 == self.log.0.len())
                    .await?;
            }
        }
        Waits::of(store, job).await
    }

    async fn take(&mut self, place: Place) -> Result<(), CheckpointError> {
        self.place = self.agent.queue().put(Some(&self.place), place).await?;
        Ok(())
    }
}
