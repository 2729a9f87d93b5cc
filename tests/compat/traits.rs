//! Losing one of these would break a user's program without changing any signature.

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};

use tower_belay as core;
use tower_belay_agent as agent;
use tower_belay_fleet as fleet;
use tower_belay_http as http;
use tower_belay_monitor as monitor;

/// Neither `Clone`, `Debug` nor `Sync`, as axum's bodies are not.
type Awkward = Box<dyn Send>;

macro_rules! all {
    ($check:ident: $($type:ty),* $(,)?) => { $(const _: fn() = $check::<$type>;)* };
}

fn handle<T: Clone + Debug + Send + Sync + 'static>() {}
fn value<T: Debug + Send + Sync + 'static>() {}
fn unwind_safe<T: UnwindSafe + RefUnwindSafe>() {}
fn error<T: std::error::Error + Send + Sync + 'static>() {}

all! { handle:
    core::Attempt, core::Backend, core::Budget, core::BreakerPolicy, core::Events, core::Failure,
    core::Limits<core::Run>, core::Outcome<u8>, core::RetryPolicy, core::Run, core::breaker::BreakerHandle,
    core::budget::KeyedBudgets, core::BudgetLayer, core::TimeoutLayer, core::BreakerLayer<Awkward>,
    core::ClassifyLayer<Awkward>, core::RepairLayer<Awkward>, core::RetryLayer<Awkward>,
    core::FallbackLayer<Awkward, Awkward>, core::SpendLayer<Awkward, Awkward>, core::Stack<Awkward, Awkward>,
    http::Client, http::ClientLayer, http::Dialect, http::Endpoint, http::Grpc, http::GrpcLayer,
    http::InspectLayer, http::JsonClient, http::OpenAiService, http::RelayLayer, http::Replay,
    http::ReplayLayer, http::Reqwest, http::RespondLayer, http::Server, http::ServerLayer, http::Upstream,
    agent::StructuredLayer<Awkward>, agent::ToolCall, agent::ToolResult, agent::Toolbox,
    agent::checkpoint::Checkpoint, agent::checkpoint::SqliteStore,
    monitor::Monitor, monitor::Notice, monitor::Webhook, monitor::status::MonitorStatus,
    fleet::Fleet, fleet::PostgresStore, fleet::RedisStore,
    core::AdmissionLayer<Awkward, Awkward>, core::AdmissionPolicy, core::admission::AdmissionHandle,
    core::BalanceLayer<Awkward>, core::Hedge, core::stack::PoolLayer<Awkward>,
    http::BufferLimit, http::ModelApi, http::Owner, http::ReqwestMiddleware, http::TranslateLayer,
    agent::batch::TextFile, agent::checkpoint::Approval, fleet::LocalBudgets,
}
all! { value: core::Settlement, http::Body, agent::LastGood<u8, u8>, agent::batch::BatchReport<u8>, tower_belay_test::Provider }
all! { value: agent::StreamedCalls, agent::Turn, agent::checkpoint::StepInfo }
all! { error:
    core::Failure, core::InvalidSetting, http::Error, http::Reply, agent::checkpoint::CheckpointError,
    agent::checkpoint::StepError, fleet::ConnectError,
}
all! { unwind_safe: http::Dialect, http::Inspect<()>, http::InspectLayer, http::Replay }
