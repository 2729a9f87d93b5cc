//! An outage and its recovery, as an operator sees them.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt};
use tower_belay::breaker::State;
use tower_belay::retry::Backoff;
use tower_belay::{
    BreakerPolicy, BudgetLayer, Effect, Failure, FallbackLayer, Kind, Meter, RetryPolicy, Run,
    Stack, Usage,
};
use tower_belay_http::{ClientLayer, Dialect, Endpoint, Reqwest, Upstream};
use tower_belay_monitor::{Cause, Monitor, MonitorBuilder, Notice, NoticeKind, Receiver, Webhook};
use tower_belay_test::{Provider, Reply, Script, Step};
use tracing_subscriber::fmt::format::FmtSpan;

#[path = "monitoring/doubts.rs"]
mod doubts;
#[path = "monitoring/incidents.rs"]
mod incidents;
#[path = "monitoring/outage.rs"]
mod outage;
#[path = "monitoring/volume.rs"]
mod volume;

const PATIENCE: Duration = Duration::from_secs(30);

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Collects notices, or log lines.
struct Inbox<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Inbox<T> {
    fn new() -> Self {
        Self(Arc::default())
    }

    fn share(&self) -> Self {
        Self(self.0.clone())
    }

    fn all(&self) -> Vec<T> {
        self.0.lock().expect("no panic").clone()
    }
}

impl Receiver for Inbox<Notice> {
    fn deliver<'a>(&'a self, notice: &'a Notice) -> BoxFuture<'a, Result<(), Failure>> {
        self.0.lock().expect("no panic").push(notice.clone());
        Box::pin(async { Ok(()) })
    }
}

impl io::Write for Inbox<String> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.lock().expect("no panic").push(String::from_utf8_lossy(line).into_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// This thread's log.
fn log(
    level: tracing::Level,
    spans: FmtSpan,
) -> (Inbox<String>, tracing::subscriber::DefaultGuard) {
    // With only one subscriber, tracing asks just the thread that reaches a call site first.
    static SECOND: std::sync::LazyLock<tracing::Dispatch> = std::sync::LazyLock::new(|| {
        tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new())
    });
    std::sync::LazyLock::force(&SECOND);

    let lines = Inbox::new();
    let writer = lines.share();
    let subscriber =
        tracing_subscriber::fmt().with_ansi(false).with_max_level(level).with_span_events(spans);
    (
        lines,
        tracing::subscriber::set_default(subscriber.with_writer(move || writer.share()).finish()),
    )
}

/// A tool with a scripted primary, and a backup that always answers.
struct Scene {
    monitor: Monitor,
    notices: Inbox<Notice>,
    primary: Script<(), ()>,
    search: tower::util::BoxCloneService<(), tower_belay::Outcome<()>, Failure>,
}

impl Scene {
    fn new(builder: MonitorBuilder) -> Self {
        let (notices, primary) = (Inbox::new(), Script::new([Step::ok(())]));
        let monitor =
            builder.prometheus().receiver(notices.share()).start().expect("valid settings");
        let stack = Stack::new(Effect::Repeatable)
            .retry(RetryPolicy::never())
            .events(monitor.events("search"));
        let backup = stack.named("archive").layer(Script::new([Step::ok(())]));
        let chain = FallbackLayer::new(Effect::Repeatable, "web").then("archive", backup);
        let search =
            chain.events(monitor.events("search")).layer(stack.named("web").layer(primary.clone()));
        Self { monitor, notices, primary, search: search.boxed_clone() }
    }

    /// One call each second.
    async fn live(&self, seconds: u64, primary: Step<()>) {
        self.primary.switch_to([primary]);
        for _ in 0..seconds {
            self.search.clone().oneshot(()).await.expect("the backup answers");
            sleep(secs(1)).await;
        }
    }

    fn told(&self) -> Vec<(NoticeKind, Cause)> {
        let summary = |it: Notice| (it.kind, it.incident.expect("an incident").cause);
        self.notices.all().into_iter().map(summary).collect()
    }
}

fn metric(text: &str, series: &str) -> f64 {
    let value = text.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok());
    value.unwrap_or_else(|| panic!("no {series} in\n{text}"))
}
