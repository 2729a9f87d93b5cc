//! Every metric's name and labels. Handles for the success path are registered once.

use std::sync::Arc;

use metrics::{Counter, Histogram, Recorder, counter, histogram};
use tower_belay::breaker::State;
use tower_belay::event::{Event, What};

const COUNTERS: &[(&str, &str)] = &[
    ("belay_calls_total", "Calls, by who answered: primary, fallback, default or failed."),
    ("belay_fallbacks_total", "Calls that a backup or the default answered, by source."),
    ("belay_attempts_total", "Attempts that succeeded, failed, or were turned away by a breaker."),
    ("belay_failures_total", "Failed attempts, by kind."),
    ("belay_breaker_transitions_total", "Changes of a breaker's state."),
    ("belay_tokens_total", "Tokens charged, by direction."),
    ("belay_model_tokens_total", "Tokens charged for a named model: input, cached or output."),
    ("belay_skipped_total", "Calls that passed over this backend, as it could not be sent them."),
    ("belay_money_total", "Money charged, in the units of the prices."),
    ("belay_budget_refusals_total", "Calls and attempts that a budget refused."),
    ("belay_in_doubt_total", "Side effects that may or may not have happened."),
    ("belay_tool_errors_total", "Calls that an MCP tool answered with an error of its own."),
    ("belay_flaws_total", "Answers that were passed on with a flaw, by its kind."),
    ("belay_repairs_total", "Changes that were made to a request or its answer."),
    ("belay_streams_cut_total", "Streams that failed after their call was counted as answered."),
    ("belay_streams_resumed_total", "Streams that were cut, and went on from a continuation."),
    ("belay_held_back_total", "Attempts that were not sent, because their backend had no room."),
    ("belay_hedges_total", "Attempts that were started because another was slow."),
    ("belay_pool_spills_total", "Calls that passed over this member of a pool for another."),
    ("belay_notices_total", "Alerts and messages that were delivered, failed or dropped."),
];
const GAUGES: &[(&str, &str)] = &[
    ("belay_breaker_state", "0 closed, 1 half-open, 2 open. For a keyed breaker, its worst key."),
    (
        "belay_failure_ratio",
        "Over 15 minutes: of first tries (unprotected), and of calls (caller).",
    ),
    ("belay_budget_spent", "What a watched budget has spent."),
    ("belay_budget_limit", "A watched budget's limit."),
    ("belay_queued", "Calls that are waiting for room at a backend."),
    ("belay_incidents_open", "Incidents that have not recovered."),
];
const HISTOGRAMS: &[(&str, &str)] = &[
    ("belay_call_duration_seconds", "A call's time, with all its attempts and waits."),
    ("belay_first_token_seconds", "A call's time to the first content from a named model."),
    ("belay_attempt_duration_seconds", "One attempt's time."),
    ("belay_queue_wait_seconds", "A call's time in a backend's queue."),
    ("belay_run_tokens", "The tokens of each run that has ended."),
    ("belay_run_money", "The money of each run that has ended."),
];

/// Where metrics go: the monitor's own recorder, or else the facade's.
#[derive(Clone, Default)]
pub(crate) struct Meters(pub(crate) Option<Arc<dyn Recorder + Send + Sync>>);

/// The count of successes, and the time of successes and failures alike.
pub(crate) struct Handles {
    successes: Counter,
    seconds: Histogram,
}

/// For the model of one backend.
pub(crate) struct ModelHandles {
    /// The input that was not read from a cache, that which was, and the output.
    tokens: [Counter; 3],
    first_token: Histogram,
}

impl ModelHandles {
    pub(crate) fn observe(&self, event: &Event<'_>) {
        match (event.what(), event.charge().map(|it| it.usage()), event.latency()) {
            (What::Charged, Some(usage), _) => {
                let counts = [
                    usage.input().saturating_sub(usage.cache_read()),
                    usage.cache_read(),
                    usage.output(),
                ];
                self.tokens
                    .iter()
                    .zip(counts)
                    .for_each(|(counter, count)| counter.increment(count));
            }
            (What::Answered | What::Rescued, _, Some(time)) => self.first_token.record(time),
            _ => {}
        }
    }
}

impl Meters {
    pub(crate) fn record<R>(&self, work: impl FnOnce() -> R) -> R {
        match &self.0 {
            Some(recorder) => metrics::with_local_recorder(&**recorder, work),
            None => work(),
        }
    }

    pub(crate) fn describe(&self) {
        self.record(|| {
            COUNTERS.iter().for_each(|(name, help)| metrics::describe_counter!(*name, *help));
            GAUGES.iter().for_each(|(name, help)| metrics::describe_gauge!(*name, *help));
            HISTOGRAMS.iter().for_each(|(name, help)| metrics::describe_histogram!(*name, *help));
        });
    }

    pub(crate) fn for_tool(&self, tool: &str) -> Handles {
        self.record(|| Handles {
            successes: count("belay_calls_total", &[("tool", tool), ("outcome", "primary")]),
            seconds: histogram!("belay_call_duration_seconds", &owned(&[("tool", tool)])),
        })
    }

