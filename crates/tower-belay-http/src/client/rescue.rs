//! Puts the layers that rescue a conversation in their places in a chain.

use std::sync::Arc;

use futures_util::FutureExt;
use http::Request;
use tokio::time::Instant;
use tower::util::option_layer;
use tower::{Layer, ServiceExt, service_fn};
use tower_belay::event::{Event, What};
use tower_belay::{Backend, Effect, EffectOf, Events, InvalidSetting};

use super::{Client, ClientLayer};
use crate::repair::{CheckLayer, LastResortLayer, LoopLayer, UnstickLayer, with_lower_limit};
use crate::wire::{HttpService, Replay, ReplayLayer};

#[derive(Clone, Debug, Default)]
pub(super) struct Rescue {
    check: CheckLayer,
    repairs: bool,
    unstick: Option<UnstickLayer>,
    loops: Option<LoopLayer>,
    last_resort: Option<LastResortLayer>,
}

/// In a request's extensions, it says what each backend is to do. A backup may have been added before that was set.
#[derive(Clone)]
struct Orders {
    check: Option<CheckLayer>,
    lowers_limit: bool,
    events: Events,
}

impl ClientLayer {
    /// Asks for an answer that is flawed or empty again, twice at most, and then asks the backup. If
    /// none does better, the first is passed on with its flaw. See [`CheckLayer::repairing`].
    #[must_use]
    pub fn repair(mut self) -> Self {
        (self.rescue.repairs, self.across.repairs) = (true, true);
        self
    }

    /// Mends a history that a provider refuses. At an overflow, it first lowers the limit on output if that
    /// is enough, then asks the backup, and then leaves it to `layer`.
    #[must_use]
    pub fn unstick(mut self, layer: UnstickLayer) -> Self {
        self.rescue.unstick = Some(layer);
        self
    }

    /// Tells a model that it is in a loop, and then stops it. See [`LoopLayer`].
    pub fn max_repeats(mut self, max_repeats: u32) -> Result<Self, InvalidSetting> {
        self.rescue.loops = Some(LoopLayer::new(max_repeats)?);
        Ok(self)
    }

    /// Stands in for the model when every backend has failed.
    #[must_use]
    pub fn last_resort(mut self, layer: LastResortLayer) -> Self {
        (self.rescue.last_resort, self.across.stands_in) = (Some(layer), true);
        self
    }
}

impl Client {
    /// A client whose useless replies are asked for again, and whose stuck histories are mended. One
    /// that was built with [`repair`](ClientLayer::repair) or [`unstick`](ClientLayer::unstick) stays as it is.
    #[must_use]
    pub fn rescuing(self) -> Self {
        if self.is_rescued {
            return self;
        }
        let layers = (
            ReplayLayer::new(),
            CheckLayer::new(),
            UnstickLayer::new(),
            CheckLayer::new().repairing("model"),
        );
        let client = self.clone();
        let inner = layers.layer(service_fn(move |request: Request<Replay>| client.send(request)));
        Self { inner, is_rescued: true, ..self }
    }
}

/// What goes around one backend, inside the fallback.
pub(super) fn around_backend(backend: &Backend, inner: HttpService) -> HttpService {
    let backend = Arc::new(backend.clone());
    HttpService::new(service_fn(move |request: Request<Replay>| {
        let Some(Orders { check, lowers_limit, events }) = request.extensions().get().cloned()
        else {
            return inner.clone().oneshot(request).left_future();
        };
        let check = check.map(|it| {
            it.repairing(Backend::clone(&backend)).events(events.clone().backend(backend.name()))
        });
        let inner = check.map_or_else(|| inner.clone(), |it| it.layer(inner.clone()));
        match lowers_limit {
            true => with_lower_limit(inner, request, events).boxed().right_future(),
            false => inner.oneshot(request).left_future(),
        }
    }))
}

impl Rescue {
    pub(super) fn mends(&self) -> bool {
        self.repairs || self.unstick.is_some()
    }

    /// Whether a call that the chain has failed may yet be answered, so that the chain must not count it.
    pub(super) fn has_last_word(&self) -> bool {
        self.mends() || self.loops.is_some() || self.last_resort.is_some()
    }

    /// What goes around the chain.
    pub(super) fn around(
        &self,
        chain: HttpService,
        effect: &EffectOf<Request<Replay>>,
        events: &Events,
    ) -> HttpService {
        let flagging = self.check.clone().events(events.clone());
        if !self.has_last_word() {
            return flagging.layer(chain);
        }
        let layers = (
            option_layer(self.last_resort.clone().map(|it| it.events(events.clone()))),
            flagging,
            option_layer(self.loops.clone().map(|it| it.events(events.clone()))),
            option_layer(self.unstick.clone().map(|it| it.events(events.clone()))),
        );
        let (chain, rescue, effect, events) =
            (layers.layer(chain), self.clone(), effect.clone(), events.clone());
        HttpService::new(service_fn(move |mut request: Request<Replay>| {
            let repairs = rescue.repairs && effect.get(&request) == Effect::Repeatable;
            let (check, lowers_limit) =
                (repairs.then(|| rescue.check.clone()), rescue.unstick.is_some());
            request.extensions_mut().insert(Orders { check, lowers_limit, events: events.clone() });
            let (start, events) = (Instant::now(), events.clone());
            chain.clone().oneshot(request).inspect(move |result| {
                let unanswered = Event::new(What::Unanswered).with_latency(start.elapsed());
                result
                    .as_ref()
                    .err()
                    .inspect(|failure| events.report(unanswered.with_failure(failure)));
            })
        }))
    }
}
