use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::header::CONTENT_TYPE;
use http::{Extensions, Request, Response};
use serde::Serialize;
use serde_json::Value;
use tower::{BoxError, Service};
use tower_belay::{Delivery, Failure, Kind, Outcome, Provenance};

use super::Client;
use super::pieces::{self, Pieces};
use crate::Report;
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
        let response = self.send(Ok(body.to_string().into()));
        Box::pin(async move {
            let (mut head, body) = response.await?.into_parts();
            let value: Value = serde_json::from_slice(&body.bytes().await?).map_err(|error| {
                Failure::new(Kind::Malformed)
                    .with_message("the response is not JSON")
                    .with_source(error)
            })?;
            Ok(Outcome::new(value, take_label(&mut head.extensions)))
        })
    }

    /// Posts a request to a model, and gives its reply as typed [pieces](crate::Piece). They come as
    /// they are written if `body` has `"stream": true`.
    pub fn stream(
        &self,
        body: &impl Serialize,
    ) -> BoxFuture<'static, Result<Outcome<Pieces>, Failure>> {
        let response = self.send(serde_json::to_vec(body));
        Box::pin(async move {
            let mut response = response.await?;
            let label = take_label(response.extensions_mut());
            Ok(Outcome::new(pieces::of(response), label))
        })
    }

    fn send(
        &self,
        body: serde_json::Result<Vec<u8>>,
    ) -> impl Future<Output = Result<Response<Body>, Failure>> + use<> {
        let request = Request::post(&*self.address).header(CONTENT_TYPE, "application/json");
        let request = body.map_err(BoxError::from).and_then(|it| Ok(request.body(Body::from(it))?));
        let client = self.client.clone();
        async move {
            let unsendable = Failure::new(Kind::InvalidRequest).with_delivery(Delivery::NotSent);
            client.send(request.map_err(|error| unsendable.with_source(error))?).await
        }
    }
}

/// The caller sees no [`Report`], and has not asked for the limit that a budget sets.
fn take_label(extensions: &mut Extensions) -> Provenance {
    let label = extensions.remove().unwrap_or_else(|| Outcome::from(()).provenance);
    let cut = extensions.get().copied().and_then(Report::cut_by_budget);
    cut.into_iter().fold(label, Provenance::with_flaw)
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
