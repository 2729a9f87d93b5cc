//! Fetches documents and has each summarised, through a primary model, its backups and a default,
//! under one budget. Run it with no arguments for a demonstration, or with `--help`.

mod args;
mod demo;
mod documents;
mod fetch;
mod models;
mod posts;
mod report;
mod timing;

use std::time::Duration;

use anyhow::bail;
use clap::Parser;
use futures_util::stream;
use tower::ServiceExt;
use tower_belay::Effect;
use tower_belay_agent::Batch;
use tower_belay_agent::batch::{BatchReport, Stopped};
use tower_belay_monitor::Monitor;

use crate::args::Args;
use crate::documents::{Document, Place};
use crate::fetch::Fetcher;
use crate::models::Llm;
use crate::timing::Timing;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let Some(input) = &args.input else { return demo::run(args.json).await };
    let (llms, documents) = (args.llms()?, documents::list(input, args.checkpoint.as_deref())?);
    let (run, monitor) = (args.run()?, args.monitor()?);
    let checkpoint = args.open_checkpoint(&run).await?;
    monitor.watch("summarise", run.budget());

    let batch = Batch::new(Effect::Repeatable).concurrency(args.concurrency.get());
    let batch = checkpoint.iter().fold(batch, Batch::checkpoint).leave_unfinished();
    let report =
        run.scope(summarise(batch, documents, &llms, &Timing::default(), &monitor)).await?;
    report::print(&report, args.json)?;

    monitor.shutdown(Duration::from_secs(20)).await;
    let interrupted =
        args.has_webhook() && posts::send(&report, &monitor, checkpoint.as_ref()).await?;

    // Only now, so that a kill just before the report does not make the next run start afresh.
    match (checkpoint, &report.stopped) {
        (Some(it), _) if report.is_finished() && !interrupted => Ok(it.finish().await?),
        (_, Some(Stopped::Checkpoint { why, .. })) => bail!("{why}"),
        _ => Ok(()),
    }
}

async fn summarise(
    batch: Batch<'_, Place, String>,
    documents: Vec<Document>,
    llms: &[Llm],
    timing: &Timing,
    monitor: &Monitor,
) -> anyhow::Result<BatchReport<String>> {
    let fetcher = Fetcher::new(timing)?;
    let summariser = models::protected(llms, timing, monitor.events("summarise"))?;
    let work = async |place: Place| {
        let summary = summariser.clone().oneshot(fetcher.text(&place).await?).await?;
        Ok(summary.map(|summary| summary.text))
    };
    let batch = batch.stop_on(tokio::signal::ctrl_c()).on_progress(report::bar(documents.len())?);
    Ok(batch.run(stream::iter(documents), work).await?)
}
