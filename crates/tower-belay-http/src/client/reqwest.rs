//! reqwest as a transport below the layers, and as an interface above them.

use std::fmt;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use reqwest::{ClientBuilder, ResponseBuilderExt, redirect, retry};
use tower::Service;
use tower_belay::Failure;

use super::Client;
use crate::wire::{Body, Replay, errors};

/// reqwest as a transport. Its own retries are off, and its errors do not print the URL.
#[derive(Clone)]
pub struct Reqwest {
    client: reqwest::Client,
    may_redirect: bool,
}

/// reqwest's own prints the default headers, which can hold a key.
impl fmt::Debug for Reqwest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reqwest").finish_non_exhaustive()
    }
}

impl Reqwest {
    /// A client that follows no redirects, which could carry a key to another host.
    pub fn new() -> reqwest::Result<Self> {
        let reqwest = Self::from_builder(ClientBuilder::new().redirect(redirect::Policy::none()))?;
        Ok(Self { may_redirect: false, ..reqwest })
    }

    /// A client with your own settings, including reqwest's default of following redirects.
    ///
    /// Turn redirects off for requests with side effects: reqwest reports a failed connection after
    /// a redirect as it does one before, so a request that has run would read as not sent.
    pub fn from_builder(builder: ClientBuilder) -> reqwest::Result<Self> {
        builder.retry(retry::never()).build().map(|client| Self { client, may_redirect: true })
    }
}

impl Service<Request<Replay>> for Reqwest {
    type Response = Response<Body>;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Response<Body>, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Replay>) -> Self::Future {
        let client = self.client.clone();
        // reqwest can follow a 307 only with a body in one piece, and joining pieces is a copy.
        let request = request.map(|body| {
            let is_sized = http_body::Body::size_hint(&body).exact().is_some();
            let whole = (is_sized && (self.may_redirect || !body.is_edited()))
                .then(|| body.bytes().cloned());
            whole.flatten().map_or_else(|| reqwest::Body::wrap(body), Into::into)
        });
        Box::pin(async move {
            let request = request.try_into().map_err(errors::failure)?;
            let response = client.execute(request).await.map_err(errors::failure)?;
            Ok(Response::from(response).map(Body::new))
        })
    }
}

impl Client {
    /// Sends a request built with reqwest, and answers in kind.
    pub async fn execute(&self, request: reqwest::Request) -> Result<reqwest::Response, Failure> {
        let url = request.url().clone();
        let request = Request::<reqwest::Body>::try_from(request).map_err(errors::failure)?;
        let mut response = self.send(request).await?.map(reqwest::Body::wrap);
        if let Some(with_url) = Response::builder().url(url).extensions_mut() {
            response.extensions_mut().extend(std::mem::take(with_url));
        }
        Ok(response.into())
    }
}
