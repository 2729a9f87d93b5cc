//! What the layers report, to listeners and to `tracing`.

mod listeners;
mod what;

use std::time::Duration;

use tracing::Level;

pub use self::listeners::Events;
pub(crate) use self::listeners::WarnOnce;
pub use self::what::What;
use super::{Charge, Quality};
use crate::failure::{Failure, Kind};

/// One thing that a layer did. It never holds a request or a response.
#[derive(Clone, Copy, Debug)]
pub struct Event<'a> {
    what: What,
    tool: Option<&'a str>,
    pub(crate) backend: Option<&'a str>,
    pub(crate) key: Option<&'a str>,
    pub(crate) failure: Option<&'a Failure>,
    pub(crate) attempt: Option<u32>,
    pub(crate) wait: Option<Duration>,
    pub(crate) quality: Option<Quality>,
    pub(crate) charge: Option<Charge>,
    pub(crate) latency: Option<Duration>,
    message: Option<&'a str>,
    first_try: bool,
}

impl<'a> Event<'a> {
    /// An event for [`Events::report`].
    pub fn new(what: What) -> Self {
        Self {
            what,
            tool: None,
            backend: None,
            key: None,
            failure: None,
            attempt: None,
            wait: None,
            quality: None,
            charge: None,
            latency: None,
            message: None,
            first_try: false,
        }
    }

    /// Sets its [`backend`](Self::backend).
    #[must_use]
    pub fn with_backend(self, backend: &'a str) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// Sets its [`failure`](Self::failure).
    #[must_use]
    pub fn with_failure(self, failure: &'a Failure) -> Self {
        Self { failure: Some(failure), ..self }
    }

    /// Sets its [`wait`](Self::wait).
    #[must_use]
    pub fn with_wait(self, wait: Duration) -> Self {
        Self { wait: Some(wait), ..self }
    }

    /// Sets its [`latency`](Self::latency).
    #[must_use]
    pub fn with_latency(self, latency: Duration) -> Self {
        Self { latency: Some(latency), ..self }
    }

    /// Sets its [`message`](Self::message), which should hold no payload.
    #[must_use]
    pub fn with_message(self, message: &'a str) -> Self {
        Self { message: Some(message), ..self }
    }

    /// What happened.
    pub fn what(&self) -> What {
        self.what
    }

    /// The name given to [`Events::tool`].
    pub fn tool(&self) -> Option<&'a str> {
        self.tool
    }

    /// The backend concerned.
    pub fn backend(&self) -> Option<&'a str> {
        self.backend.or_else(|| self.failure?.backend())
    }

    /// The host, route or tenant, for a keyed breaker.
    pub fn key(&self) -> Option<&'a str> {
        self.key
    }

    /// The failure behind the event.
    pub fn failure(&self) -> Option<&'a Failure> {
        self.failure
    }

    /// The words of a [warning](What::Warning), or of another author's event.
    pub fn message(&self) -> Option<&'a str> {
        self.message
    }

    /// The kind of [`failure`](Self::failure).
    pub fn kind(&self) -> Option<Kind> {
        self.failure.map(Failure::kind)
    }

    /// The number of the attempt, or of the repair round, from 1.
    pub fn attempt(&self) -> Option<u32> {
        self.attempt
    }

    /// The backoff, pause or cooldown that starts now.
    pub fn wait(&self) -> Option<Duration> {
        self.wait
    }

    /// The quality of the answer.
    pub fn quality(&self) -> Option<Quality> {
        self.quality
    }

    /// How long the attempt or the call took. A stream's attempt lasts to its end.
    pub fn latency(&self) -> Option<Duration> {
        self.latency
    }

    /// Whether this attempt is the call's first, on its primary: all that an unprotected call gets.
    pub fn is_first_try(&self) -> bool {
        self.first_try
    }

    pub(crate) fn about(&mut self, (number, first_try): (u32, bool)) {
        (self.attempt, self.first_try) = (Some(number), first_try);
    }

    /// What the attempt cost. For a whole run, all its tokens are given as input.
    pub fn charge(&self) -> Option<Charge> {
        self.charge
    }

    fn trace(&self) {
        // `tracing` needs each level as a constant.
        macro_rules! trace_at {
            ($level:expr) => {
                tracing::event!(
                    target: "tower_belay",
                    $level,
                    tool = self.tool,
                    backend = self.backend(),
                    key = self.key,
                    kind = self.kind().map(Kind::as_str),
                    attempt = self.attempt,
                    wait_ms = self.wait.map(|wait| wait.as_millis()),
                    quality = self.quality.map(Quality::as_str),
                    tokens = self.charge.map(|charge| charge.usage().total()),
                    money = self.charge.and_then(Charge::money),
                    error = self.failure.map(|failure| format!("{failure:#}")),
                    detail = self.message,
                    "{}", self.what,
                )
            };
        }
        match level(self.what) {
            Level::WARN => trace_at!(Level::WARN),
            Level::INFO => trace_at!(Level::INFO),
            Level::DEBUG => trace_at!(Level::DEBUG),
            _ => trace_at!(Level::TRACE),
        }
    }
}

/// Only warnings, doubt, cut answers, and an outage's start and end, reach `INFO`: a line for each failure or probe would bury them.
#[inline]
fn level(what: What) -> Level {
    match what {
        What::Opened | What::InDoubt | What::Warning | What::CutByBudget => Level::WARN,
        What::Closed => Level::INFO,
        What::AttemptSucceeded | What::Answered | What::Charged | What::RunEnded => Level::TRACE,
        _ => Level::DEBUG,
    }
}
