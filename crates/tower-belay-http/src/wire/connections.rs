//! Keeps one connection's trouble from other requests.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Request, Response};
use tokio::time::Instant;
use tower::{BoxError, Service};
use tower_belay::{Attempt, Delivery, Failure};

use super::{Body, Replay, errors, lock};

/// A request that is given up sooner says nothing against its connection.
const SUSPICIOUS_SILENCE: Duration = Duration::from_millis(500);

/// What a client should be built with. Both [`Reqwest::new`](crate::Reqwest::new) and the proxy use these.
///
/// The client should speak only HTTP/1.1. Over HTTP/2, all requests to a host share one connection,
/// and so they share its silence, its limit on streams and its window.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ConnectionSettings {
    /// For TCP and TLS together. The official SDKs allow as much.
    pub connect_timeout: Duration,
    /// How long a connection is quiet before TCP probes it.
    pub tcp_keepalive: Duration,
    /// How long an idle connection is kept. Load balancers often close one after a minute.
    pub idle_timeout: Duration,
    /// How many idle connections are kept for each host.
    pub max_idle: usize,
}

impl Default for ConnectionSettings {
    fn default() -> Self {
        Self {
            connect_timeout: Duration::from_secs(5),
            tcp_keepalive: Duration::from_secs(30),
            idle_timeout: Duration::from_secs(50),
            max_idle: usize::MAX,
        }
    }
}

/// A transport that drops its idle connections when one has broken or gone silent.
///
/// Whatever killed that one, such as a restart or a router that forgot it, has probably killed the
/// others. So a retry gets a new connection, and so does a rival. Clones share the connections.
#[derive(Clone)]
pub struct Connections(Arc<Shared>);

type Sending = BoxFuture<'static, Result<Response<Body>, BoxError>>;
type Client = Arc<dyn Fn(Request<Replay>) -> Sending + Send + Sync>;

struct Shared {
    make: Box<dyn Fn(ConnectionSettings) -> Option<Client> + Send + Sync>,
    pooled: Mutex<Client>,
    /// It keeps no connection.
    unpooled: Mutex<Option<Client>>,
}

impl Connections {
    /// `make` builds a client, as a function that sends a request. It is called for each new pool.
    pub fn new<C, E>(
        make: impl Fn(ConnectionSettings) -> Result<C, E> + Send + Sync + 'static,
    ) -> Result<Self, E>
    where
        C: Fn(Request<Replay>) -> BoxFuture<'static, Result<Response<Body>, BoxError>>
            + Send
            + Sync
            + 'static,
    {
        let pooled = Mutex::new(Arc::new(make(ConnectionSettings::default())?) as Client);
        let make = Box::new(move |settings| Some(Arc::new(make(settings).ok()?) as Client));
        Ok(Self(Arc::new(Shared { make, pooled, unpooled: Mutex::default() })))
    }
}

impl Shared {
    fn client(&self) -> Client {
        let unpooled = Attempt::current().is_rival().then(|| {
            let (mut client, settings) =
                (lock(&self.unpooled), ConnectionSettings { max_idle: 0, ..Default::default() });
            *client = client.take().or_else(|| (self.make)(settings));
            client.clone()
        });
        unpooled.flatten().unwrap_or_else(|| lock(&self.pooled).clone())
    }

    /// Of the requests that fail together, only the first replaces their client.
    fn replace(&self, suspect: &Client) {
        let mut pooled = lock(&self.pooled);
        if Arc::ptr_eq(&pooled, suspect)
            && let Some(client) = (self.make)(ConnectionSettings::default())
        {
            *pooled = client;
        }
    }
}

/// A request that has no response yet.
struct Unanswered {
    connections: Arc<Shared>,
    client: Client,
    sent: Instant,
    was_broken: Option<bool>,
}

impl Drop for Unanswered {
    fn drop(&mut self) {
        if self.was_broken.unwrap_or_else(|| self.sent.elapsed() >= SUSPICIOUS_SILENCE) {
            self.connections.replace(&self.client);
        }
    }
}

impl Service<Request<Replay>> for Connections {
    type Response = Response<Body>;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Response<Body>, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Replay>) -> Self::Future {
        let (connections, client) = (self.0.clone(), self.0.client());
        let sending = client(request);
        let unanswered = Unanswered { connections, client, sent: Instant::now(), was_broken: None };
        Box::pin(async move {
            let (result, mut unanswered) = (sending.await.map_err(errors::failure), unanswered);
            unanswered.was_broken =
                Some(result.as_ref().is_err_and(|it| it.delivery() != Delivery::NotSent));
            result
        })
    }
}

impl fmt::Debug for Connections {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connections").finish_non_exhaustive()
    }
}
