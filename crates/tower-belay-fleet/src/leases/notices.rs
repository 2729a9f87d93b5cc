//! Tells a node's budgets when to report at once: Redis has lost something, or another node is short.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::{InfoDict, Script};
use tokio::sync::watch;

use crate::node::{Node, Notice};

static WATCH: LazyLock<Script> =
    LazyLock::new(|| Script::new(concat!(include_str!("ledger.lua"), include_str!("watch.lua"))));

/// Several of these fit in the time that the lease script gives live nodes to report.
const EVERY: Duration = Duration::from_millis(250);

impl Node {
    /// The keys that both scripts begin with.
    pub(super) fn ledger_keys(&self) -> [String; 2] {
        ["state", "endings"].map(|name| self.link.key("ledger", name))
    }

    pub(super) fn notices(self: &Arc<Self>) -> watch::Receiver<Notice> {
        let start = || {
            let (tell, notices) = watch::channel(Notice::default());
            self.link.require_writes();
            self.tasks.spawn(
                self.stopping
                    .clone()
                    .run_until_cancelled_owned(keep_watch(Arc::downgrade(self), tell)),
            );
            notices
        };
        self.notices.get_or_init(start).clone()
    }

    async fn warn_of_eviction(&self) {
        let ask =
            async |mut it| redis::cmd("INFO").arg("memory").query_async::<InfoDict>(&mut it).await;
        let Ok(memory) = self.link.on_connection(ask).await else { return };
        let policy: String = memory.get("maxmemory_policy").unwrap_or_default();
        if memory.get("maxmemory") > Some(0_u64) && policy != "noeviction" {
            tracing::warn!(
                "Redis evicts keys when it is full ({policy}); set maxmemory-policy noeviction, so that it cannot forget spending"
            );
        }
    }
}

async fn keep_watch(node: std::sync::Weak<Node>, tell: watch::Sender<Notice>) {
    while let Some(node) = node.upgrade() {
        let answer =
            node.link.write::<(u64, HashSet<String>)>(&WATCH.key(&node.ledger_keys())).await;
        if let Ok((ledger, wanted)) = answer {
            let is_new = ledger != tell.borrow().ledger;
            if is_new || !wanted.is_empty() {
                tell.send_replace(Notice { ledger, wanted });
            }
            if is_new {
                node.warn_of_eviction().await;
            }
        }
        drop(node);
        tokio::time::sleep(EVERY).await;
    }
}
