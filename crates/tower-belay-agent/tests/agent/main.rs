//! The toolbox, structured output, the cache, checkpoints and batches.

mod batch;
mod batch_budgets;
mod batch_effects;
mod cache;
#[cfg(feature = "sqlite")]
mod checkpoint;
#[cfg(feature = "sqlite")]
mod crash;
#[cfg(feature = "sqlite")]
mod decisions;
mod durable;
mod effects;
#[cfg(feature = "files")]
mod files;
mod letdowns;
#[cfg(feature = "sqlite")]
mod limits;
#[cfg(feature = "mcp")]
mod mcp;
#[cfg(feature = "mcp")]
mod mcp_endings;
mod nested_steps;
mod premises;
mod repeats;
#[cfg(feature = "sqlite")]
mod resume;
#[cfg(feature = "sqlite")]
mod rewording;
#[cfg(feature = "runner")]
mod runner;
mod server;
mod streamed;
mod structured;
mod told;
mod toolbox;

use std::time::Duration;

use serde_json::{Value, json};
use tower::{Layer, ServiceExt};
use tower_belay::{Effect, Failure, Kind, Limit, Outcome, Run};
use tower_belay_agent::{Status, ToolCall, ToolResult, Toolbox};
use tower_belay_test::{Script, Step};

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn unlimited() -> Run {
    Run::builder().build().expect("no limits")
}

async fn call(toolbox: &Toolbox, run: &Run, name: &str, arguments: impl Into<Value>) -> ToolResult {
    let Ok(result) = run.scope(toolbox.clone().oneshot(ToolCall::new("id", name, arguments))).await;
    result
}

/// What the model reads.
fn seen(result: &ToolResult) -> Value {
    serde_json::to_value(result).expect("JSON")
}

/// Spends `tokens` of the current run, and reserves twice that first.
async fn spend(tokens: u64) -> Result<Outcome<u64>, Failure> {
    use tower_belay::{Meter, SpendLayer, Usage};
    let meter =
        Meter::tokens(|it: &u64| Usage::new(2 * it, 0), |it: &u64| Some(Usage::new(*it, 0)));
    let model = Script::from_fn(|tokens: &u64| Step::ok(*tokens).after(secs(1)));
    SpendLayer::new(meter).layer(model).oneshot(tokens).await.map(Outcome::from)
}