    pub(crate) fn for_backend(&self, tool: &str, backend: &str) -> Handles {
        let at = [("tool", tool), ("backend", backend)];
        self.record(|| Handles {
            successes: count("belay_attempts_total", &[at[0], at[1], ("outcome", "succeeded")]),
            seconds: histogram!("belay_attempt_duration_seconds", &owned(&at)),
        })
    }

    pub(crate) fn for_model(&self, backend: &str, model: &str) -> ModelHandles {
        let at = [("backend", backend), ("model", model)];
        self.record(|| ModelHandles {
            tokens: ["input", "cached", "output"]
                .map(|it| count("belay_model_tokens_total", &[at[0], at[1], ("kind", it)])),
            first_token: histogram!("belay_first_token_seconds", &owned(&at)),
        })
    }

    /// `handles` are the tool's for an event about a call, and the backend's for any other.
    pub(crate) fn observe(&self, event: &Event<'_>, tool: &str, backend: &str, handles: &Handles) {
        if let Some(latency) = event.latency() {
            handles.seconds.record(latency);
        }
        let of_tool = |name, label| count(name, &[("tool", tool), label]);
        let of_backend = |name, label| count(name, &[("tool", tool), ("backend", backend), label]);
        let at = [("tool", tool), ("backend", backend)];
        let transition = |to: State| {
            of_backend("belay_breaker_transitions_total", ("to", to.as_str())).increment(1)
        };
        self.record(|| match (event.what(), event.charge()) {
            (What::Answered | What::AttemptSucceeded, _) => handles.successes.increment(1),
            (what @ (What::Rescued | What::Defaulted), _) => {
                let outcome = if what == What::Rescued { "fallback" } else { "default" };
                of_tool("belay_calls_total", ("outcome", outcome)).increment(1);
                of_tool("belay_fallbacks_total", ("source", backend)).increment(1);
            }
            (What::Unanswered, _) => {
                of_tool("belay_calls_total", ("outcome", "failed")).increment(1)
            }
            (What::AttemptFailed, _) => {
                let kind = event.kind().map_or("unknown", |kind| kind.as_str());
                of_backend("belay_attempts_total", ("outcome", "failed")).increment(1);
                of_backend("belay_failures_total", ("kind", kind)).increment(1);
            }
            (What::TurnedAway, _) => {
                of_backend("belay_attempts_total", ("outcome", "turned_away")).increment(1)
            }
            (What::Opened | What::Reopened, _) => transition(State::Open),
            (What::HalfOpened, _) => transition(State::HalfOpen),
            (What::Closed, _) => transition(State::Closed),
            (What::BudgetRefused, _) => {
                let limit =
                    event.failure().and_then(|it| it.limit()).map_or("none", |it| it.as_str());
                of_tool("belay_budget_refusals_total", ("limit", limit)).increment(1);
            }
            (What::Charged, Some(charge)) => {
                of_backend("belay_tokens_total", ("direction", "input"))
                    .increment(charge.usage().input());
                of_backend("belay_tokens_total", ("direction", "output"))
                    .increment(charge.usage().output());
                if let Some(money) = charge.money() {
                    of_tool("belay_money_total", ("backend", backend)).increment(money);
                }
            }
            (What::HeldBack, _) => count("belay_held_back_total", &at).increment(1),
            (What::Skipped, _) => count("belay_skipped_total", &at).increment(1),
            (What::Hedged, _) => count("belay_hedges_total", &at).increment(1),
            (What::Spilled, _) => count("belay_pool_spills_total", &at).increment(1),
            (What::LeftQueue, _) => histogram!("belay_queue_wait_seconds", &owned(&at))
                .record(event.wait().unwrap_or_default()),
            (What::InDoubt, _) => count("belay_in_doubt_total", &[("tool", tool)]).increment(1),
            (What::ToolError, _) => {
                count("belay_tool_errors_total", &[("tool", tool)]).increment(1)
            }
            (What::Flawed, _) => {
                let kind = event.kind().map_or("unknown", |kind| kind.as_str());
                of_tool("belay_flaws_total", ("kind", kind)).increment(1);
            }
            (What::Repaired, _) => {
                of_tool("belay_repairs_total", ("change", event.message().unwrap_or_default()))
                    .increment(1);
            }
            (What::StreamCut, _) => {
                count("belay_streams_cut_total", &[("tool", tool)]).increment(1)
            }
            (What::Resumed, _) => {
                count("belay_streams_resumed_total", &[("tool", tool)]).increment(1)
            }
            (What::RunEnded, Some(total)) => {
                let run = owned(&[("run", tool)]);
                histogram!("belay_run_tokens", &run).record(total.usage().total() as f64);
                histogram!("belay_run_money", &run).record(total.money().unwrap_or(0) as f64);
            }
            _ => {}
        });
    }

    pub(crate) fn notice(&self, outcome: &'static str) {
        self.record(|| count("belay_notices_total", &[("outcome", outcome)]).increment(1));
    }
}

fn count(name: &'static str, labels: &[(&'static str, &str)]) -> Counter {
    counter!(name, &owned(labels))
}

pub(crate) fn owned(labels: &[(&'static str, &str)]) -> Vec<(&'static str, String)> {
    labels.iter().map(|(name, value)| (*name, (*value).to_owned())).collect()
}
