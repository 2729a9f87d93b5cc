use std::fmt;

use serde::Serialize;
use tower_belay::{Failure, Outcome, Role};

use crate::models::Summary;

#[derive(Serialize)]
pub(crate) struct Report {
    pub(crate) total: usize,
    pub(crate) succeeded: usize,
    pub(crate) degraded: usize,
    pub(crate) failed: usize,
    pub(crate) tokens: u64,
    pub(crate) items: Vec<Item>,
}

#[derive(Serialize)]
pub(crate) struct Item {
    id: String,
    status: &'static str,
    source: Option<String>,
    summary: Option<String>,
    cause: Option<String>,
}

impl Item {
    pub(crate) fn new(id: String, result: Result<Outcome<Summary>, Failure>) -> Self {
        let Outcome { value, provenance, .. } = match result {
            Ok(outcome) => outcome,
            Err(failure) => {
                let cause = Some(format!("{failure:#}"));
                return Self { id, status: "failed", source: None, summary: None, cause };
            }
        };
        let status = match provenance.role() {
            Role::Primary => "succeeded",
            Role::Backup => "degraded",
            _ => "failed",
        };
        let causes: Vec<_> = provenance.passed_over().iter().map(|it| format!("{it:#}")).collect();
        let cause = (!causes.is_empty()).then(|| causes.join("; then "));
        Self {
            id,
            status,
            source: Some(provenance.source().into()),
            summary: Some(value.text),
            cause,
        }
    }
}

impl Report {
    pub(crate) fn new(items: Vec<Item>, tokens: u64) -> Self {
        let count = |status| items.iter().filter(|item| item.status == status).count();
        let [succeeded, degraded, failed] = ["succeeded", "degraded", "failed"].map(count);
        Self { total: items.len(), succeeded, degraded, failed, tokens, items }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { total, succeeded, degraded, failed, tokens, .. } = self;
        write!(
            f,
            "{total} in all: {succeeded} succeeded, {degraded} degraded, {failed} failed; {tokens} tokens"
        )
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}", self.id, self.status)?;
        [&self.summary, &self.cause].into_iter().flatten().try_for_each(|it| writeln!(f, "  {it}"))
    }
}
