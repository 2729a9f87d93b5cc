//! What a person does for the jobs that wait for one.

use serde::Serialize;
use serde_json::Value;
use tower_belay::{Failure, Run};

use super::{Agent, refusal, trouble};
use crate::checkpoint::waits::Waits;
use crate::checkpoint::{Approval, CheckpointError, delete_unless_in_doubt};
use crate::util::lock;

/// A job that waits for a person.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Waiting {
    /// Its name.
    pub job: String,
    /// The calls to decide on.
    pub approvals: Vec<Approval>,
    /// The steps that may have had their effect.
    pub doubts: Vec<String>,
}

impl Agent {
    /// Every job that waits for a person, by name. In a tenant's run, they are only that tenant's.
    pub async fn waiting(&self) -> Result<Vec<Waiting>, Failure> {
        let mut waiting = Vec::new();
        for (_, place) in self.queue().all().await.map_err(trouble)? {
            let Waits { approvals, doubts } =
                Waits::among(&*self.shared.store, &place.job, &place.waits_for)
                    .await
                    .map_err(trouble)?;
            let is_for_all = Run::current().and_then(|run| run.tenant()).is_none();
            if (!approvals.is_empty() || !doubts.is_empty())
                && (is_for_all || self.check_job(&place.job).await.is_ok())
            {
                waiting.push(Waiting { job: place.job, approvals, doubts });
            }
        }
        waiting.sort_by(|a, b| a.job.cmp(&b.job));
        waiting.dedup_by(|a, b| a.job == b.job);
        Ok(waiting)
    }

    /// Lets the call run, and has its job go on. The model reads `note` with the result.
    pub async fn approve(&self, call: &Approval, note: &str) -> Result<(), Failure> {
        self.check_job(&call.run).await?;
        self.go_on(&call.run, call.approve(&self.shared.store, note).await)
    }

    /// The same, with other arguments. They must fit the tool's schema, and name the same effect.
    pub async fn approve_with(
        &self,
        call: &Approval,
        arguments: Value,
        note: &str,
    ) -> Result<(), Failure> {
        self.check_job(&call.run).await?;
        self.settings.toolbox.check_amendment(&call.call, &arguments)?;
        self.go_on(&call.run, call.approve_with(&self.shared.store, arguments, note).await)
    }

    /// Refuses the call, and has its job go on. The model reads `note` in place of a result.
    pub async fn reject(&self, call: &Approval, note: &str) -> Result<(), Failure> {
        self.check_job(&call.run).await?;
        self.go_on(&call.run, call.reject(&self.shared.store, note).await)
    }

    /// Settles a step in doubt, with its result if it took effect or with `None` to have it done, and
    /// has its job go on.
    pub async fn resolve<T: Serialize>(
        &self,
        job: &str,
        step: &str,
        result: Option<T>,
    ) -> Result<(), Failure> {
        self.check_job(job).await?;
        // Without the job's lock, a step that is being done again would look as if it were still in doubt.
        let (run, mut tries) = (Run::builder().build().expect("it has no limits"), 0);
        let checkpoint = loop {
            if let Some(checkpoint) = self.open_or_wait(job, &run, &mut tries).await? {
                break checkpoint;
            }
        };
        let resolved = checkpoint.resolve(step, result).await;
        drop(checkpoint);
        self.go_on(job, resolved)
    }

    /// Deletes a job, unless it is at work or has a step in doubt. Its name can then start a new one.
    pub async fn delete(&self, job: &str) -> Result<(), Failure> {
        let log = self.read_job(job).await?;
        if !delete_unless_in_doubt(&self.shared.store, job).await.map_err(trouble)? {
            return Err(refusal(format!(
                "the job {job:?} has a step in doubt, which must be resolved first"
            )));
        }
        lock(&self.shared.budgets).remove(job);
        // That frees its place in the queue.
        self.pick_up(job, log.posts().next_back().map(|it| it.place.clone()));
        Ok(())
    }

    fn go_on(&self, job: &str, settled: Result<(), CheckpointError>) -> Result<(), Failure> {
        settled.map(|()| self.wake(job)).map_err(trouble)
    }
}
