use std::sync::{Arc, Mutex};
use std::time::Duration;

use tower::{BoxError, Service};

use crate::call::{BoxTurn, Quality, Readiness, Turn, backend_id};
use crate::util::lock;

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
    pub(super) quality: Option<Quality>,
    pub(super) time_limit: Option<Duration>,
    /// Set when it joins a chain.
    pub(super) id: u32,
}

impl Backend {
    /// A backend of full quality, with no time limit.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self { name: name.into(), quality: None, time_limit: None, id: 0 }
    }

    /// Labels its answers.
    #[must_use]
    pub fn quality(self, quality: Quality) -> Self {
        Self { quality: Some(quality), ..self }
    }

    /// Labels its answers, unless it has been given a quality already.
    #[must_use]
    pub fn quality_or(self, usual: Quality) -> Self {
        Self { quality: self.quality.or(Some(usual)), ..self }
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

    pub(super) fn at(self, position: usize) -> Self {
        Self { id: backend_id(position, &self.name), ..self }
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

/// A backup with its service type erased, so that a chain's type and its future's size do not grow
/// with its length. The box is only paid for once the primary has failed.
pub(super) struct Backup<Req, Res> {
    pub(super) backend: Backend,
    turn: Arc<dyn Fn(Req) -> BoxTurn<Res> + Send + Sync>,
}

unbounded_impls!(Backup<Req, Res> { backend, turn });

impl<Req, Res> Backup<Req, Res> {
    pub(super) fn new<S>(backend: Backend, service: S) -> Self
    where
        S: Service<Req, Response = Res, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + 'static,
        Req: Send + 'static,
    {
        // The lock spares the service from having to be `Sync`.
        let service = Mutex::new(service);
        let turn = move |request| -> BoxTurn<Res> {
            Box::pin(Turn::new(lock(&service).clone(), request, Readiness::Unknown))
        };
        Self { backend, turn: Arc::new(turn) }
    }

    pub(super) fn turn(&self, request: Req) -> BoxTurn<Res> {
        (self.turn)(request)
    }
}
