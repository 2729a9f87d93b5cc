//! The tools that a toolbox offers. Those of an MCP server can change.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use tower_belay::breaker::BreakerHandle;
use tower_belay::{BudgetLayer, Events};

use super::tool::Entry;
use crate::util::lock;

pub(super) struct Shelf {
    pub(super) sources: Vec<Source>,
    pub(super) tools: Mutex<Arc<[Arc<Entry>]>>,
    pub(super) budget: BudgetLayer,
    pub(super) events: Events,
    pub(super) max_result: usize,
    pub(super) approvals_last: Option<std::time::Duration>,
}

pub(super) enum Source {
    Tool(Arc<Entry>),
    #[cfg(feature = "mcp")]
    Server(Box<super::mcp::Imported>),
}

impl Source {
    pub(super) fn entries(&self) -> Vec<Arc<Entry>> {
        match self {
            Self::Tool(entry) => vec![entry.clone()],
            #[cfg(feature = "mcp")]
            Self::Server(server) => server.entries(),
        }
    }

    pub(super) fn breakers(&self) -> &[BreakerHandle] {
        match self {
            Self::Tool(entry) => &entry.breakers,
            #[cfg(feature = "mcp")]
            Self::Server(server) => std::slice::from_ref(&server.breaker),
        }
    }

    /// Says whether it has been listed again, as it is if `is_due` says so of its tools and their age.
    #[cfg_attr(not(feature = "mcp"), expect(unused_variables))]
    async fn refresh(&self, is_due: &impl Fn(&[Arc<Entry>], bool) -> bool) -> bool {
        match self {
            #[cfg(feature = "mcp")]
            Self::Server(server) if is_due(&server.entries(), server.is_stale()) => {
                server.refresh().await;
                true
            }
            _ => false,
        }
    }
}

impl Shelf {
    pub(super) fn tools(&self) -> Arc<[Arc<Entry>]> {
        lock(&self.tools).clone()
    }

    pub(super) fn tool(&self, name: &str) -> Option<Arc<Entry>> {
        lock(&self.tools).iter().find(|tool| tool.name == name).cloned()
    }

    /// A tool may have been added, or may have stopped being harmless.
    pub(super) async fn before_turn(&self, names: &[&str]) {
        let is_unknown = names.iter().any(|name| self.tool(name).is_none());
        self.refresh(|tools, is_stale| is_unknown || (is_stale && has_any(tools, names))).await;
    }

    /// A call is the usual cause of a change.
    pub(super) async fn after_turn(&self, names: &[&str]) {
        self.refresh(|tools, is_stale| is_stale || has_any(tools, names)).await;
    }

    async fn refresh(&self, is_due: impl Fn(&[Arc<Entry>], bool) -> bool) {
        let refreshing = Vec::from_iter(self.sources.iter().map(|it| it.refresh(&is_due)));
        if !join_all(refreshing).await.contains(&true) {
            return;
        }
        // A server cannot take over the name of one of the program's own tools.
        let is_own = |it: &&Source| matches!(it, Source::Tool(_));
        let own = self.sources.iter().filter(is_own).flat_map(Source::entries);
        let mut taken: HashSet<_> = own.map(|it| it.name.clone()).collect();
        let tools = self.sources.iter().flat_map(|source| {
            let mut entries = source.entries();
            entries.retain(|it| is_own(&source) || taken.insert(it.name.clone()));
            entries
        });
        *lock(&self.tools) = tools.collect();
    }
}

fn has_any(tools: &[Arc<Entry>], names: &[&str]) -> bool {
    tools.iter().any(|tool| names.contains(&&*tool.name))
}
