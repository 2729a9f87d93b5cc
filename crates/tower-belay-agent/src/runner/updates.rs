//! What a job tells those who follow it.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::watch;
use tower_belay::{Failure, Kind, Limit, Provenance};

use super::log::Log;
use crate::checkpoint::Approval;
use crate::checkpoint::waits::Waits;
use crate::util::opaque_debug;
use crate::{ToolCall, ToolResult};

/// Something that has happened in a job.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Update {
    /// More of the model's text.
    Text(String),
    /// The model's reply broke off, and is asked for again. Drop the text since the last result.
    Retracted,
    /// The model has asked for a tool.
    Call(ToolCall),
    /// What the model is told about a call. A turn's results come together.
    Result(ToolResult),
    /// The job has ended, or waits for a person. It is the last update.
    End(JobEnd),
}

/// How a job has stopped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct JobEnd {
    /// Why.
    pub status: JobStatus,
    /// Its chat messages so far, without the system prompt.
    pub conversation: Vec<Value>,
}

/// Why a job has stopped.
#[derive(Clone, Debug)]
pub enum JobStatus {
    /// The model has finished.
    Answered(Answer),
    /// The job came near this limit, and the model was asked to answer with what it had.
    WrappedUp(Answer, Limit),
    /// These calls wait for a decision.
    Paused(Vec<Approval>),
    /// These steps may have had their effect. Find out, and [resolve](crate::Agent::resolve) them.
    InDoubt(Vec<String>),
    /// There is no answer. Posting the job again goes on from where it failed.
    Failed(Failure),
}

/// The model's last words.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Answer {
    /// What it said.
    pub text: String,
    /// Which backend said it.
    pub provenance: Provenance,
    /// Whether it was truncated, refused or filtered.
    pub flaw: Option<Kind>,
}

impl JobEnd {
    pub(super) fn new(status: JobStatus, log: &Log) -> Self {
        Self { status, conversation: log.conversation() }
    }

    /// The answer's text, if the job was answered or wrapped up.
    pub fn text(&self) -> Option<&str> {
        match &self.status {
            JobStatus::Answered(answer) | JobStatus::WrappedUp(answer, _) => Some(&answer.text),
            _ => None,
        }
    }
}

impl JobStatus {
    pub(super) fn waiting_for(waits: Waits) -> Self {
        if waits.approvals.is_empty() {
            Self::InDoubt(waits.doubts)
        } else {
            Self::Paused(waits.approvals)
        }
    }
}

/// A job's updates since its user last spoke. Dropping it does not stop the job.
///
/// With the feature `axum`, it is a response of server-sent events.
#[must_use]
pub struct Updates(pub(super) BoxStream<'static, Update>);

opaque_debug!(Updates);

impl Updates {
    /// The next update, or `None` after the last.
    pub async fn next(&mut self) -> Option<Update> {
        self.0.next().await
    }

    /// Waits for the job to stop.
    pub async fn end(mut self) -> JobEnd {
        while let Some(update) = self.next().await {
            if let Update::End(end) = update {
                return end;
            }
        }
        let lost = Failure::new(Kind::Unknown)
            .with_message("the job's end has been read already, or its task has been stopped");
        JobEnd { status: JobStatus::Failed(lost), conversation: Vec::new() }
    }

    /// Those that followed the message at `at`, which a later one has followed.
    pub(super) fn of_earlier(mut log: Log, at: usize) -> Self {
        while log.latest_question() > at {
            log.0.truncate(log.latest_question());
        }
        let end = log.status().map(|status| Update::End(JobEnd::new(status, &log)));
        Self(stream::iter(log.updates_from(at).into_iter().chain(end)).boxed())
    }

    pub(super) fn of(feed: watch::Receiver<Feed>, first: usize) -> Self {
        let next = |(mut feed, at): (watch::Receiver<Feed>, usize)| async move {
            let update = feed.wait_for(|it| it.updates.len() > at).await.ok()?.updates[at].clone();
            Some((update, (feed, at + 1)))
        };
        Self(stream::unfold((feed, first), next).fuse().boxed())
    }
}

impl Stream for Updates {
    type Item = Update;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Update>> {
        self.0.poll_next_unpin(cx)
    }
}

/// The updates of a job that this process is working on.
pub(super) struct Feed {
    /// The id of the job's first entry, which tells it from a deleted job of the same name.
    pub(super) job: u32,
    pub(super) updates: Vec<Update>,
    /// How many entries the job had when it was picked up, and how many updates those made.
    pub(super) began_at: (usize, usize),
}
