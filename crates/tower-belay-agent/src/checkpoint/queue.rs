//! The jobs that have not ended, so that looking for work need not read those that have.
//!
//! A store cannot remove one row, so a job takes a place, which the next job uses again. The places
//! are the rows of a run that has no row of its own, and so is not listed.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::journal::{Journal, persevere};
use super::{CheckpointError, Key, NO_LEASE_AND_DURABLE, Store, record};

pub(crate) const PREFIX: &str = "belay-jobs/";
const FIRST_PLACES: u64 = 8;

pub(crate) struct Queue(Journal);

#[derive(Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) job: String,
    /// The steps that need a person. With none, the job is at work, or its worker has died.
    pub(crate) waits_for: Vec<String>,
}

impl Queue {
    pub(crate) fn of(store: Arc<dyn Store>, agent: &str) -> Self {
        Self(Journal { store, run: format!("{PREFIX}{}", agent.escape_debug()) })
    }

    /// Each place that is taken, after its name.
    pub(crate) async fn all(&self) -> Result<Vec<(String, Place)>, CheckpointError> {
        let (mut all, mut last) = (Vec::new(), String::new());
        loop {
            let mut page =
                persevere(|| self.0.store.after(Key { run: &self.0.run, step: &last })).await?;
            for row in &page {
                all.extend(record::decode::<Option<Place>>(row)?.map(|it| (row.step.clone(), it)));
            }
            let Some(row) = page.pop() else { return Ok(all) };
            last = row.step;
        }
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
        // The range grows with each try, so the places in use stay within a few times the open jobs.
        let draw =
            |tries: u32| rand::random_range(0..FIRST_PLACES << (tries / 2).min(40)).to_string();
        let (mut name, mut tries) = (preferred.map_or_else(|| draw(0), Into::into), 0);
        loop {
            let (mut version, holder) = self.get(&name).await?;
            let is_there = holder
                .as_ref()
                .is_some_and(|it| it.job == place.job && it.waits_for == place.waits_for);
            if is_there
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
