use std::sync::Arc;

use super::handle::Shared;
use super::{BreakerHandle, BreakerPolicy};
use crate::Events;
use crate::keyed::{KeyFn, Keyed, NO_CAPACITY};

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
        self.edit(|shared| shared.policy = policy)
    }

    /// Says where to report.
    #[must_use]
    pub fn events(self, events: Events) -> Self {
        self.edit(|shared| shared.events = events.backend(shared.name.clone()))
    }

    /// Keeps a breaker for each key, such as a host, route or tenant. Keys appear in events.
    ///
    /// At `capacity` keys, healthy ones are forgotten first and open ones are kept. If all are
    /// open, a new key goes unguarded until there is room.
    ///
    /// # Panics
    /// If `capacity` is 0.
    #[must_use]
    pub fn keyed(
        self,
        capacity: usize,
        key: impl Fn(&Req) -> String + Send + Sync + 'static,
    ) -> Self {
        self.keyed_by(capacity, Arc::new(key))
    }

    /// A handle for operators. Take it once the layer is configured.
    pub fn handle(&self) -> BreakerHandle {
        self.handle.clone()
    }

    pub(crate) fn keyed_by(mut self, capacity: usize, key: KeyFn<Req>) -> Self {
        assert!(capacity > 0, "{NO_CAPACITY}");
        self.key = Some(key);
        self.edit(|shared| shared.keyed = Some(Arc::new(Keyed::new(capacity))))
    }

    pub(crate) fn continuing(self, earlier: &BreakerHandle) -> Self {
        self.edit(|shared| {
            shared.circuit = earlier.shared.circuit.clone();
            shared.keyed =
                shared.keyed.take().map(|own| earlier.shared.keyed.clone().unwrap_or(own));
        })
    }

    fn edit(mut self, change: impl FnOnce(&mut Shared)) -> Self {
        change(Arc::make_mut(&mut self.handle.shared));
        self
    }
}
