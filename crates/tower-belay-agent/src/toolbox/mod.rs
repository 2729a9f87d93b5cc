//! Runs a model's tool calls, and turns each ending into a result that it can read.

mod builder;
mod call;
mod durable;
mod effects;
#[cfg(feature = "mcp")]
mod mcp;
mod result;
mod snapshot;
mod streamed;
mod tool;

use std::convert::Infallible;
use std::fmt::Display;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::{BoxFuture, join_all};
use serde_json::Value;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_belay::{BudgetLayer, Delivery, Events, Failure, Kind, Outcome, Run};

pub use self::builder::ToolboxBuilder;
pub use self::call::{Format, ToolCall};
pub use self::durable::Turn;
pub(crate) use self::effects::EffectLog;
use self::effects::{Identity, Terms};
#[cfg(feature = "mcp")]
pub use self::mcp::McpServer;
use self::result::Output;
pub use self::result::ToolResult;
pub use self::snapshot::{Counter, Snapshot};
pub use self::streamed::StreamedCalls;
use self::tool::Entry;
pub use self::tool::Tool;
use crate::Status;
use crate::util::{canonical, opaque_debug, without_panic};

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

struct Shelf {
    tools: Vec<Entry>,
    budget: BudgetLayer,
    events: Events,
    max_result: usize,
}

impl Toolbox {
    /// Starts with no tools.
    pub fn builder() -> ToolboxBuilder {
        ToolboxBuilder::new()
    }

    /// What to tell the model, in the order that the tools were added.
    pub fn definitions(&self, format: Format) -> Vec<Value> {
        let definition = |it: &Entry| format.definition(&it.name, &it.description, &it.schema.json);
        self.0.tools.iter().map(definition).collect()
    }

    /// Runs one turn's calls concurrently. The results are in the same order.
    pub async fn turn(&self, calls: impl IntoIterator<Item = ToolCall>) -> Vec<ToolResult> {
        join_all(calls.into_iter().map(|call| async move { self.answer(&call, Guard::Run).await }))
            .await
    }

    fn tool_for(&self, call: &ToolCall) -> Option<&Entry> {
        self.0.tools.iter().find(|tool| tool.name == call.name)
    }

    /// The identity is there if the call must be guarded against repeats.
    fn terms(&self, call: &ToolCall) -> (Terms, Option<Identity>) {
        let Some((tool, arguments)) = self.tool_for(call).zip(call.parsed_arguments().ok()) else {
            return Default::default();
        };
        // A rule that panics has not said that the call is safe.
        let cautious = Terms { is_once: true, effect_name: None, needs_approval: true };
        let terms =
            catch_unwind(AssertUnwindSafe(|| (tool.terms)(arguments.clone()))).unwrap_or(cautious);
        let effect =
            terms.effect_name.clone().map(Value::from).or(terms.is_once.then_some(arguments));
        let key = effect.and_then(|effect| canonical(&(&call.name, effect)).ok());
        let identity = key.map(|key| Identity { key, name: terms.effect_name.clone() });
        (terms, identity)
    }

    async fn answer(&self, call: &ToolCall, guard: Guard) -> ToolResult {
        let tool = self.tool_for(call);
        // The model's own mistakes count too, or it could make them for ever.
        let dispatch = service_fn(|()| without_panic(self.dispatch(tool, call, guard)));
        let result = self.0.budget.layer(dispatch).oneshot(()).await;
        let result = ToolResult::new(call, result, self.0.max_result);

        let counts =
            result.status() != Status::Skipped && !tool.is_some_and(|tool| tool.may_repeat);
        if let Some(run) = Run::current().filter(|_| counts) {
            let arguments = call.parsed_arguments().unwrap_or_else(|_| call.arguments.clone());
            let seen = canonical(&(&call.name, arguments, result.status(), result.data())).ok();
            run.budget().observe(BuildHasherDefault::<DefaultHasher>::new().hash_one(seen));
        }
        result
    }

    async fn dispatch(
        &self,
        tool: Option<&Entry>,
        call: &ToolCall,
        guard: Guard,
    ) -> Result<Outcome<Output>, Failure> {
        let Some(tool) = tool else {
            let names: Vec<_> = self.0.tools.iter().map(|tool| &*tool.name).collect();
            return Err(unacceptable(format!("no such tool; there are: {}", names.join(", "))));
        };
        let not_json = |error| unacceptable(format!("the arguments are not JSON: {error}"));
        let arguments = call.parsed_arguments().map_err(not_json)?;
        tool.schema.check(&arguments).map_err(unacceptable)?;
        let work = (tool.call)(arguments);
        if guard == Guard::Checkpoint {
            return work.await;
        }
        match (self.terms(call), Run::current()) {
            ((Terms { needs_approval: true, .. }, _), _) => {
                Err(unacceptable("it needs approval, which only `Toolbox::turn_in` can wait for"))
            }
            ((_, Some(identity)), Some(run)) => {
                run.state::<EffectLog>().guard(identity, work).await
            }
            _ => work.await,
        }
    }
}

/// What keeps a call from repeating an effect.
#[derive(Clone, Copy, PartialEq)]
enum Guard {
    Run,
    Checkpoint,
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
        Box::pin(async move { Ok(toolbox.answer(&call, Guard::Run).await) })
    }
}
