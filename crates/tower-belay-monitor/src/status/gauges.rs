//! The metrics that are read off a status.

use metrics::gauge;
use tower_belay::breaker::State;

use super::MonitorStatus;
use crate::meters::{Meters, owned};

impl MonitorStatus {
    pub(crate) fn publish(&self, meters: &Meters) {
        let set =
            |name: &'static str, labels: &[_], value: f64| gauge!(name, &owned(labels)).set(value);
        meters.record(|| {
            set("belay_incidents_open", &[], self.incidents.len() as f64);
            for tool in &self.tools {
                let at = ("tool", &*tool.name);
                let rates =
                    [("unprotected", tool.failure_rate_unprotected), ("caller", tool.failure_rate)];
                for (view, rate) in rates {
                    set("belay_failure_ratio", &[at, ("view", view)], rate.unwrap_or(0.0));
                }
                for backend in &tool.backends {
                    let level =
                        State::ALL.iter().position(|state| *state == backend.state).unwrap_or(0);
                    set("belay_breaker_state", &[at, ("backend", &backend.name)], level as f64);
                    set("belay_queued", &[at, ("backend", &backend.name)], backend.queued as f64);
                }
            }
            for spend in &self.budgets {
                let labels = [("budget", &*spend.name), ("resource", spend.resource.as_str())];
                set("belay_budget_spent", &labels, spend.spent as f64);
                spend
                    .limit
                    .into_iter()
                    .for_each(|limit| set("belay_budget_limit", &labels, limit as f64));
            }
        });
    }
}
