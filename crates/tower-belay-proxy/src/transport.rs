//! How requests reach a backend.

use futures_util::{FutureExt, TryFutureExt};
use http::{Request, Response, Uri};
use hyper_rustls::{ConfigBuilderExt, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::ClientConfig;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt, service_fn};
use tower_belay::Failure;
use tower_belay_http::{Body, ConnectionSettings, Connections, Replay, Reqwest};

pub(crate) type Transport = BoxCloneSyncService<Request<Replay>, Response<Body>, Failure>;

/// hyper's own client costs each request least. Only reqwest can go through a corporate proxy.
pub(crate) fn new() -> anyhow::Result<Transport> {
    if ["HTTPS_PROXY", "https_proxy"]
        .iter()
        .any(|name| std::env::var_os(name).is_some_and(|it| !it.is_empty()))
    {
        return Ok(Transport::new(Reqwest::new()?));
    }
    let tls =
        ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .try_with_platform_verifier()?
            .with_no_client_auth();
    let make = move |settings: ConnectionSettings| {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(settings.tcp_keepalive));
        // This shares the time among a host's addresses. The timeout below covers TLS too.
        tcp.set_connect_timeout(Some(settings.connect_timeout));
        let https = HttpsConnectorBuilder::new()
            .with_tls_config(tls.clone())
            .https_or_http()
            .enable_http1();
        let https = https.wrap_connector(tcp);
        let connect = service_fn(move |uri: Uri| {
            let connecting =
                tokio::time::timeout(settings.connect_timeout, https.clone().oneshot(uri));
            connecting.map(|result| result?).boxed()
        });
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(settings.idle_timeout)
            .pool_max_idle_per_host(settings.max_idle)
            .build(connect);
        anyhow::Ok(move |request| {
            client.request(request).map_ok(|it| it.map(Body::new)).map_err(BoxError::from).boxed()
        })
    };
    Ok(Transport::new(Connections::new(make)?))
}
