use std::fmt;

use serde::{Deserialize, Serialize};
use tower_belay::{Category, Failure, Kind, Limit, Outcome, Quality, Role};

/// How a tool call or a batch's item ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Status {
    /// The primary answered.
    Succeeded,
    /// A backup or a cache answered, or a budget cut the answer short.
    Degraded,
    /// Nobody answered. There may be a default.
    Failed,
    /// It may have taken effect, and is not safe to repeat.
    InDoubt,
    /// The run was stopped, or had reached a limit, before it could be done.
    Skipped,
}

impl Status {
    /// The stable snake-case name.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Succeeded => "succeeded",
            Self::Degraded => "degraded",
            Self::Failed => "failed",
            Self::InDoubt => "in_doubt",
            Self::Skipped => "skipped",
        }
    }

    pub(crate) fn of<T>(result: &Result<Outcome<T>, Failure>) -> Self {
        match result.as_ref().map(|it| (it.provenance.role(), it.provenance.quality())) {
            Ok((Role::Primary, Quality::Full)) => Self::Succeeded,
            Ok((Role::Primary | Role::Backup, _)) => Self::Degraded,
            Err(failure) if failure.is_in_doubt() => Self::InDoubt,
            _ if limit_behind(result).is_some() => Self::Skipped,
            _ => Self::Failed,
        }
    }

    pub(crate) fn is_answered(self) -> bool {
        matches!(self, Self::Succeeded | Self::Degraded)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// The last failure of each backend that did not answer, in order.
pub(crate) fn causes<T>(result: &Result<Outcome<T>, Failure>) -> Vec<&Failure> {
    let mut causes: Vec<_> = match result {
        Ok(outcome) => outcome.provenance.passed_over().iter().rev().collect(),
        Err(failure) => [failure].into_iter().chain(failure.earlier().iter().rev()).collect(),
    };
    causes.dedup_by_key(|failure| failure.backend());
    causes.reverse();
    causes
}

pub(crate) fn limit_behind<T>(result: &Result<Outcome<T>, Failure>) -> Option<Limit> {
    causes(result).last()?.limit()
}

/// Whether the same request may well succeed later, with nobody doing anything about it.
pub(crate) fn will_pass(failure: &Failure) -> bool {
    match failure.kind() {
        _ if failure.is_in_doubt() => false,
        Kind::CircuitOpen => {
            failure.opened_by().is_none_or(|kind| kind.category() != Category::Fatal)
        }
        // Calls in flight hold the budget, and will give some of it back.
        Kind::BudgetExhausted => failure.retry_after().is_some(),
        kind => kind.category() == Category::Transient,
    }
}

/// The kind of the failure, or of those that opened its breaker.
pub(crate) fn root(failure: &Failure) -> Kind {
    failure.opened_by().unwrap_or(failure.kind())
}

/// Whether the same request may well succeed later, perhaps with a new key or a higher limit.
pub(crate) fn can_be_mended(failure: &Failure) -> bool {
    will_pass(failure)
        || matches!(root(failure), Kind::Auth | Kind::QuotaExhausted | Kind::BudgetExhausted)
}

/// One line that gives every cause.
pub(crate) fn explain<T>(result: &Result<Outcome<T>, Failure>) -> Option<String> {
    let texts: Vec<_> = match result {
        Ok(_) => causes(result).iter().map(|failure| format!("{failure:#}")).collect(),
        Err(failure) => vec![format!("{failure:#}")],
    };
    (!texts.is_empty()).then(|| texts.join("; then "))
}
