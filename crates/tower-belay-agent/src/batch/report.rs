use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use serde::ser::SerializeStruct;
use tower_belay::{Failure, Limit, Outcome, Provenance};

use crate::Status;
use crate::checkpoint::{Ending, Spent};
use crate::status::{causes, explain};

/// Past this many, causes are counted together.
const MOST_CAUSES: usize = 50;
const MOST_IDS_PRINTED: usize = 10;

/// How one input ended.
#[derive(Debug)]
pub struct Item<T> {
    pub(super) index: u64,
    pub(super) id: String,
    pub(super) status: Status,
    pub(super) resumed: bool,
    /// `None` if it was never begun.
    pub(super) ending: Option<Ending<T>>,
}

impl<T> Item<T> {
    /// The id that it came with.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// How it ended.
    pub fn status(&self) -> Status {
        self.status
    }

    /// Whether the result came from the checkpoint.
    pub fn is_resumed(&self) -> bool {
        self.resumed
    }

    /// The answer, or the default of an item that failed.
    pub fn value(&self) -> Option<&T> {
        self.outcome().map(|outcome| &outcome.value)
    }

    /// Where the value came from.
    pub fn provenance(&self) -> Option<&Provenance> {
        self.outcome().map(|outcome| &outcome.provenance)
    }

    /// The last failure of an item that was begun and not answered.
    pub fn failure(&self) -> Option<&Failure> {
        causes(self.ending.as_ref().filter(|_| !self.status.is_answered())?).pop()
    }

    /// One line on everything that went wrong, even if a backup then answered.
    pub fn cause(&self) -> Option<String> {
        self.ending.as_ref().map_or(Some("the batch was stopped first".into()), explain)
    }

    fn outcome(&self) -> Option<&Outcome<T>> {
        self.ending.as_ref()?.as_ref().ok()
    }
}

/// Its id, status and source, and then its value and its cause, each on a line of its own. Control
/// characters become spaces, so that a file's name or a model's words cannot steer a terminal.
impl<T: fmt::Display> fmt::Display for Item<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = self.provenance().map(|it| format!(", from {}", it.source()));
        let heading = format!("{}: {}{}", self.id, self.status, source.unwrap_or_default());
        let lines = [Some(heading), self.value().map(T::to_string), self.cause()];
        let lines = lines.into_iter().flatten().map(|line| line.replace(char::is_control, " "));
        f.write_str(&lines.collect::<Vec<_>>().join("\n  "))
    }
}

impl<T: Serialize> Serialize for Item<T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut item = serializer.serialize_struct("Item", 6)?;
        item.serialize_field("id", &self.id)?;
        item.serialize_field("status", &self.status)?;
        item.serialize_field("resumed", &self.resumed)?;
        item.serialize_field("source", &self.provenance().map(Provenance::source))?;
        item.serialize_field("value", &self.value())?;
        item.serialize_field("cause", &self.cause())?;
        item.end()
    }
}

/// How many items have ended in each way. The five statuses add up to the total.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// Every item that has ended.
    pub total: u64,
    /// Answered by the primary.
    pub succeeded: u64,
    /// Answered by a backup or a cache.
    pub degraded: u64,
    /// Not answered.
    pub failed: u64,
    /// May have taken effect.
    pub in_doubt: u64,
    /// Left for another time.
    pub skipped: u64,
    /// Of the total, those that came from the checkpoint.
    pub resumed: u64,
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { total, succeeded, degraded, failed, in_doubt, skipped, resumed } = self;
        write!(f, "{total} in all: {succeeded} succeeded, {degraded} degraded, {failed} failed")?;
        let rarer = [
            (in_doubt, ", ", "in doubt"),
            (skipped, ", ", "skipped"),
            (resumed, "; ", "from the checkpoint"),
        ];
        rarer
            .iter()
            .filter(|it| *it.0 > 0)
            .try_for_each(|(n, mark, what)| write!(f, "{mark}{n} {what}"))
    }
}

/// Why a batch left work undone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stopped {
    /// The future given to [`Batch::stop_on`](super::Batch::stop_on) finished.
    Asked,
    /// The run reached this limit.
    Limit(Limit),
    /// The checkpoint failed.
    #[non_exhaustive]
    Checkpoint {
        /// How.
        why: String,
    },
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Asked => f.write_str("it was asked to"),
            Self::Limit(limit) => write!(f, "the run reached its limit of {limit}"),
            Self::Checkpoint { why } => f.write_str(why),
        }
    }
}

