//! The demonstration: the same batch twice, against servers that fail on the same seeded script.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use indicatif::ProgressBar;
use tower::ServiceExt;
use tower_belay::retry::Backoff;
use tower_belay::{BreakerPolicy, Effect, RetryPolicy, Run};
use tower_belay_agent::Batch;
use tower_belay_http::Endpoint;
use tower_belay_monitor::Monitor;
use tower_belay_test::{Faults, Provider, Reply};

use crate::documents::{Document, Link, Place};
use crate::models::{self, Llm};
use crate::timing::Timing;
use crate::{report, summarise};

const DOCUMENTS: usize = 200;
const CONCURRENCY: usize = 8;
const TIMEOUT: Duration = ms(1_000);

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) async fn run(json: bool) -> anyhow::Result<()> {
    eprintln!(
        "A demonstration: the documents, the models and their faults are all simulated on loopback."
    );
    eprintln!(
        "Running {DOCUMENTS} documents without protection, and then with it. For real work, see --help."
    );
    let (answered, first_failure) = unprotected(&World::start().await?).await?;

    let world = World::start().await?;
    let (run, batch) =
        (Run::builder().max_tokens(100_000).build()?, Batch::new(Effect::Repeatable));
    let (documents, llms, timing) = (world.documents()?, world.llms()?, hurried()?);
    let report = run
        .scope(summarise(
            batch.concurrency(CONCURRENCY),
            documents,
            &llms,
            &timing,
            &Monitor::builder().start()?,
        ))
        .await?;

    let first = first_failure.map(|number| format!(", the first at document {number}"));
    let comparison = format!(
        "\nUnprotected: {DOCUMENTS} in all: {answered} succeeded, {} failed{}\nProtected:   {report}",
        DOCUMENTS - answered,
        first.unwrap_or_default(),
    );
    if json {
        eprintln!("{comparison}");
    }
    println!("{}", if json { report::json(&report).to_string() } else { comparison });
    Ok(())
}

/// Seconds become fractions of one, so that a night's faults fit in a short wait.
fn hurried() -> anyhow::Result<Timing> {
    Ok(Timing {
        timeout: Some(TIMEOUT),
        retry: RetryPolicy::builder().backoff(Backoff::exponential(ms(50), ms(500))).build()?,
        breaker: Some(BreakerPolicy::builder().adaptive().cooldown(ms(250)).build()?),
    })
}

/// One request for each step, to the source and the primary. Only a timeout keeps it from hanging.
async fn unprotected(world: &World) -> anyhow::Result<(usize, Option<usize>)> {
    let (http, model) = (reqwest::Client::new(), models::bare(&world.llms()?[0])?);
    let summarise = async |url: String| {
        let text = http.get(url).send().await?.error_for_status()?.text().await?;
        anyhow::Ok(model.clone().oneshot(text.into()).await?)
    };
    let bar = ProgressBar::new(DOCUMENTS as u64);
    let answered: Vec<bool> = stream::iter(world.documents()?)
        .map(async |(url, _)| {
            matches!(tokio::time::timeout(TIMEOUT, summarise(url)).await, Ok(Ok(_)))
        })
        .buffered(CONCURRENCY)
        .inspect(|_| bar.inc(1))
        .collect()
        .await;
    bar.finish_and_clear();
    let first_failure = answered.iter().position(|answered| !answered).map(|index| index + 1);
    Ok((answered.iter().filter(|answered| **answered).count(), first_failure))
}

struct World {
    source: Provider,
    mirror: Provider,
    primary: Provider,
    backup: Provider,
}

impl World {
    async fn start() -> anyhow::Result<Self> {
        let page = |request: &http::Request<_>| {
            Reply::status(200).body(format!("This is the text of {}.", request.uri().path()))
        };
        let summary = |_: &http::Request<_>| Reply::chat("A simulated summary.").after(ms(80));
        let not_json = Reply::status(200).header("content-type", "application/json").body("{\"cho");

        let source = Faults::seeded(1)
            .sometimes(0.04, Reply::status(502))
            .sometimes(0.02, Reply::status(404));
        let primary = Faults::seeded(2)
            .sometimes(0.05, Reply::rate_limited(ms(100)))
            .sometimes(0.02, Reply::hang())
            .sometimes(0.03, not_json)
            .sometimes(0.02, Reply::chat(""))
            .during(ms(1_500)..ms(1_900), Reply::status(503).after(ms(80)));
        let backup = Faults::seeded(3).sometimes(0.05, Reply::rate_limited(ms(100)));
        Ok(Self {
            source: Provider::faulty(source, page).await?,
            mirror: Provider::from_fn(page).await?,
            primary: Provider::faulty(primary, summary).await?,
            backup: Provider::faulty(backup, summary).await?,
        })
    }

    fn documents(&self) -> anyhow::Result<Vec<Document>> {
        let document = |number| {
            let path = format!("/documents/{number}");
            let (id, mirror) = (self.source.url(&path), self.mirror.url(&path));
            let link = Link { source: id.parse()?, mirror: Some(mirror.parse()?) };
            Ok((id, Place::Web(link)))
        };
        (1..=DOCUMENTS).map(document).collect()
    }

    fn llms(&self) -> anyhow::Result<Vec<Llm>> {
        let llm = |(name, provider): (&str, &Provider)| {
            let endpoint = Endpoint::new(&provider.url("/v1"))?.model(name);
            Ok(Llm { name: name.into(), endpoint })
        };
        [("primary", &self.primary), ("backup", &self.backup)].into_iter().map(llm).collect()
    }
}
