//! Fetches documents and has each summarised, through a primary model, its backups and a default,
//! under one budget. Run it with no arguments for a demonstration, or with `--help`.

mod args;
mod demo;
mod documents;
mod fetch;
mod models;
mod posts;
mod report;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::bail;
use clap::Parser;
use futures_util::stream;
use indicatif::{ProgressBar, ProgressStyle};
use tower::ServiceExt;
use tower_belay::{BreakerPolicy, Effect, RetryPolicy, Run, Stack};
use tower_belay_agent::Batch;
use tower_belay_agent::batch::{Report, Stopped};
use tower_belay_agent::checkpoint::{Checkpoint, SqliteStore};

use tower_belay_monitor::Monitor;

use crate::args::Args;
use crate::documents::{Document, Place};
use crate::fetch::Fetcher;
use crate::models::Llm;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let Some(input) = &args.input else { return demo::run(args.json).await };
    let (llms, documents) = (args.llms()?, documents::list(input, args.checkpoint.as_deref())?);
    let run =
        args.max_tokens.iter().fold(Run::builder(), |it, n| it.max_tokens(n.get())).build()?;
    let webhook = args.webhook()?;
    let checkpoint = match &args.checkpoint {
        Some(file) => {
            Some(Checkpoint::open(SqliteStore::open(file).await?, "nightly", &run).await?)
        }
        None => None,
    };

    let monitor = webhook
        .clone()
        .into_iter()
        .fold(Monitor::builder(), |it, hook| it.receiver(hook))
        .start()?;
    monitor.watch("summarise", run.budget());

    let batch = Batch::new(Effect::Repeatable).concurrency(args.concurrency.get());
    let batch = checkpoint.iter().fold(batch, Batch::checkpoint).leave_unfinished();
    let report = run.scope(summarise(batch, documents, &llms, &Pace::default(), &monitor)).await?;
    let output = if args.json { report::json(&report).to_string() } else { report::text(&report) };
    writeln!(io::stdout(), "{output}")?;

    monitor.shutdown(Duration::from_secs(20)).await;
    let posts = webhook.is_some() && matches!(report.stopped, None | Some(Stopped::Limit(_)));
    let interrupted = posts && posts::send(&report, &monitor, checkpoint.as_ref()).await?;

    // Only now, so that a kill just before the report does not make the next run start afresh.
    match (&checkpoint, &report.stopped) {
        (Some(checkpoint), _) if report.is_finished() && !interrupted => {
            Ok(checkpoint.finish().await?)
        }
        (_, Some(Stopped::Checkpoint { why, .. })) => bail!("{why}"),
        _ => Ok(()),
    }
}

async fn summarise(
    batch: Batch<'_, Place, String>,
    documents: Vec<Document>,
    llms: &[Llm],
    pace: &Pace,
    monitor: &Monitor,
) -> anyhow::Result<Report<String>> {
    let (fetcher, summariser) =
        (Fetcher::new(pace)?, models::protected(llms, pace, monitor.events("summarise"))?);
    let work = async |place: Place| {
        let summary = summariser.clone().oneshot(fetcher.text(&place).await?).await?;
        Ok(summary.map(|summary| summary.text))
    };
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}")?;
    let bar = ProgressBar::new(documents.len() as u64).with_style(style);
    let batch = batch.stop_on(tokio::signal::ctrl_c()).on_progress(move |progress| {
        bar.set_position(progress.counts.total);
        bar.set_message(format!("({} waiting to be tried again)", progress.waiting));
    });
    Ok(batch.run(stream::iter(documents.into_iter().map(|it| (it.id, it.place))), work).await?)
}

/// The library's defaults for real work. The demonstration is quicker.
#[derive(Default)]
struct Pace {
    timeout: Option<Duration>,
    retry: RetryPolicy,
    breaker: Option<BreakerPolicy>,
}

impl Pace {
    fn apply<Req, Res>(&self, stack: Stack<Req, Res>) -> Stack<Req, Res> {
        let stack = self.timeout.into_iter().fold(stack, Stack::timeout);
        self.breaker.iter().cloned().fold(stack.retry(self.retry.clone()), Stack::breaker)
    }
}
