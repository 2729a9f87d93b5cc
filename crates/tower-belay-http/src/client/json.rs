use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::Request;
use http::header::CONTENT_TYPE;
use serde_json::Value;
use tower::Service;
use tower_belay::{Delivery, Failure, Kind, Outcome};

use super::Client;
use crate::wire::Body;

/// Posts JSON to one address, and answers with JSON. [`Client::json`] makes one.
#[derive(Clone)]
pub struct JsonClient {
    client: Client,
    address: Arc<str>,
}

impl Client {
    /// A service from JSON to JSON. `address` is a URL, or a path if each upstream has an endpoint:
    /// `client.json("/chat/completions")`.
    pub fn json(&self, address: &str) -> JsonClient {
        JsonClient { client: self.clone(), address: address.into() }
    }
}

impl JsonClient {
    /// Posts `body`.
    pub fn post(&self, body: &Value) -> BoxFuture<'static, Result<Outcome<Value>, Failure>> {
        let request = Request::post(&*self.address).header(CONTENT_TYPE, "application/json");
        let (request, client) = (request.body(Body::from(body.to_string())), self.client.clone());
        Box::pin(async move {
            let unsendable = Failure::new(Kind::InvalidRequest).with_delivery(Delivery::NotSent);
            let request = request.map_err(|error| unsendable.with_source(error))?;
            let (mut head, body) = client.send(request).await?.into_parts();
            let value: Value = serde_json::from_slice(&body.bytes().await?).map_err(|error| {
                Failure::new(Kind::Malformed)
                    .with_message("the response is not JSON")
                    .with_source(error)
            })?;
            Ok(match head.extensions.remove() {
                Some(provenance) => Outcome::new(value, provenance),
                None => value.into(),
            })
        })
    }
}

impl Service<Value> for JsonClient {
    type Response = Outcome<Value>;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Outcome<Value>, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, body: Value) -> Self::Future {
        self.post(&body)
    }
}

/// The address may hold a key.
impl std::fmt::Debug for JsonClient {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("JsonClient").finish_non_exhaustive()
    }
}
