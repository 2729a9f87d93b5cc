//! The layer, and its service.

use std::sync::Arc;
use std::time::Duration;

use tower::{BoxError, Layer, Service, ServiceExt};
use tower_belay::{Effect, Events, Failure, Hedge, InvalidSetting};

use super::calls::{Calls, Memory, Settings};
use super::exchange::{Exchange, Response};
use super::judgement::Trust;
use super::replica::{Replica, Sender};
use super::session::Session;
use crate::model::Records;

/// Protects an MCP server. See the [module documentation](super).
#[derive(Clone)]
#[must_use]
pub struct McpLayer {
    settings: Settings,
    memory: Arc<Memory>,
    first: Replica,
    others: Vec<(Replica, Sender)>,
}

impl McpLayer {
    /// `server` is the name of the server that the layer wraps, or a [`Replica`] with its settings.
    pub fn new(server: impl Into<Replica>) -> Self {
        let first: Replica = server.into();
        let settings = Settings::new(first.name.clone());
        Self { settings, memory: Arc::default(), first, others: Vec::new() }
    }

    /// Adds a server with the same tools, for when those before it fail. A session stays on the one
    /// that took its latest write, and a task or a round of input on the one that began it.
    pub fn then<S>(mut self, replica: impl Into<Replica>, server: S) -> Self
    where
        S: Service<Exchange, Response = Response, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + Sync + 'static,
    {
        let server = Sender::new(server.map_err(|it| Failure::from(it.into())));
        self.others.push((replica.into(), server));
        self
    }

    /// Lets so many of the first replicas take turns at new sessions, and at requests that have none.
    pub fn pooled(self, replicas: usize) -> Self {
        self.set(|it| it.pooled = replicas)
    }

    /// Also sends a slow read to the next replica.
    pub fn hedge(self, delay: Hedge) -> Self {
        self.set(|it| it.hedge = Some(delay))
    }

    /// Says which of the server's hints to believe. Default: that a tool only reads.
    pub fn trust(self, trust: Trust) -> Self {
        self.set(|it| it.trust = trust)
    }

    /// Overrules the hints of the tools that match `pattern`, in which `*` stands for any text. An exact
    /// name wins, and then the longest pattern. MCP has no keys, so [`Effect::Keyed`] counts as `Once`.
    pub fn tool_effect(self, pattern: &str, effect: Effect) -> Self {
        self.set(|it| it.effects.add(pattern, effect))
    }

    /// Gives the tools that match `pattern` a [timeout](Replica::timeout) of their own.
    pub fn tool_timeout(self, pattern: &str, timeout: Duration) -> Self {
        self.set(|it| it.timeouts.add(pattern, timeout))
    }

    /// The most that progress can extend an attempt to. Default: an hour.
    pub fn max_time(self, max_time: Duration) -> Self {
        self.set(|it| it.max_time = max_time)
    }

    /// How long a write is refused after the same one has ended in doubt. Default: ten minutes.
    ///
    /// Over HTTP, that holds for the same [`Owner`](crate::Owner) and `x-belay-run`, in any session.
    pub fn doubt_lasts(self, doubt_lasts: Duration) -> Self {
        self.set(|it| it.doubt_lasts = doubt_lasts)
    }

    /// Also writes each write to `records` before it is sent, so that its doubt outlasts the process.
    pub fn kept_in(self, records: Arc<dyn Records>) -> Self {
        self.set(|it| it.records = Some(records))
    }

    /// Refuses a call that has given the same result so many times, until another call has given a new
    /// one or a minute has passed. Default: no limit, since polling looks just the same.
    pub fn max_repeats(self, max_repeats: u32) -> Result<Self, InvalidSetting> {
        if max_repeats == 0 {
            return Err(InvalidSetting::new("max_repeats", "must be at least 1"));
        }
        Ok(self.set(|it| it.max_repeats = Some(max_repeats)))
    }

    /// The most bytes in one message, from either side. Default: 32 MiB.
    pub fn max_message(self, max_message: usize) -> Self {
        self.set(|it| it.max_message = max_message)
    }

    /// Reports calls under `name`, or `name/tool` for a tool that the server has listed. Each
    /// [replica](Replica::events) reports its own attempts.
    pub fn events(self, name: &str, events: Events) -> Self {
        self.set(|it| (it.name, it.events) = (name.into(), events.tool(name)))
    }

    /// Goes on with `earlier`'s sessions and doubts, and what it knows of the tools.
    pub fn continuing(self, earlier: &Self) -> Self {
        Self { memory: earlier.memory.clone(), ..self }
    }

    /// Ends the streams that only listen, which would otherwise outlast any wait for requests to finish.
    pub fn drain(&self) {
        self.memory.draining.cancel();
    }

    /// Ends every request with a response that says why, and ends [`Mcp::serve`].
    pub fn stop(&self) {
        self.drain();
        self.memory.stopping.cancel();
    }

    fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }
}

impl<S> Layer<S> for McpLayer
where
    S: Service<Exchange, Response = Response, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
{
    type Service = Mcp;

    fn layer(&self, server: S) -> Mcp {
        let others = self.others.iter().map(|(replica, server)| replica.over(server.clone()));
        let replicas = [self.first.over(server)].into_iter().chain(others).collect();
        Mcp(Arc::new(Calls {
            settings: self.settings.clone(),
            memory: self.memory.clone(),
            replicas,
        }))
    }
}

/// A protected MCP server. It can [`serve`](Self::serve) a client on stdio, and it is a service of
/// streamable HTTP, for a [`RelayLayer`](crate::RelayLayer) to go around.
#[derive(Clone)]
pub struct Mcp(pub(super) Arc<Calls>);

impl Mcp {
    pub(super) fn new_session(&self) -> Session {
        Session::new(self.0.memory.tools.clone(), self.0.settings.max_message)
    }
}

impl std::fmt::Debug for McpLayer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("McpLayer").field("name", &self.settings.name).finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Mcp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Mcp").field("name", &self.0.settings.name).finish_non_exhaustive()
    }
}
