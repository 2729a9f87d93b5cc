//! Takes a user's message: the first of a job, one that it has had already, or a further one.

use serde_json::Value;
use tower_belay::{Failure, Run};

use super::limits::Terms;
use super::log::{Entry, Log, Post};
use super::work::Work;
use super::{Agent, JobStatus, Updates, refusal, trouble};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::queue::{self, Place};
use crate::util::{lock, opaque_debug};

const LONGEST_NAME: usize = 512;

/// What a user says to an agent. Any string is one.
#[derive(Clone)]
#[must_use]
pub struct Message {
    text: String,
    id: Option<String>,
    context: Option<Value>,
}

opaque_debug!(Message);

impl Message {
    /// Just the user's words.
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), id: None, context: None }
    }

    /// Gives it an id, such as the one that its sender keeps through retries. It is then known by that,
    /// however late it comes again, and not by its words.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Adds a value for the job's tools, which read it from their [`ToolContext`](crate::ToolContext). The
    /// model does not see it. It is saved with the job, and lasts until a later message has another.
    pub fn context(self, value: Value) -> Self {
        Self { context: Some(value), ..self }
    }

    /// Where the job has had it before, if it has. With no id, only the first and the latest are known `by_words`.
    fn place_in(&self, log: &Log, by_words: bool) -> Option<usize> {
        let is_it = |at: &usize| {
            matches!(log.0.get(*at).map(|it| &it.entry), Some(Entry::Posted(post)) if match self.id {
                Some(_) => post.id == self.id,
                None => by_words && post.text.as_ref() == Some(&self.text),
            })
        };
        match self.id {
            Some(_) => (0..log.0.len()).find(is_it),
            None => [log.latest_question(), 0].into_iter().find(is_it),
        }
    }
}

impl<T: Into<String>> From<T> for Message {
    fn from(text: T) -> Self {
        Self::new(text)
    }
}

impl Agent {
    /// Starts the job called `job`, or gives one that has ended a further message. Once this has returned,
    /// the message is saved.
    ///
    /// It is safe to call again. If the message is the job's first or latest, the job is followed, or
    /// tried again if it had failed. The limits of `run` are for the whole job, with its earlier messages.
    pub async fn start(
        &self,
        job: &str,
        message: impl Into<Message>,
        run: &Run,
    ) -> Result<Updates, Failure> {
        self.post(job, message.into(), run, true).await
    }

    /// Like [`start`](Self::start), but a message with no [id](Message::id) is always a further one, as a second "yes" is.
    pub async fn send(
        &self,
        job: &str,
        message: impl Into<Message>,
        run: &Run,
    ) -> Result<Updates, Failure> {
        self.post(job, message.into(), run, false).await
    }

    async fn post(
        &self,
        job: &str,
        message: Message,
        run: &Run,
        may_be_known: bool,
    ) -> Result<Updates, Failure> {
        if job.is_empty()
            || job.len() > LONGEST_NAME
            || job.contains('\0')
            || job.starts_with(queue::PREFIX)
        {
            return Err(refusal(format!(
                "a job's name has 1 to {LONGEST_NAME} bytes, none of them NUL, and does not begin with {:?}",
                queue::PREFIX
            )));
        }
        if message.text.trim().is_empty() {
            return Err(refusal("the message is empty"));
        }
        // The job counts against the caller's runs too, as any work that is entered here would.
        let run = &run.scope(async { Run::current() }).await.expect("it has just been entered");
        let (store, terms) = (&*self.shared.store, Terms::of(run));
        let (mut log, mut tries) = (Log::read(store, job).await.map_err(trouble)?, 0);
        let mut opened = None::<(Checkpoint, Run)>;
        loop {
            // It is judged once more under the job's lock.
            log.catch_up(store, job).await.map_err(trouble)?;
            self.check_is_ours(job, &log, Some(&terms.tenant))?;
            let known = message.place_in(&log, may_be_known);
            if let Some(at) = known.filter(|at| *at < log.latest_question()) {
                return Ok(Updates::of_earlier(log, at));
            }
            let is_known = known.is_some();
            let is_over = log.0.is_empty() || log.status().is_some();
            if is_known && !matches!(log.status(), Some(JobStatus::Failed(_))) {
                drop(opened);
                if !is_over && !lock(&self.shared.budgets).contains_key(job) {
                    self.keep_budgets(job, run);
                }
                return Ok(self.follow_from(job, log));
            } else if !is_over {
                return Err(refusal(format!(
                    "the job {job:?} has not ended, so it cannot take a further message"
                )));
            }
            let Some((checkpoint, own)) = opened else {
                let own = terms
                    .run(&Vec::from_iter(run.budgets().cloned()), self.settings.tenants.as_ref())?;
                opened = self.open_or_wait(job, &own, &mut tries).await?.map(|it| (it, own));
                continue;
            };

            // A job that is in the queue and has no message is dropped from it. The other way round, it would be lost.
            let (earlier, place) = (log.posts().next_back(), Place::new(job));
            let place =
                self.queue().put(earlier.map(|it| &*it.place), place).await.map_err(trouble)?;
            let post = Post {
                agent: self.settings.name.clone(),
                text: (!is_known).then_some(message.text),
                id: message.id,
                context: message
                    .context
                    .or_else(|| Some(earlier?.context.clone()))
                    .unwrap_or_default(),
                terms: terms.capped_by(&own, self.settings.tenants.is_some()),
                place: place.clone(),
            };
            checkpoint.forget_loops();
            run.budget().forget_loops();
            let mut work = Work::new(self.clone(), checkpoint, own, log, place);
            work.save(Entry::Posted(post)).await.map_err(trouble)?;
            self.keep_budgets(job, run);
            let (feed, work) = work.begin();
            tokio::spawn(work);
            return Ok(Updates::of(feed, 0));
        }
    }

    /// `tenant` is the caller's, if it is to be checked.
    pub(super) fn check_is_ours(
        &self,
        job: &str,
        log: &Log,
        tenant: Option<&Option<std::sync::Arc<str>>>,
    ) -> Result<(), Failure> {
        let is_anothers = |it: &Post| {
            it.agent != self.settings.name || tenant.is_some_and(|own| *own != it.terms.tenant)
        };
        match log.posts().next().is_some_and(is_anothers) {
            true => Err(refusal(format!("the job {job:?} belongs to another agent or tenant"))),
            false => Ok(()),
        }
    }
}
