//! Follows a job, wherever it is being worked on.

use futures_util::{StreamExt, stream};
use tokio::sync::watch;
use tokio::time::sleep;
use tower_belay::{Failure, Run};

use super::log::{Entry, Log};
use super::updates::Feed;
use super::{Agent, JobEnd, JobStatus, Update, Updates, refusal, trouble};
use crate::checkpoint::{CheckpointError, WHILE_TAKEN};
use crate::util::lock;

impl Agent {
    /// The job's updates since its user last spoke, and then those that come. Text comes in whole
    /// replies while another process has the job. In a tenant's run, only that tenant's jobs can be followed.
    pub async fn follow(&self, job: &str) -> Result<Updates, Failure> {
        Ok(self.follow_from(job, self.read_job(job).await?))
    }

    pub(super) async fn read_job(&self, job: &str) -> Result<Log, Failure> {
        self.shown_to_caller(job, Log::read(&*self.shared.store, job).await)
    }

    /// Fails unless there is such a job, and the caller may see it.
    pub(super) async fn check_job(&self, job: &str) -> Result<(), Failure> {
        self.shown_to_caller(job, Log::opening(&*self.shared.store, job).await).map(drop)
    }

    fn shown_to_caller(
        &self,
        job: &str,
        log: Result<Log, CheckpointError>,
    ) -> Result<Log, Failure> {
        let (log, tenant) = (log.map_err(trouble)?, Run::current().and_then(|run| run.tenant()));
        self.check_is_ours(job, &log, tenant.is_some().then_some(&tenant))?;
        if log.0.is_empty() {
            Err(refusal(format!("there is no job called {job:?}")))
        } else {
            Ok(log)
        }
    }

    /// If nobody is working on the job, it is picked up here.
    pub(super) fn follow_from(&self, job: &str, log: Log) -> Updates {
        let told = log.latest_question();
        let follower = Follower { agent: self.clone(), job: job.into(), log, told };
        if let Some(live) = follower.live() {
            return live;
        }
        let next = |follower: Option<Follower>| async move {
            let mut follower = follower?;
            Some(match follower.next().await {
                Ok((updates, is_last)) => (updates, (!is_last).then_some(follower)),
                Err(error) => (follower.end(Vec::new(), JobStatus::Failed(trouble(error))), None),
            })
        };
        Updates(stream::unfold(Some(follower), next).flatten().fuse().boxed())
    }
}

struct Follower {
    agent: Agent,
    job: String,
    log: Log,
    /// How many of the entries it has passed on.
    told: usize,
}

impl Follower {
    fn feed(&self) -> Option<watch::Receiver<Feed>> {
        let feed = lock(&self.agent.shared.feeds).get(&self.job).cloned();
        feed.filter(|it| it.borrow().job == self.log.first_id())
    }

    /// The rest, if this process has the job, and its feed goes on from what has been told.
    fn live(&self) -> Option<Updates> {
        let feed = self.feed()?;
        let ((entries, updates), is_first) = (feed.borrow().began_at, self.told < self.log.0.len());
        let goes_on = (is_first && entries > self.told) || entries == self.told;
        goes_on.then(|| Updates::of(feed, if is_first { 0 } else { updates }))
    }

    /// Some updates, and whether they are the last.
    async fn next(&mut self) -> Result<(Updates, bool), CheckpointError> {
        if self.told == self.log.0.len() {
            let store = &*self.agent.shared.store;
            // A job that is at work has not been deleted. Its worker puts back what the store has lost.
            if self.feed().is_none() {
                self.log.check_is_kept(store, &self.job).await?;
            }
            if let Some(live) = self.live() {
                return Ok((live, true));
            }
            self.log.catch_up(store, &self.job).await?;
            // The answer to a later message is not this follower's.
            let later =
                self.log.0[self.told..].iter().position(|it| matches!(it.entry, Entry::Posted(_)));
            self.log.0.truncate(later.map_or(usize::MAX, |at| self.told + at));
        }
        let updates = self.log.updates_from(std::mem::replace(&mut self.told, self.log.0.len()));
        if let Some(status) = self.status().await? {
            return Ok((self.end(updates, status), true));
        }
        self.agent.pick_up(&self.job, None);
        if updates.is_empty() {
            sleep(WHILE_TAKEN).await;
        }
        Ok((Updates(stream::iter(updates).boxed()), false))
    }

    /// `None` unless it has ended, or all that it stopped for is still to be settled.
    async fn status(&self) -> Result<Option<JobStatus>, CheckpointError> {
        let Some(post) = self.log.posts().next_back().filter(|_| self.log.status().is_none())
        else {
            return Ok(self.log.status());
        };
        let place = self.agent.queue().get(&post.place).await?.1.filter(|it| it.job == self.job);
        let Some(place) = place else { return Ok(None) };
        Ok(place.stopped_for(&*self.agent.shared.store).await?.map(JobStatus::waiting_for))
    }

    fn end(&self, mut updates: Vec<Update>, status: JobStatus) -> Updates {
        updates.push(Update::End(JobEnd::new(status, &self.log)));
        Updates(stream::iter(updates).boxed())
    }
}