/// What became of a batch. It prints as a few lines of text, and serialises with every item.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct BatchReport<T> {
    /// How the items ended.
    #[serde(flatten)]
    pub counts: Counts,
    /// Why it ended early, if it did.
    pub stopped: Option<Stopped>,
    /// How many items met each backend and kind of failure, whether or not a backup answered.
    pub causes: BTreeMap<String, u64>,
    /// What the run has spent, before a restart too. Amounts of zero are left out.
    pub spent: BTreeMap<Limit, u64>,
    /// The steps of the tools' effects that are in doubt, whatever their items have returned.
    pub tool_doubts: Vec<String>,
    /// Each item in the order of the input, unless they were [not kept](super::Batch::forget_items).
    pub items: Vec<Item<T>>,
    /// Every step that the checkpoint has in doubt. An item's may be a step inside it.
    #[serde(skip)]
    pub(super) saved_doubts: Vec<String>,
    /// Why it should be resumed, though it was not stopped.
    #[serde(skip)]
    pub(super) unfinished: Option<String>,
}

impl<T> BatchReport<T> {
    pub(super) fn new() -> Self {
        let (counts, causes, spent, tool_doubts, items, saved_doubts) = Default::default();
        Self {
            counts,
            stopped: None,
            causes,
            spent,
            tool_doubts,
            items,
            saved_doubts,
            unfinished: None,
        }
    }

    /// Whether nothing is left to resume or resolve.
    ///
    /// Failed items do not count, or one dead link would make every later batch replay this one.
    /// The exceptions are where starting afresh would do harm: credit ran out, or an outage, a bad
    /// key or a wrong address failed items of a batch that has side effects.
    pub fn is_finished(&self) -> bool {
        let has_doubts = self.counts.in_doubt > 0 || !self.tool_doubts.is_empty();
        self.stopped.is_none() && !has_doubts && self.unfinished.is_none()
    }

    pub(super) fn count(&mut self, item: &Item<T>) {
        let counts = &mut self.counts;
        counts.total += 1;
        counts.resumed += u64::from(item.resumed);
        *match item.status {
            Status::Succeeded => &mut counts.succeeded,
            Status::Degraded => &mut counts.degraded,
            Status::Failed => &mut counts.failed,
            Status::InDoubt => &mut counts.in_doubt,
            Status::Skipped => &mut counts.skipped,
        } += 1;

        for failure in item.ending.iter().flat_map(causes) {
            let kind = failure.kind();
            let cause =
                failure.backend().map_or(kind.to_string(), |backend| format!("{backend}: {kind}"));
            let fits = self.causes.len() < MOST_CAUSES || self.causes.contains_key(&cause);
            *self.causes.entry(if fits { cause } else { "other".into() }).or_default() += 1;
        }
    }

    pub(super) fn close(&mut self, spent: Spent) {
        self.spent = spent.0;
        self.items.sort_by_key(|item| item.index);
    }
}

impl<T> fmt::Display for BatchReport<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.counts)?;
        let spent = self.spent.iter().map(|(what, amount)| format!("{amount} {what}"));
        let causes = self.causes.iter().map(|(cause, count)| format!("{cause} ({count})"));
        let stopped = self.stopped.iter().map(ToString::to_string);
        let items = self.items.iter().filter(|_| self.saved_doubts.is_empty());
        let in_doubt = items.filter(|item| item.status == Status::InDoubt);
        let in_doubt = in_doubt.map(|item| &item.id).chain(&self.saved_doubts);
        let in_doubt = in_doubt.take(MOST_IDS_PRINTED + 1).enumerate().map(|(n, name)| match n {
            MOST_IDS_PRINTED => "and more".into(),
            _ => format!("{name:?}"),
        });
        let lines: [(_, Vec<_>); 5] = [
            ("Spent", spent.collect()),
            ("Causes", causes.collect()),
            ("Check whether these took effect", in_doubt.collect()),
            ("Stopped early", stopped.collect()),
            ("Left unfinished", self.unfinished.iter().cloned().collect()),
        ];
        let mut lines = lines.iter().filter(|(_, parts)| !parts.is_empty());
        lines.try_for_each(|(label, parts)| write!(f, "\n{label}: {}", parts.join(", ")))
    }
}
