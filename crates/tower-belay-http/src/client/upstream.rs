use std::collections::HashSet;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};
#[cfg(any(feature = "axum", feature = "tonic"))]
use std::time::Duration;

use http::{Request, Response};
use tower_belay::admission::AdmissionHandle;
use tower_belay::breaker::BreakerHandle;
use tower_belay::stack::StackLayer;
use tower_belay::{
    Backend, BalanceLayer, Effect, EffectOf, Events, InvalidSetting, Quality, Stack,
};

use super::prepared::{Member, Prepared};
use super::{Endpoint, holder};
use crate::dialect::{Dialect, rate_limits};
use crate::inspect::InspectLayer;
use crate::model::{self, Issued, StoredIds, token_meter};
use crate::wire::{Body, Replay};

/// The standard stack, as it is typed between a [`ReplayLayer`](crate::ReplayLayer) and an
/// [`InspectLayer`].
pub type HttpStack = Stack<Request<Replay>, Response<Body>>;

/// How many hosts, routes or methods keep a breaker of their own.
pub(crate) const KEYS: usize = 1_000;

/// One backend of a [`ClientLayer`](crate::ClientLayer): its name, dialect and settings.
///
/// A model's dialect starts from [`Stack::llm`], and charges tokens to the current run if there is
/// one. Other dialects start from [`Stack::new`].
///
/// Clones share one breaker, so a backend can be in several chains. Changing a clone's endpoint,
/// effect, stack or events gives it a breaker of its own.
#[derive(Clone)]
#[must_use]
pub struct Upstream {
    pub(crate) backend: Backend,
    pub(crate) effect: EffectOf<Request<Replay>>,
    pub(crate) events: Events,
    stack: HttpStack,
    layer: Arc<OnceLock<StackLayer<Request<Replay>, Response<Body>>>>,
    inspect: InspectLayer,
    endpoint: Option<Arc<Endpoint>>,
    pub(super) dialect: Dialect,
    /// The ids of what the backend has stored.
    pub(super) ids: StoredIds,
    /// They are shared with other upstreams, so they are kept whatever else changes.
    shares_ids: bool,
    per_host: bool,
    /// Empty unless this is a pool.
    members: Vec<Upstream>,
}

impl Upstream {
    /// A backend that takes each request's URL and credentials as they are, with a breaker for each
    /// host. `backend` is a name, or a [`Backend`] to give a quality or a time limit too.
    pub fn new(backend: impl Into<Backend>, dialect: Dialect) -> Self {
        let (inspect, is_model) = (InspectLayer::new(dialect.clone()), dialect.is_model());
        let effect = EffectOf::from({
            let dialect = dialect.clone();
            move |request: &Request<Replay>| model::effect(&dialect, request)
        });
        let stack = match is_model {
            true => Stack::llm(effect.clone()).meter(token_meter(4_096).optional()),
            false => Stack::new(effect.clone()),
        };
        let (backend, events, stack) =
            (backend.into(), Events::new(), stack.fair_by(model::run_of));
        Self {
            backend,
            effect,
            events,
            stack,
            layer: Arc::default(),
            inspect,
            endpoint: None,
            dialect,
            ids: StoredIds::new(),
            shares_ids: false,
            per_host: true,
            members: Vec::new(),
        }
    }

    /// Equal backends that [share the load](tower_belay::balance) and stand in for each other.
    ///
    /// A conversation stays on one member. Its key is the header `x-belay-run`, or else its words up
    /// to the first user turn. Configure the members first: each keeps its own endpoint, breaker and
    /// limits, and the pool takes its effect, retries and events from the first.
    pub fn pool(
        backend: impl Into<Backend>,
        members: impl IntoIterator<Item = Upstream>,
    ) -> Result<Self, InvalidSetting> {
        let flat = |it: Self| if it.members.is_empty() { vec![it] } else { it.members };
        let members: Vec<_> = members.into_iter().flat_map(flat).collect();
        let names: HashSet<_> = members.iter().map(|it| it.backend.name()).collect();
        let first = members.first().filter(|_| names.len() == members.len()).ok_or_else(|| {
            InvalidSetting::new("pool", "needs at least one member, and a different name for each")
        })?;
        let first = first.clone();
        Ok(Self { backend: backend.into(), members, layer: Arc::default(), ..first })
    }

    /// A gRPC backend, with one breaker. `effect` is an [`Effect`], or a function that can choose
    /// one from the method's path.
    ///
    /// A call has 30 s to its first message, which [`InspectLayer::first_token_timeout`] changes.
    /// After that, a stream may be silent for as long as it likes.
    #[cfg(feature = "tonic")]
    pub fn grpc(backend: impl Into<Backend>, effect: impl Into<EffectOf<Request<Replay>>>) -> Self {
        let inspect = InspectLayer::new(Dialect::http()).idle_timeout(Duration::MAX);
        Self::streaming(backend.into(), inspect, tower_belay::BreakerPolicy::builder())
            .effect(effect)
    }

    /// A backend whose requests may be streams. No attempt timeout suits those, so `inspect` keeps time.
    #[cfg(any(feature = "axum", feature = "tonic"))]
    pub(crate) fn streaming(
        backend: Backend,
        inspect: InspectLayer,
        breaker: tower_belay::breaker::BreakerPolicyBuilder,
    ) -> Self {
        const FIRST_ANSWER: Duration = Duration::from_secs(30);
        let breaker = breaker.adaptive().probe_timeout(FIRST_ANSWER).build().unwrap_or_default();
        let inspect = inspect.first_token_by_default(FIRST_ANSWER);
        Self { per_host: false, inspect, ..Self::new(backend, Dialect::http()) }
            .stack(|stack| stack.timeout(Duration::MAX).breaker(breaker))
    }

