//! The span and the stopwatch of one call or attempt. They cost nothing while nobody is looking.

use tokio::time::Instant;
use tracing::field::Empty;
use tracing::level_filters::LevelFilter;
use tracing::span::EnteredSpan;
use tracing::{Id, Span, info_span};

use super::event::Event;
use super::{Events, Quality, Terms};
use crate::failure::{Failure, Usage};

const TARGET: &str = "tower_belay";

/// A run's span, and the one that the run was made in.
pub(crate) struct RunSpan(Span, Option<Id>);

impl RunSpan {
    pub(crate) fn open() -> Option<Box<Self>> {
        let span = info_span!(target: TARGET, "run");
        (!span.is_disabled()).then(|| Box::new(Self(span, Span::current().id())))
    }

    /// `None` inside some other span, as when one run serves many requests that each have their own.
    pub(crate) fn to_enter(&self) -> Option<Span> {
        let current = Span::current().id();
        (current.is_none() || current == self.1).then(|| self.0.clone())
    }
}

#[derive(Default)]
pub(crate) struct Watch {
    started: Option<Instant>,
    span: Option<Box<Span>>,
    /// An attempt's number, and whether it is the call's first try.
    attempt: Option<(u32, bool)>,
}

impl Watch {
    #[inline]
    pub(crate) fn call(events: &Events, describe: impl FnOnce() -> Option<String>) -> Self {
        Self::start(events, || {
            let tool = events.tool_name().filter(|_| !events.is_for_model());
            let span = info_span!(
                target: TARGET, "call",
                otel.name = events.tool_name(), otel.status_code = Empty, error.type = Empty,
                gen_ai.operation.name = if events.is_for_model() { Some("chat") } else { tool.map(|_| "execute_tool") },
                gen_ai.tool.name = tool,
                belay.description = Empty, belay.source = Empty, belay.quality = Empty,
            );
            if !span.is_disabled() {
                span.record("belay.description", describe());
            }
            (span, None)
        })
    }

    #[inline]
    pub(crate) fn attempt(events: &Events, backend: &str) -> Self {
        Self::start(events, || {
            let attempt = Terms::current();
            let span = info_span!(
                target: TARGET, "attempt",
                otel.name = backend, otel.kind = "client", otel.status_code = Empty, error.type = Empty,
                service.peer.name = backend, peer.service = backend, belay.attempt = attempt.standing().0,
                gen_ai.usage.input_tokens = Empty, gen_ai.usage.output_tokens = Empty,
            );
            (span, Some(attempt.standing()))
        })
    }

    #[inline]
    fn start(events: &Events, open: impl FnOnce() -> (Span, Option<(u32, bool)>)) -> Self {
        if !events.has_listeners() && LevelFilter::current() < LevelFilter::INFO {
            return Self::default();
        }
        let (span, attempt) = open();
        let span = (!span.is_disabled()).then(|| Box::new(span));
        Self { started: events.has_listeners().then(Instant::now), span, attempt }
    }

    #[inline]
    pub(crate) fn enter<R>(&self, work: impl FnOnce() -> R) -> R {
        let _entered = self.span.as_deref().map(Span::enter);
        work()
    }

    /// The same, where the work has to borrow the watch's owner.
    #[inline]
    pub(crate) fn entered(&self) -> Option<EnteredSpan> {
        self.span.as_deref().map(|span| span.clone().entered())
    }

    /// Fills in what the watch knows about the event that ends it.
    pub(crate) fn end(&self, event: &mut Event<'_>) {
        event.latency = self.started.map(|started| started.elapsed());
        self.attempt.into_iter().for_each(|standing| event.about(standing));
    }

    #[inline]
    pub(crate) fn failed(&self, failure: &Failure) {
        if let Some(span) = &self.span {
            span.record("otel.status_code", "ERROR").record("error.type", failure.kind().as_str());
        }
    }

    #[inline]
    pub(crate) fn answered(&self, source: &str, quality: Quality) {
        if let Some(span) = &self.span {
            span.record("belay.source", source).record("belay.quality", quality.as_str());
        }
    }
}

/// The span of the attempt that is being polled, to which a charge can be added later.
pub(crate) struct AttemptSpan(Option<Box<Span>>);

impl AttemptSpan {
    #[inline]
    pub(crate) fn current() -> Self {
        let span = (LevelFilter::current() >= LevelFilter::INFO).then(Span::current);
        Self(
            span.filter(|span| span.metadata().is_some_and(|it| it.target() == TARGET))
                .map(Box::new),
        )
    }

    pub(crate) fn used(&self, usage: Usage) {
        if let Some(span) = &self.0 {
            span.record("gen_ai.usage.input_tokens", usage.input());
            span.record("gen_ai.usage.output_tokens", usage.output());
        }
    }
}
