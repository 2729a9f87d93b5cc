//! Fetches documents and has each summarised, through a primary model, its backups and a default,
//! under one budget. Run it with no arguments for a demonstration, or with `--help`.

mod args;
mod demo;
mod documents;
mod fetch;
mod models;
mod report;

use std::io::{self, Write};
use std::time::Duration;

use clap::Parser;
use futures_util::{StreamExt, stream};
use indicatif::ProgressBar;
use tower::ServiceExt;
use tower_belay::{BreakerPolicy, Limit, RetryPolicy, Run, Stack};

use crate::args::Args;
use crate::documents::Document;
use crate::fetch::Fetcher;
use crate::models::Llm;
use crate::report::{Item, Report};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let (text, report) = match &args.input {
        None => demo::run().await?,
        Some(input) => {
            let limits =
                args.max_tokens.iter().fold(Run::builder(), |it, n| it.max_tokens(n.get()));
            let job = Job {
                llms: args.llms()?,
                documents: documents::list(input)?,
                concurrency: args.concurrency.get(),
                run: limits.build()?,
                pace: Pace::default(),
            };
            let report = job.run().await?;
            let items: String = report.items.iter().map(Item::to_string).collect();
            (format!("{items}\n{report}"), report)
        }
    };
    let output = if args.json { serde_json::to_string(&report)? } else { text };
    Ok(writeln!(io::stdout(), "{output}")?)
}

struct Job {
    documents: Vec<Document>,
    llms: Vec<Llm>,
    concurrency: usize,
    run: Run,
    pace: Pace,
}

impl Job {
    async fn run(self) -> anyhow::Result<Report> {
        let fetcher = Fetcher::new(&self.pace)?;
        let summariser = models::protected(&self.llms, &self.pace)?;
        let summarise =
            async |it: &Document| summariser.clone().oneshot(fetcher.text(&it.place).await?).await;

        let bar = ProgressBar::new(self.documents.len() as u64);
        let items = stream::iter(self.documents.iter().enumerate())
            .map(async |(index, it)| (index, Item::new(it.id.clone(), summarise(it).await)))
            .buffer_unordered(self.concurrency)
            .inspect(|_| bar.inc(1));
        let mut items: Vec<_> = self.run.scope(items.collect()).await;
        bar.finish_and_clear();

        items.sort_by_key(|(index, _)| *index);
        let items = items.into_iter().map(|(_, item)| item).collect();
        Ok(Report::new(items, self.run.budget().spent(Limit::Tokens)))
    }
}

/// The library's defaults for real work. The demonstration is quicker.
#[derive(Default)]
struct Pace {
    timeout: Option<Duration>,
    retry: RetryPolicy,
    breaker: BreakerPolicy,
}

impl Pace {
    fn apply<Req, Res>(&self, stack: Stack<Req, Res>) -> Stack<Req, Res> {
        let stack = self.timeout.into_iter().fold(stack, Stack::timeout);
        stack.retry(self.retry.clone()).breaker(self.breaker.clone())
    }
}
