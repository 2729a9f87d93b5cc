//! What the layers report, to listeners and to `tracing`.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tracing::Level;

use super::{Charge, Quality, Watch};
use crate::failure::{Failure, Kind};

named_enum! {
    /// What an [`Event`] is about.
    What {
        /// Breaker: an attempt succeeded. For a stream, this comes at its end.
        AttemptSucceeded = "attempt_succeeded",
        /// Breaker: an attempt failed.
        AttemptFailed = "attempt_failed",
        /// Breaker: a call was turned away or held, because the backend is down, slow or has no room.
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
        /// A `Once` or keyed request may have taken effect, and nobody knows whether it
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
        /// Fallback or retry: an attempt is overdue, so [`Event::backend`] is asked too.
        Hedged = "hedged",
        /// Balance: [`Event::backend`] is passed over for another member of its pool.
        Spilled = "spilled",
        /// A stream that was cut by [`Event::failure`] goes on from [`Event::backend`].
        Resumed = "resumed",
        /// A layer is stacked or set up so that it cannot do its job. [`Event::message`] says what
        /// to change. Each layer says so once.
        Warning = "warning",
        /// Whatever [`Event::message`] says. It is for layers that are not this crate's.
        Other = "other",
        /// Breaker: an attempt was dropped before its end, as when its rival has answered.
        AttemptCancelled = "attempt_cancelled",
        /// Spend: an answer has reached the limit on output that a budget gave it.
        CutByBudget = "cut_by_budget",
        /// Fallback: [`Event::backend`] had no turn, because it cannot serve the request.
        Skipped = "skipped",
        /// An MCP tool has answered with an error of its own. Its call still counts as answered.
        ToolError = "tool_error",
        /// A model's answer is passed on although it has a flaw, which is [`Event::failure`].
        Flawed = "flawed",
        /// A request or its answer has been changed, in the way that [`Event::message`] names.
        Repaired = "repaired",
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
pub struct Events(Option<Arc<Sink>>);

#[derive(Clone, Default)]
struct Sink {
    tool: Option<Arc<str>>,
    backend: Option<Arc<str>>,
    is_model: bool,
    left_out: Option<What>,
    listeners: Vec<Arc<dyn Fn(&Event<'_>) + Send + Sync>>,
}

static NO_SINK: Sink =
    Sink { tool: None, backend: None, is_model: false, left_out: None, listeners: Vec::new() };

impl Events {
    /// No tool name and no listeners.
    pub const fn new() -> Self {
        Self(None)
    }

    /// Names the tool, or the job, that the backends serve.
    #[must_use]
    pub fn tool(self, name: impl Into<Arc<str>>) -> Self {
        self.edit(|sink| sink.tool = Some(name.into()))
    }

    /// Says that the backends are models, so that a call's span is not that of a tool.
    /// [`Stack::llm`](crate::Stack::llm) says so itself.
    #[must_use]
    pub fn for_model(self) -> Self {
        self.edit(|sink| sink.is_model = true)
    }

    /// Names the backend, for a layer that has no name of its own, such as a retry.
    #[must_use]
    pub fn backend(self, name: impl Into<Arc<str>>) -> Self {
        self.edit(|sink| sink.backend = Some(name.into()))
    }

    /// Leaves out the events about `what`, for a layer around this one that has the last word on that.
    #[must_use]
    pub fn except(self, what: What) -> Self {
        self.edit(|sink| sink.left_out = Some(what))
    }

    /// Adds a listener. It runs on the call's path, so it must be quick and must not panic.
    #[must_use]
    pub fn listen(self, listener: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        self.edit(|sink| sink.listeners.push(Arc::new(listener)))
    }

    /// Reports an event of your own layer's.
    ///
    /// ```
    /// use tower_belay::Events;
    /// use tower_belay::event::{Event, What};
    ///
    /// let events = Events::new().listen(|event| assert_eq!(event.message(), Some("cache hit")));
    /// events.report(Event::new(What::Other).with_message("cache hit"));
    /// ```
    pub fn report(&self, event: Event<'_>) {
        self.emit(event.what, |blank| {
            *blank = Event { tool: blank.tool, backend: event.backend.or(blank.backend), ..event };
        });
    }

    /// Reports `failure` as [`What::InDoubt`], if it is in doubt and no listener has heard of it.
    /// The layers do this themselves. It is for doubt that you find elsewhere, as after a crash.
    pub fn report_doubt(&self, failure: Failure) -> Failure {
        if !failure.is_in_doubt() || failure.facts().doubt_reported {
            return failure;
        }
        self.emit(What::InDoubt, |event| event.failure = Some(&failure));
        failure.edit(|facts| facts.doubt_reported = self.has_listeners())
    }

    #[cold]
    pub(crate) fn warn(&self, once: &WarnOnce, message: &'static str) {
        if !once.0.swap(true, Relaxed) {
            self.emit(What::Warning, |event| event.message = Some(message));
        }
    }

    /// Gives `failure` this backend's name, unless it has one.
    pub(crate) fn label(&self, failure: Failure) -> Failure {
        self.sink().backend.iter().fold(failure, Failure::at)
    }

    pub(crate) fn backend_name(&self) -> Option<&str> {
        self.sink().backend.as_deref()
    }

    pub(crate) fn is_for_model(&self) -> bool {
        self.sink().is_model
    }

    pub(crate) fn tool_name(&self) -> Option<&str> {
        self.sink().tool.as_deref()
    }

    #[inline]
    pub(crate) fn has_listeners(&self) -> bool {
        self.0.as_ref().is_some_and(|sink| !sink.listeners.is_empty())
    }

    /// Reports an event, which `describe` fills in only if somebody will see it.
    #[inline]
    pub(crate) fn emit<'a>(&'a self, what: What, describe: impl FnOnce(&mut Event<'a>)) {
        let traced = level(what) <= tracing::level_filters::LevelFilter::current();
        if (traced || self.has_listeners()) && self.sink().left_out != Some(what) {
            let Sink { tool, backend, .. } = self.sink();
            let mut event =
                Event { tool: tool.as_deref(), backend: backend.as_deref(), ..Event::new(what) };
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
        self.sink().listeners.iter().for_each(|listener| listener(event));
    }

    fn sink(&self) -> &Sink {
        self.0.as_deref().unwrap_or(&NO_SINK)
    }

    fn edit(mut self, change: impl FnOnce(&mut Sink)) -> Self {
        change(Arc::make_mut(self.0.get_or_insert_default()));
        self
    }
}

/// Whether a layer has given its warning. A layer that is made from it has not.
#[derive(Debug, Default)]
pub(crate) struct WarnOnce(AtomicBool);

impl WarnOnce {
    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        !self.0.load(Relaxed)
    }
}

impl Clone for WarnOnce {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").field("tool", &self.tool_name()).finish_non_exhaustive()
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
