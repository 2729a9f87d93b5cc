use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::time::{Instant, Sleep, sleep_until};
use tower::{BoxError, Service};

use super::Quality;
use crate::context::AttemptContext;
use crate::sending::Sending;
use crate::util::{after, earliest, lock};
use crate::{Delivery, Failure, Kind, Kinds};

/// A backend's name and terms in a fallback chain. A plain string is a full-quality backend.
///
/// ```
/// use std::time::Duration;
/// use tower_belay::{Backend, Quality};
///
/// let cache = Backend::new("cache").quality(Quality::Degraded).time_limit(Duration::from_secs(1));
/// ```
#[derive(Clone, Debug)]
pub struct Backend {
    pub(super) name: Arc<str>,
    pub(super) quality: Quality,
    time_limit: Option<Duration>,
}

impl Backend {
    /// A backend of full quality, with no time limit.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self { name: name.into(), quality: Quality::Full, time_limit: None }
    }

    /// Labels its answers.
    #[must_use]
    pub fn quality(self, quality: Quality) -> Self {
        Self { quality, ..self }
    }

    /// Bounds all its attempts and waits together. The layers inside see this as a deadline.
    #[must_use]
    pub fn time_limit(self, limit: Duration) -> Self {
        Self { time_limit: Some(limit), ..self }
    }

    /// The backend's name.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl From<&str> for Backend {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

impl From<String> for Backend {
    fn from(name: String) -> Self {
        Self::new(name)
    }
}

/// Where a turn stands in its call.
#[derive(Clone, Copy, Default)]
pub(super) struct Terms {
    /// The failures that another backend would take over from.
    pub(super) backup_takes: Kinds,
    pub(super) follows_failure: bool,
    /// An earlier backend is at work on the call, or would queue it.
    pub(super) may_spill: bool,
    pub(super) is_hedge: bool,
    pub(super) retries_spent: u32,
    pub(super) waited_millis: u32,
}

impl Terms {
    /// For a second attempt on the same backend, which leaves the retrying to the first.
    pub(super) const TWIN: Self = Self {
        backup_takes: Kinds::NONE,
        follows_failure: true,
        may_spill: true,
        is_hedge: true,
        retries_spent: u32::MAX,
        waited_millis: 0,
    };
}

pin_project! {
    /// One backend's turn at a call.
    pub(super) struct Turn<S, Req, F> {
        #[pin]
        sending: Sending<Req, F>,
        pub(super) service: S,
        time_limit: Option<Duration>,
        timer: Option<Pin<Box<Sleep>>>,
        terms: Terms,
    }
}

impl<S, Req, F> Turn<S, Req, F> {
    pub(super) fn new(backend: &Backend, service: S, request: Req, terms: Terms) -> Self {
        let (sending, time_limit) = (Sending::when_ready(request), backend.time_limit);
        Self { sending, service, time_limit, timer: None, terms }
    }
}

impl<S, Req, F> Future for Turn<S, Req, F>
where
    S: Service<Req, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<S::Response, S::Error>>,
{
    type Output = Result<S::Response, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let (Some(limit), None) = (*this.time_limit, &*this.timer) {
            *this.timer = Some(Box::pin(sleep_until(after(Instant::now(), limit))));
        }
        let Terms {
            backup_takes,
            follows_failure,
            may_spill,
            is_hedge,
            retries_spent,
            waited_millis,
        } = *this.terms;
        let outer = AttemptContext::current();
        let mut attempt = AttemptContext {
            backup_takes,
            retries_spent: retries_spent.max(outer.retries_spent),
            waited_millis,
            may_spill,
            is_hedge,
            in_fallback: true,
            in_repair: outer.in_repair,
            ..outer.nested()
        };
        attempt.has_backup = attempt.backup_takes_refusals();
        attempt.follows_failure |= follows_failure;
        let own_limit = this.timer.as_deref().map(Sleep::deadline);
        attempt.time_limit = earliest(attempt.time_limit, own_limit);

        // The backend goes first, so that its own timeout reports the expiry to its breaker.
        let poll = attempt.enter(|| this.sending.as_mut().poll(this.service, cx));
        let (Poll::Pending, Some(timer)) = (&poll, this.timer.as_mut()) else { return poll };
        ready!(pin!(tokio::task::unconstrained(timer)).poll(cx));

        let delivery = match *this.sending {
            Sending::Unsent { .. } => Delivery::NotSent,
            Sending::Sent { .. } => Delivery::PossiblyExecuted,
        };
        let message = format!("no answer in {:?}", this.time_limit.unwrap_or_default());
        Poll::Ready(Err(Failure::new(Kind::Timeout).with_message(message).with_delivery(delivery)))
    }
}

pub(super) type BoxTurn<Res> = Pin<Box<dyn Future<Output = Result<Res, Failure>> + Send>>;

/// A backup with its service type erased, so that a chain's type and its future's size do not grow
/// with its length. The box is only paid for once the primary has failed.
pub(super) struct Backup<Req, Res> {
    pub(super) backend: Backend,
    start: Arc<dyn Fn(&Backend, Req, Terms) -> BoxTurn<Res> + Send + Sync>,
}

unbounded_impls!(Backup<Req, Res> { backend, start });

impl<Req, Res> Backup<Req, Res> {
    pub(super) fn new<S>(backend: Backend, service: S) -> Self
    where
        S: Service<Req, Response = Res, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + 'static,
        Req: Send + 'static,
    {
        // The lock spares the service from having to be `Sync`.
        let service = Mutex::new(service);
        let start = move |backend: &Backend, request, terms| -> BoxTurn<Res> {
            Box::pin(Turn::new(backend, lock(&service).clone(), request, terms))
        };
        Self { backend, start: Arc::new(start) }
    }

    pub(super) fn start(&self, request: Req, terms: Terms) -> BoxTurn<Res> {
        (self.start)(&self.backend, request, terms)
    }
}
