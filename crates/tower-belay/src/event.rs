//! What the layers report, to listeners and to `tracing`.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tracing::Level;

use crate::context::Dropping;
use crate::fallback::Quality;
use crate::spend::Charge;
use crate::watch::Watch;
use crate::{Failure, Kind, Stop};

named_enum! {
    /// What an [`Event`] is about.
    What {
        /// Breaker: an attempt succeeded. For a stream, this comes at its end.
        AttemptSucceeded = "attempt_succeeded",
        /// Breaker: an attempt failed.
        AttemptFailed = "attempt_failed",
        /// Breaker: a call was turned away, because the breaker is open or the backend is paused.
        TurnedAway = "turned_away",
        /// Breaker: it opened, for [`Event::wait`] unless it was forced.
        Opened = "opened",
        /// Breaker: a probe failed, and it is open for a further [`Event::wait`].
        Reopened = "reopened",
        /// Breaker: the cooldown is over, and a probe is going out.
        HalfOpened = "half_opened",
        /// Breaker: it closed.
        Closed = "closed",
        /// Breaker: a retry hint paused the backend for [`Event::wait`].
        Paused = "paused",
        /// Retry: another attempt follows after [`Event::wait`].
        Retrying = "retrying",
        /// Retry: it stopped on a failure of a kind that it retries.
        GaveUp = "gave_up",
        /// Repair: the request is being asked again.
        Repairing = "repairing",
        /// Fallback: [`Event::backend`] is passed over for the next.
        FellBack = "fell_back",
        /// Fallback, or a standard stack with no fallback around it: the primary answered.
        Answered = "answered",
        /// Fallback: a backup answered.
        Rescued = "rescued",
        /// Fallback: no backend answered, and the default was used.
        Defaulted = "defaulted",
        /// Fallback, or a standard stack with no fallback around it: the caller gets a failure.
        Unanswered = "unanswered",
        /// Spend: an attempt was paid for.
        Charged = "charged",
        /// Budget or spend: a call or an attempt was refused.
        BudgetRefused = "budget_refused",
        /// Budget: the last handle to a run that was given [events](crate::Limits::events) is gone.
        RunEnded = "run_ended",
        /// Retry or fallback: a `Once` request may have taken effect, and nobody knows whether it
        /// did. Its reply was lost, or its caller left while it was in flight.
        InDoubt = "in_doubt",
        /// Breaker: a stream failed after its caller had been told of an answer.
        StreamCut = "stream_cut",
        /// Admission: a call has joined the queue, and expects to wait for [`Event::wait`].
        Queued = "queued",
        /// Admission: a call has left the queue after [`Event::wait`], whether or not it was sent.
        LeftQueue = "left_queue",
        /// Admission: a call was not sent, because the backend had no room for it in time.
        HeldBack = "held_back",
        /// Fallback: an attempt is slow, so [`Event::backend`] is asked too.
        Hedged = "hedged",
        /// Balance: [`Event::backend`] is passed over for another member of its pool.
        Spilled = "spilled",
        /// A stream that was cut by [`Event::failure`] goes on from [`Event::backend`].
        Resumed = "resumed",
    }
}

/// Where a layer reports: a tool's name, and any number of listeners.
///
/// Events also go to `tracing`, under the target `tower_belay`, with or without listeners.
///
/// ```
/// use tower_belay::event::What;
/// use tower_belay::{Effect, Events, RetryLayer};
///
/// let events = Events::new().tool("search").listen(|event| {
///     if event.what() == What::Retrying {
///         eprintln!("attempt {:?} failed; waiting {:?}", event.attempt(), event.wait());
///     }
/// });
/// let retry = RetryLayer::<String>::new(Effect::Repeatable).events(events);
/// ```
#[derive(Clone, Default)]
pub struct Events {
    tool: Option<Arc<str>>,
    backend: Option<Arc<str>>,
    listeners: Vec<Arc<dyn Fn(&Event<'_>) + Send + Sync>>,
}

impl Events {
    /// No tool name and no listeners.
    pub const fn new() -> Self {
        Self { tool: None, backend: None, listeners: Vec::new() }
    }

