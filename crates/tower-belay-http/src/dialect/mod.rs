//! Provider knowledge as data: a table for each provider, and one interpreter for them all.

mod apis;
mod complaint;
mod hint;
mod json;
mod providers;
mod rule;
mod scope;
mod tally;

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response, StatusCode};
use serde_json::Value;
use tower_belay::{Classifier, Effect, Failure, Kind, Usage};

use self::complaint::Complaint;
#[cfg(feature = "tonic")]
pub(crate) use self::complaint::shorten;
use self::json::Sign;
pub use self::rule::Rule;
pub(crate) use self::scope::Scope;
pub(crate) use self::tally::Tally;
use crate::Report;
use crate::events::{self, Format};
use crate::secrets::Secrets;

/// How one provider reports errors, retry hints and tokens.
///
/// Start your own from the nearest built-in one:
///
/// ```
/// use tower_belay::Kind;
/// use tower_belay_http::{Dialect, Rule};
///
/// // This service answers 200 with {"result": {"state": "BUSY", "why": "..."}}.
/// let maps = Dialect::http()
///     .fails_unless("result/state", "\"OK\"")
///     .message_at("result/why")
///     .rule(Rule::new(Kind::Overloaded).code(&["BUSY"]));
///
/// let reply = http::Response::new(r#"{"result": {"state": "BUSY", "why": "rush hour"}}"#.into());
/// assert_eq!(maps.read(&reply).unwrap_err().to_string(), "overloaded: rush hour");
/// ```
#[derive(Clone)]
pub struct Dialect(Arc<Table>);

#[derive(Clone)]
struct Table {
    name: &'static str,
    /// A model's calls are repeatable, use tokens, and have answers whose shape we know.
    is_model: bool,
    rules: Vec<Rule>,
    fails_when: Vec<Sign>,
    code_paths: Vec<&'static str>,
    message_paths: Vec<&'static str>,
}

impl Dialect {
    /// The name of the built-in dialect that this is, or extends.
    pub fn name(&self) -> &str {
        self.0.name
    }

    /// Adds a rule, which is tried before all those added so far.
    #[must_use]
    pub fn rule(self, rule: Rule) -> Self {
        self.before(&[rule])
    }

    /// Treats a 2xx as an error if it has a value at `path` other than `ok`, written in JSON. That
    /// value is then the error's code. A path is keys joined by `/`, with `*` for any element.
    #[must_use]
    pub fn fails_unless(self, path: &'static str, ok: &'static str) -> Self {
        self.code_at(path).edit(|table| table.fails_when.push(Sign::IsNot(path, ok)))
    }

    /// Also looks for an error's code at `path`.
    #[must_use]
    pub fn code_at(self, path: &'static str) -> Self {
        self.edit(|table| table.code_paths.push(path))
    }

    /// Looks for an error's message at `path` first.
    #[must_use]
    pub fn message_at(self, path: &'static str) -> Self {
        self.edit(|table| table.message_paths.push(path))
    }

    /// What repeating `request` means.
    ///
    /// An [`Effect`] in the request's extensions decides. Otherwise idempotent methods are repeatable,
    /// and so are a model's calls, except those that create jobs or files. A request with an `Idempotency-Key` is keyed, and the rest are once.
    pub fn effect<B>(&self, request: &Request<B>) -> Effect {
        let key = request.headers().get("idempotency-key").and_then(|key| key.to_str().ok());
        let asks_a_model =
            self.0.is_model && !crate::model_request::manages_state(request.uri().path());
        match (request.extensions().get::<Effect>(), key.filter(|key| !key.is_empty())) {
            (Some(declared), _) => declared.clone(),
            _ if asks_a_model || Method::is_idempotent(request.method()) => Effect::Repeatable,
            (None, Some(key)) => Effect::keyed(key),
            (None, None) => Effect::Once,
        }
    }

    /// Judges a response that has been read to its end and is not compressed. It may be a stream.
    ///
    /// To judge responses as they arrive, use an [`InspectLayer`](crate::InspectLayer).
    pub fn read(&self, response: &Response<Bytes>) -> Result<Report, Failure> {
        let (status, headers, body) = (response.status(), response.headers(), response.body());
        let secrets = Secrets::default();
        if self.is_error(status) {
            return Err(match self.judge_error(status, headers, body, &secrets) {
                (failure, Scope::Backend) => failure,
                (failure, _) => failure.only_this_request(),
            });
        }
        match Format::of(headers).filter(|_| self.reads_successes()) {
            Some(format) => events::read_to_end(self, format, body),
            None => self.judge_body(status, headers, body, &secrets),
        }
    }