    /// Sends every request to `endpoint`, behind one breaker.
    ///
    /// If the endpoint names a model, the backend is [dedicated](Stack::dedicated): a bad key, no
    /// credit or a missing model opens its breaker at once. It also [learns its limits](Self::learn_limits).
    pub fn endpoint(self, endpoint: Endpoint) -> Self {
        let dedicated = self.dialect.is_model() && endpoint.names_model();
        let endpoint = Some(Arc::new(endpoint.speaking(&self.dialect)));
        let ids = if self.shares_ids { self.ids.clone() } else { StoredIds::new() };
        let upstream = Self { endpoint, ids, per_host: false, ..self };
        if dedicated { upstream.stack(Stack::dedicated).learn_limits() } else { upstream }
    }

    /// Paces requests by the rate-limit headers of successful responses, so that they draw no 429.
    /// Use it only where all requests share one limit: providers keep one for each model.
    pub fn learn_limits(self) -> Self {
        self.stack(|stack| stack.learn_limits(|response| rate_limits(response.headers())))
    }

    /// Goes on with `earlier`'s [breaker, pause and queue](Stack::continuing), and its memory of what
    /// the backend has stored. Give the endpoint first.
    pub fn continuing(self, earlier: &Upstream) -> Self {
        let ids = if self.shares_ids { &self.ids } else { &earlier.ids }.clone();
        Self { ids, ..self }.stack(|stack| stack.continuing(&earlier.clone().into_member().stack))
    }

    /// Keeps the ids of what the backend stores in `ids`, in place of a memory of its own.
    pub fn stored_ids(self, ids: &StoredIds) -> Self {
        Self { ids: ids.clone(), shares_ids: true, ..self }
    }

    /// Labels this backend's answers. Default: full for the first in a chain, and degraded for a backup.
    pub fn quality(self, quality: Quality) -> Self {
        Self { backend: self.backend.quality(quality), ..self }
    }

    /// Says what repeating a request means, in place of [`Dialect::effect`]. An [`Effect`] in a
    /// request's extensions still decides for that request.
    pub fn effect(self, effect: impl Into<EffectOf<Request<Replay>>>) -> Self {
        let declared = effect.into();
        let effect = EffectOf::from(move |request: &Request<Replay>| {
            request.extensions().get::<Effect>().cloned().unwrap_or_else(|| declared.get(request))
        });
        Self { effect: effect.clone(), ..self }.stack(|stack| stack.effect(effect))
    }

    /// Changes the stack's settings: `.stack(|stack| stack.timeout(limit))`.
    pub fn stack(self, change: impl FnOnce(HttpStack) -> HttpStack) -> Self {
        Self { stack: change(self.stack), layer: Arc::default(), ..self }
    }

    /// Changes how responses are read: `.inspect(|inspect| inspect.hold(Hold::Whole))`.
    pub fn inspect(self, change: impl FnOnce(InspectLayer) -> InspectLayer) -> Self {
        Self { inspect: change(self.inspect), ..self }
    }

    /// Says where this backend's layers report. The primary's events also get the fallback's.
    pub fn events(self, events: Events) -> Self {
        let events = if self.dialect.is_model() { events.for_model() } else { events };
        Self { events: events.clone(), ..self }.stack(|stack| stack.events(events))
    }

    /// The backend's breaker. Take it once the upstream is configured. A pool has none of its own,
    /// and gives its first member's.
    pub fn breaker(&self) -> BreakerHandle {
        self.clone().prepare().members[0].stack.breaker()
    }

    /// The backend's limits, if it has or learns any. Take them as you would its breaker.
    pub fn admission(&self) -> Option<AdmissionHandle> {
        self.clone().prepare().members[0].stack.admission()
    }

    pub(crate) fn prepare(self) -> Prepared {
        let name = self.backend.name().into();
        if self.members.is_empty() {
            return Prepared { name, pool: None, members: vec![self.into_member()] };
        }
        let balance = BalanceLayer::new(self.effect).affinity(model::conversation_of);
        let pool = Some(self.stack.pool(self.backend.name(), balance.only(can_serve)));
        Prepared { name, pool, members: self.members.into_iter().map(Self::into_member).collect() }
    }

    /// The first clone to get here creates the breaker and the retry allowance.
    fn into_member(self) -> Member {
        let per_host = self.per_host && !self.stack.is_keyed();
        let stack = if per_host { self.stack.keyed(KEYS, host) } else { self.stack };
        let account = self.endpoint.as_ref().and_then(|it| it.account());
        let issued = self
            .dialect
            .is_model()
            .then(|| Arc::new(Issued::new(self.ids, self.backend.name(), account)));
        let mut inspect = issued.iter().cloned().fold(self.inspect, InspectLayer::remembering);
        inspect.effect = Some(Arc::new(AssertUnwindSafe(self.effect)));
        Member {
            stack: self.layer.get_or_init(|| stack.named(self.backend.name())).clone(),
            endpoint: self.endpoint,
            inspect,
            name: self.backend.name().into(),
            issued,
        }
    }
}

/// The host and port, without any user or password.
fn host(request: &Request<Replay>) -> String {
    let authority = request.uri().authority().map_or("", |authority| authority.as_str());
    authority.rsplit('@').next().unwrap_or_default().to_ascii_lowercase()
}

fn can_serve(request: &Request<Replay>, member: &str) -> bool {
    #[cfg(feature = "translate")]
    if !super::roster::can_serve(request, member) {
        return false;
    }
    holder::can_serve(request, member)
}

impl fmt::Debug for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upstream").field("backend", &self.backend).finish_non_exhaustive()
    }
}
