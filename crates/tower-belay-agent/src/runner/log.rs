//! A job's conversation, as numbered steps of its checkpoint. Nothing in it is written twice.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tower_belay::{Failure, Limit};

use super::limits::Terms;
use super::{Answer, JobStatus, Update};
use crate::checkpoint::waits::{each_result, result_of};
use crate::checkpoint::{APPROVAL, CheckpointError, EFFECT, Store, TURN};
use crate::{Format, ToolCall, ToolResult};

const PREFIX: &str = "conversation/";
/// These can be all that is left of a job whose store has lost writes.
const OF_TURNS: [&str; 3] = [APPROVAL, EFFECT, TURN];

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Link {
    id: u32,
    /// The id of the one before. If a store loses a write, what followed it is not taken for the rest.
    pub(super) after: u32,
    pub(super) entry: Entry,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Entry {
    Posted(Post),
    Replied(Reply),
    /// With the limit that one of them has met.
    Results(Vec<ToolResult>, Option<Limit>),
    Failed(Failure),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Post {
    pub(super) agent: String,
    /// `None` if a job that had failed is tried again.
    pub(super) text: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) id: Option<String>,
    pub(super) context: Value,
    pub(super) terms: Terms,
    /// In the queue.
    pub(super) place: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Reply {
    pub(super) message: Value,
    pub(super) answer: Answer,
    pub(super) calls: Vec<ToolCall>,
    /// The limit that has made it the last.
    pub(super) limit: Option<Limit>,
}

pub(super) enum Next {
    /// The model, for a last answer if a limit has been met.
    Ask(Option<Limit>),
    /// The calls of the reply at this place.
    Call(usize),
    Nothing,
}

#[derive(Default)]
pub(super) struct Log(pub(super) Vec<Link>);

pub(super) fn step_name(at: usize) -> String {
    format!("{PREFIX}{at}")
}

impl Log {
    pub(super) async fn read(store: &dyn Store, job: &str) -> Result<Self, CheckpointError> {
        let (mut found, mut has_others, mut log) = (HashMap::new(), false, Self::default());
        let visit = |step: &str, result: Option<&str>| match step.starts_with(PREFIX) {
            true => {
                _ = found
                    .insert(step.to_owned(), result.and_then(|it| serde_json::from_str(it).ok()))
            }
            false => has_others |= !OF_TURNS.iter().any(|it| step.starts_with(it)),
        };
        each_result(store, job, visit).await?;
        if has_others && found.is_empty() {
            return Err(CheckpointError::Unsuitable(format!(
                "{job:?} is the name of a checkpoint that is no job"
            )));
        }
        while found.remove(&step_name(log.0.len())).flatten().is_some_and(|it| log.follow_with(it))
        {
        }
        // This reports an entry that could not be read.
        log.catch_up(store, job).await.map(|()| log)
    }

    pub(super) async fn catch_up(
        &mut self,
        store: &dyn Store,
        job: &str,
    ) -> Result<(), CheckpointError> {
        while result_of(store, job, &step_name(self.0.len()))
            .await?
            .is_some_and(|it| self.follow_with(it))
        {}
        Ok(())
    }

    /// Only its first entry, which says whose the job is.
    pub(super) async fn opening(store: &dyn Store, job: &str) -> Result<Self, CheckpointError> {
        Ok(Self(Vec::from_iter(result_of(store, job, &step_name(0)).await?)))
    }

    pub(super) async fn check_is_kept(
        &self,
        store: &dyn Store,
        job: &str,
    ) -> Result<(), CheckpointError> {
        let is_kept = Self::opening(store, job).await?.first_id() == self.first_id();
        is_kept
            .then_some(())
            .ok_or_else(|| CheckpointError::Unsuitable(format!("the job {job:?} has been deleted")))
    }

    fn follow_with(&mut self, link: Link) -> bool {
        let follows = link.after == self.last_id();
        self.0.extend(follows.then_some(link));
        follows
    }

    pub(super) fn first_id(&self) -> u32 {
        self.0.first().map_or(0, |it| it.id)
    }

    pub(super) fn last_id(&self) -> u32 {
        self.0.last().map_or(0, |it| it.id)
    }

    pub(super) fn link(&self, entry: Entry) -> Link {
        Link { id: rand::random(), after: self.last_id(), entry }
    }

    fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry> + ExactSizeIterator {
        self.0.iter().map(|it| &it.entry)
    }

    pub(super) fn posts(&self) -> impl DoubleEndedIterator<Item = &Post> {
        self.entries().filter_map(|it| if let Entry::Posted(post) = it { Some(post) } else { None })
    }

    pub(super) fn next(&self) -> Next {
        for (at, entry) in self.entries().enumerate().rev() {
            return match entry {
                Entry::Failed(_) if at + 1 == self.0.len() => Next::Nothing,
                Entry::Failed(_) | Entry::Posted(Post { text: None, .. }) => continue,
                Entry::Posted(_) => Next::Ask(None),
                // A job that is tried again may have been given more.
                Entry::Results(_, limit) => Next::Ask(limit.filter(|_| at + 1 == self.0.len())),
                Entry::Replied(reply) if reply.calls.is_empty() => Next::Nothing,
                Entry::Replied(_) => Next::Call(at),
            };
        }
        Next::Nothing
    }

    /// `None` unless it has ended.
    pub(super) fn status(&self) -> Option<JobStatus> {
        match self.entries().next_back()? {
            Entry::Failed(failure) => Some(JobStatus::Failed(failure.clone())),
            Entry::Replied(Reply { answer, calls, limit, .. }) if calls.is_empty() => {
                Some(match limit {
                    Some(limit) => JobStatus::WrappedUp(answer.clone(), *limit),
                    None => JobStatus::Answered(answer.clone()),
                })
            }
            _ => None,
        }
    }

    pub(super) fn conversation(&self) -> Vec<Value> {
        self.entries().flat_map(Entry::messages).collect()
    }

    /// Where the user last spoke.
    pub(super) fn latest_question(&self) -> usize {
        self.entries()
            .rposition(|it| matches!(it, Entry::Posted(Post { text: Some(_), .. })))
            .unwrap_or(0)
    }

    pub(super) fn updates_from(&self, at: usize) -> Vec<Update> {
        self.entries().skip(at).flat_map(|it| it.text().into_iter().chain(it.updates())).collect()
    }
}

impl Entry {
    pub(super) fn messages(&self) -> Vec<Value> {
        match self {
            Self::Posted(post) => Vec::from_iter(
                post.text.as_ref().map(|it| json!({ "role": "user", "content": it })),
            ),
            Self::Replied(reply) => vec![reply.message.clone()],
            Self::Results(results, _) => {
                results.iter().map(|it| it.to_json(Format::OpenAi)).collect()
            }
            Self::Failed(_) => Vec::new(),
        }
    }

    fn text(&self) -> Option<Update> {
        let Self::Replied(Reply { answer, .. }) = self else { return None };
        (!answer.text.is_empty()).then(|| Update::Text(answer.text.clone()))
    }

    /// All but its text, which a live follower has had in pieces.
    pub(super) fn updates(&self) -> Vec<Update> {
        match self {
            Self::Replied(reply) => reply.calls.iter().cloned().map(Update::Call).collect(),
            Self::Results(results, _) => results.iter().cloned().map(Update::Result).collect(),
            Self::Posted(_) | Self::Failed(_) => Vec::new(),
        }
    }
}
