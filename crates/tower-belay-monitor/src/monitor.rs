use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

#[cfg(feature = "prometheus")]
use metrics_exporter_prometheus::{
    Matcher, PrometheusBuilder, PrometheusHandle, PrometheusRecorder,
};
use tokio::time::{Instant, sleep};
use tower_belay::{Budget, Effect, Events, Failure, RetryPolicy};

use crate::board::{Board, Thresholds};
use crate::incidents::Incidents;
use crate::meters::Meters;
use crate::outbox::Outbox;
use crate::status::MonitorStatus;
use crate::{Notice, NoticeKind, Receiver};

const MOST_BUDGETS: usize = 100_000;
const REVIEW_EVERY: Duration = Duration::from_secs(1);

/// Listens to the layers, and keeps metrics, incidents, the log digest and the status.
///
/// Clones share them, and so does every [`Events`] that it has given out. On the call's path an
/// event takes one short lock; alerts are sent from tasks of their own.
#[derive(Clone)]
pub struct Monitor(Arc<Shared>);

struct Shared {
    board: Mutex<Board>,
    outbox: Outbox,
    #[cfg(feature = "prometheus")]
    prometheus: Option<PrometheusHandle>,
}

pub(crate) struct Settings {
    pub(crate) receivers: Vec<Arc<dyn Receiver>>,
    pub(crate) effect: Effect,
    pub(crate) retry: RetryPolicy,
    pub(crate) thresholds: Thresholds,
    pub(crate) money_unit: u64,
    pub(crate) remind_every: Duration,
    pub(crate) settle: Duration,
    pub(crate) digest_every: Duration,
    #[cfg(feature = "prometheus")]
    pub(crate) prometheus: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            receivers: Vec::new(),
            effect: Effect::Once,
            retry: RetryPolicy::builder().attempts(6).build().unwrap_or_default(),
            thresholds: Thresholds {
                fallback_share: 0.2,
                fallback_for: Duration::from_mins(5),
                budget_share: 0.8,
            },
            money_unit: 1,
            remind_every: Duration::from_hours(1),
            settle: Duration::from_mins(1),
            digest_every: Duration::from_hours(1),
            #[cfg(feature = "prometheus")]
            prometheus: false,
        }
    }
}

impl Monitor {
    pub(crate) fn start(settings: Settings) -> Self {
        #[cfg(feature = "prometheus")]
        let recorder = settings.prometheus.then(prometheus);
        #[cfg(feature = "prometheus")]
        let (prometheus, meters) =
            (recorder.as_ref().map(|it| it.handle()), Meters(recorder.map(|it| Arc::new(it) as _)));
        #[cfg(not(feature = "prometheus"))]
        let meters = Meters::default();
        meters.describe();

        let outbox =
            Outbox::start(settings.receivers, &settings.effect, &settings.retry, meters.clone());
        let incidents = Incidents::new(settings.remind_every, settings.settle);
        let (tools, budgets, thresholds) = (BTreeMap::new(), BTreeMap::new(), settings.thresholds);
        let board = Mutex::new(Board {
            tools,
            budgets,
            dependencies: BTreeMap::new(),
            models: BTreeMap::new(),
            money_unit: settings.money_unit,
            doubts: Default::default(),
            incidents,
            thresholds,
            meters,
        });
        let shared = Arc::new(Shared {
            board,
            outbox,
            #[cfg(feature = "prometheus")]
            prometheus,
        });
        tokio::spawn(keep_watch(Arc::downgrade(&shared), settings.digest_every));
        Self(shared)
    }

    /// What to give the layers of the tool called `tool`, or a run of that name.
    pub fn events(&self, tool: &str) -> Events {
        let shared = self.0.clone();
        Events::new().tool(tool).listen(move |event| {
            let line = shared.board().observe(event, Instant::now());
            line.iter().for_each(|line| line.write(event.tool().unwrap_or_default()));
        })
    }

    /// Says which model the backend called `backend` serves, for the metrics that name models.
    pub fn name_model(&self, backend: &str, model: &str) {
        let mut board = self.0.board();
        let handles = board.meters.for_model(backend, model);
        board.models.insert(backend.into(), handles);
    }

