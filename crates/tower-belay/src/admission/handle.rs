use std::sync::{Arc, Mutex, MutexGuard};

use tokio::time::Instant;

use super::AdmissionPolicy;
use super::gate::Gate;
use crate::health::BreakerHandle;
use crate::util::lock;

/// Reads a backend's load. A fleet uses it to divide the configured rates between processes.
#[derive(Clone)]
pub struct AdmissionHandle {
    pub(super) name: Arc<str>,
    gate: Arc<Mutex<Gate>>,
    /// Its line is the backend's. With no breaker inside the layer, it is one that nothing else uses.
    pub(super) breaker: BreakerHandle,
    pub(super) has_breaker: bool,
}

opaque_debug!(AdmissionHandle);

impl AdmissionHandle {
    pub(super) fn new(name: Arc<str>, policy: AdmissionPolicy) -> Self {
        let gate = Arc::new(Mutex::new(Gate::new(policy, Instant::now())));
        Self { breaker: BreakerHandle::new(name.clone()), has_breaker: false, name, gate }
    }

    pub(super) fn continuing(&self, earlier: &Self) -> Self {
        // A breaker that has been given goes on by itself.
        let breaker = if self.has_breaker { &self.breaker } else { &earlier.breaker }.clone();
        Self { breaker, has_breaker: self.has_breaker, ..earlier.clone() }
    }

    pub(super) fn gate(&self) -> MutexGuard<'_, Gate> {
        lock(&self.gate)
    }

    /// Changes the gate in a way that may let a waiting call through.
    pub(super) fn change(&self, change: impl FnOnce(&mut Gate, Instant)) {
        let now = Instant::now();
        change(&mut self.gate(), now);
        self.breaker.line().nudge(now);
    }

    /// The backend's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The attempts that have been admitted, and have not ended.
    pub fn in_flight(&self) -> usize {
        self.gate().in_flight as usize
    }

    /// The calls in the queue.
    pub fn queued(&self) -> usize {
        self.gate().queued
    }

    /// This process's share of the configured rates.
    pub fn share(&self) -> f64 {
        self.gate().share
    }

    /// Uses only this share of the configured rates, from 0.001 to 1. A fleet sets it.
    pub fn set_share(&self, share: f64) {
        let share = if share >= 0.001 { share.min(1.0) } else { 0.001 };
        self.change(|gate, now| gate.set_share(share, now));
    }

    /// The share of the configured rates that was wanted since this was last called. It is 1 if any
    /// call was held back.
    pub fn take_demand(&self) -> f64 {
        self.gate().take_demand(Instant::now())
    }
}
