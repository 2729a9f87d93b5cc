//! Sends a request whose idempotency key one backend may have acted on to that backend only. Any
//! other does not know the key, and would act again.

use std::future::ready;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{Either, OptionFuture};
use http::{Request, Response};
use tower::{ServiceExt, service_fn};
use tower_belay::{Delivery, Effect, EffectOf, Failure, Kind};

use super::holder::Holder;
use super::prepared::Prepared;
use crate::model::sent_keys::{KEY_LASTS, Place, place_of};
use crate::model::{StoredIds, records};
use crate::wire::idempotency::carries_key;
use crate::wire::{Body, HttpService, Replay, lock};

#[derive(Clone, Debug)]
pub(super) struct KeyHomes {
    effect: EffectOf<Request<Replay>>,
    ids: StoredIds,
    members: Vec<Holder>,
}

/// One call that has a key. It travels in the request's extensions.
struct KeyedCall {
    homes: Arc<KeyHomes>,
    /// One for each member.
    places: Vec<Place>,
    /// The member that it was last sent to.
    claimed: Mutex<Option<usize>>,
}

impl KeyHomes {
    pub(super) fn new(effect: EffectOf<Request<Replay>>, ids: StoredIds) -> Self {
        Self { effect, ids, members: Vec::new() }
    }

    pub(super) fn with(mut self, backend: &Prepared) -> Self {
        self.members.extend(backend.members.iter().map(|it| Holder::new(backend, it)));
        self
    }

    pub(super) fn around(&self, chain: HttpService) -> HttpService {
        if self.members.len() == 1 {
            return chain;
        }
        let homes = Arc::new(self.clone());
        HttpService::new(service_fn(move |request| match homes.call_of(&request) {
            Some(call) => Either::Left(Box::pin(call.send(chain.clone(), request))),
            None => Either::Right(chain.clone().oneshot(request)),
        }))
    }

    fn call_of(self: &Arc<Self>, request: &Request<Replay>) -> Option<Arc<KeyedCall>> {
        let effect = self.effect.get(request);
        let key = match &effect {
            Effect::Repeatable => return None,
            Effect::Keyed(key) => key.as_bytes(),
            _ => {
                let mut headers = request.headers().iter();
                headers.find(|(name, key)| carries_key(name) && !key.is_empty())?.1.as_bytes()
            }
        };
        let places = self.members.iter().map(|it| place_of(key, &it.member)).collect();
        Some(Arc::new(KeyedCall { homes: self.clone(), places, claimed: Mutex::default() }))
    }
}

impl KeyedCall {
    async fn send(
        self: Arc<Self>,
        chain: HttpService,
        mut request: Request<Replay>,
    ) -> Result<Response<Body>, Failure> {
        if let Some(home) = self.home().await {
            request.extensions_mut().get_or_insert_with(|| self.homes.members[home].clone());
        }
        request.extensions_mut().insert(self.clone());
        let result = chain.oneshot(request).await;
        if result.as_ref().is_err_and(|it| !it.is_in_doubt()) {
            self.withdraw().await;
        }
        result
    }

    /// While the records cannot be reached, only memory knows.
    async fn home(&self) -> Option<usize> {
        let ids = &self.homes.ids;
        if let Some(home) = ids.sent_keys.home(&self.places) {
            return Some(home);
        }
        let keys = self.places.iter().map(|it| records::key("key", *it)).collect();
        let home = ids.records.as_ref()?.get(keys).await.ok()?.iter().position(Option::is_some)?;
        // This counts the earlier process's call, so that a refusal now does not erase it.
        ids.sent_keys.claim(&self.places, home);
        Some(home)
    }

    async fn claim(&self, member: &str) -> Result<(), Failure> {
        let at = self.homes.members.iter().position(|it| *it.member == *member);
        let Some(at) = at.filter(|at| *lock(&self.claimed) != Some(*at)) else { return Ok(()) };
        // The layers move a call on only if it has had no effect.
        self.withdraw().await;
        if !self.homes.ids.sent_keys.claim(&self.places, at) {
            let why = "a request with the same idempotency key has gone to another backend";
            let busy = Failure::new(Kind::Overloaded).with_message(why).only_this_request();
            return Err(busy.with_delivery(Delivery::NotSent));
        }
        *lock(&self.claimed) = Some(at);
        self.record(at, KEY_LASTS).await;
        Ok(())
    }

    async fn withdraw(&self) {
        let at = lock(&self.claimed).take();
        if let Some(at) = at.filter(|at| self.homes.ids.sent_keys.withdraw(self.places[*at])) {
            self.record(at, Duration::ZERO).await;
        }
    }

    async fn record(&self, at: usize, lasts: Duration) {
        let key = records::key("key", self.places[at]);
        let writing = self.homes.ids.records.as_ref().map(|it| it.set(key, String::new(), lasts));
        OptionFuture::from(writing).await;
    }
}

/// Notes, before an attempt is sent, that `member` may come to have its key.
pub(super) fn before_sending(
    member: &Arc<str>,
    mut request: Request<Replay>,
) -> impl Future<Output = Result<Request<Replay>, Failure>> + Send + use<> {
    let Some(call) = request.extensions_mut().remove::<Arc<KeyedCall>>() else {
        return Either::Left(ready(Ok(request)));
    };
    let member = member.clone();
    Either::Right(Box::pin(async move { call.claim(&member).await.map(|()| request) }))
}
