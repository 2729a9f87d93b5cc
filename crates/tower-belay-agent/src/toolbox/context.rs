//! What a tool can ask about the call that it is answering.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::Value;
use tower_belay::Run;

use super::tool::KEY;
use crate::checkpoint::Enclosing;
use crate::util::opaque_debug;

tokio::task_local! {
    pub(super) static CALL_ID: Arc<str>;
    pub(super) static JOB: Arc<str>;
    pub(crate) static VALUE: Arc<Value>;
}

/// Whom a tool is working for. None of it comes from the model's arguments.
#[derive(Clone)]
#[non_exhaustive]
pub struct ToolContext {
    /// The [tenant](Run::tenant) of the current run.
    pub tenant: Option<Arc<str>>,
    /// The name of the job, or of the checkpoint.
    pub job: Option<Arc<str>>,
    /// The id that the model gave the call.
    pub call_id: Option<Arc<str>>,
    /// For a `Keyed` tool, the key that every try of this effect has.
    pub idempotency_key: Option<Arc<str>>,
    value: Arc<Value>,
}

opaque_debug!(ToolContext);

impl ToolContext {
    /// Call it in the tool's own task. What is not known there is `None`.
    pub fn current() -> Self {
        let enclosing = || Some(Enclosing::current()?.checkpoint.name().into());
        Self {
            tenant: Run::current().and_then(|run| run.tenant()),
            job: JOB.try_with(Clone::clone).ok().or_else(enclosing),
            call_id: CALL_ID.try_with(Clone::clone).ok(),
            idempotency_key: KEY.try_with(Clone::clone).ok().flatten(),
            value: VALUE.try_with(Clone::clone).unwrap_or_default(),
        }
    }

    /// The value that the job was given, or that is in [scope](Self::scope). It is `null` if there is none.
    pub fn value<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        T::deserialize(&*self.value)
    }

    /// Gives `value` to the tools that `work` calls, in a loop of your own.
    pub fn scope<F: Future>(value: Value, work: F) -> impl Future<Output = F::Output> {
        VALUE.scope(value.into(), work)
    }
}
