//! How requests reach a backend.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use http::{Request, Response};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt, service_fn};
use tower_belay_http::{Body, Replay, Reqwest};

pub(crate) type Transport = BoxCloneSyncService<Request<Replay>, Response<Body>, BoxError>;

/// hyper's own client costs each request least. Only reqwest can go through a corporate proxy.
pub(crate) fn new() -> anyhow::Result<Transport> {
    if ["HTTPS_PROXY", "https_proxy"]
        .iter()
        .any(|name| std::env::var_os(name).is_some_and(|it| !it.is_empty()))
    {
        return Ok(Transport::new(Reqwest::new()?.map_err(BoxError::from)));
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(Duration::from_secs(30)));
    let tls = HttpsConnectorBuilder::new()
        .with_provider_and_platform_verifier(rustls::crypto::aws_lc_rs::default_provider())?
        .https_or_http();
    let client = Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(tls.enable_all_versions().wrap_connector(tcp));
    // The layers clone their transport several times for each request, and this client is large.
    let client = Arc::new(client);
    let send = move |request| {
        client.request(request).map_ok(|it| it.map(Body::new)).map_err(BoxError::from)
    };
    Ok(Transport::new(service_fn(send)))
}
