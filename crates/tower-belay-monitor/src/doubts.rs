//! The side effects that somebody has to check.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, SystemTime};

use serde::Serialize;
use tokio::time::Instant;
use tower_belay::event::Event;

use crate::health::clip;
use crate::incidents::{Symptom, Topic};
use crate::{Cause, time};

const MOST_LISTED: usize = 100;
/// Doubts of one tool that come closer together than this are one incident.
const INCIDENT_LAPSES: Duration = Duration::from_mins(10);

/// A side effect that may or may not have happened.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Doubt {
    /// When it was reported.
    #[serde(serialize_with = "time::rfc3339")]
    pub time: SystemTime,
    /// The tool.
    pub tool: String,
    /// What happened to the call.
    pub detail: String,
}

#[derive(Default)]
pub(crate) struct Doubts {
    /// Newest first.
    pub(crate) listed: VecDeque<Doubt>,
    spells: BTreeMap<String, Spell>,
}

struct Spell {
    first: Instant,
    latest: Instant,
    count: u64,
    detail: String,
}

impl Doubts {
    pub(crate) fn add(&mut self, tool: &str, event: &Event<'_>, now: Instant) {
        let detail = event.failure().map(|it| clip(&format!("{it:#}"), 600)).unwrap_or_default();
        self.listed.truncate(MOST_LISTED - 1);
        self.listed.push_front(Doubt {
            time: time::date_of(now),
            tool: tool.into(),
            detail: detail.clone(),
        });
        let (first, before) = self.spells.get(tool).map_or((now, 0), |it| (it.first, it.count));
        self.spells.insert(tool.into(), Spell { first, latest: now, count: before + 1, detail });
    }

    pub(crate) fn symptoms(&mut self, now: Instant) -> impl Iterator<Item = (Topic, Symptom)> {
        self.spells.retain(|_, spell| now - spell.latest < INCIDENT_LAPSES);
        self.spells.iter().map(|(tool, Spell { first, count, detail, .. })| {
            let detail = format!("{count} so far. The latest: {detail}");
            let symptom = Symptom { cause: Cause::InDoubt, since: *first, detail, answering: None };
            (Topic::InDoubt { tool: tool.clone() }, symptom)
        })
    }
}
