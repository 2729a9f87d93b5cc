//! Finds the jobs that nobody is working on, and picks them up.

use std::collections::HashSet;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::sleep;
use tower_belay::{Failure, Kind, Run};

use super::log::Log;
use super::work::Work;
use super::{Agent, trouble};
use crate::checkpoint::queue::PickUps;
use crate::checkpoint::{Checkpoint, CheckpointError, WHILE_TAKEN};
use crate::util::lock;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// After a job was found in other hands, or could not be worked on.
const LEAVE_ALONE: Duration = Duration::from_secs(3);
/// Somebody who is only looking at a job holds it for a moment.
const TRIES_WHILE_BUSY: u32 = 8;
/// A job that more workers than this have left at one point may be what kills them.
const PICK_UPS_AT_ONCE: u32 = 5;
const LONGEST_BACKOFF: Duration = Duration::from_mins(15);

impl Agent {
    /// Picks up the jobs whose worker has died, and those whose approval or doubt has been settled. It
    /// then looks again each second, until the last clone of the agent is dropped. Call it once it is set up.
    pub async fn recover(&self) -> Result<(), Failure> {
        self.look_for_work().await.map_err(trouble)?;
        if self.shared.is_recovering.swap(true, Relaxed) {
            return Ok(());
        }
        let (settings, shared) = (self.settings.clone(), Arc::downgrade(&self.shared));
        tokio::spawn(async move {
            loop {
                sleep(LOOK_EVERY).await;
                let Some(shared) = shared.upgrade() else { return };
                if let Err(error) =
                    (Self { settings: settings.clone(), shared }).look_for_work().await
                {
                    tracing::warn!("the agent could not look for jobs: {:#}", trouble(error));
                }
            }
        });
        Ok(())
    }

    async fn look_for_work(&self) -> Result<(), CheckpointError> {
        // Another worker may have ended them.
        let mut ended = HashSet::<String>::from_iter(lock(&self.shared.budgets).keys().cloned());
        for (name, place) in self.queue().all().await? {
            ended.remove(&place.job);
            // One job that cannot be read must not hold up the others.
            if !matches!(place.stopped_for(&*self.shared.store).await, Ok(Some(_))) {
                self.pick_up(&place.job, Some(name));
            }
        }
        let is_at_work = |job: &String| lock(&self.shared.feeds).contains_key(job);
        lock(&self.shared.budgets).retain(|job, _| !ended.contains(job) || is_at_work(job));
        Ok(())
    }

    /// Works on the job in a task of its own, unless somebody is at it. `place` is where it was found in the queue.
    pub(super) fn pick_up(&self, job: &str, place: Option<String>) {
        if lock(&self.shared.feeds).contains_key(job) {
            return;
        }
        match lock(&self.shared.claimed).entry(job.into()) {
            Entry::Occupied(_) => return,
            Entry::Vacant(claim) => claim.insert(false),
        };
        let (agent, job) = (self.clone(), job.to_owned());
        tokio::spawn(async move {
            let mut waited_for = None;
            loop {
                match agent.resume(&job, place.clone(), waited_for).await {
                    Ok(None) => {}
                    Ok(Some(earlier)) => {
                        back_off(&job, earlier.count).await;
                        waited_for = Some(earlier);
                        continue;
                    }
                    Err(failure) => {
                        if failure.kind() != Kind::Overloaded {
                            tracing::warn!("the job {job:?} could not be picked up: {failure:#}");
                        }
                        sleep(LEAVE_ALONE).await;
                    }
                }
                let mut claimed = lock(&agent.shared.claimed);
                if claimed.remove(&job) != Some(true) {
                    return;
                }
                claimed.insert(job.clone(), false);
            }
        });
    }

    /// For a job that has just been given what it waited for. Whoever has it may be about to let go.
    pub(super) fn wake(&self, job: &str) {
        self.pick_up(job, None);
        lock(&self.shared.claimed).entry(job.into()).and_modify(|is_due| *is_due = true);
    }

    /// Gives the job's earlier pick-ups instead, if they call for a wait that has not been made.
    async fn resume(
        &self,
        job: &str,
        place: Option<String>,
        waited_for: Option<PickUps>,
    ) -> Result<Option<PickUps>, Failure> {
        let (store, _room) = (&*self.shared.store, self.shared.room.acquire().await);
        // The run needs the job's limits, which must be read under its lock.
        let ownership = store.own(job).await.map_err(trouble)?;
        // Whatever has been decided by now is about to be read.
        lock(&self.shared.claimed).insert(job.into(), false);
        let log = Log::read(store, job).await.map_err(trouble)?;
        let Some(post) = log.posts().next_back().cloned() else {
            self.queue().free(&place.unwrap_or_default(), job).await.map_err(trouble)?;
            return Ok(None);
        };
        let (place, entries) = (place.unwrap_or(post.place), log.0.len());
        let (_, taken) = self.queue().get(&place).await.map_err(trouble)?;
        let earlier = taken.filter(|it| it.job == job).and_then(|it| it.pick_ups);
        let earlier = earlier.filter(|it| it.entries == entries);
        let count = earlier.map_or(0, |it| it.count);
        if count >= PICK_UPS_AT_ONCE && earlier != waited_for {
            return Ok(earlier);
        }
        let around = lock(&self.shared.budgets).get(job).cloned().unwrap_or_default();
        let run = post.terms.run(&around, self.settings.tenants.as_ref())?;
        let checkpoint = Checkpoint::open_owned(self.shared.store.clone(), job, &run, ownership);
        let checkpoint = checkpoint.await.map_err(trouble)?.events(self.settings.events.clone());
        let work = Work::new(self.clone(), checkpoint, run, log, place);
        work.picked_up(PickUps { entries, count: count + 1 }).begin().1.await.map(|()| None)
    }

    /// `None`, after a short wait, if the job is in other hands and has not been for too many `tries`.
    pub(super) async fn open_or_wait(
        &self,
        job: &str,
        run: &Run,
        tries: &mut u32,
    ) -> Result<Option<Checkpoint>, Failure> {
        *tries += 1;
        match Checkpoint::open(self.shared.store.clone(), job, run).await {
            Ok(checkpoint) => Ok(Some(checkpoint.events(self.settings.events.clone()))),
            Err(CheckpointError::Busy(_)) if *tries < TRIES_WHILE_BUSY => {
                sleep(WHILE_TAKEN).await;
                Ok(None)
            }
            Err(error) => Err(trouble(error)),
        }
    }
}

/// The wait is random, so that the jobs which have died beside a bad one get a turn without it.
async fn back_off(job: &str, pick_ups: u32) {
    let doubled = LOOK_EVERY.saturating_mul(2u32.saturating_pow(pick_ups - PICK_UPS_AT_ONCE + 1));
    let wait = doubled.min(LONGEST_BACKOFF).mul_f64(rand::random_range(0.5..=1.0));
    tracing::warn!(
        "{pick_ups} workers in a row have left the job {job:?} at the same point, so it may be \
         crashing them; it is picked up again in {wait:.0?}"
    );
    sleep(wait).await;
}
