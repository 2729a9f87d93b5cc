use std::sync::{Arc, Mutex};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tower_belay::{BudgetLayer, Events, InvalidSetting};

use super::shelf::{Shelf, Source};
use super::tool::Entry;
use super::{Tool, Toolbox};
use crate::util::opaque_debug;

/// Entries are made last, so that it does not matter when the events are given.
type Pending = Box<dyn FnOnce(&Events) -> Result<Source, InvalidSetting> + Send>;

pub(super) const LONGEST_NAME: usize = 64;

/// Builds a [`Toolbox`].
#[must_use]
pub struct ToolboxBuilder {
    pending: Vec<Pending>,
    events: Events,
    budget: BudgetLayer,
    max_result: usize,
    approvals_last: Option<Duration>,
}

opaque_debug!(ToolboxBuilder);

impl ToolboxBuilder {
    pub(super) fn new() -> Self {
        Self {
            pending: Vec::new(),
            events: Events::new(),
            budget: BudgetLayer::new(),
            max_result: 32 << 10,
            approvals_last: None,
        }
    }

    /// Adds a tool.
    pub fn tool<Args, Out>(mut self, tool: Tool<Args, Out>) -> Self
    where
        Args: DeserializeOwned + JsonSchema + Clone + Send + 'static,
        Out: Serialize + Send + 'static,
    {
        let name = tool.name().to_owned();
        self.pending.push(Box::new(move |events| {
            Ok(Source::Tool(tool.into_entry(events).map_err(|why| invalid(&name, &why))?.into()))
        }));
        self
    }

    /// Adds every tool of an MCP server.
    #[cfg(feature = "mcp")]
    pub fn mcp(mut self, server: super::McpServer) -> Self {
        self.pending.push(Box::new(|events| {
            Ok(Source::Server(super::mcp::Imported::new(server, events)?.into()))
        }));
        self
    }

    /// The most bytes of a result to give the model. A longer one is cut. Default: 32 KiB.
    pub fn max_result(self, max_result: usize) -> Self {
        Self { max_result, ..self }
    }

    /// Takes a call as rejected if nobody has decided on it within `time`, or if it has not begun within
    /// `time` of being approved. By default, both wait for ever.
    pub fn approvals_expire_after(self, time: Duration) -> Self {
        Self { approvals_last: Some(time), ..self }
    }

    /// Replaces the layer that counts calls, to give it a budget or to make a run optional.
    pub fn budget(self, budget: BudgetLayer) -> Self {
        Self { budget, ..self }
    }

    /// Says where to report. Each tool reports under its own name.
    pub fn events(self, events: Events) -> Self {
        Self { events, ..self }
    }

    /// Checks every tool's name and schema.
    pub fn build(self) -> Result<Toolbox, InvalidSetting> {
        let Self { pending, events, budget, max_result, approvals_last } = self;
        if max_result == 0 {
            return Err(InvalidSetting::new("max_result", "must be more than zero"));
        }
        let sources = pending.into_iter().map(|it| it(&events)).collect::<Result<Vec<_>, _>>()?;
        let tools = Vec::from_iter(sources.iter().flat_map(Source::entries));
        for (at, tool) in tools.iter().enumerate() {
            check(tool, &tools[..at]).map_err(|why| invalid(&tool.name, why))?;
        }
        Ok(Toolbox(Arc::new(Shelf {
            sources,
            tools: Mutex::new(tools.into()),
            budget: budget.group_failures().events(events.clone()),
            events,
            max_result,
            approvals_last,
        })))
    }
}

/// Every provider accepts these in a tool's name.
pub(super) fn fits_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '-')
}

fn check(tool: &Entry, earlier: &[Arc<Entry>]) -> Result<(), &'static str> {
    if !(1..=LONGEST_NAME).contains(&tool.name.len()) || !tool.name.chars().all(fits_in_name) {
        return Err("a name is 1 to 64 letters, digits, `_` or `-`");
    }
    if earlier.iter().any(|other| other.name == tool.name) {
        return Err("another tool has that name");
    }
    if tool.schema.json["type"] != "object" {
        return Err(
            "its arguments must be a struct with named fields; for none, use `struct NoArgs {}`",
        );
    }
    Ok(())
}

pub(super) fn invalid(tool: &str, why: &str) -> InvalidSetting {
    InvalidSetting::new("tool", format!("{tool:?}: {why}"))
}
