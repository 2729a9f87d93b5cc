use std::sync::{Arc, Mutex};

use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tower::util::BoxCloneService;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_belay::breaker::BreakerHandle;
use tower_belay::fallback::Memory;
use tower_belay::{
    Backend, Classifier, Delivery, Effect, EffectOf, Events, Failure, FallbackLayer, Hedge, Kind,
    Outcome, Stack,
};

use super::effects::Terms;
use super::result::Output;
use super::unacceptable;
use crate::schema::Schema;
use crate::util::{lock, opaque_debug, without_panic};

tokio::task_local! {
    /// The one key of the call that is being run. The user's function may give another each time.
    pub(super) static KEY: Option<Arc<str>>;
}

/// One tool: its arguments, backends, default and settings.
///
/// `Args` is a struct, whose schema and doc comments the model sees. Each backend gets a standard
/// stack of its own, from [`Stack::new`]. The primary is named after the tool.
#[must_use]
pub struct Tool<Args, Out> {
    name: String,
    description: String,
    stack: Stack<Args, Out>,
    fallback: FallbackLayer<Args, Out>,
    primary: BoxCloneService<Args, Out, Failure>,
    backups: Vec<(Backend, BoxCloneService<Args, Out, Failure>)>,
    may_repeat: bool,
    effect: EffectOf<Args>,
    effect_name: Box<dyn Fn(&Args) -> Option<String> + Send + Sync>,
    needs_approval: Box<dyn Fn(&Args) -> bool + Send + Sync>,
}

opaque_debug!(Tool<Args, Out>);

/// A tool with its types erased.
pub(super) struct Entry {
    pub(super) name: String,
    pub(super) description: String,
    pub(super) schema: Schema,
    pub(super) call: Box<dyn Fn(Value) -> Calling + Send + Sync>,
    pub(super) terms: Box<dyn Fn(Value) -> Terms + Send + Sync>,
    pub(super) breakers: Vec<BreakerHandle>,
    pub(super) may_repeat: bool,
}

pub(super) type Calling = BoxFuture<'static, Result<Outcome<Output>, Failure>>;

