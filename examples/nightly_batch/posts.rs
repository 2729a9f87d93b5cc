//! Posts each summary, and then the report, to the webhook.

use futures_util::stream;
use serde::Serialize;
use tower::{Layer, ServiceExt, service_fn};
use tower_belay::{BudgetLayer, Effect, Outcome, Run};
use tower_belay_agent::batch::{BatchReport, Stopped};
use tower_belay_agent::checkpoint::Checkpoint;
use tower_belay_agent::{Batch, Status};
use tower_belay_monitor::{Monitor, Notice};

#[derive(Clone, Serialize)]
struct Post {
    /// A post is sent again only if this has changed.
    news: Option<String>,
    #[serde(skip)]
    text: String,
}

/// A post is a *once* effect: after a crash or a lost reply, it is not sent a second time.
/// Says whether Ctrl-C left some unsent.
pub(crate) async fn send(
    report: &BatchReport<String>,
    monitor: &Monitor,
    checkpoint: Option<&Checkpoint>,
) -> anyhow::Result<bool> {
    if !matches!(report.stopped, None | Some(Stopped::Limit(_))) {
        return Ok(false);
    }
    let answered = report
        .items
        .iter()
        .filter(|it| matches!(it.status(), Status::Succeeded | Status::Degraded));
    let summaries = answered.map(|item| {
        (
            format!("post/{}", item.id()),
            Post { news: item.value().cloned(), text: item.to_string() },
        )
    });
    let news = Some(format!("{} skipped", report.counts.skipped));
    let last = ("report/".to_owned(), Post { news, text: report.to_string() });
    let posts: Vec<_> = summaries.chain([last]).collect();

    // A dead webhook should not be tried for every document.
    let run = Run::builder().max_failures_in_a_row(3).build()?;
    let webhook =
        BudgetLayer::new().layer(service_fn(|post: Post| monitor.post(Notice::message(post.text))));
    let batch =
        Batch::new(Effect::Once).concurrency(1).further_passes(0).stop_on(tokio::signal::ctrl_c());
    let batch = checkpoint.into_iter().fold(batch, Batch::checkpoint).leave_unfinished();
    let work = async |post| webhook.clone().oneshot(post).await.map(Outcome::from);
    let sent = run.scope(batch.run(stream::iter(posts), work)).await?;

    if let Some(cause) = sent.items.iter().find_map(|item| item.cause()) {
        eprintln!("Posts to the webhook: {}\nThe first trouble: {cause}", sent.counts);
    }
    Ok(sent.stopped == Some(Stopped::Asked))
}
