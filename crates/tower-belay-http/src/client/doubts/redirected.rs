//! The requests that were answered with a redirect, until their callers have fetched the results.

use std::sync::Mutex;
use std::time::Duration;

use hashlink::LruCache;
use http::header::LOCATION;
use http::{Method, Request, Response};
use tokio::time::Instant;

use super::identity::{Identity, Mark};
use crate::model::{Owner, run_of};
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
        let location = reply.headers().get(LOCATION).and_then(|it| it.to_str().ok());
        if let Some(url) = location.filter(|_| matches!(reply.status().as_u16(), 301..=303)) {
            let next = fetch(request.owner.as_ref(), run, url);
            lock(&self.0).insert(next, (Instant::now(), request));
        }
    }

    /// The request whose result `request` fetches, if there is one.
    pub(super) fn take(&self, request: &Request<Replay>) -> Option<Identity> {
        let run = run_of(request).filter(|_| request.method() == Method::GET)?;
        let fetch = fetch(request.extensions().get(), run, request.uri().path());
        let (since, earlier) = lock(&self.0).remove(&fetch)?;
        (since.elapsed() < FOLLOWED_WITHIN).then_some(earlier)
    }
}

/// A path's last segment is the same however a relative `url` is resolved.
fn fetch(owner: Option<&Owner>, run: u64, url: &str) -> Identity {
    let segment = url.split(['?', '#']).next().and_then(|path| path.rsplit('/').next());
    Identity::new(owner, &[segment.unwrap_or_default().as_bytes()]).with(&Mark::run(run))
}
