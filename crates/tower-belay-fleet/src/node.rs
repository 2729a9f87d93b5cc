use std::collections::HashSet;
use std::sync::OnceLock;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::link::Link;

/// What the background tasks of one process have in common.
pub(crate) struct Node {
    pub(crate) link: Link,
    pub(crate) tasks: TaskTracker,
    pub(crate) stopping: CancellationToken,
    /// Set when its first budget is built.
    pub(crate) notices: OnceLock<watch::Receiver<Notice>>,
}

/// What Redis has to tell the budgets.
#[derive(Default)]
pub(crate) struct Notice {
    pub(crate) ledger: u64,
    /// The keys of the budgets that some node is short of.
    pub(crate) wanted: HashSet<String>,
}
