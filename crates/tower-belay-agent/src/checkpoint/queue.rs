//! The jobs that have not ended, so that looking for work need not read those that have.
//!
//! A store cannot remove one row, so a job takes a place, which the next job uses again. The places
//! are the rows of a run that has no row of its own, and so is not listed.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::journal::{Journal, visit_rows};
use super::waits::Waits;
use super::{CheckpointError, NO_LEASE_AND_DURABLE, Row, Store, record};

pub(crate) const PREFIX: &str = "belay-jobs/";
const FIRST_PLACES: u64 = 8;
/// A place that has once been used is read at every look for work, so bad luck must not widen the range.
const TRIES_IN_A_RANGE: u32 = 16;

pub(crate) struct Queue(Journal);

#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) job: String,
    /// The steps that need a person. With none, the job is at work, or its worker has died.
    pub(crate) waits_for: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) pick_ups: Option<PickUps>,
}

/// How many workers in a row have found a job with so many `entries` in its conversation.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct PickUps {
    pub(crate) entries: usize,
    pub(crate) count: u32,
}

impl Place {
    pub(crate) fn new(job: &str) -> Self {
        Self { job: job.into(), waits_for: Vec::new(), pick_ups: None }
    }

    /// What the job has stopped for, as long as none of that has been settled.
    pub(crate) async fn stopped_for(
        &self,
        store: &dyn Store,
    ) -> Result<Option<Waits>, CheckpointError> {
        let waits = Waits::among(store, &self.job, &self.waits_for).await?;
        Ok((!self.waits_for.is_empty() && waits.steps().len() == self.waits_for.len())
            .then_some(waits))
    }
}

impl Queue {
    pub(crate) fn of(store: Arc<dyn Store>, agent: &str) -> Self {
        Self(Journal { store, run: format!("{PREFIX}{}", agent.escape_debug()) })
    }

    /// Each place that is taken, after its name.
    pub(crate) async fn all(&self) -> Result<Vec<(String, Place)>, CheckpointError> {
        let mut all = Vec::new();
        let add =
            |row: &Row, place: Option<Place>| all.extend(place.map(|it| (row.step.clone(), it)));
        visit_rows(&*self.0.store, &self.0.run, add).await?;
        Ok(all)
    }

    pub(crate) async fn get(&self, name: &str) -> Result<(u64, Option<Place>), CheckpointError> {
        let Some(row) = self.0.get(name).await? else { return Ok((0, None)) };
        Ok((row.version, record::decode(&row)?))
    }

    /// For the job's owner. It gives the place's name, which is `preferred` unless another job has that.
    pub(crate) async fn put(
        &self,
        preferred: Option<&str>,
        place: Place,
    ) -> Result<String, CheckpointError> {
        // The range doubles when it seems full, so it stays within a few times the most open jobs.
        let draw = |tries: u32| {
            rand::random_range(0..FIRST_PLACES << (tries / TRIES_IN_A_RANGE).min(40)).to_string()
        };
        let (mut name, mut tries) = (preferred.map_or_else(|| draw(0), Into::into), 0);
        loop {
            let (mut version, holder) = self.get(&name).await?;
            if holder.as_ref() == Some(&place)
                || (holder.is_none_or(|it| it.job == place.job)
                    && self.0.put(&name, &mut version, &place, NO_LEASE_AND_DURABLE).await?)
            {
                return Ok(name);
            }
            tries += 1;
            name = draw(tries);
        }
    }

    /// For the job's owner.
    pub(crate) async fn free(&self, name: &str, job: &str) -> Result<(), CheckpointError> {
        let (mut version, holder) = self.get(name).await?;
        if holder.is_some_and(|it| it.job == job) {
            self.0.put(name, &mut version, &None::<Place>, Default::default()).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashSet, VecDeque};

    use super::*;
    use crate::checkpoint::MemoryStore;

    #[tokio::test]
    async fn finished_jobs_leave_few_more_places_than_were_open_together() {
        let queue = Queue::of(Arc::new(MemoryStore::new()), "agent");
        let (mut open, mut used) = (VecDeque::new(), HashSet::new());
        for job in (0..3_000).map(|it| it.to_string()) {
            let place = Place::new(&job);
            let name = queue.put(None, place).await.unwrap();
            used.insert(name.clone());
            open.push_back((name, job));
            if open.len() == 6 {
                let (name, job) = open.pop_front().unwrap();
                queue.free(&name, &job).await.unwrap();
            }
        }
        assert!((6..=16).contains(&used.len()), "{}", used.len());
    }
}
