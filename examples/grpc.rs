//! A protected tonic server, and a protected client that falls back to it from a dead primary.

use tokio::net::TcpSocket;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::Layer;
use tower_belay::{Effect, Provenance};
use tower_belay_http::{GrpcLayer, ServerLayer, Upstream};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?;
    let spare = Channel::from_shared(format!("http://{}", incoming.local_addr()?))?.connect_lazy();
    let (_reporter, health) = tonic_health::server::health_reporter();
    let server = Server::builder().layer(ServerLayer::new("health")).add_service(health);
    tokio::spawn(server.serve_with_incoming(incoming));

    // A port that is bound but not listening refuses every connection.
    let dead = TcpSocket::new_v4()?;
    dead.bind("127.0.0.1:0".parse()?)?;
    let primary = Channel::from_shared(format!("http://{}", dead.local_addr()?))?.connect_lazy();

    let channel = GrpcLayer::new(Upstream::grpc("primary", Effect::Repeatable))
        .then(Upstream::grpc("spare", Effect::Repeatable), spare)
        .layer(primary);
    let mut client = HealthClient::new(channel);

    for _ in 0..3 {
        let response = client.check(HealthCheckRequest::default()).await?;
        if let Some(provenance) = response.extensions().get::<Provenance>() {
            println!("{:?}, from {}", response.get_ref().status(), provenance.source());
            provenance.passed_over().iter().for_each(|failure| println!("  passed over {failure}"));
        }
    }

    let unknown = HealthCheckRequest { service: "no.such.Service".into() };
    println!(
        "An unknown service: {:?}",
        client.check(unknown).await.map(drop).map_err(|it| it.code())
    );
    Ok(())
}
