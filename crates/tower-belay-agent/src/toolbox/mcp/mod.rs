//! The tools of an MCP server, through rmcp.

mod calling;
mod connection;
mod ending;
mod imported;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{CallToolRequestParams, CallToolResult};
use rmcp::service::RunningService;
use rmcp::{Peer, RoleClient};
use serde_json::Value;
use tower::BoxError;
use tower_belay::{Effect, Failure, Kind, Stack};
use tower_belay_http::mcp::Trust;

use self::connection::Connection;
pub(super) use self::imported::Imported;
use crate::util::opaque_debug;

type McpStack = Stack<CallToolRequestParams, CallToolResult>;

const LISTING_TIMEOUT: Duration = Duration::from_secs(30);

/// An MCP server's tools, for [`ToolboxBuilder::mcp`](super::ToolboxBuilder::mcp).
///
/// They share one breaker, which counts lost connections and timeouts. An error that the server
/// answers with counts against nothing. Progress extends a call's time, a task is polled to its end,
/// and a call that times out is cancelled on the server.
///
/// Characters that providers forbid in a tool's name become `_`. A name that is then too long or
/// unclear ends in a digest of the original. If the server says that its list can change, it is
/// listed again after each turn that uses it, and before a turn once the list is a minute old.
#[must_use]
pub struct McpServer {
    connection: Connection,
    tools: Vec<rmcp::model::Tool>,
    stack: McpStack,
    max_time: Duration,
    settings: Settings,
}

opaque_debug!(McpServer);

/// How the server's tools are offered.
struct Settings {
    name: String,
    prefix: String,
    trust: Trust,
    wanted: Option<HashSet<String>>,
    by_tool: HashMap<String, McpTool>,
}

/// The settings of one of an [`McpServer`]'s tools. Its rules are given the call's arguments.
#[derive(Clone, Default)]
#[must_use]
pub struct McpTool {
    effect: Option<Effect>,
    effect_name: Option<Arc<dyn Fn(&Value) -> String + Send + Sync>>,
    needs_approval: Option<Arc<dyn Fn(&Value) -> bool + Send + Sync>>,
    may_repeat: bool,
}

opaque_debug!(McpTool);

impl McpTool {
    /// Overrules the server's hints. MCP has no keys, so [`Effect::Keyed`] counts as `Once`.
    pub fn effect(self, effect: Effect) -> Self {
        Self { effect: Some(effect), ..self }
    }

    /// See [`Tool::same_effect`](super::Tool::same_effect).
    pub fn same_effect(self, name: impl Fn(&Value) -> String + Send + Sync + 'static) -> Self {
        Self { effect_name: Some(Arc::new(name)), ..self }
    }

    /// See [`Tool::needs_approval`](super::Tool::needs_approval).
    pub fn needs_approval(self, when: impl Fn(&Value) -> bool + Send + Sync + 'static) -> Self {
        Self { needs_approval: Some(Arc::new(when)), ..self }
    }

    /// See [`Tool::may_repeat`](super::Tool::may_repeat).
    pub fn may_repeat(self) -> Self {
        Self { may_repeat: true, ..self }
    }
}

impl McpServer {
    /// Asks a connected server for its tools. Keep rmcp's running service alive while they are used.
    pub async fn import(name: &str, peer: &Peer<RoleClient>) -> Result<Self, Failure> {
        let listing = tokio::time::timeout(LISTING_TIMEOUT, peer.list_all_tools()).await;
        let tools = listing
            .map_err(|_| Failure::new(Kind::Timeout))?
            .map_err(|it| ending::classify(&it))?;
        let (prefix, wanted, by_tool) = Default::default();
        Ok(Self {
            connection: Connection::new(peer.clone()),
            tools,
            stack: Stack::new(Effect::Once),
            max_time: Duration::from_hours(1),
            settings: Settings { name: name.into(), prefix, trust: Trust::None, wanted, by_tool },
        })
    }

    /// Believes the server when it marks a tool as read-only or idempotent, so that the tool is
    /// retried. Without this, every tool is [`Effect::Once`].
    pub fn trusted(mut self) -> Self {
        self.settings.trust = Trust::Idempotent;
        self
    }

    /// Changes the settings of the tool that the server calls `name`. The toolbox cannot be built if
    /// there is none, since a mistyped name would leave a tool without its approval.
    pub fn tool(mut self, name: &str, change: impl FnOnce(McpTool) -> McpTool) -> Self {
        let tool = self.settings.by_tool.entry(name.into()).or_default();
        *tool = change(tool.clone());
        self
    }

    /// Says how to start or reach the server again once it has gone. The next call runs `connect`,
    /// and the toolbox keeps the service that it returns.
    pub fn reconnect<F, S, E>(mut self, connect: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<RunningService<RoleClient, S>, E>> + Send + 'static,
        S: rmcp::Service<RoleClient>,
        E: Into<BoxError>,
    {
        self.connection.reconnect = Some(Box::new(move || {
            let connecting = connect();
            Box::pin(async move {
                let running = connecting.await.map_err(Into::into)?;
                Ok((running.peer().clone(), Some(Box::new(running) as _)))
            })
        }));
        self
    }

    /// Puts `prefix` before each tool's name, to tell it from another server's.
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.settings.prefix = prefix.into();
        self
    }

    /// Keeps only the tools whose names `wanted` accepts. No tool that the server adds later is offered.
    pub fn only(mut self, wanted: impl Fn(&str) -> bool) -> Self {
        self.tools.retain(|tool| wanted(&tool.name));
        self.settings.wanted = Some(self.tools.iter().map(|it| it.name.to_string()).collect());
        self
    }

    /// Changes the stack's settings: `.stack(|stack| stack.timeout(limit))`. The timeout starts again
    /// whenever the server reports progress.
    pub fn stack(self, change: impl FnOnce(McpStack) -> McpStack) -> Self {
        Self { stack: change(self.stack), ..self }
    }

    /// The most that progress, or a task, can extend an attempt to. Default: an hour.
    pub fn max_time(self, max_time: Duration) -> Self {
        Self { max_time, ..self }
    }
}
