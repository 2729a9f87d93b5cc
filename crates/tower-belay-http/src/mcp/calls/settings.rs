//! The layer's settings.

use std::sync::Arc;
use std::time::Duration;

use tower_belay::{Effect, Events, Hedge};
use wildmatch::WildMatch;

use crate::mcp::judgement::Trust;
use crate::model::Records;

#[derive(Clone)]
pub(in crate::mcp) struct Settings {
    pub(in crate::mcp) name: Arc<str>,
    pub(in crate::mcp) events: Events,
    pub(in crate::mcp) trust: Trust,
    pub(in crate::mcp) effects: ByTool<Effect>,
    pub(in crate::mcp) timeouts: ByTool<Duration>,
    pub(in crate::mcp) max_time: Duration,
    pub(in crate::mcp) doubt_lasts: Duration,
    pub(in crate::mcp) max_repeats: Option<u32>,
    pub(in crate::mcp) max_message: usize,
    /// How many of the first replicas are equals.
    pub(in crate::mcp) pooled: usize,
    pub(in crate::mcp) hedge: Option<Hedge>,
    pub(in crate::mcp) records: Option<Arc<dyn Records>>,
}

impl Settings {
    pub(in crate::mcp) fn new(name: Arc<str>) -> Self {
        Self {
            events: Events::new().tool(name.clone()),
            name,
            trust: Trust::default(),
            effects: ByTool(Vec::new()),
            timeouts: ByTool(Vec::new()),
            max_time: Duration::from_hours(1),
            doubt_lasts: Duration::from_mins(10),
            max_repeats: None,
            max_message: 32 << 20,
            pooled: 1,
            hedge: None,
            records: None,
        }
    }
}

#[derive(Clone)]
pub(in crate::mcp) struct ByTool<T>(Vec<(WildMatch, (bool, usize), T)>);

impl<T: Clone> ByTool<T> {
    pub(in crate::mcp) fn add(&mut self, pattern: &str, value: T) {
        let spelt_out = pattern.len() - pattern.matches(['*', '?']).count();
        self.0.push((WildMatch::new(pattern), (spelt_out == pattern.len(), spelt_out), value));
    }

    /// An exact name wins, then the pattern that spells out most, and then the one added last.
    pub(super) fn get(&self, tool: &str) -> Option<T> {
        let matching = self.0.iter().filter(|(pattern, ..)| pattern.matches(tool));
        matching.max_by_key(|(_, rank, _)| *rank).map(|(.., value)| value.clone())
    }
}
