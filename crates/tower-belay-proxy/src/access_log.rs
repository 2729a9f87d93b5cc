//! One line of JSON for each request, with no payload and no key.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use http::request::Parts;
use http::{HeaderValue, Response};
use serde::Serialize;
use tokio::time::Instant;
use tower_belay::event::{Event, What};
use tower_belay::{Failure, Kind, Limit, Provenance, Run};

use crate::output::{Output, lock};

const MOST_ATTEMPTS: usize = 64;
const LONGEST_PATH: usize = 200;

#[derive(Default, Serialize)]
struct Line {
    time: String,
    id: String,
    backend_request_id: Option<String>,
    trace_id: Option<String>,
    client: Option<Arc<str>>,
    method: String,
    path: String,
    route: Option<Arc<str>>,
    /// The one that answered, or else the one that was asked for.
    model: Option<String>,
    /// None if the client left before it had one.
    status: Option<u16>,
    source: Option<String>,
    error: Option<Kind>,
    flaw: Option<Kind>,
    repaired: Vec<String>,
    attempts: Vec<Attempt>,
    skipped: Vec<Skip>,
    first_token_ms: Option<u64>,
    duration_ms: u64,
    tokens: u64,
    /// Beside those that were read from a cache.
    input_tokens: u64,
    cached_tokens: u64,
    output_tokens: u64,
    estimated_tokens: u64,
    cost: f64,
}

#[derive(Serialize)]
struct Attempt {
    backend: String,
    kind: &'static str,
    ms: Option<u64>,
}

#[derive(Serialize)]
struct Skip {
    backend: String,
    reason: String,
}

/// The part of a line that the layers' events fill in.
#[derive(Default)]
struct Noted(Mutex<Line>);

/// A listener. It finds the request by the run that the event happens in.
pub(crate) fn note(event: &Event<'_>) {
    let kind = match event.what() {
        What::AttemptSucceeded => "ok",
        What::AttemptCancelled => "cancelled",
        What::AttemptFailed | What::TurnedAway | What::HeldBack => {
            event.kind().map_or("", Kind::as_str)
        }
        What::Charged | What::Skipped | What::Flawed | What::Repaired => "",
        _ => return,
    };
    let Some(noted) = Run::current().map(|run| run.state::<Noted>()) else { return };
    let (mut line, backend) = (lock(&noted.0), event.backend().unwrap_or_default().into());
    match (event.what(), event.charge().map(|it| it.usage())) {
        (What::Charged, Some(usage)) => {
            line.input_tokens =
                line.input_tokens.saturating_add(usage.input().saturating_sub(usage.cache_read()));
            line.cached_tokens = line.cached_tokens.saturating_add(usage.cache_read());
            line.output_tokens = line.output_tokens.saturating_add(usage.output());
        }
        (What::Flawed, _) => line.flaw = event.kind(),
        (What::Repaired, _) => line.repaired.extend(event.message().map(Into::into)),
        (What::Skipped, _) => {
            let reason = event.failure().and_then(Failure::message).unwrap_or_default().into();
            line.skipped.truncate(MOST_ATTEMPTS - 1);
            line.skipped.push(Skip { backend, reason });
        }
        _ => {
            line.attempts.truncate(MOST_ATTEMPTS - 1);
            line.attempts.push(Attempt { backend, kind, ms: event.latency().map(millis) });
        }
    }
}

fn millis(time: Duration) -> u64 {
    time.as_millis() as u64
}

/// One request's line. It is written when this is dropped.
pub(crate) struct Entry {
    log: Output,
    line: Line,
    started: Instant,
    /// The request's own, so that what it has spent is the request's.
    pub(crate) run: Option<Run>,
}

fn text(value: &HeaderValue) -> Option<String> {
    value.to_str().ok().map(Into::into)
}

impl Entry {
    pub(crate) fn begin(log: &Output, id: &HeaderValue, head: &Parts) -> Box<Self> {
        let trace =
            head.headers.get("traceparent").and_then(|it| it.to_str().ok()?.split('-').nth(1));
        // What follows a tool's name is the caller's, and may be a secret.
        let path =
            Some(head.uri.path()).filter(|it| !it.starts_with("/tools/")).unwrap_or("/tools");
        let line = Line {
            id: text(id).unwrap_or_default(),
            trace_id: trace.filter(|it| it.len() == 32).map(Into::into),
            method: head.method.as_str().chars().take(16).collect(),
            path: path[..path.floor_char_boundary(LONGEST_PATH)].into(),
            ..Line::default()
        };
        Box::new(Self { log: log.clone(), line, started: Instant::now(), run: None })
    }

    pub(crate) fn set_client(&mut self, name: Option<&Arc<str>>) {
        self.line.client = name.cloned();
    }

    pub(crate) fn set_model(&mut self, name: &str) {
        self.line.model = Some(name[..name.floor_char_boundary(LONGEST_PATH)].into());
    }

    pub(crate) fn set_route(&mut self, name: &Arc<str>) {
        self.line.route = Some(name.clone());
    }

    pub(crate) fn responded<B>(
        &mut self,
        response: &Response<B>,
        backends_id: Option<&HeaderValue>,
    ) {
        self.line.status = Some(response.status().as_u16());
        self.line.backend_request_id = backends_id.and_then(text);
        self.line.source = response.extensions().get::<Provenance>().map(|it| it.source().into());
        self.line.error = response.extensions().get().map(Failure::kind);
    }

    pub(crate) fn sent(&mut self, bytes: &[u8]) {
        if self.line.first_token_ms.is_none() && self.line.status.is_some_and(|it| it < 400) {
            // Only each line's first byte is needed, and a whole answer is one long line.
            let later = bytes.windows(2).filter(|pair| pair[0] == b'\n').map(|pair| &pair[1]);
            let is_content = bytes.first().into_iter().chain(later).any(|it| !b":\n".contains(it));
            self.line.first_token_ms = is_content.then(|| millis(self.started.elapsed()));
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let line = &mut self.line;
        (line.time, line.duration_ms) = (
            humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            millis(self.started.elapsed()),
        );
        if let Some(run) = &self.run {
            let budget = run.budget();
            let noted = std::mem::take(&mut *lock(&run.state::<Noted>().0));
            (line.flaw, line.repaired) = (noted.flaw, noted.repaired);
            (line.attempts, line.skipped) = (noted.attempts, noted.skipped);
            (line.input_tokens, line.cached_tokens, line.output_tokens) =
                (noted.input_tokens, noted.cached_tokens, noted.output_tokens);
            (line.tokens, line.estimated_tokens) =
                (budget.spent(Limit::Tokens), budget.estimated_tokens());
            line.cost = budget.spent(Limit::Money) as f64 / 1e6;
        }
        let mut text = serde_json::to_vec(line).expect("it has only numbers and text");
        text.push(b'\n');
        self.log.add(&text);
    }
}
