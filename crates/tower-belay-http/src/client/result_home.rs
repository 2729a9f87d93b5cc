//! Fetches what a backup has created from that backup. The primary may have another thing at the same path.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::TryFutureExt;
use hashlink::LruCache;
use http::{Request, Response};
use tokio::time::Instant;
use tower::{ServiceExt, service_fn};
use tower_belay::Provenance;

use super::holder::Holder;
use super::location::LeadsTo;
use super::prepared::Prepared;
use crate::wire::{Body, HttpService, Replay, lock};

/// Long enough to poll most jobs to their end.
const REMEMBERED_FOR: Duration = Duration::from_hours(1);
const MOST_RESULTS: usize = 10_000;

/// The members of a chain's backups.
#[derive(Clone, Debug, Default)]
pub(super) struct Backups(Vec<Holder>);

struct ResultHomes {
    backups: Backups,
    results: Mutex<LruCache<LeadsTo, (Instant, Holder)>>,
}

impl Backups {
    pub(super) fn with(mut self, backup: &Prepared) -> Self {
        self.0.extend(backup.members.iter().map(|it| Holder::new(backup, it)));
        self
    }

    pub(super) fn around(&self, chain: HttpService) -> HttpService {
        if self.0.is_empty() {
            return chain;
        }
        let results = Mutex::new(LruCache::new(MOST_RESULTS));
        let homes = Arc::new(ResultHomes { backups: self.clone(), results });
        HttpService::new(service_fn(move |mut request: Request<Replay>| {
            let home = homes.find(&request);
            let may_create = home.is_some() || !request.method().is_safe();
            home.map(|it| request.extensions_mut().insert(it));
            let homes = may_create.then(|| homes.clone());
            chain
                .clone()
                .oneshot(request)
                .inspect_ok(|reply| homes.into_iter().for_each(|it| it.note(reply)))
        }))
    }
}

impl ResultHomes {
    fn find(&self, request: &Request<Replay>) -> Option<Holder> {
        let asked = request.method().is_safe().then(|| LeadsTo::of(request.uri()))?;
        let results = lock(&self.results);
        let (_, home) = results.peek(&asked).filter(|it| it.0.elapsed() < REMEMBERED_FOR)?;
        Some(home.clone())
    }

    fn note(&self, reply: &Response<Body>) {
        let Some(result) = reply.extensions().get::<LeadsTo>() else { return };
        let source = reply.extensions().get().map(Provenance::source);
        let backup = self.backups.0.iter().find(|it| Some(&*it.member) == source);
        match backup {
            Some(home) => {
                lock(&self.results).insert(result.clone(), (Instant::now(), home.clone()))
            }
            None => lock(&self.results).remove(result),
        };
    }
}
