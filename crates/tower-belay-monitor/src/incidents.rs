//! Turns what is wrong at each moment into one alert, reminders, and one recovery.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::time::date_of;
use crate::{Cause, Incident, Notice, NoticeKind};

/// How long an alert waits to learn who is answering instead.
const FOR_AN_ANSWER: Duration = Duration::from_secs(2);

/// One incident at a time is open for each of these.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Topic {
    Backend { tool: String, backend: String },
    FallbackUse { tool: String },
    Budget { name: String, reached: bool },
    InDoubt { tool: String },
    Dependency { name: String },
}

/// Something that is wrong now.
pub(crate) struct Symptom {
    pub(crate) cause: Cause,
    pub(crate) since: Instant,
    pub(crate) detail: String,
    pub(crate) answering: Option<String>,
}

struct Open {
    id: u64,
    symptom: Symptom,
    noticed: Instant,
    told: Option<Instant>,
    told_detail: String,
    well_since: Option<Instant>,
}

pub(crate) struct Incidents {
    open: BTreeMap<Topic, Open>,
    opened: u64,
    pub(crate) remind_every: Duration,
    pub(crate) settle: Duration,
}

impl Incidents {
    pub(crate) fn new(remind_every: Duration, settle: Duration) -> Self {
        Self { open: BTreeMap::new(), opened: 0, remind_every, settle }
    }

    /// Takes note of a symptom. A relapse is part of the incident that is still open.
    pub(crate) fn note(&mut self, topic: Topic, symptom: Symptom, now: Instant) {
        if let Some(open) = self.open.get_mut(&topic) {
            (open.symptom, open.well_since) =
                (Symptom { since: open.symptom.since, ..symptom }, None);
        } else {
            self.opened += 1;
            self.open.insert(
                topic,
                Open {
                    id: self.opened,
                    symptom,
                    noticed: now,
                    told: None,
                    told_detail: String::new(),
                    well_since: None,
                },
            );
        }
    }

    /// `symptoms` is all that is wrong now. When `closing`, nothing is left to wait for.
    pub(crate) fn review(
        &mut self,
        symptoms: Vec<(Topic, Symptom)>,
        now: Instant,
        closing: bool,
    ) -> Vec<Notice> {
        let was_well: Vec<_> =
            self.open.iter().map(|(topic, open)| (topic.clone(), open.well_since)).collect();
        for (topic, since) in was_well {
            self.open.entry(topic).and_modify(|open| open.well_since = since.or(Some(now)));
        }
        symptoms.into_iter().for_each(|(topic, symptom)| self.note(topic, symptom, now));

        let mut notices = Vec::new();
        self.open.retain(|topic, open| {
            // Doubt does not mend by itself, so it has nothing to settle and no recovery.
            let is_doubt = matches!(topic, Topic::InDoubt { .. });
            let settled = |since| closing || is_doubt || now - since >= self.settle;
            let over = open.well_since.is_some_and(settled);
            let has_more_doubts = is_doubt && open.told_detail != open.symptom.detail;
            let knows_enough = open.symptom.answering.is_some()
                || is_doubt
                || matches!(topic, Topic::Budget { .. } | Topic::Dependency { .. });
            let kind = match open.told {
                None if knows_enough || closing || over || now - open.noticed >= FOR_AN_ANSWER => {
                    Some(NoticeKind::Alert)
                }
                Some(told) if open.well_since.is_none() && now - told >= self.remind_every => {
                    Some(NoticeKind::Reminder)
                }
                Some(_) if has_more_doubts && (over || closing) => Some(NoticeKind::Reminder),
                _ => None,
            };
            if kind.is_some() {
                open.told_detail = open.symptom.detail.clone();
            }
            open.told = kind.and(Some(now)).or(open.told);
            let kinds = kind.into_iter().chain((over && !is_doubt).then_some(NoticeKind::Recovery));
            notices.extend(kinds.map(|kind| Notice::about(kind, open.describe(topic, now))));
            !over
        });
        notices
    }

    pub(crate) fn list(&self, now: Instant) -> Vec<Incident> {
        let is_overtaken = |topic: &Topic| match topic {
            Topic::Budget { name, reached: false } => {
                self.open.contains_key(&Topic::Budget { name: name.clone(), reached: true })
            }
            _ => false,
        };
        let shown = self.open.iter().filter(|(topic, _)| !is_overtaken(topic));
        shown.map(|(topic, open)| open.describe(topic, now)).collect()
    }
}

impl Open {
    fn describe(&self, topic: &Topic, now: Instant) -> Incident {
        let (subject, backend) = match topic.clone() {
            Topic::Backend { tool, backend } => (tool, Some(backend)),
            Topic::FallbackUse { tool: name }
            | Topic::InDoubt { tool: name }
            | Topic::Dependency { name }
            | Topic::Budget { name, .. } => (name, None),
        };
        let Symptom { cause, since, detail, answering } = &self.symptom;
        Incident {
            id: self.id,
            cause: *cause,
            subject,
            backend,
            detail: detail.clone(),
            since: date_of(*since),
            lasted_seconds: (self.well_since.unwrap_or(now) - *since).as_secs(),
            answering: answering.clone(),
            recovering: self.well_since.is_some(),
        }
    }
}