impl<Args, Out> Tool<Args, Out>
where
    Args: DeserializeOwned + JsonSchema + Clone + Send + 'static,
    Out: Serialize + Send + 'static,
{
    /// A tool that is an async function. `effect` is an [`Effect`], or a
    /// function from the arguments to one.
    pub fn from_fn<F, E>(
        name: &str,
        description: &str,
        effect: impl Into<EffectOf<Args>>,
        function: impl FnMut(Args) -> F + Clone + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Out, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self::new(name, description, effect, service_fn(function))
    }

    /// A tool that is any service, such as a [pool](Stack::pool).
    pub fn new<S>(
        name: &str,
        description: &str,
        effect: impl Into<EffectOf<Args>>,
        service: S,
    ) -> Self
    where
        S: Service<Args, Response = Out, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send
            + 'static,
    {
        let effect: EffectOf<Args> = effect.into();
        let declared = effect.clone();
        let with_one_key = EffectOf::from(move |arguments: &Args| match declared.get(arguments) {
            Effect::Keyed(key) => {
                Effect::Keyed(KEY.try_with(Clone::clone).ok().flatten().unwrap_or(key))
            }
            other => other,
        });
        Self {
            name: name.into(),
            description: description.into(),
            stack: Stack::new(with_one_key.clone()),
            fallback: FallbackLayer::new(with_one_key, name),
            primary: guarded(service),
            backups: Vec::new(),
            may_repeat: false,
            effect,
            effect_name: Box::new(|_| None),
            needs_approval: Box::new(|_| false),
        }
    }

    /// Adds the next backend to try. For an async function, use tower's `service_fn`.
    pub fn then<S>(mut self, backend: impl Into<Backend>, service: S) -> Self
    where
        S: Service<Args, Response = Out, Error: Into<BoxError>, Future: Send>
            + Clone
            + Send
            + 'static,
    {
        self.backups.push((backend.into(), guarded(service)));
        self
    }

    /// Gives a slow repeatable call a rival: see [`FallbackLayer::hedge`].
    pub fn hedge(self, delay: Hedge) -> Self {
        Self { fallback: self.fallback.hedge(delay), ..self }
    }

    /// Serves an earlier answer when no backend answers: see [`LastGood`](crate::LastGood).
    pub fn or_recall(self, memory: impl Memory<Args, Out> + 'static) -> Self {
        Self { fallback: self.fallback.or_recall(memory), ..self }
    }

    /// Gives the model a placeholder when nothing answers. It is still told that the tool failed.
    pub fn or_default(
        self,
        default: impl Fn(&Args, &Failure) -> Out + Send + Sync + 'static,
    ) -> Self {
        Self { fallback: self.fallback.or_default(default), ..self }
    }

    /// Changes every backend's settings: `.stack(|stack| stack.timeout(limit))`.
    pub fn stack(self, change: impl FnOnce(Stack<Args, Out>) -> Stack<Args, Out>) -> Self {
        Self { stack: change(self.stack), ..self }
    }

    /// Makes a failure of results that `is_empty` picks. Otherwise `0`, `false` and `[]` are answers.
    pub fn empty_fails(self, is_empty: impl Fn(&Out) -> bool + Send + Sync + 'static) -> Self {
        let rule = Classifier::new().response(move |out| is_empty(out).then_some(Kind::Empty));
        self.stack(|stack| stack.classify(rule))
    }

    /// Puts a short description of each call in its span, which otherwise has no payload.
    pub fn describe(self, describe: impl Fn(&Args) -> String + Send + Sync + 'static) -> Self {
        Self { fallback: self.fallback.describe(describe), ..self }
    }

    /// Lets the tool give the same result to the same call without that counting as a loop, as
    /// when an agent polls a job.
    pub fn may_repeat(self) -> Self {
        Self { may_repeat: true, ..self }
    }

    /// Says what makes two calls the same effect, such as the order's id. Within a run, a call after
    /// a success then gets the first result, and is not run.
    ///
    /// Without this, a `Once` call is held back only while one with the same arguments is in doubt.
    pub fn same_effect(self, name: impl Fn(&Args) -> String + Send + Sync + 'static) -> Self {
        Self { effect_name: Box::new(move |arguments| Some(name(arguments))), ..self }
    }

    /// Pauses [a checkpointed turn](super::Toolbox::turn_in) until somebody approves the call, if
    /// `when` says so. Outside a checkpoint such a call fails, and is not run.
    pub fn needs_approval(self, when: impl Fn(&Args) -> bool + Send + Sync + 'static) -> Self {
        Self { needs_approval: Box::new(when), ..self }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn into_entry(self, events: &Events) -> Result<Entry, String> {
        let Self {
            name,
            description,
            stack,
            mut fallback,
            primary,
            backups,
            may_repeat,
            effect,
            effect_name,
            needs_approval,
        } = self;
        let has_backups = !backups.is_empty();
        let terms = move |arguments| {
            let Ok(arguments) = crate::schema::deserialize(arguments) else {
                return Terms::default();
            };
            let (is_once, key) = match effect.get(&arguments) {
                Effect::Repeatable => (false, None),
                // A key protects nothing on a backend other than the one that it went to.
                Effect::Keyed(key) => (has_backups, Some(key)),
                _ => (true, None),
            };
            Terms {
                is_once,
                key,
                effect_name: effect_name(&arguments),
                needs_approval: needs_approval(&arguments),
            }
        };
        let events = events.clone().tool(&*name);
        let stack = stack.events(events.clone());
        let mut breakers = Vec::new();
        let mut protect = |backend: &str, service| {
            let layer = stack.named(backend);
            breakers.push(layer.breaker());
            layer.layer(service)
        };
        let primary = protect(&name, primary);
        for (backend, service) in backups {
            let service = protect(backend.name(), service);
            fallback = fallback.then(backend, service);
        }
        // The lock spares the backends from having to be `Sync`.
        let chain = Arc::new(Mutex::new(fallback.events(events).layer(primary)));
        let call = move |arguments| -> Calling {
            let chain = lock(&chain).clone();
            Box::pin(async move {
                let arguments = crate::schema::deserialize(arguments).map_err(unacceptable)?;
                let Outcome { value, provenance, .. } = chain.oneshot(arguments).await?;
                let data = serde_json::to_value(value).map_err(|error| {
                    Failure::new(Kind::Malformed)
                        .with_delivery(Delivery::PossiblyExecuted)
                        .with_message(format!("it ran, but its result is not JSON: {error}"))
                })?;
                Ok(Outcome::new(Output::of(data), provenance))
            })
        };
        Ok(Entry {
            name,
            description,
            schema: Schema::of::<Args>()?,
            call: Box::new(call),
            terms: Box::new(terms),
            breakers,
            may_repeat,
        })
    }
}

/// A panic becomes a failure below the stack, so that the breaker counts it and a backup is tried.
fn guarded<S, Args>(service: S) -> BoxCloneService<Args, S::Response, Failure>
where
    S: Service<Args, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    Args: Send + 'static,
{
    BoxCloneService::new(service_fn(move |arguments| {
        without_panic(service.clone().oneshot(arguments).map_err(|error| own_answer(error.into())))
    }))
}

/// An error of no known kind, such as "no such order", is the tool's answer about one request.
fn own_answer(error: BoxError) -> Failure {
    let failure = Failure::from(error);
    if failure.kind() == Kind::Unknown { failure.only_this_request() } else { failure }
}
