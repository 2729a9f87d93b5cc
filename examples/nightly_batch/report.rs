//! The batch's report, in this program's words.

use serde_json::{Value, json};
use tower_belay_agent::Status;
use tower_belay_agent::batch::{Item, Report};

/// Whatever has no summary counts as failed here; `stopped` and `cause` say why.
pub(crate) fn json(report: &Report<String>) -> Value {
    let item = |item: &Item<String>| {
        let status = match item.status() {
            status @ (Status::Succeeded | Status::Degraded) => status,
            _ => Status::Failed,
        };
        let source = item.provenance().map(|provenance| provenance.source());
        json!({ "id": item.id(), "status": status, "source": source, "summary": item.value(), "cause": item.cause() })
    };
    let counts = report.counts;
    json!({
        "total": counts.total,
        "succeeded": counts.succeeded,
        "degraded": counts.degraded,
        "failed": counts.total - counts.succeeded - counts.degraded,
        "resumed": counts.resumed,
        "stopped": report.stopped.as_ref().map(ToString::to_string),
        "spent": report.spent,
        "items": report.items.iter().map(item).collect::<Vec<_>>(),
    })
}

pub(crate) fn text(report: &Report<String>) -> String {
    let items: String = report.items.iter().map(|item| describe(item) + "\n").collect();
    format!("{items}\n{report}")
}

/// A document's name or a model's words must not steer the terminal.
pub(crate) fn describe(item: &Item<String>) -> String {
    let source = item.provenance().map(|it| format!(", from {}", it.source())).unwrap_or_default();
    let heading = format!("{}: {}{source}", item.id(), item.status());
    let lines = [Some(heading), item.value().cloned(), item.cause()].into_iter().flatten();
    lines.map(|line| line.replace(char::is_control, " ")).collect::<Vec<_>>().join("\n  ")
}
