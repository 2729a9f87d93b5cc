//! Sends a request whose idempotency key one backend may have acted on to that backend only. Any
//! other does not know the key, and would act again.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, OptionFuture};
use http::{Request, Response};
use tower::{Service, ServiceExt, service_fn};
use tower_belay::{Delivery, Effect, EffectOf, Failure, Kind, Stop};

use super::Upstream;
use super::holder::Holder;
use super::prepared::Prepared;
use crate::model::StoredIds;
use crate::model::records::{self, Record, in_background};
use crate::model::sent_keys::{KEY_LASTS, Key, Site};
use crate::wire::idempotency::any_key;
use crate::wire::{Body, HttpService, Replay, lock};

#[derive(Clone, Debug)]
pub(super) struct KeyHomes {
    /// Tells this client's keys from those of others that share its `ids`.
    pub(super) scope: Arc<str>,
    effect: EffectOf<Request<Replay>>,
    ids: StoredIds,
    members: Vec<(Arc<Site>, Holder)>,
}

/// One call that has a key. It travels in the request's extensions.
struct KeyedCall {
    homes: Arc<KeyHomes>,
    key: Key,
    /// The member that it was last sent to.
    claimed: Mutex<Option<usize>>,
    /// It is above zero while an attempt is in flight, and once one may have run.
    exposures: AtomicU32,
}

impl KeyHomes {
    pub(super) fn new(primary: &Upstream) -> Self {
        Self {
            scope: primary.backend.name().into(),
            effect: primary.effect.clone(),
            ids: primary.ids.clone(),
            members: Vec::new(),
        }
    }

    pub(super) fn with(mut self, backend: &Prepared) -> Self {
        for member in &backend.members {
            let endpoint = member.endpoint.as_ref();
            let site = Site {
                name: member.name.to_string(),
                url: endpoint.map(|it| it.url_digest()),
                account: endpoint.and_then(|it| it.account()),
            };
            self.members.push((Arc::new(site), Holder::new(backend, member)));
        }
        self
    }

    pub(super) fn around(
        &self,
        chain: HttpService,
    ) -> impl Service<Request<Replay>, Response = Response<Body>, Error = Failure, Future: Send>
    + Clone
    + use<> {
        let homes = Arc::new(self.clone());
        service_fn(move |request| match homes.call_of(&request) {
            Some(call) => Either::Left(Box::pin(call.send(chain.clone(), request))),
            None => Either::Right(chain.clone().oneshot(request)),
        })
    }

    /// The member that knows `home`'s keys.
    fn position_of(&self, home: &Site) -> Option<usize> {
        home.among(self.members.iter().map(|(site, _)| &**site))
    }

    fn call_of(self: &Arc<Self>, request: &Request<Replay>) -> Option<Arc<KeyedCall>> {
        let effect = self.effect.get(request);
        let key = match &effect {
            Effect::Repeatable => return None,
            Effect::Keyed(key) => key.as_bytes(),
            _ => any_key(request.headers())?.as_bytes(),
        };
        let key = records::digest(&[&self.scope.len().to_be_bytes(), self.scope.as_bytes(), key]);
        Some(Arc::new(KeyedCall {
            homes: self.clone(),
            key,
            claimed: Mutex::default(),
            exposures: 0.into(),
        }))
    }
}

impl KeyedCall {
    async fn send(
        self: Arc<Self>,
        chain: HttpService,
        mut request: Request<Replay>,
    ) -> Result<Response<Body>, Failure> {
        let home = self.home().await;
        if let Some(home) = &home {
            let at = self.homes.position_of(home).ok_or_else(|| out_of_reach(home))?;
            request.extensions_mut().get_or_insert_with(|| self.homes.members[at].1.clone());
        }
        request.extensions_mut().insert(self.clone());
        match chain.oneshot(request).await {
            Err(failure) if !failure.is_in_doubt() => {
                self.withdraw().await;
                // "Not sent" would hide the earlier request. A backend's own refusal is passed on.
                let is_unsettled = home.is_some() && failure.delivery() == Delivery::NotSent;
                Err(if is_unsettled { failure.with_stop(Stop::OutcomeUnknown) } else { failure })
            }
            result => {
                self.exposures.fetch_add(1, Relaxed);
                result
            }
        }
    }

    async fn home(&self) -> Option<Arc<Site>> {
        let ids = &self.homes.ids;
        if let Some(home) = ids.sent_keys.home(self.key) {
            return Some(home);
        }
        let home = Arc::new(Site::from_text(&self.record().read().await?)?);
        // This counts the other process's call, so that a refusal now does not erase it.
        ids.sent_keys.claim(self.key, &home, |it| *it == *home);
        Some(home)
    }

    async fn claim(&self, member: &str) -> Result<(), Failure> {
        let homes = &self.homes;
        let at = homes.members.iter().position(|(site, _)| site.name == member);
        let Some(at) = at.filter(|at| *lock(&self.claimed) != Some(*at)) else { return Ok(()) };
        // The layers move a call on only if it has had no effect.
        self.withdraw().await;
        let (site, _) = &homes.members[at];
        if !homes.ids.sent_keys.claim(self.key, site, |home| homes.position_of(home) == Some(at)) {
            let why = "a request with the same idempotency key has gone to another backend";
            let busy = Failure::new(Kind::Overloaded).with_message(why).only_this_request();
            return Err(busy.with_delivery(Delivery::NotSent));
        }
        *lock(&self.claimed) = Some(at);
        self.record().write(site.to_text(), KEY_LASTS).await;
        Ok(())
    }

    fn withdraw(&self) -> OptionFuture<BoxFuture<'static, ()>> {
        let had_claim = lock(&self.claimed).take().is_some();
        let was_last = had_claim && self.homes.ids.sent_keys.withdraw(self.key);
        was_last.then(|| self.record().erase()).into()
    }

    fn record(&self) -> Record {
        Record::new(self.homes.ids.records.as_ref(), "key", self.key)
    }
}

impl Drop for KeyedCall {
    /// Its caller may leave between attempts, none of which has run.
    fn drop(&mut self) {
        if *self.exposures.get_mut() == 0 {
            in_background(self.withdraw().boxed());
        }
    }
}

fn out_of_reach(home: &Site) -> Failure {
    let why = format!(
        "{} may have acted on this idempotency key, and is no longer a backend, so the request was not sent",
        home.name
    );
    Failure::new(Kind::Unreachable).with_message(why).with_stop(Stop::OutcomeUnknown)
}

/// Notes, before each attempt is sent, that `member` may come to have its key.
#[derive(Clone)]
pub(super) struct Claiming<S> {
    pub(super) inner: S,
    pub(super) member: Arc<str>,
}

impl<S> Service<Request<Replay>> for Claiming<S>
where
    S: Service<Request<Replay>, Response = Response<Body>, Error = Failure, Future: Send>,
    S: Clone + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Failure;
    type Future = Either<S::Future, BoxFuture<'static, Result<Response<Body>, Failure>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<Replay>) -> Self::Future {
        let Some(call) = request.extensions_mut().remove::<Arc<KeyedCall>>() else {
            return Either::Left(self.inner.call(request));
        };
        let clone = self.clone();
        let mut ready = std::mem::replace(self, clone);
        Either::Right(Box::pin(async move {
            call.claim(&ready.member).await?;
            call.exposures.fetch_add(1, Relaxed);
            let result = ready.inner.call(request).await;
            if result.as_ref().is_err_and(|it| it.delivery() != Delivery::PossiblyExecuted) {
                call.exposures.fetch_sub(1, Relaxed);
            }
            result
        }))
    }
}
