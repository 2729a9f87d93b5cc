use std::sync::Arc;

use crate::call::Events;
use crate::health::{BreakerHandle, BreakerPolicy};
use crate::keyed::KeyFn;

/// Applies [`Breaker`](super::Breaker). See the [module documentation](super).
///
/// The layer owns the breaker: every service made from it, or from a clone of it, shares one state.
pub struct BreakerLayer<Req> {
    pub(super) handle: BreakerHandle,
    pub(super) key: Option<KeyFn<Req>>,
}

unbounded_impls!(BreakerLayer<Req> { handle, key });

impl<Req> BreakerLayer<Req> {
    /// A closed breaker for the backend called `name`, with the default policy.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self { handle: BreakerHandle::new(name.into()), key: None }
    }

    /// Replaces the default policy.
    #[must_use]
    pub fn policy(self, policy: BreakerPolicy) -> Self {
        Self { handle: self.handle.with_policy(policy), ..self }
    }

    /// Says where to report.
    #[must_use]
    pub fn events(self, events: Events) -> Self {
        Self { handle: self.handle.with_events(events), ..self }
    }

    /// Keeps a breaker for each key, such as a host, route or tenant. Keys appear in events.
    ///
    /// At `capacity` keys, healthy ones are forgotten first and open ones are kept. If all are
    /// open, a new key goes unguarded until there is room.
    ///
    /// With a `capacity` of 0, all requests share one.
    #[must_use]
    pub fn keyed(
        self,
        capacity: usize,
        key: impl Fn(&Req) -> String + Send + Sync + 'static,
    ) -> Self {
        self.keyed_by(capacity, Arc::new(key))
    }

    pub(crate) fn keyed_by(self, capacity: usize, key: KeyFn<Req>) -> Self {
        if capacity == 0 {
            return self;
        }
        Self { handle: self.handle.with_keys(capacity), key: Some(key) }
    }

    /// Goes on with `earlier`'s state and pause, under this layer's settings, as after a reload.
    /// Call it after [`keyed`](Self::keyed).
    #[must_use]
    pub fn continuing(self, earlier: &BreakerHandle) -> Self {
        Self { handle: self.handle.continuing(earlier), ..self }
    }

    /// A handle for operators. Take it once the layer is configured.
    pub fn handle(&self) -> BreakerHandle {
        self.handle.clone()
    }
}
