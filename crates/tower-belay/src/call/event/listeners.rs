use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Event, What, level};
use crate::call::Watch;
use crate::failure::Failure;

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
