//! Protects hyper-util's client and reqwest. Give it a plain `http` URL, or it simulates a host
//! that fails every other request.

use http::{HeaderValue, Request, header};
use hyper_util::rt::TokioExecutor;
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_belay_http::{Body, ClientLayer, Dialect, Report, Reqwest, Upstream};
use tower_belay_test::{Provider, Reply};
use tower_http::set_header::SetRequestHeaderLayer;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let found = Reply::status(200).body("found");
    let simulated =
        Provider::new([Reply::hang_up(), found.clone(), Reply::status(502), found]).await?;
    let url = std::env::args().nth(1).unwrap_or_else(|| simulated.url("/"));

    let hyper = ServiceBuilder::new()
        .layer(SetRequestHeaderLayer::overriding(
            header::USER_AGENT,
            HeaderValue::from_static("example"),
        ))
        .layer(ClientLayer::new(Upstream::new("web", Dialect::http())))
        .service(hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build_http());
    let response = hyper.oneshot(Request::get(&url).body(Body::default())?).await?;
    println!(
        "hyper-util: {} after {} attempts",
        response.status(),
        attempts(response.extensions())
    );

    let client = ClientLayer::new(Upstream::new("web", Dialect::http())).layer(Reqwest::new()?);
    let response = client.execute(reqwest::Client::new().get(&url).build()?).await?;
    println!("reqwest: {} after {} attempts", response.status(), attempts(response.extensions()));
    Ok(())
}

fn attempts(extensions: &http::Extensions) -> u32 {
    extensions.get::<Report>().map_or(0, |report| report.attempts())
}
