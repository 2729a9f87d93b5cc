//! Behaviour over real loopback sockets.

mod adapters;
mod axum_server;
mod background;
mod budgets;
mod clients;
mod connections;
mod credentials;
mod first_use;
mod grpc;
mod handlers;
mod limits;
mod models;
mod nightly_batch;
mod openai_sdk;
mod pools;
mod redirects;
mod responses;
mod resuming;
mod streams;
mod support_agent;
mod tools;
mod translation;
mod usage;

use std::time::Duration;

use http::{Request, Response};
use tower::Layer;
use tower_belay::retry::Backoff;
use tower_belay::{Failure, Provenance, RetryPolicy};
use tower_belay_http::{
    Body, Client, ClientLayer, Dialect, Endpoint, HttpStack, Reqwest, Upstream,
};
use tower_belay_test::{Provider, Reply};

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// The default retries, without their seconds of waiting.
fn quick_retries() -> RetryPolicy {
    let backoff = Backoff::exponential(ms(1), ms(2));
    RetryPolicy::builder().backoff(backoff).build().expect("valid")
}

fn quick(stack: HttpStack) -> HttpStack {
    stack.retry(quick_retries())
}

/// A breaker that counts attempts and needs no time to pass, so that real sockets can trip it.
fn classic(stack: HttpStack) -> HttpStack {
    stack.breaker(tower_belay::BreakerPolicy::default())
}

async fn provider(replies: impl IntoIterator<Item = Reply>) -> Provider {
    Provider::new(replies).await.expect("a free port")
}

fn endpoint(provider: &Provider) -> Endpoint {
    Endpoint::new(&provider.url("/v1")).expect("a valid URL")
}

fn model(name: &str, provider: &Provider) -> Upstream {
    Upstream::new(name, Dialect::openai()).endpoint(endpoint(provider).model(name)).stack(quick)
}

fn web() -> Upstream {
    Upstream::new("web", Dialect::http()).stack(quick)
}

/// A client that tries `upstreams` in order.
fn chain(upstreams: impl IntoIterator<Item = Upstream>) -> Client {
    let (mut upstreams, http) = (upstreams.into_iter(), Reqwest::new().expect("a client"));
    let primary = ClientLayer::new(upstreams.next().expect("a primary"));
    upstreams.fold(primary, |layer, backup| layer.then(backup, http.clone())).layer(http)
}

fn get(url: &str) -> Request<Body> {
    Request::get(url).body(Body::default()).expect("a valid request")
}

fn post(url: &str, body: impl Into<Body>) -> Request<Body> {
    Request::post(url).body(body.into()).expect("a valid request")
}

fn chat(stream: bool) -> Request<Body> {
    post("/v1/chat/completions", format!(r#"{{"model":"any","stream":{stream},"max_tokens":100}}"#))
}

fn source(response: &Response<Body>) -> &str {
    response.extensions().get::<Provenance>().expect("provenance").source()
}

async fn text(response: Response<Body>) -> Result<String, Failure> {
    Ok(String::from_utf8_lossy(&response.into_body().bytes().await?).into_owned())
}

/// Waits for the other end of a socket to notice something.
async fn eventually(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(ms(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(20), wait).await.expect("it never happened");
}

/// A URL that refuses connections for as long as the socket lives: it is bound, and not listening.
fn refusing() -> (tokio::net::TcpSocket, String) {
    let socket = tokio::net::TcpSocket::new_v4().expect("a socket");
    socket.bind(([127, 0, 0, 1], 0).into()).expect("a free port");
    let url = format!("http://{}", socket.local_addr().expect("an address"));
    (socket, url)
}

/// A cache that has an answer to everything.
struct Remembers;

impl tower_belay::fallback::Memory<Request<tower_belay_http::Replay>, Response<Body>>
    for Remembers
{
    fn keep(&self, _: &Request<tower_belay_http::Replay>, _: &Response<Body>) {}

    fn recall(&self, _: &Request<tower_belay_http::Replay>) -> Option<(Response<Body>, Duration)> {
        Some((Response::default(), Duration::ZERO))
    }
}
