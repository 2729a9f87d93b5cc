//! Puts TLS in front of a plain server.

use std::sync::Arc;

use rustls::pki_types::PrivateKeyDer;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tower_belay_test::Provider;

pub(crate) struct Tls {
    pub(crate) certificate: String,
    acceptor: TlsAcceptor,
}

impl Tls {
    pub(crate) fn new() -> anyhow::Result<Self> {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
        let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let config = rustls::ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![made.cert.der().clone()], key)?;
        Ok(Self { certificate: made.cert.pem(), acceptor: Arc::new(config).into() })
    }

    /// The `https` URL of `server`.
    pub(crate) async fn before(&self, server: &Provider) -> anyhow::Result<String> {
        let (listener, acceptor) = (TcpListener::bind("127.0.0.1:0").await?, self.acceptor.clone());
        let (url, address) =
            (format!("https://{}", listener.local_addr()?), server.url("").replace("http://", ""));
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                _ = socket.set_nodelay(true);
                let (handshake, plain) =
                    (acceptor.accept(socket), TcpStream::connect(address.clone()));
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(&mut handshake.await?, &mut plain.await?).await
                });
            }
        });
        Ok(url)
    }
}
