//! What outlasts a reload.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use tokio_util::sync::CancellationToken;
use tower_belay_fleet::{Fleet, LocalBudgets};
use tower_belay_http::mcp::McpLayer;
use tower_belay_http::{DoubtLayer, LastResortLayer, StoredIds, UnstickLayer};
use tower_belay_monitor::Monitor;

use crate::config::{self, Config, Money};
use crate::cutoff::Cutoff;
use crate::guard::Places;
use crate::output::Output;
use crate::records::Records;
use crate::transport::Transport;

/// For the last alerts, after the drain.
const TIME_TO_STOP: Duration = Duration::from_secs(5);

pub(crate) struct ReloadState {
    pub(crate) monitor: Monitor,
    pub(crate) fleet: Option<Fleet>,
    pub(crate) budgets: LocalBudgets,
    pub(crate) transport: Transport,
    pub(crate) records: Arc<Records>,
    pub(crate) stored_ids: StoredIds,
    pub(crate) access_log: Output,
    pub(crate) places: Arc<Places>,
    pub(crate) draining: CancellationToken,
    pub(crate) cutoff: Cutoff,
    /// By tool or route.
    pub(crate) doubts: Mutex<HashMap<String, DoubtLayer>>,
    /// By route, for what it has masked and its earlier answers.
    pub(crate) conversations: Mutex<HashMap<String, (UnstickLayer, LastResortLayer)>>,
    /// By tool, for its sessions and doubts.
    pub(crate) mcp: Mutex<HashMap<String, McpLayer>>,
}

impl ReloadState {
    pub(crate) async fn start(config: &Config, transport: Transport) -> anyhow::Result<Arc<Self>> {
        let monitor = Monitor::builder().prometheus().money_unit(Money::UNIT);
        let monitor =
            config.webhooks()?.into_iter().fold(monitor, |it, hook| it.receiver(hook)).start()?;
        let (budgets, records) = (LocalBudgets::in_memory(), Arc::<Records>::default());
        let watched = budgets.clone();
        monitor.depend_on("the state file", move || {
            watched.trouble().map(|why| format!("{why}. Calls that a budget limits are refused."))
        });

        let access_log = Output::new(std::io::stdout());
        monitor.depend_on("the access log", access_log.trouble());

        let mut fleet = None;
        if let Some(redis) = &config.redis {
            let builder = Fleet::builder(&redis.url_env.value).prefix(&redis.prefix);
            let watched = fleet.insert(builder.connect().await.context("redis.url_env")?).clone();
            _ = records.with_spending.set(watched.notes());
            let effect = match redis.fail_open {
                true => "This proxy acts alone, and its budgets can be overspent.",
                false => {
                    "This proxy acts alone, and a budget refuses every call once its lease is used up."
                }
            };
            monitor.depend_on("Redis", move || {
                watched.trouble().map(|why| format!("{effect} The cause: {why}."))
            });
        }
        Ok(Arc::new(Self {
            monitor,
            fleet,
            budgets,
            transport,
            stored_ids: StoredIds::new().kept_in(records.clone()),
            records,
            access_log,
            places: Arc::default(),
            draining: CancellationToken::new(),
            cutoff: Cutoff::default(),
            doubts: Mutex::default(),
            mcp: Mutex::default(),
            conversations: Mutex::default(),
        }))
    }

    /// A reload can give it its first file.
    pub(crate) fn open_files(&self, config: &Config) -> anyhow::Result<()> {
        let config::Budget { state_file, default_state_file, notes_file, .. } = &config.budget;
        if let Some(file) = notes_file {
            self.records.keep_alone(
                file.clone(),
                config.limits.drain_timeout.0.saturating_add(TIME_TO_STOP * 2),
            );
        }
        let Some(file) = state_file.as_ref().or(default_state_file.as_ref()) else { return Ok(()) };
        let opened = self
            .budgets
            .keep_in(file)
            .map_err(Into::into)
            .and_then(|()| self.records.keep_beside(file));
        opened.with_context(|| match (state_file, file.display()) {
            (Some(_), file) => format!("budget.state_file: {file}"),
            (None, file) => format!("budget.state_file: this limit must outlast a restart, and {file} cannot keep it; name another file"),
        })
    }

    pub(crate) async fn stop(&self) -> anyhow::Result<()> {
        self.access_log.finish().await;
        let saved = self.budgets.save();
        self.monitor.shutdown(TIME_TO_STOP).await;
        if let Some(fleet) = &self.fleet {
            fleet.shutdown().await;
        }
        saved.context("budget.state_file")
    }
}
