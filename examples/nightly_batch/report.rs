//! Shows the batch's progress and its report.

use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};
use tower_belay_agent::Status;
use tower_belay_agent::batch::{BatchReport, Item, Progress};

/// Whatever has no summary counts as failed here; `stopped` and `cause` say why.
pub(crate) fn json(report: &BatchReport<String>) -> Value {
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

pub(crate) fn print(report: &BatchReport<String>, as_json: bool) -> io::Result<()> {
    let mut out = io::stdout();
    if as_json {
        return writeln!(out, "{}", json(report));
    }
    report.items.iter().try_for_each(|item| writeln!(out, "{item}"))?;
    writeln!(out, "\n{report}")
}

pub(crate) fn bar(documents: usize) -> anyhow::Result<impl Fn(Progress<'_, String>)> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}")?;
    let bar = ProgressBar::new(documents as u64).with_style(style);
    Ok(move |progress: Progress<'_, String>| {
        bar.set_position(progress.counts.total);
        bar.set_message(format!("({} waiting to be tried again)", progress.waiting));
    })
}
