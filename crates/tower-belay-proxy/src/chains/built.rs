//! The backends of one configuration, so that the next can go on from them.

use std::collections::HashMap;

use tower_belay_fleet::Fleet;
use tower_belay_http::mcp::Replica;
use tower_belay_http::{Endpoint, Upstream};

use crate::config::{Backend, Secret};

#[derive(Default)]
pub(crate) struct Upstreams {
    pub(super) upstreams: HashMap<Identity, Built<Upstream>>,
    pub(super) replicas: HashMap<Identity, Built<Replica>>,
}

/// While these stay the same, a backend keeps its breaker.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Identity {
    /// Each tool has breakers of its own, and all routes share theirs.
    tool: Option<String>,
    name: String,
    url: http::Uri,
    key: Option<String>,
}

impl Identity {
    pub(super) fn new(
        tool: Option<&str>,
        name: &str,
        backend: &Backend,
        key: Option<&Secret>,
    ) -> Self {
        let (url, key) = (backend.url.whole.clone(), key.map(|it| it.value.clone()));
        Self { tool: tool.map(Into::into), name: name.into(), url, key }
    }
}

pub(super) struct Built<T> {
    pub(super) layers: T,
    endpoint: Endpoint,
    has_rate: bool,
}

impl<T> Built<T> {
    pub(super) fn new(layers: T, endpoint: Endpoint, backend: &Backend) -> Self {
        let has_rate = backend.requests_per_minute.or(backend.tokens_per_minute).is_some();
        Self { layers, endpoint, has_rate }
    }
}

impl Upstreams {
    pub(crate) fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        let replicas = self.replicas.values().map(|it| &it.endpoint);
        self.upstreams.values().map(|it| &it.endpoint).chain(replicas)
    }

    pub(crate) fn share(&self, fleet: &Fleet) {
        fleet.stop_sharing();
        let upstreams = self
            .upstreams
            .values()
            .map(|it| (it.layers.breaker(), it.layers.admission(), it.has_rate));
        let replicas = self
            .replicas
            .values()
            .map(|it| (it.layers.breaker(), it.layers.admission(), it.has_rate));
        for (breaker, admission, has_rate) in upstreams.chain(replicas) {
            fleet.share(&breaker);
            admission.iter().filter(|_| has_rate).for_each(|it| fleet.share_rates(it));
        }
    }
}
