//! An axum service whose handlers call a flaky backend, with metrics and a status page.
//!
//! `cargo run --example axum_server [ADDRESS]`, then `curl -i 127.0.0.1:3000/weather/Bergen`.

use std::time::Duration;

use axum::Router;
use axum::extract::{Path, State};
use axum::routing::get;
use bytes::Bytes;
use tower::{Layer, ServiceExt};
use tower_belay::budget::Budgeted;
use tower_belay::{Budget, BudgetLayer, Failure, Kind, Run};
use tower_belay_http::{
    Body, Client, ClientLayer, Dialect, Endpoint, Error, Reqwest, ServerLayer, Upstream,
};
use tower_belay_monitor::Monitor;
use tower_belay_test::{Faults, Provider, Reply};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().init();
    let monitor = Monitor::builder().prometheus().start()?;
    let today = Budget::builder().max_calls(10_000).build()?;
    monitor.watch("today", &today);

    let (live, almanac, http) =
        (simulated_backend().await?, simulated_almanac().await?, Reqwest::new()?);
    let upstream = |name, host: &Provider| {
        let upstream = Upstream::new(name, Dialect::http()).events(monitor.events("forecast"));
        anyhow::Ok(upstream.endpoint(Endpoint::new(&host.url("/"))?))
    };
    let client = ClientLayer::new(upstream("live", &live)?)
        .then(upstream("almanac", &almanac)?, http.clone());

    let limits = Run::builder().max_time(Duration::from_secs(10)).within(&today);
    let app = Router::new()
        .route("/weather/{city}", get(weather))
        .layer(ServerLayer::new("api").run(limits)?.events(monitor.events("api")))
        .merge(monitor.router())
        .with_state(BudgetLayer::new().layer(client.layer(http)));

    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("Try http://{}/weather/Bergen, and then /status or /metrics.", listener.local_addr()?);
    println!(
        "The backend is simulated: one call in five fails, and all do from 20 s to 60 s after the first."
    );
    Ok(axum::serve(listener, app).await?)
}

async fn weather(
    State(client): State<Budgeted<Client>>,
    Path(city): Path<String>,
) -> Result<Bytes, Error> {
    let query =
        url::form_urlencoded::Serializer::new(String::new()).append_pair("city", &city).finish();
    let request = http::Request::get(format!("/forecast?{query}")).body(Body::default());
    let request = request.map_err(|error| Failure::new(Kind::InvalidRequest).with_source(error))?;
    Ok(client.oneshot(request).await?.into_body().bytes().await?)
}

async fn simulated_backend() -> std::io::Result<Provider> {
    let faults = Faults::seeded(1)
        .sometimes(0.2, Reply::status(502))
        .during(Duration::from_secs(20)..Duration::from_secs(60), Reply::status(503));
    Provider::faulty(faults, |_| Reply::status(200).body("Rain.\n")).await
}

async fn simulated_almanac() -> std::io::Result<Provider> {
    Provider::new([Reply::status(200).body("It usually rains.\n")]).await
}
