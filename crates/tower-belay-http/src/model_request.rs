//! What a request to a model says about itself.

use http::{Method, Request, Response};
use serde::Deserialize;
use serde_json::Value;
use tower_belay::{Meter, Usage};

use crate::{Body, Replay, Report};

/// What a chat template may add to the text that it is given.
const TEMPLATE_TOKENS: u64 = 64;

/// The fields that matter here, from every API. Unknown fields are skipped without being built.
/// Any type is taken, so that one odd field does not hide the rest.
#[derive(Default, Deserialize)]
struct Fields {
    stream: Option<Value>,
    n: Option<Value>,
    max_tokens: Option<Value>,
    max_completion_tokens: Option<Value>,
    #[serde(alias = "maxOutputTokens", alias = "maxTokens", alias = "num_predict")]
    max_output_tokens: Option<Value>,
    #[serde(alias = "generationConfig", alias = "generation_config", alias = "inferenceConfig")]
    options: Option<Box<Fields>>,
}

impl Fields {
    fn of(request: &Request<Replay>) -> Self {
        let bytes = request.body().bytes();
        bytes.and_then(|bytes| serde_json::from_slice(bytes).ok()).unwrap_or_default()
    }

    /// A negative limit means none, to llama.cpp and Ollama.
    fn max_output(&self) -> Option<u64> {
        let own = [&self.max_completion_tokens, &self.max_tokens, &self.max_output_tokens];
        let own = own.into_iter().flatten().filter_map(count).max();
        own.or_else(|| self.options.as_ref()?.max_output())
    }
}

/// Servers also take `100.0` and `"100"`.
fn count(value: &Value) -> Option<u64> {
    let number = value.as_f64().or_else(|| value.as_str()?.parse().ok())?;
    (number >= 0.0).then_some(number.ceil() as u64)
}

/// Whether a path of a model's API makes a job or an object that lasts, rather than an answer.
pub(crate) fn manages_state(path: &str) -> bool {
    const LASTING: &[&str] = &[
        "assistants",
        "async-invoke",
        "asyncBatchEmbedContent",
        "batch",
        "batchGenerateContent",
        "batchPredictionJobs",
        "batches",
        "cachedContents",
        "containers",
        "conversations",
        "evals",
        "files",
        "fine-tunes",
        "fine_tuning",
        "model-customization-jobs",
        "model-invocation-job",
        "threads",
        "tunedModels",
        "tuningJobs",
        "uploads",
        "vector_stores",
        "videos",
    ];
    // A deployment can have any name, and a tuned model answers under its collection's path.
    const ANSWERS: &[&str] =
        &["/completions", "/embeddings", ":generateContent", ":streamGenerateContent"];
    !ANSWERS.iter().any(|ending| path.ends_with(ending))
        && path.split(['/', ':']).any(|segment| LASTING.contains(&segment))
}

pub(crate) fn asks_for_stream(request: &Request<Replay>) -> bool {
    request.uri().path().ends_with(":streamGenerateContent")
        || Fields::of(request).stream == Some(Value::Bool(true))
}

/// Meters a model's tokens, for a stack above an [`InspectLayer`](crate::InspectLayer).
///
/// Each attempt reserves one token for each byte of the request, plus the request's own limit on
/// output. That is a true bound for text. A request with no such limit reserves `assumed_output`,
/// and can overshoot a budget by however much more the model writes. So can images given by URL.
///
/// Only a `POST` reserves, and not one to files, jobs, threads or conversations. Those are charged
/// only what their response reports, so they too can overshoot.
pub fn token_meter(assumed_output: u64) -> Meter<Request<Replay>, Response<Body>> {
    let estimate = move |request: &Request<Replay>| {
        if request.method() != Method::POST || manages_state(request.uri().path()) {
            return Usage::default();
        }
        let fields = Fields::of(request);
        let output = fields.max_output().unwrap_or(assumed_output);
        let input =
            http_body::Body::size_hint(request.body()).lower().saturating_add(TEMPLATE_TOKENS);
        Usage::new(
            input,
            output.saturating_mul(fields.n.as_ref().and_then(count).unwrap_or(1).max(1)),
        )
    };
    Meter::tokens(estimate, |response: &Response<Body>| {
        response.extensions().get::<Report>()?.usage()
    })
}
