//! reqwest as a transport below the layers, and as an interface above them.

use std::fmt;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use reqwest::{ClientBuilder, ResponseBuilderExt, Url, redirect, retry};
use tower::Service;
use tower_belay::Failure;

use super::Client;
use crate::wire::{Body, Replay, errors};

/// reqwest as a transport. Its errors do not print the URL.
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
        Self::without_redirects(ClientBuilder::new())
    }

    /// The same, with your own settings. reqwest's own retries are turned off.
    pub fn without_redirects(builder: ClientBuilder) -> reqwest::Result<Self> {
        let reqwest = Self::from_builder(builder.redirect(redirect::Policy::none()))?;
        Ok(Self { may_redirect: false, ..reqwest })
    }

    /// A client with your own settings, including reqwest's default of following redirects. Its
    /// own retries are turned off.
    ///
    /// reqwest reports a failed connection after a redirect as it does one before. So a request with
    /// a side effect is left in doubt when this client cannot connect, and is not sent again.
    pub fn from_builder(builder: ClientBuilder) -> reqwest::Result<Self> {
        builder.retry(retry::never()).build().map(|client| Self { client, may_redirect: true })
    }
}

/// Sends through a client that you already have, with its default headers, cookies and proxies.
///
/// What [`from_builder`](Reqwest::from_builder) says about redirects holds here too. Give a backup
/// a transport of its own, or it gets those headers as well.
impl From<reqwest::Client> for Reqwest {
    fn from(client: reqwest::Client) -> Self {
        Self { client, may_redirect: true }
    }
}

/// reqwest can follow a 307 only with a body in one piece, and joining pieces is a copy.
pub(super) fn to_reqwest(
    request: Request<Replay>,
    may_redirect: bool,
) -> Result<reqwest::Request, Failure> {
    let request = request.map(|body| {
        let is_sized = http_body::Body::size_hint(&body).exact().is_some();
        let whole =
            (is_sized && (may_redirect || !body.is_edited())).then(|| body.bytes().cloned());
        whole.flatten().map_or_else(|| reqwest::Body::wrap(body), Into::into)
    });
    request.try_into().map_err(errors::failure)
}

/// `asked` is where the request was sent.
pub(super) fn from_reqwest(response: reqwest::Response, asked: &Url) -> Response<Body> {
    let place = |url: &Url| (url.origin(), url.path().to_owned(), url.query().map(str::to_owned));
    let redirected = (place(response.url()) != place(asked)).then_some(errors::Redirected);
    let mut response = Response::from(response).map(Body::new);
    redirected.map(|it| response.extensions_mut().insert(it));
    response
}

pub(super) fn to_reqwest_response(response: Response<Body>, url: Url) -> reqwest::Response {
    let mut response = response.map(reqwest::Body::wrap);
    if let Some(with_url) = Response::builder().url(url).extensions_mut() {
        response.extensions_mut().extend(std::mem::take(with_url));
    }
    response.into()
}

impl Service<Request<Replay>> for Reqwest {
    type Response = Response<Body>;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Response<Body>, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Replay>) -> Self::Future {
        let Self { client, may_redirect } = self.clone();
        let request = to_reqwest(request, may_redirect);
        Box::pin(async move {
            let request = request?;
            if !may_redirect {
                let response = client.execute(request).await.map_err(errors::of_first_hop)?;
                return Ok(Response::from(response).map(Body::new));
            }
            let url = request.url().clone();
            Ok(from_reqwest(client.execute(request).await.map_err(errors::failure)?, &url))
        })
    }
}

impl Client {
    /// Sends a request built with reqwest, and answers in kind.
    pub async fn execute(&self, request: reqwest::Request) -> Result<reqwest::Response, Failure> {
        let url = request.url().clone();
        let request = Request::<reqwest::Body>::try_from(request).map_err(errors::failure)?;
        Ok(to_reqwest_response(self.send(request).await?, url))
    }
}
