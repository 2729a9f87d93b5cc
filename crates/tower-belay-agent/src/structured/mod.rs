//! Asks a model for a Rust value.

mod chat;

use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_belay::repair::find_json;
use tower_belay::{Delivery, Events, Failure, InvalidSetting, Kind, Outcome, RepairLayer};

use crate::schema::Schema;
use crate::util::opaque_debug;

/// Turns a chat model into a service that answers with a `T`.
///
/// The inner service takes a chat request and returns the answer, as JSON in OpenAI's or
/// Anthropic's form. The layer adds `T`'s schema to the prompt, and finds the value inside code
/// fences or prose. If that fails, it asks again with the complaint and half the temperature. It
/// never guesses the end of truncated JSON.
///
/// ```
/// use serde_json::{Value, json};
/// use tower::{Layer, ServiceExt, service_fn};
/// use tower_belay::Failure;
/// use tower_belay_agent::StructuredLayer;
///
/// #[derive(serde::Deserialize, schemars::JsonSchema)]
/// struct Capital { city: String }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower::BoxError> {
/// # let model = service_fn(async |_: Value| Ok::<_, Failure>(json!({ "content": "Sure! {\"city\": \"Oslo\"}" })));
/// let ask = StructuredLayer::<Capital>::new()?.layer(model);
/// let request = json!({ "messages": [{ "role": "user", "content": "Norway's capital?" }] });
/// assert_eq!(ask.oneshot(request).await?.value.city, "Oslo");
/// # Ok(()) }
/// ```
pub struct StructuredLayer<T> {
    schema: Arc<Schema>,
    repair: RepairLayer<Value>,
    output: PhantomData<fn() -> T>,
}

opaque_debug!(StructuredLayer<T>);

impl<T> Clone for StructuredLayer<T> {
    fn clone(&self) -> Self {
        Self { schema: self.schema.clone(), repair: self.repair.clone(), output: PhantomData }
    }
}

impl<T: DeserializeOwned + JsonSchema> StructuredLayer<T> {
    /// Fails only if `T`'s schema is not valid, as with a bad regular expression.
    pub fn new() -> Result<Self, InvalidSetting> {
        let schema = Schema::of::<T>().map_err(|why| InvalidSetting::new("schema", why))?;
        Ok(Self {
            schema: Arc::new(schema),
            repair: RepairLayer::new(chat::ask_again),
            output: PhantomData,
        })
    }

    /// How many times to ask again. Default: 2.
    #[must_use]
    pub fn rounds(self, rounds: u32) -> Self {
        Self { repair: self.repair.rounds(rounds), ..self }
    }

    /// Says where to report.
    #[must_use]
    pub fn events(self, events: Events) -> Self {
        Self { repair: self.repair.events(events), ..self }
    }

    /// The schema, for a provider that can enforce it through `response_format`.
    pub fn schema(&self) -> &Value {
        &self.schema.json
    }

    /// Reads a `T` from a model's text. A failure's message is the complaint.
    pub fn parse(&self, text: &str) -> Result<T, Failure> {
        let malformed = |complaint: String| Failure::new(Kind::Malformed).with_message(complaint);
        let value =
            serde_json::from_str(find_json(text)?).map_err(|it| malformed(it.to_string()))?;
        self.schema.check(&value).map_err(malformed)?;
        crate::schema::deserialize(value).map_err(|error| malformed(error.to_string()))
    }
}

impl<S, T> Layer<S> for StructuredLayer<T> {
    type Service = Structured<S, T>;

    fn layer(&self, model: S) -> Structured<S, T> {
        Structured { model, layer: self.clone() }
    }
}

/// The service of a [`StructuredLayer`]. It is always ready, and waits for the model in its future.
pub struct Structured<S, T> {
    model: S,
    layer: StructuredLayer<T>,
}

opaque_debug!(Structured<S, T>);

impl<S: Clone, T> Clone for Structured<S, T> {
    fn clone(&self) -> Self {
        self.layer.layer(self.model.clone())
    }
}

impl<S, T> Service<Value> for Structured<S, T>
where
    S: Service<Value, Response: Into<Outcome<Value>>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    T: DeserializeOwned + JsonSchema + Send + 'static,
{
    type Response = Outcome<T>;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Outcome<T>, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Value) -> Self::Future {
        let Self { model, layer } = self.clone();
        let instruction =
            format!("Reply with one JSON value that fits this schema: {}", layer.schema());
        if chat::say(&mut request, &instruction).is_none() {
            let failure =
                Failure::new(Kind::InvalidRequest).with_message("the request has no `messages`");
            return Box::pin(std::future::ready(Err(failure.with_delivery(Delivery::NotSent))));
        }
        let ask = service_fn(move |request| ask(model.clone(), layer.clone(), request));
        Box::pin(self.layer.repair.layer(ask).oneshot(request))
    }
}

fn ask<S, T>(
    model: S,
    layer: StructuredLayer<T>,
    request: Value,
) -> BoxFuture<'static, Result<Outcome<T>, Failure>>
where
    S: Service<Value, Response: Into<Outcome<Value>>, Error: Into<BoxError>, Future: Send>
        + Send
        + 'static,
    T: DeserializeOwned + JsonSchema + 'static,
{
    Box::pin(async move {
        let answer = model.oneshot(request).await.map_err(|error| Failure::from(error.into()))?;
        let Outcome { value, provenance, .. } = answer.into();
        let text = chat::text_of(&value)?;
        let value =
            layer.parse(&text).map_err(|complaint| complaint.with_source(chat::Rejected(text)))?;
        Ok(Outcome::new(value, provenance))
    })
}
