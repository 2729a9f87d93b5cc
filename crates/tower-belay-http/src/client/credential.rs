//! A key that expires, and is asked for again once for all the requests that it has failed.

use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};
use tower::BoxError;
use tower_belay::{Delivery, Failure, Kind};

use crate::wire::lock;

type Fetch = Box<dyn Fn() -> BoxFuture<'static, Result<String, BoxError>> + Send + Sync>;

pub(super) struct Credential {
    pub(super) header: HeaderName,
    scheme: &'static str,
    fetch: Fetch,
    latest: Mutex<Option<Key>>,
    fetching: tokio::sync::Mutex<()>,
}

/// What one call of the function gave. If that failed, it is the key from before, or else the failure.
#[derive(Clone)]
pub(super) struct Key(Arc<Result<HeaderValue, Failure>>);

impl Key {
    pub(super) fn value(&self) -> Result<&HeaderValue, Failure> {
        self.0.as_ref().as_ref().map_err(Clone::clone)
    }
}

impl Credential {
    pub(super) fn new<F, E>(
        (header, scheme): (HeaderName, &'static str),
        fetch: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let fetch: Fetch = Box::new(move || {
            let key = fetch();
            Box::pin(async move { key.await.map_err(Into::into) })
        });
        Self { header, scheme, fetch, latest: Mutex::default(), fetching: Default::default() }
    }

    pub(super) fn latest(&self) -> Option<Key> {
        lock(&self.latest).clone()
    }

    pub(super) async fn get(&self) -> Key {
        match self.latest() {
            Some(key) if key.0.is_ok() => key,
            none_or_failed => self.after(none_or_failed.as_ref()).await,
        }
    }

    /// The key that follows `stale`. Only the first caller with that one calls the function.
    pub(super) async fn after(&self, stale: Option<&Key>) -> Key {
        let _alone = self.fetching.lock().await;
        if let Some(newer) =
            self.latest().filter(|it| !stale.is_some_and(|stale| Arc::ptr_eq(&stale.0, &it.0)))
        {
            return newer;
        }
        let value = (self.fetch)().await.and_then(|key| {
            let mut value = HeaderValue::try_from(format!("{}{}", self.scheme, key.trim()))?;
            value.set_sensitive(true);
            Ok(value)
        });
        let earlier = stale.and_then(|it| it.value().ok().cloned());
        let key = Key(Arc::new(value.or_else(|error| earlier.ok_or_else(|| unavailable(error)))));
        lock(&self.latest).insert(key).clone()
    }
}

fn unavailable(error: BoxError) -> Failure {
    let failure = Failure::new(Kind::Unreachable).with_message("its key could not be fetched");
    failure.with_source(error).with_delivery(Delivery::NotSent)
}

/// Sends the bearer token in the header called `name` instead.
pub(super) fn move_bearer(headers: &mut HeaderMap, name: &'static str) {
    let key = headers.get(AUTHORIZATION).and_then(|it| it.as_bytes().strip_prefix(b"Bearer "));
    if let Some(Ok(mut key)) = key.map(HeaderValue::from_bytes) {
        key.set_sensitive(true);
        headers.remove(AUTHORIZATION);
        headers.insert(name, key);
    }
}
