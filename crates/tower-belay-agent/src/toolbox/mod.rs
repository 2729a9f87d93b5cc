//! Runs a model's tool calls, and turns each ending into a result that it can read.

mod builder;
mod call;
mod context;
mod durable;
mod effects;
#[cfg(feature = "mcp")]
mod mcp;
mod repeats;
mod result;
mod shelf;
mod snapshot;
mod streamed;
mod tool;

use std::convert::Infallible;
use std::fmt::Display;
use std::future::ready;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use futures_util::future::{BoxFuture, join_all};
use serde_json::Value;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_belay::json::without_root_union;
use tower_belay::{Delivery, Failure, Kind, Outcome, Run};

pub use self::builder::ToolboxBuilder;
pub use self::call::{Format, ToolCall};
use self::context::CALL_ID;
pub use self::context::ToolContext;
pub(crate) use self::context::VALUE;
pub use self::durable::Turn;
pub(crate) use self::effects::EffectLog;
use self::effects::{Planned, Terms};
#[cfg(feature = "mcp")]
pub use self::mcp::{McpServer, McpTool};
pub(crate) use self::repeats::Conversation;
use self::result::Output;
pub use self::result::ToolResult;
use self::shelf::Shelf;
pub use self::snapshot::{Counter, Snapshot};
pub use self::streamed::StreamedCalls;
pub use self::tool::Tool;
use self::tool::{Entry, KEY};
use crate::Status;
use crate::checkpoint::{CheckpointError, Enclosing};
use crate::util::{opaque_debug, without_panic};

