//! The requests that were answered with a redirect, until their callers have fetched the results.

use std::sync::Mutex;
use std::time::Duration;

use hashlink::LruCache;
use http::{Method, Request, Response};
use tokio::time::Instant;

use super::identity::{Identity, Mark};
use crate::client::location::LeadsTo;
use crate::model::Owner;
use crate::wire::{Replay, lock};

/// Clients follow a redirect at once.
const FOLLOWED_WITHIN: Duration = Duration::from_mins(1);
const MOST_AWAITED: usize = 10_000;

/// Each is found by the run and the URL of the request that is to follow it.
pub(super) struct Redirected(Mutex<LruCache<Identity, (Instant, Identity)>>);

impl Default for Redirected {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MOST_AWAITED)))
    }
}

impl Redirected {
    pub(super) fn note<B>(&self, request: Identity, run: u64, reply: &Response<B>) {
        if let Some(url) = reply.extensions().get().filter(|_| reply.status().is_redirection()) {
            let next = fetch(request.owner.as_ref(), run, url);
            lock(&self.0).insert(next, (Instant::now(), request));
        }
    }

    /// The request whose result `request` fetches, if there is one.
    pub(super) fn take(&self, request: &Request<Replay>, run: u64) -> Option<Identity> {
        (request.method() == Method::GET).then_some(())?;
        let fetch = fetch(request.extensions().get(), run, &LeadsTo::of(request.uri()));
        let (since, earlier) = lock(&self.0).remove(&fetch)?;
        (since.elapsed() < FOLLOWED_WITHIN).then_some(earlier)
    }
}

fn fetch(owner: Option<&Owner>, run: u64, url: &LeadsTo) -> Identity {
    Identity::new(owner, &[&url.0]).with(&Mark::run(run))
}
