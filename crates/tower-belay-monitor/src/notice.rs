use std::fmt;
use std::time::SystemTime;

use futures_util::future::BoxFuture;
use serde::Serialize;
use tower_belay::Failure;

use crate::time;

/// Somewhere to send alerts.
pub trait Receiver: Send + Sync + 'static {
    /// Makes one attempt. The monitor retries a passing failure, and gives each attempt 15 s.
    fn deliver<'a>(&'a self, notice: &'a Notice) -> BoxFuture<'a, Result<(), Failure>>;
}

/// Why a [`Notice`] is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NoticeKind {
    /// An incident has begun.
    Alert,
    /// It goes on.
    Reminder,
    /// It is over.
    Recovery,
    /// The application has something to say.
    Message,
}

/// One thing to tell people. It serialises to the body of a generic webhook.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Notice {
    /// Why it is sent.
    pub kind: NoticeKind,
    /// Plain text. Parts of it come from providers, so never treat it as markup.
    pub text: String,
    /// What it is about.
    pub incident: Option<Incident>,
}

impl Notice {
    /// A message of your own, such as a batch's report.
    pub fn message(text: impl Into<String>) -> Self {
        Self { kind: NoticeKind::Message, text: text.into(), incident: None }
    }

    pub(crate) fn about(kind: NoticeKind, incident: Incident) -> Self {
        let since = humantime::format_rfc3339_seconds(incident.since);
        let lasted = time::in_words(incident.lasted_seconds);
        let answering = incident.who_answers().map(|it| format!("\n{it}")).unwrap_or_default();
        let detail = &incident.detail;
        let text = match kind {
            NoticeKind::Recovery => {
                format!("Recovered after {lasted}: {incident}.\nIt began at {since}.")
            }
            NoticeKind::Reminder => {
                format!("Still, after {lasted}: {incident}.\nSince {since}: {detail}{answering}")
            }
            _ => format!("Alert: {incident}.\nSince {since}: {detail}{answering}"),
        };
        Self { kind, text, incident: Some(incident) }
    }
}

/// What an [`Incident`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// A backend's breaker has opened.
    BreakerOpen,
    /// A backend has a bad key, no credit or no such model.
    Fatal,
    /// The primary is answering too few of a tool's calls.
    FallbackUse,
    /// A budget is nearly spent.
    BudgetNear,
    /// A budget is spent.
    BudgetReached,
    /// A side effect may have happened, and somebody has to check. It ends with no recovery notice.
    InDoubt,
    /// Something that the program itself needs, such as Redis, is [out](crate::Monitor::depend_on).
    Unavailable,
}

/// Something that is wrong. It prints as a headline.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Incident {
    /// The same in its alert, reminders and recovery.
    pub id: u64,
    /// What it is.
    pub cause: Cause,
    /// The tool, or the name of the budget.
    pub subject: String,
    /// The backend at fault, if one is.
    pub backend: Option<String>,
    /// The latest failure, or the figures.
    pub detail: String,
    /// When it began.
    #[serde(serialize_with = "time::rfc3339")]
    pub since: SystemTime,
    /// How long it has lasted.
    pub lasted_seconds: u64,
    /// The backend that is answering instead, or `"default"`.
    pub answering: Option<String>,
    /// It looks well again, and is being watched in case that does not last.
    pub recovering: bool,
}

impl Incident {
    pub(crate) fn who_answers(&self) -> Option<String> {
        Some(match (self.cause, self.answering.as_deref()) {
            (Cause::BudgetNear | Cause::BudgetReached | Cause::InDoubt | Cause::Unavailable, _) => {
                return None;
            }
            _ if self.recovering => "It looks well again, and is being watched.".into(),
            (_, Some("default")) => "Callers are getting the default.".into(),
            (_, Some(backend)) => format!("Answering instead: {backend}."),
            (_, None) => "Nothing has answered instead.".into(),
        })
    }
}

impl fmt::Display for Incident {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (subject, backend) = (&self.subject, self.backend.as_deref().unwrap_or_default());
        match self.cause {
            Cause::BreakerOpen => write!(f, "{subject}: the breaker of {backend} opened"),
            Cause::Fatal => write!(f, "{subject}: {backend} needs an operator"),
            Cause::FallbackUse => write!(f, "{subject}: too many calls fall back"),
            Cause::BudgetNear => write!(f, "{subject}: the budget is nearly spent"),
            Cause::BudgetReached => write!(f, "{subject}: the budget is spent"),
            Cause::Unavailable => write!(f, "{subject} is unavailable"),
            Cause::InDoubt => write!(f, "{subject}: a side effect is in doubt"),
        }
    }
}