/// An agent's tools. Every call is counted against the current [`Run`], and ends in a
/// [`ToolResult`] that the model can act on, whatever went wrong. Clones share their breakers.
///
/// ```
/// use tower_belay::{Effect, Failure, Run};
/// use tower_belay_agent::{Format, Status, Tool, ToolCall, Toolbox};
///
/// #[derive(Clone, serde::Deserialize, schemars::JsonSchema)]
/// struct Place { city: String }
///
/// async fn weather(place: Place) -> Result<String, Failure> {
///     Ok(format!("{}: rain", place.city))
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower::BoxError> {
/// let weather = Tool::from_fn("weather", "Today's weather.", Effect::Repeatable, weather);
/// let toolbox = Toolbox::builder().tool(weather).build()?;
/// assert_eq!(toolbox.definitions(Format::OpenAi)[0]["function"]["name"], "weather");
///
/// let run = Run::agent().build()?;
/// let results = run.scope(toolbox.turn([ToolCall::new("1", "weather", r#"{"city": 7}"#)])).await;
/// assert_eq!(results[0].status(), Status::Failed); // and the model is told what to correct
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Toolbox(Arc<Shelf>);

opaque_debug!(Toolbox);

impl Toolbox {
    /// Starts with no tools.
    pub fn builder() -> ToolboxBuilder {
        ToolboxBuilder::new()
    }

    /// What to tell the model, in the order that the tools were added.
    pub fn definitions(&self, format: Format) -> Vec<Value> {
        let definition = |it: &Entry| {
            let schema = &it.schema.json;
            let schema =
                if format == Format::Mcp { schema.clone() } else { without_root_union(schema) };
            format.definition(&it.name, &it.description, &schema)
        };
        self.0.tools().iter().map(|it| definition(it)).collect()
    }

    /// Runs one turn's calls. Those with a side effect run one at a time, in the model's order, and
    /// those between them run together. The results are in the same order.
    pub async fn turn(&self, calls: impl IntoIterator<Item = ToolCall>) -> Vec<ToolResult> {
        let calls = self.plan_all(calls.into_iter().collect()).await;
        let mut results = Vec::new();
        Enclosing::current().inspect(|step| _ = step.turns.fetch_add(1, Relaxed));
        for group in in_order(&calls) {
            let answers = Vec::from_iter(group.iter().map(|it| self.answer_where_it_is(it)));
            results.extend(join_all(answers).await);
        }
        self.count_turn(results.iter());
        self.end_turn(&calls).await;
        results
    }

    async fn answer_where_it_is(&self, planned: &Planned) -> ToolResult {
        match Enclosing::current().filter(|_| planned.has_effect() && !planned.terms.needs_approval)
        {
            Some(step) => Box::pin(self.answer_inside(&step, planned)).await,
            None => self.answer(planned, Guard::Run).await,
        }
    }

    async fn plan_all(&self, calls: Vec<ToolCall>) -> Vec<Planned> {
        self.0.before_turn(&Vec::from_iter(calls.iter().map(ToolCall::name))).await;
        calls.into_iter().map(|call| self.plan(call)).collect()
    }

    async fn end_turn(&self, calls: &[Planned]) {
        self.0.after_turn(&Vec::from_iter(calls.iter().map(|it| it.call.name()))).await;
    }

    #[cfg(feature = "runner")]
    pub(crate) fn has_effect(&self, calls: &[ToolCall]) -> bool {
        calls.iter().any(|call| self.plan(call.clone()).has_effect())
    }

    fn plan(&self, call: ToolCall) -> Planned {
        let tool = self.0.tool(&call.name);
        // A rule that panics has not said that the call is safe.
        let cautious = || Terms { is_once: true, needs_approval: true, ..Terms::default() };
        let terms = tool.as_ref().zip(call.parsed_arguments().ok()).map(|(tool, arguments)| {
            catch_unwind(AssertUnwindSafe(|| (tool.terms)(arguments)))
                .unwrap_or_else(|_| cautious())
        });
        let schema = tool.as_ref().map(|tool| &tool.schema.json);
        Planned::new(call, terms.unwrap_or_default(), schema)
    }

    /// A turn is one failure in a row, and only if all of its calls failed. It says whether they did.
    fn count_turn<'a>(&self, results: impl Iterator<Item = &'a ToolResult>) -> bool {
        let mut tried = results.filter(|it| it.status() != Status::Skipped).peekable();
        let has_failed = tried.peek().is_some() && tried.all(|it| it.failure().is_some());
        if has_failed {
            self.0.budget.count_failure();
        }
        has_failed
    }

    async fn answer(&self, planned: &Planned, guard: Guard) -> ToolResult {
        let tool = self.0.tool(&planned.call.name);
        let tool = tool.as_deref();
        // The model's own mistakes count too, or it could make them for ever.
        let dispatch = service_fn(|()| without_panic(self.dispatch(tool, planned, guard.clone())));
        let result = self.0.budget.layer(dispatch).oneshot(()).await;
        let result = ToolResult::new(&planned.call, result, self.0.max_result);

        // A saved doubt is sent again only because a person has said so.
        let is_for_a_person =
            result.status() == Status::InDoubt && matches!(guard, Guard::Checkpoint(_));
        if result.status() != Status::Skipped && !is_for_a_person {
            self.count_repeat(planned, &result);
        }
        result
    }

    /// Counts a call that has its `result` without being run, or a model could make it for ever.
    async fn count_unrun(&self, planned: &Planned, result: ToolResult) -> ToolResult {
        let ending = service_fn(|()| ready(result.failure().cloned().map_or(Ok(()), Err)));
        match self.0.budget.layer(ending).oneshot(()).await {
            Err(refusal) if refusal.limit().is_some() => result.at_limit(&planned.call, refusal),
            _ => {
                self.count_repeat(planned, &result);
                result
            }
        }
    }

    fn count_repeat(&self, planned: &Planned, result: &ToolResult) {
        let may_repeat = self.0.tool(&planned.call.name).is_some_and(|tool| tool.may_repeat);
        Run::current().inspect(|run| repeats::count(run, planned, result, may_repeat));
    }

    async fn dispatch(
        &self,
        tool: Option<&Entry>,
        planned: &Planned,
        guard: Guard,
    ) -> Result<Outcome<Output>, Failure> {
        let Some(tool) = tool else {
            let names: Vec<_> = self.0.tools().iter().map(|tool| tool.name.clone()).collect();
            return Err(unacceptable(format!("no such tool; there are: {}", names.join(", "))));
        };
        let not_json = |error| unacceptable(format!("the arguments are not JSON: {error}"));
        let arguments = planned.call.parsed_arguments().map_err(not_json)?;
        tool.schema.check(&arguments).map_err(unacceptable)?;
        let work =
            |key| CALL_ID.scope(planned.call.id().into(), KEY.scope(key, (tool.call)(arguments)));
        match (guard, Run::current().map(|run| (run.state::<EffectLog>(), run))) {
            (Guard::Checkpoint(key), Some((log, _))) if log.knows(planned) => {
                log.guard(planned, |first| work(first.or(key))).await
            }
            (Guard::Checkpoint(key), _) => work(key).await,
            _ if planned.terms.needs_approval => Err(unapproved()),
            (Guard::Run, Some((log, run))) => {
                let saved = Box::pin(self.settled_in_checkpoints(&run, planned)).await;
                match saved.map_err(unreadable)?.or_else(|| log.settled(planned)) {
                    Some(settled) => settled.answer(),
                    None => log.guard(planned, work).await,
                }
            }
            (Guard::Run, None) => work(planned.terms.key.clone()).await,
        }
    }
}

/// The calls, in groups that may run together.
fn in_order(calls: &[Planned]) -> Vec<&[Planned]> {
    calls.chunk_by(|first, next| !first.has_effect() && !next.has_effect()).collect()
}

/// What keeps a call from repeating an effect.
#[derive(Clone)]
enum Guard {
    Run,
    /// With the key that the effect's step has kept.
    Checkpoint(Option<Arc<str>>),
}

fn unapproved() -> Failure {
    let failure = unacceptable("it needs approval, and nobody can be asked for that here");
    failure.with_source("only `Toolbox::turn_in` can wait for an approval")
}

fn unreadable(error: CheckpointError) -> Failure {
    let failure =
        Failure::new(Kind::Unreachable).with_message("its earlier calls could not be read");
    failure.with_source(error).with_delivery(Delivery::NotSent)
}

fn unacceptable(why: impl Display) -> Failure {
    Failure::new(Kind::InvalidRequest)
        .with_message(why.to_string())
        .with_delivery(Delivery::NotSent)
}

impl Service<ToolCall> for Toolbox {
    type Response = ToolResult;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<ToolResult, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: ToolCall) -> Self::Future {
        let toolbox = self.clone();
        Box::pin(async move { Ok(toolbox.turn([call]).await.remove(0)) })
    }
}