    /// Names the tool, or the job, that the backends serve.
    #[must_use]
    pub fn tool(mut self, name: impl Into<Arc<str>>) -> Self {
        self.tool = Some(name.into());
        self
    }

    /// Adds a listener. It runs on the call's path, so it must be quick and must not panic.
    #[must_use]
    pub fn listen(mut self, listener: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        self.listeners.push(Arc::new(listener));
        self
    }

    /// Reports `failure` as [`What::InDoubt`], if it is in doubt and no listener has heard of it.
    /// The layers do this themselves. It is for doubt that you find elsewhere, as after a crash.
    #[doc(hidden)]
    pub fn report_doubt(&self, failure: Failure) -> Failure {
        if !failure.is_in_doubt() || failure.facts().doubt_reported {
            return failure;
        }
        self.emit(What::InDoubt, |event| event.failure = Some(&failure));
        failure.edit(|facts| facts.doubt_reported = self.has_listeners())
    }

    /// Reports [`What::Resumed`]: a stream that was `cut` goes on from `backend`.
    #[doc(hidden)]
    pub fn report_resumed(&self, backend: &str, cut: &Failure) {
        self.emit(What::Resumed, |event| {
            (event.backend, event.failure) = (Some(backend), Some(cut))
        });
    }

    /// For the destructor of a `Once` call. `drop_inside` drops the layers that know more about it.
    #[cold]
    pub(crate) fn cancelled(&self, in_flight: bool, drop_inside: impl FnOnce()) {
        Dropping::note(|it| it.effect_is_accounted_for = false);
        drop_inside();
        if Dropping::note(|it| it.effect_is_accounted_for) {
            return;
        }
        if in_flight {
            let failure = Failure::new(Kind::Unknown).with_message("it was cancelled in flight");
            let failure = self.backend.iter().fold(failure, Failure::at);
            self.report_doubt(failure.with_stop(Stop::OutcomeUnknown));
        }
        Dropping::note(|it| it.effect_is_accounted_for = !in_flight || self.has_listeners());
    }

    pub(crate) fn backend(mut self, name: Arc<str>) -> Self {
        self.backend = Some(name);
        self
    }

    pub(crate) fn tool_name(&self) -> Option<&str> {
        self.tool.as_deref()
    }

    #[inline]
    pub(crate) fn has_listeners(&self) -> bool {
        !self.listeners.is_empty()
    }

    /// Reports an event, which `describe` fills in only if somebody will see it.
    #[inline]
    pub(crate) fn emit<'a>(&'a self, what: What, describe: impl FnOnce(&mut Event<'a>)) {
        let traced = level(what) <= tracing::level_filters::LevelFilter::current();
        if traced || self.has_listeners() {
            let mut event = Event {
                what,
                tool: self.tool.as_deref(),
                backend: self.backend.as_deref(),
                key: None,
                failure: None,
                attempt: None,
                wait: None,
                quality: None,
                charge: None,
                latency: None,
                first_try: false,
            };
            describe(&mut event);
            self.deliver(&event);
        }
    }

    pub(crate) fn unanswered(&self, failure: &Failure, watch: &Watch) {
        watch.failed(failure);
        self.emit(What::Unanswered, |event| {
            event.failure = Some(failure);
            watch.end(event);
        });
    }

    fn deliver(&self, event: &Event<'_>) {
        event.trace();
        self.listeners.iter().for_each(|listener| listener(event));
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").field("tool", &self.tool).finish_non_exhaustive()
    }
}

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
    first_try: bool,
}

impl<'a> Event<'a> {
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

/// Only doubt, and an outage's start and end, reach `INFO`: a line for each failure or probe would bury them.
#[inline]
fn level(what: What) -> Level {
    match what {
        What::Opened | What::InDoubt => Level::WARN,
        What::Closed => Level::INFO,
        What::AttemptSucceeded | What::Answered | What::Charged | What::RunEnded => Level::TRACE,
        _ => Level::DEBUG,
    }
}