    /// Shows `budget`'s spending under `name`, and alerts as it nears a limit. It replaces any
    /// budget of that name. Past 100,000 names, a new one is not watched.
    pub fn watch(&self, name: &str, budget: &Budget) {
        let mut board = self.0.board();
        let fits = board.budgets.len() < MOST_BUDGETS || board.budgets.contains_key(name);
        let replaced = fits.then(|| board.budgets.insert(name.into(), budget.clone()));
        // A budget reports its end when it is dropped, which takes the lock.
        drop(board);
        drop(replaced);
    }

    /// Stops showing the budget called `name`.
    pub fn unwatch(&self, name: &str) {
        let removed = self.0.board().budgets.remove(name);
        drop(removed);
    }

    /// Opens an incident whenever `trouble` says what is wrong with `name`, which the program needs.
    /// It is asked each second, and must be quick and must not call the monitor.
    pub fn depend_on(&self, name: &str, trouble: impl Fn() -> Option<String> + Send + 'static) {
        let replaced = self.0.board().dependencies.insert(name.into(), Box::new(trouble));
        drop(replaced);
    }

    /// How everything stands now.
    pub fn status(&self) -> MonitorStatus {
        self.0.review(false)
    }

    /// The metrics in Prometheus's text format, if the monitor [keeps](crate::MonitorBuilder::prometheus) them.
    #[cfg(feature = "prometheus")]
    pub fn metrics(&self) -> Option<String> {
        self.0.review(false);
        self.0.prometheus.as_ref().map(PrometheusHandle::render)
    }

    /// Sends `notice` to every receiver now, past the queue, and waits for the result.
    pub async fn post(&self, notice: Notice) -> Result<(), Failure> {
        self.0.outbox.post(notice).await
    }

    /// Waits up to `patience` for queued alerts to be sent, and says whether none is left.
    pub async fn flush(&self, patience: Duration) -> bool {
        self.0.review(false);
        self.0.outbox.flush(patience).await
    }

    /// For the end of a program: announces what was still waiting to be, logs the digest, and
    /// [flushes](Self::flush).
    pub async fn shutdown(&self, patience: Duration) -> bool {
        self.0.review(true);
        self.0.summarise();
        self.0.outbox.flush(patience).await
    }
}

impl Shared {
    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn review(&self, closing: bool) -> MonitorStatus {
        let (mut board, now) = (self.board(), Instant::now());
        let symptoms = board.symptoms(now);
        let notices = board.incidents.review(symptoms, now, closing);
        // Queued under the lock, so that an alert can never follow its own recovery.
        notices.iter().for_each(|notice| self.outbox.queue(notice.clone()));
        let (status, meters) =
            (MonitorStatus::of(&mut board, self.outbox.lost(), now), board.meters.clone());
        drop(board);

        status.publish(&meters);
        for Notice { kind, text, .. } in notices {
            match kind {
                NoticeKind::Recovery => tracing::info!("{}", text.replace('\n', " | ")),
                _ => tracing::warn!("{}", text.replace('\n', " | ")),
            }
        }
        status
    }

    fn summarise(&self) {
        let summary = |(name, tool): (&String, &mut crate::board::Tool)| {
            (name.clone(), tool.digest.summarise())
        };
        let summaries: Vec<_> = self.board().tools.iter_mut().map(summary).collect();
        for (tool, lines) in summaries {
            lines.iter().for_each(|line| line.write(&tool));
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.summarise();
    }
}

async fn keep_watch(shared: Weak<Shared>, digest_every: Duration) {
    let mut summarised = Instant::now();
    loop {
        sleep(REVIEW_EVERY).await;
        let Some(shared) = shared.upgrade() else { return };
        shared.review(false);
        if summarised.elapsed() >= digest_every {
            summarised = Instant::now();
            shared.summarise();
        }
        // Samples pile up until they are folded into their buckets.
        #[cfg(feature = "prometheus")]
        shared.prometheus.iter().for_each(PrometheusHandle::run_upkeep);
    }
}

#[cfg(feature = "prometheus")]
fn prometheus() -> PrometheusRecorder {
    const SECONDS: &[f64] =
        &[0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0];
    const AMOUNTS: &[f64] = &[1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8];
    let builder = PrometheusBuilder::new().set_buckets(AMOUNTS);
    let builder = builder
        .and_then(|it| it.set_buckets_for_metric(Matcher::Suffix("_seconds".into()), SECONDS));
    builder.expect("the buckets are not empty").build_recorder()
}

impl std::fmt::Debug for Monitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}
