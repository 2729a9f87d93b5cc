use serde::{Deserialize, Serialize};
use serde_json::Value;
use tower_belay::{Failure, Kind, Limit, Outcome, Provenance, Quality, Role};

use super::{Format, ToolCall};
use crate::Status;
use crate::status::{causes, limit_behind, will_pass};
use crate::util::cut;

const REJECTED: &str = "the approver rejected it";
const LONGEST_MESSAGE: usize = 2_000;
/// serde_json reads 128 levels, and a checkpoint's row takes some of those.
const DEEPEST_DATA: usize = 100;

/// What a tool returned. An MCP tool can answer that it failed, which blames nobody.
#[derive(Clone)]
pub(super) struct Output {
    pub(super) data: Value,
    pub(super) images: Vec<Image>,
    pub(super) is_error: bool,
    /// It comes from an earlier call that had the same effect.
    pub(super) is_repeat: bool,
}

impl Output {
    pub(super) fn of(data: Value) -> Self {
        Self { data, images: Vec::new(), is_error: false, is_repeat: false }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Image {
    pub(super) media_type: String,
    pub(super) base64: String,
}

/// What the model is told about one call. It serialises to just that, and the call's id.
///
/// Whatever the tool wrote is inside `data`, as JSON, so it cannot pose as the other fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ToolResult {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    id: String,
    #[serde(skip)]
    limit: Option<Limit>,
    #[serde(skip)]
    failure: Option<Failure>,
    #[serde(skip)]
    images: Vec<Image>,
    /// The step of the earlier effect whose result it is, if the call was taken for that one in other words.
    #[serde(skip)]
    pub(super) stands_for: Option<String>,
    status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    age_seconds: Option<u64>,
    retry_may_help: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    truncated: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    already_done: bool,
    #[serde(default, deserialize_with = "even_null", skip_serializing_if = "Option::is_none")]
    data: Option<Value>,
}

fn even_null<'de, D: serde::Deserializer<'de>>(data: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(data).map(Some)
}

/// A result in a checkpoint, with what the model is not told.
#[derive(Serialize, Deserialize)]
pub(super) struct Saved {
    told: ToolResult,
    failure: Option<Failure>,
    images: Vec<Image>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stands_for: Option<String>,
}

impl From<ToolResult> for Saved {
    fn from(mut told: ToolResult) -> Self {
        let (failure, stands_for) = (told.failure.take(), told.stands_for.take());
        Self { failure, stands_for, images: std::mem::take(&mut told.images), told }
    }
}

impl From<Saved> for ToolResult {
    fn from(Saved { told, failure, images, stands_for }: Saved) -> Self {
        Self { failure, images, stands_for, ..told }
    }
}

impl ToolResult {
    pub(super) fn new(
        call: &ToolCall,
        result: Result<Outcome<Output>, Failure>,
        max_bytes: usize,
    ) -> Self {
        let (status, causes) = (Status::of(&result), causes(&result));
        let unanswered = causes.last().filter(|_| !status.is_answered());
        let mut this = Self {
            id: call.id.clone(),
            limit: unanswered.and(limit_behind(&result)),
            failure: unanswered.map(|failure| (*failure).clone()),
            images: Vec::new(),
            stands_for: None,
            status,
            message: match unanswered {
                Some(failure) => Some(why_unanswered(status, failure, result.is_ok())),
                None => result.as_ref().ok().and_then(|it| why_degraded(&it.provenance)),
            },
            source: None,
            age_seconds: None,
            retry_may_help: unanswered.is_some()
                && status != Status::InDoubt
                && causes.into_iter().any(will_pass),
            truncated: false,
            already_done: false,
            data: None,
        };
        match result {
            Err(failure) => this.source = failure.backend().map(Into::into),
            Ok(Outcome {
                value: Output { data, images, is_error, is_repeat }, provenance, ..
            }) => {
                this.images = images;
                this.source = Some(provenance.source().into());
                this.age_seconds = provenance.age().map(|age| age.as_secs());
                if is_error {
                    this.status = Status::Failed;
                    this.message = Some("The tool reported an error, which is in `data`.".into());
                }
                this.keep(data, max_bytes);
                if is_repeat {
                    return this.repeated_for(call);
                }
            }
        }
        this
    }

    fn keep(&mut self, data: Value, max_bytes: usize) {
        let mut text = data.as_str().map_or_else(|| data.to_string(), Into::into);
        let length = text.len();
        self.truncated = cut(&mut text, max_bytes);
        self.data =
            Some(if self.truncated || depth(&data) > DEEPEST_DATA { text.into() } else { data });
        if self.truncated {
            self.add_note(&format!(
                "`data` is only the first {max_bytes} of {length} bytes; ask for less."
            ));
        }
    }

    pub(super) fn add_note(&mut self, note: &str) {
        self.message = Some(match self.message.take() {
            Some(before) if before.ends_with(['.', '!', '?']) => format!("{before} {note}"),
            Some(before) => format!("{before}. {note}"),
            None => note.into(),
        });
    }

    /// Tells of the `arguments` that an approver has put in place of the model's, and of their `note`.
    pub(super) fn add_decision(&mut self, arguments: Option<&Value>, note: &str) {
        if let Some(arguments) = arguments {
            self.add_note(&format!("The approver changed the arguments to {arguments}."));
        }
        if !note.is_empty() {
            self.add_note(&format!("The approver's note: {note}"));
        }
    }

