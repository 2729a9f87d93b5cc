//! A backend over TLS that offers HTTP/2, with the limits that nginx puts on a connection.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::body::Body;
use futures_util::{StreamExt, stream};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::TcpListener;
use tokio::sync::{Notify, watch};

use crate::*;

const TEXT: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"Oslo\"}}]}\n\n";

pub(crate) struct Tls {
    pub(crate) url: String,
    pub(crate) certificate: String,
    pub(crate) requests: Arc<AtomicUsize>,
    /// Each change silences the connections that are open.
    pub(crate) silence: watch::Sender<()>,
}

impl Tls {
    pub(crate) async fn start() -> Self {
        let made =
            rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).expect("a certificate");
        let key = rustls::pki_types::PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        let config = rustls::ServerConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        );
        let config =
            config.with_safe_default_protocol_versions().expect("versions").with_no_client_auth();
        let mut config =
            config.with_single_cert(vec![made.cert.der().clone()], key).expect("its key");
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let (acceptor, listener) = (
            tokio_rustls::TlsAcceptor::from(Arc::new(config)),
            TcpListener::bind("127.0.0.1:0").await.expect("a port"),
        );
        let url = format!("https://{}", listener.local_addr().expect("an address"));
        let this = Self {
            url,
            certificate: made.cert.pem(),
            requests: Arc::default(),
            silence: watch::Sender::new(()),
        };
        let (requests, silence) = (this.requests.clone(), this.silence.clone());
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                _ = socket.set_nodelay(true);
                tokio::spawn(converse(
                    acceptor.accept(socket),
                    requests.clone(),
                    silence.subscribe(),
                ));
            }
        });
        this
    }
}

async fn converse(
    handshake: tokio_rustls::Accept<TcpStream>,
    requests: Arc<AtomicUsize>,
    mut silence: watch::Receiver<()>,
) {
    let Ok(socket) = handshake.await else { return };
    let (own, has_had_enough) = (AtomicUsize::new(0), Notify::new());
    let service = hyper::service::service_fn(|request: http::Request<hyper::body::Incoming>| {
        requests.fetch_add(1, Relaxed);
        if own.fetch_add(1, Relaxed) == 9 {
            has_had_enough.notify_one();
        }
        answer(request)
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http2().max_concurrent_streams(16);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(socket), service));
    loop {
        tokio::select! {
            biased;
            _ = silence.changed() => std::future::pending().await,
            () = has_had_enough.notified() => connection.as_mut().graceful_shutdown(),
            _ = connection.as_mut() => return,
        }
    }
}

async fn answer(
    request: http::Request<hyper::body::Incoming>,
) -> Result<http::Response<Body>, Infallible> {
    let query = request.uri().query().unwrap_or_default().to_owned();
    _ = http_body_util::BodyExt::collect(request.into_body()).await;
    let events = http::Response::builder().header("content-type", "text/event-stream");
    let response = match &*query {
        "open" => events.body(Body::from_stream(
            stream::iter([Ok::<_, Infallible>(TEXT)]).chain(stream::pending()),
        )),
        "endless" => {
            events.body(Body::from_stream(stream::repeat(Ok::<_, Infallible>(TEXT.repeat(1_000)))))
        }
        _ => {
            tokio::time::sleep(ms(5)).await;
            http::Response::builder().body(Body::from("{}"))
        }
    };
    Ok(response.expect("valid"))
}