    /// Whether this is a model's dialect: its calls are repeatable, and use tokens.
    pub fn is_model(&self) -> bool {
        self.0.is_model
    }

    /// Whether a 2xx can be a failure.
    pub(crate) fn reads_successes(&self) -> bool {
        !self.0.fails_when.is_empty()
    }

    pub(crate) fn is_error(&self, status: StatusCode) -> bool {
        let redirect = status.is_redirection() && status != StatusCode::NOT_MODIFIED;
        status.as_u16() >= 400 || (redirect && self.0.is_model)
    }

    pub(crate) fn judge_error(
        &self,
        status: StatusCode,
        headers: &HeaderMap,
        body: &[u8],
        secrets: &Secrets,
    ) -> (Failure, Scope) {
        let text = String::from_utf8_lossy(body);
        // DashScope keeps its stream framing even when the status is an error.
        let data = text.lines().find_map(|line| line.strip_prefix("data:"));
        let json = serde_json::from_str(data.unwrap_or(&text)).unwrap_or_default();
        Complaint::read(self, Some(status), headers, &json, &text)
            .judge_with_scope(self, false, secrets)
    }

    /// Judges an error that is known to be one from its place in a stream.
    pub(crate) fn judge_event(
        &self,
        status: Option<StatusCode>,
        data: &[u8],
        secrets: &Secrets,
    ) -> Failure {
        let json = serde_json::from_slice(data).unwrap_or_default();
        let (headers, text) = (HeaderMap::new(), String::from_utf8_lossy(data));
        Complaint::read(self, status, &headers, &json, &text).judge(self, true, secrets)
    }

    pub(crate) fn judge_body(
        &self,
        status: StatusCode,
        headers: &HeaderMap,
        body: &[u8],
        secrets: &Secrets,
    ) -> Result<Report, Failure> {
        let bodiless = matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        if bodiless || !self.reads_successes() {
            return Ok(Report::default());
        }
        let json = match serde_json::from_slice::<Value>(body) {
            Ok(json) => json,
            // Transcripts and files are not JSON, and neither is Slack's `ok`.
            Err(_) if !self.0.is_model || !crate::media::should_be_json(headers) => {
                return Ok(Report::default());
            }
            // A provider that pads a slow answer with blank lines has given up on it.
            Err(_) if body.trim_ascii().is_empty() => {
                return Err(
                    Failure::new(Kind::ServerError).with_message("the response has no body")
                );
            }
            Err(error) => {
                let failure =
                    Failure::new(Kind::Malformed).with_message("the response is not JSON");
                return Err(failure.with_source(error));
            }
        };
        let mut tally = Tally::default();
        // Gemini streams as one JSON array unless it is asked for events.
        let chunks = json.as_array().filter(|_| self.0.is_model).map(Vec::as_slice);
        for chunk in chunks.unwrap_or(std::slice::from_ref(&json)) {
            tally.absorb(self, chunk, headers, secrets)?;
        }
        Ok(Report::new(tally.flaw(), tally.usage().or_else(|| usage_in(headers))))
    }

    fn blank(is_model: bool, fails_when: &[Sign]) -> Self {
        let (rules, code_paths, message_paths) = Default::default();
        let fails_when = fails_when.to_vec();
        Self(Arc::new(Table { name: "", is_model, rules, fails_when, code_paths, message_paths }))
    }

    fn named_as(self, name: &'static str) -> Self {
        self.edit(|table| table.name = name)
    }

    fn before(self, rules: &[Rule]) -> Self {
        self.edit(|table| drop(table.rules.splice(..0, rules.iter().cloned())))
    }

    fn edit(mut self, change: impl FnOnce(&mut Table)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

/// Bedrock's InvokeModel reports tokens in headers.
fn usage_in(headers: &HeaderMap) -> Option<Usage> {
    let count = |name| headers.get(name)?.to_str().ok()?.parse().ok();
    let output = count("x-amzn-bedrock-output-token-count").unwrap_or(0);
    Some(Usage::new(count("x-amzn-bedrock-input-token-count")?, output))
}

/// For a backend that returns whole responses: `stack.classify(Dialect::openai())`.
impl From<Dialect> for Classifier<Response<Bytes>> {
    fn from(dialect: Dialect) -> Self {
        Self::new().response(move |response| dialect.read(response).err())
    }
}

impl fmt::Debug for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Dialect").field(&self.0.name).finish()
    }
}