    pub(super) fn repeated_for(mut self, call: &ToolCall) -> Self {
        (self.id, self.already_done) = (call.id.clone(), true);
        self.add_note("This was done before, and was not done again. `data` is the first result.");
        self
    }

    pub(super) fn for_call(self, call: &ToolCall) -> Self {
        Self { id: call.id.clone(), ..self }
    }

    /// For a call that is probably the `earlier` one, which is in `step`, in other words.
    pub(super) fn in_place_of(self, call: &ToolCall, step: &str, earlier: &str) -> Self {
        let message = format!(
            "This call was not run. Before this job was interrupted, it had already called {earlier}, and `data` \
             is that call's result. Call again only if this is a further action."
        );
        Self {
            status: Status::Degraded,
            already_done: true,
            stands_for: Some(step.into()),
            message: Some(message),
            ..self.for_call(call)
        }
    }

    /// For a call that may be one of the `earlier` ones in other words.
    pub(super) fn held_back(call: &ToolCall, earlier: &str) -> Self {
        let failure =
            super::unacceptable("it may repeat a call from before the job was interrupted");
        let message = Some(format!(
            "This call was not run. Before this job was interrupted, it had already called {earlier}. Call again \
             only if this is a further action."
        ));
        Self { message, retry_may_help: true, ..Self::new(call, Err(failure), usize::MAX) }
    }

    /// For a call that was not run, and that a limit would have refused. A rejection or a doubt is still told.
    pub(super) fn at_limit(self, call: &ToolCall, refusal: Failure) -> Self {
        match self.status.is_answered() {
            true => Self::new(call, Err(refusal), usize::MAX),
            false => Self { limit: refusal.limit(), ..self },
        }
    }

    pub(super) fn rejected(call: &ToolCall, has_expired: bool) -> Self {
        let failure = super::unacceptable(REJECTED);
        let message = match has_expired {
            true => "The time for this call's approval has run out, so it was not run.",
            false => "The approver rejected this call, so it was not run.",
        };
        Self { message: Some(message.into()), ..Self::new(call, Err(failure), usize::MAX) }
    }

    pub(super) fn is_rejected(&self) -> bool {
        self.failure.as_ref().and_then(Failure::message) == Some(REJECTED)
    }

    /// The id of the call.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// What the model is told beside the data: what went wrong, and what to do.
    pub fn message(&self) -> Option<&str> {
        self.message.as_deref()
    }

    /// The backend that answered, or that failed last.
    pub fn source(&self) -> Option<&str> {
        self.source.as_deref()
    }

    /// Whether the same call may work later.
    pub fn retry_may_help(&self) -> bool {
        self.retry_may_help
    }

    /// Whether this is the result of an earlier call with the [same effect](super::Tool::same_effect).
    pub fn already_done(&self) -> bool {
        self.already_done
    }

    /// How the call ended.
    pub fn status(&self) -> Status {
        self.status
    }

    /// The answer, a default, or an MCP tool's own error. Past the size limit, the start of its text.
    pub fn data(&self) -> Option<&Value> {
        self.data.as_ref()
    }

    /// Why no backend answered.
    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    /// The limit that the run has reached, if that is what ended the call. The agent should stop.
    pub fn limit(&self) -> Option<Limit> {
        self.limit.filter(|_| !self.failure.as_ref().is_some_and(will_pass))
    }

    /// An OpenAI `tool` message, an Anthropic `tool_result` block, or an MCP result.
    ///
    /// The last two carry an MCP tool's images. OpenAI's form cannot, so there they are only named.
    pub fn to_json(&self, format: Format) -> Value {
        let text =
            serde_json::to_string(&Self { id: String::new(), ..self.clone() }).unwrap_or_default();
        format.result(&self.id, &text, &self.images, !self.status.is_answered())
    }
}

fn depth(data: &Value) -> usize {
    let inside = data
        .as_array()
        .into_iter()
        .flatten()
        .chain(data.as_object().into_iter().flat_map(|it| it.values()));
    inside.map(|it| 1 + depth(it)).max().unwrap_or(0)
}

fn why_degraded(provenance: &Provenance) -> Option<String> {
    let why = match (provenance.role(), provenance.quality()) {
        (Role::Primary, Quality::Full) => return None,
        (Role::Primary, _) => "This answer may be weak or incomplete.",
        _ => "The usual source failed. This answer may be weaker or out of date.",
    };
    Some(why.into())
}

fn why_unanswered(status: Status, failure: &Failure, has_default: bool) -> String {
    let meaning = match (status, failure.kind()) {
        (Status::InDoubt, _) => "It is unknown whether this took effect. Do not call it again.",
        (Status::Skipped, _) => "The run is at a limit, so this was not done.",
        (_, Kind::InvalidRequest | Kind::ContextOverflow) => {
            "The call was not accepted. Correct it first."
        }
        _ => "The tool failed, so this says nothing about whether there are results.",
    };
    let default = if has_default { " `data` is only a placeholder." } else { "" };
    // Without a message of its own, a failure's only explanation is in its causes.
    let told = failure.without_advice();
    let mut cause =
        if failure.message().is_some() { told.to_string() } else { format!("{told:#}") };
    cut(&mut cause, LONGEST_MESSAGE);
    format!("{meaning}{default} Cause: {cause}")
}
