//! What outlasts a reload.

use std::collections::HashMap;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use tokio_util::sync::CancellationToken;
use tower_belay_fleet::{Fleet, LocalBudgets};
use tower_belay_http::DoubtLayer;
use tower_belay_monitor::Monitor;

use crate::access_log::AccessLog;
use crate::config::{Config, Money};
use crate::cutoff::Cutoff;
use crate::transport::Transport;

pub(crate) struct Lasting {
    pub(crate) monitor: Monitor,
    pub(crate) fleet: Option<Fleet>,
    pub(crate) budgets: LocalBudgets,
    pub(crate) transport: Transport,
    pub(crate) access_log: AccessLog,
    pub(crate) requests_in_progress: Arc<AtomicU32>,
    pub(crate) draining: CancellationToken,
    pub(crate) cutoff: Cutoff,
    /// By tool.
    pub(crate) doubts: Mutex<HashMap<String, DoubtLayer>>,
}

impl Lasting {
    pub(crate) async fn start(config: &Config, transport: Transport) -> anyhow::Result<Arc<Self>> {
        let monitor = Monitor::builder().prometheus().money_unit(Money::UNIT);
        let monitor =
            config.webhooks()?.into_iter().fold(monitor, |it, hook| it.receiver(hook)).start()?;
        let budgets = match &config.budget.state_file {
            Some(file) => LocalBudgets::open(file)
                .with_context(|| format!("budget.state_file: {}", file.display()))?,
            None => LocalBudgets::in_memory(),
        };
        let watched = budgets.clone();
        monitor.depend_on("the state file", move || {
            watched.trouble().map(|why| format!("{why}. Calls that a budget limits are refused."))
        });

        let mut fleet = None;
        if let Some(redis) = &config.redis {
            let builder = Fleet::builder(&redis.url_env.value).prefix(&redis.prefix);
            let watched = fleet.insert(builder.connect().await.context("redis.url_env")?).clone();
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
            access_log: AccessLog::default(),
            requests_in_progress: Arc::default(),
            draining: CancellationToken::new(),
            cutoff: Cutoff::default(),
            doubts: Mutex::default(),
        }))
    }

    pub(crate) async fn stop(&self) -> anyhow::Result<()> {
        self.access_log.flush().await;
        let saved = self.budgets.save();
        self.monitor.shutdown(Duration::from_secs(5)).await;
        if let Some(fleet) = &self.fleet {
            fleet.shutdown().await;
        }
        saved.context("budget.state_file")
    }
}
