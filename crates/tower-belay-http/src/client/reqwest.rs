//! reqwest as a transport below the layers, and as an interface above them.

use std::fmt;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use http::{Request, Response};
use reqwest::{ClientBuilder, ResponseBuilderExt, Url, redirect, retry};
use tower::Service;
use tower_belay::Failure;

use super::Client;
use crate::wire::{Body, ConnectionSettings, Connections, Replay, errors};

/// reqwest as a transport. Its errors do not print the URL.
#[derive(Clone)]
pub struct Reqwest(Source);

#[derive(Clone)]
enum Source {
    Own(Connections),
    Given { client: reqwest::Client, may_redirect: bool },
}

/// reqwest's own prints the default headers, which can hold a key.
impl fmt::Debug for Reqwest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reqwest").finish_non_exhaustive()
    }
}

impl Reqwest {
    /// A client that follows no redirects, which could carry a key to another host. It has the
    /// [settings](ConnectionSettings) and the care for [connections](Connections) that the proxy has.
    pub fn new() -> reqwest::Result<Self> {
        let make = |settings| {
            let client = configured(settings)
                .redirect(redirect::Policy::none())
                .retry(retry::never())
                .build()?;
            Ok(move |request| send(client.clone(), request, false).err_into().boxed())
        };
        Connections::new(make).map(Source::Own).map(Self)
    }

    /// The settings of [`new`](Self::new), for you to add to.
    pub fn builder() -> ClientBuilder {
        configured(ConnectionSettings::default())
    }

    /// A client with your own settings, which follows no redirects. reqwest's own retries are turned off.
    pub fn without_redirects(builder: ClientBuilder) -> reqwest::Result<Self> {
        let client = builder.redirect(redirect::Policy::none()).retry(retry::never()).build()?;
        Ok(Self(Source::Given { client, may_redirect: false }))
    }

    /// A client with your own settings, including reqwest's default of following redirects. Its
    /// own retries are turned off.
    ///
    /// reqwest reports a failed connection after a redirect as it does one before. So a request with
    /// a side effect is left in doubt when this client cannot connect, and is not sent again.
    pub fn from_builder(builder: ClientBuilder) -> reqwest::Result<Self> {
        builder.retry(retry::never()).build().map(Self::from)
    }
}

fn configured(settings: ConnectionSettings) -> ClientBuilder {
    ClientBuilder::new()
        .http1_only()
        .connect_timeout(settings.connect_timeout)
        .tcp_keepalive(settings.tcp_keepalive)
        .pool_idle_timeout(settings.idle_timeout)
        .pool_max_idle_per_host(settings.max_idle)
}

async fn send(
    client: reqwest::Client,
    request: Request<Replay>,
    may_redirect: bool,
) -> Result<Response<Body>, Failure> {
    let request = to_reqwest(request, may_redirect)?;
    if !may_redirect {
        let response = client.execute(request).await.map_err(errors::of_first_hop)?;
        return Ok(Response::from(response).map(Body::new));
    }
    let url = request.url().clone();
    Ok(from_reqwest(client.execute(request).await.map_err(errors::failure)?, &url))
}

/// Sends through a client that you already have, with its default headers, cookies and proxies.
///
/// What [`from_builder`](Reqwest::from_builder) says about redirects holds here too. Give a backup
/// a transport of its own, or it gets those headers as well.
impl From<reqwest::Client> for Reqwest {
    fn from(client: reqwest::Client) -> Self {
        Self(Source::Given { client, may_redirect: true })
    }
}

/// reqwest can follow a 307 only with a body in one piece, and joining pieces is a copy.
pub(crate) fn to_reqwest(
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
pub(crate) fn from_reqwest(response: reqwest::Response, asked: &Url) -> Response<Body> {
    let place = |url: &Url| (url.origin(), url.path().to_owned(), url.query().map(str::to_owned));
    let redirected = (place(response.url()) != place(asked)).then_some(errors::Redirected);
    let mut response = Response::from(response).map(Body::new);
    redirected.map(|it| response.extensions_mut().insert(it));
    response
}

pub(crate) fn to_reqwest_response(response: Response<Body>, url: Url) -> reqwest::Response {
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
        match &mut self.0 {
            Source::Own(connections) => connections.call(request),
            Source::Given { client, may_redirect } => {
                Box::pin(send(client.clone(), request, *may_redirect))
            }
        }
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
